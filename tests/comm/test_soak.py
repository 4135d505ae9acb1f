import pytest

from tests.ranks import pool_of
from tools.checks import soak


@pytest.mark.slow
def test_a_short_soak():
    assert soak.soak(pool_of(4), collectives=1500, lengths=30)
