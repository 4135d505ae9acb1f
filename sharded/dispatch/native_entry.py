"""Puts the native code of csrc/dispatch.cpp in front of an entry. It serves the calls whose step is in the cache."""

import copy
import ctypes
import inspect
from types import FunctionType, MethodType
from typing import Any

import torch

from sharded import compat
from sharded.dispatch.call import Entry, Step
from sharded.dispatch.local_step import recipe_of
from sharded.kernels import autocast, native
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import FIELD_NAMES, AliasState

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
_instance_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))


class StepCache(dict[tuple, Step]):
    """Steps by their keys. Native code keeps those that it has used, so steps may leave only through `clear`."""

    def clear(self) -> None:
        super().clear()
        if native.cpu is not None:
            native.cpu.forget_steps()


def configure(step_cache: StepCache) -> None:
    """The extension includes no torch header, so it is handed all that it uses."""
    if native.cpu is None:
        return
    objects: dict[str, Any] = {
        "step_cache": step_cache,
        "recipe_of": recipe_of,
        "ShardedTensor": ShardedTensor,
        "AliasState": AliasState,
        "Tensor": torch.Tensor,
        "Parameter": torch.nn.Parameter,
        "cpu": native.CPU,
        "MethodType": MethodType,
        "strided": torch.strided,
        "copy": copy.copy,
        "is_grad_enabled": torch.is_grad_enabled,
        "any_requires_grad": compat.any_requires_grad,
        "is_autocast_on": compat.is_autocast_on,
        "autocast_state": autocast.state,
        "get_default_dtype": torch.get_default_dtype,
        "is_inference_mode_enabled": torch.is_inference_mode_enabled,
        "make_wrapper": compat.make_wrapper,
        "forbid_data_ptr": compat.forbid_data_ptr,
    }
    native.cpu.configure_dispatch(objects | FIELD_NAMES)


def _apply(entry: Entry, args: tuple, kwargs: dict[str, Any] | None) -> Any:
    return entry(*args, **kwargs) if kwargs else entry(*args)


# The native one saves Python's copy of `kwargs`.
apply = _apply if native.cpu is None else native.cpu.apply
# For a real shard. The native one makes wrappers in batches.
wrap_quickly = wrap if native.cpu is None else native.cpu.wrap


def with_native_entry(entry: Entry) -> Entry:
    """Does what `entry` does, under its names. Without the extension it is `entry` itself."""
    return entry if native.cpu is None else named_as(entry, native.cpu.FastEntry(entry))


def named_as(entry: Entry, wrapper: Any) -> Entry:
    for name in "__module__", "__name__", "__qualname__", "__doc__":
        setattr(wrapper, name, getattr(entry, name))
    wrapper.__signature__ = _ANY_ARGUMENTS
    return wrapper


def as_method(entry: Entry, name: str) -> Any:
    """For a class's dict. Dynamo takes a method for torch's own if the tensor has one of its name."""
    if not inspect.isfunction(entry):
        return _instance_method(entry)  # it binds only the kinds of method that it knows
    method = FunctionType(entry.__code__, entry.__globals__, name, entry.__defaults__, entry.__closure__)
    method.__kwdefaults__, method.__doc__ = entry.__kwdefaults__, entry.__doc__
    return method
