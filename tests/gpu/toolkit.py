"""Finds NVIDIA's tools. A test that lacks one is skipped, unless SHARDED_BUILD asks for CUDA."""

import os
import re
import shutil
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

import pytest

from sharded.launch.joining import why_too_few_gpus, why_unusable

ROOT = Path(__file__).parents[2]


@cache
def has_gpu():
    return not (why_too_few_gpus(1) or why_unusable(0))


# A string, which pytest evaluates: ranks import this too, and must not start the first GPU.
needs_gpu = pytest.mark.skipif("not has_gpu()", reason="there is no usable GPU; `sharded info` says why")


def search_path():
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    from_pypi = Path(sysconfig.get_path("platlib"), "nvidia").glob("cu*/bin")
    folders = [home, os.environ["PATH"]] if "CUDA_HOME" in os.environ else [os.environ["PATH"], home]  # as in setup.py
    return os.pathsep.join(map(str, [*folders, *from_pypi]))


def tool(name):
    path = shutil.which(name, path=search_path())
    if path is None and "cuda" in os.environ.get("SHARDED_BUILD", "").lower():
        pytest.fail(f"SHARDED_BUILD asks for CUDA, but there is no {name}")
    return path or pytest.skip(f"there is no {name}, so the CUDA kernels are not checked")


def run(*command, **options):
    """The command's output, with its errors."""
    options = {"env": os.environ | {"PATH": search_path()}, "timeout": 600} | options
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def include_flags():
    """Where nvcc finds CUDA's headers."""
    plan = run(tool("nvcc"), "--dryrun", "-c", "-x", "cu", os.devnull)
    folders = {folder for line in plan.splitlines() for folder in re.findall(r'(?:"-I|"-isystem" ")([^"]+)"', line)}
    return [flag for folder in sorted(folders) for flag in ("-isystem", folder)]
