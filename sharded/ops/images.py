"""These ops take a batch of signals, images or volumes, each with channels."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.dispatch.call import Call, Operand, StandIn, Step
from sharded.dispatch.registry import composite, rule
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.kernels.modes import unobserved
from sharded.layout.signatures import OpSignature, Solution, pattern
from sharded.ops.along import along
from sharded.ops.reduction import widened
from sharded.tensor.form import dim_order


def _in_1_to_3_dims(*templates: str) -> str:
    return " ".join("F." + template.format(f"{dims}d") for template in templates for dims in (1, 2, 3))


def _spatial_dims(call: Call) -> int:
    return int(next(filter(str.isdigit, call.op)))


def _whole(name: str, count: int) -> str:
    return " ".join(f"{name}{dim}" for dim in range(count))


def _full_size_from(first: int) -> StandIn:
    return lambda name, operand: operand.miniature(range(first, operand.ndim))


def _last_dims(input: Operand, count: int) -> Iterable[int]:
    return range(max(input.ndim - count, 0), input.ndim)


@rule(
    _in_1_to_3_dims("avg_pool{}", "lp_pool{}", "max_pool{}", "max_pool{}_with_indices", "adaptive_avg_pool{}")
    + " "
    + _in_1_to_3_dims("adaptive_max_pool{}", "adaptive_max_pool{}_with_indices")
)
def pool(call: Call, input: Operand, *args: Any, **options: Any) -> Step:
    """A split by batch or by channel needs no communication. A split in space is gathered."""
    return along(call, _last_dims(input, _spatial_dims(call)))


@rule("F.interpolate")
def interpolate(call: Call, input: Operand, *args: Any, **options: Any) -> Step:
    """A split by batch or by channel needs no communication. A split in space is gathered."""
    return along(call, range(2, input.ndim))


@rule("F.grid_sample")
def grid_sample(call: Call, input: Operand, grid: Operand, **options: Any) -> Step:
    """A split by batch or by channel needs no communication. A split in space is gathered."""
    space = input.ndim - 2
    inputs = {"input": f"batch channel {_whole('input', space)}", "grid": f"batch {_whole('grid', grid.ndim - 1)}"}
    signature = OpSignature(inputs, ["batch channel"], saved="?", open_ended=True)
    return by_signature(call, signature, rehearse=lambda name, each: _full_size_from(2 - (name == "grid"))(name, each))


@rule("pixel_shuffle pixel_unshuffle")
def shuffle_pixels(call: Call, input: Operand, *args: Any, **options: Any) -> Step:
    """A split by batch needs no communication. Any other is gathered."""
    return along(call, _last_dims(input, 3))


@rule("channel_shuffle F.local_response_norm")
def mix_channels(call: Call, input: Operand, *args: Any, **options: Any) -> Step:
    """A split by channel is gathered. Other dims need no communication."""
    return along(call, range(input.ndim)[1:2])


@rule(_in_1_to_3_dims("conv{}", "conv_transpose{}"))
def convolution(
    call: Call, input: Operand, weight: Operand, bias: Operand | None = None, *args: Any, **options: Any
) -> Step:
    """A split by batch or by output channel needs no communication, and one by input channel leaves a pending sum. With
    groups, channels stay split only in a depthwise convolution. A split in space is gathered.
    """
    name = "groups" if "groups" in call.names else "argument7"
    slot = call.slot(name) if name in call.names else None
    groups, space = 1 if slot is None else call.values[slot], _spatial_dims(call)
    if (
        weight.ndim != space + 2
        or input.ndim - space not in (1, 2)
        or call.operands.keys() - {"input", "weight", "bias"}
    ):
        raise NoRule
    if not (input.layout.numel and weight.layout.numel):
        raise NoRule  # torch's result then has no channels either
    channels = input.shape[-space - 1]
    is_depthwise = groups != 1 and weight.shape[:2] == (channels, 1) and groups == channels
    if groups == 1:
        read, made, of_weight = "in", "out", "in out" if "transpose" in call.op else "out in"
    else:
        read, made, of_weight = ("out", "out", "out 1") if is_depthwise else ("in", "", "first second")
    batch = "batch" * (input.ndim - space - 1)
    inputs = {"input": f"{batch} {read} {_whole('input', space)}", "weight": f"{of_weight} {_whole('weight', space)}"}
    # Torch can't convolve a shard that has no input channel.
    has_empty_shard = any(0 in split.sizes for each in (input, weight) for split in each.layout.splits if split)
    signature = OpSignature(
        inputs | {"bias": "out"},
        [f"{batch} {made}"],
        summed="in" if groups == 1 and not has_empty_shard else "",
        added="bias",
        factors="input weight",
        open_ended=True,
    )

    def stand_in(name: str, operand: Operand) -> Tensor:
        first = operand.ndim - space if groups == 1 else input.ndim - space - 1 if name == "input" else 0
        return operand.miniature(range(max(first, 0), operand.ndim) if groups != 1 or name != "bias" else ())

    def with_own_groups(solution: Solution) -> Callable[..., Tensor]:
        own, run = solution.inputs["weight"].local_shape(call.group.rank)[0], call.bind(call.func)
        return call.unbind(lambda shards: run([own if at == slot else each for at, each in enumerate(shards)]))

    return by_signature(call, signature, with_own_groups if is_depthwise else None, rehearse=stand_in)


@rule("F.batch_norm")
def batch_norm(
    call: Call, input: Operand, running_mean: Any, running_var: Any, *, training: bool, **options: Any
) -> OpSignature:
    """In eval mode this needs no communication. In train mode it has no rule."""
    if training or input.ndim < 2:
        raise NoRule
    inputs = dict.fromkeys(call.operands, "d1") | {"input": pattern(input.ndim)}
    return OpSignature(inputs, [inputs["input"]], saved="?")


@composite("F.group_norm")
def group_norm(
    func: Callable[..., Tensor], input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """A split by batch, or by channel in whole groups, needs no communication. Other splits of the channels take an
    all-to-all. In a split in space, two numbers travel for each group.
    """
    if not input.numel():  # gathering moves nothing but the parameters
        raise NoRule

    def stand_in(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        shape = [size if dim == 1 or tensor is not input else min(size, 2) for dim, size in enumerate(tensor.shape)]
        return torch.empty_permuted(shape, dim_order(tensor.stride()), dtype=tensor.dtype, device=tensor.device).zero_()

    example = unobserved(lambda: func(stand_in(input), num_groups, stand_in(weight), stand_in(bias), eps))()
    groups = input.to(widened(example.dtype)).unflatten(1, (num_groups, -1))
    result, by_channel = F.layer_norm(groups, groups.shape[2:], eps=eps).flatten(1, 2), (-1, *[1] * (input.ndim - 2))
    result = result if weight is None else result * weight.view(by_channel)
    result = (result if bias is None else result + bias.view(by_channel)).to(example.dtype)
    return result if example.is_contiguous() else result.movedim(1, -1).contiguous().movedim(-1, 1)  # channels last
