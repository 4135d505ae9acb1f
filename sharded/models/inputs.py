"""Checks that all ranks give a model the same inputs. Ranks that don't would add up parts of different results."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group, tracing
from sharded.errors import DifferentInputs
from sharded.kernels.native import as_bytes
from sharded.tensor.agreement import checksum
from sharded.tensor.sharded_tensor import plain
from sharded.tensor.traced import is_dense

Inputs = dict[str, Any]  # tensors and numbers, by the name that the user would write

_CURES = (
    "Every rank must give a parallel model the same input. Give all ranks the same prompt or batch. In a sampling "
    "loop of your own, call torch.manual_seed with one seed on all ranks, or better, broadcast each token from "
    "rank 0, as generate does. To run different batches, give each its own process_group."
)
COLLECTIVES = "the list of collectives"  # of a graph, which is compared as if it were an input
_GRAPH_CURES = "Compile on all ranks, and let hooks and other code do the same on each, even where they only print."
# The message of an assertion on a GPU may have 254 characters.
_SHORT_CURES = "Give all ranks the same batch; when sampling, use one seed (torch.manual_seed) or broadcast each token."
_LONGEST_NAME = 80
# Ranks send this many checksums whatever their arguments are, since NCCL needs equal counts.
_SLOTS = 8
# As a share of the largest element. Each rank may have computed a float input itself, on another kind of GPU.
_ROUNDING, _ROUNDING_16_BITS = 0.01, 0.05
_CHUNK_BYTES = 1 << 20
_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


def named_inputs(arguments: Iterable[tuple[str, Any]], with_numbers: bool = False) -> Inputs:
    """The tensors in these arguments, also in lists and dicts, and the length of any cache."""
    found: Inputs = {}
    for name, value in arguments:
        if isinstance(value, Tensor) or (with_numbers and isinstance(value, int) and value):
            found[name] = value
        elif name == "adapter_names" and value:  # PEFT's choice of weights for each row
            found[name] = list(value)
        elif isinstance(value, Mapping):
            found |= named_inputs([(f"{name}[{key!r}]", each) for key, each in value.items()])
        elif isinstance(value, tuple | list):
            found |= named_inputs([(f"{name}[{index}]", each) for index, each in enumerate(value)])
        elif not torch.compiler.is_compiling() and hasattr(type(value), "get_seq_length"):
            found |= _cache_length(name, value)
    return found


def _cache_length(name: str, cache: Any) -> Iterator[tuple[str, Any]]:
    with suppress(ValueError):  # a cache of recurrent states alone has no length
        length = cache.get_seq_length()
        if isinstance(length, Tensor) or length:
            yield f"the length of {name}", length


def check_inputs_on_host(group: Group, op: str, inputs: Inputs) -> None:
    """It waits for the GPU, and so it can raise an error from which a program can recover."""
    _compare(group, op, {name: _describe(each, _counts_by_value(name, each)) for name, each in inputs.items()})


def check_floats(group: Group, op: str, inputs: Inputs, may_wait: bool) -> None:
    """Compares inputs such as images with rank 0's, up to rounding. Their shapes must have been checked."""
    for name, value in sorted(inputs.items()):
        if not _has_values(value) or not value.is_floating_point() or value.is_meta or not value.numel():
            continue
        tensor = plain(value).detach()
        with tracing.paused():
            own, first = (each.float().nan_to_num(0, 0, 0) for each in (tensor, group.broadcast(tensor, 0, op)))
            rounding = _ROUNDING_16_BITS if tensor.itemsize <= 2 else _ROUNDING
            is_far = group.stack((own - first).abs().max() > rounding * first.abs().max(), op)
        if not (may_wait or tensor.is_cpu):
            _assert_on_device(~is_far.any(), name)
        elif is_far.any():
            rank = group.global_ranks[is_far.tolist().index(True)]
            raise DifferentInputs(
                f"{op}: {name} differs between ranks: the values of rank {rank} "
                f"are further from those of rank {group.global_ranks[0]} than rounding explains. {_CURES}"
            )


def check_inputs(group: Group, op: str, inputs: Inputs, in_graph: bool = False) -> None:
    """Never waits for a GPU: values that lie on one are compared there, by an assertion."""
    c10d = group.connection.c10d
    # A CUDA graph replays only the GPU's work, so a rank that replays one would miss a message between hosts.
    uses_host = c10d.has_host and not in_graph
    if not c10d.has_nccl:
        check_inputs_on_host(group, op, inputs)
        return
    on_gpu = {
        name: each for name, each in inputs.items() if is_dense(each) and c10d.names.get(each.device.type) == "nccl"
    }
    descriptions = {
        name: _describe(each, name not in on_gpu and _counts_by_value(name, each)) for name, each in inputs.items()
    }
    values = {name: each for name, each in on_gpu.items() if _counts_by_value(name, each)}
    if uses_host:
        _compare(group, op, descriptions)
    if values or not uses_host:
        device = next((each.device for each in on_gpu.values()), None) or group.default_device
        _compare_on_device(group, op, values, descriptions, device)


def _has_values(value: Any) -> bool:
    return is_dense(value) and not compat.is_fake(value) and torch.func.debug_unwrap(value, recurse=False) is value


def _counts_by_value(name: str, value: Any) -> bool:
    """Ids and masks do. Other floats may be large, and may rightly differ in their rounding."""
    return _has_values(value) and ("mask" in name or not (value.is_floating_point() or value.is_complex()))


def _describe(value: Any, by_value: bool) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    if value.is_nested:
        return "a nested tensor"
    described = f"a {value.dtype} {list(value.shape)}"
    return f"{described} with checksum {checksum(value)}" if by_value and not value.is_meta else described


def _digest(descriptions: Any) -> int:
    return zlib.crc32(repr(descriptions).encode())


def _compare(group: Group, op: str, descriptions: dict[str, str]) -> None:
    # A digest fits in one short message. The details travel only for the error.
    digests = group.all_gather_json(_digest(sorted(descriptions.items())), f"the start of {op}")
    rank = next((rank for rank, each in enumerate(digests) if each != digests[0]), None)
    if rank is None:
        return
    reports = group.all_gather_json(descriptions, f"the start of {op}")
    first, other = reports[0], reports[rank]
    name = next(name for name in first | other if first.get(name) != other.get(name))
    cures = _GRAPH_CURES if name == COLLECTIVES else _CURES
    raise DifferentInputs(
        f"{op}: {name} differs between ranks: rank {group.global_ranks[0]} has {first.get(name, 'none')}, "
        f"and rank {group.global_ranks[rank]} has {other.get(name, 'none')}. {cures}"
    )


def _compare_on_device(
    group: Group, op: str, values: dict[str, Tensor], descriptions: dict[str, str], device: torch.device
) -> None:
    """Each slot has the checksum of one tensor. The last stands for all shapes, and for any further tensors."""
    slots = torch.full([_SLOTS], _digest(sorted(descriptions.items())), dtype=torch.int64, device=device)
    slots[:-1].zero_()
    weights = _weights(min(max((each.nbytes for each in values.values()), default=0), _CHUNK_BYTES), device)
    for index, tensor in enumerate(values.values()):
        slot = slots[min(index, _SLOTS - 1)]
        for chunk in as_bytes(plain(tensor).detach()).split(_CHUNK_BYTES):
            weighted = (chunk * weights[: len(chunk)]).sum()
            torch.add(weighted, slot, alpha=_ODD_MULTIPLIER, out=slot)
    with tracing.paused():
        agree = (group.stack(slots, f"the start of {op}") == slots).all(0)
    subjects = dict(zip(range(_SLOTS - 1), values, strict=False))
    subjects[_SLOTS - 1] = f"one of {', '.join(descriptions) or 'the inputs'}"
    for index, subject in subjects.items():
        _assert_on_device(agree[index], subject)


def _assert_on_device(ranks_agree: Tensor, subject: str) -> None:
    message = f"{subject[:_LONGEST_NAME]} differs between the ranks of a parallel model. {_SHORT_CURES}"
    compat.assert_on_device(ranks_agree, message)


def _weights(count: int, device: torch.device) -> Tensor:
    """Odd numbers that look random, and are the same on every kind of GPU. Their products wrap round.

    They are made anew for each call. One that is kept could lie in a CUDA graph's pool, which reuses its memory.
    """
    weights = torch.arange(1, count + 1, device=device)
    for _ in range(3):
        weights = weights * _ODD_MULTIPLIER
        weights = weights ^ (weights >> 29)
    return weights | 1
