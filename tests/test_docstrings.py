"""Every public name has a docstring that explains its arguments and gives an example. The examples run here."""

import doctest
import inspect
import os
import re
import tempfile

import pytest
import torch
import torch.distributed as dist

import sharded
from tests.commands import FIXTURES
from tests.ranks import on_ranks

NAMES = [
    match[1]
    for line in (FIXTURES / "public-names.txt").read_text().splitlines()
    if (match := re.match(r"(?:class )?(sharded\.[\w.]+)\(", line)) and not match[1].endswith(".__init__")
]
STARTS_RANKS = [name for name in NAMES if name.startswith(("sharded.Pool", "sharded.spawn"))]


def find(name):
    value = sharded
    for part in name.split(".")[1:]:
        value = getattr(value, part)
    return value


def own_docstring(value):
    """`inspect.getdoc` would fall back on what torch or Python says about a base class."""
    return inspect.cleandoc(value.__doc__ or "")


def parameters_of(value):
    if inspect.isclass(value):
        is_ours = getattr(value.__init__, "__module__", "").startswith("sharded")
        if not is_ours or hasattr(value, "from_module"):  # layers are made by `from_module` alone
            return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


def run_examples(text, name):
    names = {"dist": dist, "sharded": sharded, "torch": torch}
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    report = []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.DocTestRunner(optionflags=flags).run(test, out=report.append)
    assert attempted and not failed, "".join(report)


def run_examples_in_a_shared_folder(text, name):
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        os.chdir(folders[0])
        try:
            run_examples(text, name)
        finally:
            os.chdir(before)
        dist.barrier()


@pytest.mark.parametrize("name", NAMES)
def test_the_docstring_explains_each_argument_and_has_an_example(name):
    value = find(name)
    text = own_docstring(value)
    assert ">>> " in text
    explained = re.findall(r"^    \*{0,2}(\w+): ", text.partition("Args:\n")[2], re.MULTILINE)
    assert [each for each in parameters_of(value) if each not in explained] == []


@on_ranks(2, name=[name for name in NAMES if name not in STARTS_RANKS])
def test_the_example_runs_on_two_ranks(name):
    run_examples_in_a_shared_folder(own_docstring(find(name)), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", STARTS_RANKS)
def test_the_example_starts_its_own_ranks(name):
    run_examples(own_docstring(find(name)), name)
