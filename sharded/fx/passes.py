"""The pass, its three rewriters, its report, and the `torch.compile` back end."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from torch.fx import Graph, GraphModule, Node

from sharded.fx.flow import Flow
from sharded.fx.fusion import MARK, FusingGraph
from sharded.fx.matching import NO_ALL_REDUCE, NO_NORM, Match, Matcher
from sharded.fx.nodes import kind_of
from sharded.fx.norms import NormNodes, norm_at
from sharded.fx.rewriting import Rewrite, keep_residuals_split, remove_dead_all_reduces

_log = logging.getLogger("sharded.fx")


class Candidate(NamedTuple):
    node: str  # the name of an all-reduce, or of a norm that has none before it
    fate: str  # "rewritten", "declined" or "removed"
    reason: str

    def __str__(self) -> str:
        return f"{self.node}: {self.fate}, {self.reason}"


class Report(list[Candidate]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no all-reduce and no norm"


def _norms(flow: Flow) -> Iterator[NormNodes]:
    """Found one at a time, since rewriting one changes the nodes around the next."""
    for node in flow.graph.nodes:
        if not node.meta.get(MARK) and (norm := norm_at(flow, node)):
            yield norm


def _checked(min_tokens: int | None, transparent_ops: Iterable[Any]) -> tuple[int | None, tuple]:
    if min_tokens is not None and (type(min_tokens) is not int or min_tokens < 0):
        raise ValueError(f"min_tokens must be None or an integer that is not negative, not {min_tokens!r}")
    markers = (transparent_ops,) if callable(transparent_ops) else tuple(transparent_ops)
    if not all(map(callable, markers)):
        raise ValueError(f"transparent_ops must hold ops or functions, as nodes do, not {transparent_ops!r}")
    return min_tokens, markers


class _Rewriter:
    _pattern: ClassVar[int]

    def __init__(self, min_tokens: int | None = None, transparent_ops: Iterable[Any] = ()) -> None:
        self.min_tokens, self.transparent_ops = _checked(min_tokens, transparent_ops)

    def apply(self, graph: Graph) -> int:
        """Rewrites `graph` in place, and returns the number of matches. Recompile its module afterwards."""
        if not isinstance(graph, Graph):
            raise TypeError(f"apply takes a torch.fx.Graph, such as `module.graph`, not {type(graph).__name__}")
        return self._rewrite(graph, {})

    def _rewrite(self, graph: Graph, fates: dict[Node, Candidate]) -> int:
        matcher, count = Matcher(Flow(graph, self.transparent_ops), self.min_tokens), 0
        for norm in _norms(matcher.flow):
            match = matcher.match(norm)
            if isinstance(match, Match) and match.pattern == self._pattern:
                for node in match.root.all_reduces():
                    fates[node] = Candidate(node.name, "rewritten", f"pattern {self._pattern}, with {norm.last.name}")
                Rewrite(matcher, match).run()
                count += 1
        if count:
            keep_residuals_split(Flow(graph, self.transparent_ops))
            graph.__class__ = FusingGraph
        return count


class Pattern1Rewriter(_Rewriter):
    """All-reduce → norm."""

    _pattern = 1


class Pattern2Rewriter(_Rewriter):
    """All-reduce → `add_rms_norm2`."""

    _pattern = 2


class Pattern3Rewriter(_Rewriter):
    """All-reduce → add → norm, or all-reduce → `add_rms_norm`."""

    _pattern = 3


class SequenceParallelPass:
    """Turns all-reduce → (add) → norm into reduce-scatter → norm → all-gather, and keeps the residual split.

    Every rank must pass the same graph, and hold the same residual and norm weights, as tensor parallelism does.
    Candidates with fewer than `min_tokens` tokens (by default, the group's size) are left alone. `transparent_ops`
    return their first argument unchanged, and may be dropped.
    """

    def __init__(self, min_tokens: int | None = None, transparent_ops: Iterable[Any] = ()) -> None:
        self.min_tokens, self.transparent_ops = _checked(min_tokens, transparent_ops)
        self.report = Report()  # of the last call

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any] = ()) -> GraphModule:
        """Rewrites `module` in place. It takes `example_inputs` so that it can be a back end of `torch.compile`."""
        if not isinstance(module, GraphModule):
            raise TypeError(
                f"the pass takes a torch.fx.GraphModule, not {type(module).__name__}: "
                "use make_fx(model)(*inputs) or torch.export.export(model, inputs).module()"
            )
        self.report = Report()
        for part in module.modules():  # the branches of a `cond`, for example, are graphs of their own
            if isinstance(part, GraphModule):
                self.report += self._rewrite(part.graph)
                part.recompile()
        _log.info("sequence-parallel pass:\n%s", self.report)
        return module

    def _rewrite(self, graph: Graph) -> list[Candidate]:
        flow = Flow(graph, self.transparent_ops)
        fates = {node: Candidate(node.name, "removed", "nothing reads it") for node in remove_dead_all_reduces(flow)}
        for rewriter in Pattern1Rewriter, Pattern2Rewriter, Pattern3Rewriter:
            rewriter(self.min_tokens, self.transparent_ops)._rewrite(graph, fates)
        matcher = Matcher(Flow(graph, self.transparent_ops), self.min_tokens)
        for norm in _norms(matcher.flow):
            if matcher.match(norm) == NO_ALL_REDUCE:
                fates[norm.last] = Candidate(norm.last.name, "declined", NO_ALL_REDUCE)
        for node in graph.nodes:
            if kind_of(node) == "all_reduce":
                fates[node] = Candidate(node.name, "declined", matcher.reasons.get(node, NO_NORM))
        return [fates[node] for node in sorted(fates)]


def backend(module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None) -> Callable:
    """`torch.compile(model, backend="sharded_sp", options=...)`, where `options` are the pass's arguments."""
    return SequenceParallelPass(**options or {})(module).forward
