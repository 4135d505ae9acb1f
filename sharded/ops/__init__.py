"""One family of ops a file. Importing a file registers its ops."""

from sharded.ops import attributes, casts, comparison, embedding, matmul, norm, pointwise, residual, softmax, view

__all__ = [
    "attributes",
    "casts",
    "comparison",
    "embedding",
    "matmul",
    "norm",
    "pointwise",
    "residual",
    "softmax",
    "view",
]
