"""One recorded decode step of a model: its fixed inputs, cache and outputs, and the program between them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharded.comm import Group
from sharded.models import families
from sharded.models.decoding.cache_outline import CacheOutline, Part
from sharded.models.decoding.fixed_cache import FixedCache
from sharded.models.inputs import is_cache, mark_caches
from sharded.replay import simplifying
from sharded.replay.calls import CannotReplay, found_in, mapped
from sharded.replay.graph import Graph, check_capturable
from sharded.replay.program import Program, ValueChanged, are_close
from sharded.replay.recorder import Recorder
from sharded.replay.snapshot import ATOMS
from sharded.tensor.form import Form

_GROWING_MASKS = ("attention_mask", "decoder_attention_mask")


class StepInputs:
    """The arguments of a step. Two steps with equal `facts` fit one recording."""

    def __init__(self, arguments: dict[str, Any], is_encoder_decoder: bool) -> None:
        self.all_arguments, self.arguments = arguments, dict(arguments)  # the second lacks the cache and the mask
        names = [name for name, each in arguments.items() if is_cache(each) or name in families.CACHE_ARGUMENTS]
        if len(names) != 1 or arguments[names[0]] is None:
            raise CannotReplay("its steps take no cache")
        self.cache_name, self.cache = names[0], self.arguments.pop(names[0])
        mask_name = _GROWING_MASKS[is_encoder_decoder]
        mask = self.arguments.get(mask_name)
        self.mask_name = mask_name if type(mask) is Tensor and mask.ndim == 2 else None
        self.mask: Any = self.arguments.pop(mask_name) if self.mask_name else None  # it has a place for each token
        self.tensors = found_in(self.arguments, Tensor)
        of_mask = None if self.mask is None else (len(self.mask), self.mask.dtype, self.mask.device)
        self.facts = self.cache_name, of_mask, _facts_of(self.arguments)


def _facts_of(value: Any) -> Any:
    if type(value) is Tensor:
        return value.shape, value.dtype, value.device
    if isinstance(value, dict):
        return type(value), *value, *map(_facts_of, value.values())
    if isinstance(value, tuple | list):
        return type(value), *map(_facts_of, value)
    if not isinstance(value, ATOMS):
        raise CannotReplay(f"a step takes a {type(value).__name__}")
    return value


@dataclass
class _Slot:
    """Stands for a tensor among the outputs, or without a number, for the cache."""

    number: int | None
    form: Form | None = None  # of a split tensor


def _taken_apart(output: Any, cache: Any) -> tuple[Any, list[Tensor]]:
    """The output with slots, in plain containers, and this rank's tensors for those."""
    tensors: list[Tensor] = []

    def with_slots(value: Any) -> Any:
        if isinstance(value, Tensor):
            local, form = Part.of(value)
            tensors.append(local)
            return _Slot(len(tensors) - 1, form)
        if isinstance(value, dict):
            return {key: with_slots(each) for key, each in value.items()}
        if type(value) in (tuple, list):
            return type(value)(map(with_slots, value))
        if value is not cache and not isinstance(value, ATOMS):
            raise CannotReplay(f"a step returns a {type(value).__name__} that it was not given")
        return _Slot(None) if value is cache else value

    return with_slots(output), tensors


class Recording:
    """Making one doesn't communicate. It takes the inputs of the step before the one that the cache is ready for.

    The first replay is then of another token at another position, so its check shows any that was taken for constant.
    """

    def __init__(
        self,
        call: Callable[..., Any],
        inputs: StepInputs,
        outline: CacheOutline,
        group: Group,
        weights: Collection[int],
    ) -> None:
        self._group, self.cache = group, FixedCache(outline)
        with torch.inference_mode(False):
            self._inputs = [torch.empty_like(each, memory_format=torch.contiguous_format) for each in inputs.tensors]
            self._mask = inputs.mask_name and inputs.mask.new_empty(len(inputs.mask), outline.room.capacity)
        self.cache.load(outline)
        self._take(inputs, outline.length - 1)
        recorder = Recorder(self.cache.tensors)
        outputs = [recorder.view_of(each) for each in self._record(recorder, call, inputs, outline)]
        guard = simplifying.for_reads(recorder.calls)
        calls, outputs = simplifying.for_outputs(recorder.calls, outputs)
        self._guard = Program(guard, [], group, weights) if guard else None
        self._program = Program(calls, outputs, group, weights)
        self._graph: Graph | None = None
        self.why_no_graph = ""
        dtypes = {view.dtype for each in calls for view in each.outputs if view.dtype.is_floating_point}
        self._rounding = max(torch.finfo(each).eps for each in dtypes)
        self.nbytes = self.cache.nbytes + self._program.nbytes
        self._holders = self.cache.holders()

    def _record(self, recorder: Recorder, call: Any, inputs: StepInputs, outline: CacheOutline) -> list[Tensor]:
        fixed = iter(self._inputs)
        arguments = mapped(inputs.arguments, Tensor, lambda _: next(fixed))
        if inputs.mask_name:
            arguments[inputs.mask_name] = self._mask
        with recorder.recording(), self._group.ledger.diverted() as noted:
            with self.cache.twin(outline) as twin:
                output = call(**arguments, **{inputs.cache_name: twin})
            self._output_type = type(output)
            self._template, tensors = _taken_apart(output, twin)
            self._output_count = len(tensors)
            # Eager layers have the ranks compare their inputs one by one. A replay has them compared all at once.
            by_dtype: dict[torch.dtype, list[Tensor]] = {}
            for each in noted:
                by_dtype.setdefault(each.dtype, []).append(each.flatten())
            return tensors + [torch.cat(each) for each in by_dtype.values()]

    def check_capturable(self) -> None:
        check_capturable(self._program, self._group)

    def capture(self) -> None:
        self._graph = Graph(self._program, self._group)

    def do_without_graph(self, reason: str) -> None:
        is_on_gpu = any(each.type == "cuda" for each in self._program.devices)
        self._graph, self.why_no_graph = None, reason if is_on_gpu else ""

    def _take(self, inputs: StepInputs, position: int) -> None:
        for fixed, given in zip(self._inputs, inputs.tensors, strict=True):
            fixed.copy_(given)
        if inputs.mask_name:
            mask: Any = self._mask
            count = inputs.mask.shape[1]
            if count != position + 1:
                raise CannotReplay("its attention mask doesn't have one place for each token in its cache")
            mask[:, :count] = inputs.mask
            mask[:, count:] = 1  # the causal mask hides these. Recurrent layers take the last for the new token's.
        self.cache.position.fill_(position)

    def prepare(self, inputs: StepInputs) -> None:
        """Raises CannotReplay unless the step does with these inputs what was recorded."""
        self._take(inputs, self.cache.length)
        try:
            if self._guard:
                self._guard.run()
        except ValueChanged:
            raise CannotReplay("a step reads on the host a value that changes from token to token") from None

    def run(self) -> None:
        (self._graph or self._program).run()

    def finish(self) -> Any:
        """Gives the model's outputs."""
        outputs, cache = self._program.outputs, self.cache.served
        for noted in outputs[self._output_count :]:
            self._group.ledger.note("generate", {"the input of one of the layers": noted}, thorough=noted.is_cpu)
        mark_caches([cache], self._group)
        self.cache.hand_out()

        def filled(slot: _Slot) -> Any:
            if slot.number is None:
                return cache
            return Part(outputs[slot.number].clone(), slot.form).tensor()

        return self._output_type(**mapped(self._template, _Slot, filled))

    def gave_the_same_as(self, output: Any, cache: Any) -> bool:
        """Compares the last run with an eager step from the same state."""
        template, expected = _taken_apart(output, cache)
        found = self._program.outputs[: self._output_count] + self.cache.newest()
        expected += self.cache.newest_in(CacheOutline(cache))
        is_alike = template == self._template and len(found) == len(expected)
        return is_alike and are_close(found, expected, self._rounding)

    def let_go(self, *, is_kept: bool) -> bool:
        """Returns whether it may serve another cache, which it can't while anyone has a view of this one's."""
        self.cache.let_go(copies=is_kept)
        return is_kept and self.cache.holders() == self._holders
