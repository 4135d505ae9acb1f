"""What nvcc makes of the kernels, read from the extension that setup.py builds."""

import os
import re
import sys
import warnings

import pytest
import torch

from sharded import add_rms_norm
from tests.gpu import emulator
from tests.gpu.checks import DTYPES, KERNELS_A_DTYPE
from tests.gpu.toolkit import ROOT, run, search_path, tool

ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]
FIRST_HALF, SECOND_HALF = "3", "4"  # of `Kind`

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    for name in "nvcc", "cuobjdump", "nvdisasm":
        tool(name)
    folder = tmp_path_factory.mktemp("build")
    environment = os.environ | {"SHARDED_BUILD": "cpu,cuda", "PATH": search_path()}
    run(
        sys.executable,
        "setup.py",
        "build_ext",
        "-j2",
        "-b",
        folder,
        "-t",
        folder / "objects",
        cwd=ROOT,
        env=environment,
    )
    (path,) = folder.glob("sharded/kernels/_cuda*.so")
    return path


def test_it_holds_code_for_each_architecture_and_ptx_for_later_ones(extension):
    assert set(re.findall(r"sm_\d+", run(tool("cuobjdump"), "--list-elf", extension))) == set(ARCHITECTURES)
    assert set(re.findall(r"sm_\d+", run(tool("cuobjdump"), "--list-ptx", extension))) == {ARCHITECTURES[-1]}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_accesses_are_128_bits_and_nothing_spills(extension, architecture):
    listing = run(tool("cuobjdump"), "--dump-sass", "--gpu-architecture", architecture, extension)
    kernels = dict(kernel.split("\n", 1) for kernel in listing.split("Function : ")[1:])
    assert len(kernels) == len(DTYPES) * (KERNELS_A_DTYPE + 1)
    for name, code in kernels.items():
        assert not re.search(r"\b(LDL|STL)\b", code), f"{name} uses local memory"
        if "norm_backward" in name:
            assert not re.search(r"\b(ATOM|RED)G?\b", code), f"{name} sums in no fixed order"
            continue
        if architecture != "sm_80":  # these kernels start early, and must wait for the one before them
            assert code.index("ACQBULK") < re.search(r"\b(LDG|STG)", code).start(), name
            assert not re.search(r"\bLDG\S*CONSTANT", code), name
        wide, held, kind = re.search(r"PackI\w+?Lb([01])ELi(\d+)EEELNS\w+?KindE(\d)", name).groups()
        if wide == "1":
            loads, stores = (re.findall(rf"\b{kind}\.E\S*", code) for kind in ("LDG", "STG"))
            assert sum(".128" in load for load in loads) >= int(held), name
            assert kind == FIRST_HALF or (stores and all(".128" in store for store in stores)), name
            # Only the statistics of a split row are single floats.
            assert kind == SECOND_HALF or all(".128" in load for load in loads), name


def test_it_needs_no_cuda_library_and_exports_none(extension):
    assert not re.search(r"NEEDED.*(cuda|torch)", run(tool("readelf"), "--dynamic", extension))
    exported = run(tool("nm"), "--dynamic", "--defined-only", extension)
    assert "PyInit__cuda" in exported and " cuda" not in exported


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_without_a_driver_it_warns_once_and_the_reference_runs(extension):
    x = torch.randn(2, 8)
    with emulator.posing_as_gpu(extension, trusted=False), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(add_rms_norm(x, None, None, 1e-5)[0], torch.rms_norm(x, [8], eps=1e-5))
    assert len(warned) == 1 and "did not launch" in str(warned[0].message)
