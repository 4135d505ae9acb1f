"""Finds out what a subclass of a stock layer computes, by running its code on small weights."""

import copy
import inspect
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded.kernels import autocast
from sharded.kernels.modes import unobserved

_IN_FEATURES, _OUT_FEATURES = 12, 8
_MAGNITUDES = (1e-6, 1.0, 1e6)  # a clamp or a threshold shows only at the extremes


@unobserved
@autocast.blind
@torch.no_grad()
def computes_linear(module: nn.Linear) -> bool:
    """Whether its `forward` is `F.linear` and no more. The module's own weights are not read, so they may be meta."""
    if [*module.children(), *module.buffers()] or len(inspect.signature(module.forward).parameters) != 1:
        return False
    generator = torch.Generator().manual_seed(0)

    def draw(magnitude: float, *shape: int) -> Tensor:
        # In float64, so that rounding to any other dtype shows.
        return magnitude * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    small = copy.copy(module)
    small.in_features, small.out_features = _IN_FEATURES, _OUT_FEATURES
    with torch.random.fork_rng(devices=[]):  # its code may draw numbers
        for training, magnitude, batch in product((False, True), _MAGNITUDES, [(5,), (2, 3)]):
            x, weight = draw(magnitude, *batch, _IN_FEATURES), draw(magnitude, _OUT_FEATURES, _IN_FEATURES)
            bias = None if module.bias is None else draw(magnitude**2, _OUT_FEATURES)
            vars(small).update(training=training, _parameters={"weight": weight, "bias": bias})
            try:
                torch.testing.assert_close(
                    small.forward(x), F.linear(x, weight, bias), rtol=0, atol=1e-12 * magnitude**2
                )
            except Exception:  # it is someone else's code, on sizes that it may not expect
                return False
    return True
