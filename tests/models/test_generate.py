import torch

from sharded import ReplicatedTensor, parallelize
from tests.models.models import FAMILIES, IS_TRANSFORMERS_5_0, padded_batch, tiny, with_twin
from tests.oracle import rank
from tests.ranks import on_ranks, slow_except

MODES = [
    {"num_beams": 3, "num_return_sequences": 2},
    {"do_sample": True, "top_p": 0.9, "temperature": 2.0, "repetition_penalty": 1.2},
    {"do_sample": True, "num_beams": 2},
    {"use_cache": False},
    {"cache_implementation": "static"},
    *([] if IS_TRANSFORMERS_5_0 else [{"cache_implementation": "static", "prefill_chunk_size": 8}]),
]


@on_ranks(2, 4, attention=slow_except(["sdpa", "eager"], "sdpa"))
def test_every_mode_gives_one_process_tokens(attention):
    inputs = padded_batch(2, 18) | {"max_new_tokens": 3}
    for family in "gemma2" if attention == "eager" else "qwen3", "phi3", "gpt2":
        torch.manual_seed(0)
        model, reference = with_twin(FAMILIES[family](attention=attention))
        for mode in MODES:
            torch.manual_seed(0)
            expected = reference.generate(**inputs, **mode)
            torch.manual_seed(rank())
            assert torch.equal(model.generate(**inputs, **mode), expected), (family, mode)


@on_ranks(2, 3)
def test_ranks_with_different_seeds_hold_one_model_and_sample_alike():
    ids, options = torch.tensor([[5, 6]]), {"max_new_tokens": 8, "do_sample": True}
    reference = tiny()
    expected = reference.generate(ids, **options)
    torch.manual_seed(rank())
    model = parallelize(tiny())
    if rank() == 0:
        torch.manual_seed(0)
        tiny()  # leaves the generator where the reference found it
    assert torch.equal(model.generate(ids, **options), expected)


@on_ranks(2, attention=slow_except(["sdpa", "eager"], "sdpa"))
def test_bf16_is_as_close_to_fp32_as_one_process_is(attention):
    inputs = padded_batch(3, 30)
    for family, make in FAMILIES.items():
        model, reference = with_twin(make(attention=attention).bfloat16())
        found, single = model(**inputs).logits[:, 4:], reference(**inputs).logits[:, 4:]
        exact = reference.float()(**inputs).logits[:, 4:]
        assert found.dtype is torch.bfloat16 and (found - exact).norm() < 1.5 * (single - exact).norm(), family
        if model.can_generate():
            wanted = {"output_logits": True, "output_hidden_states": True, "return_dict_in_generate": True}
            out = model.generate(**inputs, max_new_tokens=2, **wanted)
            assert {type(each) for each in (*out.logits, *sum(out.hidden_states, ()))} == {torch.Tensor}
            assert ReplicatedTensor(torch.stack(out.logits)).validate()
