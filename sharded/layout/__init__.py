"""Who holds which part of a tensor. This layer is pure arithmetic: it knows no process group and no tensor."""

from sharded.layout.layout import Box, Layout, Owner, Span, Split, box_shape, chunk_sizes, refined

__all__ = ["Box", "Layout", "Owner", "Span", "Split", "box_shape", "chunk_sizes", "refined"]
