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
    """Dumps the output of every module of a model, for as long as the `with` block lasts.

    Record one run on a single process and one on several ranks, and `sharded compare` names the first output that
    differs. Each call of `model` is a step. Recording never communicates, and doesn't change what the model computes.

    Args:
        model: A plain or a parallelized model. Its own output is named "output", and the others after their modules.
        folder: Where this rank writes its files. It is made if need be, and must not hold another run's dump.

    Example:
        >>> from pathlib import Path
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 4))
        >>> model = sharded.parallelize(model, {"0": "column", "1": "row"})
        >>> with torch.no_grad(), sharded.debug.record(model, "dumps"):
        ...     y = model(torch.ones(2, 4))
        >>> dist.barrier()
        >>> for path in sorted(Path("dumps").glob("*rank=1*")):
        ...     print(path.name)
        step=0___rank=1___dump_index=1___name=0.pt
        step=0___rank=1___dump_index=2___name=1.pt
        step=0___rank=1___dump_index=3___name=output.pt
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"record takes an nn.Module and then a folder, but got a {type(model).__name__} first")
    recorder = _Recorder(model, folder)
    # Global hooks, because modules that find hooks of their own, as torch's transformer layers do, take another path.
    with register_module_forward_pre_hook(recorder.before), register_module_forward_hook(recorder.after):
        yield


class _Recorder:
    def __init__(self, model: nn.Module, folder: Folder) -> None:
        self._model = model
        self._writer = writer_for(folder)
        self._local_outputs = LocalOutputs(model)
        # By id, since a module may not be hashable. Holding each one keeps another from getting its id.
        self._modules = {id(module): (name, module) for name, module in model.named_modules()}
        self._seen: set[str] = set()
        # Every rank of a sharded model runs every module, so each must leave a file even for a plain output.
        self._ranks = _ranks_of(model)

    def before(self, module: nn.Module, args: Any) -> None:
        if module is self._model:
            self._writer.begin_step()

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) not in self._modules:
            return
        module_name, _ = self._modules[id(module)]
        if not module_name:
            module_name = "output"
        extra_meta: dict[str, Any] = {"module": module_name}
        if module_name not in self._seen:
            self._seen.add(module_name)
            extra_meta["weights"] = _weight_checksums(module)
        for name, leaf in _tensors(module_name, output):
            tensor = self._local_outputs.placed(module, leaf)
            if tensor is None:
                warnings.warn(f"record leaves out {name}, whose layout is not known", stacklevel=2)
                continue
            piece = piece_of(tensor)
            if not piece.group:
                piece = piece._replace(group=self._ranks)
            self._writer.write(name, piece, description_of(tensor), **extra_meta)


def _ranks_of(model: nn.Module) -> tuple[int, ...]:
    """The global ranks over which the model is split, or none for a plain model."""
    for parameter in model.parameters():
        if isinstance(parameter, ShardedTensor) and not parameter.is_meta:
            return piece_of(parameter).group
    return ()


def _weight_checksums(module: nn.Module) -> dict[str, Any]:
    weights = module.named_parameters(recurse=False)
    return {name: checksums_of(piece_of(weight)) for name, weight in weights if not weight.is_meta}


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor in an output, with a name such as "attn[0]".

    Other objects are left alone, such as a KV cache, which would repeat all earlier steps.
    """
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
