"""Tells a lost token, feature or head from rounding, which can be as large in single elements but is scattered."""

import torch
from torch import Tensor

Box = tuple[slice, ...]

# What became of an element. The sign is its vote on whether the part that holds it is lost, and the size is its
# weight in a run: rounding seldom gives exactly zero.
_KEPT, _UNCLEAR, _WRONG, _ZEROED, _SURELY_LOST = -1, 0, 2, 3, 4
# The least errors that count, in typical ones. `python -m tests.debug.real_models` tries them on real models.
_LEAST_WRONG, _LEAST_ZEROED = 32, 16
_SHARE = 1 / 3  # of its value, by which a wrong element is off; a mean in place of a sum of 2 makes a half
_RUN = 16  # neighbours, which is fewer than a head has features
_FEWEST = 4  # elements that make a pattern


def states(errors: Tensor, magnitudes: Tensor, is_zero: Tensor, typical_error: float, largest_error: float) -> Tensor:
    """Sorts elements by their errors, their expected magnitudes, and whether they have become zero."""
    result = torch.full_like(errors, _UNCLEAR, dtype=torch.int8)
    result.masked_fill_(errors < _SHARE * magnitudes, _KEPT)
    result.masked_fill_(errors > (_SHARE * magnitudes).clamp(min=_LEAST_WRONG * typical_error), _WRONG)
    result.masked_fill_(is_zero & (errors > _LEAST_ZEROED * typical_error), _ZEROED)
    return result.masked_fill_(is_zero & (errors > largest_error), _SURELY_LOST)


def find(table: Tensor, rows: Tensor) -> Tensor:
    """Marks the lost elements in a table of states, by token and feature. Only the given rows count in a column."""
    is_lost = (table == _SURELY_LOST) | _along_rows(table)
    is_lost[rows] |= _along_rows(table[rows].T).T
    return is_lost


def _along_rows(table: Tensor) -> Tensor:
    """Marks the rows that are mostly wrong, and the runs that are half zeroed or three quarters wrong."""
    weights = table.clamp(_UNCLEAR, _ZEROED)
    length = min(table.shape[1], _RUN)
    starts = table.shape[1] - length + 1
    counts = torch.zeros_like(table[:, :starts])
    for offset in range(length):
        counts += weights[:, offset : offset + starts]
    is_run = counts >= _ZEROED * max(_FEWEST, length // 2)
    is_lost = (table.sign().sum(1, keepdim=True) >= _RUN // 2).repeat(1, table.shape[1])
    for offset in range(length):
        is_lost[:, offset : offset + starts] |= is_run
    return is_lost & (table >= _WRONG)


def box_around(states: Tensor, index: tuple[int, ...]) -> Box | None:
    """Grows a box from `index` for as long as that raises its sum of votes. Returns None if it stays tiny."""
    votes = states.sign()
    box = tuple(slice(at, at + 1) for at in index)
    score = int(votes[index])
    while candidates := [_best_along(votes, box, dim, at) for dim, at in enumerate(index)]:
        best_score, best_box = max(candidates, key=lambda candidate: candidate[0])
        if best_score <= score:
            break
        score, box = best_score, best_box
    return box if score >= _FEWEST else None


def _best_along(votes: Tensor, box: Box, dim: int, at: int) -> tuple[int, Box]:
    """The highest sum of votes that `box` can have with another span of `dim` that holds `at`, and that box."""
    slabs = votes[(*box[:dim], slice(None), *box[dim + 1 :])].movedim(dim, 0)
    sums = slabs.reshape(len(slabs), -1).sum(1)
    # Of equal sums, argmax takes the first. That is the longest span here, so a token's zeros count as part of it.
    start = int(sums[: at + 1].flip(0).cumsum(0).flip(0).argmax())
    stop = len(sums) - int(sums[at:].cumsum(0).flip(0).argmax())
    return int(sums[start:stop].sum()), (*box[:dim], slice(start, stop), *box[dim + 1 :])


def box_text(box: Box, shape: tuple[int, ...]) -> str:
    """As an index is written in Python, such as "[0, :, 64:128]"."""
    words = []
    for span, size in zip(box, shape, strict=True):
        if span.stop - span.start == 1:
            words.append(str(span.start))
        else:
            words.append(":" if span.stop - span.start == size else f"{span.start}:{span.stop}")
    return f"[{', '.join(words)}]"
