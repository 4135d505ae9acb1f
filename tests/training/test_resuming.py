"""A trainer's checkpoints are a plain run's, so any run resumes from any other's."""

import os
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import Trainer

import sharded
from tests.training.runs import (
    MESH,
    assert_same_curves,
    assert_same_weights,
    curve,
    output_of,
    rows,
    run_plain,
    run_split,
    save_base,
    worlds,
)

EXACT = {"rtol": 0, "atol": 0}


def trainer_of(place, kind="full", **changes):
    model = place.load()
    if kind == "lora":
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", r=2, lora_dropout=0.2))
    if kind == "fully_shard" and place.replicas > 1:
        for module in *model.model.layers, model:
            fully_shard(module, mesh=place.mesh["data"])
    arguments = place.arguments(**{"save_strategy": "steps", "save_steps": 2} | changes)
    return Trainer(model, arguments, train_dataset=rows(), eval_dataset=rows(8))


def train(place, resume=None, **options):
    trainer = trainer_of(place, **options)
    trainer.train(resume and str(resume))
    trainer.save_model()
    for parameter, state in trainer.optimizer.state.items():
        assert isinstance(state["exp_avg"], sharded.ShardedTensor) == isinstance(parameter, sharded.ShardedTensor)
    return curve(trainer)[:-1]


def resumed(folder, world, source, **options):
    """Returns the curves, and the folder of the weights."""
    output = folder / "resumed"
    options |= {"resume": output_of(folder, source) / "checkpoint-2", "output_dir": str(output)}
    return run_split(train, folder, world, **options) if world else [run_plain(train, folder, **options)], output


@pytest.mark.parametrize("world", worlds(quick=3, slow=[MESH]))
def test_a_run_resumes_exactly(world, tmp_path):
    save_base(tmp_path, attention_dropout=0.2)
    expected = run_split(train, tmp_path, world)[0]
    curves, output = resumed(tmp_path, world, world)
    assert_same_curves(curves, expected, **EXACT)
    assert_same_weights(output, output_of(tmp_path, world), **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("source, world", [(None, 3), (3, 2), (2, None)])
def test_on_other_ranks_and_to_and_from_a_plain_run(source, world, tmp_path):
    save_base(tmp_path, attention_dropout=0.2)
    expected = run_split(train, tmp_path, source)[0] if source else run_plain(train, tmp_path)
    curves, output = resumed(tmp_path, world, source)
    assert_same_curves(curves, expected)
    assert_same_weights(output, output_of(tmp_path, source))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type, kind, source, world",
    [
        ("llama", "full", MESH, 3),
        ("llama", "fully_shard", MESH, MESH),
        ("phi3", "full", 3, MESH),
        ("llama", "lora", 3, 2),
        ("mixtral", "full", 2, 3),
    ],
)
def test_other_weights_and_layouts_resume(model_type, kind, source, world, tmp_path):
    save_base(tmp_path, model_type, intermediate_size=40)
    expected = run_plain(train, tmp_path, kind=kind)
    assert_same_curves(run_split(train, tmp_path, source, kind=kind), expected)
    curves, output = resumed(tmp_path, world, source, kind=kind)
    assert_same_curves(curves, expected)
    assert_same_weights(
        output, output_of(tmp_path), "adapter_model.safetensors" if kind == "lora" else "model.safetensors"
    )


def keep_the_best(place, **options):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_of(
        place, **best, eval_strategy="steps", eval_steps=1, save_steps=1, save_total_limit=2, **options
    )
    trainer.train()
    return os.path.basename(trainer.state.best_model_checkpoint), trainer.evaluate()["eval_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("world, kind", [(3, "lora"), (MESH, "full")])
def test_the_best_model_is_loaded_and_older_checkpoints_go(world, kind, tmp_path):
    save_base(tmp_path)
    name, loss = run_plain(keep_the_best, tmp_path, kind=kind)
    assert name != "checkpoint-4"
    for found in run_split(keep_the_best, tmp_path, world, kind=kind):
        assert found == (name, pytest.approx(loss, rel=1e-5))
    assert sorted(os.listdir(output_of(tmp_path, world))) == sorted(os.listdir(output_of(tmp_path)))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill_the_disk(place):
    trainer, save = trainer_of(place, learning_rate=0.1, save_total_limit=1), torch.save

    def fail_at_the_scheduler(value, file):
        if str(file).endswith("scheduler.pt") and dist.get_rank() == 0:
            shutil.copytree(place.output, place.folder / "killed", dirs_exist_ok=True)
            raise OSError("no space left")
        save(value, file)

    with mock.patch.object(torch, "save", fail_at_the_scheduler), pytest.raises(Exception, match="no space left"):
        trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize("world, older_step", [(3, 2), (MESH, 1)])
def test_an_interrupted_save_leaves_the_checkpoints_as_they_were(world, older_step, tmp_path):
    save_base(tmp_path)
    run_split(train, tmp_path, world, max_steps=older_step)
    before = contents(output_of(tmp_path, world))
    run_split(fill_the_disk, tmp_path, world)
    assert contents(output_of(tmp_path, world)) == before
    left = contents(tmp_path / "killed")
    assert {path: each for path, each in left.items() if ".saving-" not in str(path)} == before
    assert [each.name for each in (tmp_path / "killed").glob("checkpoint-*")] == [f"checkpoint-{older_step}"]
