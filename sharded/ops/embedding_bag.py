"""This op takes sums, means or maxima of rows of a table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import by_signature, solve_call
from sharded.errors import NoRule
from sharded.kernels.modes import unobserved
from sharded.kernels.wide import overflows_easily
from sharded.layout import Layout
from sharded.layout.signatures import OpSignature, pattern
from sharded.ops.index import INDEX_DTYPES, in_range
from sharded.tensor.sharded_tensor import rounded


@rule("F.embedding_bag")
def embedding_bag(
    call: Call,
    input: Operand,
    weight: Operand,
    offsets: Operand | None = None,
    max_norm: float | None = None,
    mode: str = "mean",
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **options: Any,
) -> Step:
    """Split ids are gathered. A split vocabulary leaves a pending sum, but for "max" each rank sends its result."""
    one_form = input.ndim == (2 if offsets is None else 1) and (offsets is None or offsets.ndim == 1)
    if max_norm is not None or not one_form or input.dtype not in INDEX_DTYPES or weight.ndim != 2:
        raise NoRule
    vocabulary = weight.shape[0]
    bags = input.shape[0] if offsets is None else offsets.shape[0]
    if offsets is not None and include_last_offset:
        bags -= 1
    if not (weight.layout.numel and bags > 0 and -vocabulary <= (padding_idx or 0) < vocabulary):
        raise NoRule
    ids = pattern(input.ndim)
    inputs = {"input": ids, "per_sample_weights": ids, "offsets": "offset", "weight": "vocabulary width"}
    if mode == "max":
        signature = OpSignature(inputs, ["? width"], merged="vocabulary")
    else:
        signature = OpSignature(inputs, ["? width"], summed="vocabulary")
    solution = solve_call(call, signature)
    (output,) = solution.outputs
    start, stop = solution.inputs["weight"].box(call.group.rank)[0]
    output = Layout(output.grid, (bags, weight.shape[1]), output.splits, output.pending)
    dtype = weight.dtype
    is_wide = bool(output.pending) and overflows_easily(dtype)

    @unobserved
    def local(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
        # A table with a row for each id, and one for padding, so that every rank runs torch's checks on the bags.
        flat, width = in_range(input, vocabulary, call.op).flatten(), weight.shape[1]
        rows = weight.new_full((len(flat) + 1, max(width, 1)), -torch.inf if mode == "max" else 0)
        if weight.numel():
            nearest = flat.clamp(start, stop - 1)
            rows[:-1] = torch.where((nearest == flat).unsqueeze(1), weight[nearest - start], rows[:-1])
        positions = torch.arange(len(flat), device=input.device, dtype=input.dtype).view_as(input)
        if padding_idx is not None:
            positions = positions.masked_fill(input == padding_idx % vocabulary, len(flat))
        if is_wide:
            rows, scales = rows.float(), options.get("per_sample_weights")
            if scales is not None and scales.dtype is weight.dtype:
                options["per_sample_weights"] = scales.float()
        bagged = F.embedding_bag(positions, rows, padding_idx=None if padding_idx is None else len(flat), **options)
        if mode == "max" and solution.inputs["weight"].splits[0]:
            bagged = call.across(solution.inputs["weight"], 0).group.stack(bagged, call.op).amax(0)
        return bagged[:, :width]

    step = by_signature(
        call, signature, lambda solution: local, solution=solution._replace(outputs=[output]), rehearse=False
    )
    return (lambda values: rounded(step(values), dtype, call.op)) if is_wide else step
