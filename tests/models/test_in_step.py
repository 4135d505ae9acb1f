"""However they generate, ranks use rank 0's tokens, and stop when any of them wants to."""

import copy
import threading
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from sharded import CollectiveError, ShardingError, parallelize
from sharded.comm import group_of
from sharded.integrations.rows import is_older
from tests.comm.groups import ONE_QUICK_TRANSPORT, new_group
from tests.models.models import NINE_HEADS, padded_batch, tiny, with_twin
from tests.oracle import rank, world
from tests.ranks import GLOO, PURE_TORCH, exhaustive_except, on_cpus, on_ranks

PROMPT = [[5, 6, 7, 5, 6, 7, 5]]
SAMPLING = {"do_sample": True, "max_new_tokens": 6}


def is_last():
    return rank() == world() - 1


def as_if_on_another_gpu(input_ids, scores):
    """All ranks but the first see other scores, and lose step with its random numbers."""
    return scores + 5 * torch.randn_like(scores) if rank() else scores


def stop_at(length):
    return lambda input_ids, scores, **kwargs: torch.full([len(input_ids)], input_ids.shape[1] >= length)


def assert_as_rank_0_alone(generate, plain_generate, **options):
    ids = torch.tensor(PROMPT)
    torch.manual_seed(0)
    expected = plain_generate(ids, **options)
    torch.manual_seed(rank())
    processors = [as_if_on_another_gpu] if rank() else []
    found = generate(ids, logits_processor=processors, **options)
    assert torch.equal(found, expected), (options, found, expected)


@on_ranks(2, 3, PURE_TORCH)
def test_rank_0_chooses_whatever_the_others_see():
    model, reference = with_twin(tiny())
    for options in [
        {},
        {"do_sample": True},
        {"num_beams": 3},
        {"num_beams": 2, "do_sample": True},
        {"prompt_lookup_num_tokens": 2, "eos_token_id": 100},
        {"prompt_lookup_num_tokens": 2, "eos_token_id": 100, "do_sample": True},
        {"guidance_scale": 1.5},
    ]:
        assert_as_rank_0_alone(model.generate, reference.generate, max_new_tokens=4, **options)
    wanted = {"output_scores": True, "return_dict_in_generate": True, "max_new_tokens": 2}
    found = model.generate(torch.tensor(PROMPT), logits_processor=[as_if_on_another_gpu], **wanted)
    torch.testing.assert_close(found.scores, reference.generate(torch.tensor(PROMPT), **wanted).scores)
    assert not torch.overrides.has_torch_function([found.sequences])  # no mode is left on


@on_ranks(2, split=["target", "assistant", "both"])
def test_assisted_decoding(split):
    target, assistant = tiny(), tiny(num_hidden_layers=1)
    model = parallelize(copy.deepcopy(target)) if split != "assistant" else target
    helper = parallelize(copy.deepcopy(assistant)) if split != "target" else assistant
    for do_sample in False, True:
        assert_as_rank_0_alone(
            lambda ids, **options: model.generate(ids, assistant_model=helper, **options),
            lambda ids, **options: target.generate(ids, assistant_model=assistant, **options),
            do_sample=do_sample,
            max_new_tokens=6,
        )


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = tiny()

    def generate(self, ids, **options):
        return self.lm.generate(ids, **options)


@on_ranks(2)
def test_a_model_that_holds_the_split_one_or_that_it_holds():
    holder, reference = with_twin(Holder(), plan={"up_proj": "column", "gate_proj": "column", "down_proj": "row"})
    assert_as_rank_0_alone(holder.lm.generate, reference.generate, top_k=2, **SAMPLING)
    assert_as_rank_0_alone(holder.generate, reference.generate, **SAMPLING)
    outer = copy.deepcopy(reference.lm)
    parallelize(outer.model)
    assert_as_rank_0_alone(outer.generate, reference.generate, **SAMPLING)


@on_ranks(2)
def test_a_pipeline():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(101)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    model, reference = with_twin(tiny())
    split, plain = (
        transformers.pipeline("text-generation", each, tokenizer=tokenizer, device=model.device)
        for each in (model, reference)
    )
    torch.manual_seed(0)
    expected = plain("w5 w6", **SAMPLING)
    torch.manual_seed(rank())
    assert split("w5 w6", logits_processor=[as_if_on_another_gpu], **SAMPLING) == expected


@on_ranks(2, 3, GLOO, PURE_TORCH)
def test_all_stop_where_any_rank_wants_to():
    model, reference = with_twin(tiny())
    batch = padded_batch(2, 6)
    whole = reference.generate(**batch, max_new_tokens=6)
    for wish in [
        {"stopping_criteria": [stop_at(8)]},
        {"stopping_criteria": [stop_at(8)], "num_beams": 2},
        {"max_time": 1e-9},
        {"max_new_tokens": 2, "cache_implementation": "static"},
        {"eos_token_id": whole[0, 7].item()},
    ]:
        shared = {name: wish[name] for name in wish.keys() & {"num_beams", "cache_implementation"}}
        shared["max_new_tokens"] = 6
        found = model.generate(**batch, **shared | (wish if is_last() else {}))
        assert torch.equal(found, reference.generate(**batch, **shared | wish)), wish
        assert not torch.equal(found, whole)


@on_ranks(2, 3, GLOO, PURE_TORCH)
def test_other_prompts_or_another_kind_of_loop_are_refused():
    model, reference = with_twin(tiny())
    ids = torch.tensor(PROMPT)
    for prompt in ids + 1, ids[:, 1:]:
        with pytest.raises(ValueError, match=r"input_ids differs between ranks.*same prompt"):
            model.generate(prompt if is_last() else ids, max_new_tokens=2)
    for name, value in {"num_beams": 2, "do_sample": True, "use_cache": False}.items():
        with pytest.raises(ValueError, match=f"{name} must be the same on all ranks"):
            model.generate(ids, max_new_tokens=2, **{name: value} if is_last() else {})
    found = model.generate(input_ids=ids, max_new_tokens=2) if is_last() else model.generate(ids, max_new_tokens=2)
    assert torch.equal(found, reference.generate(ids, max_new_tokens=2))


@on_ranks(2)
def test_a_plain_model_in_one_ranks_callback_is_left_alone():
    model, reference = with_twin(tiny())
    ids = torch.tensor(PROMPT)

    def ask_a_judge(input_ids, scores, **kwargs):
        reference.generate(input_ids, max_new_tokens=2)
        return torch.tensor([False])

    found = model.generate(ids, max_new_tokens=3, stopping_criteria=[ask_a_judge] if is_last() else [])
    assert torch.equal(found, reference.generate(ids, max_new_tokens=3))


@on_ranks(2)
def test_a_loop_that_chooses_by_itself_is_caught_at_its_last_token():
    def own_loop(model, input_ids, **kwargs):
        return torch.cat([input_ids, torch.tensor([[rank()]])], 1)

    with pytest.raises(CollectiveError, match="chose different tokens"):
        parallelize(tiny()).generate(torch.tensor(PROMPT), custom_generate=own_loop)


@on_ranks(2, 3)
def test_a_prompt_of_floats_may_differ_only_by_rounding():
    model, reference = with_twin(tiny())
    embeds = torch.randn(1, 40, 24)
    found = model.generate(inputs_embeds=embeds * (1 + 1e-6 * rank()), max_new_tokens=3)
    assert torch.equal(found, reference.generate(inputs_embeds=embeds, max_new_tokens=3))
    embeds[0, 7] *= -1 if is_last() else 1
    with pytest.raises(ValueError, match="inputs_embeds differs between ranks"):
        model.generate(inputs_embeds=embeds, max_new_tokens=3)


@on_ranks(2)
def test_settings_need_not_be_pythons_numbers():
    (model, reference), ids = with_twin(tiny()), torch.tensor(PROMPT)
    for options in [
        {"num_beams": numpy.int64(2), "length_penalty": numpy.float32(0.5), "max_new_tokens": numpy.int64(2)},
        {"max_new_tokens": float("inf"), "max_time": 0.0},
    ]:
        assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))


@on_cpus(2, transport=ONE_QUICK_TRANSPORT, place=["streamer", "streamer's end", "processor", "criterion"])
def test_a_callback_that_raises_on_one_rank(transport, place):
    failure = BrokenPipeError("the client has gone")
    options = {
        "streamer": {"streamer": mock.Mock(put=mock.Mock(side_effect=[None, None, failure]))},
        "streamer's end": {"streamer": mock.Mock(end=mock.Mock(side_effect=failure))},
        "processor": {"logits_processor": [mock.Mock(side_effect=failure)]},
        "criterion": {"stopping_criteria": [mock.Mock(side_effect=failure)]},
    }[place]
    with new_group(transport) as group:
        model, reference = with_twin(tiny(), process_group=group)
        ids = torch.tensor(PROMPT)
        with pytest.raises(BrokenPipeError if is_last() else CollectiveError, match="the client has gone"):
            model.generate(ids, max_new_tokens=5, **options if is_last() else {})
        assert not torch.overrides.has_torch_function([ids])
        if transport == "shm" or "streamer" in place:
            assert torch.equal(model.generate(ids, max_new_tokens=2), reference.generate(ids, max_new_tokens=2))


HAS_BATCHING = not is_older("transformers", "5.27")
needs_batching = pytest.mark.skipif(not HAS_BATCHING, reason="generate_batch is refused on this release")


@pytest.mark.skipif(HAS_BATCHING, reason="this release can keep ranks in step")
@on_cpus(2)
def test_generate_batch_names_the_release_that_it_needs():
    with pytest.raises(ShardingError, match=r"needs transformers 5\.27 or later"):
        parallelize(tiny()).generate_batch(PROMPT)


def small_cache(**settings):
    """Without a size, the cache would take all of the host's memory."""
    return transformers.ContinuousBatchingConfig(**{"num_blocks": 16, "max_batch_tokens": 64, "seed": 3} | settings)


def generate_batch(model, prompts, do_sample=False, **settings):
    config = small_cache(**settings)
    options = transformers.GenerationConfig(max_new_tokens=5, do_sample=do_sample, eos_token_id=-1)
    results = model.generate_batch(prompts, options, config, progress_bar=False)
    return [each.error or each.generated_tokens for each in results.values()]


@pytest.mark.slow
@needs_batching
@on_cpus(2, 3, heads=exhaustive_except([{}, NINE_HEADS], NINE_HEADS))
def test_generate_batch(heads):
    model, reference = with_twin(tiny(**heads))
    prompts, threads = [[5, 6, 7], [9, 8], [3] * 70], threading.active_count()
    assert generate_batch(model, prompts) == generate_batch(reference, prompts)
    with mock.patch("torch.distributed.get_rank", return_value=0):  # transformers adds the rank to the seed
        expected = generate_batch(reference, prompts[:1], do_sample=True)
    multinomial = torch.multinomial
    with mock.patch("torch.multinomial", lambda probs, **kwargs: multinomial(probs.roll(rank()), **kwargs)):
        assert generate_batch(model, prompts[:1], do_sample=True, seed=3 + rank()) == expected
    with pytest.raises(ValueError, match="inputs differs between ranks"):
        generate_batch(model, [[5, rank()]])
    for limit in "max_new_tokens", "eos_token_id":
        options = transformers.GenerationConfig(**{"max_new_tokens": 5, limit: 2 + rank()})
        with pytest.raises(ValueError, match=f"{limit} differs between ranks"):
            model.generate_batch(prompts, options, small_cache())
    ids, small = torch.tensor(PROMPT), small_cache()
    paged = model.generate(ids, max_new_tokens=3, cache_implementation="paged", continuous_batching_config=small)
    assert paged.flatten().tolist() == reference.generate(ids, max_new_tokens=3).flatten().tolist()
    with pytest.raises(ValueError, match="max_batch_tokens differs between ranks"):
        generate_batch(model, prompts, max_batch_tokens=64 + rank())
    caller = threading.current_thread()

    def fail_in_the_loop(*args):
        if is_last() and threading.current_thread() is not caller:
            raise KeyError("the hook's own error")

    with model.register_forward_hook(fail_in_the_loop):
        errors = generate_batch(model, prompts)  # as for a plain model, the results carry the error
    assert len(errors) == 3 and all("the hook's own error" in each for each in errors)
    assert threading.active_count() <= threads + 1  # tqdm starts one


@pytest.mark.slow
@needs_batching
@on_cpus(3)
def test_generate_batch_twice_on_a_subgroup():
    dist.new_group([0, 1])  # so that the members of the next are in different numbers of groups
    group = dist.new_group([1, 2])
    if rank():
        model, reference = with_twin(tiny(), process_group=group)
        for _ in range(2):
            assert generate_batch(model, PROMPT) == generate_batch(reference, PROMPT)
    assert len(set(group_of(None).all_gather_json(dist.new_group().group_name))) == 1  # or it would have hung
