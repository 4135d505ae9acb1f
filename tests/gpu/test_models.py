"""Whole models on GPUs, over NCCL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import transformers

from sharded import ChunkShardingSpec, from_pretrained, shard_tensor, trace
from tests.gpu.checks import launches
from tests.gpu.pools import start_gpu_ranks
from tests.gpu.toolkit import needs_gpu
from tests.models.models import CLOSE, FAMILIES, tiny, with_twin
from tests.oracle import assert_exact, assert_matches, even, rank, world
from tests.ranks import device, on_gpus, pool_of

SIZES = 1, 2, 3


@on_gpus(*SIZES)
def test_sampling_in_a_thread_gives_one_process_text():
    (model, reference), ids = with_twin(tiny()), torch.randint(2, 101, (1, 5))
    options = {"max_new_tokens": 6, "do_sample": True}
    torch.manual_seed(0)
    expected = reference.generate(ids, **options)
    torch.manual_seed(rank())
    with ThreadPoolExecutor() as threads:
        assert_exact(threads.submit(model.generate, ids, **options).result(), expected)


def call_with_a_token_for_each_rank():
    torch.manual_seed(0)
    with device():
        with_twin(tiny())[0](torch.tensor([[5, rank()]]))
    torch.cuda.synchronize()


@needs_gpu
def test_different_ids_fail_an_assertion_that_names_them(capfd):
    with start_gpu_ranks(2) as pool, pytest.raises(RuntimeError):
        pool.run(call_with_a_token_for_each_rank)
    assert "input_ids differs between the ranks" in "".join(capfd.readouterr())


def decoded_from_a_graph(model, ids, steps):
    cache = transformers.StaticCache(model.config, max_cache_len=64)
    token, position = model(ids, past_key_values=cache).logits[:, -1:].argmax(-1), ids.new_full((1, 1), ids.shape[1])

    def step():
        logits = model(token, position_ids=position, past_key_values=cache).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    step()  # NCCL's first collective can't be captured
    graph, replays = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        logits = step()
    for _ in range(steps):
        graph.replay()
        replays.append(logits.clone())
    torch.cuda.synchronize()
    return torch.cat(replays)


@on_gpus(*SIZES)
def test_a_decode_step_replays_from_a_graph():
    (model, reference), ids = with_twin(FAMILIES["llama, 9 heads"]()), torch.randint(2, 101, (1, 20))
    with torch.no_grad():
        model(ids)  # the kernels' first use checks them
        with launches(3 * 5):  # five norms, in the prompt, the first step and the captured one
            found = decoded_from_a_graph(model, ids, 8)
        assert_matches(found, decoded_from_a_graph(reference, ids, 8), **CLOSE)


@on_gpus(*SIZES)
def test_a_bf16_model_keeps_the_fused_kernel_under_autocast():
    (model, _), ids = with_twin(tiny().bfloat16()), torch.randint(2, 101, (1, 20))
    model(ids)
    with torch.autocast("cuda", torch.bfloat16), launches(5):
        model(ids)


@on_gpus(2, 3)
def test_cpu_tensors_and_messages_need_no_gpu():
    values = torch.arange(7.0, device="cpu")
    with trace() as traced:
        assert_exact(shard_tensor(values, even(0)).full_tensor(), values)
        assert_exact(shard_tensor(values.cuda(), even(0)).full_tensor(), values.cuda())
    assert [event.transport for event in traced.events] == ["shm", "shm", "nccl", "nccl"]
    for source in values, values.cuda():
        assert_exact(shard_tensor(source.to("meta") if rank() else source, even(0)), source)
    with pytest.raises(ValueError, match="kind of device differs between ranks: cpu on rank 0, cuda on rank 1"):
        shard_tensor(values.cuda() if rank() else values, even(0))


@on_gpus(2)
def test_a_bare_cuda_placement_is_the_ranks_gpu():
    spec = ChunkShardingSpec(0, [f"rank:{number}/cuda" for number in range(world())])
    assert shard_tensor(torch.ones(3, device="cpu"), spec).device == device()


def load_on_each_kind_of_group(folder):
    reference, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.tensor([[3, 100, 50]])
    expected, gpu, cpu = reference(ids).logits, device(), torch.device("cpu")
    for backend, asked, where in [
        ("cpu:gloo,cuda:nccl", None, gpu),
        ("cpu:gloo,cuda:nccl", "cpu", cpu),
        ("nccl", None, gpu),
        ("nccl", "cpu", cpu),
        ("gloo", None, cpu),
        ("gloo", "cuda", gpu),
    ]:
        group = dist.new_group(backend=backend)
        model = from_pretrained(folder, process_group=group, device=asked)
        assert {each.device for each in (*model.parameters(), *model.buffers())} == {where}, (backend, asked)
        assert_matches(model(ids.to(where)).logits.cpu(), expected, **CLOSE)
        dist.destroy_process_group(group)


@needs_gpu
@pytest.mark.parametrize("world", SIZES)
def test_models_load_on_the_gpu_if_the_group_has_nccl(world, tmp_path):
    tiny().save_pretrained(tmp_path)
    pool_of(world, "cuda").run(load_on_each_kind_of_group, tmp_path)
