"""A table of what a model's ranks hold."""

import math
import re

from torch import Tensor, nn

from sharded.models.blocks.experts import OwnExperts
from sharded.models.decoding.recordings import how_it_decodes
from sharded.models.outputs import gives_plain_outputs
from sharded.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from sharded.nn.packed import stored_parts
from sharded.nn.weights import group_of_model
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of

WHY_WHOLE = "_sharded_why_whole"  # the attribute in which a module says why its parameters are not split
_STYLES = {ColumnParallelLinear: "column", RowParallelLinear: "row", VocabParallelEmbedding: "vocab"}


class Table(str):
    __repr__ = str.__str__  # so that a notebook shows its lines


def describe(model: nn.Module) -> str:
    """A table of how each weight is split, or why it is whole, and the bytes on each rank. It never communicates.

    For a model that generates, a first line says whether its decode step is replayed, and if not, why.

    Args:
        model: Any `nn.Module`, split or not.

    Example:
        >>> model = sharded.parallelize(torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False)), {"0": "column"})
        >>> print(sharded.describe(model))
        parameter          shape   split               bytes on rank 0  bytes on rank 1
        0.weight           [6, 4]  column, dim 0: 3/3               48               48
        others (0)                 whole                             0                0
        total                                                       48               48
        share of 96 bytes                                        50.0%            50.0%
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"describe takes an nn.Module, not {type(model).__name__}")
    aliases: dict[Tensor, list[str]] = {}
    for named in model.named_parameters(remove_duplicate=False):
        for name, parameter in stored_parts(*named):
            aliases.setdefault(parameter, []).append(name)
    splits = {each: _split(each) for each in aliases if isinstance(each, ShardedTensor)}
    ranks = range(max((len(held) for _, held in splits.values()), default=1))
    alike: dict[tuple, list[str]] = {}
    others = []
    for parameter, (name, *tied) in aliases.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(parameter, ShardedTensor):
            how, held = splits[parameter]
            gathered = "result gathered" if gives_plain_outputs(owner) else None
            how = ", ".join(filter(None, [_style_of(owner), how, gathered, *(f"tied to {other}" for other in tied)]))
        elif parameter.ndim > 1 and WHY_WHOLE in vars(owner):
            how, held = f"whole: {vars(owner)[WHY_WHOLE]}", (parameter.nbytes,) * len(ranks)
        else:
            others.append(parameter.nbytes)
            continue
        alike.setdefault((re.sub(r"\b\d+\b", "*", name), str(list(parameter.shape)), how, held), []).append(name)

    rows: list[tuple[str, str, str, list[int]]] = []
    for (pattern, shape, how, held), names in alike.items():
        if len(names) > 2:
            rows.append((f"{pattern} ({len(names)})", shape, how, [len(names) * size for size in held]))
        else:
            rows += [(name, shape, how, list(held)) for name in names]
    rows.append((f"{'others' if rows else 'all'} ({len(others)})", "", "whole", [sum(others) for _ in ranks]))
    totals = [sum(sum(row[3][rank : rank + 1]) for row in rows) for rank in ranks]
    size = sum(each.nbytes for each in aliases)
    table = _aligned(
        [
            ["parameter", "shape", "split", *(f"bytes on rank {rank}" for rank in ranks)],
            *([*row[:3], *(f"{each:,}" for each in row[3])] for row in [*rows, ("total", "", "", totals)]),
            [f"share of {size:,} bytes", "", "", *(f"{each / (size or 1):.1%}" for each in totals)],
        ]
    )
    group = group_of_model(model) if callable(getattr(model, "generate", None)) else None
    return Table(f"{how_it_decodes(model, group)}\n{table}" if group else table)


def _style_of(module: nn.Module) -> str | None:
    if isinstance(vars(module).get("forward"), OwnExperts):
        return "experts"
    if isinstance(module, nn.MultiheadAttention):
        return "column"
    return next((style for kind, style in _STYLES.items() if isinstance(module, kind)), None)


def _split(parameter: ShardedTensor) -> tuple[str, tuple[int, ...]]:
    """How a parameter is split: in words, and in bytes on each rank."""
    layout = form_of(parameter).layout
    ranks = range(layout.grid.size)
    dims = []
    for dim in layout.split_dims:
        sizes = ["+".join(str(stop - start) for start, stop in layout.held(rank, dim)) or "0" for rank in ranks]
        dims.append(f"dim {dim}: {'/'.join(sizes)}")
    how = ", ".join(dims) or "whole"
    if layout.has_repeats:
        how += " with repeats"
    return how, tuple(math.prod(layout.local_shape(rank)) * parameter.itemsize for rank in ranks)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    cells = [[(str.ljust if at < 3 else str.rjust)(cell, widths[at]) for at, cell in enumerate(row)] for row in rows]
    return "\n".join("  ".join(row) for row in cells)
