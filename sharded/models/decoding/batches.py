"""Keeps ranks in step in transformers' continuous batching, which `generate_batch` uses.

Its loop runs in a thread, and batches whichever requests have arrived. For its own split models, transformers lets
rank 0 alone take requests and send them on. We turn that on, and add rank 0's choice of each token.
"""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import DeviceMesh

from sharded.comm import Group, joint_call
from sharded.errors import ShardingError
from sharded.models.adapters.patching import around
from sharded.models.decoding.joint import current
from sharded.models.inputs import check_inputs_on_host
from sharded.nn.weights import digest, group_of_model


def patch_batching(api: Any) -> None:
    """`api` is `transformers.generation.continuous_batching.continuous_api`."""
    runner, manager = getattr(api, "ModelRunner", None), api.ContinuousBatchingManager
    needs = [(api, "DistributedHelper"), (manager, "_get_batch_processor"), (runner, "_sample")]
    is_supported = all(hasattr(owner, name) for owner, name in [*needs, (runner, "compute_batch")])
    around(api.ContinuousMixin, "init_continuous_batching", partial(_make_manager, is_supported))
    around(api.ContinuousMixin, "generate_batch", _generate_batch)


def _generate_batch(original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if group := group_of_model(model):
        prompts = f"{len(inputs)} prompts with checksum {digest([[int(token) for token in each] for each in inputs])}"
        check_inputs_on_host(group, "generate_batch", {"inputs": prompts})
    return original(model, inputs, *args, **kwargs)


def _make_manager(is_supported: bool, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    group = group_of_model(model)
    if not group or group.size == 1:
        return original(model, *args, **kwargs)
    if not is_supported:
        raise ShardingError(
            "this release of transformers can't keep ranks in step in generate_batch; upgrade it, or use generate"
        )
    if vars(model).get("_cached_continuous_batching_manager"):
        return original(model, *args, **kwargs)
    context = contextvars.copy_context()
    context.run(current.set, None)  # `generate` may have called this, but its processors aren't used
    model._device_mesh = DeviceMesh.from_group(group.process_group, model.device.type)
    try:
        manager = context.run(original, model, *args, **kwargs)
    finally:
        del model._device_mesh  # or transformers would save and load the model as one that it has split
    config = manager.continuous_batching_config
    facts = {f"setting {name}": str(value) for name, value in vars(config).items() if name != "seed"}
    try:
        group.agree_on("generate_batch", facts | {"num_return_sequences": manager.num_return_sequences})
    except ValueError:
        manager.destroy()
        raise
    if model.device.type == "cpu":  # each rank would size its cache for all of the host's memory
        config.max_memory_percent /= group.size
    around(manager, "_get_batch_processor", partial(_join_steps, group))
    return manager


def _join_steps(group: Group, get_processor: Callable[[], Any]) -> Any:
    processor = get_processor()
    runner = processor.model_runner
    if "_sample" not in vars(runner):  # a manager may use its processor again
        around(runner, "_sample", partial(_sample, group))
        around(runner, "compute_batch", partial(_compute_batch, group))
    return processor


def _sample(group: Group, sample: Callable[..., None], scores: Tensor, output_ids: Tensor) -> None:
    sample(scores, output_ids)
    output_ids.copy_(group.broadcast(output_ids, 0, "choosing a token"))


def _compute_batch(group: Group, compute: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with joint_call(group, "a step of generate_batch"):
        compute(*args, **kwargs)
