"""Follows a model through a request: whether it is still as a recording knew it, and what rules a replay out."""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor

from sharded import compat, features
from sharded.comm import Group
from sharded.features import Feature
from sharded.kernels import autocast
from sharded.nn.whole_tensors import WholeTensors
from sharded.replay.code import is_known
from sharded.replay.snapshot import Snapshot


class ModelState:
    def __init__(self, model: Any, group: Group) -> None:
        self.snapshot, self.obstacle = Snapshot(model, *compat.global_forward_hook_tables()), obstacle(model, group)
        whole = WholeTensors(model).by_name().values() if group.size > 1 else ()
        self._whole: list[Tensor] = [each for each in whole if not each.is_inference()]
        self.note_eager_step()

    def is_unchanged(self) -> bool:
        earlier, self.snapshot = self.snapshot, self.snapshot.renewed()
        return self.snapshot.description == earlier.description

    def note_eager_step(self) -> None:
        self._versions = list(map(compat.version, self._whole))

    def has_uncompared_weights(self) -> bool:
        """Whether a whole weight has been written since the last eager step, which shows if the ranks' differ."""
        return self._versions != list(map(compat.version, self._whole))


def settings_of_torch(group: Group) -> tuple:
    """What lies outside the model, and decides which calls a step makes."""
    backends, host = torch.backends.cuda, group.connection.host
    return (
        host and weakref.ref(host),
        autocast.state(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        backends.matmul.fp32_precision,
        backends.flash_sdp_enabled(),
        backends.mem_efficient_sdp_enabled(),
        backends.cudnn_sdp_enabled(),
    )


def obstacle(model: Any, group: Group) -> str:
    """What rules a replay out, as far as that shows before a step has run."""
    if refusal := features.prepare(Feature.REPLAYING):
        return refusal
    if group.connection.checks:
        return "SHARDED_CHECK=1 compares the operands of every op"
    if has_users_hook(compat.global_forward_hook_tables()):
        return "there is a forward hook for all modules"
    for name, module in model.named_modules():
        name, forward = name or "the model", vars(module).get("forward") or type(module).forward
        if has_users_hook(compat.forward_hook_tables(module)):
            return f"{name} has a forward hook"
        if compat.is_compiled(module) or hasattr(forward, "_torchdynamo_orig_callable"):
            return f"{name} is compiled"
        attention = getattr(vars(module).get("config"), "_attn_implementation", None)
        if attention not in (None, "sdpa", "eager"):
            return f"its attention is {attention!r}, and not 'sdpa' or 'eager'"
    return ""


def has_users_hook(tables: list[dict]) -> bool:
    return any(tables) and not all(is_of_a_library(hook) for table in tables for hook in table.values())


def is_of_a_library(function: Any) -> bool:
    """Whether it is transformers', PEFT's or ours, and only computes."""
    function = getattr(function, "func", function)
    function = getattr(function, "__func__", function)
    # A decorator copies `__module__` from what it wraps, but not the globals.
    name = str(function.__globals__.get("__name__") if inspect.isfunction(function) else type(function).__module__)
    return name.startswith(("transformers.", "peft.", "sharded.")) and is_known(name)
