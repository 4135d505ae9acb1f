"""Builds the CUDA extension's own source for the CPU, and puts it where the library expects the real one."""

import ctypes
import importlib.util
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from sharded import compat
from sharded.kernels import cuda, cuda_check, native
from tests.gpu.toolkit import ROOT, include_flags, run, tool

HERE = Path(__file__).parent
STREAM = 0x5EED


class State(ctypes.Structure):
    """As in runtime.cpp. Tests set the first two, and those after `launches` describe the last launch."""

    _names = "shared_limit launch_error launches stream kernel blocks block_rows loaded_bytes widest_load"
    _fields_ = tuple((name, ctypes.c_int64) for name in _names.split())


def build(folder, flags=("-O1",), edit=None):
    """Returns the extension's path. `edit` is (old, new): a fault to put into a copy of the kernel."""
    source = shutil.copytree(ROOT / "sharded/csrc", folder / "csrc") / "cuda"
    if edit:
        text = (source / "norm.cu").read_text()
        assert text.count(edit[0]) == 1
        (source / "norm.cu").write_text(text.replace(*edit))
    compiler = [tool("g++"), "-std=c++17", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Werror", "-Wno-unknown-pragmas"]
    compiler += [*include_flags(), "-I", source, "-I", sysconfig.get_path("include"), "-c"]
    as_cpp = [*flags, "-include", HERE / "device.h", "-x", "c++"]
    units = {
        folder / "norm.o": [*as_cpp, source / "norm.cu"],
        folder / "backward.o": [*as_cpp, "-DcudaLaunchKernelExC=launch_backward", source / "norm_backward.cu"],
        folder / "module.o": [source / "module.cpp"],
        folder / "runtime.o": ["-O1", "-fcf-protection=none", HERE / "runtime.cpp"],
    }
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda unit: run(*compiler, *units[unit], "-o", unit), units))
    # Symbolic binding, or a CUDA runtime that torch has loaded would answer in place of ours.
    run(tool("g++"), "-shared", "-Wl,-Bsymbolic", *flags, *units, "-o", folder / "_cuda.so")
    return folder / "_cuda.so"


def load(path):
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_cuda", path))


@contextmanager
def posing_as_gpu(path, trusted=True):
    """CPU tensors take the library's CUDA path, into the extension at `path`. `trusted` skips the first-use check."""
    verdicts = {(torch.device("cpu"), dtype): True for dtype in native.KERNEL_DTYPES if trusted}
    with (
        mock.patch.multiple(native, cuda=load(path), cpu=None),
        mock.patch.object(cuda, "is_on_gpu", lambda tensor: tensor.is_cpu),
        mock.patch.object(compat, "current_cuda_stream", lambda index: STREAM),
        mock.patch.multiple(cuda_check, is_capturing=lambda device: False, _verdicts=verdicts, _failed_devices=set()),
    ):
        yield


@contextmanager
def emulating(path, trusted=True):
    """As `posing_as_gpu`, for a build from `build`. Yields the emulator's state."""
    state = State.in_dll(ctypes.CDLL(str(path)), "emulator_state")
    settings = state.shared_limit, state.launch_error
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tensors this small, idle threads only take the emulator's core
    try:
        with posing_as_gpu(path, trusted):
            yield state
    finally:
        state.shared_limit, state.launch_error = settings
        torch.set_num_threads(threads)
