"""Pairs up the pieces of dumps that have no dims, such as those that SGLang's automatic hooks write."""

from sharded.debug.pieces import Piece, ranks_text
from sharded.debug.reading import Loaded
from sharded.debug.unshard import MissingRank
from sharded.layout import spans


def _by_rank(run: Loaded) -> dict[int, Piece]:
    return {piece.rank: piece._replace(group=()) for piece in run.pieces}


def are_split_alike(baseline: Loaded, target: Loaded) -> bool:
    """Whether neither run has dims, and each of several ranks should hold the same in both."""
    if baseline.is_placed or target.is_placed or baseline.topology != target.topology:
        return False
    if len(baseline.pieces) == len(target.pieces) == 1:
        return False
    return bool(baseline.topology) or _by_rank(baseline).keys() == _by_rank(target).keys()


def pairs_by_rank(baseline: Loaded, target: Loaded) -> list[tuple[Piece, Piece]]:
    expected, found = _by_rank(baseline), _by_rank(target)
    for run, absent in ("baseline", found.keys() - expected.keys()), ("target", expected.keys() - found.keys()):
        if absent:
            raise MissingRank(f"{run}: there is no file from {ranks_text(absent)}")
    return [(expected[rank], found[rank]) for rank in expected]


def as_terms(run: Loaded) -> list[Piece]:
    """The pieces as the terms of a sum, unless the run has dims or they look like replicas, whole or lost."""
    values = [piece.value for piece in run.pieces]
    if run.is_placed or any(not value.is_floating_point() or value.itemsize == 1 for value in values):
        return run.pieces
    if all(value.equal(values[0]) for value in values) or not all(value.any() for value in values):
        return run.pieces
    return [piece._replace(term=term, terms=len(run.pieces)) for term, piece in enumerate(run.pieces)]


def end_to_end(baseline: Loaded, target: Loaded) -> tuple[int, list[Piece], list[Piece]] | None:
    """If the runs' shapes agree only once their pieces are laid end to end: the dim, and the pieces in their places."""
    shapes = {piece.shape for piece in baseline.pieces + target.pieces}
    if len({len(shape) for shape in shapes}) > 1:
        return None
    dims = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if len(dims) != 1:
        return None
    expected, found = (run.pieces if run.is_placed else _along(run.pieces, dims[0]) for run in (baseline, target))
    return (dims[0], expected, found) if expected[0].shape == found[0].shape else None


def _along(pieces: list[Piece], dim: int) -> list[Piece]:
    lengths = [piece.shape[dim] for piece in pieces]
    shape = (*pieces[0].shape[:dim], sum(lengths), *pieces[0].shape[dim + 1 :])
    return [
        piece._replace(shape=shape, spans=[[span if at == dim else (0, size)] for at, size in enumerate(shape)])
        for piece, span in zip(pieces, spans.end_to_end(lengths), strict=True)
    ]
