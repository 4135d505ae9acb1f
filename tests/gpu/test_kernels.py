"""The CUDA kernels' results. Each test runs in the emulator, and on a GPU where there is one."""

import itertools

import pytest
import torch

from sharded import add_layer_norm, add_rms_norm
from sharded.kernels import native, reference
from sharded.kernels.norm import Norm, add_norm, apply_statistics, row_statistics
from tests.gpu.checks import (
    DTYPES,
    check_backward,
    check_halves,
    check_misaligned,
    check_size,
    check_whole,
    in_fp64,
    in_halves,
    launches,
    split,
)

pytestmark = pytest.mark.usefixtures("gpu")
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


# On both sides of each change of block shape, for 16-byte accesses and for single elements.
@every_dtype
@pytest.mark.parametrize(
    "hidden",
    [
        1,
        2,
        3,
        8,
        9,
        24,
        64,
        111,
        255,
        257,
        512,
        576,
        1024,
        1032,
        2560,
        4097,
        8191,
        8192,
        8193,
        16384,
        16392,
        32768,
        32776,
        131071,
        131072,
    ],
)
def test_any_hidden_size(dtype, hidden):
    check_size(5 if hidden < 8000 else 2, hidden, dtype)


@every_dtype
@pytest.mark.parametrize("hidden", [40, 111])
def test_every_combination_of_options(dtype, hidden):
    x, residual, (weight, bias, _) = torch.randn(3, 3, hidden).to(dtype)
    for centered, scale, shift, offset in itertools.product([False, True], [None, weight], [None, bias], [0.0, 1.0]):
        norm = Norm(centered, (hidden,), scale, shift if centered else None, 1e-2, offset)
        check_whole(x, None, norm)
        check_whole(x, residual, norm)
        check_halves(x, norm, [16, 0, 1, hidden - 17])
        check_backward(residual, None if shift is None else x, x, norm, (scale is not None, shift is not None))


@pytest.mark.parametrize("rows", [0, 1, 127, 129, pytest.param(70001, marks=pytest.mark.slow)])
def test_any_number_of_rows(rows):
    check_size(rows, 4, torch.float32)


@pytest.mark.parametrize("hidden", [24, 128, 576, 1032, 4096])
def test_on_both_sides_of_the_limit_for_few_rows(hidden):
    few = 2**17 // (hidden // 8)
    x, residual, weight = (
        torch.randn(few + 1, hidden).bfloat16(),
        torch.randn(few + 1, hidden).bfloat16(),
        torch.randn(hidden).bfloat16(),
    )
    norm = Norm(False, (hidden,), weight, None, 1e-5)
    check_whole(x[:few], residual[:few], norm)
    check_whole(x, None, norm)
    check_whole(x, residual, norm)
    check_whole(x, residual, norm._replace(centered=True, bias=weight))


@every_dtype
@pytest.mark.parametrize("hidden", [8, 1032])
def test_misaligned_buffers(dtype, hidden):
    check_misaligned(3, hidden, dtype)


@every_dtype
def test_views(dtype):
    buffer = torch.randn(1024).to(dtype)
    norm = Norm(True, (16,), buffer[1:33:2], buffer[:1].expand(16), 1e-5)
    check_whole(buffer[:80].view(16, 5).t(), buffer[:16].expand(5, 16), norm)
    check_whole(buffer.view(4, 8, 32)[:, :3, 8:24], buffer.view(4, 8, 32)[:, 5:, ::2], norm)
    check_whole(buffer.view(32, 32)[:, 16:], torch._neg_view(buffer.view(32, 32)[:, :16]), norm)
    check_whole(buffer[:16], buffer[16:32], norm)
    check_backward(
        buffer[:1].expand(5, 16), torch._neg_view(buffer[:80].view(5, 16)), buffer[1:81].view(16, 5).t(), norm
    )
    check_whole(buffer.view(4, 16, 16).mT, None, Norm(False, (16, 16), buffer[:256].view(16, 16).t(), None, 1e-5))


@pytest.mark.parametrize("hidden", [16, 15])
def test_rows_that_lie_beyond_32_bit_offsets(hidden):
    stride = 2**30 + 16
    x = torch.empty(2 * stride + hidden, dtype=torch.bfloat16).as_strided((3, hidden), (stride, 1))
    check_whole(x.copy_(torch.randn(3, hidden)), x, Norm(True, (hidden,), None, None, 1e-5))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("hidden", [256, 4])
def test_every_half_precision_sum_rounds_as_in_torch(dtype, hidden):
    every = torch.arange(-32768, 32768).to(torch.int16).view(dtype).view(-1, hidden)
    for other in every.flip(1), every.roll(7, 0):
        with launches(1):
            _, total = add_rms_norm(every, other, None, 1e-5)
        torch.testing.assert_close(total, every + other, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("hidden", [20, 300, 1200])
def test_offsets_constants_and_non_finite_rows_stay_in_their_row(hidden):
    x = torch.randn(6, hidden)
    x[0] += 1e4
    x[1], x[2, 7], x[4, -1] = 3.3, torch.nan, torch.inf
    for centered in False, True:
        check_whole(x, None, Norm(centered, (hidden,), None, None, 1e-5))
        check_backward(torch.randn(2, hidden), None, x[[0, 2]], Norm(centered, (hidden,), None, None, 1e-5))
    check_whole(torch.full((2, hidden), 30000.0).half(), None, Norm(False, (hidden,), None, None, 1e-5))


def test_statistics_merge_stably():
    x, norm = torch.randn(3, 500) + 1000, Norm(True, (500,), None, None, 1e-5)
    with launches(6):
        error = (in_halves(x, norm, [300, 1, 199]) - in_fp64(x, norm)).abs().max()
    assert error <= 2**-14  # one fp32 step at 1000, to which each part's mean is rounded


@pytest.mark.parametrize("centered", [False, True])
def test_ranks_may_differ_in_whether_they_use_the_kernel(centered):
    x, norm, counts = torch.randn(2, 3, 40).bfloat16(), Norm(centered, (40,), None, None, 1e-5), [16, 24]
    (ours, our_norm), (theirs, their_norm) = split(x, norm, counts)
    with launches(2):
        statistics = torch.stack([row_statistics(ours, our_norm), reference.row_statistics(theirs, their_norm)])
        first = apply_statistics(ours, statistics, counts, our_norm)
    second = reference.apply_statistics(theirs, statistics, counts, their_norm)
    torch.testing.assert_close(torch.cat([first, second], -1), in_fp64(x, norm))


def test_the_most_parts_that_the_kernel_merges_and_one_more():
    most = native.cuda.MAX_PARTS
    x, norm = torch.randn(2, most + 1), Norm(True, (most + 1,), None, None, 1e-5)
    check_halves(x, norm, [2] + [1] * (most - 1))
    with launches(most + 1):
        torch.testing.assert_close(in_halves(x, norm, [1] * (most + 1)), in_fp64(x, norm))


def test_inputs_and_the_surroundings_of_out_are_unchanged():
    inputs, buffer = torch.randn(2, 3, 24), torch.zeros(5, 24)
    before, norm = inputs.clone(), Norm(False, (24,), None, None, 1e-5)
    check_whole(*inputs, norm, buffer[1:4])
    assert torch.equal(buffer[1:4], add_norm(*inputs, norm)[0])
    assert torch.equal(inputs, before) and not buffer[::4].any()


def test_the_public_functions_use_the_kernel_for_its_dtypes_alone():
    x, residual = torch.randn(2, 3, 24)
    norm = Norm(True, (24,), x[0], x[1], 1e-5)
    for dtype, count in (torch.float32, 1), (torch.float64, 0):
        with launches(count):
            normed, _ = add_layer_norm(*(each.to(dtype) for each in (x, residual, x[0], x[1])), 1e-5)
        torch.testing.assert_close(normed.float(), in_fp64(x + residual, norm))
