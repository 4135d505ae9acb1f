"""Finds out what a model's own linear layer or norm computes, by running its code on small weights."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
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
def computes_linear(module: nn.Linear, with_gradients: bool = True) -> bool:
    """Whether its `forward` is `F.linear` and no more. The module's own weights are not read, so they may be meta."""
    if [*module.children(), *module.buffers()] or len(inspect.signature(module.forward).parameters) != 1:
        return False
    generator = torch.Generator().manual_seed(0)

    def draw(magnitude: float, *shape: int) -> Tensor:
        # In float64, so that rounding to any other dtype shows.
        return magnitude * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    def matches(training: bool, magnitude: float, batch: tuple, inputs: int, outputs: int) -> bool:
        x, weight = draw(magnitude, *batch, inputs), draw(magnitude, outputs, inputs)
        bias = None if module.bias is None else draw(magnitude**2, outputs)
        small = copy.copy(module)
        small.in_features, small.out_features = inputs, outputs

        def own(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return _tried(small, {"weight": weight, "bias": bias}, x, training)

        rounding = 1e-12 * magnitude**2 * inputs / _IN_FEATURES
        torch.testing.assert_close(own(x, weight, bias), F.linear(x, weight, bias), rtol=0, atol=rounding)
        return magnitude != 1 or not with_gradients or _has_gradients_of(F.linear, own, x, weight, bias)

    trials = [*product((False, True), _MAGNITUDES, [(5,), (2, 3)], [_IN_FEATURES], [_OUT_FEATURES])]
    # Code may depend on the real sizes, as that of a head which masks the padding of its vocabulary.
    trials += [(False, 1.0, (2,), module.in_features, 2), (False, 1.0, (2,), 2, module.out_features)]
    try:
        return all(matches(*each) for each in trials)
    except (Exception, SystemExit):  # it is someone else's code, on sizes that it may not expect
        return False


def _has_gradients_of(expected: Callable[..., Tensor], function: Callable[..., Tensor], *operands: Any) -> bool:
    """Code may detach a term, or reverse a gradient, and still give the same values."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [None if each is None else each.clone().requires_grad_() for each in operands]
        wanted = [each for each in leaves if each is not None]
        found, right = (torch.autograd.grad(each(*leaves).sin().sum(), wanted) for each in (function, expected))
    return all(
        torch.allclose(*pair, 1e-2, 1e-3 * float(pair[1].abs().max())) for pair in zip(found, right, strict=True)
    )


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


def _tried(module: nn.Module, parameters: dict[str, Any], input: Tensor, is_training: bool = False) -> Tensor:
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
        weight, drawn_bias, *rows = torch.randn(5, *shape, generator=generator, dtype=torch.float32, device="cpu")
        spike = torch.zeros_like(weight)
        spike.view(-1)[0] = 1
        # The second row shows eps. The last two and the large weight show a clamp, wherever it is applied.
        x = torch.stack([rows[0] + 1, rows[1] * (eps or 1e-7) ** 0.5, rows[2] * 1e6, spike]).unsqueeze(0)
        bias = drawn_bias if has_bias else None

        def own(x: Tensor, weight: Tensor, bias: Tensor | None, is_training: bool = True) -> Tensor:
            return _tried(module, {"weight": weight} | ({"bias": bias} if has_bias else {}), x, is_training)

        def standard(offset: float, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if centered:
                return F.layer_norm(x, shape, weight, bias, 1e-5 if eps is None else eps)
            return F.rms_norm(x, list(shape), weight + offset, eps)

        def matches(offset: float, scale: float, x: Tensor = x) -> bool:
            found, expected = own(x, weight * scale, bias, scale > 1), standard(offset, x, weight * scale, bias)
            return found.shape == expected.shape and torch.allclose(found, expected, 1e-4, 1e-5 * scale)

        for offset in (0.0,) if centered else (0.0, 1.0):
            if matches(offset, 1) and matches(offset, 1e6):
                is_alike = matches(offset, 1, x.unflatten(1, (2, 2)))  # images may have channels first
                is_alike = is_alike and _has_gradients_of(partial(standard, offset), own, x[:, :1], weight, bias)
                return offset if is_alike else None
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        pass
    return None
