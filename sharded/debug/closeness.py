"""How far apart two tensors are, and whether rounding explains it."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Wider than for one op, since rounding adds up over a model's layers.
_RTOL_BY_EPS = {2.0**-52: 1e-10, 2.0**-23: 1e-4, 2.0**-10: 1e-2, 2.0**-7: 5e-2}
_MASKED = -9000  # attention masks are -10000 or less
_TAIL = 256  # in real models, the largest rounding error is up to about 110 times the median one
_CHUNK = 1 << 18


class Tolerance(NamedTuple):
    """An element passes if |found - expected| <= atol + rtol * |expected|. None stands for the dtype's default."""

    rtol: float | None = None
    atol: float | None = None


class Difference(NamedTuple):
    rtol: float
    atol: float
    count: int  # type: ignore[assignment]  # of the elements that fail
    worst: tuple[int, ...] | None  # the failing element with the largest error
    absolute: float  # the largest error
    relative: float  # the norm of the errors over the norm of the expected values


def default_rtol(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    eps = torch.finfo(dtype).eps
    return _RTOL_BY_EPS.get(eps, eps)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _chunks(flat: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Keeps the float64 temporaries small."""
    return ((start, flat[start : start + _CHUNK]) for start in range(0, len(flat), _CHUNK))


def _is_ordinary(values: Tensor) -> Tensor:
    return values.isfinite() & (values != 0) & (values.real > _MASKED)


def _typical_magnitude(flat: Tensor) -> float:
    """A sum's rounding follows the size of its terms, so an element near zero is as noisy as its neighbours.

    A median, without zeros and masks, so that neither those nor a few outliers can hide an error.
    """
    chunks = (values[_is_ordinary(values)] for values in (_wide(chunk) for _, chunk in _chunks(flat)))
    return statistics.median_low([chunk.abs().median().item() for chunk in chunks if len(chunk)] or [0.0])


def _noise_ceiling(expected: Tensor, found: Tensor, magnitude: float, rtol: float) -> float:
    """How far the worst element may stray. Rounding has long tails, but only errors that are small overall count."""
    medians, norm, count = [], 0.0, 0
    for start, chunk in _chunks(expected):
        values, errors = _wide(chunk), _errors(chunk, found[start : start + _CHUNK])
        if len(ratios := (errors / (magnitude + values.abs()))[_is_ordinary(values) | (errors > 0)]):
            medians.append(ratios.median().item())
            norm, count = math.hypot(norm, ratios.norm().item()), count + len(ratios)
    return max(rtol, _TAIL * statistics.median_low(medians)) if count and norm <= rtol * math.sqrt(count) else rtol


def _errors(expected: Tensor, found: Tensor) -> Tensor:
    """Zero where both hold the same NaN or infinity, and infinite where only one does."""
    a, b = _wide(expected), _wide(found)
    errors = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
    if expected.dtype == found.dtype and not default_rtol(found.dtype):
        return errors.maximum((expected != found).double())  # float64 can't tell large integers apart
    return errors


def difference(expected: Tensor, found: Tensor, tolerance: Tolerance) -> Difference:
    """The shapes must be equal. Of two dtypes, the coarser sets the default tolerance."""
    default = max(default_rtol(expected.dtype), default_rtol(found.dtype))
    shape, expected, found = expected.shape, expected.detach().reshape(-1), found.detach().reshape(-1)
    magnitude = _typical_magnitude(expected) if default and tolerance.atol is None else 0.0
    rtol = default if tolerance.rtol is None else tolerance.rtol
    result = _measure(expected, found, shape, rtol, default * magnitude if tolerance.atol is None else tolerance.atol)
    if result.count and default and tolerance == Tolerance():
        rtol = _noise_ceiling(expected, found, magnitude, default)
        return _measure(expected, found, shape, rtol, rtol * magnitude) if rtol > default else result
    return result


def _measure(expected: Tensor, found: Tensor, shape: tuple[int, ...], rtol: float, atol: float) -> Difference:
    count, worst, worst_error, absolute, error_norm, norm = 0, None, 0.0, 0.0, 0.0, 0.0
    for start, chunk in _chunks(expected):
        errors, sizes = _errors(chunk, found[start : start + _CHUNK]), _wide(chunk).abs().nan_to_num(0, 0)
        failing = errors.masked_fill((errors <= atol + rtol * sizes) & errors.isfinite(), 0)
        count += int(failing.count_nonzero())
        if failing.max() > worst_error:
            worst, worst_error = start + int(failing.argmax()), failing.max().item()
        absolute = max(absolute, errors.max().item())
        error_norm, norm = math.hypot(error_norm, errors.norm().item()), math.hypot(norm, sizes.norm().item())
    relative = error_norm and (error_norm / norm if norm and math.isfinite(error_norm) else math.inf)
    return Difference(rtol, atol, count, None if worst is None else unravel(worst, shape), absolute, relative)


def unravel(offset: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(offset // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
