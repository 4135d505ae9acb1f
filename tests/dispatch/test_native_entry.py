"""A call whose step is cached runs natively, or without the extension in Python. Either must do as the first call did.

A step is made at the first call of its kind, and found at the second. So each test repeats its calls.
"""

import copy
import gc
import inspect
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.dlpack import to_dlpack

import sharded
from sharded import ReplicatedTensor, ShardedTensor
from sharded.comm.group import forget_notes
from sharded.dispatch.cache import step_cache
from sharded.kernels import native
from sharded.tensor.state import deferred_residual_of, form_of, has_views, is_view, local_of, share_memory
from tests.oracle import assert_exact, assert_matches, communicates, pending, shard
from tests.ranks import PURE_TORCH, on_cpus

REPEATS = range(3)
PAST_A_BATCH = range(40)  # of wrappers

LOCAL_OPS = [
    lambda x, w: x + x,
    lambda x, w: torch.mul(x, w),
    lambda x, w: torch.add(other=x, input=w, alpha=2),
    lambda x, w: x * 0.5,
    lambda x, w: x.view(-1, 16),
    lambda x, w: x.reshape([6, 2, 8]),
    lambda x, w: x.transpose(1, 2),
    lambda x, w: x.permute(2, 0, 1),
    lambda x, w: F.relu(x),
    lambda x, w: F.softmax(x, dim=-1),
    lambda x, w: F.log_softmax(x, 1, dtype=torch.float64),
    lambda x, w: F.layer_norm(x, (4,), w, w),
    lambda x, w: torch.layer_norm(x, [4], bias=w),
    lambda x, w: F.rms_norm(x, torch.Size([4]), w),
    lambda x, w: torch.bmm(x, x),
]


on_both_paths = on_cpus(3, PURE_TORCH)


def functions_run(op, *args):
    names = set()
    sys.setprofile(lambda frame, event, _: names.add(frame.f_code.co_name) if event == "call" else None)
    try:
        op(*args)
    finally:
        sys.setprofile(None)
    return names


@on_both_paths
def test_a_repeated_call_stays_in_native_code():
    values, weight = torch.randn(6, 4, 4), torch.randn(4)
    x = shard(values, 0)
    for op in LOCAL_OPS:
        for _ in REPEATS:
            result, expected = op(x, weight), op(values, weight)
            assert_matches(result, expected)
            assert result.stride() == expected.stride()
        names = functions_run(op, x, weight)
        assert not names & {"make_step", "normalize"}
        in_python = names & {"entry", "new_tensor"}
        assert in_python == (set() if native.cpu else {"entry", "new_tensor"})
    for op in (lambda: x[:, 1:3], lambda: x.sum([0, 1]), lambda: x.to(torch.device("cpu"), torch.float16)):
        op()  # these steps have no recipe, but are found as quickly
        assert ("_key" in functions_run(op)) == (native.cpu is None)


@on_both_paths
def test_arguments_tell_calls_apart():
    integers, square = torch.arange(36).view(6, 6), torch.randn(6, 6)
    plain = [square[0], square[0].double(), square, square.t(), square[:, :1], torch.nn.Parameter(square, False)]
    ops = [
        *(lambda x, one=one: x * one for one in (1, 1.0, True, 1j, 2)),
        *(lambda x, zero=zero: 1 / (x.float().abs() * zero) for zero in (0.0, -0.0)),
        *(lambda x, other=other: other + x for other in plain),
        lambda x: x.clamp(min=3),
        lambda x: x.clamp(max=3),
        lambda x: x.clamp(3),
        lambda x: x.clamp(None, 3),
        lambda x: torch.sub(input=x, other=square),
        lambda x: torch.sub(other=x, input=square),
        lambda x: x.view(6, 2, 3),
        lambda x: x.view((6, 3, 2)),
        lambda x: x.view([6, 6, 1]),
        lambda x: x.view([6, torch.tensor(2), -1]),
        lambda x: x.view([6, torch.tensor(3), -1]),
        lambda x: x[:, 1:4],
        lambda x: x[:, 1:4:2],
    ]
    operands = [(shard(values, dim), values) for values in (integers, square) for dim in (0, 1)]
    for x, values in operands[::3]:
        for op in [*ops, *ops]:
            result, expected = op(x), op(values)
            assert_exact(result, expected)
            assert not isinstance(result, ShardedTensor) or result.stride() == expected.stride()
    for x, values in operands * 2:
        assert_exact(x + x, values + values)
        assert (x + x).sharding_spec() == x.sharding_spec()
        assert type(x + ReplicatedTensor(square[:1, :1])) is ShardedTensor


@on_both_paths
def test_dtype_and_device_tell_calls_apart():
    x = shard(torch.ones(6, 4), 0)
    for _ in REPEATS:
        for device in "cpu", "meta":
            for dtype in torch.float32, torch.float64:
                moved = x.to(device, dtype)
                result = moved + moved
                with torch._C.DisableTorchFunctionSubclass():  # so that the wrapper answers, and not its shard
                    found = torch.Tensor.dtype.__get__(result), torch.Tensor.device.__get__(result)
                assert found == (dtype, torch.device(device)) == (result.dtype, result.device)
        F.layer_norm(x, (4,), torch.ones(4))
        for weight in torch.ones(4, device="meta"), torch.ones(4).double(), torch.ones(5):
            with communicates(), pytest.raises(RuntimeError):
                F.layer_norm(x, (4,), weight)
    # Most ranks hold nothing of this, so they refuse a call only if it gets a rehearsal of its own.
    few = shard(torch.ones(1, 4), 0)
    for _ in REPEATS:
        few.softmax(1)
        with pytest.raises(RuntimeError):
            few.long().softmax(1)
        few.sum(1, keepdim=True) - 1
        with pytest.raises(RuntimeError):
            few.sum(1, keepdim=True) - True


@on_both_paths
def test_modes_tell_calls_apart():
    x = shard(torch.ones(6, 4, 4), 0)

    def makes_a_step():
        return "make_step" in functions_run(torch.bmm, x, x)

    step_cache.clear()
    for is_new in True, False, False:
        assert makes_a_step() == is_new and torch.bmm(x, x).dtype is torch.float32
        for dtype in torch.bfloat16, torch.float16:
            with torch.autocast("cpu", dtype):
                assert makes_a_step() == is_new and torch.bmm(x, x).dtype is dtype
        torch.set_default_dtype(torch.float64)
        try:
            assert makes_a_step() == is_new and (x.int() / 2).dtype is torch.float64
        finally:
            torch.set_default_dtype(torch.float32)


@on_both_paths
def test_a_call_that_needs_autograd_is_still_guarded():
    x, weight = shard(torch.ones(6, 4), 0), torch.ones(4, requires_grad=True)
    leaf = shard(torch.ones(6, 4), 0).requires_grad_()
    for op in lambda: x * weight, lambda: torch.mul(x, other=leaf), leaf.t, lambda: F.layer_norm(x, (4,), weight):
        for _ in REPEATS:
            with torch.no_grad():
                assert not op().requires_grad
            assert op().requires_grad
    base = x.clone()
    view = base.t()
    for _ in REPEATS:
        assert not (view * 2).requires_grad
    base.mul_(weight)  # the view learns of this only through their shared history
    assert (view * 2).requires_grad


@on_both_paths
def test_deferred_adds_and_writes_are_still_seen():
    residual = torch.randn(20, 4)
    for _ in REPEATS:
        owed, value = pending(20, 4, owned=True)
        assert_matches(owed * 2, value * 2)
        total = residual + owed  # has the form of `owed`
        assert deferred_residual_of(total) and form_of(total) is form_of(owed)
        assert_matches(total * 2, (residual + value) * 2)

        lender = shard(residual, 0)
        total = lender + owed
        F.relu(lender, inplace=False)
        F.relu(lender, inplace=True)
        assert_matches(total, residual + value)
        assert_exact(lender, residual.relu())

        view = owed.t()
        owed.add_(1)
        assert_matches(view, (value + 1).t())
        out = shard(torch.empty(20, 4), 0)
        assert torch.mul(lender, 2, out=out) is out


@on_both_paths
def test_results_are_whole_tensors_of_their_own():
    values = torch.randn(6, 4)
    results = []
    for mode in [torch.no_grad] * 20 + [torch.inference_mode, torch.enable_grad] * 3:
        with mode():
            x = shard(values, 0)
            result, view = x * 2, x.t()
        with torch._C.DisableTorchFunctionSubclass():
            assert torch.Tensor.is_inference(result) == (mode is torch.inference_mode)
            assert torch.Tensor.size(view) == (4, 6)
        assert is_view(view) and has_views(x) and share_memory(view, x) and not is_view(x)
        assert not (is_view(result) or result.requires_grad or hasattr(result, "note")) and gc.is_tracked(result)
        with pytest.raises(RuntimeError):
            to_dlpack(result)
        result.note = "mine"
        results.append(result)
    assert len(set(map(id, results))) == len(results)
    assert all(hasattr(each, "_form") for each in gc.get_objects() if type(each) is ShardedTensor)


@on_both_paths
def test_norms_read_any_strides():
    values, weights = torch.randn(6, 4, 4), torch.randn(4, 2)
    x, negated = shard(values, 0), torch._neg_view(weights[:, 0].clone())
    for weight in [weights[:, 0], weights[:, 1].clone(), negated] * 2:
        for eps in 1e-5, 1:
            expected = F.layer_norm(values.mT, (4,), weight, weight, eps)
            assert_matches(F.layer_norm(x.mT, (4,), weight, weight, eps), expected)


@on_both_paths
def test_nothing_is_kept_alive():
    x, weight = shard(torch.randn(6, 4, 4), 0), torch.randn(4)

    def run_all():
        for op in LOCAL_OPS:
            op(x, weight)
        with pytest.raises(RuntimeError):
            x + torch.ones(5)

    watched = x, local_of(x), form_of(x), weight
    for _ in REPEATS:
        run_all()
    before = list(map(sys.getrefcount, watched))
    for _ in PAST_A_BATCH:
        run_all()
    assert list(map(sys.getrefcount, watched)) == before

    references = [weakref.ref(x + x) for _ in REPEATS] + [weakref.ref(local_of(x + x))]
    references += [weakref.ref(form_of(x.permute(2, 0, 1))) for _ in REPEATS]
    step_cache.clear()
    assert [reference() for reference in references] == [None] * len(references)


@on_both_paths
def test_threads_may_clear_the_cache():
    values = torch.randn(6, 4)
    x, expected = shard(values, 0), local_of(shard(values * 2, 0))

    def work(thread):
        for call in range(200):
            assert torch.equal(local_of((x + x).t().t()), expected)
            if call % 50 == thread:
                step_cache.clear()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    forget_notes()  # each rank has run the ops in an order of its own


@on_both_paths
def test_methods_behave_as_functions_do():
    x, method = shard(torch.ones(6), 0), ShardedTensor.add
    assert (method.__name__, x.add.__name__, method.__doc__) == ("add", "add", None)
    assert x.add.__self__ is x and x.add.__func__ is method and inspect.isroutine(method)
    assert list(inspect.signature(x.add).parameters) == ["args", "kwargs"]
    with sharded.saving_shards():
        pickled = pickle.dumps(x.add)
    for add in x.add, pickle.loads(pickled), copy.deepcopy(x.add), weakref.WeakMethod(x.add)():
        assert_exact(add(1), torch.full([6], 2.0))
    assert_exact(copy.deepcopy(method)(x, other=1), torch.full([6], 2.0))
    assert x.__add__("text") is NotImplemented and x.__add__("text") is NotImplemented
    for _ in REPEATS:  # a key that is too long for native code
        assert x.view(*[1] * 50, 6).shape == (*[1] * 50, 6)
    assert_exact(ShardedTensor.__torch_function__(torch.neg, (), [x]), -torch.ones(6))


class Position:
    value = 0

    def __index__(self):
        return self.value


@on_cpus(3, PURE_TORCH)
def test_an_argument_whose_value_changes_is_read_again():
    whole, position = torch.randn(5, 4), Position()
    x = shard(whole, 0)
    for position.value in 0, 0, 0, 1:
        assert_exact(x.select(1, position), whole.select(1, position))
