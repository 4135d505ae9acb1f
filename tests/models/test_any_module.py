"""Modules that are not transformers', split with no plan."""

import copy
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from types import MethodType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from sharded import ShardingError, describe, parallelize
from sharded.comm import group_of, joint_call
from sharded.layout import Split
from sharded.models.planning.flow import Flow
from sharded.nn import LayerNorm, RowParallelLinear
from sharded.ops.fused import want_segments
from tests.models.models import CLOSE, tiny, with_twin
from tests.models.own_models import (
    GPT,
    GPTS,
    VOCABULARY,
    WIDTH,
    FusedAttention,
    GroupedAttention,
    OwnLayerNorm,
    assert_runs_and_trains_alike,
    diffusion_model,
    mlp,
    split_names,
    with_random_weights,
)
from tests.oracle import (
    assert_exact,
    assert_gradient_matches,
    assert_matches,
    communicates,
    layouts,
    rank,
    refused,
    shard,
    world,
)
from tests.ranks import on_cpus, on_ranks, slow_except


@cache
def collectives_of(model_type, tokens, dropout=0.0):
    """In a forward pass and in a training step of a transformers model with two layers."""
    options = dict.fromkeys(["attn_pdrop", "resid_pdrop"], dropout) | {"embd_pdrop": 0.0, "use_cache": False}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return assert_runs_and_trains_alike(*with_twin(tiny(model_type, **options)), torch.randint(101, (2, tokens)))


def assert_at_most(counts, bounds):
    assert all(count <= bound for count, bound in zip(counts, bounds, strict=True)), (counts, bounds)


def assert_all_layers_are_split(model):
    assert all(each.weight.local_tensor() is not None for each in model.modules() if isinstance(each, nn.Linear))


# On 4 ranks, the models with 2 or 3 KV heads have empty shards.
@on_cpus(1, 2, 3, 4, kind=slow_except(GPTS, "split", "permute", "grouped and fused"))
def test_a_gpt_takes_no_more_collectives_than_gpt2(kind):
    (model, reference), ids = with_twin(with_random_weights(GPTS[kind]())), torch.randint(VOCABULARY, (2, 19))
    assert_all_layers_are_split(model)
    assert "a.weight" in split_names(model) and "b.weight" not in split_names(model)
    assert (type(model.d) is type(reference.d)) == (type(reference.d).__module__ == GPT.__module__)
    for tokens in 19, 3:
        assert_at_most(assert_runs_and_trains_alike(model, reference, ids[:, :tokens]), collectives_of("gpt2", tokens))


@pytest.mark.slow
@on_cpus(2, 3, is_spelled_out=[False, True])
def test_dropout_draws_what_the_plain_model_does(is_spelled_out):
    twins = with_twin(GPT(partial(FusedAttention, "chunk", 0.3, is_spelled_out), lambda: mlp().append(nn.Dropout(0.3))))
    counts = assert_runs_and_trains_alike(*twins, torch.randint(VOCABULARY, (2, 19)))
    assert_at_most(counts, collectives_of("gpt2", 19, 0.3))


@pytest.mark.slow
@on_cpus(2, 3)
def test_the_first_call_may_be_compiled():
    (model, reference), ids = with_twin(GPTS["permute"]()), torch.randint(VOCABULARY, (2, 19))
    found, expected = torch.compile(model, fullgraph=True, backend="aot_eager")(ids), reference(ids)
    assert_matches(found, expected, **CLOSE)
    for each in found, expected:
        each.sin().mean().backward()
    assert_gradient_matches(model.c[0].b.a.weight, reference.c[0].b.a.weight, **CLOSE)


@on_ranks(3)
def test_repeating_kv_heads_moves_nothing():
    heads = torch.randn(2, 4, 3)
    for split in layouts(heads, [1]):
        with communicates():
            repeated = split.repeat_interleave(3, dim=1)
        assert_exact(repeated, heads.repeat_interleave(3, dim=1))


class TwoHeads(nn.Module):
    def __init__(self, attend=F.scaled_dot_product_attention):
        super().__init__()
        self.a, self.b, self.attend = nn.Linear(8, 96), nn.Linear(32, 8), attend

    def forward(self, x):
        return self.b(
            self.attend(*self.a(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        )


@on_cpus(3, 4)
def test_more_ranks_than_heads():
    model, reference = with_twin(TwoHeads())
    assert model.a.weight.local_tensor().shape == (48 if rank() < 2 else 0, 8)
    assert assert_runs_and_trains_alike(model, reference, torch.randn(2, 5, 8))[0] == 1


@pytest.mark.slow
@on_cpus(2)
def test_flex_attention_shows_its_heads():
    assert "column, dim 0: 16+16+16/16+16+16" in describe(parallelize(TwoHeads(flex_attention)))


@pytest.mark.slow
@on_cpus(1, 2, 3, 4, kind=["DiT", "Flux", "Wan"])
def test_diffusion_transformers(kind):
    pytest.importorskip("diffusers")
    reference, inputs = diffusion_model(kind)
    model, outline = parallelize(copy.deepcopy(reference)), parallelize(copy.deepcopy(reference).to("meta"))
    assert describe(outline) == describe(model)
    large = [
        name for name, each in model.named_parameters() if "blocks" in name and "norm" not in name and each.ndim == 2
    ]
    assert split_names(model).issuperset(large)
    counts = assert_runs_and_trains_alike(model, reference, **inputs)
    # Each of Wan's layers has two attentions, which normalise across heads as the one of OLMo 2 does.
    assert_at_most(
        counts,
        [each * (2 if kind == "Wan" else 1) for each in collectives_of("olmo2" if kind == "Wan" else "gpt2", 19)],
    )
    assert counts[0] == {"DiT": 4, "Flux": 5, "Wan": 14}[kind] * (world() > 1)


@on_ranks(2, 3)
def test_a_meta_model_is_split_at_once():
    reference, ids = GPTS["grouped and fused"](), torch.randint(VOCABULARY, (2, 7))
    with torch.device("meta"):
        model = parallelize(GPTS["grouped and fused"]())
    assert_all_layers_are_split(model)
    copy.deepcopy(model).to_empty(device=ids.device)
    model.to_empty(device=ids.device).load_state_dict(reference.state_dict())
    assert_matches(model(ids), reference(ids), **CLOSE)


@on_cpus(2, 3)
def test_ranks_that_differ():
    reference, ids = GPTS["slices"](), torch.randint(VOCABULARY, (2, 7))
    expected = reference(ids)
    torch.manual_seed(rank())
    model = parallelize(GPTS["slices"]() if rank() else reference)
    assert_matches(model(ids), expected, **CLOSE)
    with pytest.raises(ValueError, match="ids differs"):
        model((ids + rank()) % VOCABULARY)
    with refused(ValueError, "differs between ranks"):
        parallelize(GPTS["split" if rank() else "by head"]())


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 9), nn.Linear(9, 4), nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))
        self.calls, self.seen, self.table, self.generator = 0, [], torch.zeros(1), torch.Generator()
        self.note = lambda x: self.seen.append(x.shape)

    def forward(self, x):
        self.calls += 1
        self.note(x)
        self.total += x.flatten(0, -2).sum(0)
        self.table += torch.rand(1) + torch.rand(1, generator=self.generator) + random.random()
        return self.down(self.up(self.norm.train()(x.flatten(0, -2))).relu())


@on_cpus(2)
def test_finding_the_plan_leaves_no_trace():
    model, calls = Stateful(), []
    model.register_forward_hook(lambda *args: calls.append(args))
    model.norm.register_forward_pre_hook(lambda *args: calls.append(args))
    states = torch.get_rng_state(), model.generator.get_state(), random.getstate()
    with nn.modules.module.register_module_forward_hook(lambda *args: calls.append(args)):
        parallelize(model)
    assert split_names(model) == {"up.weight", "up.bias", "down.weight"}
    assert not (
        calls or model.calls or model.seen or model.total.any() or model.table or model.norm.num_batches_tracked
    )
    assert states[0].equal(torch.get_rng_state()) and states[1].equal(model.generator.get_state())
    assert states[2] == random.getstate()


LOSSES, STEPS, CALLS, NOTES = [], torch.zeros(2), 0, SimpleNamespace(last=None, by_name={"first": 1})


@cache
def set_up():
    NOTES.scale = 2


def count_call(x):
    global CALLS
    CALLS += 1
    STEPS[1:] += 1


class Reporting(nn.Module):
    calls = 0

    def __init__(self, up=nn.Linear):
        super().__init__()
        self.up, self.down = up(4, 9), nn.Linear(9, 4)

    def report(self, x):
        type(self).calls += 1
        NOTES.last = NOTES.by_name["first"] = NOTES.by_name["second"] = x
        count_call(x)
        set_up()

    def forward(self, x):
        self.report(x)
        LOSSES.append(x.square().mean())
        return self.down(self.up(x).relu())


class ReportingLinear(nn.Linear):
    def forward(self, x):
        LOSSES.append(x.abs().mean())
        return super().forward(x)


@on_cpus(2)
def test_finding_the_plan_changes_nothing_outside_the_model():
    assert split_names(parallelize(Reporting())) == {"up.weight", "up.bias", "down.weight"}
    model = parallelize(Reporting(ReportingLinear))
    assert not (LOSSES or STEPS.any() or CALLS or Reporting.calls)
    assert vars(NOTES) == {"last": None, "by_name": {"first": 1}}
    model(torch.ones(3, 4))
    assert LOSSES == [1, 1] and STEPS.tolist() == [0, 1] and NOTES.scale == 2


SEEN = []


def noting_relu(x):
    SEEN.append(x)
    return x.relu()


@on_cpus(2, form=["a partial", "a method"])
def test_finding_the_plan_hides_a_function_of_the_users_in_a_stock_class(form):
    model = nn.TransformerEncoderLayer(4, 2, 9)
    bound = MethodType(lambda _, x: noting_relu(x), model)
    model.activation = partial(noting_relu) if form == "a partial" else bound
    assert "linear1.weight" in split_names(parallelize(model))
    assert not SEEN


@on_cpus(1)
def test_plans_in_threads_leave_the_settings_of_the_process_alone():
    def settings():
        backends = torch.backends.cuda.flash_sdp_enabled(), torch.backends.mha.get_fastpath_enabled()
        return *backends, torch.initial_seed(), logging.root.manager.disable, logging.getLogger("transformers").level

    torch.manual_seed(5)
    expected, models = settings(), [mlp() for _ in range(12)]
    with ThreadPoolExecutor() as threads:
        assert all(each.blocks for each in threads.map(lambda model: Flow.of(model, ["", "0", "1", "2"]), models))
    assert settings() == expected


@on_cpus(2)
def test_code_that_crashes_or_communicates_when_it_is_tried():
    class Crashing(Reporting):
        def report(self, x):
            os._exit(1)

    class Summing(Reporting):
        def forward(self, x):
            dist.all_reduce(total := torch.ones(()))
            return self.down(self.up(x).relu()) / total

    with pytest.raises(ShardingError, match="Crashing crashed or hung"):
        parallelize(Crashing())
    model, reference = with_twin(Summing())
    assert_matches(model(torch.ones(3, 4)), reference(torch.ones(3, 4)), **CLOSE)


def doing(action):
    """Two blocks, of which the second calls `action`. The class holds that, so a copy of the model shares it."""

    class Doing(Reporting):
        def forward(self, x):
            action()
            return self.down(self.up(x).relu())

    return nn.Sequential(mlp(), Doing())


@on_cpus(2)
def test_finding_the_plan_leaves_open_files_and_signal_handlers_alone():
    def action():
        print("step", file=log, flush=True)
        os.read(data.fileno(), 2)
        os.kill(os.getpid(), signal.SIGUSR1)

    with TemporaryFile("w+") as log, TemporaryFile(buffering=0) as data, NamedTemporaryFile() as mark:
        log.write("header"), data.write(b"data"), data.seek(0)
        before = signal.signal(signal.SIGUSR1, lambda *_: Path(mark.name).write_text("handled"))
        assert "1.up.weight" in split_names(parallelize(doing(action)))
        signal.signal(signal.SIGUSR1, before)
        log.seek(0)
        assert (log.read(), data.read(), mark.read()) == ("header", b"data", b"")


@pytest.mark.slow
@on_cpus(2)
def test_a_block_that_waits_for_a_thread_stays_whole():
    with ThreadPoolExecutor(1) as threads, mock.patch("sharded.models.planning.apart._TICKS_BEFORE_SIGNAL", 10):
        threads.submit(int).result()
        model = doing(lambda: threads.submit(int).result())
        assert {name[0] for name in split_names(parallelize(model))} == {"0"}
        assert "Doing didn't run" in describe(model)


@pytest.mark.slow
@on_cpus(2)
def test_a_block_that_waits_for_its_own_process_or_polls_is_split():
    @cache
    def build_a_kernel():
        if dist.get_rank() == 0:
            subprocess.run(["sleep", "1.5"], check=True)
        else:
            for _ in range(15):
                time.sleep(0.1)

    with mock.patch("sharded.models.planning.apart._TICKS_BEFORE_SIGNAL", 10):
        assert "1.up.weight" in split_names(parallelize(doing(lambda: build_a_kernel())))


@pytest.mark.slow
@on_cpus(2)
def test_a_lock_that_is_held_on_one_rank_at_the_fork_changes_no_plan():
    def action():
        with lock:
            pass

    lock, fork = threading.Lock(), os.fork

    def fork_and_release():
        if (child := fork()) and lock.locked():
            lock.release()
        return child

    if dist.get_rank() == 0:
        lock.acquire()
    with mock.patch("os.fork", fork_and_release):
        assert "1.up.weight" in split_names(parallelize(doing(action)))


@on_cpus(2)
def test_a_block_that_exits_or_uses_a_sharded_tensor_when_it_is_tried_stays_whole():
    split = parallelize(mlp())[0].weight
    expected = split.full_tensor()
    for action in sys.exit, lambda: split.full_tensor():
        assert {name[0] for name in split_names(parallelize(doing(action)))} == {"0"}
    assert split.full_tensor().equal(expected)


@on_cpus(2)
def test_a_fork_that_fails_is_named_and_stock_models_need_none():
    with mock.patch("os.fork", side_effect=OSError("no memory")):
        assert split_names(parallelize(mlp())) and split_names(parallelize(tiny("llama")))
        with pytest.raises(ShardingError, match="forked process: no memory; pass a plan"):
            parallelize(Reporting())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@on_cpus(2)
def test_a_scripted_layer_stays_whole_and_runs():
    model, reference = with_twin(nn.Sequential(mlp(), torch.jit.script(nn.Linear(WIDTH, 3))))
    assert_matches(model(torch.ones(3, WIDTH)), reference(torch.ones(3, WIDTH)), **CLOSE)


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 9), nn.Linear(9, 4)

    def forward(self, x, mode="train"):
        assert x.shape == (3, 7, 4), "not the one shape"
        return self.down(self.up(x).relu())


@on_ranks(2)
def test_example_inputs_serve_where_made_up_ones_fail():
    x, model = torch.randn(3, 7, 4), parallelize(Picky())
    assert not split_names(model) and model(x).shape == x.shape
    assert "whole: Picky didn't run on made-up inputs; pass example_inputs=" in describe(model)
    for example in x, (x,), [x, "eval"], {"x": x}, x.to("meta"):
        model, reference = with_twin(Picky(), example_inputs=example)
        assert len(split_names(model)) == 3
        assert_matches(model(x), reference(x))
    with refused(ValueError, "doesn't fit the forward of Picky: missing a required argument: 'x'"):
        parallelize(Picky(), example_inputs={"input": x})
    with refused(ValueError, "only one"):
        parallelize(Picky(), {"up": "column"}, example_inputs=x)
    with pytest.warns(UserWarning, match="not the one shape"):
        parallelize(Picky(), example_inputs=x[0])


@on_cpus(2)
def test_an_earlier_optimizer_raises_and_a_later_one_trains():
    reference, x = mlp(), torch.randn(3, WIDTH)
    model = copy.deepcopy(reference)
    earlier = torch.optim.SGD(model.parameters(), 0.1)
    for each in parallelize(model), reference:
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        each(x).square().sum().backward()
        optimizer.step()
    assert_matches(model(x), reference(x), **CLOSE)
    with pytest.raises(ShardingError, match="make the optimizer after parallelize"):
        earlier.step()


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 37), nn.Linear(37, WIDTH)
        self.steps = [self.up, F.relu, self.down]

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


class Mixing(Listed):
    def __init__(self):
        super().__init__()
        del self.steps

    def forward(self, x):
        hidden = self.up(x)
        return self.down(hidden.cumsum(-1) if self.training else hidden.roll(1, -1))


WHOLE = {
    "one layer": lambda: nn.Linear(WIDTH, 3),
    "bottleneck": lambda: nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)),
    "softmax": lambda: nn.Sequential(nn.Linear(WIDTH, 37), nn.Softmax(-1), nn.Linear(37, WIDTH)),
    "convolution": lambda: nn.Sequential(nn.Linear(WIDTH, 37), nn.Conv1d(5, 5, 3, padding=1), nn.Linear(37, WIDTH)),
    "layers in a list": Listed,
}


@on_cpus(2, kind=WHOLE)
def test_what_stays_whole(kind):
    model, reference = with_twin(WHOLE[kind]())
    assert not split_names(model)
    assert assert_runs_and_trains_alike(model, reference, torch.randn(2, 5, WIDTH)) == (0, 0)


@on_cpus(2, 3)
def test_a_poor_guess_changes_no_result():
    model, reference = with_twin(Mixing())
    assert isinstance(model.down, RowParallelLinear)
    assert_runs_and_trains_alike(model, reference, torch.randn(2, 5, WIDTH))
    model, reference = with_twin(GPT(partial(FusedAttention, "split")))
    for layer in *model.c, *reference.c:
        layer.b.order = "by head"
    assert_runs_and_trains_alike(model, reference, torch.randint(VOCABULARY, (2, 7)))


@on_cpus(3, is_fused=slow_except([False, True], False))
def test_a_single_kv_head_stays_whole(is_fused):
    model, reference = with_twin(GPT(partial(GroupedAttention, 1, is_fused)))
    assert ("c.0.b.a.0.weight" in split_names(model)) != is_fused and "c.0.b.a.1.weight" not in split_names(model)
    assert_runs_and_trains_alike(model, reference, torch.randint(VOCABULARY, (2, 7)))


class NormThatDrops(OwnLayerNorm):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


@on_cpus(2)
def test_a_plan_replaces_only_a_layer_that_computes_the_same():
    model = parallelize(nn.Sequential(OwnLayerNorm(4)), {"0": "norm"})
    assert type(model[0]) is LayerNorm and model[0].eps == 3e-3
    others = {"norm": [NormThatDrops(4).eval(), DetachedNorm(4, 1e-6)], "row": [Trimming(4, 60), Reversing(4, 6)]}
    for style, layer in ((style, layer) for style, layers in others.items() for layer in layers):
        with pytest.raises(ValueError, match=type(layer).__name__):
            parallelize(nn.Sequential(layer), {"0": style})


class Ternary(nn.Linear):
    is_on = False

    def forward(self, x):
        return F.linear(x, self.weight.sign() if self.is_on else self.weight, self.bias)


class StartsAtZero(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class DetachedNorm(nn.RMSNorm):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True).detach() + self.eps).rsqrt() * self.weight


class Trimming(nn.Linear):
    def forward(self, x):
        return super().forward(x)[..., :50]


class Reversing(nn.Linear):
    def forward(self, x):
        return super().forward(2 * x.detach() - x)


class Scaling(nn.Linear):
    is_on = 0.0

    def __call__(self, x):
        return super().__call__(x) * (1 + self.is_on)


EXTRAS = {
    "parameter hook": lambda model: model[0].weight.register_hook(torch.neg),
    "backward hook": lambda model: model[2].register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
    "spectral norm": lambda model: nn.utils.parametrizations.spectral_norm(model[2]),
    "switch": lambda model: setattr(model[0], "__class__", Ternary),
    "reversed gradient": lambda model: setattr(model[2], "__class__", Reversing),
    "own call": lambda model: setattr(model[0], "__class__", Scaling),
    "own start": lambda model: setattr(model[0], "__class__", StartsAtZero),
    "detached norm": lambda model: model.insert(3, DetachedNorm(4, 1e-6)),
}


@on_cpus(2)
def test_what_a_user_added_to_a_layer_is_kept():
    x = torch.randn(3, 4)
    for kind, add in EXTRAS.items():
        twins = []
        for _ in range(2):
            torch.manual_seed(0)
            twins.append(nn.Sequential(nn.Linear(4, 9), nn.GELU(), nn.Linear(9, 4)))
            add(twins[-1])
        model, reference = nn.Sequential(twins[0]), twins[1]
        parallelize(model)
        for each in twins:
            each[0].is_on = True
            if kind == "own start":
                each[0].reset_parameters()
        found, expected = model(x), reference(x)
        assert_matches(found, expected, **CLOSE)
        for each in found, expected:
            each.sin().sum().backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_gradient_matches(ours, theirs, **CLOSE)


class Gaining(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 1.0, self.bias)


@pytest.mark.slow
@on_cpus(3)
def test_layers_that_keep_their_class_are_exported_and_compiled():
    plain = nn.Sequential(Gaining(4, 9), nn.GELU(), type("Row", (nn.Linear,), {})(9, 4))
    (model, reference), x = with_twin(plain), torch.randn(3, 4)
    assert split_names(model) == {"0.weight", "0.bias", "2.weight"}
    assert_matches(torch.export.export(model, (x,)).module()(x), reference(x), **CLOSE)
    torch.compiler.reset()
    with torch.no_grad(), communicates("all_reduce"):
        found = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert_matches(found, reference(x), **CLOSE)


@pytest.mark.filterwarnings("ignore:.*jit")
@on_cpus(2)
def test_a_model_may_hold_what_cannot_be_copied():
    plain = nn.Sequential(Mixing(), torch.jit.script(nn.Linear(WIDTH, WIDTH)))
    assert "0.up.weight" in split_names(parallelize(plain))


@on_cpus(2)
def test_converting_a_model_keeps_the_hooks_and_marks_of_its_parameters():
    model, reference = with_twin(mlp())
    x, references = torch.randn(3, WIDTH, dtype=torch.float64), []
    for each in model, reference:
        each[0].weight.register_hook(torch.neg)
        each[0].weight.is_marked = True
        references.append(weakref.ref(each[0].weight))  # as a compiler holds
        each.to("cpu").double()(x).sin().sum().backward()
        assert each.float()[0].weight.is_marked
    assert_gradient_matches(model[0].weight, reference[0].weight, **CLOSE)


@on_cpus(2)
def test_marks_on_parameters_and_caches_of_classes_stay_as_they_are():
    class Cached(Mixing):
        cache = {}  # noqa: RUF012

        def forward(self, x):
            return self.down(self.up(x + self.cache.setdefault("offset", torch.randn(WIDTH))))

    model = Cached()
    model.up.weight._no_weight_decay = True
    assert "up.weight" in split_names(parallelize(model))
    assert model.up.weight._no_weight_decay and not Cached.cache


@on_ranks(2)
def test_a_term_that_baddbmm_ignores_may_differ_between_ranks():
    heads, unread = torch.randn(4, 3, 3), torch.full([4, 3, 3], float(rank()))
    for split in layouts(heads, [0]):
        assert_matches(torch.baddbmm(unread, split, split, beta=0, alpha=0.5), 0.5 * heads @ heads)


@on_ranks(2)
def test_norms_are_still_found_by_their_class_and_can_be_reset():
    model = parallelize(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8), nn.LayerNorm(8)))
    assert isinstance(model[3], LayerNorm) and isinstance(model[3], nn.LayerNorm)
    nn.init.normal_(model[3].weight), nn.init.normal_(model[3].bias)
    model[3].reset_parameters()
    assert model[3].weight.tolist() == [1] * 8 and model[3].bias.tolist() == [0] * 8


@on_ranks(2)
def test_ranks_that_run_different_blocks_of_one_shape_all_raise():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False)) for _ in range(2))
    parallelize(blocks, {"*.0": "column", "*.1": "row"})
    with pytest.raises(ValueError, match="the number of the row layer differs"):
        blocks[torch.distributed.get_rank()](torch.ones(3, 4)).full_tensor()


@on_ranks(2)
def test_a_plan_that_would_drop_a_parameters_hook_is_refused():
    model = nn.Sequential(nn.Linear(4, 8))
    model[0].weight.register_hook(torch.neg)
    with pytest.raises(ValueError, match="register them after parallelize"):
        parallelize(model, {"0": "column"})


class CastsItsWeight(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.type_as(x))


@on_ranks(2)
def test_a_layer_that_casts_its_weight_goes_on_taking_other_dtypes():
    plain = nn.Sequential(CastsItsWeight(8, 32, bias=False), nn.GELU(), CastsItsWeight(32, 8, bias=False))
    x = torch.randn(3, 8, dtype=torch.float64)
    torch.testing.assert_close(parallelize(copy.deepcopy(plain))(x), plain(x))


@on_ranks(2)
def test_segments_that_a_layer_wants_stay_out_of_other_code():
    want_segments(group_of(None), Split.from_segments((0,), [[(0, 7), (14, 21)], [(7, 14), (21, 28)]], 28))
    x = shard(torch.randn(2, 14), 1)
    for _ in range(2):  # the second time from the cache
        with joint_call(group_of(None), "a model"):
            assert len(x.reshape(28).local_shards()) == 2
        assert x.reshape(28).sharding_spec().dim == 0
