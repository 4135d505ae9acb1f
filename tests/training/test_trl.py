"""TRL's trainers, unchanged."""

import peft
import pytest
import tokenizers
import torch
import transformers

from sharded.models.decoding import first_steps
from sharded.nn.weights import group_of_model
from sharded.replay.program import Program
from tests.models.models import counting
from tests.training.runs import (
    MESH,
    Place,
    assert_same_curves,
    assert_same_weights,
    curve,
    launched,
    output_of,
    rows,
    run_plain,
    run_split,
    save_base,
)

pytestmark = pytest.mark.slow


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{each}": each for each in range(101)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def dataset(*columns):
    import datasets

    datasets.disable_progress_bars()
    texts = ["".join(f" w{each}" for each in row["input_ids"][: 3 + at % 4]) for at, row in enumerate(rows(48))]
    return datasets.Dataset.from_dict({name: texts[at * 16 : at * 16 + 16] for at, name in enumerate(columns)})


def finish(kind, place, arguments, data, lora, **options):
    adapter = peft.LoraConfig(target_modules="all-linear", r=2) if lora else None
    model = place.load()
    torch.manual_seed(0)
    trainer = kind(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), peft_config=adapter, **options
    )
    trainer.train()
    trainer.save_model()
    if getattr(trainer, "ref_model", None):
        assert group_of_model(trainer.ref_model) is group_of_model(model)
    history = curve(trainer)
    del history[-1]["total_flos"]  # it counts padding, of which a replica's smaller batch has less
    return history


def sft(place, lora):
    import trl

    arguments = place.arguments(trl.SFTConfig, gradient_accumulation_steps=2, save_strategy="steps", save_steps=4)
    return finish(trl.SFTTrainer, place, arguments, dataset("prompt", "completion"), lora)


def dpo(place, lora):
    import trl

    return finish(trl.DPOTrainer, place, place.arguments(trl.DPOConfig), dataset("prompt", "chosen", "rejected"), lora)


def dpo_with_precomputed_reference(place, lora):
    import trl

    arguments = place.arguments(trl.DPOConfig, precompute_ref_log_probs=True)
    reference = place.load().requires_grad_(False)
    reference.lm_head.weight.mul_(0.9)  # or rounding alone would say which of the first answers wins
    return finish(trl.DPOTrainer, place, arguments, dataset("prompt", "chosen", "rejected"), lora, ref_model=reference)


def count_threes(completions, **_):
    return [float(each.count("3")) for each in completions]


def grpo(place, lora):
    import trl

    arguments = place.arguments(trl.GRPOConfig, num_generations=2, max_completion_length=12, beta=0.1)
    with counting(Program, "run") as replays, counting(first_steps, "record") as recordings:
        history = finish(trl.GRPOTrainer, place, arguments, dataset("prompt"), lora, reward_funcs=count_threes)
    assert (len(replays) > 20 and len(recordings) <= 2) or not place.shape
    return history


@pytest.mark.parametrize(
    "script, lora, world",
    [
        (sft, False, MESH),
        (sft, True, 3),
        (dpo, False, 3),
        (dpo, True, MESH),
        (dpo_with_precomputed_reference, False, 3),
        (grpo, False, 3),
        (grpo, True, 2),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [(sft, False, 2), (sft, False, 3), (dpo, False, 2), (dpo, False, MESH), (grpo, False, 2)]
        ),
    ],
)
def test_the_curve_and_the_weights_are_the_plain_models(script, lora, world, tmp_path):
    save_base(tmp_path)
    assert_same_curves(run_split(script, tmp_path, world, lora=lora), run_plain(script, tmp_path, lora=lora))
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    assert_same_weights(output_of(tmp_path, world), output_of(tmp_path), name)


def grpo_as_under_torchrun(place, is_split):
    """Its arguments come first, when they still count every rank."""
    import trl

    unsplit = launched(place.folder)
    place, sizes = place if is_split else unsplit, {"num_generations": 2, "max_completion_length": 6, "max_steps": 2}
    arguments = Place.arguments(place, trl.GRPOConfig, **sizes, gradient_accumulation_steps=2, use_cpu=True)
    assert arguments.generation_batch_size == 4 * torch.distributed.get_world_size()
    return finish(trl.GRPOTrainer, place, arguments, dataset("prompt"), False, reward_funcs=count_threes)


def test_each_replica_samples_as_a_process_of_plain_data_parallelism_does(tmp_path):
    save_base(tmp_path)
    expected = run_split(grpo_as_under_torchrun, tmp_path, 2, is_split=False)[0]
    assert_same_curves(run_split(grpo_as_under_torchrun, tmp_path, MESH, is_split=True), expected)
