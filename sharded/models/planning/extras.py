"""Finds what a user has added to a layer, and a parallel twin would lose. Trying the layer out doesn't show these."""

from torch import nn

from sharded import compat
from sharded.nn.transposed import is_transposed


def lost_hooks(module: nn.Module) -> str | None:
    """The reason to leave the module alone, if there is one. A style's own check sees forward hooks."""
    parameters = list(module.parameters(recurse=False))
    if any(compat.tensor_hooks(each) or compat.has_accumulation_hooks(each) for each in parameters):
        return "a parameter has hooks, which would be dropped; register them after parallelize"
    backward = compat.hook_tables(module)[2:]
    if parameters and (any(backward) or compat.state_dict_hooks(module) or compat.load_hooks(module)):
        return "a layer has hooks, which would be dropped; register them after parallelize"
    return None


def has_own_code(module: nn.Module) -> bool:
    """Such a layer is never replaced, since no trial shows all that its class does."""
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    return not (is_torchs or is_transposed(module)) or any(True for _ in module.buffers())
