"""How far apart two tensors are, and whether rounding explains it."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sharded.debug import losses

# Wider than for one op, since rounding adds up over a model's layers.
_RTOL_BY_EPS = {2.0**-52: 1e-10, 2.0**-23: 1e-4, 2.0**-10: 1e-2, 2.0**-7: 5e-2}
_MASKED = -9000  # attention masks are -10000 or less
_TAIL = 256  # in real models, the largest rounding error is up to about 200 times the typical one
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


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _chunks(flat: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields each chunk with its offset. Working in chunks keeps the float64 temporaries small."""
    for start in range(0, len(flat), _CHUNK):
        yield start, flat[start : start + _CHUNK]


def _is_ordinary(values: Tensor) -> Tensor:
    return values.isfinite() & (values != 0) & (values.real > _MASKED)


def _typical_magnitude(flat: Tensor) -> float:
    """The scale of the default `atol`.

    A sum's rounding follows the size of its terms, so an element near zero is as noisy as its neighbours. This takes
    a median, without zeros and masks, so that neither those nor a few outliers can hide an error.
    """
    medians = []
    for _, chunk in _chunks(flat):
        values = _widened(chunk)
        ordinary = values[_is_ordinary(values)]
        if len(ordinary):
            medians.append(ordinary.abs().median().item())
    return statistics.median_low(medians) if medians else 0.0


def _typical_noise(expected: Tensor, found: Tensor, magnitude: float, rtol: float) -> float:
    """The typical relative error, or 0 if the errors are too large for rounding in root mean square."""
    typicals = []
    norm = 0.0
    count = 0
    for start, chunk in _chunks(expected):
        values = _widened(chunk)
        errors = _errors(chunk, found[start : start + _CHUNK])
        ratios = (errors / (magnitude + values.abs()))[_is_ordinary(values) | (errors > 0)]
        if len(ratios):
            # The median is too low where most elements round alike, as after a GELU. The mean must leave faults out.
            typicals.append(max(ratios.median().item(), ratios.where(ratios <= rtol, 0).mean().item()))
            norm = math.hypot(norm, ratios.norm().item())
            count += len(ratios)
    return statistics.median_low(typicals) if count and norm <= rtol * math.sqrt(count) else 0.0


def _errors(expected: Tensor, found: Tensor) -> Tensor:
    """Each element's absolute error: zero where both hold the same NaN or infinity, infinite where only one does."""
    wide_expected = _widened(expected)
    wide_found = _widened(found)
    errors = (wide_expected - wide_found).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    is_same = (wide_expected == wide_found) | (wide_expected.isnan() & wide_found.isnan())
    errors = errors.masked_fill(is_same, 0)
    if expected.dtype == found.dtype and not default_rtol(found.dtype):
        return errors.maximum((expected != found).double())  # float64 can't tell large integers apart
    return errors


def difference(expected: Tensor, found: Tensor, tolerance: Tolerance) -> Difference:
    """Compares two tensors of one shape. Of two dtypes, the coarser sets the default tolerance."""
    dtype_rtol = max(default_rtol(expected.dtype), default_rtol(found.dtype))
    shape = expected.shape
    expected = expected.detach().reshape(-1)
    found = found.detach().reshape(-1)
    magnitude = _typical_magnitude(expected) if dtype_rtol and tolerance.atol is None else 0.0
    rtol = dtype_rtol if tolerance.rtol is None else tolerance.rtol
    atol = dtype_rtol * magnitude if tolerance.atol is None else tolerance.atol
    result = _measure(expected, found, shape, rtol, atol)
    if not (result.count and dtype_rtol and tolerance == Tolerance()):
        return result

    # Rounding has long tails, so single elements get more room. That can exceed their values, so look for losses.
    tables = [flat.view(-1, shape[-1] if shape else 1) for flat in (expected, found)]
    rows = _distinct_rows(*tables)
    noise = _typical_noise(tables[0][rows].flatten(), tables[1][rows].flatten(), magnitude, dtype_rtol)
    ceiling = _TAIL * noise
    if ceiling <= dtype_rtol:
        return result
    states = _states(expected, found, noise * magnitude, ceiling * magnitude)
    is_lost = losses.find(states.view(tables[0].shape), rows)
    return _measure(expected, found, shape, ceiling, ceiling * magnitude, is_lost.flatten())


def _distinct_rows(expected: Tensor, found: Tensor) -> Tensor:
    """Where each pair of rows first occurs. Beams and padding repeat a token, and so its rounding errors."""
    step = max(1, _CHUNK // expected.shape[1])
    hashes = []
    for pair in zip(expected.split(step), found.split(step), strict=True):
        raw = torch.cat([rows.clone(memory_format=torch.contiguous_format).view(torch.uint8) for rows in pair], 1)
        weights = torch.randint(2**31, raw.shape[1:], generator=torch.Generator("cpu").manual_seed(0), device="cpu")
        hashes.append((raw.cpu() * weights).sum(1))
    keys, order = torch.cat(hashes).sort(stable=True)
    return torch.cat([order[:1], order[1:][keys.diff() != 0]]).sort().values


def _states(expected: Tensor, found: Tensor, typical_error: float, largest_error: float) -> Tensor:
    """`losses.states` of two flattened tensors."""
    states = []
    for start, chunk in _chunks(expected):
        values = found[start : start + _CHUNK]
        errors = _errors(chunk, values)
        states.append(losses.states(errors, _widened(chunk).abs(), _widened(values) == 0, typical_error, largest_error))
    return torch.cat(states)


def lost_box(expected: Tensor, found: Tensor, index: tuple[int, ...]) -> losses.Box | None:
    """The box round `index` in which most elements are off by over a third of their value, if there is one."""
    states = _states(expected.detach().reshape(-1), found.detach().reshape(-1), 0, 0)
    return losses.box_around(states.view(expected.shape), index)


def _measure(
    expected: Tensor, found: Tensor, shape: tuple[int, ...], rtol: float, atol: float, is_lost: Tensor | None = None
) -> Difference:
    """Compares two flattened tensors, which had `shape`. The elements marked in `is_lost` fail in any case."""
    count = 0
    worst = None
    worst_error = 0.0  # among the elements that fail
    absolute = 0.0
    error_norm = 0.0
    expected_norm = 0.0
    for start, chunk in _chunks(expected):
        errors = _errors(chunk, found[start : start + _CHUNK])
        magnitudes = _widened(chunk).abs().nan_to_num(nan=0, posinf=0)
        passes = (errors <= atol + rtol * magnitudes) & errors.isfinite()
        if is_lost is not None:
            passes &= ~is_lost[start : start + _CHUNK]
        failing = errors.masked_fill(passes, 0)
        count += int(failing.count_nonzero())
        if failing.max() > worst_error:
            worst = unravel(start + int(failing.argmax()), shape)
            worst_error = failing.max().item()
        absolute = max(absolute, errors.max().item())
        error_norm = math.hypot(error_norm, errors.norm().item())
        expected_norm = math.hypot(expected_norm, magnitudes.norm().item())

    if error_norm == 0:
        relative = 0.0
    elif expected_norm and math.isfinite(error_norm):
        relative = error_norm / expected_norm
    else:
        relative = math.inf
    return Difference(rtol, atol, count, worst, absolute, relative)


def unravel(offset: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index of the element that comes at `offset` in row-major order."""
    return tuple(offset // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
