"""Tries out whether a block's code gives the same result on each rank's own features as on all of them.

The trial runs a copy of the block whose linear layers are stubs. They give fixed random values and note their inputs,
so it needs no weights, and takes a few milliseconds. It fails for code that mixes heads, such as a norm across them.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.kernels import autocast
from sharded.kernels.modes import unobserved
from sharded.layout import Span
from sharded.models import families
from sharded.models.blocks.attention import Overridden, OwnHeads
from sharded.models.blocks.heads import Heads, scaled
from sharded.models.planning.flow import features_of, is_linear, join
from sharded.models.planning.structure import LocalSplit, Pairing

_BATCH, _STEPS = 2, (3, 1)  # a prompt, and then one new token
_LARGEST_PARAMETER = 1 << 24


class Findings(NamedTuple):
    """A split that passed its trial, and what the trial saw."""

    split: LocalSplit
    tried: frozenset[str]  # the arguments that it passed
    untried: dict[str, Any]  # the other arguments, and the values that they had
    alibi: str | None  # the argument that has ALiBi's biases, if the block takes them
    cached_heads: str | None  # "queries" or "keys", if the cache holds such heads
    outputs_by_head: frozenset[int]  # the positions of results, such as attention weights, that have heads in dim 1


class TriedBlock(NamedTuple):
    pairing: Pairing
    findings: Findings
    holds_blocks: bool


@unobserved
@autocast.blind
@torch.inference_mode(False)
@torch.no_grad()
def first_that_passes(block: nn.Module, pairing: Pairing, holds_blocks: bool) -> Findings | None:
    """A block that holds other blocks lets ShardedTensors in, so they must not meet its local features."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        trial, before = _Trial(block, pairing), torch.get_rng_state()
        references = trial.whole_runs()
        if not references or not torch.equal(torch.get_rng_state(), before):
            return None
        for split in pairing.local_splits:
            # Untried arguments would make it pass ShardedTensors, which have to gather a KV head that is repeated.
            if trial.untried and split.heads and split.heads.cuts_a_group and split.heads.kv_count > 1:
                continue
            if trial.passes(split, references, holds_blocks):
                return trial.findings(split, references)
    return None


@autocast.blind
@torch.inference_mode(False)
@torch.no_grad()
def draws_nothing(block: nn.Module, pairing: Pairing) -> bool:
    """Whether the block, with its modules in the modes that they are in, runs and leaves the generator as it was."""
    with compat.without_torch_functions(), compat.without_dispatch_modes(), torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        runs = _Trial(block, pairing, keeps_modes=True).whole_runs()
        return bool(runs) and torch.equal(torch.get_rng_state(), before)


class _Setting(NamedTuple):
    implementation: str
    rotary: tuple[int, bool] = (2, False)  # the width of the position embeddings, and whether they are complex
    mask: str = "scores"  # or "flags", or the running "counts" of tokens that sparse attention takes
    alibi_sequences: int = 0  # for how many sequences it gets ALiBi's biases


class _Seen(NamedTuple):
    """A tensor that left the code under trial."""

    place: str  # "row", "layer", "cache" or "output"
    tensor: Tensor
    position: int = 0  # among the outputs


class _Trial:
    def __init__(self, block: nn.Module, pairing: Pairing, keeps_modes: bool = False) -> None:
        self._block, self._pairing, self._keeps_modes = block, pairing, keeps_modes
        self._owner = _relative(pairing.owner, pairing.block)
        self._random: dict[tuple, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)
        inputs = (each for each in block.get_submodule(self._owner).children() if is_linear(each))
        self._width = features_of(next(inputs))[0]
        self._row_inputs, self._row_outputs = features_of(block.get_submodule(_relative(pairing.row, pairing.block)))
        parameters = inspect.signature(block.forward).parameters.values()
        self._defaults = {
            each.name: None if each.default is each.empty else each.default
            for each in parameters
            if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }
        self._heads = pairing.local_splits[0].heads
        self._alibi = next((name for name in families.ALIBI_ARGUMENTS if self._heads and name in self._defaults), None)
        self._tried = frozenset(self._arguments(_Setting("eager"), 0, 1, None))
        self.untried = {name: value for name, value in self._defaults.items() if name not in self._tried}

    def whole_runs(self) -> dict[_Setting, list[_Seen]]:
        """What the code does with all features, in each setting that it runs in."""
        owner = self._block.get_submodule(self._owner)
        sizes = [size for name in families.ROTARY_SIZES if (size := families.first_count(owner, (name,)))]
        rotaries = [each for size in sizes for each in [(size, False), (size // 2, False), (size // 2, True)]]
        if not rotaries or "position_embeddings" not in self._tried:
            rotaries = [(2, False)]
        runs = {}
        for implementation, sequences in product(("eager", "sdpa"), (0, 1, _BATCH) if self._alibi else (0,)):
            for mask, rotary in product(("scores", "flags", "counts"), dict.fromkeys(rotaries)):
                setting = _Setting(implementation, rotary, mask, sequences)
                if seen := self._run(setting):
                    runs[setting] = seen
                    break
        return runs

    def passes(self, split: LocalSplit, references: dict[_Setting, list[_Seen]], holds_blocks: bool) -> bool:
        for setting, whole in references.items():
            for rank in range(len(split.row.held)):
                expected = [each._replace(tensor=self._own_part(each, split, rank)) for each in whole]
                if not _same(self._run(setting, split, rank), expected):
                    return False
                if holds_blocks and not _same(self._run(setting, split, rank, poisoned=True), expected, only="row"):
                    return False
        return len(_cached_heads(split, references)) <= 1

    def findings(self, split: LocalSplit, references: dict[_Setting, list[_Seen]]) -> Findings:
        outputs = [each for run in references.values() for each in run if each.place == "output"]
        by_head = frozenset(each.position for each in outputs if _heads_in(each, split.heads))
        alibi = self._alibi if any(setting.alibi_sequences for setting in references) else None
        cached = next(iter(_cached_heads(split, references)), None)
        return Findings(split, self._tried, self.untried, alibi, cached, by_head)

    def _own_part(self, seen: _Seen, split: LocalSplit, rank: int) -> Tensor:
        if seen.place == "row" and split.heads:
            return _part(seen.tensor, -1, scaled([split.heads.queries[rank]], self._row_inputs // split.heads.count))
        if seen.place == "row":
            return _part(seen.tensor, -1, list(split.row.held[rank]))
        heads = _heads_in(seen, split.heads)
        return _part(seen.tensor, 1, [getattr(split.heads, heads)[rank]]) if heads else seen.tensor

    def _run(
        self, setting: _Setting, split: LocalSplit | None = None, rank: int = 0, poisoned: bool = False
    ) -> list[_Seen]:
        """Runs the block whole, or as one rank would. It has seen nothing if the code raised.

        In a poisoned run, all that doesn't come from a column layer is NaN.
        """
        seen: list[_Seen] = []
        cache = _Cache(seen, getattr(self._block, "config", None))
        try:
            block = self._stubbed(self._block, self._pairing.block, setting)
            for stub in (each for each in block.modules() if isinstance(each, _Stub)):
                stub.seen, stub.is_row = seen, stub.name == self._pairing.row
                stub.spans = list(split.columns[stub.name].held[rank]) if split and stub.name in split.columns else None
                stub.poisoned = poisoned and stub.spans is None
            owner = block.get_submodule(self._owner)
            own_heads = OwnHeads(owner, split.heads, self._row_inputs, rank) if split and split.heads else None
            for step, tokens in enumerate(_STEPS):
                past = sum(_STEPS[:step])
                arguments = self._arguments(setting, past, tokens, cache, poisoned) | self.untried
                if self._heads and self._alibi and setting.alibi_sequences:
                    alibi = self.values("alibi", setting.alibi_sequences * self._heads.count, 1, past + tokens)
                    arguments[self._alibi] = own_heads.own_alibi(alibi) if own_heads else alibi
                output = (
                    own_heads.run(block.forward, (), arguments, Tensor.detach)
                    if own_heads
                    else block.forward(**arguments)
                )
                for position, item in enumerate(output if isinstance(output, tuple) else [output]):
                    seen += _outputs(item, position, cache)
        except Exception:  # the model's code may raise anything for inputs that it doesn't expect
            return []
        return seen if any(each.place == "row" for each in seen) else []

    def _arguments(
        self, setting: _Setting, past: int, tokens: int, cache: Any, poisoned: bool = False
    ) -> dict[str, Any]:
        """Those of the block's arguments for which we know a fitting value."""
        if self._defaults.keys().isdisjoint(families.CACHE_ARGUMENTS):
            past = 0
        width, is_complex = setting.rotary
        cos, sin = (self.values(name, _BATCH, tokens, width) for name in ("cos", "sin"))
        positions, keys = torch.arange(past, past + tokens), torch.arange(past + tokens)
        causal = torch.zeros(_BATCH, 1, tokens, len(keys), dtype=torch.float32)
        causal.masked_fill_(keys > positions[:, None], torch.finfo(torch.float32).min)
        masks = {"scores": causal, "flags": causal < 0, "counts": torch.arange(len(keys) + 1).repeat(_BATCH, 1)}
        scale = math.nan if poisoned else 1.0
        residual = self.values("residual", _BATCH, tokens, self._row_outputs) * scale
        known = {
            "position_embeddings": torch.complex(cos, sin) if is_complex else (cos, sin),
            "position_ids": positions.expand(_BATCH, -1),
            "cache_position": positions,
            "prev_topk_indices": keys.expand(_BATCH, tokens, -1),
            "use_cache": True,
            "output_attentions": setting.implementation == "eager",
            **dict.fromkeys(families.CACHE_ARGUMENTS, cache),
            **dict.fromkeys(families.MASK_ARGUMENTS, masks[setting.mask]),
            **dict.fromkeys(families.RESIDUAL_ARGUMENTS, residual),
            next(iter(self._defaults), ""): self.values("input", _BATCH, tokens, self._width) * scale,
        }
        return {name: value for name, value in known.items() if name in self._defaults}

    def values(self, name: str, *shape: int) -> Tensor:
        """Random values, which are the same in every run."""
        if (name, shape) not in self._random:
            self._random[name, shape] = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return self._random[name, shape].clone()

    def _stubbed(self, module: Any, name: str, setting: _Setting) -> Any:
        """A copy without hooks, and with made-up values in all its tensors. By default it is in eval mode."""
        if module is None:
            return None
        if is_linear(module):
            return _Stub(module, name, self)
        twin = copy.copy(module)
        vars(twin).update(vars(nn.Module()), training=self._keeps_modes and module.training)
        if "config" in vars(module):
            vars(twin)["config"] = Overridden(module.config, _attn_implementation=setting.implementation)
        for attribute, child in compat.child_table(module).items():
            compat.child_table(twin)[attribute] = self._stubbed(child, join(name, attribute), setting)
        for attribute, tensor in (compat.parameter_table(module) | compat.buffer_table(module)).items():
            compat.parameter_table(twin)[attribute] = self._made_up(tensor, join(name, attribute))
        return twin

    def _made_up(self, tensor: Tensor | None, name: str) -> Tensor | None:
        if tensor is None:
            return None
        if not tensor.is_floating_point():
            return torch.tensor(tensor.dtype is torch.bool, dtype=tensor.dtype).expand(tensor.shape)
        if tensor.numel() > _LARGEST_PARAMETER:
            raise ValueError(f"{name} is too large for a trial")
        return self.values(name, *tensor.shape).abs() + 0.5


class _Stub(nn.Module):
    """Stands in for a linear layer. Code that reads its weight's values fails, since there are none."""

    seen: list[_Seen]
    spans: list[Span] | None  # the features that it gives, if not all
    is_row: bool
    poisoned: bool

    def __init__(self, layer: Any, name: str, trial: _Trial) -> None:
        super().__init__()
        self.name, self._trial = name, trial
        self.in_features, self.out_features = features_of(layer)
        self.weight = torch.empty(layer.weight.shape, dtype=torch.float32, device="meta")
        self.bias = None if layer.bias is None else self.weight.new_empty(self.out_features)

    def forward(self, input: Tensor) -> Tensor:
        self.seen.append(_Seen("row" if self.is_row else "layer", input.clone()))
        output = self._trial.values(f"{self.name} {len(self.seen)}", *input.shape[:-1], self.out_features)
        if self.poisoned:
            return output * math.nan
        if self.spans is None:
            return output
        return _part(output, -1, self.spans).contiguous()


class _Cache:
    """Offers only what is safe with a rank's own heads, so code that needs more of a cache fails the trial."""

    def __init__(self, seen: list[_Seen], config: Any) -> None:
        self._seen, self._config = seen, config
        self._states: tuple[Tensor, ...] = ()

    def __getattr__(self, name: str) -> Any:
        """Other states, such as those of a sparse attention's indexer, must be the same on every rank."""
        if not name.startswith("update_") and "compress" not in name:
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._seen += [_Seen("layer", each.clone()) for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
            return getattr(self._real, name)(*args, **kwargs)

        return call

    @cached_property
    def _real(self) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self._config)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self._seen += [_Seen("cache", each.clone()) for each in (keys, values)]
        earlier = self._states or (keys[..., :0, :], values[..., :0, :])
        self._states = torch.cat([earlier[0], keys], -2), torch.cat([earlier[1], values], -2)
        return self._states

    def get_seq_length(self, layer: int = 0) -> int:
        return self._states[0].shape[-2] if self._states else 0


def _outputs(item: Any, position: int, cache: _Cache) -> Iterator[_Seen]:
    if isinstance(item, Tensor):
        yield _Seen("output", item, position)
    elif item is not None and item is not cache:
        raise TypeError("a result of this kind could carry local features out of the block")


def _heads_in(seen: _Seen, heads: Heads | None) -> str | None:
    """Which heads a tensor should have in its dim 1. The comparison then shows whether it does."""
    if heads is None or seen.tensor.ndim != 4:
        return None
    if seen.place == "cache" and seen.tensor.shape[1] == heads.kv_count:
        return "keys"
    is_cached_or_extra = seen.place == "cache" or (seen.place == "output" and seen.position > 0)
    return "queries" if is_cached_or_extra and seen.tensor.shape[1] == heads.count else None


def _cached_heads(split: LocalSplit, references: dict[_Setting, list[_Seen]]) -> set[str | None]:
    return {_heads_in(each, split.heads) for run in references.values() for each in run if each.place == "cache"}


def _same(found: list[_Seen], expected: list[_Seen], only: str | None = None) -> bool:
    return len(found) == len(expected) and all(
        a.tensor.shape == b.tensor.shape and torch.allclose(a.tensor, b.tensor, rtol=1e-4, atol=1e-4)
        for a, b in zip(found, expected, strict=True)
        if only in (None, b.place)
    )


def _part(tensor: Tensor, dim: int, spans: list[Span]) -> Tensor:
    return torch.cat([tensor.narrow(dim, start, stop - start) for start, stop in [(0, 0), *spans]], dim)


def _relative(name: str, ancestor: str) -> str:
    return name.removeprefix(ancestor).removeprefix(".")
