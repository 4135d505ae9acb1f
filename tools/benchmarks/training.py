"""A training step of a small Llama, beside DTensor's tensor and sequence parallelism, and beside one process.

On more than 2 ranks, both contenders use `fully_shard` over the data axis, and each replica has a batch of its own.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, init_device_mesh, parallel

import sharded
from sharded.cli.generate import peak_rss
from sharded.launch.joining import why_too_few_gpus
from tools.benchmarks.models import ONE_PROCESS, race
from tools.benchmarks.timing import EAGER, OURS, RANKS, Row, device, now, whole

DTENSOR, COMPILED = "DTensor", "compiled"
BATCH, TOKENS, REPLICAS = 4, 128, 2
SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 6, "vocab_size": 8192}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}


@cache
def _mesh() -> Any:
    return init_device_mesh(device().type, (dist.get_world_size() // RANKS, RANKS), mesh_dim_names=("data", "tensor"))


def _has_replicas() -> bool:
    return dist.is_initialized() and dist.get_world_size() > RANKS


def _with_dtensor(model: Any) -> Any:
    """The plan of torch's own tutorial. The residual stays a DTensor, so that the model sees its whole length."""
    by_token = {"output_layouts": Shard(1), "use_local_output": False}
    plan = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate(), **by_token),
        "model.layers.*.*_layernorm": parallel.SequenceParallel(),
        "model.layers.*.self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        ),
        "model.layers.*.self_attn.[qkv]_proj": parallel.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": parallel.RowwiseParallel(**by_token),
        "model.layers.*.mlp": parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "model.layers.*.mlp.[gu]*_proj": parallel.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": parallel.RowwiseParallel(**by_token),
        "model.norm": parallel.SequenceParallel(),
        "lm_head": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    return parallel.parallelize_module(model, _mesh()["tensor"], plan)


@cache
def _trainee(folder: str, contender: str) -> tuple[Any, torch.optim.Optimizer]:
    import transformers

    transformers.logging.disable_progress_bar()
    if contender in (OURS, COMPILED):
        model = sharded.from_pretrained(folder, process_group=_mesh().get_group("tensor"))
    else:
        model = transformers.LlamaForCausalLM.from_pretrained(folder)
    model = model.to(device()).train()
    model = _with_dtensor(model) if contender == DTENSOR else model
    for module in (*model.model.layers, model) if _has_replicas() else ():
        fully_shard(module, mesh=_mesh()["data"])
    if contender == COMPILED:
        model.compile(fullgraph=True)
    return model, torch.optim.AdamW(model.parameters(), 1e-4)


def step(folder: str, contender: str) -> tuple[torch.Tensor, float]:
    """The loss after a first step, which shows that step's gradients too, and the seconds for a step."""
    model, optimizer = _trainee(folder, contender)
    generator = torch.Generator().manual_seed(_mesh().get_local_rank("data") if _has_replicas() else 0)
    ids = torch.randint(SIZES["vocab_size"], (BATCH, TOKENS), generator=generator).to(device())
    for _ in range(1 if optimizer.state else 2):
        start = now()
        with parallel.loss_parallel() if contender == DTENSOR else nullcontext():
            if contender == DTENSOR:
                labels = F.pad(ids[:, 1:], (0, 1), value=-100)
                loss = F.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), labels.flatten())
            else:
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds, loss = now() - start, whole(loss.detach())
    if _has_replicas():
        dist.all_reduce(loss, dist.ReduceOp.AVG, _mesh().get_group("data"))
    return loss.cpu(), seconds


def _peak_bytes(folder: str, contender: str) -> int:
    """Of loading and three steps in a new process, beyond the imports."""
    import transformers.models.llama.modeling_llama  # noqa: F401

    if device().type == "cuda":
        step(folder, contender)
        return torch.cuda.max_memory_allocated()
    before = peak_rss()
    for _ in range(2):
        step(folder, contender)
    return peak_rss() - before


def _peak_mib(ranks: int, folder: str, contender: str) -> float:
    return max(sharded.spawn(_peak_bytes, ranks, folder, contender, device=device().type)) / 2**20


@contextmanager
def _saved_model() -> Iterator[str]:
    import transformers

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(folder)
        yield folder


def training(pool: sharded.Pool, rounds: int) -> list[Row]:
    with _saved_model() as folder:
        samples = race(pool, partial(step, folder), [OURS, DTENSOR, ONE_PROCESS], rounds)
        ours, plain = _peak_mib(RANKS, folder, OURS), _peak_mib(1, folder, ONE_PROCESS)
    print(f"peak memory in training: {ours:.0f} MiB a rank, {ours / plain:.0%} of one process's {plain:.0f} MiB")
    return [Row("a small Llama's training step", samples)]


def compiled_training(pool: sharded.Pool, rounds: int) -> list[Row]:
    with _saved_model() as folder:
        samples = race(pool, partial(step, folder), [COMPILED, OURS], rounds)
    return [Row("a small Llama's compiled training step", {OURS: samples[COMPILED], EAGER: samples[OURS]})]


def training_with_fsdp(rounds: int) -> list[Row]:
    ranks = REPLICAS * RANKS
    if device().type == "cuda" and (lack := why_too_few_gpus(ranks)):
        print(f"training with fully_shard is left out: {lack}")
        return []
    with _saved_model() as folder:
        with sharded.Pool(ranks, device=device().type) as pool:
            samples = race(pool, partial(step, folder), [OURS, DTENSOR], rounds)
        ours, theirs = (_peak_mib(ranks, folder, each) for each in (OURS, DTENSOR))
    print(f"peak memory with fully_shard: {ours:.0f} MiB a rank, {ours / theirs:.0%} of DTensor's {theirs:.0f} MiB")
    return [Row(f"a training step with fully_shard, on {REPLICAS}x{RANKS} ranks", samples)]
