"""A compiled chain of ops on small shards, beside the same function compiled on DTensors. It runs on every rank."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.benchmarks.ops import draw, ours, theirs
from tools.benchmarks.timing import EAGER, OURS, Row, check, take_turns

BATCH, TOKENS, FEATURES = 4, 16, 32


def _chain(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    normed = F.layer_norm(x + y, (FEATURES,), weight, bias)
    shares = F.softmax(normed * y, dim=-1)
    scores = torch.bmm(shares, (normed - x).transpose(1, 2))
    return scores.view(BATCH, TOKENS * TOKENS) / 2


def chain(rounds: int) -> list[Row]:
    from torch._functorch import config as functorch_config
    from torch._inductor import config as inductor_config

    x, y, weight, bias = *draw(2, BATCH, TOKENS, FEATURES), *draw(2, FEATURES)
    compiled, rows = torch.compile(_chain, fullgraph=True), []
    for work, dim in ("compiled chain, where nothing travels", 0), ("compiled chain, over the split dim", 2):
        operands = ours(x, dim), ours(y, dim), weight, bias
        contenders = {
            OURS: partial(compiled, *operands),
            "DTensor": partial(compiled, theirs(x, dim), theirs(y, dim), theirs(weight), theirs(bias)),
            EAGER: partial(_chain, *operands),
        }
        # From these caches, a rank may get the code that DTensor has made for another.
        with functorch_config.patch(enable_autograd_cache=False), inductor_config.patch(fx_graph_cache=False):
            check(contenders, _chain(x, y, weight, bias))
        rows.append(Row(work, take_turns(contenders, rounds)))
        torch.compiler.reset()
    return rows
