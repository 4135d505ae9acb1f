"""Replayed decoding. The oracle is the plain model, which gets the same calls and the same changes."""

import gc
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import rotate_half

import sharded
from sharded import CollectiveError, describe, stream, trace
from sharded.models.decoding import cache_outline, recording, recordings
from sharded.models.decoding.recording import Recording
from sharded.replay import graph
from sharded.replay.calls import CannotReplay
from tests.models.models import (
    CLOSE,
    FAMILIES,
    IS_TRANSFORMERS_5_0,
    NINE_HEADS,
    SMOLLM,
    counting,
    padded_batch,
    reference_on_device,
    tiny,
    twins,
    with_twin,
)
from tests.models.test_adapters import adapted, lora
from tests.oracle import assert_exact, assert_matches, rank
from tests.ranks import GLOO, PURE_TORCH, exhaustive_except, on_cpus, on_ranks, pool_of, slow_except
from tools.sweeps import replay_sweep
from tools.tiny.models import planned_types

GREEDY = {"max_new_tokens": 8, "do_sample": False}
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
REPLAYED = "Decoding is replayed."


def how_it_decodes(model):
    return describe(model).splitlines()[0]


def prompt(first=5):
    return torch.arange(first, first + 4)[None]


def assert_generates_alike(model, plain, **options):
    options = GREEDY | WITH_LOGITS | (options or padded_batch(2, 6))
    found, expected = (each.generate(**options) for each in (model, plain))
    assert_exact(found.sequences, expected.sequences)
    assert_matches(torch.stack(found.logits), torch.stack(expected.logits), **CLOSE)
    return found, expected


def cache_of(output):
    return next(each for each in output.values() if isinstance(each, transformers.Cache))


def between_tokens(action):
    """Options under which `generate` calls `action` with the number of each new token."""
    numbers = iter(range(-1, 1000))
    return {"streamer": SimpleNamespace(put=lambda _: action(next(numbers)), end=lambda: None)}


def small_caches():
    return mock.patch.object(cache_outline, "_FIRST_CAPACITY", 16)


DECODERS = ["llama", "llama, 9 heads", "llama, 2 heads", "gemma2", "phi3", "gpt2"]


@on_ranks(1, 2, 3, PURE_TORCH, family=slow_except(DECODERS, "llama, 9 heads", "gpt2"))
def test_a_padded_batch_replays(family):
    model, plain = with_twin(FAMILIES[family]())
    assert how_it_decodes(model).startswith("Decoding will be replayed")
    with counting(Recording, "finish") as replays, counting(Recording, "__init__") as made:
        for _ in range(2):
            assert_generates_alike(model, plain)
    assert (len(made), len(replays), how_it_decodes(model)) == (1, 5 + 7, REPLAYED)


@on_ranks(2, GLOO)
def test_sampling_processors_streams_and_inference_mode_replay():
    (model, plain), batch = with_twin(tiny(**NINE_HEADS)), padded_batch(3, 6)
    options = {"max_new_tokens": 8, "do_sample": True, "top_p": 0.9, "temperature": 2.0, "repetition_penalty": 1.2}
    for mode in torch.inference_mode, torch.no_grad, torch.inference_mode:
        torch.manual_seed(0)
        expected = plain.generate(**batch, **options)
        torch.manual_seed(rank())
        with mode(), counting(Recording, "finish") as replays:
            assert_exact(model.generate(**batch, **options), expected)
        assert len(replays) >= 5
    with counting(Recording, "finish") as replays:
        assert_exact(
            torch.cat(list(stream(model, prompt(), **GREEDY))), plain.generate(prompt(), **GREEDY)[0, 4:].cpu()
        )
    assert len(replays) == 5


@pytest.mark.slow
@on_cpus(2)
def test_a_pipeline_replays_with_real_weights():
    models = sharded.from_pretrained(SMOLLM, dtype="float32"), reference_on_device(SMOLLM, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    pipes = [transformers.pipeline("text-generation", each, tokenizer=tokenizer) for each in models]
    found, expected = (each("The capital of France is", max_new_tokens=12, do_sample=False) for each in pipes)
    assert found == expected and how_it_decodes(models[0]) == REPLAYED


@on_ranks(2, 3, kind=["lora", "int8", "experts", "recurrent", "split cache"])
def test_adapters_int8_weights_and_other_kinds_of_layer_replay(kind):
    if kind == "lora":
        model, plain = (adapted(each, lora()) for each in with_twin(tiny()))
    elif kind == "int8":
        from tests.models.test_quantizing import quantized

        model, plain = quantized(*with_twin(tiny()))
    elif kind == "experts":
        model, plain = with_twin(tiny("mixtral", num_local_experts=5, intermediate_size=40))
    else:
        model, plain = with_twin(tiny("olmo2") if kind == "split cache" else tiny("lfm2", full_attn_idxs=[1]))
    assert_generates_alike(model, plain)
    # In transformers 5.0, each hybrid model has a cache of its own kind.
    assert how_it_decodes(model) == REPLAYED or (IS_TRANSFORMERS_5_0 and kind == "recurrent")


@on_cpus(2, dtype=[torch.bfloat16, torch.float16, "autocast"])
def test_half_precision_is_as_close_to_fp32_as_eager_mode_is(dtype):
    (model, plain), tokens = with_twin(tiny()), torch.randint(2, 101, (2, 20))
    options = WITH_LOGITS | {"max_new_tokens": 16, "prefix_allowed_tokens_fn": lambda row, ids: [tokens[row, len(ids)]]}
    exact = torch.stack(plain.generate(tokens[:, :4], **options).logits)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        model = model if dtype == "autocast" else model.to(dtype)
        outputs = [model.generate(tokens[:, :4], **options, disable_compile=is_off) for is_off in (True, False)]
    eager, replayed = ((torch.stack(each.logits) - exact).norm() for each in outputs)
    assert how_it_decodes(model) == REPLAYED and replayed < 1.5 * eager


@on_ranks(2, 3)
def test_the_cache_follows_the_tokens_past_a_window_and_a_growth():
    model, plain = with_twin(tiny("mistral", sliding_window=9))
    with small_caches(), counting(Recording, "__init__") as made:
        for _ in range(2):
            assert_generates_alike(model, plain, input_ids=prompt(), max_new_tokens=26)
    held = [each.recording.cache for each in recordings._of_models[model]._idle]
    assert len(made) == 3 and [each.room.capacity for each in held] == [10, 16, 32]
    assert held[2].tensors[0].shape[3] == 32 - (15 - 9)
    stop = [lambda ids, scores: torch.tensor([ids.shape[1] > 12])]
    model = with_twin(tiny())[0]
    model.generate(prompt(), max_new_tokens=10**6, stopping_criteria=stop)
    assert [each.recording.cache.room.capacity for each in recordings._of_models[model]._idle] == [256]


@on_ranks(2, 3, model_type=["llama", "olmo2"])
def test_a_returned_cache_is_the_users_own_and_can_be_passed_back(model_type):
    model, plain = with_twin(tiny(model_type))
    name = "past_key_values" if IS_TRANSFORMERS_5_0 else "cache"
    found, expected = assert_generates_alike(model, plain, input_ids=prompt())
    assert_generates_alike(model, plain, input_ids=prompt(20))  # on the same buffers
    assert type(cache_of(found).layers[0]) is type(cache_of(expected).layers[0])
    longer = torch.cat([found.sequences, prompt(40)], 1)
    pairs = (model, found), (plain, expected)
    found, expected = (each.generate(longer, **GREEDY, **WITH_LOGITS, **{name: cache_of(out)}) for each, out in pairs)
    assert_matches(torch.stack(found.logits), torch.stack(expected.logits), **CLOSE)
    assert how_it_decodes(model) == REPLAYED


@on_ranks(2)
def test_a_callback_may_keep_and_change_the_cache():
    name, logits, kept = "past_key_values" if IS_TRANSFORMERS_5_0 else "cache", [], []
    for model in with_twin(tiny()):
        cache = transformers.DynamicCache(config=model.config)

        def meddle(number, cache=cache):
            if number == 4:
                cache.layers[0].values.mul_(2)
            if number == 6:
                kept.append((cache.layers[1].keys[:, :, 1:], cache.layers[1].keys[:, :, 1:].clone()))
                cache.layers[1].keys = cache.layers[1].keys * 3

        options = {"max_new_tokens": 14, name: cache} | between_tokens(meddle)
        logits.append(torch.stack(model.generate(prompt(), **WITH_LOGITS, **options).logits))
        model.generate(prompt(30), **GREEDY)
    assert_matches(*logits, **CLOSE)
    assert_exact(*kept[0])


@on_ranks(2, 3)
def test_streams_that_take_turns_each_replay():
    model, plain = with_twin(tiny())
    prompts = [prompt(first) for first in (5, 20, 40)]
    for expected_replays in 3 * 5, 3 * 7:
        with counting(Recording, "finish") as replays:
            steps = list(zip(*(stream(model, each, **GREEDY) for each in prompts), strict=True))
        for tokens, ids in zip(zip(*steps, strict=True), prompts, strict=True):
            assert_exact(torch.cat(tokens), plain.generate(ids, **GREEDY)[0, 4:].cpu())
        assert len(replays) == expected_replays


@on_ranks(2, 3)
def test_an_optimizers_step_needs_no_new_recording():
    models = with_twin(tiny())
    with counting(Recording, "__init__") as made:
        for _ in range(2):
            assert_generates_alike(*models, input_ids=prompt())
            for each in models:
                each.train()(prompt(), labels=prompt()).loss.backward()
                torch.optim.SGD(each.eval().parameters(), lr=0.1).step()
    assert len(made) == 1


@on_ranks(2)
def test_recordings_are_bounded_and_keep_neither_weights_nor_the_model():
    model = with_twin(tiny(num_hidden_layers=1))[0]
    with mock.patch.object(recordings, "_MOST_RECORDINGS", 2):
        for rows in 1, 2, 3:
            model.generate(prompt().repeat(rows, 1), **GREEDY)
    idle = recordings._of_models[model]._idle
    assert len(idle) == 2
    with mock.patch.object(recordings, "_MOST_BYTES", idle[-1].recording.nbytes):
        model.generate(prompt().repeat(3, 1), **GREEDY)
    idle = recordings._of_models[model]._idle
    assert len(idle) == 1
    old = weakref.ref(model.lm_head.weight.local_tensor().untyped_storage())
    model.double()
    assert old() is None
    model, idle = weakref.ref(model), weakref.ref(idle[0].recording)
    gc.collect()
    assert model() is None and idle() is None


@on_ranks(2)
def test_a_recording_that_is_too_large_to_keep_serves_its_own_request():
    model, plain = with_twin(tiny())
    writing = between_tokens(lambda number: number == 4 and model.model.norm.weight.detach().mul_(1))
    with mock.patch.object(recordings, "_MOST_BYTES", 0), counting(Recording, "finish") as replays:
        assert_exact(model.generate(prompt(), **GREEDY, **writing), plain.generate(prompt(), **GREEDY))
    assert len(replays) == 4 and not recordings._of_models[model]._idle


@on_ranks(2)
def test_a_wide_batch_gets_less_room_and_recordings_that_do_not_pay_stop():
    model = with_twin(tiny(num_hidden_layers=1))[0]
    model.generate(prompt().repeat(100, 1), **GREEDY)
    assert recordings._of_models[model]._idle[0].recording.cache.room.capacity == 16
    with counting(Recording, "__init__") as made:
        for rows in range(1, 20):
            model.generate(prompt().repeat(rows, 1), max_new_tokens=4)
    assert 10 <= len(made) <= 13


@on_ranks(2)
def test_a_static_cache_keeps_its_own_tensors():
    name, keys = "past_key_values" if IS_TRANSFORMERS_5_0 else "cache", []
    for model in with_twin(tiny(num_key_value_heads=1))[::-1]:
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        model.generate(prompt(), max_new_tokens=2, **{name: cache}, disable_compile=True)
        keys.append(cache.layers[0].keys)
        cache.reset()
        with torch.inference_mode(), mock.patch.object(model, "_valid_auto_compile_criteria", return_value=False):
            model.generate(prompt(), **GREEDY, **{name: cache})
            assert cache.layers[0].keys is keys[-1]
        keys[-1] = keys[-1].clone()
        cache.reset()
    assert_matches(*keys, **CLOSE)
    assert how_it_decodes(model) == REPLAYED


@pytest.mark.slow
@on_ranks(2)
def test_what_cannot_be_outlined_runs_eagerly():
    (model, plain), name = with_twin(tiny()), "past_key_values" if IS_TRANSFORMERS_5_0 else "cache"
    cache = transformers.DynamicCache(config=model.config)
    cache.itself = [cache]
    assert_exact(model.generate(prompt(), **GREEDY, **{name: cache}), plain.generate(prompt(), **GREEDY))


@on_cpus(1)
def test_threads_on_one_rank_take_turns():
    (model, plain), prompts = with_twin(tiny()), [prompt(first) for first in range(5, 45)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(lambda ids: model.generate(ids, **GREEDY), prompts))
    finally:
        sys.setswitchinterval(interval)
    assert_exact(torch.cat(found), plain.generate(torch.cat(prompts), **GREEDY))


@on_cpus(2, patch=["a global hook", "a method of tensors", "new code"])
def test_a_patch_takes_effect_at_the_next_token(patch):
    def apply(undoing):
        if patch == "a global hook":
            hook = nn.modules.module.register_module_forward_hook
            undoing.enter_context(hook(lambda module, _, out: out / 2 if "Norm" in type(module).__name__ else None))
        elif patch == "a method of tensors":
            undoing.enter_context(mock.patch.object(torch.Tensor, "cos", torch.Tensor.sin))
        else:
            undoing.callback(setattr, rotate_half, "__code__", rotate_half.__code__)
            rotate_half.__code__ = (lambda x: -x).__code__

    logits = []
    for model in with_twin(tiny()):
        with ExitStack() as undoing:
            patching = between_tokens(lambda number, undoing=undoing: number == 4 and apply(undoing))
            logits.append(torch.stack(model.generate(prompt(), **GREEDY, **WITH_LOGITS, **patching).logits))
    assert_matches(*logits, **CLOSE)


@on_ranks(2, 3, PURE_TORCH, options=[{}, {"do_sample": True}])
def test_a_trace_shows_eager_modes_collectives(options):
    model, events = with_twin(tiny(vocab_size=1001))[0], []
    for is_off in True, False, False:
        with trace() as traced:
            model.generate(prompt(), max_new_tokens=8, disable_compile=is_off, **options)
        events.append(traced.events)
    assert events[0] == events[1] == events[2] and how_it_decodes(model) == REPLAYED
    assert sum(each.bytes > 1000 for each in events[0]) == (8 if options else 1)  # the logits


@on_ranks(2, 3)
def test_greedy_decoding_breaks_ties_as_torch_does_and_shows_users_whole_logits():
    plain = tiny()
    plain.lm_head.weight.data[40:80] = plain.lm_head.weight.data[:40]
    (model, plain), seen = with_twin(plain), []
    expected = plain.generate(prompt(), **GREEDY)
    assert_exact(
        model.generate(prompt(), **GREEDY, **between_tokens(lambda _: seen.append(model(prompt()).logits))), expected
    )
    for owner in model.lm_head, model:
        with owner.register_forward_hook(
            lambda _, __, out: None if rank() else seen.append(getattr(out, "logits", out))
        ):
            assert_exact(model.generate(prompt(), **GREEDY), expected)
    assert all(type(each) is torch.Tensor and each.isfinite().all() for each in seen)


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        Counts.calls += 1
        return x * Counts.calls


def with_dropout(model):
    model.model.layers[0].mlp.act_fn = nn.Dropout(0.5)


def with_counter(model):
    Counts.calls, model.model.layers[0].mlp.act_fn = 0, Counts()


OBSTACLES = {
    "model.norm has a forward hook": lambda model: model.model.norm.register_forward_hook(lambda *_: None),
    "Python state": with_counter,
    "draws random numbers": with_dropout,
    "disable_compile is set": lambda model: model.generation_config.update(disable_compile=True),
}


@on_cpus(2, reason=OBSTACLES)
def test_describe_says_why_a_step_is_eager(reason):
    logits = []
    for model in with_twin(tiny())[::-1]:
        OBSTACLES[reason](model)
        torch.manual_seed(0)
        logits.append(torch.stack(model.generate(prompt(), **GREEDY, **WITH_LOGITS).logits))
    assert_matches(*logits, **CLOSE)
    assert reason in how_it_decodes(model)


@on_cpus(2)
def test_rotary_scaling_that_starts_at_a_length_is_guarded():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
    model, plain = with_twin(tiny(rope_parameters=rope, max_position_embeddings=11))
    with counting(Recording, "finish") as replays:
        for _ in range(2):
            assert_generates_alike(model, plain, input_ids=prompt(), max_new_tokens=14)
    assert replays and how_it_decodes(model) != REPLAYED


@on_ranks(2, 3)
def test_a_hook_on_one_rank_makes_all_ranks_eager():
    (model, plain), calls = with_twin(tiny()), []
    model.generate(prompt(), **GREEDY)
    if rank() == 1:
        model.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(None))
    assert_generates_alike(model, plain, input_ids=prompt())
    assert len(calls) == 8 * (rank() == 1) and "model.layers.0 has a forward hook" in how_it_decodes(model)


@on_cpus(2, 3, GLOO, fault=["weight", "data", "error"])
def test_a_fault_on_one_rank_between_replays_raises_on_all(fault):
    model, plain = with_twin(tiny())
    weight = model.model.layers[1].post_attention_layernorm.weight
    earlier, run = weight.detach().clone(), Recording.run

    def spoil(number):
        if number == 5 and rank() == 1 and fault != "error":
            (weight.data if fault == "data" else weight.detach()).mul_(2)

    def run_or_raise(self):
        if fault == "error" and rank() == 1 and self.cache.length == 8:
            raise CollectiveError("a fault of this rank")
        run(self)

    with (
        pytest.raises(CollectiveError, match=r"differs between ranks|a fault"),
        mock.patch.object(Recording, "run", run_or_raise),
    ):
        model.generate(prompt(), **GREEDY, **between_tokens(spoil))
    weight.detach().copy_(earlier)
    assert_generates_alike(model, plain, input_ids=prompt())


@contextmanager
def imitated_graphs(fault):
    """A capture that runs nothing, and a replay that no trace sees."""
    replays = []

    def check_capturable(program, group):
        if fault == "a kernel" and rank() == 1:
            raise CannotReplay("one of its kernels waits for the GPU")

    class Captured:
        def __init__(self, run, device):
            if fault == "capture" and rank() == 1:
                raise RuntimeError("operation not permitted when stream is capturing")
            self._run = run

        def replay(self):
            replays.append(None)
            connection = sharded.comm.group_of(None).connection
            connection._lock.release()
            with sharded.comm.tracing.paused():
                self._run()
            connection._lock.acquire()
            if fault == "result" and rank() == 1:
                self._run.__self__.outputs[0].add_(1)

        def reset(self):
            pass

    with (
        mock.patch.object(recording, "check_capturable", check_capturable),
        mock.patch.object(graph, "_capture", Captured),
    ):
        yield replays


@on_cpus(PURE_TORCH, fault=slow_except([None, "a kernel", "capture", "result"], None, "result"))
def test_all_ranks_use_their_graphs_or_none(fault):
    model, plain = with_twin(tiny())
    with imitated_graphs(fault) as replays:
        assert_generates_alike(model, plain, input_ids=prompt())
    assert len(replays) == {None: 6, "a kernel": 0, "capture": 0, "result": 2}[fault]
    assert ("other results" if fault == "result" else REPLAYED) in how_it_decodes(model)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", exhaustive_except([2, 3], 3))
def test_a_sample_of_the_types_that_transformers_has_a_plan_for(ranks):
    verdicts = {}
    for model_type in random.Random(ranks).sample(planned_types(), 8):
        verdicts[model_type] = pool_of(ranks, "cpu").run(replay_sweep.try_type, model_type, "causal")
    kinds = [verdict for of_ranks in verdicts.values() for verdict, _ in of_ranks]
    assert {replay_sweep.FAILS, replay_sweep.WRONG}.isdisjoint(kinds), verdicts
    assert kinds.count(replay_sweep.REPLAYS) >= 6 * ranks, verdicts


@pytest.mark.slow
@pytest.mark.skipif(IS_TRANSFORMERS_5_0, reason="its model lacks the sizes that make it tiny")
@on_cpus(3)
def test_a_rank_that_receives_nothing_in_an_exchange_still_takes_part():
    model, plain = twins("glm4v_moe", transformers.AutoModelForImageTextToText)
    assert_generates_alike(model, plain, input_ids=prompt())
    assert how_it_decodes(model) == REPLAYED
