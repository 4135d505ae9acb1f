"""A compiled split model trains as the plain model does eagerly, under Trainer, accelerate and data parallelism."""

from collections import Counter
from contextlib import contextmanager
from itertools import cycle
from unittest import mock

import peft
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, default_data_collator

from sharded.fx.lowering.program import _Program
from tests.models.models import NINE_HEADS, tiny
from tests.ranks import on_cpus
from tests.training import test_accelerator, test_ddp, test_fsdp
from tests.training.runs import (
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


@contextmanager
def counting_runs():
    """Counts how often each graph with split weights runs as the back end made it, while gradients are on."""
    runs, run = Counter(), _Program._run

    def counted(program, inputs):
        if program.compiled is not None and torch.is_grad_enabled():
            runs[program] += 1
        return run(program, inputs)

    torch.compiler.reset()
    with mock.patch.object(_Program, "_run", counted):
        yield runs


def train(place, backend="aot_eager", lora=False, collate=None, resume=None, **changes):
    """Returns the curve, and the runs of each graph. Only a split model is compiled."""
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_grad_norm": 0.5}
    settings |= {"save_strategy": "steps", "save_steps": 2}
    if place.shape:
        settings |= {"torch_compile": True, "torch_compile_backend": backend}
    model = place.load()
    if lora:
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=2, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    trainer = Trainer(model, place.arguments(**settings | changes), collate, rows(32), rows(8))
    with counting_runs() as runs:
        trainer.train(resume and str(resume))
    trainer.save_model()
    return curve(trainer)[:-1], list(runs.values())


def assert_trains_as_plain(script, folder, world, runs, weights="model.safetensors", **options):
    save_base(folder, num_hidden_layers=1)
    expected, _ = run_plain(script, folder, **options)
    curves, counts = zip(*run_split(script, folder, world, **options), strict=True)
    assert_same_curves(curves, expected)
    assert_same_weights(output_of(folder, world), output_of(folder), weights)
    assert all(each == runs for each in counts), counts
    return expected


@pytest.mark.parametrize("world", worlds(slow=[2]))
def test_trainer_runs_one_graph_for_each_batch_and_resumes(world, tmp_path):
    expected = assert_trains_as_plain(train, tmp_path, world, [8])
    options = {"resume": output_of(tmp_path, world) / "checkpoint-2", "output_dir": str(tmp_path / "resumed")}
    curves, counts = zip(*run_split(train, tmp_path, world, **options), strict=True)
    assert_same_curves(curves, expected)
    assert_same_weights(tmp_path / "resumed", output_of(tmp_path))
    assert set(map(tuple, counts)) == {(4,)}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_trainer_with_lora(tmp_path):
    assert_trains_as_plain(train, tmp_path, 2, [8], "adapter_model.safetensors", lora=True)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.long
def test_trainer_with_the_default_back_end(tmp_path):
    assert_trains_as_plain(train, tmp_path, 2, [8], backend=None, eval_strategy="no")


def train_past_the_limit(place):
    lengths = cycle([9, 8, 7, 6])

    def collate(batch):
        length = next(lengths)
        return {name: each[:, :length].contiguous() for name, each in default_data_collator(batch).items()}

    with torch._dynamo.config.patch(recompile_limit=2):
        return train(place, collate=collate, eval_strategy="no")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_length_gets_a_graph_and_those_past_the_limit_run_eagerly(tmp_path):
    assert_trains_as_plain(train_past_the_limit, tmp_path, 2, [2, 2])


def loop(place):
    """The plain model is wrapped too, since accelerate then saves its weights under other names."""
    with counting_runs() as runs:
        history = test_accelerator.loop(place, dynamo_backend="aot_eager" if place.shape else "eager")
    return history, list(runs.values())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_accelerates_dynamo_backend(tmp_path):
    assert_trains_as_plain(loop, tmp_path, 2, [8])


def one_layer(**sizes):
    return tiny(num_hidden_layers=1, **NINE_HEADS | sizes).train()


@pytest.mark.slow
@pytest.mark.exhaustive
@on_cpus(4, outside=["compile", "ddp"])
def test_distributed_data_parallel(outside):
    """Dynamo would cut a plain model's graph into buckets, since these weights fill more than one."""
    model, reference = test_ddp.split_twin(one_layer(intermediate_size=1 << 15))
    options = {"process_group": test_ddp.mesh().get_group("data"), "bucket_cap_mb": 1}
    if outside == "compile":
        wrapped = torch.compile(DistributedDataParallel(model, **options), backend="aot_eager")
    else:
        wrapped = DistributedDataParallel(torch.compile(model, backend="aot_eager"), **options)
    with counting_runs() as runs:
        test_ddp.assert_trains_alike(wrapped, reference, test_fsdp.loss_of, lambda: torch.randint(2, 101, (2, 2, 7)))
    assert list(runs.values()) == [5]


@pytest.mark.slow
@pytest.mark.exhaustive
@on_cpus(4, compiled=["model", "layers"])
def test_fully_shard(compiled):
    reference = one_layer()
    model = test_fsdp.split(reference)
    for layer in model.model.layers if compiled == "layers" else ():
        layer.compile(backend="aot_eager")
    test_fsdp.shard(model)
    run = torch.compile(model, backend="aot_eager") if compiled == "model" else model
    optimizers = test_fsdp.sgd(model), test_fsdp.sgd(reference)
    with counting_runs() as runs:
        for ids in test_fsdp.batches(3):
            test_fsdp.step(run, optimizers[0], test_fsdp.own(ids))
            test_fsdp.step(reference, optimizers[1], ids)
    test_fsdp.assert_same_weights(model, reference)
    assert runs and min(runs.values()) == 3, runs.values()
