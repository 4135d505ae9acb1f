"""The manual stays short, its links lead somewhere, and its programs run as they are printed."""

import re

import pytest

from tests.commands import ROOT, python
from tests.ranks import on_ranks
from tests.test_docstrings import run_examples
from tools.tables import speed_picture

DOCS = sorted((ROOT / "docs").glob("*.md"))
GENERATED = {"ops.md", "model-table.md"}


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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]
    assert [(page.name, link) for page in pages for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in DOCS} - set(links(ROOT / "README.md")) == set()


def test_the_manual_stays_short():
    written = [page for page in DOCS if page.name not in GENERATED]
    assert len(written) <= 16
    assert sum(len(page.read_text().split()) for page in written) <= 24_000


def test_the_picture_of_speed_is_current():
    assert (ROOT / "docs/speed.svg").read_text() == speed_picture.render(), "run tools/tables/speed_picture.py"
