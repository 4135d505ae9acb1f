"""The programs in the README and in the page of concepts run as they are printed."""

import re

import pytest

from tests.commands import ROOT, python
from tests.ranks import on_ranks
from tests.test_docstrings import run_examples


def python_blocks(page):
    return re.findall(r"^```(?:python|pycon)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


PROGRAMS = python_blocks("README.md")


def test_the_readme_opens_with_a_tensor():
    assert all(word in PROGRAMS[0] for word in ("_shard_tensor", "layer_norm", "softmax", "ReplicatedTensor"))


@pytest.mark.parametrize(
    "number", [0, *(pytest.param(later, marks=pytest.mark.slow) for later in range(1, len(PROGRAMS)))]
)
def test_the_readmes_program_runs(number, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAMS[number])
    result = python(program, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0 and result.stdout, result.stderr


@on_ranks(2)
def test_the_page_of_concepts_shows_what_happens():
    run_examples("\n".join(python_blocks("docs/concepts.md")), "concepts.md")
