"""Who holds which part of a tensor. This layer is pure arithmetic: it knows no process group and no tensor."""

from sharded.layout.layout import Layout
from sharded.layout.spans import Box, Span, box_shape, chunk_sizes
from sharded.layout.split import Owner, Split, refined

__all__ = ["Box", "Layout", "Owner", "Span", "Split", "box_shape", "chunk_sizes", "refined"]
