"""Prints one rank's time for a Llama-3-8B of random weights in bf16, beside plain transformers and DTensor.

Usage: python -m tools.benchmarks.gpu_model_bench [--ranks 1 2 4 8] [--layers 32] [--device cpu]
Torch's fake process group stands in for the other ranks. Its collectives cost almost nothing, so each time is a lower
bound on the real one. "plain" is an unsplit model with the widths of one rank: the same products, and no library.
With all 32 layers this needs 64 GiB on the GPU.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import sharded
from tools.benchmarks.gpu_bench import captured, print_row, seconds_a_call

CACHED_TOKENS, PREFILL_TOKENS, DECODE_STEPS, GENERATED_TOKENS = 128, 4096, 8, 64
Work = Callable[[], Any]


def llama(args: argparse.Namespace, ranks: int = 1) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=4096 // args.shrink,
        intermediate_size=14336 // args.shrink // ranks,
        vocab_size=128256 // args.shrink // ranks,
        head_dim=128 // args.shrink,
        num_attention_heads=32 // ranks,
        num_key_value_heads=8 // ranks,
        num_hidden_layers=args.layers,
        max_position_embeddings=8192,
    )
    with torch.device(args.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def ours(args: argparse.Namespace) -> Any:
    with mock.patch.object(dist, "get_backend_config", return_value=f"{args.device}:nccl"):  # to take the NCCL path
        return sharded.parallelize(llama(args))


def with_dtensor(args: argparse.Namespace, ranks: int) -> Any:
    columns = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
    plan: dict[str, Any] = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(llama(args), init_device_mesh(args.device, (ranks,)), plan, src_data_rank=None)


def ids(model: Any, tokens: int) -> torch.Tensor:
    return torch.randint(100, (1, tokens), device=model.device)


def fill(model: Any, cache: Any) -> None:
    model(ids(model, CACHED_TOKENS), past_key_values=cache).logits.argmax()  # DTensor warns of an unused result


def decode(model: Any) -> Work:
    cache, token = transformers.DynamicCache(config=model.config), ids(model, 1)
    fill(model, cache)

    def steps() -> None:
        for _ in range(DECODE_STEPS):
            model(token, past_key_values=cache).logits.argmax()
        cache.crop(-DECODE_STEPS)

    return steps


def decode_from_a_graph(model: Any) -> Work:
    cache, token = transformers.StaticCache(model.config, max_cache_len=512), ids(model, 1)
    position = torch.full_like(token, CACHED_TOKENS)
    fill(model, cache)

    def step() -> None:
        model(token, position_ids=position, past_key_values=cache).logits.argmax()
        position.add_(1)

    step()
    replay = captured(step)

    def steps(keep_alive: Work = step) -> None:  # the graph doesn't own the cache, token or position
        for _ in range(DECODE_STEPS):
            replay()

    return steps


def seconds_a_generated_token(model: Any) -> float:
    """The median in plain `generate`, once its step is recorded."""
    times: list[float] = []
    streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    for _ in range(2):
        times.clear()
        prompt = ids(model, CACHED_TOKENS)
        model.generate(prompt, max_new_tokens=GENERATED_TOKENS, do_sample=False, eos_token_id=None, streamer=streamer)
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def prefill(model: Any, tokens: int) -> Work:
    prompt = ids(model, tokens)
    return lambda: model(prompt, logits_to_keep=1, use_cache=False).logits.argmax()


def measure(args: argparse.Namespace, ranks: int) -> None:
    models = {"sharded": ours(args), "DTensor": with_dtensor(args, ranks), "plain": llama(args, ranks)}
    kinds = {"decode": (decode, DECODE_STEPS), "prefill": (partial(prefill, tokens=PREFILL_TOKENS // args.shrink), 1)}
    if args.device == "cuda":
        kinds["graph decode"] = decode_from_a_graph, DECODE_STEPS
    for kind, (prepare, calls) in kinds.items():
        works = {name: prepare(model) for name, model in models.items()}
        seconds = seconds_a_call(works, torch.device(args.device), calls)
        times = [f"{seconds[name] * 1e3:.2f}" for name in ("sharded", "plain", "DTensor")]
        ratios = [f"{seconds[name] / seconds['sharded']:.2f}x" for name in ("plain", "DTensor")]
        print_row(str(ranks), kind, *times, *ratios)
    token = seconds_a_generated_token(models["sharded"])
    print_row(str(ranks), "generate", f"{token * 1e3:.2f}", f"  {token / seconds['sharded']:.2f} times our {kind}")
    print(sharded.describe(models["sharded"]).splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[1, 2, 4, 8], default=[1, 2, 4, 8])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries this out on a small model")
    args = parser.parse_args()
    args.shrink = 1 if args.device == "cuda" else 16
    os.environ["SHARDED_TRANSPORT"] = "torch"
    transformers.logging.set_verbosity_error()
    where = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    print(f"Milliseconds on {where}, torch {torch.__version__}, transformers {transformers.__version__}")
    print_row("ranks", "work", "sharded", "plain", "DTensor", "plain/ours", "DTensor/ours")
    for ranks in args.ranks:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        with torch.no_grad():
            measure(args, ranks)
        dist.destroy_process_group()
        gc.collect()  # the models hold cycles, and the next ones need their memory


if __name__ == "__main__":
    main()
