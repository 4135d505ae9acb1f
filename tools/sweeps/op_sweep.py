"""Runs PyTorch's own OpInfo samples with each tensor operand split in turn, and compares with one process.

Usage: python -m tools.sweeps.op_sweep [--library NAME] [--ranks 3] [--samples N] [--dtype D] [--only PATTERN]
With --gradients, it compares the gradients of all float operands too.
With --compile, each split call is one graph. A call that torch can't compile for plain tensors is not run.
With "pending", operands are also pending sums.
With "segments", operands lie as fused weights and as weights with repeated heads do.
With "mesh", the ranks form a mesh of 2 x n, and operands have two splits, replicas or a pending sum.
"""

import argparse
import random
import re
import signal
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

import sharded
from sharded.comm import group_of
from sharded.layout import chunk_sizes
from sharded.layout.spans import end_to_end
from sharded.nn.splits import layout_along, own_part, split_of_parts
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import wrap
from sharded.tensor.state import form_of

# From best to worst. An op gets the verdict of its worst call.
VERDICTS = ("not run", "same error", "rule", "fallback", "matches in fp64", "other error", "raises", "differs")
TOLERANCES = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float32: 1e-5, torch.complex64: 1e-5}
TOLERANCES |= {torch.float16: 1e-3, torch.complex32: 1e-3, torch.bfloat16: 1.6e-2}
UNINITIALISED = re.compile(r"(new_)?empty.*|resize_.*")


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    may_be_rounding: bool = False


class Library(NamedTuple):
    split: Callable[[torch.Tensor, Any], torch.Tensor]
    whole: Callable[[torch.Tensor], torch.Tensor]  # for the operands that are not split
    device: str
    ways: Callable[[torch.Tensor], Sequence[Any]] = lambda t: [0, -1][: t.ndim]  # the second argument of `split`
    autocast: torch.dtype | None = None
    gradients: bool = False
    compiler: str | None = None  # the back end


def _on_mesh(mesh: sharded.Mesh, tensor: torch.Tensor, way: str) -> torch.Tensor:
    two_dims = {0: 1, -1: 0} if tensor.ndim > 1 else {0: (1, 0)}
    splits = {"two axes": two_dims, "replicas": {-1: 0}, "pending": {0: 1}}[way]
    split = sharded.shard_tensor(tensor, sharded.MeshShardingSpec(mesh, splits), None)
    if way != "pending" or not tensor.is_floating_point():
        return split
    # One term is the value and the other is -0.0, so that the sum is exact.
    term = split.local_tensor() if dist.get_rank() >= mesh.shape[1] else torch.full_like(split.local_tensor(), -0.0)
    return sharded.ShardedTensor.from_local(term, sharded.MeshShardingSpec(mesh, splits, pending=0))


def _on_line(tensor: torch.Tensor, way: int | str) -> torch.Tensor:
    if way == "pending":  # one term is the value and the others are -0.0, so that the sum is exact
        return sharded.ShardedTensor.from_partial(torch.full_like(tensor, -0.0) if dist.get_rank() else tensor)
    ranks = list(range(dist.get_world_size()))
    # The first dim lies in rank order, and the last in another.
    return sharded.shard_tensor(tensor, sharded.ChunkShardingSpec(way, ranks[way:] + ranks[:way]), None)


def in_segments(tensor: torch.Tensor, way: tuple[str, int]) -> torch.Tensor:
    """A dim as two "fused" halves, or with "repeated" elements: each rank also holds the one before its own."""
    kind, dim = way
    group, length = group_of(None), tensor.shape[dim]
    if kind == "fused":
        parts = [end_to_end(chunk_sizes(half, group.size)) for half in chunk_sizes(length, 2)]
    else:
        parts = [[(max(start - 1, 0), stop) for start, stop in end_to_end(chunk_sizes(length, group.size))]]
    split = split_of_parts(parts)
    local = own_part(group, tensor, dim, split, "split").clone(memory_format=torch.contiguous_format)
    return wrap(local, Form(group, layout_along(group, tensor.shape, dim, split)))


def _ways_in_segments(tensor: torch.Tensor) -> list[tuple[str, int]]:
    return [("fused", 0), ("repeated", tensor.ndim - 1)] if tensor.ndim else []


def _dims_and_pending(tensor: torch.Tensor) -> list[int | str]:
    dims = [0, -1][: tensor.ndim]
    return [*dims, "pending"] if tensor.is_floating_point() else dims


@cache
def load_library(name: str, device: str) -> Library:
    ranks = dist.get_world_size()
    if name == "sharded":
        return Library(_on_line, lambda t: t, device)
    if name == "pending":
        return Library(_on_line, lambda t: t, device, _dims_and_pending)
    if name == "segments":
        return Library(in_segments, lambda t: t, device, _ways_in_segments)
    if name == "mesh":
        split = partial(_on_mesh, sharded.Mesh((2, ranks // 2)))
        return Library(split, lambda t: t, device, lambda t: ["two axes", "replicas", "pending"] if t.ndim else [])
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh(device, (ranks,))
    return Library(
        lambda t, dim: distribute_tensor(t, mesh, [Shard(dim % t.ndim)], src_data_rank=None),
        lambda t: distribute_tensor(t, mesh, [Replicate()], src_data_rank=None) if is_dense(t) else t,
        device,
    )


@cache
def op_infos(dtype: torch.dtype, device: str) -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.supports_dtype(dtype, device)}


def op_names(dtype: torch.dtype, device: str) -> list[str]:
    return list(op_infos(dtype, device))


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def other_forms(op: Any) -> list[Callable[..., Any]]:
    """The op as a method, in place, as an operator, and under its aliases."""
    forms = [op.operator_variant, op.inplace_operator_variant, op.method_variant, op.inplace_variant]
    for alias in op.aliases:
        forms += [alias.op, alias.method_variant, alias.inplace_variant]
    return [form for form in forms if form is not None]


def _plain(value: Any) -> Any:
    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    return value.to_dense() if isinstance(value, torch.Tensor) and not is_dense(value) else value


def _call(library: Library, func: Callable[..., Any], leaves: list[Any], structure: Any) -> Any:
    args, kwargs = tree_unflatten(leaves, structure)
    torch.manual_seed(0)
    with torch.autocast(library.device, library.autocast, enabled=library.autocast is not None):
        return tree_map(_plain, func(*args, **kwargs))


def _is_differentiable(value: Any) -> bool:
    return is_dense(value) and (value.is_floating_point() or value.is_complex())


def _call_with_gradients(library: Library, func: Callable[..., Any], leaves: list[Any], structure: Any) -> Any:
    """The results, and the gradients of a random weighting of them. The op gets copies, which it may write."""
    sources = [leaf.detach().requires_grad_() for leaf in leaves if _is_differentiable(leaf)]
    copies = (source.clone() for source in sources)
    args, kwargs = tree_unflatten([next(copies) if _is_differentiable(leaf) else leaf for leaf in leaves], structure)
    torch.manual_seed(0)
    with torch.autocast(library.device, library.autocast, enabled=library.autocast is not None):
        results = [each for each in tree_flatten(func(*args, **kwargs))[0] if is_dense(each)]
    outputs = [each for each in results if each.requires_grad]
    weights = [torch.randn(each.shape, dtype=each.dtype, device=each.device) for each in outputs]
    if outputs:
        torch.autograd.backward(outputs, weights)
    for source in sources:
        if isinstance(source.grad, sharded.ShardedTensor):
            assert form_of(source.grad).layout is form_of(source).layout.summed(), (
                f"{source} has the gradient {source.grad}"
            )
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in sources]
    return [_plain(each.detach()) for each in results + gradients]


def _copies(leaves: list[Any]) -> list[Any]:
    return [leaf.clone(memory_format=torch.contiguous_format) if is_dense(leaf) else leaf for leaf in leaves]


def _compare(found: Any, expected: Any, values: bool, autocast: torch.dtype | None) -> None:
    found, expected = tree_flatten(found)[0], tree_flatten(expected)[0]
    assert len(found) == len(expected), f"{len(found)} results, not {len(expected)}"
    for ours, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or ours != ours, f"{ours} is not {theirs}"
        elif (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise TypeError(f"{ours.dtype} {list(ours.shape)} is not {theirs.dtype} {list(theirs.shape)}")
        elif values:
            # Sums run in another order, so the error scales with the terms, which the result's size only hints at.
            tolerance = TOLERANCES.get(theirs.dtype, 0)
            if tolerance and autocast:  # a wider result may have been computed in that dtype
                tolerance = max(tolerance, TOLERANCES[autocast])
            finite = theirs[theirs.isfinite()].abs() if tolerance else theirs.new_zeros(0)
            scale = max(1.0, finite.max().item()) if finite.numel() else 1.0
            torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=tolerance, atol=tolerance * scale)


def _compiled(func: Callable[..., Any], backend: str) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(lambda *args, **kwargs: func(*args, **kwargs), fullgraph=True, backend=backend)


def _compiles(library: Library, func: Callable[..., Any], leaves: list[Any], structure: Any, expected: Any) -> bool:
    """Whether torch's compiler gives its eager result for plain tensors."""
    call = _call_with_gradients if library.gradients else _call
    try:
        _compare(call(library, _compiled(func, library.compiler), _copies(leaves), structure), expected, True, None)
    except Exception:
        return False
    return True


def _split_in_turn(library: Library, leaves: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    for slot, leaf in enumerate(leaves):
        for way in library.ways(leaf) if is_dense(leaf) else []:
            inputs = _copies(leaves)
            for at in filter(lambda at: is_dense(leaves[at]), range(len(leaves))):
                inputs[at] = library.split(inputs[at], way) if at == slot else library.whole(inputs[at])
            yield f"operand {slot} split by {way}", inputs


def _calls(
    library: Library, name: str, func: Callable[..., Any], sample: Any, refusals_only: bool = False
) -> list[Outcome]:
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    outcomes = list(_outcomes(library, name, func, leaves, structure, refusals_only))
    if any(outcome.may_be_rounding for outcome in outcomes):
        # Some samples magnify rounding errors. A wrong formula would differ in fp64 too.
        wide = [leaf.double() if is_dense(leaf) and leaf.is_floating_point() else leaf for leaf in leaves]
        if worst(list(_outcomes(library, name, func, wide, structure, False))).verdict in ("rule", "fallback"):
            outcomes = [each._replace(verdict="matches in fp64") if each.may_be_rounding else each for each in outcomes]
    about = f"from {getattr(func, '__name__', name)} on {sample.summary()}"
    return [outcome._replace(detail=f"{outcome.detail} {about}") for outcome in outcomes]


def _outcomes(
    library: Library, name: str, func: Callable[..., Any], leaves: list[Any], structure: Any, refusals_only: bool
) -> Iterator[Outcome]:
    after, refusal, call = _copies(leaves), None, _call_with_gradients if library.gradients else _call
    try:
        expected = call(library, func, after, structure)
    except Exception as error:
        if library.gradients:  # torch has none for this op, or for one of its operands
            return
        refusal = type(error)
    if refusals_only and not refusal:
        return  # it was refused for how its operands lie in memory, which copying has changed
    if library.compiler and refusal:
        return
    outcomes = list(
        _split_outcomes(library, name, func, leaves, structure, None if refusal else (expected, after), refusal)
    )
    if library.compiler:
        has_failed = worst(outcomes).verdict not in ("not run", "rule", "fallback")
        if has_failed and not _compiles(library, func, leaves, structure, expected):
            return
    yield from outcomes


def _split_outcomes(
    library: Library, name: str, func: Callable[..., Any], leaves: list[Any], structure: Any, truth: Any, refusal: Any
) -> Iterator[Outcome]:
    """`truth` has the plain call's results and operands afterwards, unless it raised an error of type `refusal`."""
    call, (expected, after) = _call_with_gradients if library.gradients else _call, truth or (None, None)
    for split, inputs in _split_in_turn(library, leaves):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                found = call(
                    library, _compiled(func, library.compiler) if library.compiler else func, inputs, structure
                )
                written = [_plain(each) for each in inputs if is_dense(each)]
            except Exception as error:
                verdict = "raises"
                if refusal:
                    verdict = "same error" if isinstance(error, refusal) else "other error"
                yield Outcome(verdict, f"{error!r:.400} with {split}")
                continue
        if refusal:
            yield Outcome("other error", f"no {refusal.__name__} with {split}")
            continue
        try:
            _compare(found, expected, not UNINITIALISED.fullmatch(name), library.autocast)
            _compare(written, [each for each in after if is_dense(each)], True, library.autocast)
        except (AssertionError, TypeError, AttributeError) as error:
            yield Outcome("differs", f"{error!s:.300} with {split}", isinstance(error, AssertionError))
            continue
        fell_back = any(issubclass(each.category, sharded.FallbackWarning) for each in caught)
        yield Outcome("fallback" if fell_back else "rule", split)


def sweep_errors(name: str, library: Library) -> Outcome:
    """Where torch refuses a call, the same type of error should be raised."""
    op = op_infos(torch.float32, library.device)[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = [each.sample_input for each in op.error_inputs(library.device)] if op.error_inputs_func else []
        outcomes = [each for sample in samples for each in _calls(library, name, op.op, sample, True)]
    return worst(outcomes)


def sweep_op(name: str, dtype: torch.dtype, samples: int | None, library: Library, every_form: bool = False) -> Outcome:
    """This rank's worst outcome, on all of an op's samples or a seeded choice of them."""
    op = op_infos(dtype, library.device)[name]
    if library.gradients and not op.supports_autograd:
        return worst([])
    torch.manual_seed(0)
    random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chosen = [
            each
            for each in op.sample_inputs(library.device, dtype)
            if any(is_dense(x) and x.ndim for x in tree_flatten((each.input, each.args, each.kwargs))[0])
        ]
        chosen = random.Random(name).sample(chosen, min(samples or len(chosen), len(chosen)))
        runs = [(op.op, sample) for sample in chosen]
        runs += [(form, sample) for form in other_forms(op) for sample in chosen[: samples and 1]] if every_form else []
        outcomes = [outcome for func, sample in runs for outcome in _calls(library, name, func, sample)]
    return worst(outcomes)


def worst(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: VERDICTS.index(outcome.verdict), default=Outcome(VERDICTS[0]))


def _sweep_on_rank(name: str, args: argparse.Namespace) -> Outcome:
    signal.alarm(args.timeout)
    library = load_library(args.library, args.device)._replace(
        autocast=args.autocast, gradients=args.gradients, compiler=args.compile
    )
    if args.errors:
        return sweep_errors(name, library)
    return sweep_op(name, args.dtype, args.samples, library, args.every_form)


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise argparse.ArgumentTypeError(f"{name!r} is no dtype of torch")
    return dtype


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=["sharded", "pending", "segments", "mesh", "dtensor"], default="sharded")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--samples", type=int, help="at most this many for each op")
    parser.add_argument("--dtype", type=_dtype, default="float32")
    parser.add_argument("--autocast", type=_dtype, metavar="DTYPE", help="run each op under autocast")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="ranks that share a GPU use Gloo")
    parser.add_argument("--only", default="", help="a regular expression for the ops' names")
    parser.add_argument("--every-form", action="store_true", help="also methods, operators, in-place forms and aliases")
    parser.add_argument("--gradients", action="store_true", help="compare the operands' gradients too")
    parser.add_argument("--compile", nargs="?", const="aot_eager", metavar="BACKEND", help="compile each split call")
    parser.add_argument("--errors", action="store_true", help="run the samples that torch refuses instead")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for an op; a hang counts as raising")
    parser.add_argument("--verbose", action="store_true", help="also list the ops that fall back")
    args = parser.parse_args()
    start = partial(sharded.Pool, args.ranks, device="cpu" if args.device == "cpu" else None)
    counts, pool = Counter(), start()
    for name in filter(re.compile(args.only).search, pool.run(op_names, args.dtype, args.device)[0]):
        try:
            outcome = worst(pool.run(_sweep_on_rank, name, args))
        except Exception as error:
            outcome = Outcome("raises", f"hung or crashed: {error!r}")
            pool.close()
            pool = start()
        counts[outcome.verdict] += 1
        if outcome.verdict in VERDICTS[VERDICTS.index("fallback") + (not args.verbose) :]:
            print(f"{outcome.verdict}: {name}: {' '.join(outcome.detail.split())}", flush=True)
    pool.close()
    if args.library == "dtensor":
        counts["matches"] = counts.pop("rule", 0)
    print(", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main()
