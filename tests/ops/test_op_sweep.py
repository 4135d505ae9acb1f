"""A seeded part of tools/sweeps/op_sweep.py, and a check that every registered op has a sample."""

import copy
import operator
import pickle
import random
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from sharded import saving_shards
from sharded.dispatch.registry import REGISTRY
from tests.commands import ROOT
from tests.oracle import assert_as_in_torch
from tests.ranks import LONG, on_ranks, pool_of
from tools.sweeps import op_sweep
from tools.tables import ops_table

# In-place forms that would change a tensor's shape, which a ShardedTensor refuses.
RESHAPE_IN_PLACE = {
    "addbmm",
    "as_strided",
    "resize_",
    "resize_as_",
    "squeeze",
    "squeeze.multiple",
    "t",
    "transpose",
    "unsqueeze",
}
RESHAPE_IN_PLACE |= {"as_strided.partial_views"}
DTYPES = (torch.float32, torch.int64, torch.complex64)


def library(kind="sharded"):
    return op_sweep.load_library(kind, "cpu")


def sweep(kind, samples):
    """Each op in the first dtype that it takes."""
    outcomes = {}
    for dtype in DTYPES:
        for name in op_sweep.op_names(dtype, "cpu"):
            if name not in outcomes:
                outcomes[name] = op_sweep.sweep_op(name, dtype, samples, library(kind), every_form=True)
    return outcomes


def sweep_gradients():
    with_gradients, names = library("pending")._replace(gradients=True), op_sweep.op_names(torch.float32, "cpu")
    return {name: op_sweep.sweep_op(name, torch.float32, 1, with_gradients) for name in names}


def sweep_compiled(count):
    """A seeded choice of the ops, and those whose backward passes take views of a shard."""
    compiling = library()._replace(gradients=True, compiler="aot_eager")
    names = random.Random(0).sample(op_sweep.op_names(torch.float32, "cpu"), count)
    names += ["complex", "min.reduction_with_dim", "nn.functional.avg_pool1d"]
    return {name: op_sweep.sweep_op(name, torch.float32, 1, compiling) for name in names}


def sweep_errors():
    return {name: op_sweep.sweep_errors(name, library()) for name in op_sweep.op_names(torch.float32, "cpu")}


def worst_of_ranks(function, *args):
    ranks = pool_of(3).run(function, *args)
    return {name: op_sweep.worst([each[name] for each in ranks]) for name in ranks[0]}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "samples"), [("sharded", 2), pytest.param("segments", 1, marks=LONG)])
def test_opinfo_samples_give_torchs_answer(kind, samples):
    outcomes = worst_of_ranks(sweep, kind, samples)
    for name, (verdict, detail, _) in outcomes.items():
        assert verdict not in ("differs", "other error") and (verdict != "raises" or name in RESHAPE_IN_PLACE), detail
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    assert counts["rule"] >= (480 if kind == "sharded" else 300) and counts["raises"] <= 0.02 * len(outcomes), counts


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_opinfo_samples_give_torchs_gradients():
    outcomes = [each for each in worst_of_ranks(sweep_gradients).values() if each.verdict != "not run"]
    assert [each for each in outcomes if each.verdict == "differs"] == []
    raising = [each for each in outcomes if each.verdict == "raises"]
    assert len(outcomes) > 480 and len(raising) <= 0.02 * len(outcomes), raising


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_opinfo_samples_give_the_same_results_and_gradients_compiled():
    outcomes = worst_of_ranks(sweep_compiled, 25).values()
    assert [each for each in outcomes if each.verdict not in ("rule", "fallback", "not run", "matches in fp64")] == []
    assert sum(each.verdict == "rule" for each in outcomes) >= 12


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_opinfo_errors_have_torchs_type():
    outcomes = worst_of_ranks(sweep_errors).values()
    assert [each for each in outcomes if each.verdict not in ("same error", "not run")] == []
    assert sum(each.verdict == "same error" for each in outcomes) > 50


def through_operators(names, dtype):
    """Forward, reflected and in place."""

    def sample(x, name):
        x, op = (x * 3 + 1).to(dtype), getattr(operator, f"__{name}__")
        in_place = getattr(operator, f"__i{name}__", op)
        return op(x, 2), op(2, x), in_place(x.clone(), x)

    return {f"__{form}{name}__": partial(sample, name=name) for name in names.split() for form in ("", "r", "i")}


def seeded(op):
    def sample(x):
        torch.manual_seed(0)
        return op(x)

    return sample


def as_tensor(op):
    return lambda x: torch.tensor(op(x))


def on_lists(op, x):
    """With as many lists as the op needs."""
    name = op.__name__.removeprefix("_foreach_").rstrip("_")
    binary = name in ("add", "clamp_max", "clamp_min", "copy", "div", "maximum", "minimum", "mul", "pow", "sub")
    lists = [[x * share, x[1] * share] for share in (0.9, 0.7, 0.2)]
    results = op(*lists[: 3 if name in ("addcdiv", "addcmul", "lerp") else 2 if binary else 1])
    return *lists[0], *(() if op.__name__.endswith("_") else results)


def pooled(name, dims, *args):
    *options, x = args
    return getattr(F, name)(
        x[(..., *[None] * (dims - 1))] + torch.arange(2 ** (dims - 1)).view([2] * (dims - 1)), *options
    )


QUESTIONS = [
    *("size", "stride", "dim_order", "is_contiguous", "get_device", "is_complex", "is_floating_point", "is_signed"),
    *("is_conj", "is_neg", "is_inference", "is_pinned", "is_shared"),
]

# For the names that OpInfo has no entry for. Each takes a [3, 4] tensor of values between 0 and 1.
SAMPLES = {
    **through_operators("add sub mul truediv pow floordiv mod eq ne lt le gt ge", torch.float64),
    **through_operators("and or xor lshift rshift", torch.int64),
    **{f"__{op.__name__}__": op for op in (operator.abs, operator.neg, operator.pos)},
    **{f"__{op.__name__}__": as_tensor(lambda x, op=op: op(x[2, 3] * 9)) for op in (bool, int, float, complex)},
    **{name: operator.methodcaller(name) for name in ("cpu", "detach", "relu_")},
    "cuda": lambda x: x.cuda() if x.is_cuda else x.cpu(),
    "__index__": as_tensor(lambda x: operator.index(x.long()[2, 3])),
    "__invert__": lambda x: ~(x > 0.5),
    "__idiv__": lambda x: x.__idiv__(2),
    "__matmul__": lambda x: x @ x.T,
    "__setitem__": lambda x: (x.__setitem__(1, 2), x)[1],
    "__array__": as_tensor(lambda x: x.cpu().__array__()),
    "numpy": as_tensor(lambda x: x.cpu().numpy()),
    "tolist": as_tensor(lambda x: x.tolist()),
    "is_nonzero": as_tensor(lambda x: x[0, 0].is_nonzero()),
    "bernoulli_": seeded(lambda x: x.bernoulli_(0.3)),
    "random_": seeded(lambda x: x.random_(9)),
    "dropout1d": seeded(F.dropout1d),
    "kaiming_uniform_": seeded(torch.nn.init.kaiming_uniform_),
    "constant_": lambda x: torch.nn.init.constant_(x, 2),
    "module_load": lambda x: x.module_load(x * 2),
    "copy_": lambda x: x.copy_(x[1].clone()),
    "hardtanh_": lambda x: F.hardtanh_(x, 0.2, 0.7),
    "new": lambda x: x.new([1, 2]),
    "new_tensor": lambda x: x.new_tensor([1, 2]),
    "embedding": lambda x: torch.embedding(x, torch.tensor([2, 0, 2])),
    "detach_": lambda x: x.detach_(),
    "__deepcopy__": copy.deepcopy,
    "__reduce_ex__": saving_shards()(lambda x: pickle.loads(pickle.dumps(x))),
    **{name: as_tensor(lambda x, name=name: getattr(x.T, name)()) for name in QUESTIONS},
    "is_same_size": as_tensor(lambda x: [x.is_same_size(x), x.is_same_size(x.T)]),
    "storage_offset": as_tensor(lambda x: x.storage_offset()),
    "result_type": as_tensor(lambda x: [torch.result_type(x, other).itemsize for other in (1, 1j, x.double())]),
    "_has_compatible_shallow_copy_type": as_tensor(lambda x: torch._has_compatible_shallow_copy_type(x, x)),
    **{each.name: partial(on_lists, each.func) for each in REGISTRY if each.name.startswith("_foreach_")},
    **{f"lp_pool{dims}d": partial(pooled, f"lp_pool{dims}d", dims, 2, 2) for dims in (1, 2, 3)},
    **{
        name: partial(pooled, name, dims, 2)
        for dims in (1, 2, 3)
        for name in (f"max_pool{dims}d_with_indices", f"adaptive_max_pool{dims}d_with_indices")
    },
    "inverse": lambda x: (x[:, :3] + 3 * torch.eye(3)).inverse(),
    "type": lambda x: x.type(torch.float64),
    "type_as": lambda x: x.type_as(x.long()),
}


# These show only in a backward pass or an optimizer's step, where test_autograd.py and test_training.py cover them.
OF_TRAINING = {"requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"}
OF_TRAINING |= {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
OF_TRAINING |= {"_amp_foreach_non_finite_check_and_unscale_"}


@pytest.mark.slow
@on_ranks(3)
def test_ops_that_opinfo_lacks():
    for sample in SAMPLES.values():
        assert_as_in_torch(sample, torch.rand(3, 4))


def names_in_opinfo():
    names = set()
    for dtype in DTYPES:
        for op in op_sweep.op_infos(dtype, "cpu").values():
            for each in op, *op.aliases:
                name = each.name.rpartition(".")[2]
                names |= {name, f"{name}_"} if each.inplace_variant else {name}
    return names


def test_every_registered_op_has_a_sample():
    registered = {each.name for each in REGISTRY}
    registered -= {*OF_TRAINING, "flex_attention"}  # which has a file of its own
    assert sorted(registered - pool_of(3).run(names_in_opinfo)[0] - SAMPLES.keys()) == []


def test_the_table_of_ops_is_current():
    assert (ROOT / "docs/ops.md").read_text() == ops_table.render(), "run tools/tables/ops_table.py"
