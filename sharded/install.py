"""The one place where higher layers add to lower ones: above all, the members of ShardedTensor."""

from functools import cache
from typing import Any

from torch.nn.modules import module

from sharded import checkpoint, features, ops
from sharded.dispatch import aten, registry
from sharded.integrations.table import TABLE
from sharded.models import facade, families
from sharded.nn import loading, state_owners, transposed, whole_tensors
from sharded.specs.spec import BuiltInSpec
from sharded.tensor.scatter import scatter
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.training import world

_TABLES: list[dict[str, Any]] = [
    registry.METHODS,  # each registered op that torch has as a method or an operator
    ops.attributes.PROPERTIES,  # shape, dtype, data and so on
    ops.view.PROPERTIES,  # T, mT and so on
    {"__copy__": ops.pickling.shallow_copy},
    checkpoint.METHODS,  # what torch.distributed.checkpoint calls
]


@cache
def _watch_modules() -> None:
    for watch in loading.watch, state_owners.watch_if_split, whole_tensors.watch:
        module.register_module_parameter_registration_hook(watch)
        module.register_module_buffer_registration_hook(watch)
    module.register_module_module_registration_hook(whole_tensors.watch)


def install() -> None:
    BuiltInSpec._scatter = scatter
    transposed.TRANSPOSED_LINEARS.add(families.CONV1D)
    features.ON_FIRST_GROUP.append(_watch_modules)
    facade.ON_SPLIT.append(world.note_split)
    for integration in TABLE:
        integration.install()
    ShardedTensor.__torch_function__ = classmethod(registry.torch_function)  # type: ignore[assignment, method-assign]
    ShardedTensor.__torch_dispatch__ = classmethod(aten.torch_dispatch)  # type: ignore[assignment, method-assign]
    for table in _TABLES:
        for name, member in table.items():
            if vars(ShardedTensor).get(name, member) is not member:
                raise ValueError(f"ShardedTensor.{name} is defined twice")
            setattr(ShardedTensor, name, member)
