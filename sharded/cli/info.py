"""Say which kernels and transports are active, and why."""

import argparse
from importlib import metadata

import torch

from sharded.comm.transports import shared_file
from sharded.kernels import cuda_check, native
from sharded.launch.cores import available_cores
from sharded.launch.joining import why_too_few_gpus, why_unusable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def cpu_kernels() -> str:
    if native.cpu is None:
        return f"pure torch, because {native.why_missing}"
    count = torch.get_num_threads()
    threads = f"up to {count} threads" if count > 1 else "one thread"
    if not native.cpu.THREADED:
        threads = "one thread (built without OpenMP)"
    return f"native ({native.cpu.instruction_set()}), {threads}"


def cuda_kernels(gpu: torch.device | None) -> str:
    """Tries them on `gpu`."""
    if native.cuda is None:
        return f"pure torch, because {native.why_cuda_missing}"
    built = "built with CUDA {}.{}".format(*divmod(native.cuda.RUNTIME_VERSION // 10, 100))
    if gpu is None:
        return f"{built}, but there is no usable GPU"
    for dtype in native.KERNEL_DTYPES:
        if failure := cuda_check.first_failure(gpu, dtype):
            return f"{built}, but pure torch is used, because {failure}"
    return f"fused, {built}; they match torch on {torch.cuda.get_device_name(gpu)}"


def _gpus() -> tuple[int, str]:
    """How many ranks can have one, and that in words. Rank r takes GPU r, so those after a faulty one don't count."""
    usable, obstacle = 0, why_too_few_gpus(1)
    while not obstacle and usable < torch.cuda.device_count():
        if not (obstacle := why_unusable(usable)):
            usable += 1
    if not usable:
        return 0, f"none that ranks can use, so they run on the CPU: {obstacle}"
    return usable, f"{usable}, over NCCL" + (f"; {obstacle}" if obstacle else "")


def run(args: argparse.Namespace) -> int:
    no_shared_memory = shared_file.why_unavailable()
    usable, gpus = _gpus()
    rows = {
        "torch-sharded": _version("torch-sharded"),
        "torch": torch.__version__,
        "transformers": _version("transformers"),
        "CPU cores": str(available_cores()),
        "CPU kernels": cpu_kernels(),
        "CPU transport": f"Gloo, because {no_shared_memory}"
        if no_shared_memory
        else "shared memory on one host, else Gloo",
        "CUDA kernels": cuda_kernels(torch.device("cuda", 0) if usable else None),
        "GPUs": gpus,
    }
    for name, value in rows.items():
        print(f"{name + ':':15}{value}")
    return 0
