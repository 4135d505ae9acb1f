"""Makes a parallelized model look like a plain one from outside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.autograd import forward_only
from sharded.comm import Group
from sharded.form import Form
from sharded.layout import Layout, Split
from sharded.tensor import ShardedTensor, wrap


def plain_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook."""
    if any(isinstance(leaf, ShardedTensor) for leaf in compat.tree_leaves(output)):
        return compat.tree_map_only(ShardedTensor, ShardedTensor.full_tensor, output)
    return None


def mark_attention_weights(group: Group, heads: Split, module: nn.Module, args: Any, output: tuple) -> tuple | None:
    """A forward hook. Attention weights cover this rank's heads alone, and must not pass for all of them."""
    if output[1] is None:
        return None
    return output[0], _split_by_head(output[1], group, heads), *output[2:]


@forward_only
def _split_by_head(weights: Tensor, group: Group, heads: Split) -> Tensor:
    start, stop = heads.spans[group.rank]
    shape = (weights.shape[0], max(end for _, end in heads.spans), *weights.shape[2:])
    layout = Layout(group.mesh, shape).with_split(1, heads)
    return wrap(weights[:, : stop - start].detach().contiguous(), Form(group, layout))


def generate_in_step(group: Group, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `generate` on rank 0's random numbers, since ranks that sampled different tokens would mix their sums."""
    if kwargs.get("max_time") or getattr(kwargs.get("generation_config"), "max_time", None):
        raise ValueError("max_time would stop each rank at a different token; limit max_new_tokens instead")
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    own = [generator.get_state() for generator in generators]
    for generator, state in zip(generators, group.share([bytes(s.tolist()).hex() for s in own])[0], strict=False):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    try:
        return generate(*args, **kwargs)
    finally:
        if group.rank != 0:
            for generator, own_state in zip(generators, own, strict=True):
                generator.set_state(own_state)
