"""Lets `torch.export` take a parallel model. Each rank's program holds that rank's shards, as plain constants."""

from collections.abc import Callable
from typing import Any

from torch import nn

from sharded import compat
from sharded.nn.int8 import Int8Weight
from sharded.nn.load_notes import compare_loads
from sharded.tensor.sharded_tensor import ShardedTensor


def export_with_own_shards(export: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Export makes a fake twin of every parameter, so for its length the split ones are ordinary attributes."""
    if not isinstance(model, nn.Module):
        return export(model, *args, **kwargs)
    compare_loads(model)
    tables = {each: dict(compat.parameter_table(each)) for each in model.modules()}
    split = [
        (module, name)
        for module, table in tables.items()
        for name, parameter in table.items()
        if isinstance(parameter, ShardedTensor | Int8Weight)
    ]
    try:
        for module, name in split:
            vars(module)[name] = compat.parameter_table(module).pop(name)
        return export(model, *args, **kwargs)
    finally:
        for module, name in split:
            vars(module).pop(name, None)
            compat.parameter_table(module).clear()  # so that the order is as before
            compat.parameter_table(module).update(tables[module])
