"""The native CPU kernels, against torch in fp64."""

import itertools
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm

from sharded import add_layer_norm, add_rms_norm
from sharded.kernels import native, reference
from sharded.kernels.linear import linear, linear_of_all
from sharded.kernels.norm import Norm, add_norm
from tests.gpu.checks import check_backward, unfit_buffers

pytestmark = pytest.mark.skipif(native.cpu is None, reason=native.why_missing)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["best", "portable"], autouse=True)
def _instruction_set(request):
    native.cpu.use_portable(request.param == "portable")
    yield
    native.cpu.use_portable(False)


def check(x, residual, norm):
    assert norm.is_native(x, residual)
    normed, total = add_norm(x, residual, norm)
    torch.testing.assert_close(total, x if residual is None else x + residual, rtol=0, atol=0, equal_nan=True)
    weight, bias = (None if each is None else each.double() for each in (norm.weight, norm.bias))
    expected, _ = reference.add_norm(total.double(), None, norm._replace(weight=weight, bias=bias))
    torch.testing.assert_close(normed, expected.to(x.dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "hidden", [1, 2, 7, 8, 9, 15, 16, 17, 111, 576, 1023, 1025, 4097, pytest.param(131072, marks=pytest.mark.slow)]
)
def test_any_hidden_size(dtype, hidden):
    torch.manual_seed(hidden)
    x, residual, (weight, bias, _) = torch.randn(3, 3, hidden).to(dtype)
    for centered, added, scale, shift in itertools.product(
        [False, True], [None, residual], [None, weight], [None, bias]
    ):
        check(x, added, Norm(centered, (hidden,), scale, shift if centered else None, 1e-5))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "hidden"),
    [(0, 8), (3, 1), (5, 7), (300, 17), (9, 111), (2, 4097), pytest.param(1, 131072, marks=pytest.mark.slow)],
)
def test_the_backward_of_any_size(dtype, rows, hidden):
    torch.manual_seed(hidden)
    (x, gradient, of_total), weight = torch.randn(3, rows, hidden).to(dtype), torch.randn(hidden).to(dtype)
    for centered, added, scale, offset in itertools.product(
        [False, True], [None, of_total], [None, weight], [0.0, 1.0]
    ):
        norm = Norm(centered, (hidden,), scale, None, 1e-2, offset)
        check_backward(gradient, added, x, norm, (scale is not None, centered))


def test_the_backward_of_views_offsets_and_non_finite_rows():
    x = torch.randn(300, 3).t()
    x[0] += 1e4
    x[2, 7] = torch.nan
    for centered in False, True:
        check_backward(torch.randn(300).expand(3, 300), x.sin(), x, Norm(centered, (300,), x[1], None, 1e-5))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_views_and_empty_inputs(dtype):
    buffer = torch.randn(400).to(dtype)
    norm = Norm(True, (11,), buffer[1:23:2], buffer[:1].expand(11), 1e-5)
    check(buffer[1:56].view(5, 11), buffer[101:156].view(11, 5).t(), norm)
    check(buffer.view(20, 20)[:, 3:14], buffer[:11].expand(20, 11), norm)
    check(buffer[:0].view(0, 11), None, norm)
    check(buffer.view(4, 10, 10), None, Norm(False, (10, 10), buffer[:100].view(10, 10).t(), None, 1e-5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_value_rounds_as_in_torch(dtype):
    every = torch.arange(-32768, 32768).to(torch.int16).view(dtype).view(-1, 8)
    for other in every.flip(1), every.roll(100, 0), every.roll(4096, 0), torch.zeros_like(every):
        _, total = add_rms_norm(every, other, None, 1e-5)
        torch.testing.assert_close(total, every + other, rtol=0, atol=0, equal_nan=True)


def test_offsets_constants_and_non_finite_rows():
    x = torch.randn(5, 300)
    x[0] += 1e4
    x[1], x[2, 7], x[3, 299] = 3.3, torch.nan, torch.inf
    for centered in False, True:
        check(x, None, Norm(centered, (300,), None, None, 1e-5))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_weight_offset_computes_gemmas_norm(dtype):
    gemma, x = Gemma2RMSNorm(111, eps=1e-5).requires_grad_(False), torch.randn(5, 111).to(dtype)
    weight = gemma.weight.normal_(std=0.01).to(dtype)
    norm, expected = Norm(False, (111,), weight, None, 1e-5, weight_offset=1.0), gemma.to(dtype)(x)
    for found, _ in add_norm(x, None, norm), reference.add_norm(x, None, norm):
        torch.testing.assert_close(found, expected)
        # Rounding 1 + weight to half precision would change about a quarter of the results.
        assert dtype is torch.float32 or (found != expected).float().mean() < 0.01


def test_threads_and_instruction_sets_give_the_same_bits():
    x, residual = torch.randn(2, 257, 1001)
    found = add_layer_norm(x, residual, x[0], x[1], 1e-5)[0]
    backward = partial(check_backward, residual, None, x, Norm(True, (1001,), x[0], None, 1e-5))
    gradients = backward()
    native.cpu.use_portable(False)
    for threads in 1, 3:
        with mock.patch("torch.get_num_threads", return_value=threads):
            assert all(map(torch.equal, backward(), gradients))
            assert torch.equal(add_layer_norm(x, residual, x[0], x[1], 1e-5)[0], found)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear_on_a_few_tokens(dtype):
    torch.manual_seed(0)
    for tokens, width, height in itertools.product([(), (1, 1), (2, 2)], [1, 7, 8, 111], [0, 1, 5, 6, 1001]):
        x, bias = torch.randn(*tokens, width, 2).to(dtype)[..., 0], torch.randn(height).to(dtype)
        weight = torch.randn(height, width).to(dtype)
        expected = F.linear(x.double(), weight.double())
        with mock.patch.object(F, "linear", side_effect=AssertionError("the kernel was not used")):
            torch.testing.assert_close(linear(x, weight, None), expected.to(dtype))
            torch.testing.assert_close(linear(x, weight, bias), (expected + bias).to(dtype))
    with pytest.raises(RuntimeError):
        linear(x[..., 1:], weight, bias)


@pytest.fixture(params=["avx512", "avx2"])
def _vector_width(request):
    torch.backends.cpu.get_cpu_capability()  # torch reads the variable once, and should not see ours
    portable = native.cpu.instruction_set() == "portable"
    with mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY=request.param):
        native.cpu.use_portable(portable)
        assert request.param == "avx512" or native.cpu.instruction_set() != "avx512"
        yield


@pytest.mark.usefixtures("_vector_width")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_tokens_product_is_the_same_with_any_other_tokens_rows_and_threads(dtype):
    def product(tokens, rows=slice(None), threads=1):
        return native.cpu.linear(x[tokens], (weight[rows],), bias[rows], x, len(x), threads)

    torch.manual_seed(0)
    for width in 1, 15, 16, 17, 31, 32, 33, 63, 288, 1101:
        x, bias = (torch.randn(17, width) / width**0.5).to(dtype), torch.randn(37).to(dtype)
        weight = torch.randn(37, width).to(dtype)
        whole = product(slice(None))
        torch.testing.assert_close(whole, F.linear(x.double(), weight.double(), bias.double()).to(dtype))
        for count in range(1, 17):
            assert torch.equal(product(slice(1, 1 + count)), whole[1 : 1 + count])
        assert torch.equal(product(slice(None), slice(2, 9)), whole[:, 2:9])
        assert torch.equal(product(slice(None), threads=2), whole)

        # The end of a row must not meet the start of the next.
        x[1] = torch.nan
        weight[1] = torch.inf
        found = product(slice(None))
        assert found[1].isnan().all() and not found[:, 1].isfinite().any()
        assert torch.equal(found[::2, ::2], whole[::2, ::2])


@pytest.mark.parametrize("tokens", [1, 3, 9, 99])
def test_several_weights_in_one_buffer_or_apart(tokens):
    x, weight, bias = torch.randn(tokens, 7), torch.randn(11, 7), torch.randn(11)
    packed = weight.split([5, 0, 6])
    for weights in packed, [each.clone() for each in packed], [packed[0], packed[2].T.contiguous().T]:
        torch.testing.assert_close(linear_of_all(x, weights, bias), F.linear(x, weight, bias))
    torch.testing.assert_close(linear_of_all(x, packed[::-1], None), F.linear(x, torch.cat(packed[::-1])))


def test_the_linear_kernel_declines_what_it_would_misread():
    x, weight, bias = torch.randn(2, 4), torch.randn(4, 4), torch.randn(4)
    for operands in [
        (torch._neg_view(x), weight, bias),
        (x, torch._neg_view(weight), bias),
        (x, weight.T, bias),
        (x, weight, bias[:1]),
        (x, weight, bias[:1].expand(4)),
        (x, weight.to_sparse(), None),
    ]:
        torch.testing.assert_close(linear(*operands), F.linear(*operands))
    torch.testing.assert_close(torch.vmap(lambda row: linear(row, weight, bias))(x), F.linear(x, weight, bias))
    with pytest.raises(RuntimeError):
        linear(x, weight.bfloat16(), None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
def test_an_out_that_does_not_fit_is_refused(dtype):
    x = torch.randn(4, 8, dtype=dtype)
    for out in unfit_buffers(x):
        with pytest.raises(RuntimeError, match=f"a kernel needs 32 contiguous elements of {dtype} on cpu, but got"):
            add_norm(x, x, Norm(False, (8,), None, None, 1e-5), out)
