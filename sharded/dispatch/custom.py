"""Sharding rules for users' own ops. They go through the same solver as the built-in ones."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, wraps
from itertools import product
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group
from sharded.dispatch.custom_signatures import Parameters, check_signature, for_solver, parameters_of
from sharded.dispatch.fallback import same_bits
from sharded.dispatch.noting import checks_agreement
from sharded.dispatch.recording import needs_of
from sharded.dispatch.registry import HANDLERS
from sharded.errors import ShardingError
from sharded.kernels.modes import compiler
from sharded.kernels.wide import overflows_easily
from sharded.layout import Layout
from sharded.layout.grid import finest
from sharded.layout.signatures import Signature, Solution, solve
from sharded.tensor.autograd import converted, is_recording, refuse_backward
from sharded.tensor.form import Form, contiguous_form
from sharded.tensor.regions import Results, enter_with, leave
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, plain, wrap, wrap_result
from sharded.tensor.state import (
    as_snapshot,
    before_write,
    finish_add,
    form_of,
    has_segments,
    is_snapshot,
    local_of,
    recall_loans,
    share_memory,
)


def register_sharding(op: Callable[..., Any], rule: Signature | Callable[..., Signature]) -> Callable[..., Any]:
    """Teaches ShardedTensor an op of your own, so that it runs on each rank's shards and gathers nothing.

    Operands are moved first if the rule needs them split in another way.

    Args:
        op: A `torch.library` op, or a Python function of tensors.
        rule: A `Signature`, or a function that takes the op's arguments and returns one.

    Returns:
        What to call from now on. Torch intercepts a `torch.library` op, so that is the op itself. It can't intercept
        a Python function, so there it is a wrapper.

    Example:
        >>> def center(x):
        ...     return x - x.mean(-1, keepdim=True)
        >>> center = sharded.register_sharding(center, sharded.Signature({"x": "... n"}, ["... n"], whole="n"))
        >>> x = sharded.shard_tensor(torch.tensor([[1.0, 3.0], [0.0, 8.0]]), sharded.ChunkShardingSpec(0, [0, 1]))
        >>> center(x).tolist()
        [[-1.0, 1.0], [-4.0, 4.0]]
    """
    if not callable(op):
        raise ValueError(f"op must be a function or a torch.library op, not {op!r}")
    parameters = parameters_of(op)
    if isinstance(rule, Signature):
        check_signature(rule, parameters)
    elif not callable(rule):
        raise ValueError(f"rule must be a Signature or a function that returns one, not {rule!r}")

    @checks_agreement(parameters.op)
    @wraps(op, updated=())
    def entry(*args: Any, **kwargs: Any) -> Any:
        leaves = compat.tree_leaves((args, kwargs))
        if not any(isinstance(leaf, ShardedTensor) for leaf in leaves):
            return op(*args, **kwargs)
        bound = parameters.signature.bind(*args, **kwargs)
        signature = rule if isinstance(rule, Signature) else _ask(rule, parameters, args, kwargs)
        return _CustomCall(op, parameters, signature, bound).run()

    names = compat.schemas(op)
    HANDLERS.update(dict.fromkeys(names or [op], entry))
    return op if names else entry


def _ask(rule: Callable[..., Signature], parameters: Parameters, args: tuple, kwargs: dict[str, Any]) -> Signature:
    """Asked at every call, so that no answer goes stale. The rule needn't repeat the op's defaults."""
    bound = parameters.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    try:
        inspect.signature(rule).bind(*bound.args, **bound.kwargs)
        args, kwargs = bound.args, bound.kwargs
    except TypeError:
        pass
    signature = rule(*args, **kwargs)
    if not isinstance(signature, Signature):
        raise ValueError(f"{parameters.op}: the rule must return a Signature, not {signature!r}")
    check_signature(signature, parameters)
    return signature


@lru_cache(maxsize=1024)
def _solve(
    op: str, signature: tuple, operands: tuple[tuple[str, str, Layout], ...], written: tuple[str, ...]
) -> Solution:
    inputs = {name: pattern for name, pattern, _ in operands}
    full = for_solver(Signature(inputs, *signature), written)
    solution = solve(op, full, {name: layout for name, _, layout in operands})
    return solution._replace(outputs=solution.outputs[len(full.outputs) - len(signature[0]) :])


class _CustomCall:
    """One call of a user's op. The op may write or return any operand, so this watches what it does."""

    def __init__(
        self, op: Callable[..., Any], parameters: Parameters, signature: Signature, bound: inspect.BoundArguments
    ) -> None:
        self.op, self.name, self.signature, self.bound = op, parameters.op, signature, bound
        self.has_schema = parameters.has_schema
        self.tensors: dict[str, Tensor] = {}
        self.patterns: dict[str, str] = {}
        self.written: list[str] = []
        for parameter, name, tensor in self._operands():
            if parameter not in signature.inputs:
                raise ValueError(f"{self.name}: the signature has no pattern for the tensor parameter {parameter!r}")
            self.tensors[name], self.patterns[name] = tensor, signature.inputs[parameter]
            if parameter in parameters.written:
                self.written.append(name)
        groups = {form_of(tensor).group for tensor in self.tensors.values() if isinstance(tensor, ShardedTensor)}
        if len(groups) > 1:
            raise ShardingError(f"{self.name}: the operands belong to different process groups")
        self.group: Group = groups.pop()
        self.grad_enabled = torch.is_grad_enabled()
        self.wrap: Callable[[Tensor, Form], Tensor] = wrap_result
        for name in self.written:
            self._before_write(self.tensors[name])

    def _operands(self) -> Iterator[tuple[str, str, Tensor]]:
        for parameter, value in self.bound.arguments.items():
            tensors = [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor)]
            for index, tensor in enumerate(tensors):
                yield parameter, parameter if tensor is value else f"{parameter}[{index}]", tensor

    def _before_write(self, tensor: Tensor) -> None:
        if self.grad_enabled and tensor.requires_grad and tensor.is_leaf:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        if isinstance(tensor, ShardedTensor):
            before_write(tensor, self.name)

    def _layouts(self) -> dict[str, Layout]:
        own = {}
        for name, tensor in self.tensors.items():
            if isinstance(tensor, ShardedTensor):
                finish_add(tensor, self.name)
                own[name] = form_of(tensor).layout.joined()
        grid = finest([layout.grid for layout in own.values()])
        layouts = {}
        for name, tensor in self.tensors.items():
            on_grid = own[name].on(grid) if name in own else None
            layouts[name] = on_grid or Layout(grid, tensor.shape)
        return layouts

    def run(self) -> Any:
        layouts, signature = self._layouts(), self.signature
        operands = tuple((name, self.patterns[name], layout) for name, layout in layouts.items())
        fixed = tuple(signature.outputs), signature.whole, signature.summed
        solution = _solve(self.name, fixed, operands, tuple(self.written))
        if solution.summed_axes and any(overflows_easily(each.dtype) for each in self.tensors.values()):
            solution = _solve(self.name, (*fixed[:2], ""), operands, tuple(self.written))  # a term could overflow
            self.wrap = wrap  # so that the results are ShardedTensors, as in other dtypes
        moved = {name for name, layout in layouts.items() if solution.inputs[name] is not layout}
        moved |= {name for name, tensor in self.tensors.items() if has_segments(tensor)}
        self._refuse_overlaps(moved)
        shards = {name: self._shard(tensor, solution.inputs[name]) for name, tensor in self.tensors.items()}
        token = None
        if is_recording(self.tensors.values()):
            token, parts = enter_with(self.group, needs_of(self.tensors, solution, self.group.rank), [*shards.values()])
            shards = dict(zip(shards, parts, strict=True))
        versions = {name: compat.version(shard) for name, shard in shards.items()}
        # A write through NumPy or a pointer bumps no version counter, and one to a copy would then be lost.
        copied = [] if self.has_schema else [name for name in shards if name in moved or self._is_snapshot(name)]
        before = {name: shards[name].detach().clone() for name in copied}
        attempt = partial(self._attempt, solution, shards)
        # On a GPU, telling the others of an error would stall the stream, so a torch.library op goes without.
        sizes_are_known = not any(-1 in layout.shape for layout in solution.outputs)
        if self.has_schema and sizes_are_known and not all(shard.is_cpu for shard in shards.values()):
            (result, outputs), _ = attempt()
        else:
            result, outputs = self.group.run_and_agree(self.name, attempt)

        written = [name for name, shard in shards.items() if compat.version(shard) != versions[name]]
        written += [name for name in copied if not same_bits(shards[name], before[name])]
        views: list[Any] = [
            [index, name, local is shard]
            for index, (local, _) in enumerate(outputs)
            for name, shard in shards.items()
            if local is shard or (local.numel() and compat.is_alias(local, shard))
        ]
        if not self.has_schema:  # what a Python function does may depend on its shard, and all must act alike
            empty = [index for index, (local, _) in enumerate(outputs) if not local.numel()]
            reports = self.group.all_gather_json([written, views, empty])
            written = [name for report in reports for name in report[0]]
            views = [
                [at, name, is_same]
                for _, seen, empty in reports
                for at, name, is_same in seen
                if at not in empty or (is_same and name in written)
            ]
        self.written = [name for name in shards if name in self.written or name in written]
        self._refuse_overlaps(moved)
        for name in self.written:
            self._write_back(name, shards[name], solution)
            if token is not None:
                self._refuse_gradients_of(self.tensors[name], token)
        viewed = [[(name, is_same) for at, name, is_same in views if at == index] for index in range(len(outputs))]
        wrapped = iter(self._results(outputs, viewed, shards, token))
        return compat.tree_map_only(Tensor, lambda _: next(wrapped), result)

    def _is_snapshot(self, name: str) -> bool:
        return isinstance(tensor := self.tensors[name], ShardedTensor) and is_snapshot(tensor)

    def _results(
        self,
        outputs: list[tuple[Tensor, Layout]],
        viewed: list[list[tuple[str, bool]]],
        shards: dict[str, Tensor],
        token: Tensor | None,
    ) -> list[Tensor]:
        """`viewed` has an entry for each operand that a result is a view of: its name, and whether it is the same."""
        written = [next((self.tensors[name] for name in self.written if (name, True) in each), None) for each in viewed]
        new = [at for at, each in enumerate(written) if each is None]
        parts, layouts = [outputs[at][0] for at in new], [outputs[at][1] for at in new]

        def build(*parts: Tensor) -> list[Tensor]:
            return [
                self._wrapped(part, layout, [name for name, _ in viewed[at]], shards)
                for at, part, layout in zip(new, parts, layouts, strict=True)
            ]

        if token is None or not new:
            built = iter(build(*parts))
        else:  # nothing says what the op's backward reads
            all_saved = Results(parts, layouts, build, [*self.tensors.values()], range(len(parts)))
            built = iter(leave(self.group, self.name, token, all_saved))
        return [next(built) if each is None else each for each in written]

    def _refuse_gradients_of(self, written: Tensor, token: Tensor) -> None:
        what = f"{self.name}, since it writes an operand"
        written.copy_(converted(token, written.detach().clone, lambda _: refuse_backward(what)))

    def _refuse_overlaps(self, moved: set[str]) -> None:
        for name, other in product(self.written, self.tensors):
            if name != other and {name, other} & moved and _overlap(self.tensors[name], self.tensors[other]):
                raise ShardingError(
                    f"{self.name} writes {name}, which shares memory with {other}, and one of them has to be moved; "
                    f".clone() {other}"
                )

    def _attempt(
        self, solution: Solution, shards: dict[str, Tensor]
    ) -> tuple[tuple[Any, list[tuple[Tensor, Layout]]], dict]:
        """The op's result with each of its tensors' layout, and the facts that ranks must agree on."""
        items = iter(shards.values())
        arguments: Any = {
            parameter: compat.tree_map_only(Tensor, lambda _: next(items), value)
            for parameter, value in self.bound.arguments.items()
        }
        local = inspect.BoundArguments(self.bound.signature, arguments)
        result = self.op(*local.args, **local.kwargs)
        for name, shard in shards.items():
            if shard.shape != solution.inputs[name].local_shape(self.group.rank):
                raise ShardingError(f"{self.name} resized {name}, which can't be done to a shard")
        leaves = [leaf for leaf in compat.tree_leaves(result) if leaf is not None]
        # An in-place op that returns nothing may still describe its target as the output.
        if leaves and len(leaves) != len(solution.outputs):
            raise ValueError(
                f"{self.name} returned {len(leaves)} values, but its signature has {len(solution.outputs)} outputs"
            )
        outputs = [(leaf, self._layout_of(leaf, index, solution.outputs[index])) for index, leaf in enumerate(leaves)]
        return (result, outputs), {"result": [f"{list(layout.shape)} {leaf.dtype}" for leaf, layout in outputs]}

    def _layout_of(self, local: Any, index: int, layout: Layout) -> Layout:
        if not isinstance(local, Tensor):
            raise ValueError(f"{self.name} must return only tensors, since any other value could differ between ranks")
        if -1 in layout.shape and local.ndim == len(layout.shape):
            shape = [found if size < 0 else size for size, found in zip(layout.shape, local.shape, strict=True)]
            layout = Layout(layout.grid, shape, layout.splits, layout.pending)
        if local.shape != layout.local_shape(self.group.rank):
            raise ValueError(
                f"{self.name}: output {index} is {list(local.shape)} for a shard, but its pattern "
                f"{self.signature.outputs[index]!r} makes it {list(layout.local_shape(self.group.rank))}"
            )
        return layout

    @torch.no_grad()
    def _shard(self, tensor: Tensor, layout: Layout) -> Tensor:
        """It has a version counter of its own, even in inference mode, which shows whether the op wrote to it."""
        local = local_as(tensor, layout, self.group, self.name)
        if isinstance(tensor, ShardedTensor):
            recall_loans(tensor)  # the op may write without saying so
            if is_snapshot(tensor) or has_segments(tensor):
                local = local.clone()
        local = local.detach().resolve_conj().resolve_neg()
        if compiler():  # whose tensors all count their writes
            return local
        with torch.inference_mode(False):
            alias = torch.empty(0, dtype=local.dtype, device=local.device)
            return alias.set_(local.untyped_storage(), local.storage_offset(), local.shape, local.stride())

    @torch.no_grad()
    def _write_back(self, name: str, shard: Tensor, solution: Solution) -> None:
        tensor, used = self.tensors[name], solution.inputs[name]
        in_use = {axis for layout in solution.inputs.values() for axis in layout.axes_of(layout.split_dims)}
        if in_use & set(used.replica_axes):
            raise ShardingError(
                f"{self.name} wrote {name} from operands that are split on a label it lacks, so it may now differ "
                "between ranks; name that label in `whole`"
            )
        self._before_write(tensor)
        if isinstance(tensor, ShardedTensor):
            if form_of(tensor).layout is not used or not compat.is_alias(shard, local_of(tensor)):
                tensor.copy_(
                    wrap(shard.clone(memory_format=torch.contiguous_format), contiguous_form(self.group, used))
                )
        elif not (used.is_whole and compat.is_alias(shard, tensor)):
            plain(tensor).copy_(wrap(shard.contiguous(), contiguous_form(self.group, used)).full_tensor())

    def _wrapped(self, local: Tensor, layout: Layout, viewed: list[str], shards: dict[str, Tensor]) -> Tensor:
        form, local = contiguous_form(self.group, layout), local.detach()
        if any(compat.is_alias(local, shard) for shard in shards.values()):
            local = local.clone(memory_format=torch.contiguous_format)
        if not viewed:
            return self.wrap(local.contiguous(), form)
        bases = [self.tensors[name] for name in viewed]
        return as_snapshot(wrap(local.contiguous(), form), bases, f"it is a view that {self.name} returned")


def _overlap(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, ShardedTensor) and isinstance(b, ShardedTensor):
        return share_memory(a, b)
    return not (isinstance(a, ShardedTensor) or isinstance(b, ShardedTensor)) and compat.is_alias(a, b)
