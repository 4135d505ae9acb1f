"""Finds out what a model's own linear layer or norm computes, by running its code on small weights."""

import copy
import inspect
from itertools import product
from typing import Any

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


def shape_and_eps(module: Any) -> tuple[tuple[int, ...], float | None]:
    shape = module.normalized_shape if hasattr(module, "normalized_shape") else module.weight.shape
    if hasattr(module, "variance_epsilon") or hasattr(module, "eps"):
        return tuple(shape), module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return tuple(shape), _measured_eps(module, shape)


@unobserved
@autocast.blind
@torch.no_grad()
def _measured_eps(module: nn.Module, shape: Any) -> float:
    """For a norm that has it in its code. A row that is far smaller is only divided by its root."""
    x = torch.zeros(1, 1, *shape, dtype=torch.float32, device="cpu")
    x.view(-1)[0], x.view(-1)[-1] = 1e-15, -1e-15

    def gain(weight: float) -> float:
        values = {name: x.new_full(shape, weight * (name == "weight")) for name, _ in module.named_parameters()}
        return float(_tried(module, values, x).flatten()[0]) / 1e-15

    return float(f"{abs(gain(2) - gain(1)) ** -2:.5g}")


def _tried(module: nn.Module, parameters: dict[str, Tensor], input: Tensor, is_training: bool = False) -> Tensor:
    """Runs a copy, so that neither the module nor a global hook notices."""
    twin = copy.copy(module)
    vars(twin).update(training=is_training, _parameters=vars(module)["_parameters"] | parameters)
    with torch.random.fork_rng(devices=[]):
        return twin.forward(input)


@unobserved
@autocast.blind
def weight_offset(module: nn.Module, centered: bool) -> float | None:
    """Models define their own norms, and some differ (Gemma's uses 1 + weight), so try it out.

    The result is None if the module computes something else.
    """
    generator = torch.Generator().manual_seed(0)
    has_bias = getattr(module, "bias", None) is not None
    if has_bias and not centered:
        return None
    try:
        shape, eps = shape_and_eps(module)
        weight, bias, *rows = torch.randn(5, *shape, generator=generator, dtype=torch.float32, device="cpu")
        spike = torch.zeros_like(weight)
        spike.view(-1)[0] = 1
        # The second row shows eps. The last two and the large weight show a clamp, wherever it is applied.
        x = torch.stack([rows[0] + 1, rows[1] * (eps or 1e-7) ** 0.5, rows[2] * 1e6, spike]).unsqueeze(0)
        others = {"bias": bias} if has_bias else {}

        def matches(offset: float, scale: float, x: Tensor = x) -> bool:
            found = _tried(module, {"weight": weight * scale} | others, x, is_training=scale > 1)
            if centered:
                expected = F.layer_norm(x, shape, weight * scale, others.get("bias"), 1e-5 if eps is None else eps)
            else:
                expected = F.rms_norm(x, list(shape), weight * scale + offset, eps)
            return found.shape == expected.shape and torch.allclose(found, expected, 1e-4, 1e-5 * scale)

        for offset in (0.0,) if centered else (0.0, 1.0):
            if matches(offset, 1) and matches(offset, 1e6):
                return offset if matches(offset, 1, x.unflatten(1, (2, 2))) else None  # images may have channels first
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        pass
    return None
