"""Turns a stock module's parameters into those of its parallel twin."""

from __future__ import annotations

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded import compat
from sharded.comm import Group, group_of
from sharded.comm.agreement.fingerprints import digest
from sharded.comm.reshard import select
from sharded.errors import ShardingError
from sharded.layout import Layout, Split
from sharded.nn import packed_cuts
from sharded.nn.packed import PackedWeight
from sharded.nn.splits import even_split, layout_along
from sharded.specs.spec import ChunkShardingSpec
from sharded.tensor.form import Form
from sharded.tensor.scatter import shard_tensor
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import form_of, local_of

_GROUP = "_group_of_model"


def device_facts(module: nn.Module, group: Group) -> dict[str, Any]:
    """For ranks to agree on. If the rank's GPU is still undecided, it becomes the module's."""
    return {"kind of device": sorted({group.locate(each.device).type for each in module.parameters()})}


def digest_of_tensors(named: Iterable[tuple[str, Tensor]]) -> str:
    return digest([(name, each.shape, each.dtype, each.is_meta) for name, each in named])


def in_order_of_names(named: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
    """Each tensor once. A module that registers them in the order of a set has another order on each rank."""
    return list({id(tensor): tensor for _, tensor in sorted(named, key=itemgetter(0))}.values())


def group_of_model(model: Any) -> Group | None:
    """The ranks that a model is split over, or None for a plain one."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if _GROUP in vars(module):
            return vars(module)[_GROUP]
        for parameter in compat.parameter_table(module).values():
            if isinstance(part := parameter.qdata if type(parameter) is PackedWeight else parameter, ShardedTensor):
                return form_of(part).group
    return None


def note_group_of(module: nn.Module, group: Group) -> None:
    """For a module whose parameters rest on more ranks than those that run it together."""
    vars(module)[_GROUP] = group


def refuse_after_fully_shard(model: nn.Module, op: str) -> None:
    """FSDP has fixed the shape and the kind of each parameter."""
    if any(_GROUP in vars(each) for each in model.modules()):
        raise ShardingError(f"{op} can't change the weights that fully_shard has taken; call it before fully_shard")


def unit_of(group: Group, weight: Tensor, length: int) -> int:
    """At which multiples a dim of a weight is best cut."""
    return packed_cuts.best_unit(weight.packed, length, group.size) if isinstance(weight, PackedWeight) else 1


def even_split_of(group: Group, weight: Tensor, dim: int) -> Split:
    return even_split(group, weight.shape[dim], unit=unit_of(group, weight, weight.shape[dim]))


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces a parameter or buffer, whose name may be dotted."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


class Weights:
    """Takes rank 0's values, so that ranks which were seeded differently still hold one model.

    A parameter that several modules share is converted once, and so stays tied. Meta parameters stay meta.
    """

    def __init__(self, process_group: ProcessGroup | None) -> None:
        self.process_group, self.group = process_group, group_of(process_group)
        self._converted: dict[tuple, tuple[Tensor, nn.Parameter]] = {}

    def split(self, parameter: Any, dim: int, split: Split | None = None) -> Any:
        """The parameter with `dim` in even chunks, unless `split` says otherwise."""
        if parameter is None:
            return None
        layout = layout_along(self.group, parameter.shape, dim, split or even_split_of(self.group, parameter, dim))
        key = (id(parameter), layout)
        if key not in self._converted:
            scatter = self._scatter_packed if isinstance(parameter, PackedWeight) else self._scatter
            shard = scatter(parameter.detach(), layout)
            # The original is kept too, so that its id is not reused.
            self._converted[key] = parameter, nn.Parameter(shard, parameter.requires_grad)
        return self._converted[key][1]

    def _scatter_packed(self, whole: Any, layout: Layout) -> Tensor:
        form = Form(self.group, whole.layout_of_matrix(layout))
        packed, layouts = packed_cuts.laid_out(whole.packed, form.layout)
        parts = map(self._scatter, packed_cuts.parts_of(packed), layouts)
        return whole.like(packed_cuts.with_parts(packed, parts), form=form)

    def _scatter(self, whole: Tensor, layout: Layout) -> Tensor:
        if layout.is_whole:
            return self.first_ranks(whole)
        ranks, (dim,) = range(self.group.size), layout.split_dims
        source = None if whole.is_meta else 0
        spec = ChunkShardingSpec(dim, ranks, [layout.local_shape(rank)[dim] for rank in ranks])
        if layout.segmented_dim is None:
            return shard_tensor(whole, spec, source, self.process_group)
        # No spec describes segments, but one does describe all ranks' buffers laid end to end.
        if self.group.rank == source:
            spans = [span for rank in ranks for span in layout.held(rank, dim)]
            packed = select(whole, dim, [(0, whole.shape[dim])], spans)
        else:
            packed = whole.new_empty(layout.packed().shape)
        return wrap(local_of(shard_tensor(packed, spec, source, self.process_group)), Form(self.group, layout))

    def whole(self, parameter: Any) -> Any:
        """The parameter as a plain one, with rank 0's values."""
        if parameter is None:
            return None
        key = (id(parameter),)
        if key not in self._converted:
            self._converted[key] = parameter, nn.Parameter(self.first_ranks(parameter), parameter.requires_grad)
        return self._converted[key][1]

    def take_first_ranks(self, tensors: Iterable[Tensor]) -> None:
        """Gives rank 0's values to the plain ones of these tensors, in place."""
        for tensor in tensors:
            if not tensor.is_meta and not isinstance(tensor, ShardedTensor | PackedWeight):
                values = self.first_ranks(tensor)
                if not values.equal(tensor):
                    tensor.detach().copy_(values)

    def first_ranks(self, tensor: Tensor) -> Tensor:
        """A copy of rank 0's values."""
        if tensor.is_meta:
            return tensor.detach()
        facts = {"shape": list(tensor.shape), "dtype": str(tensor.dtype), "kind of device": tensor.device.type}
        self.group.agree_on("parallelize", facts)
        return self.group.broadcast(tensor.detach(), 0, "parallelize")
