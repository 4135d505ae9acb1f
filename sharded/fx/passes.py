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
    """One line of the report."""

    node: str  # the name of an all-reduce, or of a norm that has none before it
    fate: str  # "rewritten", "declined" or "removed"
    reason: str

    def __str__(self) -> str:
        return f"{self.node}: {self.fate}, {self.reason}"


class Report(list[Candidate]):
    def __str__(self) -> str:
        if not self:
            return "no all-reduce and no norm"
        return "\n".join(map(str, self))


def _norms(flow: Flow) -> Iterator[NormNodes]:
    """Finds the norms that the pass didn't make, one at a time: rewriting one changes the nodes around the next."""
    for node in flow.graph.nodes:
        if not node.meta.get(MARK) and (norm := norm_at(flow, node)):
            yield norm


def rewrite(
    graph: Graph, pattern: int, min_tokens: int | None, transparent_ops: tuple = (), only: Any = None
) -> list[tuple[str, list[Node]]]:
    """Rewrites each match of a pattern. Returns the name of each norm, and the all-reduces that it read.

    With `only`, it takes no other all-reduce than that op.
    """
    matcher, done = Matcher(Flow(graph, transparent_ops), min_tokens, only), []
    for norm in _norms(matcher.flow):
        match = matcher.match(norm)
        if isinstance(match, Match) and match.pattern == pattern:
            done.append((norm.last.name, match.root.all_reduces()))
            Rewrite(matcher, match).run()
    if done:
        keep_residuals_split(Flow(graph, transparent_ops))
        graph.__class__ = FusingGraph
    return done


class _Options:
    def __init__(self, min_tokens: int | None = None, transparent_ops: Iterable[Any] = ()) -> None:
        self.min_tokens = min_tokens
        self.transparent_ops = (transparent_ops,) if callable(transparent_ops) else tuple(transparent_ops)
        if min_tokens is not None and (type(min_tokens) is not int or min_tokens < 0):
            raise ValueError(f"min_tokens must be None or an integer that is not negative, not {min_tokens!r}")
        if not all(map(callable, self.transparent_ops)):
            raise ValueError(f"transparent_ops must hold ops or functions, as nodes do, not {transparent_ops!r}")


class _Rewriter(_Options):
    _pattern: ClassVar[int]

    def apply(self, graph: Graph) -> int:
        """Rewrites each match of this rewriter's pattern, in place.

        Args:
            graph: The graph of a traced module, with its shapes recorded. Recompile the module afterwards.

        Returns:
            The number of matches that were rewritten.

        Example:
            >>> from torch.fx.experimental.proxy_tensor import make_fx
            >>> ops, world = torch.ops.sharded, dist.group.WORLD.group_name
            >>> def layer(x):
            ...     return ops.rms_norm(ops.all_reduce(x, world), None, 1e-6)
            >>> x = torch.randn(4, 8)
            >>> module = make_fx(layer)(x)
            >>> sharded.fx.Pattern1Rewriter().apply(module.graph)
            1
            >>> code = module.recompile()
            >>> torch.allclose(module(x), layer(x))
            True
        """
        if not isinstance(graph, Graph):
            raise TypeError(f"apply takes a torch.fx.Graph, such as `module.graph`, not {type(graph).__name__}")
        return len(rewrite(graph, self._pattern, self.min_tokens, self.transparent_ops))


class Pattern1Rewriter(_Rewriter):
    """Turns all-reduce → norm into reduce-scatter → norm → all-gather.

    It is the first of the three rewriters that `SequenceParallelPass` runs.

    Args:
        min_tokens: A norm with fewer tokens than this is left alone. The default is the size of the group.
        transparent_ops: Ops or functions that return their first tensor unchanged. They may stand between the
            all-reduce and the norm, and may be dropped from the graph.

    Example:
        >>> from torch.fx.experimental.proxy_tensor import make_fx
        >>> ops, world = torch.ops.sharded, dist.group.WORLD.group_name
        >>> def layer(x):
        ...     return ops.rms_norm(ops.all_reduce(x, world), None, 1e-6)
        >>> module = make_fx(layer)(torch.ones(4, 8))
        >>> sharded.fx.Pattern1Rewriter().apply(module.graph)
        1
        >>> [node.name for node in module.graph.nodes if "sharded." in str(node.target)]
        ['reduce_scatter_default', 'rms_norm_default', 'all_gather_default']
    """

    _pattern = 1


class Pattern2Rewriter(_Rewriter):
    """Turns all-reduce → `add_rms_norm2` into reduce-scatter → `add_rms_norm2` → all-gather.

    It is the second of the three rewriters that `SequenceParallelPass` runs. A whole residual is sliced, and the sum
    is gathered too if something other than the next such norm reads it.

    Args:
        min_tokens: A norm with fewer tokens than this is left alone. The default is the size of the group.
        transparent_ops: Ops or functions that return their first tensor unchanged. They may stand between the
            all-reduce and the norm, and may be dropped from the graph.

    Example:
        >>> from torch.fx.experimental.proxy_tensor import make_fx
        >>> ops, world = torch.ops.sharded, dist.group.WORLD.group_name
        >>> def layer(x, residual):
        ...     return ops.add_rms_norm2(ops.all_reduce(x, world), residual, None, 1e-6)[0]
        >>> module = make_fx(layer)(torch.ones(4, 8), torch.ones(4, 8))
        >>> sharded.fx.Pattern2Rewriter().apply(module.graph)
        1
        >>> [node.name for node in module.graph.nodes if "sharded." in str(node.target)]
        ['reduce_scatter_default', '_slice_tokens_default', 'add_rms_norm2_default', 'all_gather_default']
    """

    _pattern = 2


class Pattern3Rewriter(_Rewriter):
    """Turns all-reduce → add → norm into reduce-scatter → add → norm → all-gather.

    It is the last of the three rewriters that `SequenceParallelPass` runs. It also takes all-reduce → `add_rms_norm`.

    Args:
        min_tokens: A norm with fewer tokens than this is left alone. The default is the size of the group.
        transparent_ops: Ops or functions that return their first tensor unchanged. They may stand between the
            all-reduce and the norm, and may be dropped from the graph.

    Example:
        >>> from torch.fx.experimental.proxy_tensor import make_fx
        >>> ops, world = torch.ops.sharded, dist.group.WORLD.group_name
        >>> def layer(x, residual):
        ...     return ops.rms_norm(ops.all_reduce(x, world) + residual, None, 1e-6)
        >>> module = make_fx(layer)(torch.ones(4, 8), torch.ones(4, 8))
        >>> sharded.fx.Pattern3Rewriter().apply(module.graph)
        1
        >>> [node.name for node in module.graph.nodes if "sharded." in str(node.target)]
        ['reduce_scatter_default', '_slice_tokens_default', 'add_rms_norm_default', 'all_gather_default']
    """

    _pattern = 3


class SequenceParallelPass(_Options):
    """Turns all-reduce → (add) → norm into reduce-scatter → norm → all-gather, and keeps the residual split.

    Each rank then normalises only its own tokens. Call the pass on a traced module, or give it to `torch.compile` as
    the back end. Afterwards its `report` says what became of each all-reduce, and why.

    Every rank must pass the same graph, and hold the same residual and norm weights, as tensor parallelism does.

    Args:
        min_tokens: A norm with fewer tokens than this is left alone. The default is the size of the group.
        transparent_ops: Ops or functions that return their first tensor unchanged. They may stand between the
            all-reduce and the norm, and may be dropped from the graph.

    Example:
        >>> from torch.fx.experimental.proxy_tensor import make_fx
        >>> def layer(x, residual):
        ...     total = torch.ops.sharded.all_reduce(x, dist.group.WORLD.group_name) + residual
        ...     return torch.nn.functional.layer_norm(total, [8])
        >>> x, residual = torch.randn(4, 8), torch.ones(4, 8)
        >>> graph_pass = sharded.fx.SequenceParallelPass()
        >>> fast = graph_pass(make_fx(layer)(x, residual))
        >>> print(graph_pass.report)
        all_reduce: rewritten, pattern 3, with native_layer_norm
        >>> with sharded.trace() as collectives:
        ...     y = fast(x, residual)
        >>> [event.kind for event in collectives.events]
        ['reduce_scatter', 'all_gather']
        >>> torch.allclose(y, layer(x, residual), atol=1e-5)
        True
    """

    def __init__(self, min_tokens: int | None = None, transparent_ops: Iterable[Any] = ()) -> None:
        super().__init__(min_tokens, transparent_ops)
        self.report = Report()  # of the last call

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any] = ()) -> GraphModule:
        """Rewrites a traced module in place, and replaces `report`.

        Args:
            module: What `make_fx`, `torch.export.export(...).module()` or Dynamo made of a model.
            example_inputs: Unused. It is here so that the pass can be a back end of `torch.compile`.

        Returns:
            `module` itself, recompiled.
        """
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
        for pattern in 1, 2, 3:
            for norm_name, nodes in rewrite(graph, pattern, self.min_tokens, self.transparent_ops):
                for node in nodes:
                    fates[node] = Candidate(node.name, "rewritten", f"pattern {pattern}, with {norm_name}")
        # Matches once more, only to learn why the rest were left alone.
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
