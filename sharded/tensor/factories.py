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
    """Makes an uninitialised ShardedTensor, without communication.

    Where the spec names no device, it lies on the rank's GPU if the group has NCCL, and else on the CPU.

    Args:
        spec: How to split the tensor.
        *size: The shape of the whole tensor.
        dtype: Defaults to torch's default dtype.
        requires_grad: As in torch.
        process_group: The ranks to split it over. It defaults to all of them.

    Example:
        >>> sharded.empty(sharded.ChunkShardingSpec(0, [0, 1]), 4, 3, dtype=torch.int64).local_tensor().shape
        torch.Size([2, 3])
    """
    group, shape = group_for(spec, process_group), torch.empty(*size, device="meta").shape
    like = torch.empty(0, dtype=dtype, device="meta")
    layout, device = place(group, spec, shape, like)
    if device.type == "meta":  # only now, since a GPU that the spec names may become the rank's
        device = group.default_device
    tensor = wrap(like.new_empty(layout.local_shape(group.rank), device=device), Form(group, layout))
    tensor.requires_grad_(requires_grad)
    return tensor


def full(spec: ShardingSpec, size: Sequence[int], value: complex, **options: Any) -> ShardedTensor:
    """Makes a ShardedTensor that is filled with one value, without communication.

    Args:
        spec: How to split the tensor.
        size: The shape of the whole tensor.
        value: The value, whose type decides the default dtype.
        **options: `dtype`, `requires_grad` and `process_group`, as in `empty`.

    Example:
        >>> sharded.full(sharded.ChunkShardingSpec(0, [0, 1]), [3], 7).full_tensor()
        tensor([7, 7, 7])
    """
    options["dtype"] = torch.full((1,), value, dtype=options.get("dtype"), device="cpu").dtype
    return _filled(empty(spec, size, **options), "fill_", value)


def zeros(spec: ShardingSpec, *size: Any, **options: Any) -> ShardedTensor:
    """Makes a ShardedTensor of zeros, without communication.

    Args:
        spec: How to split the tensor.
        *size: The shape of the whole tensor.
        **options: `dtype`, `requires_grad` and `process_group`, as in `empty`.

    Example:
        >>> sharded.zeros(sharded.ChunkShardingSpec(0, [0, 1]), 3).full_tensor()
        tensor([0., 0., 0.])
    """
    return _filled(empty(spec, *size, **options), "zero_")


def ones(spec: ShardingSpec, *size: Any, **options: Any) -> ShardedTensor:
    """Makes a ShardedTensor of ones, without communication.

    Args:
        spec: How to split the tensor.
        *size: The shape of the whole tensor.
        **options: `dtype`, `requires_grad` and `process_group`, as in `empty`.

    Example:
        >>> sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 3).full_tensor()
        tensor([1., 1., 1.])
    """
    return _filled(empty(spec, *size, **options), "fill_", 1)


def rand(spec: ShardingSpec, *size: Any, generator: torch.Generator | None = None, **options: Any) -> ShardedTensor:
    """Makes a ShardedTensor of uniform random numbers between 0 and 1.

    If all ranks have the same seed, it holds what `torch.rand` would draw.

    Args:
        spec: How to split the tensor.
        *size: The shape of the whole tensor.
        generator: The source of the numbers. It defaults to torch's own.
        **options: `dtype`, `requires_grad` and `process_group`, as in `empty`.

    Example:
        >>> x = sharded.rand(sharded.ChunkShardingSpec(0, [0, 1]), 5, generator=torch.Generator().manual_seed(1))
        >>> torch.equal(x.full_tensor(), torch.rand(5, generator=torch.Generator().manual_seed(1)))
        True
    """
    return _filled(empty(spec, *size, **options), "uniform_", generator=generator)


def randn(spec: ShardingSpec, *size: Any, generator: torch.Generator | None = None, **options: Any) -> ShardedTensor:
    """Makes a ShardedTensor of normal random numbers.

    If all ranks have the same seed, it holds what `torch.randn` would draw.

    Args:
        spec: How to split the tensor.
        *size: The shape of the whole tensor.
        generator: The source of the numbers. It defaults to torch's own.
        **options: `dtype`, `requires_grad` and `process_group`, as in `empty`.

    Example:
        >>> x = sharded.randn(sharded.ChunkShardingSpec(0, [0, 1]), 5, generator=torch.Generator().manual_seed(1))
        >>> torch.equal(x.full_tensor(), torch.randn(5, generator=torch.Generator().manual_seed(1)))
        True
    """
    return _filled(empty(spec, *size, **options), "normal_", generator=generator)


@torch.no_grad()
def _filled(tensor: ShardedTensor, method: str, *args: Any, **kwargs: Any) -> ShardedTensor:
    return getattr(tensor, method)(*args, **kwargs)
