"""What `transformers.Trainer` adds to a training step of a split model, beside what it adds to a plain model's."""

import statistics
import tempfile
from typing import Any

import torch

import sharded
from tools.benchmarks.timing import Row, Samples, device, now
from tools.benchmarks.training import BATCH, SIZES, TOKENS

TRAINER, OWN_LOOP = "Trainer", "own loop"
_STEPS_A_ROUND = 5


def _steps(folder: str, is_split: bool, count: int) -> Samples:
    """A step of our own follows each of the trainer's, with the same model, optimizer and clipping."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = (sharded.from_pretrained if is_split else transformers.LlamaForCausalLM.from_pretrained)(folder)
    ids = torch.randint(SIZES["vocab_size"], (BATCH * (count + 2), TOKENS), generator=torch.Generator().manual_seed(0))
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": device().type == "cuda"}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=BATCH, max_steps=count + 1, **quiet)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids])
    starts, ends, batch = [], [], ids[:BATCH].to(device())

    def own_step(*_: Any, optimizer: Any, **__: Any) -> None:
        starts.append(now())
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.optimizer.step()
        optimizer.optimizer.zero_grad()
        ends.append(now())

    trainer.pop_callback(transformers.PrinterCallback)
    trainer.add_callback(type("OwnStep", (transformers.TrainerCallback,), {"on_step_end": own_step}))
    trainer.train()
    return {
        TRAINER: [start - end for start, end in zip(starts[1:], ends, strict=False)],
        OWN_LOOP: [end - start for start, end in zip(starts[1:], ends[1:], strict=True)],
    }


def _added(row: Row) -> float:
    """Neighbouring steps meet the same load on the machine."""
    return statistics.median(each - own for each, own in zip(row.samples[TRAINER], row.samples[OWN_LOOP], strict=True))


def cost_of_trainer(pool: sharded.Pool, rounds: int) -> list[Row]:
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(folder)
        split = Row("a split Llama's training step", pool.run(_steps, folder, True, rounds * _STEPS_A_ROUND)[0])
        plain = Row("a plain Llama's training step", _steps(folder, False, rounds * _STEPS_A_ROUND))
    share = (_added(split) - _added(plain)) / split.median(OWN_LOOP)
    print(f"Trainer adds {share:.1%} to our step, beyond what it adds to a plain model's")
    return [split, plain]
