"""Runs one training script in this process on a plain model, and on ranks with only its loading changed."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import sharded
from tests.models.models import NINE_HEADS, tiny
from tests.ranks import options, pool_of

CLOSE = {"rtol": 2e-4, "atol": 2e-5}
MESH = "2x2"
SHAPES = {2: (1, 2), 3: (1, 3), MESH: (2, 2)}


def worlds(quick=None, slow=(3, MESH)):
    """For `parametrize`. The worlds that are neither quick nor slow are exhaustive."""
    marks = dict.fromkeys(SHAPES, (pytest.mark.slow, pytest.mark.exhaustive)) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(world, marks=() if world == quick else marks[world]) for world in SHAPES]


@cache
def _mesh(shape):
    return dist.init_device_mesh(options["device"], shape, mesh_dim_names=("data", "tensor"))


@dataclass
class Place:
    """Where a script runs. Without a shape, that is one process with a plain model."""

    folder: Path
    shape: tuple | None = None

    @property
    def replicas(self):
        return self.shape[0] if self.shape else 1

    @property
    def mesh(self):
        return _mesh(self.shape)

    @property
    def output(self):
        return self.folder / ("x".join(map(str, self.shape)) if self.shape else "plain")

    def load(self, auto_class=transformers.AutoModelForCausalLM):
        if not self.shape:
            return auto_class.from_pretrained(self.folder / "base")
        group = self.mesh.get_group("tensor") if self.replicas > 1 else None
        return sharded.from_pretrained(self.folder / "base", auto_class=auto_class, process_group=group)

    def arguments(self, kind=transformers.TrainingArguments, batch=4, **changes):
        """With the same rows in each step, however many replicas share them."""
        return kind(
            **{
                "output_dir": str(self.output),
                "per_device_train_batch_size": batch // self.replicas,
                "per_device_eval_batch_size": batch // self.replicas,
                "max_steps": 4,
                "learning_rate": 1e-3,
                "adam_epsilon": 1e-4,  # or Adam would take whole steps along the rounding errors of tiny gradients
                "logging_steps": 1,
                "save_strategy": "no",
                "bf16": False,
                "disable_tqdm": True,
                "dataloader_pin_memory": False,
                "report_to": [],
            }
            | changes
        )


class PlainOnRanks(Place):
    """A plain model on each rank, as under `torchrun` without us."""

    def load(self, auto_class=transformers.AutoModelForCausalLM):
        return auto_class.from_pretrained(self.folder / "base")

    def arguments(self, *args, **changes):
        return super().arguments(*args, **changes, use_cpu=True)


def launched(folder):
    """Gives this rank the environment of `torchrun`, and returns the place for a plain model."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    return PlainOnRanks(folder, (dist.get_world_size(), 1))


def save_base(folder, model_type="llama", *args, **overrides):
    torch.manual_seed(0)
    own = NINE_HEADS | {"tie_word_embeddings": True} if model_type == "llama" else {}
    tiny(model_type, *args, **own | overrides).save_pretrained(folder / "base")


def _as_a_program(script, place, arguments):
    """Accelerate's state outlives a script."""
    from accelerate.state import AcceleratorState, GradientState

    transformers.logging.disable_progress_bar()
    before = dict(os.environ)
    try:
        return script(place, **arguments)
    finally:
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        os.environ.clear()
        os.environ.update(before)


def run_plain(script, folder, **arguments):
    return _as_a_program(script, Place(folder), arguments)


def run_split(script, folder, world, **arguments):
    """Returns each rank's result."""
    shape = SHAPES[world]
    return pool_of(shape[0] * shape[1]).run(_as_a_program, script, Place(folder, shape), arguments)


def output_of(folder, world=None):
    return Place(folder, SHAPES.get(world)).output


def rows(count=24, tokens=9):
    """Rows have different numbers of labels, so that a wrong count of tokens shows."""
    generator = torch.Generator().manual_seed(count)
    ids = torch.randint(2, 101, (count, tokens), generator=generator)
    labels = ids.masked_fill(torch.arange(tokens) < torch.randint(6, (count, 1), generator=generator), -100)
    return [{"input_ids": each, "labels": wanted} for each, wanted in zip(ids, labels, strict=True)]


def curve(trainer):
    """All that it has logged, but for times."""
    timed = ("runtime", "per_second", "_time", "time_")
    history = trainer.state.log_history
    return [{key: value for key, value in each.items() if not any(part in key for part in timed)} for each in history]


def assert_same_curves(of_ranks, expected, **tolerances):
    for found in of_ranks:
        torch.testing.assert_close(found, expected, equal_nan=True, **tolerances or CLOSE)


def assert_same_weights(found, expected, name="model.safetensors", **tolerances):
    torch.testing.assert_close(load_file(found / name), load_file(expected / name), **tolerances or CLOSE)
