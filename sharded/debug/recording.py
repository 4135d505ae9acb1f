"""Dumps the output of every module of a model."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from sharded.debug.checksums import checksums_of
from sharded.debug.dumping import Folder, description_of, piece_of, writer_for
from sharded.debug.local import LocalOutputs
from sharded.tensor.sharded_tensor import ShardedTensor


@contextmanager
def record(model: nn.Module, folder: Folder) -> Iterator[None]:
    """Dumps every module's output into `folder`, for `sharded compare`. Each call of `model` is a step."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"record takes an nn.Module and then a folder, but got a {type(model).__name__} first")
    recorder = _Recorder(model, folder)
    # Global hooks, because modules that find hooks of their own, as torch's transformer layers do, take another path.
    with register_module_forward_pre_hook(recorder.before), register_module_forward_hook(recorder.after):
        yield


class _Recorder:
    def __init__(self, model: nn.Module, folder: Folder) -> None:
        self._model, self._writer, self._local = model, writer_for(folder), LocalOutputs(model)
        self._names = {id(module): (name or "output", module) for name, module in model.named_modules()}
        self._seen: set[str] = set()
        # Every rank of a sharded model runs every module, so each must leave a file even for a plain output.
        self._group = next((piece_of(p).group for p in model.parameters() if _has_shards(p)), ())

    def before(self, module: nn.Module, args: Any) -> None:
        if module is self._model:
            self._writer.begin_step()

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) not in self._names:
            return
        module_name, more = self._names[id(module)][0], {}
        if module_name not in self._seen:
            self._seen.add(module_name)
            weights = module.named_parameters(recurse=False)
            more["weights"] = {name: checksums_of(piece_of(each)) for name, each in weights if not each.is_meta}
        for name, leaf in _tensors(module_name, output):
            tensor = self._local.placed(module, leaf)
            if tensor is None:
                warnings.warn(f"record leaves out {name}, whose layout is not known", stacklevel=2)
                continue
            piece = piece_of(tensor)
            piece = piece._replace(group=piece.group or self._group)
            self._writer.write(name, piece, description_of(tensor), module=module_name, **more)


def _has_shards(parameter: Tensor) -> bool:
    return isinstance(parameter, ShardedTensor) and not parameter.is_meta


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Other objects are left alone, such as a KV cache, which would repeat all earlier steps."""
    if isinstance(value, Tensor):
        yield name, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    for key, item in items:
        yield from _tensors(f"{name}[{key}]", item)
