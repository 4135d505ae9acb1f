"""These ops take lists of tensors, as torch's optimizers and `clip_grad_norm_` call them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import holds_tensors
from sharded.dispatch.registry import composite
from sharded.errors import NoRule
from sharded.ops.reduction import whole_norms, widened
from sharded.tensor.autograd import is_recording
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import before_write, form_of, local_of

_ELEMENTWISE = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan
    tanh trunc zero
"""


def _common_forms(values: Sequence[Any]) -> list[Form | None] | None:
    """For each position in the lists, how its tensors lie. It is None unless the op may as well run on the shards."""
    lists = [value for value in values if holds_tensors(value)]
    if (
        any(isinstance(value, ShardedTensor) for value in values)
        or len(set(map(len, lists))) != 1
        or is_recording(lists)
    ):
        return None
    forms: list[Form | None] = []
    for tensors in zip(*lists, strict=True):
        found = {
            form_of(each) if isinstance(each, ShardedTensor) else None
            for each in tensors
            if each.ndim or each is tensors[0] or isinstance(each, ShardedTensor)
        }
        if len(found) > 1 or any(
            form and (form.layout.pending or not form.layout.split_dims or not form.is_contiguous) for form in found
        ):
            return None
        forms.append(found.pop())
    return forms


def _note(op: str, args: tuple, kwargs: dict[str, Any]) -> None:
    """Of the tensors in the lists, only a 0-D one may meet a shard."""
    places = [at for at, each in enumerate(args[0]) if isinstance(each, ShardedTensor)]
    if places:
        values = {f"argument {at + 1}": each for at, each in enumerate(args)} | kwargs
        noted = {name: [each[at] for at in places] if holds_tensors(each) else each for name, each in values.items()}
        form_of(args[0][places[0]]).group.ledger.note(op, noted)


def _on_shards(func: Callable[..., Any], written: Sequence[Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    for tensor in written:
        if isinstance(tensor, ShardedTensor):
            before_write(tensor, func.__name__)

    _note(func.__name__, args, kwargs)

    def shards(value: Any) -> Any:
        if not holds_tensors(value):
            return value
        return [local_of(each) if isinstance(each, ShardedTensor) else each for each in value]

    return func(*map(shards, args), **{name: shards(value) for name, value in kwargs.items()})


@composite(" ".join(f"torch._foreach_{name} torch._foreach_{name}_" for name in _ELEMENTWISE.split()))
def elementwise(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """If the tensors at each position lie alike, this is one call on the shards. Otherwise each takes its turn."""
    writes = func.__name__.endswith("_")
    forms = _common_forms((*args, *kwargs.values()))
    if forms is None:
        return _in_turn(func.__name__.removeprefix("_foreach_"), args, kwargs)
    results = _on_shards(func, args[0] if writes else (), args, kwargs)
    if writes:
        return args[0]
    return tuple(wrap(each.contiguous(), form) if form else each for each, form in zip(results, forms, strict=True))


def _in_turn(name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    lengths = {len(value) for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)}
    if len(lengths) != 1 or (name.startswith("addc") and isinstance(args[-1], Tensor)):
        raise NoRule
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")  # which take numbers too
    results = []
    for at in range(lengths.pop()):
        first, *others = (value[at] if isinstance(value, list | tuple) else value for value in args)
        options = {"value": others.pop()} if name.startswith("addc") and len(others) == 3 else {}
        run = getattr(first, name) if isinstance(first, Tensor) else partial(torch.pow, first)
        results.append(run(*others, **options, **kwargs))
    return args[0] if name.endswith("_") else tuple(results)


@composite("torch._fused_adam_ torch._fused_adamw_ torch._fused_sgd_ torch._fused_adagrad_")
def fused_step(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These need no communication if each parameter's gradient and state lie as it does."""
    if _common_forms(args) is None:
        raise NoRule
    return _on_shards(func, args[0], args, kwargs)


@composite("torch._foreach_norm")
def norms(
    func: Callable[..., Any], tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None
) -> tuple:
    """Each rank sends the norms of all its shards in one message."""
    sharded = {at: each for at, each in enumerate(tensors) if isinstance(each, ShardedTensor)}
    kinds = {(form_of(each).group, each.device, widened(dtype or each.dtype)) for each in sharded.values()}
    is_usual = ord > 0 and all(each.is_floating_point() and each.numel() and each.ndim for each in sharded.values())
    if len(kinds) != 1 or not is_usual or is_recording(tensors):
        return tuple(torch.linalg.vector_norm(each, ord, dtype=dtype) for each in tensors)
    merged = dict(zip(sharded, whole_norms(list(sharded.values()), ord, kinds.pop()[2]), strict=True))
    return tuple(
        merged[at].to(dtype or each.dtype) if at in merged else torch.linalg.vector_norm(each, ord, dtype=dtype)
        for at, each in enumerate(tensors)
    )


@composite("torch._amp_foreach_non_finite_check_and_unscale_")
def unscale(func: Callable[..., Any], tensors: Sequence[Tensor], found: Tensor, scale: Tensor) -> None:
    """For `GradScaler`. One flag travels, so that all ranks skip a step if one has found an overflow."""
    forms = _common_forms([tensors])
    groups = {form.group for form in forms or () if form}
    if len(groups) != 1:
        raise NoRule
    _on_shards(func, tensors, (tensors, found, scale), {})
    found.copy_(groups.pop().reduce(found, "unscale").clamp_(max=1))
