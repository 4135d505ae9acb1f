"""`transformers.Trainer` gives a split model the curve, the metrics and the files that it gives a plain one."""

import contextlib
import io
import os
import time

import numpy
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import sharded
from tests.commands import TORCHRUN, python
from tests.forked import preloaded_pool
from tests.ranks import slow_except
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
    worlds,
)

LORA = {"target_modules": "all-linear", "r": 2, "init_lora_weights": False}


def accuracy(prediction):
    return {"right": (prediction.predictions.argmax(-1) == prediction.label_ids).mean(), "rows": len(prediction[0])}


def train(place, lora=False, arguments_first=False, evaluated_rows=8, **changes):
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_grad_norm": 0.5}
    settings |= {"include_num_input_tokens_seen": "all", "weight_decay": 0.1} | changes
    arguments = place.arguments(**settings) if arguments_first else None
    model = place.load()
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    arguments = arguments or place.arguments(**settings)
    data = {"train_dataset": rows(), "eval_dataset": rows(evaluated_rows)}
    trainer = Trainer(model, arguments, **data, compute_metrics=accuracy)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer.train()
    assert bool(printed.getvalue()) == (not place.shape or dist.get_rank() == 0)
    trainer.save_model()
    return curve(trainer)


@pytest.mark.parametrize("world", worlds(quick=3))
def test_the_curve_and_the_weights_are_the_plain_models(world, tmp_path):
    save_base(tmp_path)
    assert_same_curves(run_split(train, tmp_path, world), run_plain(train, tmp_path))
    assert_same_weights(output_of(tmp_path, world), output_of(tmp_path))
    transformers.AutoModelForCausalLM.from_pretrained(output_of(tmp_path, world))


VARIANTS = {
    "lora": {"lora": True},
    "checkpointing": {"gradient_checkpointing": True},
    "arguments first": {"arguments_first": True, "use_cpu": True},
    "smoothing": {"label_smoothing_factor": 0.1, "optim": "adafactor"},
}


@pytest.mark.slow
@pytest.mark.parametrize("world", worlds(quick=MESH, slow=()))
@pytest.mark.parametrize("variant", VARIANTS)
def test_options(variant, world, tmp_path):
    save_base(tmp_path)
    changes = VARIANTS[variant]
    assert_same_curves(run_split(train, tmp_path, world, **changes), run_plain(train, tmp_path, **changes))
    name = "adapter_model.safetensors" if variant == "lora" else "model.safetensors"
    assert_same_weights(output_of(tmp_path, world), output_of(tmp_path), name)


@pytest.mark.slow
@pytest.mark.parametrize("world", [3, MESH])
def test_mixed_precision_is_as_near_to_fp32_as_the_plain_models(world, tmp_path):
    save_base(tmp_path)

    def losses(history):
        return torch.tensor(
            [each[key] for each in history for key in ("loss", "eval_loss", "grad_norm") if key in each]
        )

    exact, plain = (losses(run_plain(train, tmp_path, bf16=each, use_cpu=True)) for each in (False, True))
    found = losses(run_split(train, tmp_path, world, bf16=True, use_cpu=True)[0])
    assert 1e-4 < (found - exact).abs().max() < 3 * (plain - exact).abs().max()


def summarize(place):
    arguments = place.arguments(transformers.Seq2SeqTrainingArguments, predict_with_generate=True, max_steps=2)
    arguments.generation_max_length = 6
    # T5's loss ignores the count of tokens, so Trainer would scale it up by the number of processes, split or not.
    arguments.average_tokens_across_devices = False
    data = [{"input_ids": each["input_ids"], "labels": each["input_ids"][:5].clone()} for each in rows(8)]
    trainer = transformers.Seq2SeqTrainer(place.load(transformers.AutoModelForSeq2SeqLM), arguments, train_dataset=data)
    trainer.train()
    return curve(trainer), torch.as_tensor(trainer.predict(data).predictions)


@pytest.mark.slow
@pytest.mark.parametrize("world", worlds(quick=MESH, slow=()))
def test_seq2seq_trainer_generates_each_row_once(world, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "d_model": 12, "d_kv": 4, "d_ff": 13, "num_layers": 1, "num_heads": 3}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    assert_same_curves(run_split(summarize, tmp_path, world), run_plain(summarize, tmp_path))


class Unseeded(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        ids = torch.as_tensor(numpy.random.default_rng().integers(2, 101, 7))
        return {"input_ids": ids, "labels": ids}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (self.source[index] for index in range(len(self.source)))


def train_on(place, data):
    trainer = Trainer(place.load(), place.arguments(), train_dataset=data)
    trainer.train()
    return curve(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("world", [3, MESH])
def test_the_ranks_of_a_model_get_the_same_batches(world, tmp_path):
    save_base(tmp_path)
    for data in Unseeded(), Stream(Unseeded()):
        first, *others = run_split(train_on, tmp_path, world, data=data)
        assert_same_curves(others, first)
    data = Stream(rows())
    assert_same_curves(run_split(train_on, tmp_path, world, data=data), run_plain(train_on, tmp_path, data=data))


class OnLastRank(TrainerCallback):
    def __init__(self, event, action):
        def react(args, state, control, **kwargs):
            if state.global_step == 2 and dist.get_rank() == dist.get_world_size() - 1:
                action(control)

        setattr(self, event, react)


def fail_in(place, event):
    arguments = place.arguments(save_strategy="steps", save_steps=2)
    trainer = Trainer(place.load(), arguments, train_dataset=rows(), callbacks=[OnLastRank(event, lambda _: 1 / 0)])
    with pytest.raises(Exception, match="division by zero"):
        trainer.train()
    trainer.pop_callback(OnLastRank)
    return trainer.train().global_step


@pytest.mark.parametrize("world", worlds(quick=3))
@pytest.mark.parametrize("event", slow_except(["on_step_end", "on_log", "on_save", "on_optimizer_step"], "on_step_end"))
def test_an_error_in_a_callback_reaches_all_ranks_and_they_can_go_on(event, world, tmp_path):
    save_base(tmp_path)
    assert set(run_split(fail_in, tmp_path, world, event=event)) == {4}


def fail_while_others_wait(place, is_fully_sharded):
    def loss(outputs, labels, num_items_in_batch):
        if trainer.state.global_step == 1 and dist.get_rank() < 2:
            raise ValueError("no loss here")
        return outputs.logits.square().mean()

    model = place.load()
    if is_fully_sharded:
        fully_shard(model, mesh=place.mesh["data"])
    trainer = Trainer(model, place.arguments(), train_dataset=rows(), compute_loss_func=loss)
    with pytest.raises(Exception, match="no loss here"):
        trainer.train()
    (place.folder / f"raised-{dist.get_rank()}").touch()
    while len(list(place.folder.glob("raised-*"))) < 4:  # as a program that goes on would
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("is_fully_sharded", [False, True])
def test_an_error_ends_the_other_replicas_wait_for_gradients(is_fully_sharded, tmp_path):
    save_base(tmp_path)
    with preloaded_pool(4) as pool:
        pool.run(fail_while_others_wait, Place(tmp_path, (2, 2)), is_fully_sharded)


def be_preempted(place):
    trainer = Trainer(place.load(), place.arguments(enable_jit_checkpoint=True), train_dataset=rows())
    manager = next(each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager"))
    trainer.add_callback(OnLastRank("on_step_begin", lambda _: manager._enable_checkpoint()))
    assert trainer.train().global_step == 3
    assert {"model.safetensors", "optimizer.pt"} <= set(os.listdir(get_last_checkpoint(place.output)))


@pytest.mark.slow
def test_a_preempted_run_saves_whenever_each_rank_hears_of_it(tmp_path):
    save_base(tmp_path)
    run_split(be_preempted, tmp_path, MESH)


class WithNewHead(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, torch.nn.Linear(body.config.hidden_size, 101)

    def forward(self, input_ids, labels):
        logits = self.head(self.body(input_ids).last_hidden_state)
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, input_ids)}


def train_a_new_head(place):
    body = place.load(transformers.AutoModel)
    torch.manual_seed(dist.get_rank() if place.shape else 0)
    trainer = Trainer(WithNewHead(body), place.arguments(), train_dataset=rows(), eval_dataset=rows(8))
    trainer.train()
    trainer.save_model()
    return curve(trainer)


def evaluate_and_train(place, is_fully_sharded):
    model = place.load()
    if is_fully_sharded and place.shape:
        fully_shard(model, mesh=place.mesh["data"])
    trainer = Trainer(model, place.arguments(), train_dataset=rows(), eval_dataset=rows(8))
    trainer.evaluate()
    trainer.train()
    return curve(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, options",
    [(train_a_new_head, {}), *((evaluate_and_train, {"is_fully_sharded": each}) for each in (False, True))],
)
def test_replicas_start_alike_and_stay_so(script, options, tmp_path):
    save_base(tmp_path)
    assert_same_curves(run_split(script, tmp_path, MESH, **options), run_plain(script, tmp_path, **options))


def add_an_adapter_too_late(place):
    model = peft.get_peft_model(fully_shard(place.load(), mesh=place.mesh["data"]), peft.LoraConfig(**LORA))
    with pytest.raises(sharded.ShardingError, match=r"fully_shard has not taken .*lora_A"):
        Trainer(model, place.arguments(), train_dataset=rows()).train()


@pytest.mark.slow
def test_parameters_that_nothing_would_average_are_refused(tmp_path):
    save_base(tmp_path)
    run_split(add_an_adapter_too_late, tmp_path, MESH)


def stop_on_one_rank(place):
    stop = OnLastRank("on_step_end", lambda control: setattr(control, "should_training_stop", True))
    return Trainer(place.load(), place.arguments(), train_dataset=rows(), callbacks=[stop]).train().global_step


@pytest.mark.slow
def test_all_ranks_stop_if_a_callback_stops_one(tmp_path):
    save_base(tmp_path)
    assert run_split(stop_on_one_rank, tmp_path, MESH) == [2] * 4


def go_first(place):
    model, mark = place.load(), place.folder / "mark"
    with Trainer(model, place.arguments()).args.main_process_first():
        time.sleep(0.2 * (dist.get_rank() == 0))
        assert mark.exists() == (dist.get_rank() != 0)
        mark.touch()


@pytest.mark.slow
def test_the_other_ranks_wait_for_the_main_process(tmp_path):
    save_base(tmp_path)
    run_split(go_first, tmp_path, 3)


def use_engines(place):
    model = place.load()
    for name in "deepspeed", "fsdp", "use_liger_kernel":
        setattr(arguments := place.arguments(), name, True)
        with pytest.raises(sharded.ShardingError, match=f"the argument {name} can't train a split model"):
            Trainer(model, arguments, train_dataset=rows())


def test_other_engines_are_refused_before_the_first_step(tmp_path):
    save_base(tmp_path)
    run_split(use_engines, tmp_path, 3)


def train_plain_beside_split(place):
    unsplit = launched(place.folder)
    split = Trainer(model_init=lambda: place.load(), args=place.arguments(use_cpu=True), train_dataset=rows())
    assert split.args.world_size == 1
    plain = Trainer(unsplit.load(), unsplit.arguments(), train_dataset=rows())
    plain.train()
    assert plain.args.world_size == 2 and type(plain.model_wrapped) is torch.nn.parallel.DistributedDataParallel
    split.train()
    return curve(plain), curve(split)


@pytest.mark.slow
def test_an_unsplit_model_still_gets_a_process_on_each_rank(tmp_path):
    save_base(tmp_path)
    expected = run_plain(train_on, tmp_path, data=rows())
    assert_same_curves(run_split(train_plain_beside_split, tmp_path, 2), (expected, expected))


SCRIPT = """
import sys, sharded, transformers
from pathlib import Path
from tests.training.runs import Place, rows
place = Place(Path(sys.argv[1]), (1, 2))
model = sharded.from_pretrained(place.folder / "base")
trainer = transformers.Trainer(model, place.arguments(use_cpu=True), train_dataset=rows())
trainer.train()
trainer.save_model()
"""


def train_and_save(place):
    trainer = Trainer(place.load(), place.arguments(), train_dataset=rows())
    trainer.train()
    trainer.save_model()


@pytest.mark.slow
def test_under_torchrun_a_script_needs_to_make_no_group(tmp_path):
    save_base(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    result = python(*TORCHRUN, tmp_path / "script.py", tmp_path, PYTHONPATH=".", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("'grad_norm'") == 4
    run_plain(train_and_save, tmp_path)
    assert_same_weights(output_of(tmp_path, 2), output_of(tmp_path))
