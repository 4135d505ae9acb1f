"""Prepared native calls, against plain torch."""

import itertools
import random
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from sharded.kernels import native, prepared
from sharded.kernels.norm import Norm, add_norm

pytestmark = pytest.mark.skipif(native.cpu is None, reason=native.why_missing)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
UNARY = {
    "copy": torch.clone,
    "neg": torch.neg,
    "square": torch.square,
    "rsqrt": torch.rsqrt,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": torch.relu,
}
BINARY = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}


@pytest.fixture(params=[512, 256, 128], ids="{} bits".format)
def _each_instruction_set(request):
    native.cpu.use_portable(request.param == 128)
    if request.param == 256:
        native.cpu.limit_vectors(256)
    yield
    native.cpu.use_portable(False)


each_instruction_set = pytest.mark.usefixtures("_each_instruction_set")


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    random.seed(0)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads wait long for each other
    yield
    torch.set_num_threads(threads)


def run(call):
    assert call is not None
    prepared.run((call,))


def two_threads():
    return mock.patch.object(torch, "get_num_threads", lambda: 2)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def scattered(shape, dtype, dense_rows=False):
    """Random values, with the dims in any order in memory and with gaps."""
    order = list(range(len(shape) - dense_rows))
    random.shuffle(order)
    steps = [random.choice([1, 1, 2]) for _ in order] + [1] * dense_rows
    order += [len(shape) - 1] * dense_rows
    buffer = torch.randn([shape[dim] * step + 1 for dim, step in zip(order, steps, strict=True)]).to(dtype)
    view = buffer[tuple(slice(1, None, step) for step in steps)]
    return view.permute([order.index(dim) for dim in range(len(shape))])


def whole_buffer(view):
    return torch.empty(0, dtype=view.dtype).set_(view.untyped_storage())


def run_into(out, call):
    """Also checks that the gaps of `out` stay as they are."""
    before, old = whole_buffer(out).clone(), out.clone()
    run(call)
    result = out.clone()
    out.copy_(old)
    assert torch.equal(whole_buffer(out), before)
    return result


@each_instruction_set
def test_pointwise_with_any_strides_and_dtypes():
    for name, function in list((UNARY | BINARY).items()) * 10:
        shape = [*random.choices([1, 2, 3], k=random.randrange(6)), random.choice([0, 1, 7, 16, 33, 64])]
        shape = shape[random.random() < 0.1 :]
        out = scattered(shape, random.choice(DTYPES))
        shapes = [[random.choice([size, size, 1]) for size in shape[random.randrange(2) :]] for _ in range(2)]
        inputs = [scattered(each, random.choice(DTYPES)) for each in shapes[: 1 + (name in BINARY)]]
        expected = function(*(each.float() for each in inputs)).expand(shape).to(out.dtype)
        torch.testing.assert_close(run_into(out, prepared.pointwise(name, out, *inputs)), expected, equal_nan=True)


@each_instruction_set
@pytest.mark.parametrize("name", UNARY)
def test_formulas_are_accurate_over_all_floats(name):
    special = torch.tensor([0, torch.inf, torch.nan, 3e38, 1e-40, 88.5, 0.625])
    x = torch.cat([torch.linspace(0, 20, 4001), torch.logspace(-30, 30, 2001), special])
    x = torch.cat([x, -x])
    out = torch.empty_like(x)
    run(prepared.pointwise(name, out, x))
    expected = UNARY[name](x.double()).float()
    # Torch's own GELU cancels in the negative tail.
    torch.testing.assert_close(out, expected, rtol=5e-7, atol=1e-7 if "gelu" in name else 1e-36, equal_nan=True)


@each_instruction_set
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_conversions_are_torchs(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    wide = torch.empty(every.shape)
    run(prepared.pointwise("copy", wide, every))
    assert_equal(wide, every.float())
    bits = torch.randint(-(2**31), 2**31, every.shape, dtype=torch.int32)
    bits[:2] = torch.tensor([-1, 2**31 - 1])  # NaNs that would carry when rounded
    for x in bits.view(torch.float32), (wide + wide.roll(1)) / 2:
        run(prepared.pointwise("copy", every, x))
        assert_equal(every, x.to(dtype))


@each_instruction_set
def test_pointwise_with_numbers_in_place_and_on_threads():
    for (name, function), number in itertools.product(BINARY.items(), [0.3, -2, True, 0, torch.inf, torch.nan]):
        x = torch.randn(3, 21)
        expected = function(x, float(number))
        run(prepared.pointwise(name, x, x, number))
        assert_equal(x, expected)
    x, y = torch.randn(5, 7, 1100)[..., 3:], torch.randn(7, 1097)
    expected = y - x
    with two_threads():
        run(prepared.pointwise("sub", x, y, x))
    assert_equal(x, expected)


@each_instruction_set
def test_mean():
    for shape in [1], [3, 7], [2, 1, 3, 64], [2, 0], [0, 5], [3, 20011]:
        for dtype, keeps in itertools.product(DTYPES, [False, True]):
            a = scattered(shape, random.choice(DTYPES)).add_(3)
            expected = a.double().mean(-1, keeps).to(dtype)
            out = scattered(expected.shape, dtype)
            with two_threads():
                torch.testing.assert_close(run_into(out, prepared.mean(out, a)), expected, equal_nan=True)


def test_index_copy_and_select():
    for dtype in [*DTYPES, torch.int64, torch.bool, torch.float64] * 10:
        shape = random.choices([0, 1, 2, 5, 17], [1, 4, 4, 4, 4], k=random.randint(1, 4))
        dim = random.randrange(-len(shape), len(shape))
        large, index = scattered(shape, dtype), torch.randperm(shape[dim])[::2]
        expected = large.index_select(dim, index)
        small = scattered(expected.shape, dtype)
        assert_equal(run_into(small, prepared.index_select(small, large, dim, index)), expected)
        expected = large.index_copy(dim, index, small)
        assert_equal(run_into(large, prepared.index_copy(large, dim, index, small)), expected)


@pytest.mark.parametrize("bad", [-1, 4, 2**62])
def test_an_index_is_read_and_checked_at_each_run(bad):
    cache, row, index = torch.zeros(2, 4), torch.ones(2, 1), torch.tensor([0])
    calls = prepared.index_copy(cache, 1, index, row), prepared.index_select(row, cache, 1, index)
    index.fill_(2)
    prepared.run(calls)
    index.fill_(bad)
    for call in calls:
        with pytest.raises(IndexError, match=f"index {bad} is out of range for a dim of size 4"):
            run(call)
    assert cache.tolist() == [[0, 0, 1, 0]] * 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear(dtype):
    for tokens, width in (1, 1), (3, 37), (11, 64):
        x, bias = torch.randn(1, tokens, width).to(dtype), torch.randn(12).to(dtype)
        weight, out = (torch.randn(12, width) / width).to(dtype), torch.empty(1, tokens, 12, dtype=dtype)
        call = prepared.linear(x, [weight[:2], weight[2:7], weight[7:].clone()[:0], weight[7:]], bias, out)
        x.normal_()
        run(call)
        torch.testing.assert_close(out, F.linear(x.double(), weight.double(), bias.double()).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_grouped_linear(dtype):
    x, weights = torch.randn(7, 19).to(dtype), torch.randn(4, 6, 19).to(dtype)[:, :5]
    offsets, out = torch.zeros(4, dtype=torch.int32), torch.randn(7, 8).to(dtype)[:, :5]
    call = prepared.grouped_linear(x, weights, offsets, out)
    for ends, experts in (
        ([1, 1, 6, 7], [0, 2, 2, 2, 2, 2, 3]),
        ([0, 2, 2, 3], [1, 1, 3]),
        ([-5, 3, 1, 99], [1, 1, 1, 3, 3, 3, 3]),
    ):
        offsets.copy_(torch.tensor(ends))
        expected = torch.zeros_like(out)
        for row, expert in enumerate(experts):
            expected[row] = weights[expert].double() @ x[row].double()
        torch.testing.assert_close(run_into(out, call), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_add_norm_with_any_outputs(dtype):
    weight, bias = torch.randn(2, 3, 7).to(dtype)
    norms = Norm(True, (3, 7), weight, bias, 1e-5), Norm(False, (7,), weight[0], None, 1e-5, 1.0)
    for norm, adds, (first, second) in itertools.product(norms, [False, True], itertools.permutations(range(5), 2)):
        buffers = [*torch.randn(4, 2, 3, 7).to(dtype), None]
        x, residual, normed, total = buffers[0], buffers[1] if adds else None, buffers[first], buffers[second]
        if normed is not None:
            expected_normed, expected_total = add_norm(x.clone(), residual, norm)
            run(prepared.add_norm(x, residual, norm, normed, total))
            assert torch.equal(normed, expected_normed) and (total is None or torch.equal(total, expected_total))


def plain_attention(query, key, value, mask, scale):
    operands = [None if each is None else each.double() for each in (query, key, value, mask)]
    return F.scaled_dot_product_attention(*operands, scale=scale, enable_gqa=True).to(query.dtype)


@each_instruction_set
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_with_any_sizes_strides_and_masks(dtype):
    for kind in ["none", "range", "holes", "bias"] * 5:
        batch, kv_heads, group, length = (random.choice(each) for each in ([1, 2], [1, 3], [1, 2, 3, 7], [1, 1, 3]))
        capacity, (width, value_width) = random.choice([1, 5, 33, 150]), random.choices([1, 6, 32, 64, 83, 128], k=2)
        query, out = (scattered([batch, kv_heads * group, length, last], dtype, True) for last in (width, value_width))
        key, value = (scattered([batch, kv_heads, capacity, last], dtype, True) for last in (width, value_width))
        shape = [random.choice([size, 1]) for size in query.shape[:3]] + [random.choice([capacity] * 5 + [1])]
        mask = None if kind == "none" else scattered(shape[random.randrange(3) :], random.choice([dtype, torch.float]))
        if kind == "range":
            mask = torch.full_like(mask.contiguous(), -torch.inf)
        with two_threads():
            call = prepared.attention(query, key, value, mask, width**-0.5, out)
        if kind == "range":
            mask[..., capacity // 5 : capacity - 2] = 0
        elif kind != "none":
            mask.mul_(kind == "bias").masked_fill_(torch.rand(mask.shape) < 0.4, -torch.inf)
        torch.testing.assert_close(run_into(out, call), plain_attention(query, key, value, mask, width**-0.5))


@each_instruction_set
def test_attention_ignores_what_all_queries_mask():
    query, (key, value), out = torch.randn(3, 6, 1, 24), torch.randn(2, 3, 2, 1100, 24), torch.empty(3, 6, 1, 24)
    mask = torch.zeros(3, 6, 1, 1100)
    mask[0, :3, :, 11:] = mask[0, ..., 800:] = mask[0, 3:, :, :511] = mask[2] = -torch.inf
    mask[1, 3:5] = mask[1, ..., ::3] = -torch.inf
    expected = plain_attention(query, key, value, mask, 0.2)
    unused = mask.view(3, 2, 3, 1100).isinf().all(2)
    key[unused] = value[unused] = torch.nan
    run(prepared.attention(query, key, value, mask, 0.2, out))
    torch.testing.assert_close(out, expected)
    assert not out[2].any() and not out[1, 4].any()


@each_instruction_set
def test_attention_with_extreme_scores():
    query, (key, value), out = torch.randn(4, 2, 1, 8), torch.randn(2, 4, 1, 70, 8), torch.empty(4, 2, 1, 8)
    mask = torch.zeros(4, 1, 1, 70)
    mask[0, ..., :40], mask[1, ..., 50], mask[2, ..., 3], key[3, 0, 60] = torch.finfo().min, 1e4, torch.nan, torch.nan
    run(prepared.attention(query, key, value, mask, 0.5, out))
    torch.testing.assert_close(out, plain_attention(query, key, value, mask, 0.5), equal_nan=True)
    run(prepared.attention(query, key[:, :, :0], value[:, :, :0], None, 0.5, out))
    assert not out.any()


def test_unfit_tensors_are_declined_in_every_place():
    def new(*shape):
        return torch.randn(shape)

    def norm_of(x, residual, weight, normed, total):
        return prepared.add_norm(x, residual, Norm(False, (4,), weight, None, 1e-5), normed, total)

    index, offsets = torch.tensor([1, 0]), torch.tensor([1, 2], dtype=torch.int32)
    cases = [  # the last operand is written
        (lambda x, w, b, out: prepared.linear(x, [w], b, out), new(2, 4), new(4, 4), new(4), new(2, 4)),
        (prepared.grouped_linear, new(2, 4), new(2, 4, 4), offsets, new(2, 4)),
        (norm_of, new(2, 4), new(2, 4), new(4), new(2, 4), new(2, 4)),
        (lambda a, b, out: prepared.pointwise("add", out, a, b), new(2, 4), new(2, 4), new(2, 4)),
        (lambda a, out: prepared.mean(out, a), new(2, 4), new(2, 1)),
        (lambda at, source, out: prepared.index_copy(out, 0, at, source), index, new(2, 4), new(3, 4)),
        (lambda at, source, out: prepared.index_select(out, source, 0, at), index, new(3, 4), new(2, 4)),
        (lambda q, k, v, m, out: prepared.attention(q, k, v, m, 1, out), *new(5, 2, 2, 4, 4)),
    ]
    for prepare, *operands in cases:
        assert prepare(*operands) is not None
        with mock.patch.object(native, "cpu", None):
            assert prepare(*operands) is None
        out = operands[-1]
        assert prepare(*operands[:-1], out[:1].expand(out.shape)) is None
        for at, tensor in enumerate(operands):
            subclass = tensor.as_subclass(type("Subclass", (torch.Tensor,), {}))
            larger = tensor.new_zeros([size + 1 for size in tensor.shape])
            for unfit in tensor._neg_view(), tensor.to("meta"), tensor.double(), tensor.to_sparse(), subclass, larger:
                assert prepare(*operands[:at], unfit, *operands[at + 1 :]) is None
            if tensor is not out:
                shared = torch.zeros(256)
                shifted = shared.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
                inputs = [*operands[:at], shifted, *operands[at + 1 : -1]]
                assert prepare(*inputs, shared[1:].as_strided(out.shape, out.stride())) is None


def test_other_misfits_are_declined():
    x, y, z = torch.randn(3, 4, 4)
    heads, out = torch.randn(2, 1, 3, 4, 4)
    for call in (
        prepared.pointwise("exp", y, x),
        prepared.pointwise("neg", y, x, 1),
        prepared.pointwise("add", y, x),
        prepared.pointwise("add", y, x, 1j),
        prepared.pointwise("add", y, x, 10**400),
        prepared.pointwise("copy", x, x.T),
        prepared.pointwise("copy", x, x[0]),
        prepared.pointwise("copy", y[0], x),
        prepared.pointwise("copy", torch.empty([2] * 7), torch.empty([3] * 7)[(slice(2),) * 7]),
        prepared.linear(x.T, [y], None, z),
        prepared.linear(x, [y], None, z.T),
        prepared.grouped_linear(x, y.T[None], torch.tensor([4], dtype=torch.int32), z),
        prepared.add_norm(x, None, Norm(False, (2,), None, None, 1e-5), y, None),
        prepared.add_norm(x, None, Norm(False, (4,), None, None, 1e-5, dtype=torch.half), y, None),
        prepared.add_norm(x, z, Norm(False, (4,), None, None, 1e-5), y, y),
        prepared.index_select(y, x, 2, torch.arange(4)),
        prepared.index_select(y, x, 0, torch.arange(4).int()),
        prepared.index_select(y.cfloat(), x.cfloat().conj(), 0, torch.arange(4)),
        prepared.attention(heads, heads[:, :2], heads[:, :2], None, 1, out),
        prepared.attention(heads, heads.mT, heads, None, 1, out),
        prepared.attention(heads, heads, heads, x > 0, 1, out),
        prepared.attention(heads, heads, heads, x.half(), 1, out),
    ):
        assert call is None


def test_calls_run_in_turn_and_only_if_all_are_calls():
    x = torch.ones(3)
    calls = prepared.pointwise("add", x, x, 1), prepared.pointwise("mul", x, x, 3)
    prepared.run(())
    prepared.run(calls * 2)
    with pytest.raises(TypeError, match="None is not a prepared call"):
        prepared.run((*calls, None))
    assert x.tolist() == [21] * 3


def contents_of(containers):
    def objects(container):
        if isinstance(container, dict):
            return itertools.chain.from_iterable(dict.items(container))
        return (list if isinstance(container, list) else set).__iter__(container)

    return tuple(each for container in containers for each in (*objects(container), container))


def test_same_contents_sees_any_change():
    class Closed(set):
        __iter__ = None

    for change in (
        lambda mapping, items, members: mapping.update(a=[]),  # equal, but another object
        lambda mapping, items, members: mapping.update(c=1),
        lambda mapping, items, members: mapping.update(c=mapping.pop("b")),
        lambda mapping, items, members: mapping.clear(),
        lambda mapping, items, members: items.append(None),
        lambda mapping, items, members: items.reverse(),
        lambda mapping, items, members: items.pop(),
        lambda mapping, items, members: members.add(3),
        lambda mapping, items, members: members.clear(),
    ):
        changing = OrderedDict(a=[], b=2), [1, 2], Closed({1, "x"})
        containers = (*[{}, vars(torch.nn.Identity()), [], set()] * 10, *changing)
        contents = contents_of(containers)
        assert native.cpu.same_contents(containers, contents)
        assert not native.cpu.same_contents(containers, contents[:-1])
        assert not native.cpu.same_contents(containers, (*contents, None))
        change(*changing)
        assert not native.cpu.same_contents(containers, contents)
    module = torch.nn.Identity()
    assert native.cpu.same_contents((module,), (torch.nn.Identity, vars(module), module))
    assert not native.cpu.same_contents((module,), (torch.nn.Identity, dict(vars(module)), module))
    with pytest.raises(AttributeError, match="__dict__"):
        native.cpu.same_contents(((),), (tuple,))
