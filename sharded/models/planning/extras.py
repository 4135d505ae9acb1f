"""Finds what a user has added to a layer, and a parallel twin would lose. Trying the layer out doesn't show these."""

import dis
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from sharded import compat
from sharded.models.planning.outside import OutsideState, steps_of

_CHANGE_GRADIENTS = {"apply", "data", "detach", "no_grad", "register_hook"}


def lost_hooks(module: nn.Module) -> str | None:
    """The reason to leave the module alone, if there is one. A style's own check sees forward hooks."""
    parameters = list(module.parameters(recurse=False))
    if any(compat.tensor_hooks(each) or compat.has_accumulation_hooks(each) for each in parameters):
        return "a parameter has hooks, which would be dropped; register them after parallelize"
    backward = compat.hook_tables(module)[2:]
    if parameters and (any(backward) or compat.state_dict_hooks(module) or compat.load_hooks(module)):
        return "a layer has hooks, which would be dropped; register them after parallelize"
    return None


def lost_code(module: nn.Module) -> str | None:
    """As `lost_hooks`, for the class of a linear layer, an embedding or a norm."""
    kind: Any = type(module)
    stock_starts = nn.Linear.reset_parameters, nn.Embedding.reset_parameters
    if isinstance(module, nn.Linear | nn.Embedding) and kind.reset_parameters not in stock_starts:
        return f"{kind.__name__} has a reset_parameters of its own"
    if OutsideState(module):
        return f"{kind.__name__} may keep state outside itself"
    for step in _steps_of(kind, "forward", set()):
        name = step.argval
        if step.opname == "STORE_ATTR" or name in _CHANGE_GRADIENTS:
            return f"{kind.__name__} may keep state or change gradients, as its code uses {name}"
        if isinstance(module, nn.Linear) and name in ("to", "type_as"):
            return f"{kind.__name__} may take inputs of other dtypes, as its code uses {name}"
        if name not in ("bias", "training") and isinstance(getattr(module, name, 0), bool | None):
            return f"what {kind.__name__} computes may change with its {name}"
    return None


def _steps_of(kind: type, method: str, seen: set[str]) -> Iterator[dis.Instruction]:
    """Each use of an attribute in a method that is not torch's, and in the methods that it names."""
    function = getattr(kind, method, None)
    if method in seen or not isinstance(function, FunctionType) or function.__module__.startswith("torch."):
        return
    seen.add(method)
    for step in steps_of(function.__code__):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            yield step
            yield from _steps_of(kind, step.argval, seen)
