"""Keeps ranks in step in transformers' continuous batching, which `generate_batch` uses.

Its loop runs in a thread, and batches whichever requests have arrived. For its own split models, transformers lets
rank 0 alone take requests and send them on. We turn that on, and add rank 0's choice of each token.
"""

import contextvars
import sys
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.distributed import DeviceMesh

from sharded.comm import joint_call
from sharded.comm.agreement.fingerprints import digest
from sharded.errors import ShardingError
from sharded.models.context import forget_generation
from sharded.models.files.patch_points import PatchPoint
from sharded.models.inputs import check_inputs
from sharded.nn.weights import group_of_model

# The loop has no vote on stopping, so it would ignore another rank's limits.
_MUST_BE_EQUAL = ("num_return_sequences", "max_new_tokens", "max_length", "eos_token_id")
_GROUP = "_sharded_group"  # the attribute of a manager, and of its runner, whose model is split

GROUP_NAME = PatchPoint()


def generate_batch(original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if group := group_of_model(model):
        prompts = f"{len(inputs)} prompts with checksum {digest([[int(token) for token in each] for each in inputs])}"
        limit = str(kwargs.get("max_new_tokens"))
        check_inputs(group, "generate_batch", {"inputs": prompts, "max_new_tokens": limit}, waits=True)
    return original(model, inputs, *args, **kwargs)


def make_manager(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    group = group_of_model(model)
    if not group or group.size == 1:
        return original(model, *args, **kwargs)
    if vars(model).get("_cached_continuous_batching_manager"):
        return original(model, *args, **kwargs)
    model._device_mesh = DeviceMesh.from_group(group.process_group, model.device.type)
    # Transformers makes a Gloo group. On a subgroup, torch would name it by a count of groups, which may differ between
    # ranks. Newer releases would also raise that count on the members alone, and the next `new_group` would hang.
    group_name = group.all_gather_json(uuid.uuid4().hex, "generate_batch")[0]

    def name_group(by_count: Callable[..., str], ranks: Any, use_hashed_name: bool) -> str:
        return group_name if use_hashed_name else by_count(ranks, use_hashed_name)

    try:
        with GROUP_NAME.through(name_group):
            context = contextvars.copy_context()
        context.run(forget_generation)  # `generate` may have called this, but its processors aren't used
        manager = context.run(original, model, *args, **kwargs)
    finally:
        del model._device_mesh  # or transformers would save and load the model as one that it has split
    if manager.distributed_helper.tp_size != group.size:  # each rank would batch the requests as they reach it
        manager.destroy()
        raise ShardingError(
            f"generate_batch is refused for split models: transformers {sys.modules['transformers'].__version__} "
            "no longer reads a model's _device_mesh"
        )
    config = manager.continuous_batching_config
    facts = {f"setting {name}": str(value) for name, value in vars(config).items() if name != "seed"}
    facts |= {f"setting {name}": str(getattr(manager.generation_config, name, None)) for name in _MUST_BE_EQUAL}
    try:
        group.agree_on("generate_batch", facts)
    except ValueError:
        manager.destroy()
        raise
    if model.device.type == "cpu":  # each rank would size its cache for all of the host's memory
        config.max_memory_percent /= group.size
    setattr(manager, _GROUP, group)
    return manager


def get_processor(original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    processor = original(manager, *args, **kwargs)
    if group := getattr(manager, _GROUP, None):
        setattr(processor.model_runner, _GROUP, group)
    return processor


def sample(original: Callable[..., None], runner: Any, scores: Tensor, output_ids: Tensor) -> None:
    original(runner, scores, output_ids)
    if group := getattr(runner, _GROUP, None):
        output_ids.copy_(group.broadcast(output_ids, 0, "choosing a token"))


def compute_batch(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    group = getattr(runner, _GROUP, None)
    with joint_call(group, "a step of generate_batch") if group else nullcontext():
        return original(runner, *args, **kwargs)
