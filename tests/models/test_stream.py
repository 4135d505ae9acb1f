import threading
from contextlib import closing
from functools import cache
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded import CollectiveError, stream
from sharded.comm import group_of
from tests.models.models import IS_TRANSFORMERS_5_0, padded_batch, tiny, with_twin
from tests.oracle import rank
from tests.ranks import GLOO, device, on_ranks, one_is_quick, pool_of

# Newer releases ask whether to stop before they stream a token, and so learn of a closing one step later.
STEPS_AFTER_CLOSING = 0 if IS_TRANSFORMERS_5_0 else 1


def count_steps(model):
    steps = []
    model.register_forward_hook(lambda *args: steps.append(None))
    return steps


@on_ranks(1, 2, 3, GLOO)
def test_it_yields_what_generate_gives():
    model, reference = with_twin(tiny())
    ids, mask = padded_batch(2, 6).values()
    repeated = torch.tensor([[5, 6, 7, 5, 6, 7, 5]])
    for prompt, options in [
        (ids, {"attention_mask": mask, "do_sample": True}),
        (ids, {"attention_mask": mask, "return_dict_in_generate": True}),
        (repeated, {"prompt_lookup_num_tokens": 3, "eos_token_id": 100}),
        (repeated, {"assistant_model": reference}),
    ]:
        torch.manual_seed(0)
        expected = reference.generate(prompt, max_new_tokens=5, **options)
        expected = getattr(expected, "sequences", expected)[:, prompt.shape[1] :]
        torch.manual_seed(rank())
        assert torch.equal(torch.stack(list(stream(model, prompt, max_new_tokens=5, **options)), 1), expected.cpu())


@on_ranks(2, 3)
def test_it_runs_in_step_with_its_reader_and_ends_when_closed():
    model, reference = with_twin(tiny())
    ids, steps, threads = torch.tensor([[5, 6]]), count_steps(model), threading.active_count()
    expected = reference.generate(ids, max_new_tokens=3)
    first, second = (stream(model, ids, max_new_tokens=1000) for _ in range(2))
    for index in range(3):
        assert next(first).item() == next(second).item() == expected[0, 2 + index]
        assert len(steps) == 2 * (index + 1)
        dist.barrier()
    first.close()
    del second
    assert len(steps) == 6 + 2 * STEPS_AFTER_CLOSING and threading.active_count() == threads
    assert torch.equal(model.generate(ids, max_new_tokens=3), expected)


@on_ranks(2, GLOO)
def test_closing_on_one_rank_ends_it_on_all():
    tokens = stream(with_twin(tiny())[0], torch.tensor([[5, 6]]), max_new_tokens=1000)
    next(tokens)
    if rank() == 0:
        tokens.close()
    assert len(list(tokens)) == (STEPS_AFTER_CLOSING if rank() else 0)


@on_ranks(2)
def test_errors_and_the_callers_settings():
    model, _ = with_twin(tiny())
    ids = torch.tensor([[5, 6]])
    with pytest.raises(ValueError, match="beam search"):
        next(stream(model, ids, num_beams=2))
    with pytest.raises(ValueError, match="generate method"):
        stream(model.model, ids)
    with pytest.raises(ValueError, match="input_ids differs"):
        next(stream(model, ids + rank()))
    streamer = mock.Mock(put=mock.Mock(side_effect=None if rank() else [None, None, OSError("gone")]))
    with pytest.raises(CollectiveError if rank() else OSError, match="gone"):
        list(stream(model, ids, max_new_tokens=9, streamer=streamer))
    seen = []

    def look(input_ids, scores, **kwargs):
        seen.append((torch.is_inference_mode_enabled(), torch.is_autocast_enabled(ids.device.type)))
        return input_ids.new_ones(1, dtype=torch.bool)

    with torch.inference_mode(), torch.autocast(ids.device.type):
        assert len(list(stream(model, ids, max_new_tokens=9, stopping_criteria=[look]))) == 1
    assert seen == [(True, True)]


@on_ranks(2, puts=[0, 2])
def test_all_ranks_yield_the_same_items_before_a_streamers_error(puts):
    streamer = mock.Mock(put=mock.Mock(side_effect=[None] * puts + [BrokenPipeError("the client has gone")]))
    options, items = {"streamer": streamer if rank() == 0 else None, "max_new_tokens": 9}, []
    with pytest.raises(CollectiveError if rank() else BrokenPipeError, match="the client has gone"):
        for token in stream(with_twin(tiny())[0], torch.tensor([[5, 6]]), **options):
            items.append(token)
    assert puts <= len(items) < 9 and group_of(None).all_gather_json(len(items)) == [len(items)] * 2


@cache
def served():
    torch.manual_seed(0)
    model, reference = with_twin(tiny())
    return model, reference, count_steps(model)


def reply(ids):
    model = served()[0]
    torch.manual_seed(rank())
    yield from stream(model, ids.to(device()), max_new_tokens=1000, do_sample=True)


def plain_reply(ids, length):
    reference = served()[1]
    torch.manual_seed(0)
    return reference.generate(ids.to(device()), max_new_tokens=length, do_sample=True)[0, -length:].tolist()


def threads_and_new_steps():
    steps = served()[2]
    count = len(steps)
    steps.clear()
    return threading.active_count(), count


@pytest.mark.slow
@pytest.mark.parametrize("world", one_is_quick(2, GLOO))
def test_a_pool_serves_on_after_200_cancelled_requests(world):
    pool, ids = pool_of(world), torch.tensor([[5, 6]])
    expected, lengths = pool.run(plain_reply, ids, 2)[0], [1, 2, 0, 1] * 50
    before = pool.run(threads_and_new_steps)
    for length in lengths:
        with closing(pool.stream(reply, ids)) as tokens:
            assert [token.item() for token in islice(tokens, length)] == expected[:length]
    steps = sum(length + STEPS_AFTER_CLOSING for length in lengths if length)
    assert pool.run(threads_and_new_steps) == [(threads, steps) for threads, _ in before]
