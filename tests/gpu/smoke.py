"""Tries each main job once, on 2 ranks that share a GPU over NCCL, and prints a line for each.

Usage: python -m tests.gpu.smoke [--rehearse] [CHECK...]
With --rehearse, it runs on the CPU over an imitation of NCCL, and compiles without Inductor.
The ranks start once, and again only after a failure that has ended them.
"""

import argparse
import faulthandler
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch._inductor import cudagraph_trees

import sharded
from sharded.comm import group_of
from sharded.comm.graphs import graphs_of
from sharded.kernels import cuda_check, native, packed_gpu
from sharded.models.decoding.recording import Recording
from sharded.models.generation import compiled_decoding
from sharded.replay.graph import Graph
from sharded.replay.program import Program
from tests import strict_nccl
from tests.gpu.pools import start_gpu_ranks
from tests.models import quantised_files
from tests.models.models import NINE_HEADS, counting, padded_batch, reference_on_device, tiny, with_twin
from tests.oracle import assert_exact, assert_gradients_as_in_torch, assert_matches, pending, rank, shard, whole
from tests.ranks import device
from tests.training.runs import rows

SECONDS_FOR_A_CHECK = 100
CLOSE = {"rtol": 1e-3, "atol": 1e-3}
GREEDY = {"max_new_tokens": 6, "do_sample": False}
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def on_gpu():
    return device().type == "cuda"


def llama(**options):
    """One rank's heads straddle a KV group."""
    return with_twin(tiny(**NINE_HEADS | options))


@check
@torch.no_grad()
def compiled_before_any_eager_call(folder):
    """It comes first, so that whatever a process sets up at its first use is set up inside a graph's pool."""
    (model, reference), batch = llama(num_hidden_layers=1), padded_batch(2, 19) | {"use_cache": False}
    compiled = torch.compile(model, fullgraph=True, **{"mode": "reduce-overhead"} if on_gpu() else {"backend": "eager"})
    for _ in range(3):  # warming up, recording and replaying
        assert_matches(compiled(**batch).logits, reference(**batch).logits, **CLOSE)


@check
def transport(folder):
    with sharded.trace() as traced:
        assert_exact(shard(values := torch.arange(7.0), 0).full_tensor(), values)
    assert [event.transport for event in traced.events] == ["nccl"]
    if on_gpu():
        assert native.cuda, native.why_cuda_missing
        assert all(cuda_check.is_trusted(device(), dtype) for dtype in native.KERNEL_DTYPES)


@check
def ops_with_gradients(folder):
    mask = torch.rand(5, 7) < 0.3
    for function in [
        lambda x, y: F.gelu(x + y) / (2 + y.abs()) - x * y,
        lambda x, y: torch.bmm(x, y.transpose(1, 2)).softmax(-1),
        lambda x, y: F.layer_norm(x, (5, 7)) + F.rms_norm(y, (7,)),
        lambda x, y: x.masked_fill(mask, 0).type_as(y).transpose(0, 2).contiguous().view(7, 15),
        lambda x, y: torch.cat(x.chunk(2, 2)[::-1], 2).log_softmax(1) * y.sum(0),
        lambda x, y: F.linear(x, y[0]).mean(1),
    ]:
        for dim in range(3):
            assert_gradients_as_in_torch(function, [shard(each, dim) for each in torch.randn(2, 3, 5, 7)], **CLOSE)
    values, dropped = torch.randn(3, 5, 7), []
    for each in values, shard(values, 1):
        torch.manual_seed(1)
        dropped.append(F.dropout(each, 0.5))
    assert_matches(dropped[1], dropped[0])


@check
def fused_norm_with_gradients(folder):
    def add_norm(x, residual, weight):
        if isinstance(x, sharded.ShardedTensor):
            return sharded.add_rms_norm(x, residual, weight, 1e-5, gather=True)[0]
        return F.rms_norm(x + residual, (64,), weight, 1e-5)

    for tokens in 1, 33:
        assert_gradients_as_in_torch(
            add_norm, [pending(tokens, 64)[0], torch.randn(tokens, 64), torch.randn(64)], **CLOSE
        )


@check
def attention_by_token(folder):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    for heads in 4, 1:  # the ranks swap tokens for heads, and then have too few heads for that
        assert_gradients_as_in_torch(attend, [shard(each, 2) for each in torch.randn(3, 1, heads, 131, 32)], **CLOSE)
    if on_gpu():
        operands = torch.randn(3, 1, 1, 131, 64, dtype=torch.bfloat16)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            assert_matches(attend(*(shard(each, 2) for each in operands)), attend(*operands), rtol=2e-2, atol=2e-2)


@check
@torch.no_grad()
def saving_and_loading(folder):
    experts = {"num_local_experts": 5, "intermediate_size": 40}
    for name, options in ("llama", NINE_HEADS), ("mixtral", experts):
        (model, reference), batch = with_twin(tiny(name, **options)), padded_batch(2, 19)
        model.save_pretrained(folder / name)
        loaded = sharded.from_pretrained(folder / name)
        assert {each.device for each in loaded.parameters()} == {device()}
        assert_matches(loaded(**batch).logits, reference(**batch).logits, **CLOSE)


@check
def packed_weights(folder):
    """Torch's int4 and int8 products, and checkpoints that need no other library: fp8 layers and MXFP4 experts."""
    for kernel in (packed_gpu._int4_linear, packed_gpu._int8_linear) if on_gpu() else ():
        assert packed_gpu.is_trusted(kernel, device(), torch.bfloat16)
    for family, kind in ("mixtral", "fp8"), ("gpt_oss", "mxfp4"):
        if rank() == 0:
            with torch.device("cpu"):
                quantised_files.write(folder / kind, family, kind)
        dist.barrier()
        torch.manual_seed(0)
        model = sharded.from_pretrained(folder / kind / "packed")
        reference, batch = reference_on_device(folder / kind / "plain"), padded_batch(2, 19)
        assert_matches(model(**batch).logits, reference(**batch).logits, **CLOSE)
        options = {"max_new_tokens": 14, "do_sample": False}
        assert_exact(model.generate(**batch, **options), reference.generate(**batch, **options))
        assert sharded.describe(model).startswith("Decoding is replayed."), sharded.describe(model)
        model.save_pretrained(folder / kind / "saved")


@check
def generating(folder):
    (model, reference), batch = llama(), padded_batch(2, 19)
    for options in {}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}:
        assert_exact(*(each.generate(**batch, **GREEDY, **options) for each in (model, reference)))
    ids = batch["input_ids"][:1]
    streamed = torch.cat(list(sharded.stream(model, ids, **GREEDY)))
    assert_exact(streamed, reference.generate(ids, **GREEDY)[0, 19:].cpu())
    torch.manual_seed(0)
    expected = reference.generate(ids, max_new_tokens=6, do_sample=True)
    torch.manual_seed(rank())
    assert_exact(model.generate(ids, max_new_tokens=6, do_sample=True), expected)


@check
def replayed_generating(folder):
    """With experts, in half precision, past a sliding window, and when one rank's capture fails."""
    batch, options = padded_batch(2, 5), {"max_new_tokens": 14, "do_sample": False}
    experts = {"num_local_experts": 5, "intermediate_size": 40, "experts_implementation": "batched_mm"}
    for plain in tiny(**NINE_HEADS), tiny("mistral", sliding_window=9), tiny("mixtral", **experts):
        model, reference = with_twin(plain)
        with counting(Graph if on_gpu() else Recording, "run") as runs:
            for _ in range(2):
                assert_exact(model.generate(**batch, **options), reference.generate(**batch, **options))
        assert len(runs) > 16, sharded.describe(model)
    ids = batch["input_ids"][:1]
    assert_exact(
        torch.cat(list(sharded.stream(model, ids, **options))), reference.generate(ids, **options)[0, 5:].cpu()
    )
    del experts["experts_implementation"]  # the default's kernel may wait for the GPU, and then can't be captured
    for plain in tiny(**NINE_HEADS).bfloat16(), tiny("mixtral", **experts), tiny("mixtral", **experts).bfloat16():
        sharded.parallelize(plain).generate(**batch, max_new_tokens=8, do_sample=True)
        assert sharded.describe(plain).startswith("Decoding is replayed."), sharded.describe(plain)
    if on_gpu():
        (model, reference), run = llama(), Program.run

        def run_and_spoil_a_capture(program):
            run(program)
            if rank() == 1 and torch.cuda.is_current_stream_capturing():
                program.outputs[0].sum().item()

        with mock.patch.object(Program, "run", run_and_spoil_a_capture), counting(Graph, "run") as runs:
            assert_exact(model.generate(**batch, **options), reference.generate(**batch, **options))
        assert not runs and sharded.describe(model).startswith("Decoding is replayed.")
        assert torch.randn(3).isfinite().all()  # a capture that was left open would refuse to draw


@check
def training_step(folder):
    (model, reference), ids = llama(), padded_batch(2, 19)["input_ids"]
    for each in model.train(), reference.train():
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)
        each(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0)
        optimizer.step()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(found.grad, expected.grad, **CLOSE)
        assert_matches(found, expected, **CLOSE)


@check
def trainer_and_resuming(folder):
    def losses(model, name, resume=None):
        settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-3, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(folder / name), per_device_train_batch_size=4, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows())
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume and str(folder / resume))
        return torch.tensor([each["loss"] for each in trainer.state.log_history[:4]])

    (model, reference), (resumed, _) = llama(), llama()
    with torch.device("cpu"):  # as a data loader needs
        expected = losses(reference, f"plain-{rank()}")
        assert_matches(losses(model, "split"), expected, **CLOSE)
        assert_matches(losses(resumed, "resumed", "split/checkpoint-2"), expected, **CLOSE)


@check
def ranks_that_differ(folder):
    """Each error is an ordinary one, after which the group and the GPU go on."""
    (model, reference), ids, x = llama(), padded_batch(2, 19)["input_ids"], shard(torch.ones(6, 40000), 0)
    for attempt in [
        lambda: model(ids + rank()),
        lambda: model.generate(ids + rank(), **GREEDY),
        lambda: (x * torch.full([40000], 1.0 + rank())).sum(),
        lambda: x.sum(0) if rank() else x.sum(),
    ]:
        with pytest.raises(sharded.CollectiveError, match=r"differs between ranks|ranks disagree"):
            attempt()
            group_of(None).settle("a check", waits=True)
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


@check
def half_precision_sums(folder):
    x, weight = torch.tensor([[300.0, -300.0]] * 8, dtype=torch.float16), torch.full((2, 8), 300, dtype=torch.float16)
    assert_exact(shard(x, 1) @ weight, x @ weight)


@check
def backward_over_two_devices(folder):
    values = torch.randn(4, 6, device="cpu")
    leaves = [shard(values.to(each), 1).requires_grad_() for each in ("cpu", device())]
    sum(whole(each.softmax(1).square().sum()).cpu() for each in leaves).backward()
    values.requires_grad_().softmax(1).square().sum().backward()
    for each in leaves:
        assert_matches(each.grad.full_tensor().cpu(), values.grad, **CLOSE)


@check
def compiled_generating(folder):
    (model, reference), compiling = (
        llama(num_hidden_layers=1),
        {} if on_gpu() else {"backend": "aot_eager", "mode": None},
    )
    options, ids = GREEDY | compiled_decoding(fullgraph=True, **compiling), padded_batch(1, 7)["input_ids"]
    expected, spare = reference.generate(ids, **GREEDY), []
    torch._dynamo.utils.counters.clear()
    for _ in range(3):
        assert_exact(model.generate(ids, **options), expected)
        spare.append(torch.empty(100 * rank()))  # so that the ranks' allocators differ
    for _ in range(2):  # each in a thread of its own
        assert_exact(torch.cat(list(sharded.stream(model, ids, **options))), expected[0, 7:].cpu())
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"], counters
    if on_gpu():
        with graphs_of(group_of(None)):
            assert list(cudagraph_trees.get_container(device().index).tree_manager.get_roots()), "nothing was recorded"


class OwnLinear(nn.Linear):
    """A user's class is tried in a forked process."""


@check
def compiled_training_with_no_plan(folder):
    layers = nn.Embedding(11, 8), nn.LayerNorm(8), OwnLinear(8, 32), nn.GELU(), nn.Linear(32, 8), nn.LayerNorm(8)
    (model, reference), ids = with_twin(nn.Sequential(*layers)), torch.randint(11, (2, 19))
    assert isinstance(model[2].weight, sharded.ShardedTensor)
    for each in torch.compile(model, fullgraph=True, backend="inductor" if on_gpu() else "aot_eager"), reference:
        each(ids).sin().sum().backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(found.grad, expected.grad, **CLOSE)


@check
def shutting_down(folder):
    """It hangs if a CUDA graph outlives its group."""
    dist.barrier()
    dist.destroy_process_group()


def run_check(name, folder):
    faulthandler.dump_traceback_later(SECONDS_FOR_A_CHECK, exit=True)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    try:
        is_on_gpu = on_gpu()
        with device() if is_on_gpu else nullcontext():
            CHECKS[name](Path(folder))
        if is_on_gpu:
            torch.cuda.synchronize()  # so that a failed kernel fails its own check
    finally:
        faulthandler.cancel_dump_traceback_later()


def start_ranks(rehearses):
    timeout = timedelta(seconds=SECONDS_FOR_A_CHECK)
    if not rehearses:
        return start_gpu_ranks(2, timeout=timeout)
    pool = sharded.Pool(2, device="cpu", timeout=timeout)
    pool.run(strict_nccl.install)
    return pool


def run_all(names, rehearses, run=run_check):
    """Returns how many failed."""
    failures, pool = 0, None
    with tempfile.TemporaryDirectory() as folder, ExitStack() as pools:
        for name in names:
            start, verdict = time.monotonic(), "passed"
            try:
                if pool is None or not pool._stop.alive:
                    pool = pools.enter_context(start_ranks(rehearses))
                pool.run(run, name, folder)
            except Exception as error:
                traceback.print_exc()
                failures, verdict = (
                    failures + 1,
                    f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}",
                )
            print(f"{name} ({time.monotonic() - start:.0f} s): {verdict}", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)}; by default all")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)!r}")
    return 1 if run_all([name for name in CHECKS if name in args.checks or not args.checks], args.rehearse) else 0


if __name__ == "__main__":
    sys.exit(main())
