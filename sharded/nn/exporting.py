"""Lets `torch.export` take a parallel model. Each rank's program holds that rank's shards, as plain constants."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from sharded import compat, dynamo
from sharded.errors import ShardingError
from sharded.fx.library import define_check, group_named
from sharded.nn.load_notes import compare_loads
from sharded.nn.packed import PackedWeight
from sharded.nn.weights import group_of_model
from sharded.tensor.sharded_tensor import ShardedTensor

# Of stored programs. It rises when an older release could load one, but would run it wrongly.
FORMAT_VERSION = 1


def export_with_own_shards(export: Callable[..., Any], /, mod: Any, *args: Any, **kwargs: Any) -> Any:
    model = mod  # torch's name for it, which users may write
    if any(isinstance(each, ShardedTensor) for each in compat.tree_leaves([args, kwargs])):
        raise ShardingError("a ShardedTensor input can't be exported: torch.export takes only plain inputs")
    if not isinstance(model, nn.Module) or not (group := group_of_model(model)):
        return export(model, *args, **kwargs)
    dynamo.require_compiling()
    compare_loads(model)
    rank, size, name = group.rank, group.size, group.name
    with (
        model.register_forward_pre_hook(lambda *_: _check_exporter(FORMAT_VERSION, rank, size, name)),
        _split_parameters_as_attributes(model),
        compat.stock_calls(model),
        dynamo.hiding_tensors(ShardedTensor),
    ):
        return export(model, *args, **kwargs)


@contextmanager
def _split_parameters_as_attributes(model: nn.Module) -> Iterator[None]:
    """Export makes a fake twin of every parameter, but takes an ordinary attribute as it is."""
    tables = {each: dict(compat.parameter_table(each)) for each in model.modules()}
    split = [
        (module, name)
        for module, table in tables.items()
        for name, parameter in table.items()
        if isinstance(parameter, ShardedTensor | PackedWeight)
    ]
    try:
        for module, name in split:
            vars(module)[name] = compat.parameter_table(module).pop(name)
        yield
    finally:
        for module, name in split:
            vars(module).pop(name, None)
            compat.parameter_table(module).clear()  # so that the order is as before
            compat.parameter_table(module).update(tables[module])


def _refuse_foreign_programs(version: int, rank: int, size: int, group_name: str) -> None:
    group = group_named(group_name)
    programs = group.all_gather_json([version, rank, size], "the start of an exported program")
    for runner, (its_version, exporter, ranks) in enumerate(programs):
        if its_version > FORMAT_VERSION:
            raise ShardingError(f"rank {runner} runs a program of format version {its_version}; upgrade sharded")
        if (exporter, ranks) != (runner, group.size):
            raise ShardingError(
                f"rank {runner} of {group.size} runs a program that rank {exporter} of {ranks} exported; "
                "a program holds one rank's shards, so save each rank's to a file of its own, and load it on that rank"
            )


_check_exporter = define_check(
    "_check_exporter", "int version, int rank, int size, str group_name", _refuse_foreign_programs
)
