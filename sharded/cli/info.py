"""Say which kernels and transports are active, and why."""

import argparse
from importlib import metadata

import torch
import torch.distributed as dist

from sharded.comm import segment
from sharded.kernels import cuda_check, native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cpu_kernels() -> str:
    if native.cpu is None:
        return f"pure torch, because {native.why_missing}"
    threads = f"up to {torch.get_num_threads()} threads" if native.cpu.THREADED else "one thread (built without OpenMP)"
    return f"native ({native.cpu.instruction_set()}), {threads}"


def _cuda_kernels() -> str:
    if native.cuda is None:
        return f"pure torch, because {native.why_cuda_missing}"
    built = "built with CUDA {}.{}".format(*divmod(native.cuda.RUNTIME_VERSION // 10, 100))
    if not torch.cuda.is_available():
        return f"{built}, but torch sees no GPU"
    device = torch.device("cuda", torch.cuda.current_device())
    for dtype in native.KERNEL_DTYPES:
        if failure := cuda_check.first_failure(device, dtype):
            return f"{built}, but pure torch is used, because {failure}"
    return f"{built}, and they match torch on {torch.cuda.get_device_name(device)}"


def run(args: argparse.Namespace) -> int:
    no_shared_memory = segment.why_unavailable()
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    rows = {
        "torch-sharded": _version("torch-sharded"),
        "torch": torch.__version__,
        "transformers": _version("transformers"),
        "CPU kernels": _cpu_kernels(),
        "CPU transport": f"Gloo, because {no_shared_memory}"
        if no_shared_memory
        else "shared memory on one host, else Gloo",
        "CUDA kernels": _cuda_kernels(),
        "GPUs": f"{gpus}, over NCCL" if gpus else "none that NCCL can use",
    }
    for name, value in rows.items():
        print(f"{name + ':':15}{value}")
    return 0
