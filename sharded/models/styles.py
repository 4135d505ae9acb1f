"""The things that a plan can do to a module."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from sharded import compat
from sharded.comm import Group
from sharded.layout import Split
from sharded.models import outputs
from sharded.models.blocks import experts, routing
from sharded.models.blocks.heads import by_head
from sharded.nn.attention import AttendsByHead, DropsPadding
from sharded.nn.layers import (
    ColumnParallelLinear,
    ParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    check_float,
)
from sharded.nn.norms import LayerNorm, RMSNorm
from sharded.nn.splits import even_split, split_of_parts
from sharded.nn.traced_weights import ReadsSplitWeights
from sharded.nn.weights import Weights, assign, even_split_of
from sharded.ops.fused import want_segments

Cut = tuple[int, Split]  # a dim of a parameter, and how it is split


@dataclass(frozen=True)
class Style:
    name: ClassVar[str]

    def check(self, module: nn.Module) -> None:
        """Raises ValueError unless the module computes the same after `apply`."""
        check_float(module)

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        """The parameters that get split, by their names in the module."""
        return {}

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        """Returns what takes the module's place. By default that is the module itself, with its parameters split."""
        for name, (dim, split) in self.cuts(module, weights.group).items():
            assign(module, name, weights.split(module.get_parameter(name), dim, split))
        return module


@dataclass(frozen=True)
class _Linear(Style):
    layer: ClassVar[type[ParallelLinear]]
    features: Split | None = None  # even chunks by default

    def check(self, module: nn.Module) -> None:
        self.layer._check(module)

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        dim = self.layer._split_dim(module)
        return {"weight": (dim, self.features or even_split_of(group, module.weight, dim))}

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        return self.layer(module, weights, self.features)


@dataclass(frozen=True)
class Column(_Linear):
    name, layer = "column", ColumnParallelLinear

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        cuts = super().cuts(module, group)
        return cuts if module.bias is None else cuts | {"bias": (0, cuts["weight"][1])}


@dataclass(frozen=True)
class FusedColumn(Column):
    """For code that takes its result apart, if that is several layers' in one. The result keeps its segments."""

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        layer = super().apply(module, weights)
        vars(layer)["_keeps_segments"] = True
        want_segments(weights.group, self.cuts(module, weights.group)["weight"][1])
        return layer


@dataclass(frozen=True)
class GatheredColumn(Column):
    """For a result that the code after it needs whole, such as logits."""

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        layer = super().apply(module, weights)
        outputs.make_outputs_plain(layer)
        return layer


@dataclass(frozen=True)
class OwnColumn(Style):
    """A linear layer that keeps its class. Its code gets a split weight."""

    name = "column"
    features: Split | None = None  # even chunks by default

    def check(self, module: nn.Module) -> None:
        check_float(module)
        if "weight" not in dict(module.named_parameters()):
            raise ValueError("its weight is computed from other parameters")

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        names = [name for name, _ in module.named_parameters() if name in ("weight", "bias")]
        return dict.fromkeys(names, (0, self.features or even_split(group, module.weight.shape[0])))

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        if self.features:
            want_segments(weights.group, self.features)
        ReadsSplitWeights(module, only_in_exports=self.features is not None)
        return super().apply(module, weights)


@dataclass(frozen=True)
class OwnHead(OwnColumn):
    """Such as a language-model head that scales its logits."""

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        outputs.make_outputs_plain(module)
        return super().apply(module, weights)


@dataclass(frozen=True)
class OwnRow(OwnColumn):
    name = "row"
    is_summed: bool = False  # as by `SummedRow`

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        return {"weight": (1, self.features or even_split_of(group, module.weight, 1))}

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        if self.is_summed:
            outputs.make_result_whole(module)
        return super().apply(module, weights)


@dataclass(frozen=True)
class Row(_Linear):
    name, layer = "row", RowParallelLinear

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        want_segments(weights.group, self.cuts(module, weights.group)["weight"][1])
        return super().apply(module, weights)


@dataclass(frozen=True)
class SummedRow(Row):
    """For a sum that no norm would reduce."""

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        layer = super().apply(module, weights)
        outputs.make_result_whole(layer)
        return layer


@dataclass(frozen=True)
class Heads(Style):
    """For an `nn.MultiheadAttention`, whose `out_proj` becomes a row layer."""

    name = "column"
    features: Split

    def check(self, module: Any) -> None:
        if type(module).forward is not nn.MultiheadAttention.forward or "forward" in vars(module):
            raise ValueError(f"{type(module).__name__} has a forward of its own")
        if {name for name, _ in module.named_children()} != {"out_proj"} or compat.has_forward_hooks(module.out_proj):
            raise ValueError("its weights may be computed from other parameters")

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        fused = split_of_parts([self.features.spans] * 3)
        cuts = dict.fromkeys(["in_proj_weight", "in_proj_bias"], (0, fused))
        cuts |= dict.fromkeys(["q_proj_weight", "k_proj_weight", "v_proj_weight"], (0, self.features))
        cuts |= dict.fromkeys(["bias_k", "bias_v"], (2, self.features))
        return {name: cuts[name] for name, _ in module.named_parameters(recurse=False) if name in cuts}

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        want_segments(weights.group, split_of_parts([self.features.spans] * 3))
        AttendsByHead(module)
        return super().apply(module, weights)


@dataclass(frozen=True)
class Encoder(Style):
    """For an `nn.TransformerEncoder` that would make nested tensors."""

    name = "whole"

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        if type(module).forward is nn.TransformerEncoder.forward:
            DropsPadding(module)
        module.use_nested_tensor = False
        return module


@dataclass(frozen=True)
class OwnVocab(Style):
    """An embedding that keeps its code, such as one that scales its result. That code gets a split weight."""

    name = "vocab"

    def check(self, module: nn.Module) -> None:
        check_float(module)
        if not isinstance(module, nn.Embedding) or "weight" not in dict(module.named_parameters()):
            raise ValueError(f"it must be an nn.Embedding with a plain weight, not {type(module).__name__}")
        if module.max_norm is not None:
            raise ValueError("an embedding with max_norm rewrites its weight, and can't be split")

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        return {"weight": (0, even_split(group, module.weight.shape[0]))}

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        ReadsSplitWeights(module)
        return super().apply(module, weights)


@dataclass(frozen=True)
class Vocab(OwnVocab):
    def check(self, module: nn.Module) -> None:
        VocabParallelEmbedding._check(module)

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        return VocabParallelEmbedding(module, weights)


@dataclass(frozen=True)
class SummedVocab(Vocab):
    """For a sum that no norm would reduce."""

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        layer = super().apply(module, weights)
        outputs.make_result_whole(layer)
        return layer


@dataclass(frozen=True)
class Norm(Style):
    name = "norm"
    gather: bool = True  # false where the code after it has no need of a whole tensor

    def check(self, module: nn.Module) -> None:
        if len(inspect.signature(module.forward).parameters) != 1:
            raise ValueError(f"{type(module).__name__} doesn't take just one tensor, as a norm does")
        self._layer(module)._check(module)

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        return self._layer(module)(module, weights, self.gather)

    @staticmethod
    def _layer(module: nn.Module) -> type[LayerNorm | RMSNorm]:
        try:
            LayerNorm._check(module)
        except ValueError:
            return LayerNorm if isinstance(module, nn.LayerNorm) else RMSNorm
        return LayerNorm


@dataclass(frozen=True)
class NormAcrossHeads(Style):
    """Its weights are split as the features are, so that their gradients need not travel."""

    name = "norm"
    features: Split

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        names = [name for name, each in module.named_parameters() if each.shape == (self.features.length,)]
        return dict.fromkeys(names, (0, self.features))


@dataclass(frozen=True)
class Experts(Style):
    name = "experts"

    def check(self, module: nn.Module) -> None:
        check_float(module)
        experts.check(module)

    def cuts(self, module: Any, group: Group) -> dict[str, Cut]:
        stacked, count = experts.stacked_parameters(module), experts.count_of(module)
        if experts.split_dim(module) == 1:
            return {name: (1, even_split(group, each.shape[1])) for name, each in stacked.items()}
        return {name: (0, by_head(experts.dealt(module, group), len(each) // count)) for name, each in stacked.items()}

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        splits = {name: split for name, (_, split) in self.cuts(module, weights.group).items()}
        super().apply(module, weights)
        if experts.is_routed(module):
            experts.OwnExperts(module, splits, weights.group)
            return module
        ReadsSplitWeights(module)
        if experts.split_dim(module) == 1:
            outputs.make_outputs_plain(module)
        return module


@dataclass(frozen=True)
class GatedSharedExpert(Style):
    """For the module that adds a gated shared expert to the routed ones."""

    name = "experts"

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        experts.GatesSharedExpert(module)
        return module


@dataclass(frozen=True)
class Router(Style):
    name = "whole"

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        routing.follow_first_rank(module, weights.group)
        return module


@dataclass(frozen=True)
class PlainInputs(Style):
    """For a module that stays whole, and whose ops would gather a ShardedTensor one by one."""

    name = "whole"

    def check(self, module: nn.Module) -> None:
        return None

    def apply(self, module: Any, weights: Weights) -> nn.Module:
        outputs.make_inputs_plain(module)
        return module


def first_that_fits(module: nn.Module, *styles: Style) -> Style:
    """Raises the last one's ValueError if none does."""
    for style in styles[:-1]:
        try:
            style.check(module)
        except ValueError:
            continue
        return style
    styles[-1].check(module)
    return styles[-1]
