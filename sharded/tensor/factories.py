"""Makes sharded tensors from a spec and a size, without communication."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from sharded.specs.placing import group_for, place
from sharded.specs.spec import ShardingSpec
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap


def empty(
    spec: ShardingSpec,
    *size: Any,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    process_group: ProcessGroup | None = None,
) -> ShardedTensor:
    """An uninitialised tensor. Where the spec names no device, it lies on the rank's GPU if the group has NCCL."""
    group, shape = group_for(spec, process_group), torch.empty(*size, device="meta").shape
    like = torch.empty(0, dtype=dtype, device="meta")
    layout, device = place(group, spec, shape, like)
    if device.type == "meta":  # only now, since a GPU that the spec names may become the rank's
        device = group.default_device
    tensor = wrap(like.new_empty(layout.local_shape(group.rank), device=device), Form(group, layout))
    tensor.requires_grad_(requires_grad)
    return tensor


def full(spec: ShardingSpec, size: Sequence[int], value: complex, **options: Any) -> ShardedTensor:
    """Filled with `value`, whose type decides the default dtype. The options are those of `empty`."""
    options["dtype"] = torch.full((1,), value, dtype=options.get("dtype"), device="cpu").dtype
    return _filled(empty(spec, size, **options), "fill_", value)


def zeros(spec: ShardingSpec, *size: Any, **options: Any) -> ShardedTensor:
    """The options are those of `empty`."""
    return _filled(empty(spec, *size, **options), "zero_")


def ones(spec: ShardingSpec, *size: Any, **options: Any) -> ShardedTensor:
    """The options are those of `empty`."""
    return _filled(empty(spec, *size, **options), "fill_", 1)


def rand(spec: ShardingSpec, *size: Any, generator: torch.Generator | None = None, **options: Any) -> ShardedTensor:
    """What `torch.rand` would draw, if all ranks have the same seed. The options are those of `empty`."""
    return _filled(empty(spec, *size, **options), "uniform_", generator=generator)


def randn(spec: ShardingSpec, *size: Any, generator: torch.Generator | None = None, **options: Any) -> ShardedTensor:
    """What `torch.randn` would draw, if all ranks have the same seed. The options are those of `empty`."""
    return _filled(empty(spec, *size, **options), "normal_", generator=generator)


@torch.no_grad()
def _filled(tensor: ShardedTensor, method: str, *args: Any, **kwargs: Any) -> ShardedTensor:
    return getattr(tensor, method)(*args, **kwargs)
