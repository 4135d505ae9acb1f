"""Products with packed and half-precision weights, against torch in fp64."""

import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from sharded.kernels import linear, native, prepared, tiles
from sharded.kernels.packed import Packed, per_byte, unpacked
from sharded.kernels.packed_linear import packed_grouped_linear, packed_linear
from sharded.kernels.wide import wide_linear
from sharded.models.blocks import widening
from sharded.replay.native_calls import prepared_calls
from sharded.replay.recorder import Recorder

pytestmark = pytest.mark.skipif(native.cpu is None, reason=native.why_missing)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CODES = ["int8", "fp8", "int4", "fp4", "nf4"]
ALL = 1 << 30
BLOCKS = [(1, ALL), (1, 32), (1, 96), (1, 128), (128, 128), (3, 64), (ALL, ALL)]
MANY = 131  # tokens, for which BLAS takes over


@pytest.fixture(autouse=True)
def _seeded_with_small_tiles_and_no_half_instructions():
    random.seed(0)
    torch.manual_seed(0)
    threads, slow = torch.get_num_threads(), frozenset(DTYPES[1:])
    torch.set_num_threads(1)
    with (
        mock.patch.multiple(tiles, _TILE_ELEMENTS=1, _LEAST_TILE_ROWS=20, SLOW_DTYPES=slow),
        mock.patch.object(linear, "SLOW_DTYPES", slow),
    ):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(params=[512, 256, 128], ids="{} bits".format)
def _each_instruction_set(request):
    native.cpu.limit_vectors(request.param)
    yield
    native.cpu.use_portable(False)


each_instruction_set = pytest.mark.usefixtures("_each_instruction_set")


def random_packed(code, *shape, block=(1, 32), scale_dtype=torch.float32, has_zeros=False):
    *stack, rows, columns = shape
    values = torch.randint(256, (*stack, rows, columns // per_byte(code)), dtype=torch.uint8)
    if code == "fp8":
        values[values % 128 == 127] = 0  # those are NaN
    blocks = (*stack, -(-rows // block[0]), -(-columns // block[1]))
    is_exponent = scale_dtype is torch.uint8
    scale = torch.randint(119, 124, blocks) if is_exponent else torch.randn(blocks) / 32
    zeros = torch.randint(-8, 8, blocks, dtype=torch.int8) if has_zeros and code.startswith("int") else None
    return Packed(values.view(torch.int8) if code == "int8" else values, scale.to(scale_dtype), zeros, code, *block)


def any_packed(code, *shape):
    scale_dtype, has_zeros = random.choice([*DTYPES, torch.uint8]), random.random() < 0.5
    return random_packed(code, *shape, block=random.choice(BLOCKS), scale_dtype=scale_dtype, has_zeros=has_zeros)


def assert_product(found, x, weight, bias=None):
    """It allows one rounding of the result, and an error in each term that is far below that of rounding x."""
    weight = (unpacked(weight, torch.float32) if isinstance(weight, Packed) else weight).double()
    bias = weight.new_zeros(()) if bias is None else bias.double()
    expected, size = x.double() @ weight.T + bias, x.double().abs() @ weight.abs().T + bias.abs()
    allowed = expected.abs() * torch.finfo(found.dtype).eps / 2 + size * 2.0 ** (-21 if x.itemsize > 2 else -14)
    assert found.shape == expected.shape and found.is_contiguous()
    assert ((found - expected).abs() <= allowed + torch.finfo(found.dtype).tiny / 1024).all()


@each_instruction_set
@pytest.mark.parametrize("code", CODES)
def test_the_kernel_with_any_sizes_blocks_and_dtypes(code):
    for tokens, dtype in itertools.product([1, 1, 1, 2, 3, 4, 5, 7, 13, 70], DTYPES):
        rows, columns = random.choice([1, 3, 16, 70, 133]), random.choice([2, 30, 32, 96, 128, 202, 1130])
        weight, x = any_packed(code, rows, columns), torch.randn(tokens, columns).to(dtype)
        bias = random.choice([None, torch.randn(rows).to(dtype)])
        found = native.cpu.linear(x, (weight,), bias, x, tokens, random.choice([1, 1, 1, 2]))
        assert found.dtype is dtype
        assert_product(found, x, weight, bias)


@each_instruction_set
@pytest.mark.parametrize("code", CODES)
def test_unpacking_gives_the_same_bits_as_torch(code):
    every = torch.arange(256).byte()
    values = every.repeat(256, 1).view(torch.int8 if code == "int8" else torch.uint8)
    scales = every[:, None] if code != "fp8" else every[:, None].clamp(max=246)  # with more, it overflows too early
    weights = [any_packed(code, rows, columns) for rows in (1, 37, 133) for columns in (2, 64, 202)]
    for weight, dtype in itertools.product([Packed(values, scales, None, code, 1, ALL), *weights], DTYPES):
        first = random.randrange(min(weight.shape[0], 20)) if weight.values is not values else 0
        expected = unpacked(weight, dtype)[first:]
        out = torch.empty_like(expected)
        assert native.cpu.unpack(weight, first, out, 2 if weight.values is values else 1)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
        assert not native.cpu.unpack(weight, first + 1, out, 1)


@each_instruction_set
@pytest.mark.parametrize("code", CODES)
def test_inputs_of_any_size_and_non_finite_ones(code):
    weight = random_packed(code, 9, 96, has_zeros=True)
    for dtype, tokens in itertools.product(DTYPES[:2], [1, 3, 9]):
        for size in 0, 1e-30, 1e-12, 1e12, 1e30:
            x = (torch.randn(tokens, 96) * size).to(dtype)
            assert_product(packed_linear(x, weight, None), x, weight)
        for value in 1 - 2**-8, -1, 1 - 2**-24:  # the ends of the range of digits
            x = torch.full((tokens, 96), value).to(dtype)
            assert_product(packed_linear(x, weight, None), x, weight)
        for special in torch.nan, torch.inf:
            x = torch.randn(tokens, 96).to(dtype)
            x[0, 70] = special
            found, expected = packed_linear(x, weight, None), F.linear(x.float(), unpacked(weight, torch.float32))
            torch.testing.assert_close(found[0].float(), expected[0], equal_nan=True)
            assert_product(found[1:], x[1:], weight)


@pytest.mark.parametrize("code", ["int4", "fp4"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_outlier_does_not_round_its_neighbours_away(code, dtype):
    weight, x = random_packed(code, 256, 1536), torch.randn(1, 1536).to(dtype)
    x[0, 100], floats = 30000, unpacked(weight, torch.float64)
    rows = floats[:, 100] == 0
    found, expected = packed_linear(x, weight, None)[0, rows], floats[rows] @ x[0].double()
    assert rows.sum() > 8 and (found - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


def odd_weights():
    weight = random_packed("int4", 45, 64, has_zeros=True)
    yield random_packed("nf4", 45, 64, block=(2, 16))
    yield random_packed("int8", 45, 64, scale_dtype=torch.float64)
    yield weight._replace(values=weight.values.T.contiguous().T)
    yield weight._replace(scale=weight.scale[:1].expand(45, 2))
    yield random_packed("int4", 0, 64)
    yield random_packed("fp8", 45, 0)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_results_and_gradients_by_every_route(dtype):
    weights = [any_packed(code, 45, 202) for code in CODES]
    for weight, tokens in itertools.product([*weights, *odd_weights()], [0, 2, MANY]):
        rows, columns = weight.shape
        x = torch.randn(columns, tokens, 1).to(dtype).permute(2, 1, 0).requires_grad_()
        bias, gradient = torch.randn(rows).to(dtype).requires_grad_(), torch.randn(1, tokens, rows).to(dtype)
        found = packed_linear(x, weight, bias)
        assert found.dtype is dtype
        assert_product(found, x, weight, bias)
        of_x, of_bias = torch.autograd.grad(found, (x, bias), gradient)
        assert_product(of_x.contiguous(), gradient, unpacked(weight, torch.float32).T)
        torch.testing.assert_close(of_bias, gradient.sum((0, 1)))


def test_with_half_instructions_tiles_are_in_half_precision():
    weight, x = random_packed("nf4", 45, 96), torch.randn(MANY, 96).bfloat16()
    with mock.patch.object(tiles, "SLOW_DTYPES", frozenset()):
        torch.testing.assert_close(packed_linear(x, weight, None), F.linear(x, unpacked(weight, x.dtype)))


def test_a_weight_whose_parts_do_not_fit_is_declined():
    weight, x = random_packed("int4", 8, 128, block=(2, 32), has_zeros=True), torch.randn(1, 128)
    assert prepared.linear(x, [weight], None, torch.empty(1, 8))
    for change in [
        {"values": weight.values.view(torch.int8)},
        {"values": weight.values[:, :32].contiguous()},
        {"scale": weight.scale[:3], "zeros": None},
        {"scale": weight.scale.flatten(), "zeros": None},
        {"scale": weight.scale.int()},
        {"scale": None},
        {"zeros": weight.zeros[:3]},
        {"zeros": weight.zeros.byte()},
        {"code": "nf4"},
        {"code": "int2"},
        {"block_rows": 1},
        {"block_columns": 0},
    ]:
        assert prepared.linear(x, [weight._replace(**change)], None, torch.empty(1, 8)) is None
    assert prepared.linear(x, [weight], None, weight.scale.view(-1, 8)[:1]) is None


@pytest.mark.parametrize("code", CODES)
def test_stacked_weights(code):
    for dtype, ends in zip(DTYPES, [[1, 1, 8], [0, 2, 3], [4 * MANY, 4 * MANY, 4 * MANY + 2]], strict=True):
        weights, x = any_packed(code, 3, 21, 96), torch.randn(ends[-1] + 2, 96).to(dtype).requires_grad_()
        found = packed_grouped_linear(x, weights, torch.tensor(ends, dtype=torch.int32))
        gradient = torch.randn_like(found)
        (of_x,) = torch.autograd.grad(found, x, gradient)
        for index, rows in enumerate(map(slice, [0, *ends], ends)):
            assert_product(found[rows], x[rows], weights.matrices(index))
            assert_product(of_x[rows], gradient[rows], unpacked(weights.matrices(index), torch.float32).T)
        assert not found[-2:].any() and not of_x[-2:].any()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_precision_is_multiplied_in_fp32(dtype):
    for tokens, is_transposed in itertools.product([7, 70, MANY], [False, True]):
        x, bias, gradient = (torch.randn(shape).to(dtype) for shape in [(1, tokens, 1100), 45, (1, tokens, 45)])
        weight = torch.randn(1100, 45).to(dtype).T
        operands = [each.requires_grad_() for each in (x, weight if is_transposed else weight.contiguous(), bias)]
        with mock.patch.object(F, "linear", wraps=F.linear) as product:
            found = linear.recorded_linear(*operands)
        assert all(each.args[0].dtype is torch.float32 for each in product.call_args_list)
        assert_product(found, *operands)
        of_x, of_weight, of_bias = torch.autograd.grad(found, operands, gradient)
        assert_product(of_x, gradient, weight.T)
        assert_product(of_weight, gradient[0].T, x[0].T)
        torch.testing.assert_close(of_bias, gradient.sum((0, 1)))
    for unfit in (x[..., 1:], weight, bias), (x, weight.float(), bias), (x, weight, bias[1:]):
        with pytest.raises(RuntimeError), torch.no_grad():
            linear.linear(*unfit)


def test_half_precision_under_transforms_and_for_second_derivatives():
    x, weight = (torch.randint(-2, 3, shape).bfloat16() for shape in [(2, MANY, 8), (45, 8)])

    def results(product):
        function = partial(product, bias=None)
        leaves = x[:, :3].clone().requires_grad_(), weight.clone().requires_grad_()
        first = torch.autograd.grad(function(*leaves).sum(), leaves, create_graph=True)
        second = torch.autograd.grad(first[0].sum() + first[1].sum(), leaves)
        return second, torch.func.jvp(function, (x, weight), (x, weight))

    torch.testing.assert_close(results(linear.recorded_linear), results(F.linear), rtol=0, atol=0)
    assert torch.equal(torch.vmap(linear.linear, (0, None, None))(x, weight, None), F.linear(x, weight))


@torch.no_grad()
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("tokens", [8, 4 * MANY])
def test_the_code_of_experts_gets_our_products(dtype, tokens):
    x, stack = torch.randn(tokens, 32).to(dtype), torch.randn(2, 32, 32).to(dtype)
    offsets = torch.tensor([3, tokens], dtype=torch.int32)

    def experts(weights):
        return F.grouped_mm(x, weights.mT, offs=offsets), F.linear(x, weights[0]), x @ weights[1]

    for weights in stack, stack.mT:
        with mock.patch.object(widening, "grouped_product", wraps=widening.grouped_product) as ours:
            grouped, first, second = widening.for_experts(experts, x)(weights)
        ours.assert_called_once()
        assert_product(grouped[:3], x[:3], weights[0])
        assert_product(grouped[3:], x[3:], weights[1])
        assert_product(first, x, weights[0])
        assert_product(second, x, weights[1].T)


@torch.no_grad()
def test_attention_in_fp16_runs_in_fp32():
    (query, key, value), mask = torch.randn(3, 1, 2, 64, 16).half(), torch.randn(64, 64).half()
    attend = widening.for_attention(
        lambda **options: F.scaled_dot_product_attention(query, key, value, **options), [query]
    )
    for options, wide in [({"attn_mask": mask}, {"attn_mask": mask.float()}), ({"is_causal": True},) * 2]:
        expected = F.scaled_dot_product_attention(query.float(), key.float(), value.float(), **wide)
        assert torch.equal(attend(**options), expected.half())
    with torch.enable_grad():
        assert widening.for_attention(attend, [query]) is attend


@pytest.mark.parametrize("tokens", [1, 20, MANY])
def test_a_wide_product_goes_beyond_the_range_of_fp16(tokens):
    x, weight, bias = (300 * torch.randn(shape).half() for shape in [(tokens, 70), (45, 70), 45])
    found = wide_linear(x, weight, bias)
    assert found.dtype is torch.float32 and found.abs().max() > 1e5
    assert_product(found, x.float(), weight, bias)


@pytest.mark.parametrize("tokens", [7, MANY])
def test_a_users_modes_see_the_products(tokens):
    first, second = random_packed("int4", 64, 32), torch.randn(45, 64).bfloat16()
    x = torch.randn(tokens, 32).bfloat16().requires_grad_()

    def layers(x):
        return linear.recorded_linear(packed_linear(x, first, None).sin(), second, None).sin()

    with FlopCounterMode(display=False) as counter:
        (expected,) = torch.autograd.grad(layers(x).sum(), x)
    assert counter.get_total_flops() == 4 * tokens * (64 * 32 + 45 * 64)
    for saved in [torch.ops.aten.mm.default], [torch.ops.aten._to_copy.default]:
        contexts = partial(create_selective_checkpoint_contexts, saved)
        out = checkpoint(layers, x, use_reentrant=False, context_fn=contexts)
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], expected)


def test_a_recorder_lists_each_product_as_one_call():
    weight, stack = random_packed("int4", 45, 64), random_packed("fp4", 2, 45, 64)
    plain, offsets = torch.randn(45, 64).half(), torch.tensor([1, 3], dtype=torch.int32)
    few, many = torch.randn(3, 64).half(), torch.randn(MANY, 64).half()
    for is_native, product, *operands in [
        (True, packed_linear, few, weight, None),
        (True, packed_grouped_linear, few, stack, offsets),
        (True, wide_linear, few, plain, None),
        (False, packed_linear, many, weight, None),
        (False, packed_linear, few, next(odd_weights()), None),
        (False, linear.linear, many, plain, None),
    ]:
        recorder, expected = Recorder([]), product(*operands)
        with recorder.recording():
            product(*operands)
        (call,) = recorder.calls
        out = torch.zeros_like(expected)
        call = call.with_views(lambda view, out=out: view.on(view.buffer.storage or out.untyped_storage()))
        calls = prepared_calls(call)
        assert bool(calls) == is_native
        prepared.run(tuple(calls or ()))
        assert torch.equal(out if calls else call.function(*call.args), expected)
