"""A grid of ranks."""

import math
from typing import NamedTuple


class Mesh(NamedTuple):
    """Ranks in row-major order. A process group on its own is the 1-D case."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def position(self, rank: int, axes: tuple[int, ...]) -> int:
        """Where `rank` lies along `axes` taken together, major first."""
        position = 0
        for axis in axes:
            position = position * self.shape[axis] + rank // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
        return position
