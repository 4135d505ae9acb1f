import gc
import os
from pathlib import Path

import pytest

from tests import ranks, sample
from tests.gpu.toolkit import has_gpu


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="of the ranks, which may share a GPU")
    parser.addoption("--world", type=int, help="run only the tests on this many ranks")
    parser.addoption("--each-area", action="store_true", help="run only the tests that each-area.txt names")
    parser.addoption("--sample", metavar="SEED", help="of the exhaustive tests, run only those that this text picks")


def pytest_configure(config):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
    ranks.options["device"] = config.getoption("device")


def pytest_report_header(config):
    if seed := config.getoption("sample"):
        return f"a sample of the exhaustive tests: repeat it with the same paths and --sample {seed}"


def pytest_markeval_namespace():
    return {"has_gpu": has_gpu}


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if len(list(item.iter_markers("slow"))) > 1:  # a slow test or case, on a further number of ranks
            item.add_marker(pytest.mark.exhaustive)
    if world := config.getoption("world"):
        _keep(config, items, lambda item: hasattr(item, "callspec") and item.callspec.params.get("world") == world)
    if config.getoption("each_area"):
        _keep(config, items, _of_each_area(items).__contains__)
    if seed := config.getoption("sample"):
        left_out = sample.left_out(items, seed)
        _keep(config, items, lambda item: item not in left_out)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would take half a second to go through what the tests have imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks as Python exits


def _keep(config, items, is_chosen):
    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, list(items))


def _of_each_area(items):
    chosen, lines = set(), Path(__file__).with_name("each-area.txt").read_text().splitlines()
    for start in (f"tests/{line}" for line in lines if line and not line.startswith("#")):
        named = [item for item in items if item.nodeid.startswith(start)]
        if not named:
            raise pytest.UsageError(f"each-area.txt names {start}, but there is no such test")
        chosen.update([item for item in named if not item.get_closest_marker("slow")] or named[:1])
    if missing := {item.path.parent for item in items} - {item.path.parent for item in chosen}:
        raise pytest.UsageError(f"each-area.txt names no test in {min(missing)}")
    return chosen


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    ranks.close_pools()
