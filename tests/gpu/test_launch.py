"""How the kernels are launched, and the check before their first use, as the emulator sees them."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from sharded import add_rms_norm
from sharded.kernels import cuda, cuda_check, native
from sharded.kernels.norm import Norm, add_norm
from tests.gpu import emulator
from tests.gpu.checks import DTYPES, KERNELS_A_DTYPE, check_size, check_whole, in_fp64, launches, unfit_buffers

INSUFFICIENT_DRIVER = 35


def layer_norm(hidden):
    return Norm(True, (hidden,), None, None, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "hidden"),
    [
        (torch.float32, 111),
        (torch.bfloat16, 8192),
        (torch.float16, 20001),
        (torch.float32, 65536),
        (torch.bfloat16, 131072),
    ],
    ids=str,
)
def test_each_input_is_read_once(emulated, dtype, hidden):
    x = torch.randn(2, hidden).to(dtype)
    for inputs, residual in (1, None), (2, x):
        check_whole(x, residual, layer_norm(hidden))
        assert emulated.loaded_bytes == inputs * x.nbytes


def test_what_fits_neither_registers_nor_shared_memory_is_read_again(emulated):
    emulated.shared_limit = 48 * 1024
    check_size(2, 32776, torch.float32)
    x = torch.randn(1, 32776)
    check_whole(x, None, layer_norm(32776)._replace(centered=False))
    assert x.nbytes < emulated.loaded_bytes <= 2 * x.nbytes - emulated.shared_limit


def test_accesses_are_16_bytes_where_pointers_and_strides_allow(emulated):
    buffer = torch.randn(4, 64).bfloat16()
    for x, width in (buffer, 16), (buffer[:, 8:24], 16), (buffer[:, 1:17], 2), (buffer[:, :15], 2):
        with mock.patch.object(cuda, "dense", wraps=cuda.dense) as dense:
            check_whole(x, None, layer_norm(x.shape[1]))
        assert emulated.widest_load == width and (x is buffer or not dense.called)


def test_small_rows_share_a_block_and_no_rows_launch_nothing(emulated):
    check_whole(torch.randn(33, 128).bfloat16(), None, layer_norm(128))
    assert (emulated.blocks, emulated.block_rows) == (5, 8)
    before = emulated.launches
    check_whole(torch.randn(0, 128), None, layer_norm(128))
    assert emulated.launches == before


def test_more_than_65535_blocks(emulated):
    """Every block costs the emulator 128 fibers, so they get the least work that there is."""
    x = torch.ones(1, 1).expand(65537 * 128, 1)
    with launches(1):
        statistics = cuda.row_statistics(x, layer_norm(1)._replace(centered=False))
    assert emulated.blocks == 65537 and statistics.eq(1).all()


def test_it_launches_on_the_tensors_device_and_current_stream(emulated):
    seen = []

    @contextmanager
    def device_guard(index):
        before = emulated.launches
        yield
        seen.append((index, emulated.launches - before, emulated.stream))

    with (
        mock.patch.object(torch.Tensor, "get_device", lambda tensor: 3),
        mock.patch("torch.cuda.device", device_guard),
        mock.patch("sharded.compat.current_cuda_stream", lambda index: 2**40 + index),
    ):
        add_norm(torch.randn(2, 8), None, layer_norm(8))
    assert seen == [(3, 1, 2**40 + 3)]


def test_a_failed_launch_raises(emulated):
    emulated.launch_error = 1
    with pytest.raises(RuntimeError, match="the norm kernel did not launch: invalid launch"):
        add_norm(torch.randn(2, 8), None, layer_norm(8))


@pytest.fixture
def unchecked(emulator_path):
    with emulator.emulating(emulator_path, trusted=False) as state, warnings.catch_warnings():
        warnings.simplefilter("error")
        yield state


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_first_use_checks_every_kernel_and_draws_no_random_number(unchecked, dtype):
    x, kernels, launch = torch.randn(2, 8).to(dtype), set(), native.cuda.launch
    random_state = torch.get_rng_state()
    with mock.patch.object(native.cuda, "launch", lambda *args: (launch(*args), kernels.add(unchecked.kernel))):
        add_rms_norm(x, x, None, 1e-5)
    assert len(kernels) == KERNELS_A_DTYPE
    assert torch.equal(torch.get_rng_state(), random_state)
    check_whole(x, x, layer_norm(8))


def test_a_graph_capture_gets_the_reference_until_the_check_has_run(unchecked):
    x, capturing = torch.randn(2, 8), mock.patch.object(cuda_check, "is_capturing", return_value=True)
    with capturing, launches(0):
        torch.testing.assert_close(add_norm(x, None, layer_norm(8))[0], in_fp64(x, layer_norm(8)))
    add_norm(x, None, layer_norm(8))
    with capturing:
        check_whole(x, None, layer_norm(8))


def assert_falls_back(reason):
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        for dtype in DTYPES * 2:
            x = torch.randn(2, 2000).to(dtype)
            torch.testing.assert_close(add_norm(x, None, layer_norm(2000))[0], in_fp64(x, layer_norm(2000)))
    assert len(warned) == 1


def test_an_old_driver_warns_once_and_the_reference_runs(unchecked):
    unchecked.launch_error = INSUFFICIENT_DRIVER
    assert_falls_back("driver version is insufficient")


@pytest.mark.slow
def test_a_wrong_kernel_warns_once_and_the_reference_runs(tmp_path):
    """This also shows that the emulator's NaNs expose a missing barrier, without a sanitizer."""
    path = emulator.build(tmp_path, ["-O0"], edit=("__syncthreads();", ""))
    with emulator.emulating(path, trusted=False):
        assert cuda.add_norm(torch.randn(1, 2000), None, layer_norm(2000))[0].isnan().any()
        assert_falls_back("differs from torch's")


def test_buffers_that_dont_fit_are_refused_before_any_launch(emulated):
    x, norm = torch.randn(4, 8), layer_norm(8)
    with launches(0):
        for out in unfit_buffers(x):
            with pytest.raises(RuntimeError, match=r"a kernel needs 32 contiguous elements of torch.float32 on cpu"):
                add_norm(x, None, norm, out)
        for statistics in unfit_buffers(torch.ones(2, 2, 4))[:3]:
            with pytest.raises(RuntimeError, match="a kernel needs 16 contiguous"):
                cuda.apply_statistics(x, statistics, [8, 8], norm)
        with pytest.raises(RuntimeError, match=r"got a residual of \[3, 8\]"):
            add_norm(x, x[:3], norm)
