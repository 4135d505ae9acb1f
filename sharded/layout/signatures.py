"""A rule names an op's dims, as einsum does. One solver then finds how its operands and results must lie."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sharded.errors import ShapeError
from sharded.layout.layout import Layout
from sharded.layout.split import Split

Labels = tuple[str | None, ...]  # None marks a dim of size 1 that broadcasts


@dataclass(frozen=True)
class Signature:
    """Names the dims of an op's tensors, as einsum does, so that `register_sharding` can tell which may be split.

    A pattern is a list of labels between spaces, one for each dim. "..." stands for any leading dims, which broadcast,
    and "1" for a dim of size 1. Dims with the same label are split alike.

    Args:
        inputs: The pattern of each tensor parameter, by the parameter's name.
        outputs: The pattern of each result, in order.
        whole: Labels that are never split, between spaces. A label that an output lacks is not split either, unless
            it is in `summed`.
        summed: Labels that the op sums over, between spaces. Splitting one leaves a pending sum.

    Example:
        >>> matmul = sharded.Signature({"a": "row inner", "b": "inner column"}, ["row column"], summed="inner")
        >>> matmul.summed
        'inner'
    """

    inputs: Mapping[str, str]
    outputs: Sequence[str]
    whole: str = ""
    summed: str = ""


@dataclass(frozen=True)
class OpSignature(Signature):
    """What the package's own rules can say besides. In an output, "?" is a whole dim whose size the op decides."""

    merged: str = ""  # labels whose split the local op itself removes, by exchanging statistics
    broadcast: str = ""  # inputs that broadcast against their pattern, as a bias does
    added: str = ""  # inputs that are added after that sum, and so must count once
    linear: str = ""  # inputs in which the op is jointly linear: if all are pending, the outputs stay pending
    mutates: str = ""  # the input that is written, which keeps its layout
    # Either of these lets autograd work on the shards. They name what its backward reads, which must not be written.
    factors: str = ""  # inputs that are multiplied, so that each one's gradient reads the others
    saved: str = ""  # inputs that it always reads, and "result" if it reads that; or "?" to let the rehearsal show
    open_ended: bool = False  # after its pattern, each result has as many whole dims as the rehearsal shows


def pattern(ndim: int, replaced: Mapping[int, str] | None = None) -> str:
    """The labels d0, d1 and so on, with some replaced. An empty replacement drops its dim."""
    return " ".join((replaced or {}).get(dim, f"d{dim}") for dim in range(ndim))


class Solution(NamedTuple):
    inputs: dict[str, Layout]  # what each operand must become before the local op
    outputs: list[Layout]  # with size -1 for each "?"
    summed_axes: tuple[int, ...] = ()  # where the op itself leaves a pending sum


def solve(op: str, signature: OpSignature, operands: Mapping[str, Layout]) -> Solution:
    """Picks the splits that move the fewest elements, from among those that the operands have.

    It raises ShapeError from global shapes alone, and so on every rank.
    """
    first, *others = operands.values()
    # Elementwise on operands that lie alike, as in each step of a loop over growing shapes: there is nothing to choose.
    alike = others.count(first) == len(others) and not (first.pending or first.owner)
    if alike and {*signature.inputs.values(), *signature.outputs} == {"..."}:
        return Solution(dict(operands), [first] * len(signature.outputs))
    labels, sizes = _label_dims(op, signature, operands)
    outputs = [_expand(each, _batch(sizes)) for each in signature.outputs]
    summed = set(signature.summed.split())
    in_all_outputs = set(outputs[0]).intersection(*outputs)
    splittable = (in_all_outputs | summed | set(signature.merged.split())) - set(signature.whole.split())

    if target := signature.mutates:
        shape = [sizes[label] for label in outputs[0]]
        if shape != list(operands[target].shape):
            raise ShapeError(f"{op}: the result is {shape}, which doesn't fit in {target}, {operands[target]}")
        offers = _offers(labels[target], operands[target])
    else:
        offers = [offer for name in operands for offer in _offers(labels[name], operands[name])]
        result_numel = sum(math.prod(sizes[label] for label in output) for output in outputs)

        def elements_moved(offer: tuple[str, Split]) -> int:
            clashing = (
                layout.numel
                for name, layout in operands.items()
                if any(other != offer and _compete(other, offer) for other in _offers(labels[name], layout))
            )
            return sum(clashing) + (result_numel if offer[0] in summed else 0)

        if len(set(offers)) > 1:
            offers.sort(key=elements_moved)

    chosen: dict[str | None, Split] = {}
    for offer in offers:
        if offer[0] in splittable and not any(_compete(offer, taken) for taken in chosen.items()):
            chosen[offer[0]] = offer[1]

    linear = signature.linear.split()
    carried = tuple(
        axis
        for axis in (operands[linear[0]].pending if linear else ())
        if all(axis in operands[name].pending for name in linear)
        and not any(axis in split.axes for split in chosen.values())
    )
    summed_axes = tuple(sorted(axis for label, split in chosen.items() if label in summed for axis in split.axes))
    grid = next(iter(operands.values())).grid
    inputs = {
        name: Layout(grid, layout.shape, map(chosen.get, labels[name]), carried if name in linear else ())
        for name, layout in operands.items()
    }
    if target and not operands[target].shape:
        inputs[target] = operands[target]  # a scalar stays with its owner
    results = []
    for output in outputs:
        owed = [axis for label, split in chosen.items() if label in summed.difference(output) for axis in split.axes]
        shape = [sizes[label] for label in output]
        results.append(Layout(grid, shape, map(chosen.get, output), tuple(sorted((*carried, *owed)))))
    return Solution(inputs, results, summed_axes)


def _compete(a: tuple[str | None, Split], b: tuple[str | None, Split]) -> bool:
    """A label has one split, and a mesh axis splits one label."""
    return a[0] == b[0] or not set(a[1].axes).isdisjoint(b[1].axes)


def _offers(labels: Labels, layout: Layout) -> list[tuple[str, Split]]:
    """The splits that an operand has, each with the label of its dim."""
    return [(label, split) for label, split in zip(labels, layout.splits, strict=True) if label and split]


def _batch(labels: Iterable[str]) -> list[str]:
    return sorted((label for label in labels if label[0] == "."), key=len, reverse=True)


def _expand(text: str, batch: Sequence[str]) -> list[str]:
    return [label for word in text.split() for label in (batch if word == "..." else [word])]


def _label_dims(
    op: str, signature: OpSignature, operands: Mapping[str, Layout]
) -> tuple[dict[str, Labels], dict[str, int]]:
    """Each operand's labels, and each label's size. Broadcast dims are ".", "..", and so on from the right."""
    named: dict[str, list[str]] = {}
    sizes = {"1": 1, "?": -1}
    stretched = signature.broadcast.split()
    for name, layout in sorted(operands.items(), key=lambda item: item[0] in stretched):
        words = signature.inputs[name].split()
        if name in stretched:
            words = _expand(signature.inputs[name], _batch(sizes))
            words = words[max(len(words) - len(layout.shape), 0) :]  # it may lack leading dims
            words = ["1" if size == 1 else word for word, size in zip(words, layout.shape, strict=False)]
        broadcasts = "..." in words
        named_dims = len(words) - 1 if broadcasts else len(words)
        spare = len(layout.shape) - named_dims
        if spare < 0 or (spare and not broadcasts):
            needed = f"at least {named_dims}" if broadcasts else named_dims
            raise ShapeError(f"{op}: {name} must have {needed} dims, but is {layout}")
        named[name] = _expand(" ".join(words), ["." * count for count in range(spare, 0, -1)])
        for label, size in zip(named[name], layout.shape, strict=True):
            known = sizes.setdefault(label, size)
            if label[0] == "." and 1 in (known, size):
                sizes[label] = known * size
            elif known != size:
                problem = "shapes don't broadcast" if label[0] == "." else f"{label} sizes differ"
                raise ShapeError(f"{op}: {problem}: " + ", ".join(f"{n} is {each}" for n, each in operands.items()))
    labels = {
        name: tuple(
            label if label != "1" and size == sizes[label] else None
            for label, size in zip(named[name], layout.shape, strict=True)
        )
        for name, layout in operands.items()
    }
    return labels, sizes
