"""What only a GPU can show."""

import pytest
import torch
import torch.nn.functional as F

from sharded import add_layer_norm, add_rms_norm
from sharded.kernels import cuda_check
from sharded.kernels.norm import Norm, add_norm
from tests.gpu.checks import check_whole, in_fp64, in_halves, launches
from tests.gpu.toolkit import needs_gpu

pytestmark = [needs_gpu, pytest.mark.parametrize("gpu", ["real"], indirect=True), pytest.mark.usefixtures("gpu")]


def layer_norm(hidden):
    return Norm(True, (hidden,), None, None, 1e-5)


@pytest.mark.parametrize("hidden", [111, 4096, 131072])
def test_a_graph_captures_every_stage(hidden):
    (x, residual), norm, graph = torch.randn(2, 4, hidden), layer_norm(hidden), torch.cuda.CUDAGraph()
    with launches(5), torch.cuda.graph(graph):
        normed, total = add_norm(x, residual, norm)
        halves = in_halves(total, norm, [16, hidden - 16])
    x.normal_()
    graph.replay()
    for found in normed, halves:
        torch.testing.assert_close(found, in_fp64(x + residual, norm))


def test_a_first_use_during_capture_takes_the_reference(monkeypatch):
    monkeypatch.setattr(cuda_check, "_verdicts", {})
    x, graph = torch.randn(4, 64), torch.cuda.CUDAGraph()
    with launches(0), torch.cuda.graph(graph):
        normed, _ = add_norm(x, None, layer_norm(64))
    graph.replay()
    torch.testing.assert_close(normed, in_fp64(x, layer_norm(64)))


def test_it_runs_in_order_on_the_current_stream_and_does_not_wait():
    x, stream = torch.zeros(4, 64), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        add_rms_norm(x.fill_(0), None, None, 1e-5)  # loading a kernel or a first allocation may wait
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), launches(1):
        torch.cuda._sleep(10**9)
        normed, _ = add_rms_norm(x.fill_(3), None, None, 1e-5)
    assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(normed, torch.ones(4, 64))


@pytest.mark.parametrize("shape", [(1, 4096), (64, 1024), (2048, 4096), (3, 111)], ids=str)
def test_kernels_that_overlap_see_all_that_the_one_before_wrote(shape):
    """Each norm reads its predecessor's results, as weight too, and writes to memory that the one before that read."""
    start, graph = torch.randn(shape).bfloat16(), torch.cuda.CUDAGraph()

    def chain(wait):
        x, residual = start, start.flip(1)
        for step in range(200):
            x, residual = add_rms_norm(x, residual, x[-1] if step % 2 else start[0], 1e-5)
            if step % 7 == 0:
                residual.clamp_(-2, 2)
            wait()
        return x, residual

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        torch.cuda._sleep(10**7)  # so that the eager launches queue up too
        torch.testing.assert_close((replayed, chain(lambda: None)), (expected, expected), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_tensor_on_another_gpu():
    x = torch.randn(4, 64, device="cuda:1")
    assert cuda_check.is_trusted(x.device, x.dtype)
    check_whole(x, x, layer_norm(64))
    assert torch.cuda.current_device() == 0


def test_outputs_beyond_32_bit_offsets():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("this needs 10 GiB on the GPU")
    row = torch.randn(1, 8192).bfloat16()
    x = row.expand(2**18 + 1, -1)
    with launches(1):
        normed, total = add_norm(x, x, layer_norm(8192))
    assert torch.equal(total[-1:], row + row)
    torch.testing.assert_close(normed[-1:], in_fp64(row + row, layer_norm(8192)))


def test_autocast_gives_torchs_dtype():
    x = torch.randn(4, 64).half()
    with torch.autocast("cuda"):
        torch.testing.assert_close(add_layer_norm(x, None, None, None, 1e-5)[0], F.layer_norm(x, (64,)))
