"""These ops reduce dims. Over the split dim, ranks exchange statistics or candidates, in fp32 or wider."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from sharded.comm import subgroup_of
from sharded.comm.reshard import select
from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import by_signature, solve_call
from sharded.errors import NoRule
from sharded.layout.signatures import OpSignature, pattern
from sharded.layout.split import without_repeats
from sharded.ops.pointwise import elementwise
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of, moved_local, value_form

_MAX_DIMS = 8


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else dtype


class Reduction:
    """One kind of call of a reduction. Its methods run on every rank, and give results that keep the reduced dims."""

    def __init__(self, call: Call, input: Operand) -> None:
        if input.ndim > _MAX_DIMS or input.layout.numel == 0 or len(call.operands) > 1:
            raise NoRule
        # Torch reads `dim` in many ways. Given a different size in each dim, its result shows which were reduced.
        sizes = range(2, input.ndim + 2)
        result, _ = call.rehearse(lambda *_: torch.ones(tuple(sizes), dtype=input.dtype, device=input.device))
        examples = result if isinstance(result, tuple) else (result,)
        self.call, self.layout, self.several = call, input.layout, isinstance(result, tuple)
        self.dims = tuple(dim for dim, size in enumerate(sizes) if size not in examples[0].shape)
        self.keepdim = examples[0].ndim == input.ndim
        self.dtypes = [example.dtype for example in examples]
        self.count = math.prod(input.shape[dim] for dim in self.dims)
        self._split = [dim for dim in self.dims if input.layout.splits[dim]]

    def step(self, merge: Callable[[Tensor], Any] | None, *, linear: bool = False) -> Step:
        """`merge` computes the results from this rank's shard, or if it is `linear` from its term of a pending sum.

        Without it, a split dim is gathered.
        """
        ndim, split = len(self.layout.shape), self._split
        layout = self.layout if linear and ndim else self.layout.summed()
        output = pattern(ndim, dict.fromkeys(self.dims, "1" if self.keepdim else ""))
        if not (merge and (split or layout.pending)):
            return by_signature(self.call, OpSignature({"input": pattern(ndim)}, [output]))
        self._group, peers = subgroup_of(self.call.group, layout.grid, layout.axes_of(split) + layout.pending)
        counts = [math.prod(layout.local_shape(peer)[dim] for dim in self.dims) for peer in peers]
        self._holders = [at for at, count in enumerate(counts) if count]
        self.counts = [count for count in counts if count]

        def local(shards: list[Any]) -> Any:
            merged = merge(shards[self.call.slot("input")])
            results = [
                (each if self.keepdim else each.squeeze(self.dims)).to(dtype)
                for each, dtype in zip(merged if self.several else [merged], self.dtypes, strict=True)
            ]
            return results if self.several else results[0]

        signature = OpSignature({"input": pattern(ndim)}, [output], merged=" ".join(f"d{dim}" for dim in split))
        solution = solve_call(self.call, signature)._replace(inputs={"input": layout})
        return by_signature(self.call, signature, lambda _: self.call.unbind(local), solution=solution)

    def total(self, x: Tensor, dtype: torch.dtype, add: Callable[..., Tensor] = torch.sum) -> Tensor:
        return self._group.reduce(add(x, self.dims, True, dtype=widened(dtype)), self.call.op)

    def collect(self, x: Tensor, statistics: Callable[[Tensor], Any]) -> list[Tensor]:
        """Each of the statistics of every shard that has elements, stacked along a new first dim."""
        shape = [1 if dim in self.dims else size for dim, size in enumerate(x.shape)]
        if x.numel() == 0:  # this rank must still send something, which all then drop
            x = x.new_zeros([max(size, 1) for size in x.shape])
        found = statistics(x)
        return [
            self._group.stack(each if 0 not in shape else each.new_empty(shape), self.call.op)[self._holders]
            for each in (found if isinstance(found, tuple) else [found])
        ]

    def twice(self, x: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
        """For reductions that also merge their own results."""
        return reduce(self.collect(x, lambda shard: reduce(shard, dim=self.dims, keepdim=True))[0], dim=0)

    def best(self, x: Tensor, pick: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        """The value that `pick` chooses, and its index among the reduced dims flattened. Ties go to the first."""
        box, shape = self.layout.box(self.call.group.rank), self.layout.shape

        def candidate(shard: Tensor) -> tuple[Tensor, Tensor]:
            value, local = pick(shard.flatten(self.dims[0], self.dims[-1]), self.dims[0])
            index, stride = torch.zeros_like(local), 1
            for dim in reversed(self.dims):
                index = index + (local % shard.shape[dim] + box[dim][0]) * stride
                local, stride = local // shard.shape[dim], stride * shape[dim]
            kept = [1 if dim in self.dims else size for dim, size in enumerate(shard.shape)]
            return value.reshape(kept), index.reshape(kept)

        values, indices = self.collect(x, candidate)
        indices, order = indices.sort(0)
        value, winner = pick(values.gather(0, order), 0)
        return value, indices.gather(0, winner.unsqueeze(0))[0]


@rule("sum nansum mean nanmean count_nonzero")
def sums(call: Call, input: Operand, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Step:
    """Reducing the split dim, or a pending sum, takes one all-reduce of the result's size. `nanmean` takes two."""
    reduction = Reduction(call, input)

    def merge(x: Tensor) -> Tensor:
        x = x != 0 if call.op == "count_nonzero" else x.to(dtype or x.dtype)
        total = reduction.total(x, reduction.dtypes[0], torch.nansum if "nan" in call.op else torch.sum)
        if "mean" not in call.op:
            return total
        return total / (reduction.total(~x.isnan(), torch.int64) if "nan" in call.op else reduction.count)

    return reduction.step(merge, linear=call.op in ("sum", "mean") and dtype is None and input.dtype.is_floating_point)


def _prod(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    for each in dim if isinstance(dim, tuple) else [dim]:
        x = x.prod(each, keepdim)
    return x


@rule("amax amin any all prod logsumexp")
def associative(call: Call, input: Operand, *args: Any, **options: Any) -> Step:
    """To reduce the split dim, each rank sends the result for its own shard."""
    reduction = Reduction(call, input)
    reduce = _prod if call.op == "prod" else getattr(torch, call.op)
    if call.op in ("prod", "logsumexp"):
        return reduction.step(
            lambda x: reduction.twice(x.to(options.get("dtype") or x.dtype).to(widened(reduction.dtypes[0])), reduce)
        )
    return reduction.step(lambda x: reduction.twice(x, reduce))


@rule("aminmax")
def aminmax(call: Call, input: Operand, **options: Any) -> Step:
    """To reduce the split dim, each rank sends the result for its own shard."""
    reduction = Reduction(call, input)
    return reduction.step(lambda x: (reduction.twice(x, torch.amin), reduction.twice(x, torch.amax)))


@rule("max min argmax argmin")
def extremes(call: Call, input: Operand, *args: Any, **options: Any) -> OpSignature | Step:
    """To reduce the split dim, each rank sends its best value and the index of that value."""
    if len(call.operands) == len(call.values) == 2 and "arg" not in call.op and "dim" not in call.names:
        return elementwise(call)
    reduction, name = Reduction(call, input), call.op.removeprefix("arg")
    if name != call.op:
        return reduction.step(lambda x: reduction.best(x, getattr(torch, name))[1])
    if reduction.several:
        return reduction.step(lambda x: reduction.best(x, getattr(torch, name)))
    return reduction.step(lambda x: reduction.twice(x, getattr(torch, f"a{name}")))


@rule("var std var_mean std_mean")
def spread(
    call: Call, input: Operand, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Step:
    """To reduce the split dim, each rank sends the mean and the variance of its shard."""
    reduction = Reduction(call, input)
    if correction is None:
        if isinstance(dim, bool):  # as in x.var(False)
            unbiased = dim
        correction = 0 if unbiased is False else 1

    def merge(x: Tensor) -> Any:
        variances, means = reduction.collect(
            x, lambda shard: torch.var_mean(shard.to(widened(x.dtype)), reduction.dims, correction=0, keepdim=True)
        )
        mean = sum(part * (count / reduction.count) for part, count in zip(means, reduction.counts, strict=True))
        # Variance within the shards plus variance between them: no large squares are subtracted.
        parts = variances + (means - mean).abs().square()
        squares: Any = sum(
            part * (count / reduction.count) for part, count in zip(parts, reduction.counts, strict=True)
        )
        variance = squares * reduction.count / max(reduction.count - correction, 0)
        result = variance.sqrt() if "std" in call.op else variance
        return (result, mean) if reduction.several else result

    return reduction.step(merge)


@rule("norm linalg.vector_norm linalg.norm", segments=True)
def norm(
    call: Call, input: Operand, p: Any = None, *args: Any, ord: Any = None, dtype: Any = None, **options: Any
) -> Step:
    """To reduce the split dim, each rank sends the norm of its shard. A matrix norm other than Frobenius's gathers that
    dim.
    """
    reduction = Reduction(call, input)
    order = p if ord is None else ord
    of_matrices = order == "nuc" or (
        call.func is torch.linalg.norm and len(reduction.dims) == 2 and isinstance(order, Real)
    )
    order = 2 if order in (None, "fro") else order
    if call.has_segments:  # such as a fused weight's gradient, which is about to be clipped
        if of_matrices or order <= 0 or len(reduction.dims) < input.ndim or reduction.keepdim:
            raise NoRule
        slot, result = call.slot("input"), reduction.dtypes[0]
        return lambda values: whole_norms([values[slot]], order, widened(dtype or input.dtype))[0].to(result)

    def merge(x: Tensor) -> Tensor:
        if order == 0:
            return reduction.total(x != 0, torch.int64)
        return reduction.twice(
            x.to(widened(dtype or x.dtype)), lambda x, **where: torch.linalg.vector_norm(x, order, **where)
        )

    return reduction.step(None if of_matrices else merge)


def whole_norms(tensors: Sequence[ShardedTensor], order: float, dtype: torch.dtype) -> Tensor:
    """The norm of each, for an order above 0. One message carries the norms of all of a rank's shards."""
    parts = map(_counted_part, tensors)
    own = [torch.linalg.vector_norm(each if each.numel() else each.new_zeros(1), order, dtype=dtype) for each in parts]
    return torch.linalg.vector_norm(form_of(tensors[0]).group.stack(torch.stack(own), "norm"), order, 0)


def _counted_part(tensor: ShardedTensor) -> Tensor:
    """This rank's elements, without those that an earlier rank holds too."""
    layout, rank = value_form(tensor).layout.summed(), form_of(tensor).group.rank
    local = moved_local(tensor, layout, "norm")
    if (dim := layout.segmented_dim) is not None:
        first = layout.with_split(dim, without_repeats(layout.splits[dim]))
        return select(local, dim, layout.held(rank, dim), first.held(rank, dim))
    return local if layout.grid.position(rank, layout.replica_axes) == 0 else local.new_empty(0)


@rule("median nanmedian mode")
def by_rank(call: Call, input: Operand, *args: Any, **options: Any) -> Step:
    """Reducing the split dim gathers the whole tensor. Other dims need no communication."""
    return Reduction(call, input).step(None)
