"""Builds the optional native extensions. The package's metadata is in setup.cfg."""

import ctypes.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError

LIMITED_API = ("Py_LIMITED_API", "0x030A0000")
GPU_ARCHITECTURES = (80, 90, 100)

EXTENSIONS = {
    "cpu": Extension(
        "sharded.kernels._cpu",
        sources=sorted(glob("sharded/csrc/*.cpp")),
        depends=sorted(glob("sharded/csrc/*.h")),
        define_macros=[LIMITED_API],
        # Without contraction, norms and sums give the same bits on each instruction set. Dispatch makes many calls into
        # Python, which are quicker without the PLT.
        extra_compile_args=[
            "-std=c++17",
            "-O3",
            "-g0",
            "-fno-plt",
            "-ffp-contract=off",
            "-fvisibility=hidden",
            "-Wno-psabi",
        ],
        py_limited_api=True,
    ),
    "cuda": Extension(
        "sharded.kernels._cuda",
        sources=["sharded/csrc/cuda/module.cpp", *sorted(glob("sharded/csrc/cuda/*.cu"))],
        depends=[*glob("sharded/csrc/*.h"), *glob("sharded/csrc/cuda/*"), "setup.py"],
        py_limited_api=True,
    ),
}


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=os.path.join(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def cuda_would_be_used() -> bool:
    """The installed torch decides, or without one, the driver. An isolated build can't import torch, so read it."""
    for folder in *sys.path, sysconfig.get_path("platlib"):
        version = Path(folder, "torch", "version.py")
        if version.is_file():
            return bool(re.search(r"""^cuda\b.*= *['"]""", version.read_text(), re.MULTILINE))
    return ctypes.util.find_library("cuda") is not None


class BuildExtensions(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if extension.name == EXTENSIONS["cuda"].name:
            return self.build_with_nvcc(extension)
        compile_args = extension.extra_compile_args
        extension.extra_compile_args, extension.extra_link_args = [*compile_args, "-fopenmp"], ["-fopenmp"]
        try:
            super().build_extension(extension)
        except CCompilerError:
            self.warn("building with OpenMP failed; trying single-threaded kernels")
            extension.extra_compile_args, extension.extra_link_args = compile_args, []
            super().build_extension(extension)

    def build_with_nvcc(self, extension: Extension) -> None:
        nvcc, target = find_nvcc(), Path(self.get_ext_fullpath(extension.name))
        if nvcc is None:
            raise CompileError("the CUDA extension needs nvcc: put it on PATH, or set CUDA_HOME")
        changed = max(map(os.path.getmtime, extension.depends))
        if not self.force and target.exists() and target.stat().st_mtime > changed:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
            numbers = [number for number in GPU_ARCHITECTURES if f"sm_{number}" in known]
            flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
            flags += [
                f"-gencode=arch=compute_{number},code=compute_{number}" for number in numbers[-1:]
            ]  # for newer GPUs
            flags += ["-std=c++17", "-O3", "--threads=0", "-shared", "-D{}={}".format(*LIMITED_API)]
            # The CUDA runtime is linked in and hidden, so that it need not be the version that torch uses.
            flags += ["-cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL"]
            flags += [f"-I{folder}" for folder in self.include_dirs]
            flags.append(f"-L{Path(nvcc).resolve().parent.parent / 'lib'}")  # nvcc from PyPI looks only in lib64
            subprocess.check_call([nvcc, *flags, *extension.sources, "-o", target])
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


required = {name.strip().lower() for name in os.environ.get("SHARDED_BUILD", "").split(",")} - {""}
if unknown := required - EXTENSIONS.keys():
    raise SystemExit(f"SHARDED_BUILD names {sorted(unknown)}, but the extensions are {sorted(EXTENSIONS)}")
for name, extension in EXTENSIONS.items():
    extension.optional = name not in required
builds_cuda = "cuda" in required or (find_nvcc() is not None and cuda_would_be_used())

setup(
    ext_modules=[extension for name, extension in EXTENSIONS.items() if name != "cuda" or builds_cuda],
    cmdclass={"build_ext": BuildExtensions},
)
