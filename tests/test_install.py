"""Building the package where there is no compiler."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def build(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "sharded", source / "sharded", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in "setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)

    def run(required, **settings):
        environment = os.environ | {"CC": "no-such-compiler", "CXX": "no-such-compiler", "SHARDED_BUILD": required}
        environment |= {"CUDA_HOME": str(tmp_path / "cuda"), **settings}
        command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.slow
def test_it_installs_and_runs_on_pure_torch(build, tmp_path):
    assert build("").returncode == 0
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert (tmp_path / "site/sharded/py.typed").exists()

    def run(*arguments):
        # Without `site`, an editable install can't supply the extension.
        path = os.pathsep.join([str(tmp_path / "site"), *(each for each in sys.path if each.endswith("-packages"))])
        environment = os.environ | {"PYTHONPATH": path, "SHARDED_KERNELS": ""}
        return subprocess.check_output(
            [sys.executable, "-S", *arguments], cwd=tmp_path, env=environment, text=True, timeout=120
        )

    assert "pure torch, because the CPU extension was not built" in run("-m", "sharded", "info")
    assert "matches torch: True" in run(ROOT / "examples/quickstart.py")


def test_a_required_extension_must_build(build):
    result = build("cpu")
    assert result.returncode != 0 and "no-such-compiler" in result.stdout + result.stderr


@pytest.mark.slow
def test_required_cuda_kernels_need_nvcc(build):
    result = build("cuda")
    assert result.returncode != 0 and "the CUDA extension needs nvcc" in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("cuda_version", [None, "12.8"])
def test_nvcc_is_tried_only_for_a_cuda_torch_and_may_fail(build, tmp_path, cuda_version):
    nvcc, version = tmp_path / "cuda/bin/nvcc", tmp_path / "site/torch/version.py"
    for path, text in (nvcc, '#!/bin/sh\ntouch "$0.ran"\nexit 1'), (version, f"cuda: Optional[str] = {cuda_version!r}"):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    nvcc.chmod(0o755)
    assert build("", PYTHONPATH=str(tmp_path / "site")).returncode == 0
    assert nvcc.with_suffix(".ran").exists() == bool(cuda_version)
