"""Builds the optional native extension. The package's metadata is in setup.cfg."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

EXTENSIONS = {
    "cpu": Extension(
        "sharded.kernels._cpu",
        sources=sorted(glob("sharded/csrc/*.cpp")),
        depends=sorted(glob("sharded/csrc/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        # Without contraction, the AVX2 and portable kernels give the same bits.
        extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"],
        py_limited_api=True,
    ),
}

required = {name.strip().lower() for name in os.environ.get("SHARDED_BUILD", "").split(",")} - {""}
if unknown := required - EXTENSIONS.keys():
    raise SystemExit(f"SHARDED_BUILD names {sorted(unknown)}, but the extensions are {sorted(EXTENSIONS)}")
for name, extension in EXTENSIONS.items():
    extension.optional = name not in required


class BuildWithOpenMP(build_ext):
    def build_extension(self, extension: Extension) -> None:
        compile_args = extension.extra_compile_args
        extension.extra_compile_args, extension.extra_link_args = [*compile_args, "-fopenmp"], ["-fopenmp"]
        try:
            super().build_extension(extension)
        except CCompilerError:
            self.warn("building with OpenMP failed; trying single-threaded kernels")
            extension.extra_compile_args, extension.extra_link_args = compile_args, []
            super().build_extension(extension)


setup(ext_modules=list(EXTENSIONS.values()), cmdclass={"build_ext": BuildWithOpenMP})
