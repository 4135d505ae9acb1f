"""Asks an op's rule what it would do with operands that lie in a given way. Nothing runs, and no group is needed."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from sharded.dispatch.call import Call, Operand, apply_source, flatten, op_name, parameters_of
from sharded.dispatch.registry import Registration
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.kernels.native import CPU
from sharded.layout import Layout
from sharded.layout.signatures import OpSignature, Solution


class _Answered(Exception):
    """Stops a rule before it makes a step. Its argument is the solution."""


class _Question(Call):
    def __init__(self, rule: Registration, args: tuple, kwargs: dict, layouts: Mapping[Tensor, Layout]) -> None:
        self._layouts = layouts
        parameters = parameters_of(rule.source)
        super().__init__(op_name(rule.name), rule.func, parameters, args, kwargs, writes=False, lists=True)

    def _find_ranks(self, values: Sequence[Any]) -> None:
        self.grid, self.has_segments = next(iter(self._layouts.values())).grid, False

    def _describe(self, tensor: Tensor) -> Operand:
        layout = self._layouts.get(tensor, Layout(self.grid, tensor.shape))
        return Operand(layout, tensor.stride(), tensor.dtype, CPU, tensor.is_contiguous(), tensor in self._layouts)

    @property
    def group(self) -> Any:  # type: ignore[override]
        raise NoRule  # a rule that needs the ranks does more than torch's op

    def runs_on_shards(self, solution: Solution) -> None:
        raise _Answered(solution)


def ask(
    rule: Registration, args: tuple, kwargs: dict[str, Any], layouts: Mapping[Tensor, Layout]
) -> tuple[Layout, list[tuple[Tensor, Layout]]] | None:
    """How the result lies, and how each tensor among the arguments must, if torch's own op is right on the shards.

    The tensors have whole shapes, and may be on the meta device. Those in `layouts` lie as it says, and have no
    segments. The others are whole, and each rank may take a part of them. None means that the op does more than that.
    """
    call = _Question(rule, args, kwargs, layouts)
    try:
        made = call.bind(partial(apply_source, rule.source, rule.func, call))(call.values)
        if isinstance(made, OpSignature):
            by_signature(call, made)
    except _Answered as answer:
        (solution,) = answer.args
        given = flatten((*args, *kwargs.values()))
        needed = [
            (given[call.slot(name)], solution.inputs.get(name, operand.layout.whole()))
            for name, operand in call.operands.items()
        ]
        if not solution.summed_axes and all(layouts.get(tensor, layout) is layout for tensor, layout in needed):
            return solution.outputs[0], needed
    except (NoRule, IndexError, RuntimeError, TypeError, ValueError):  # or the op refuses these arguments
        pass
    return None
