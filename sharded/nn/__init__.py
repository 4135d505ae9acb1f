"""Layers with sharded weights, and the functions that put them into a model."""

from sharded.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from sharded.nn.norms import LayerNorm, RMSNorm

__all__ = ["ColumnParallelLinear", "LayerNorm", "RMSNorm", "RowParallelLinear", "VocabParallelEmbedding"]
