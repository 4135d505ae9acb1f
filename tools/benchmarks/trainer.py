"""What `transformers.Trainer` adds to a training step of a split model, beside what it adds to a plain model's."""

import tempfile
from functools import cache, partial
from typing import Any

import torch

import sharded
from tools.benchmarks.timing import Row, device, in_turns, now
from tools.benchmarks.training import BATCH, SIZES, TOKENS

_STEPS = 3


@cache
def _trainer(folder: str, is_split: bool) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = (sharded.from_pretrained if is_split else transformers.LlamaForCausalLM.from_pretrained)(folder)
    ids = torch.randint(SIZES["vocab_size"], (BATCH * (_STEPS + 2), TOKENS), generator=torch.Generator().manual_seed(0))
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": device().type == "cuda"}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=BATCH, max_steps=_STEPS + 1, **quiet)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _in_trainer(folder: str, is_split: bool) -> float:
    import transformers

    trainer, times, timer = _trainer(folder, is_split), [], transformers.TrainerCallback()
    timer.on_step_end = lambda *args, **kwargs: times.append(now())
    trainer.add_callback(timer)
    trainer.train()
    trainer.remove_callback(timer)
    return (times[-1] - times[0]) / _STEPS


def _in_own_loop(folder: str, is_split: bool) -> float:
    """With the trainer's model and optimizer, and its clipping."""
    trainer, times = _trainer(folder, is_split), []
    model, optimizer = trainer.model, trainer.optimizer
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    ids = torch.stack([row["input_ids"] for row in trainer.train_dataset[:BATCH]]).to(device())
    for _ in range(_STEPS + 1):
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(now())
    return (times[-1] - times[0]) / _STEPS


def cost_of_trainer(pool: sharded.Pool, rounds: int) -> list[Row]:
    import transformers

    loops = {"Trainer": _in_trainer, "own loop": _in_own_loop}
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(folder)
        on_ranks = {name: lambda loop=loop: max(pool.run(loop, folder, True)) for name, loop in loops.items()}
        split = Row("a split Llama's training step", in_turns(on_ranks, rounds))
        alone = {name: partial(loop, folder, False) for name, loop in loops.items()}
        plain = Row("a plain Llama's training step", in_turns(alone, rounds))
    ours, theirs = (row.median("Trainer") - row.median("own loop") for row in (split, plain))
    print(f"Trainer adds {(ours - theirs) / split.median('own loop'):.1%} beyond what it adds to a plain model's step")
    return [split, plain]
