"""Say which kernels and transports are active, and which features are refused, and why."""

import argparse
import importlib
import logging
from importlib import metadata

import torch

from sharded.comm.transports import shared_file
from sharded.integrations.table import TABLE
from sharded.kernels import cuda_check, native
from sharded.launch.cores import available_cores
from sharded.launch.joining import why_too_few_gpus, why_unusable

_NOT_INSTALLED = "not installed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return _NOT_INSTALLED


def cpu_kernels() -> str:
    """Says which kernels CPU tensors get."""
    if native.cpu is None:
        return f"pure torch, because {native.why_missing}"
    count = torch.get_num_threads()
    if not native.cpu.THREADED:
        threads = "one thread (built without OpenMP)"
    elif count > 1:
        threads = f"up to {count} threads"
    else:
        threads = "one thread"
    return f"native ({native.cpu.instruction_set()}), {threads}"


def cuda_kernels(gpu: torch.device | None) -> str:
    """Says which kernels CUDA tensors get, after trying ours on `gpu`."""
    if native.cuda is None:
        return f"pure torch, because {native.why_cuda_missing}"
    major, minor = divmod(native.cuda.RUNTIME_VERSION // 10, 100)
    built = f"built with CUDA {major}.{minor}"
    if gpu is None:
        return f"{built}, but there is no usable GPU"
    for dtype in native.KERNEL_DTYPES:
        if failure := cuda_check.first_failure(gpu, dtype):
            return f"{built}, but pure torch is used, because {failure}"
    return f"fused, {built}; they match torch on {torch.cuda.get_device_name(gpu)}"


def _gpus() -> tuple[int, str]:
    """The number of GPUs that ranks can use, and a description.

    Rank r takes GPU r, so those after a faulty one don't count.
    """
    usable = 0
    obstacle = why_too_few_gpus(1)
    while not obstacle and usable < torch.cuda.device_count():
        obstacle = why_unusable(usable)
        if not obstacle:
            usable += 1
    if not usable:
        return 0, f"none that ranks can use, so they run on the CPU: {obstacle}"
    if obstacle:
        return usable, f"{usable}, over NCCL; {obstacle}"
    return usable, f"{usable}, over NCCL"


def _cpu_transport() -> str:
    if obstacle := shared_file.why_unavailable():
        return f"Gloo, because {obstacle}"
    return "shared memory on one host, else Gloo"


def _refusals() -> list[str]:
    """Of the packages that are installed. It imports them."""
    for name in "torchao", "torch.utils._pytree", "diffusers.quantizers":  # they complain of what nobody asked for
        logging.getLogger(name).setLevel(logging.ERROR)
    refusals = []
    for package in dict.fromkeys(each.package for each in TABLE):
        if _version(package) == _NOT_INSTALLED:
            continue
        try:
            importlib.import_module(package)
            refusals += [each.refusal() for each in TABLE if each.package == package]
        except Exception as error:  # this command is what users run on a broken install
            refusals.append(f"all of {package} {_version(package)}, which fails to import: {error!r}")
    return list(filter(None, refusals))


def run(args: argparse.Namespace) -> int:
    cpu_transport = _cpu_transport()
    usable, gpus = _gpus()
    rows = {
        "torch-sharded": _version("torch-sharded"),
        "torch": torch.__version__,
        **{name: _version(name) for name in ("transformers", "diffusers", "peft", "torchao")},
        "CPU cores": str(available_cores()),
        "CPU kernels": cpu_kernels(),
        "CPU transport": cpu_transport,
        "CUDA kernels": cuda_kernels(torch.device("cuda", 0) if usable else None),
        "GPUs": gpus,
        "Refused": ("\n" + " " * 15).join(_refusals()) or "nothing",
    }
    for name, value in rows.items():
        print(f"{name + ':':15}{value}")
    return 0
