"""The arithmetic of a mesh, without its process groups."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

Axes = tuple[int, ...]


class Grid(NamedTuple):
    """Ranks in row-major order. A process group on its own is the 1-D case, which has no names."""

    shape: tuple[int, ...]
    names: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> Axes:
        return tuple(range(len(self.shape)))

    def extent(self, axes: Iterable[int]) -> int:
        """How many positions `axes` have together."""
        return math.prod(self.shape[axis] for axis in axes)

    def others(self, axes: Axes) -> Axes:
        return tuple(axis for axis in self.axes if axis not in axes)

    def position(self, rank: int, axes: Axes) -> int:
        """Where `rank` lies along `axes` taken together, major first."""
        return self.positions(axes)[rank]

    @lru_cache(maxsize=1024)  # noqa: B019 (a grid is a small value)
    def positions(self, axes: Axes) -> tuple[int, ...]:
        """`position` for every rank."""
        positions = [0] * self.size
        for axis in axes:
            length, stride = self.shape[axis], math.prod(self.shape[axis + 1 :])
            positions = [major * length + rank // stride % length for rank, major in enumerate(positions)]
        return tuple(positions)

    def lines(self, axes: Axes) -> list[list[int]]:
        """The sets of ranks that differ only along `axes`, each in ascending order."""
        others = self.others(axes)
        lines: list[list[int]] = [[] for _ in range(self.extent(others))]
        for rank, line in enumerate(self.positions(others)):
            lines[line].append(rank)
        return lines

    def line(self, rank: int, axes: Axes) -> list[int]:
        return self.lines(axes)[self.position(rank, self.others(axes))]


def finest(grids: Sequence[Grid]) -> Grid:
    """The first grid with the most axes, on which the others' layouts may be expressed."""
    if grids.count(grids[0]) == len(grids):  # the usual case, and the quicker test
        return grids[0]
    return max(grids, key=lambda grid: len(grid.shape))
