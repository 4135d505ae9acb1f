"""Runs a recorded call through torch, so that its results land in their fixed buffers."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.kernels import norm
from sharded.replay.calls import Call, found_in

aten = torch.ops.aten
Run = Callable[[], Any]

COPIES = (aten.clone.default, aten._to_copy.default)
ADD_NORM = inspect.unwrap(norm.add_norm)


def as_recorded(call: Call, function: Callable[..., Any] | None = None) -> Run:
    """It serves any call. As everywhere here, `call` has got tensors in place of its views."""
    run = partial(function or call.function, *call.args, **call.kwargs)
    return partial(_run_and_copy, run, call.results) if any(each is not None for each in call.results) else run


def _run_and_copy(run: Run, targets: list[Any]) -> None:
    for target, result in zip(targets, found_in(run(), Tensor), strict=True):
        if target is not None:
            target.copy_(result)


def without_copy(call: Call) -> Run | None:
    """For a call that can be told where to put its results."""
    results: list[Any] = call.results
    if call.function is ADD_NORM:
        return partial(ADD_NORM, *call.args, out=results[0], total=results[1])
    if not results or any(each is None for each in results):
        return None
    if call.function in COPIES:
        return partial(results[0].copy_, call.args[0])
    variant, names = compat.out_variant(call.function)
    if len(names) != len(results):
        return None
    return partial(variant, *call.args, **call.kwargs, **dict(zip(names, results, strict=True)))
