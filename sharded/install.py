"""The one place where higher layers add to lower ones: above all, the members of ShardedTensor."""

import re
import sys
from typing import Any

import torch
from torch.nn.modules import module

from sharded import checkpoint, compat, dynamo, ops
from sharded.dispatch import aten, registry
from sharded.models import families, randomness
from sharded.models.adapters import patching, peft_patches, quantizing
from sharded.models.decoding.batches import patch_batching
from sharded.models.decoding.patches import patch_generation
from sharded.nn import layers, loading
from sharded.nn.exporting import export_with_own_shards
from sharded.nn.int8 import Int8Weight
from sharded.tensor.sharded_tensor import ShardedTensor

_TABLES: list[dict[str, Any]] = [
    registry.METHODS,  # each registered op that torch has as a method or an operator
    ops.attributes.PROPERTIES,  # shape, dtype, data and so on
    ops.view.PROPERTIES,  # T, mT and so on
    {"__copy__": ops.pickling.shallow_copy},
    checkpoint.METHODS,  # what torch.distributed.checkpoint calls
]


# Their code works on real tensors and real ranks, so a graph breaks where it is called.
_NOT_TRACED = re.compile(
    r"sharded\.(checkpoint|comm|debug|dispatch|kernels|launch|ops|specs|tensor(?!\.traced)|nn\.weights"
    r"|models\.(decoding\.joint|describe|files|parallelize|planning))\b"
)


def _guide_dynamo(_: Any) -> None:
    dynamo.hide_tensors([ShardedTensor, Int8Weight])
    dynamo.show_to_modes(randomness.RANDOM)
    for name in list(filter(_NOT_TRACED.match, sys.modules)):
        dynamo.hide_module(name)


def install() -> None:
    layers.TRANSPOSED_LINEARS.add(families.CONV1D)
    module.register_module_parameter_registration_hook(loading.watch)
    module.register_module_buffer_registration_hook(loading.watch)
    owner, gatherer = compat.STATE_DICT_GATHERER
    patching.when_imported(owner, lambda found: patching.around(found, gatherer, checkpoint.gather_state_dict))
    patching.when_imported("peft", peft_patches.patch_peft)
    patching.when_imported("peft.utils.hotswap", peft_patches.patch_hotswap)
    patching.when_imported("transformers.integrations.peft", peft_patches.patch_transformers)
    patching.when_imported("transformers.generation.utils", patch_generation)
    patching.when_imported("transformers.generation.continuous_batching.continuous_api", patch_batching)
    patching.when_imported("torchao.quantization.quant_api", quantizing.patch_torchao)
    tracer, exporter = compat.EXPORTER
    patching.when_imported(tracer, lambda found: patching.around(found, exporter, export_with_own_shards))
    patching.when_imported("torch._dynamo", _guide_dynamo)
    ShardedTensor.__torch_function__ = classmethod(registry.torch_function)  # type: ignore[assignment, method-assign]
    ShardedTensor.__torch_dispatch__ = classmethod(aten.torch_dispatch)  # type: ignore[assignment, method-assign]
    patching.around(torch.autograd, compat.ENGINE, ops.backward.run_engine)
    compat.allow_in_foreach_ops(ShardedTensor)
    for table in _TABLES:
        for name, member in table.items():
            if vars(ShardedTensor).get(name, member) is not member:
                raise ValueError(f"ShardedTensor.{name} is defined twice")
            setattr(ShardedTensor, name, member)
