import pytest

from tests import ranks
from tests.gpu.toolkit import has_gpu


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="of the ranks, which may share a GPU")
    parser.addoption("--world", type=int, help="run only the tests on this many ranks")


def pytest_configure(config):
    ranks.options["device"] = config.getoption("device")


def pytest_markeval_namespace():
    return {"has_gpu": has_gpu}


def pytest_collection_modifyitems(config, items):
    if world := config.getoption("world"):
        chosen = [item for item in items if hasattr(item, "callspec") and item.callspec.params.get("world") == world]
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = chosen


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    ranks.close_pools()
