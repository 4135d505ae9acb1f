"""A checkpoint's folder, into which several ranks write, and which changes only once they all have. And resuming."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from sharded.errors import ShardingError
from sharded.models.files.staging import staged
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.training import world
from sharded.training.exchanges import first_ranks
from sharded.training.replicas import Replicas

_OP = "saving a checkpoint"


class Checkpoint:
    """Every rank enters it, inside `Replicas.together`. Its `owner` is the main process, or that of each host."""

    stage: Path  # where to write

    def __init__(self, folder: Path, replicas: Replicas, is_owner: bool) -> None:
        self._folder, self._replicas, self._is_owner = folder, replicas, is_owner
        self._staging = ExitStack()

    def __enter__(self) -> "Checkpoint":
        replicas, group = self._replicas, self._replicas.group
        if any(replicas.meet(_OP, self._is_owner and group.rank > 0)):
            raise ShardingError("save_on_each_node can't save a model that spans hosts; use a folder that they share")
        with ExitStack() as stack:
            own = str(stack.enter_context(staged(self._folder))) if self._is_owner else None
            stages = replicas.meet(_OP, own)[: replicas.index * group.size + 1]
            self.stage, self._staging = Path([each for each in stages if each][-1]), stack.pop_all()
        return self

    def wait_for_files(self) -> None:
        """Every rank calls this after its last write."""
        self._replicas.meet(_OP)

    def put_in_place(self) -> None:
        self._staging.close()

    def __exit__(self, *error: Any) -> None:
        self._staging.__exit__(*error)


def may_map(optimizers: Sequence[Optimizer]) -> bool:
    """Whether their files may be mapped. One without split parameters would keep the very tensors that it loads."""
    parameters = ([each for group in optimizer.param_groups for each in group["params"]] for optimizer in optimizers)
    return all(any(isinstance(each, ShardedTensor) for each in own) for own in parameters)


def share_gpu_generator(replicas: Replicas) -> None:
    """A replica's file has the generators of all GPUs as its first rank saw them, and that one used only its own."""
    if world.state().device.type == "cuda":
        torch.cuda.set_rng_state(first_ranks(torch.cuda.get_rng_state(), replicas.group, "resuming"))
