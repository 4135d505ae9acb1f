"""What CUDA graphs need of a compiled model, checked without a GPU on the library's NCCL path."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor import config as inductor_config
from torch._inductor import cudagraph_trees

import sharded
from sharded.comm import group_of
from sharded.fx.library import COLLECTIVES, TWINS
from sharded.models.decoding.addresses import CacheAddresses
from sharded.models.generation import compiled_decoding
from sharded.nn.splits import even_split
from sharded.nn.traced import Traced
from tests.models.models import tiny, with_twin
from tests.models.test_compile import Recorder, one_layer
from tests.oracle import rank
from tests.ranks import GLOO, PURE_TORCH, on_cpus

GREEDY = {"max_new_tokens": 3, "do_sample": False}


class AsCudaGraphs(Recorder):
    """Runs `on_call` with a graph's inputs where Inductor would record or replay it."""

    def __init__(self, on_call):
        super().__init__()
        self._on_call = on_call

    def __call__(self, graph, inputs, **options):
        def run(*inputs):
            self._on_call(inputs)
            return graph(*inputs)

        return run


@on_cpus(PURE_TORCH)
def test_the_check_of_inputs_keeps_no_tensor_that_it_makes():
    """In a graph's first run, that tensor would lie in the graph's pool."""

    def tensors():
        gc.collect()
        return {id(each) for each in gc.get_objects() if type(each) is torch.Tensor}

    ids, before = torch.arange(5)[None], tensors()
    sharded.models.input_check._check_in_graph([ids], "input_ids", "a model", group_of(None).name, False, -1)
    deadline = time.monotonic() + 10
    while not tensors() <= before and time.monotonic() < deadline:
        time.sleep(0.01)  # Gloo's own thread drops its buffers a moment after the collective has ended
    assert tensors() <= before


@pytest.mark.slow
@on_cpus(PURE_TORCH)
def test_requests_in_new_threads_share_graphs_which_go_before_their_group():
    process_group, homes, order = dist.new_group(), [], []
    model, reference = with_twin(tiny(num_hidden_layers=1), process_group=process_group)
    backend = AsCudaGraphs(lambda inputs: homes.append(cudagraph_trees.get_container(0)))
    ids, options = torch.tensor([[5, 6, 7]]), GREEDY | compiled_decoding(backend=backend, mode=None, fullgraph=True)
    expected = reference.generate(ids, **GREEDY)
    for _ in range(2):  # the first compiles the step in a thread that then ends
        assert torch.cat(list(sharded.stream(model, ids, **options))).tolist() == expected[0, 3:].tolist()
    with ThreadPoolExecutor() as threads:
        assert torch.equal(threads.submit(model.generate, ids, **options).result(), expected)
    assert torch.equal(model.generate(ids, **options), expected)
    assert len(homes) == 8 and len(set(homes)) == 1 and cudagraph_trees.get_container(0) is not homes[0]

    homes[0].tree_manager = mock.Mock(shutdown=lambda: order.append(("graphs", process_group.group_name)))
    live = sharded.compat.live_process_groups()
    with mock.patch.object(torch.compiler, "reset", lambda: order.append(("code", process_group in live))):
        dist.barrier()
        dist.destroy_process_group(process_group)
    assert order == [("graphs", process_group.group_name), ("code", True)]


@pytest.mark.slow
@on_cpus(PURE_TORCH)
def test_all_ranks_record_a_step_together_or_replay_what_they_recorded_together():
    (model, reference), recordings, used = one_layer(), {}, []
    ids = torch.tensor([[5, 6, 7]])

    def record_or_replay(inputs):
        addresses = tuple(each.data_ptr() for each in inputs if getattr(each, "ndim", 0) == 4 and each.shape[-1] == 8)
        assert len(addresses) == 2
        used.append(recordings.setdefault(addresses, len(used)))

    options = GREEDY | compiled_decoding(backend=AsCudaGraphs(record_or_replay), mode=None, fullgraph=True)
    align = CacheAddresses.align

    def allocate_and_align(addresses, place, layers):
        """The new cache comes to lie where this rank's allocator is to have put it."""
        for name, room in zip(("keys", "values"), places[place], strict=True):
            tensor = getattr(layers[0], name)
            tensor.set_(room.copy_(tensor.untyped_storage()), 0, tensor.shape, tensor.stride())
        if hasattr(layers[0], "cumulative_length"):
            layers[0].cumulative_length.set_(lengths[place].copy_(layers[0].cumulative_length))
        align(addresses, layers)

    output = model.generate(ids, **GREEDY, cache_implementation="static", return_dict_in_generate=True)
    size = output.past_key_values.layers[0].keys.nbytes
    places = [[torch.UntypedStorage(size) for _ in range(2)] for _ in range(3)]
    lengths = [torch.tensor(0) for _ in range(3)]
    for place in 0, 0, rank(), rank(), 0, 1, 2 - rank():
        with mock.patch.object(CacheAddresses, "align", partialmethod(allocate_and_align, place)):
            assert torch.equal(model.generate(ids, **options), reference.generate(ids, **GREEDY))
    assert group_of(None).all_gather_json(used) == [used] * 3
    assert used[:4] == [0] * 4 and len(set(used)) > 1  # equal addresses are replayed


def is_captured(op):
    return torch.Tag.cudagraph_unsafe not in op.tags


def test_no_op_that_communicates_is_captured_unless_it_was_picked_for_that():
    public = [getattr(torch.ops.sharded, name).default for name in ("all_reduce", "reduce_scatter", "all_gather")]
    assert not any(map(is_captured, [*public, *COLLECTIVES])) and all(map(is_captured, TWINS.values()))
    assert is_captured(torch.ops.sharded.add_rms_norm.default)


@on_cpus(PURE_TORCH, GLOO)
@torch.no_grad()
def test_collectives_that_go_through_the_host_stay_out_of_graphs():
    """The meta device plays the GPU, which only the imitated NCCL reaches."""
    group, ops, partitioned = group_of(None), [], []

    def backend(graph, inputs):
        ops.extend(node.target for node in graph.graph.nodes if str(node.target).startswith("sharded."))
        partitioned.extend(inductor_config.custom_should_partition_ops)
        return lambda *inputs: [None]

    torch.compiler.reset()

    def layers(x):
        how = Traced(group, "a layer")
        return how.joined(how.summed(x).sin(), 0, even_split(group, 6))

    with inductor_config.patch(custom_should_partition_ops=[]):
        torch.compile(layers, backend=backend, fullgraph=True)(torch.empty(2, 4, device="meta"))
    has_nccl = group.connection.c10d.has_nccl
    assert [is_captured(op) for op in ops] == [has_nccl] * 2
    assert [op.name() in partitioned for op in ops] == [not has_nccl] * 2
