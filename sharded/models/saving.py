"""`save_pretrained` for a split model. Rank 0 runs the model's own method, and fetches each piece as it writes it."""

import hashlib
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.comm import Group
from sharded.models.lazy import Box, box_shape, lazy, lazy_view
from sharded.models.seams import import_transformers, intercepted, lazy_mode
from sharded.models.weight_files import write_file
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import local_of


def save_from_first_rank(
    group: Group, model: nn.Module, save: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Every rank calls this."""

    def check() -> tuple[dict[str, Any], dict[str, Any]]:
        if kwargs.get("distributed_checkpoint"):
            raise TypeError("save_pretrained doesn't take distributed_checkpoint; use torch.distributed.checkpoint")
        state = kwargs.pop("state_dict", None) or model.state_dict()
        split = {name: each for name, each in state.items() if isinstance(each, ShardedTensor)}
        if empty := [name for name, each in split.items() if each.is_meta]:
            raise ValueError(f"{empty[0]} is on the meta device, so it has no values to save")
        shapes = sorted((name, each.shape, str(each.dtype)) for name, each in split.items())
        return state, {"state dict": hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]}

    def write() -> None:
        try:
            with lazy_mode(), torch.no_grad(), _streaming(model):
                save(*args, state_dict=_lazy_state(group, state), **kwargs)
        finally:
            group.all_gather_json(None)

    def serve() -> None:
        while request := group.all_gather_json(None)[0]:
            name, spans = request
            state[name].detach()[tuple(slice(*span) for span in spans)].gather(dst=0)

    state = group.run_and_agree("save_pretrained", check)
    group.run_on_all("save_pretrained", write if group.rank == 0 else serve)


def _lazy_state(group: Group, state: dict[str, Any]) -> dict[str, Any]:
    def fetch(name: str, box: Box) -> Any:
        out = torch.empty(box_shape(box), dtype=state[name].dtype, device="cpu")
        group.all_gather_json([name, [[span.start, span.stop] for span in box]])
        return state[name].detach()[box].gather(dst=0, out=out)

    lazy_state = dict(state)
    tied: dict[tuple, Tensor] = {}
    for name, tensor in state.items():
        if isinstance(tensor, ShardedTensor):
            local, stand_in = local_of(tensor), lazy(tensor.shape, tensor.dtype, partial(fetch, name))
        elif type(tensor) in (Tensor, nn.Parameter):
            local, stand_in = tensor, lazy_view(tensor)
        else:
            continue
        elements = compat.storage_id(local), local.storage_offset(), local.stride(), tensor.shape, tensor.dtype
        lazy_state[name] = tied.setdefault(elements, stand_in)
    return lazy_state


def _streaming(model: nn.Module) -> ExitStack:
    """Any other library's `save_pretrained` fetches whole the tensors that it writes, such as an adapter's."""
    with ExitStack() as stack:
        if "transformers" in sys.modules and isinstance(model, import_transformers().PreTrainedModel):
            stack.enter_context(intercepted(import_transformers().modeling_utils, "safe_save_file", _write_weights))
            # Left alone, transformers writes only on the world's rank 0, which need not be in this group.
            stack.enter_context(mock.patch.object(model, "should_save_on_this_rank", bool, create=True))
        return stack.pop_all()


def _write_weights(original: Any, tensors: dict[str, Tensor], name: str, metadata: Any = None) -> None:
    file = Path(name)
    if first_of_several := re.fullmatch(r"model(.*)-00001-of-\d+\.safetensors", file.name):
        # An older save's index would load a mix if this one failed half way, and its single file would hide this one.
        variant = first_of_several[1]
        file.with_name(f"model.safetensors.index{variant}.json").unlink(missing_ok=True)
        file.with_name(f"model{variant}.safetensors").unlink(missing_ok=True)
    write_file(tensors, file, metadata)
