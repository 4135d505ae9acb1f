"""Whatever is plain is compared by default. Ranks that differ all raise, unless it is only by rounding."""

import random
import time
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import sharded
from sharded import ChunkShardingSpec, CollectiveError, Mesh, MeshShardingSpec, shard_tensor
from sharded.comm import failing, group_of
from sharded.comm.agreement import fingerprints, ledger, on_device
from sharded.comm.transports import gloo
from sharded.kernels import native
from tests.comm.groups import new_group
from tests.ops.test_chains import READS, WRITES
from tests.oracle import assert_matches, pending, rank, shard, specs, whole, world
from tests.ranks import GLOO, PURE_TORCH, on_cpus, on_ranks, pool_of

EACH_TRANSPORT = (3, GLOO, PURE_TORCH)


def is_last():
    return rank() == world() - 1


@contextmanager
def differs(subject):
    """On a GPU the error may come as late as the next wait for it."""
    with pytest.raises(CollectiveError, match=rf"(?s){subject}.* differs between ranks.*manual_seed") as caught:
        yield
        group_of(None).settle("the end of a test", waits=True)
    assert isinstance(caught.value, ValueError)


def rounded(tensor):
    """On the last rank, every element is one step off."""
    towards = torch.randn(tensor.shape).to(tensor.dtype) * torch.inf
    return tensor.nextafter(towards) if is_last() else tensor


@on_ranks(*EACH_TRANSPORT)
def test_what_each_rank_draws_for_itself():
    values = torch.randn(5, 8)
    by_column, by_row = shard(values, 1), shard(values, 0)
    torch.manual_seed(rank())
    with differs("matmul: argument 2"):
        whole(by_column @ torch.randn(8, 3))
    with differs("linear: argument 2"):
        whole(torch.nn.Linear(8, 3)(by_row))
    assert_matches(by_row * 2, values * 2)  # the group goes on


@on_ranks(*EACH_TRANSPORT)
def test_each_way_in_which_a_plain_tensor_meets_shards():
    values, same = torch.randn(5, 4), torch.randn(4)
    x, own, ids = shard(values, 0), same + is_last(), torch.tensor([int(is_last())])
    column = sharded.nn.ColumnParallelLinear.from_module(torch.nn.Linear(4, 6))
    row = sharded.nn.RowParallelLinear.from_module(torch.nn.Linear(4, 6))
    center = sharded.register_sharding(lambda x, y: x - y, sharded.Signature({"x": "a b", "y": "b"}, ["a b"]))
    norm = sharded.nn.RMSNorm.from_module(torch.nn.RMSNorm(4))
    name, term = dist.group.WORLD.group_name, pending(5, 4)[0]
    for subject, attempt in [
        ("add: argument 2", lambda: x + own),
        ("add: argument 2", lambda: x + sharded.ReplicatedTensor(own)),
        ("add_: argument 2", lambda: x.clone().add_(own)),
        ("mul: argument 1", lambda: torch.mul(own, other=x)),
        (r"cat: argument 1\[1\]", lambda: torch.cat([x, own[None]])),
        ("getitem: argument 2", lambda: x[ids]),
        ("setitem: argument 3", lambda: x.clone().__setitem__(0, own) or x),
        ("where: argument 1", lambda: torch.where(own > same, x, x)),
        ("embedding: argument 1", lambda: F.embedding(ids, x)),
        ("layer_norm: bias", lambda: F.layer_norm(x, (4,), same, bias=own)),
        ("add_rms_norm: argument 2", lambda: sharded.add_rms_norm(term, values + own, same, 1e-5)[0]),
        ("input of a column layer", lambda: column(own)),
        ("input of a row layer", lambda: row(own)),
        ("argument 2", lambda: center(x, own)),
        ("_foreach_mul: argument 2", lambda: torch._foreach_mul([x], own[0])[0]),
        ("add: argument 2", lambda: torch._foreach_add([x], [values + own])[0]),
        ("_foreach_mul: argument 2", lambda: torch._foreach_mul([x], [own[0]])[0]),
        ("rms_norm: the weight", lambda: torch.func.functional_call(norm, {"weight": own}, x)),
        ("linear: the bias", lambda: torch.func.functional_call(row, {"bias": torch.cat([own, own[:2]])}, same)),
        ("kron: argument 2", lambda: torch.kron(x, own)),  # it has no rule
        ("add: the residual", lambda: torch.ops.sharded._slice_tokens(own, 0, 4, name)),
    ]:
        with warnings.catch_warnings(), differs(subject):
            warnings.simplefilter("ignore", sharded.FallbackWarning)
            whole(attempt())


@on_cpus(*EACH_TRANSPORT)
def test_numbers_and_arrays():
    x = shard(torch.randn(5, 4), 1)
    for attempt in [
        lambda: x * (1 + is_last()),
        lambda: x * (1e-9 + 1e-9 * is_last()),
        lambda: x.add(x, alpha=0.5 + is_last()),
        lambda: x[int(is_last()) :][:3],
        lambda: x[[0, 1 + is_last()]],
        lambda: x[np.array([0, 1 + is_last()])],
        lambda: x * np.float32(1 + is_last()),
        lambda: F.gelu(x, approximate="tanh" if is_last() else "none"),
    ]:
        with differs(""):
            whole(attempt())


@on_cpus(*EACH_TRANSPORT)
def test_differences_that_are_easy_to_miss():
    large = torch.randn(100, 120)
    ids, one_hot, mask = torch.arange(12000).view(100, 120), torch.zeros(100, 120), torch.zeros(100, 120)
    x, one_hot[3, 5], causal = shard(large, 0), 1, torch.ones(100, 120).triu(1)
    for usual, odd in [
        (large, large.flip(0)),
        (large, large * 1.1),
        (large, -large),
        (large + causal * torch.finfo().min, large.flip(0) + causal * torch.finfo().min),
        (large + causal * 2020, large.flip(0) + causal * 2020),
        ((1 + 0.03 * large).bfloat16(), (1 + 0.03 * large.flip(0)).bfloat16()),
        (large, large.index_fill(0, torch.tensor(71), 0)),
        (large * 1e-20, large.flip(0) * 1e-20),
        (large.bfloat16(), large.flip(1).bfloat16()),
        (large.T.contiguous().T, large.flip(1).T.contiguous().T),
        (ids, ids + one_hot.long()),
        (one_hot, one_hot.roll(16)),
        (one_hot.bool(), one_hot.roll(1).bool()),
        (mask.masked_fill(one_hot.bool(), -torch.inf), mask.masked_fill(one_hot.roll(1).bool(), -torch.inf)),
        (one_hot * torch.finfo().min, one_hot.roll(1) * torch.finfo().min),
        (large, large.masked_fill(large > 1, torch.nan)),
        (torch.complex(large, large), torch.complex(large, -large)),
    ]:
        whole(x + usual)
        with differs("argument 2"):
            whole(x + (odd if is_last() else usual))


@on_cpus(3, GLOO)
def test_a_weight_is_read_once_and_again_when_it_changes():
    weight, x = torch.randn(64, 64), shard(torch.randn(3, 64), 1)
    with mock.patch.object(ledger, "_sketch", wraps=ledger._sketch) as sketch:
        for _ in range(3):
            whole(x @ weight.T)
    assert [call.args[0].numel() for call in sketch.call_args_list].count(64 * 64) == 1
    for write in lambda: weight[5].add_(is_last()), lambda: weight.data[-1].add_(is_last()):
        write()
        for _ in range(2):
            with differs("argument 2"):
                whole(x @ weight.T)
        dist.broadcast(weight, 0)  # torch doesn't count this as a write
        whole(x @ weight.T)
    # One rank fills a buffer again, unseen by torch, where the others make new tensors.
    buffer = torch.zeros(64, 64)
    for step in range(3):
        mask = buffer if is_last() else torch.zeros(64, 64)
        mask.numpy()[:] = np.eye(64)[step][:, None] * np.eye(64)[0]
        assert_matches(x @ mask, x.full_tensor() @ mask)


@on_ranks(*EACH_TRANSPORT)
def test_ranks_that_only_round_differently_go_on():
    for dtype in torch.float64, torch.float32, torch.float16, torch.bfloat16:
        for shape in (3, 1), (3, 7), (40, 500):
            values, other = torch.randn(2, *shape).to(dtype)
            found = shard(values, 0) * rounded(other) * (0.1 + 1e-8 * rank())
            assert_matches(found, values * other * 0.1, rtol=0.03, atol=1e-4)
    group_of(None).settle("the end of a test", waits=True)


@on_ranks(*EACH_TRANSPORT)
def test_what_one_rank_may_do_alone():
    values = torch.randn(5, 4)
    x = shard(values, 0)
    if is_last():
        x.detach().clone().to(torch.float16).cpu().local_tensor().mul(2)
        assert x.size(1) == 4 and "ShardedTensor" in repr(x) and x.new_zeros(rank()).shape == (rank(),)
    garbage = torch.full((5, 4), float(rank()))
    assert_matches(torch.add(x, 1, out=garbage.clone()), values + 1)
    assert_matches(garbage.clone().index_copy_(0, torch.arange(5), x), values)
    group_of(None).settle("the end of a test", waits=True)


@on_cpus(*EACH_TRANSPORT)
def test_notes_stay_few_and_forget_no_difference():
    values, notes = torch.randn(4, 3), group_of(None).ledger
    x, same = shard(values, 0), torch.randn(3)

    def run_long(first):
        x + first
        with mock.patch.object(ledger, "_MOST_NOTES", 50):  # native code keeps its own limit
            for _ in range(4200 if native.cpu else 320):
                x + same
        assert len(notes.notes) < 120
        return x.full_tensor()

    assert_matches(run_long(rounded(same)), values)
    with differs(""):
        run_long(same + is_last())


@on_ranks(4)
def test_all_ranks_of_a_mesh_raise_though_one_line_alone_differs():
    values = torch.randn(4, 6)
    x = shard_tensor(values, MeshShardingSpec(Mesh((2, 2)), {0: 0, 1: 1}))
    with differs("argument 2"):
        whole((x + torch.full((6,), float(is_last()))).amax(0))
    with pytest.raises(CollectiveError, match="argument 2 differs"):
        x.amax(int(is_last()))
    assert_matches(x.sum(0), values.sum(0))


@on_ranks(*EACH_TRANSPORT)
def test_the_gradient_that_enters():
    x = shard(torch.randn(5, 4), 0).requires_grad_()
    own = torch.ones(5, 4) + is_last()
    for attempt in [
        lambda: (x * 2).backward(own),
        lambda: (x.full_tensor() * own).sum().backward(),
        lambda: (x.sum() * (1 + is_last())).backward(),
        lambda: torch.autograd.grad(x @ torch.ones(4, 4), x, own),
    ]:
        with differs(""):
            attempt()


@on_cpus(3, GLOO)
def test_an_error_in_one_ranks_backward_pass_reaches_all():
    values = torch.rand(6, 4) + 1
    x = shard(values, 0).requires_grad_()

    class Fails(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            if is_last():
                raise KeyError("its own bug")
            return gradient

    for loss in lambda: Fails.apply(x.sum()), lambda: Fails.apply(x * 2).sum():  # before any shard, and after the last
        with pytest.raises(KeyError if is_last() else CollectiveError, match="its own bug"):
            loss().backward()
    x.grad = None
    with mock.patch.object(failing, "PATIENCE_SECONDS", 0.01), pytest.raises(RuntimeError, match="second time"):
        (loss := x.square().sum()).backward()
        time.sleep(0.3 * is_last())  # all raise, but one is late
        loss.backward()
    has_nan = torch.ones(6, 1).index_fill(0, torch.tensor(5), -1)  # in the last rank's shard
    with warnings.catch_warnings(), torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="returned nan"):
        warnings.simplefilter("ignore")
        (x * has_nan).sqrt().sum().backward()
    x.grad = None
    x.square().sum().backward()
    assert_matches(x.grad, 2 * values)
    if is_last():  # a backward pass through plain tensors involves no other rank
        with pytest.raises(KeyError):
            Fails.apply(torch.ones((), requires_grad=True)).backward()


def run_program(seed, changes):
    """Ranks make the same choices. Returns what it computed, and what torch computes from this rank's plain tensors."""
    choose, ops = random.Random(seed), READS | WRITES
    torch.manual_seed(seed)
    shape = [choose.choice([2, 3, 5, 16, 40]) for _ in range(2)]
    values = list(torch.randn(4, *shape, dtype=choose.choice([torch.float32, torch.float64])))
    odd_one, odd_rank, other_values = choose.choice([2, 3]), choose.randrange(world()), torch.randn_like(values[0])
    if changes and rank() == odd_rank:
        values[odd_one] = other_values
    pairs = [(shard(each.clone(), choose.choice(list(specs(shape, at)))), each) for at, each in enumerate(values[:2])]
    pairs += [(each.clone(), each) for each in values[2:]]
    # A mask or an order of a tensor's own would let shapes differ, and snapshots have tests of their own.
    names = sorted(set(ops) - {"set mask", "diagonal", "fill_diagonal_"})
    for _ in range(8):
        name, n = choose.choice(names + ["add", "mul", "where", "matmul", "add_", "stack"] * 3), choose.randrange(12)
        (x, plain_x), (y, plain_y) = choose.choice(pairs), choose.choice(pairs)
        try:
            expected = ops[name](plain_x.clone(), plain_y, n)
        except (RuntimeError, IndexError):
            continue
        pairs.append((ops[name](x.clone(), y, n).clone(), expected.clone()))
    return [(whole(found), expected) for found, expected in pairs]


@on_cpus(*EACH_TRANSPORT)
def test_random_programs_are_right_or_raise_on_all_ranks():
    outcomes = []
    for seed in range(60):
        for changes in False, True:
            try:
                results = run_program(seed, changes)
            except CollectiveError as error:
                assert changes and "differs between ranks" in str(error)
                outcomes.append("raised")
            else:
                for found, expected in results:
                    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
                outcomes.append("right")
    assert group_of(None).all_gather_json(outcomes) == [outcomes] * world()
    assert outcomes[1::2].count("raised") > 20


@pytest.mark.skipif(native.cpu is None, reason="the extension is missing")
def test_native_code_describes_a_value_as_python_does():
    torch.manual_seed(0)
    dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool]
    for shape in (), (1,), (3, 7), (2, 3, 170), (1025,), (3, 5, 1000), (1100, 1000):
        values = torch.randn(shape) * 100
        with_gaps = values.masked_fill(values > 150, torch.inf).masked_fill(values < -150, torch.nan)
        tensors = [values.to(dtype) for dtype in dtypes] + [with_gaps.half(), with_gaps, values.expand(2, *shape)]
        for tensor in tensors + [each.transpose(0, -1) for each in tensors]:
            found = native.cpu.describe(ledger.Ledger(2, set(), False), (tensor, 1, [2.5, None, True], slice(1, 2)))
            assert native.cpu.sketch(tensor) == found[0][2]  # so native code has not left it to Python
            with mock.patch.object(native, "cpu", None):
                expected = ledger.Ledger(2, set(), False).describe((tensor, 1, [2.5, None, True], slice(1, 2)))
            assert found[1:] == expected[1:] and found[0][:2] == expected[0][:2]
            a, b = torch.frombuffer(bytearray(found[0][2] + expected[0][2]), dtype=torch.float64).view(2, -1)
            assert (a - b).norm() <= (1e-5 if tensor.is_floating_point() else 1e-13) * b.norm()


def test_points_are_made_without_reading_a_value():
    notes = on_device.DeviceNotes()
    for shape in (3,), (3,), (300, 200):
        notes.add(torch.empty(shape, device="meta"), reads_all=False)
    points, names = notes.take_slots(torch.device("meta"))
    assert points.is_meta and len(names()) == 3 and not notes.count


def test_a_checksum_covers_every_bit():
    for count in 5, 1 << 19:
        values = torch.randn(count)
        changed = [values.index_put((torch.tensor(at),), values[at].nextafter(values[at] + 1)) for at in (0, -1)]
        assert len(set(map(fingerprints.checksum, [values, values.clone(), -values, *changed]))) == 4


@on_cpus(3, room=[0, 64])
def test_gloo_sends_what_does_not_fit_in_a_second_round(room):
    with mock.patch.object(gloo, "_MOST_FOR_A_PEER", room), new_group("gloo") as group:
        for rows in 2, 31:
            values = torch.randn(rows, 5)
            x, by_column = (shard_tensor(values, ChunkShardingSpec(dim, range(3)), 0, group) for dim in (0, 1))
            assert_matches(x + by_column, 2 * values)
            assert_matches(x.T @ x, values.T @ values, rtol=1e-4, atol=1e-4)
            assert_matches(
                (x.T @ x).redistribute(ChunkShardingSpec(0, range(3))), values.T @ values, rtol=1e-4, atol=1e-4
            )
            assert_matches(x[rows - 1], values[rows - 1])
            with pytest.raises(CollectiveError, match="ranks disagree"):
                x.full_tensor() if is_last() else x.sum(0)


class Late:
    """Stands for the event of a copy from a GPU that is far behind."""

    waits = 0

    def query(self):
        return False

    def synchronize(self):
        Late.waits += 1


@pytest.mark.slow
@on_cpus(PURE_TORCH)
def test_with_nccl_alone_all_ranks_raise_at_one_later_collective():
    x, Late.waits = shard(torch.ones(3), 0), 0
    with mock.patch.object(on_device, "_start_copy_to_host", lambda points: (points, Late())):
        (x * torch.tensor(1.0 + is_last())).sum()
        x.sum()
        assert not Late.waits
        with pytest.raises(CollectiveError, match="mul: argument 2 differs"):
            x.sum()
    assert x.sum() == 3


def leave_a_difference_on_the_gpu():
    with mock.patch.object(on_device, "_start_copy_to_host", lambda points: (points, Late())):
        return (shard(torch.ones(3), 0) * torch.tensor(1.0 + is_last())).sum()


def test_a_pool_returns_no_result_before_the_gpus_have_compared():
    with pytest.raises(CollectiveError, match="mul: argument 2 differs"):
        pool_of(PURE_TORCH).run(leave_a_difference_on_the_gpu)


def fail_halfway():
    x = shard(torch.ones(3), 0)
    if is_last():
        raise KeyError("halfway")
    x * 2


def sum_three():
    return shard(torch.ones(3), 0).sum().item()


def test_a_call_that_failed_leaves_no_notes_for_the_next():
    with pytest.raises(KeyError):
        pool_of(3, "cpu").run(fail_halfway)
    assert pool_of(3, "cpu").run(sum_three) == [3] * 3


@on_ranks(4)
def test_replicas_get_one_draw_from_an_op_that_gathers():
    x = shard_tensor(-torch.ones(4, 6), MeshShardingSpec(Mesh((2, 2)), {0: 0}))
    torch.manual_seed(rank())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sharded.FallbackWarning)
        torch.rrelu_(x, training=True)
    values = x.full_tensor().tolist()
    assert group_of(None).all_gather_json(values) == [values] * 4 and len(set(values[0])) == 6


def test_the_ranks_of_a_pool_go_through_a_set_in_one_order():
    orders = pool_of(3, "cpu").run(lambda: list({f"name {number}" for number in range(20)}))
    assert orders == orders[:1] * 3


@on_cpus(PURE_TORCH)
def test_a_captured_graph_and_eager_code_compare_only_their_own_copies():
    x, group = shard(torch.ones(3), 0), group_of(None)
    own, capturing = torch.tensor(1.0 + is_last()), {"is_initialized": lambda: True}
    group.settle("the start of a test")
    x * own
    with mock.patch.multiple(torch.cuda, **capturing, is_current_stream_capturing=lambda: True):
        (x * torch.tensor(2.0)).sum()
        with pytest.raises(RuntimeError, match="A plain tensor differs between ranks"):  # as an assertion
            (x * own).sum()
        x * own
    assert group.ledger.on_device.count == 1
    with differs("mul"):
        x.sum()
