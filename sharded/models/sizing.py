"""Says from its config alone what each rank would hold of a model.

The model is built on the meta device, and `parallelize` splits it over a group of ranks that don't exist.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded import compat
from sharded.models.files.lazy_loading import default_class
from sharded.models.meta_cache import CachedTensor, cache_after
from sharded.models.parallelize import parallelize
from sharded.models.quantised.formats import pack_as_configured, packed_weights
from sharded.nn.packed import stored_parts
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of

_COPIES_IN_TRAINING = 4  # a weight, its gradient, and AdamW's two moments


class Holding(NamedTuple):
    """What the ranks hold of one tensor, in bytes."""

    whole: int  # on one rank, where no cut repeats a block's scales
    by_rank: tuple[int, ...]
    units: int = 0  # of which no rank holds a fraction, such as experts. It is 1 for a whole tensor, and 0 if unknown.
    is_on_every_rank: bool = False  # even with more ranks than units

    def times(self, factor: int) -> Holding:
        return self._replace(whole=factor * self.whole, by_rank=tuple(factor * each for each in self.by_rank))


@dataclass(frozen=True)
class Footprint:
    """Some tensors on a number of ranks."""

    ranks: int
    holdings: list[Holding]

    def __add__(self, other: Footprint) -> Footprint:
        return Footprint(self.ranks, self.holdings + other.holdings)

    @property
    def by_rank(self) -> list[int]:
        return [sum(each.by_rank[rank] for each in self.holdings) for rank in range(self.ranks)]

    def least_on(self, ranks: int) -> float:
        """The busiest of that many ranks would hold no less than their mean, nor than the first one's units."""
        mean = first = 0.0
        for whole, _, units, is_on_every_rank in self.holdings:
            mean += whole / (min(ranks, units) if is_on_every_rank else ranks)
            first += whole // units * math.ceil(units / ranks) if units else 0
        return max(math.floor(mean), first)


class Sizes(NamedTuple):
    weights: Footprint
    cache: Footprint | None  # None if it is unknown
    training: Footprint
    is_packed: bool
    why_cache_is_unknown: str = ""

    def needed(self, trains: bool) -> Footprint:
        if trains:
            return self.training
        if self.cache is None:
            raise ValueError(f"the cache's size is unknown: {self.why_cache_is_unknown}; --context 0 leaves it out")
        return self.weights + self.cache


class Sizer:
    """For one model with a cache of `batch` sequences, which each have `context` tokens."""

    def __init__(self, config: Any, dtype: torch.dtype, context: int, batch: int, trust_remote_code: bool) -> None:
        self._config, self._dtype, self._trusts = config, dtype, trust_remote_code
        self._context, self._batch = context, batch
        self._known: dict[int, Sizes] = {}

    def sizes_on(self, ranks: int) -> Sizes:
        if ranks not in self._known:
            model = self._meta_model()
            uncut = {name: part.nbytes for named in model.named_parameters() for name, part in stored_parts(*named)}
            with _imagined_ranks(ranks):
                self._known[ranks] = self._measure(parallelize(model), ranks, uncut)
        return self._known[ranks]

    def fewest_ranks(self, memory: int, trains: bool, most: int) -> int | None:
        """More ranks may need more each, as when a cut repeats a KV head. So it tries every count that could fit."""
        on_two = self.sizes_on(2).needed(trains)
        for ranks in range(1, most + 1):
            if on_two.least_on(ranks) <= memory and max(self.sizes_on(ranks).needed(trains).by_rank) <= memory:
                return ranks
        return None

    def _meta_model(self) -> nn.Module:
        config = copy.deepcopy(self._config)
        try:
            kind = default_class(config)
        except ValueError:
            raise ValueError(
                f'this {config.model_type} config names no class that transformers has; add one to "architectures"'
            ) from None
        options = {"dtype": self._dtype, "attn_implementation": None}  # the config's may not be installed here
        try:
            with torch.device("meta"):
                if hasattr(kind, "from_config"):
                    model = kind.from_config(config, trust_remote_code=self._trusts, **options)
                else:
                    model = kind._from_config(config, **options)
            model.tie_weights()  # transformers 5.0 leaves that out on the meta device
        except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(f"no model can be built from this config ({type(error).__name__}: {error})") from error
        _keep_in_float32(model, self._dtype)
        pack_as_configured(model.to("meta"))  # older code makes some parameters on the CPU
        if packed_weights(model):
            model.requires_grad_(False)  # as PEFT does, whose adapters are all that can train
        return model.eval()

    def _measure(self, model: nn.Module, ranks: int, uncut: dict[str, int]) -> Sizes:
        weights, training = Footprint(ranks, []), Footprint(ranks, [])
        for name, parameter in model.named_parameters():
            for key, part in stored_parts(name, parameter):
                holding = _holding(part, ranks)._replace(whole=uncut.get(key, 0))
                weights.holdings.append(holding)
                training.holdings.append(holding.times(_COPIES_IN_TRAINING if parameter.requires_grad else 1))
        is_packed = bool(packed_weights(model))
        try:
            cached = cache_after(model, self._context) if self._context else []
        except ValueError as error:
            return Sizes(weights, None, training, is_packed, str(error))
        cache = Footprint(ranks, [_cached_holding(each, ranks).times(self._batch) for each in cached])
        return Sizes(weights, cache, training, is_packed)


def dtype_for(config: Any, name: str) -> torch.dtype:
    """Where a config names none, a load looks at the weights. This has none, and so takes the widest."""
    dtype = (config.dtype or config.get_text_config().dtype or "float32") if name == "auto" else name
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


@contextmanager
def _imagined_ranks(count: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    compat.init_fake_group(count)
    torch.set_num_threads(1)  # the planner's tensors are tiny, and on a busy host its threads would wait for each other
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        dist.destroy_process_group()


def _keep_in_float32(model: nn.Module, dtype: torch.dtype) -> None:
    """As transformers' loader does with the weights that a model names."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    patterns += getattr(model, "dtype_plan", None) or ()  # transformers 5.0 keeps these whatever the dtype
    if dtype is torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    for name, parameter in model.named_parameters():
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns):
            parameter.data = parameter.data.float()


def _holding(tensor: Tensor, ranks: int) -> Holding:
    if not isinstance(tensor, ShardedTensor):
        return Holding(tensor.nbytes, (tensor.nbytes,) * ranks, units=1, is_on_every_rank=True)
    layout = form_of(tensor).layout
    by_rank = tuple(math.prod(layout.local_shape(rank)) * tensor.itemsize for rank in range(ranks))
    stacks_experts = tensor.ndim == 3 and list(layout.split_dims) == [0]
    return Holding(tensor.nbytes, by_rank, units=len(tensor) if stacks_experts else 0)


def _cached_holding(cached: CachedTensor, ranks: int) -> Holding:
    tensor, heads = cached
    if heads is None:
        return _holding(tensor, ranks)
    of_one_head = tensor.nbytes // tensor.shape[1]
    by_rank = tuple(of_one_head * sum(stop - start for start, stop in spans) for spans in heads.held)
    return Holding(of_one_head * heads.length, by_rank, units=heads.length, is_on_every_rank=True)
