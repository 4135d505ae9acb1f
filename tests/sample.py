"""Picks the exhaustive tests that `pytest --sample SEED` runs."""

import hashlib
import math

ONE_IN = 12


def left_out(items, seed):
    """All exhaustive tests but a few, of which at most one is long, so that no seed takes much longer than another."""
    exhaustive = [item for item in items if item.get_closest_marker("exhaustive")]
    exhaustive.sort(key=lambda item: hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest())
    long = [item for item in exhaustive if item.get_closest_marker("long")]
    short = [item for item in exhaustive if item not in long]
    return {*long[1:], *short[math.ceil(len(short) / ONE_IN) :]}
