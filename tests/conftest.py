import pytest

from tests.ranks import close_pools


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    close_pools()
