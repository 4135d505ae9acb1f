"""CI's sample of the exhaustive tests is bounded and repeatable, and comes to each of them in time."""

from typing import NamedTuple

from tests.sample import ONE_IN, left_out


class Item(NamedTuple):
    nodeid: str
    markers: tuple[str, ...]

    def get_closest_marker(self, name):
        return name in self.markers


ALWAYS = {Item("quick", ()), Item("slow", ("slow",))}
SHORT = {Item(f"short[{number}]", ("slow", "exhaustive")) for number in range(3 * ONE_IN)}
LONG = {Item(f"long[{number}]", ("slow", "exhaustive", "long")) for number in range(5)}
ITEMS = ALWAYS | SHORT | LONG
SEEDS = [f"{number:040x}" for number in range(200)]


def test_each_seed_keeps_a_share_of_the_short_tests_and_one_long_one():
    for seed in SEEDS:
        kept = ITEMS - left_out(ITEMS, seed)
        assert kept >= ALWAYS and (len(kept & SHORT), len(kept & LONG)) == (3, 1)


def test_a_seed_picks_the_same_tests_in_any_order():
    assert left_out(sorted(ITEMS), "abc") == left_out(sorted(ITEMS, reverse=True), "abc")


def test_no_test_is_always_left_out():
    assert set.intersection(*(left_out(ITEMS, seed) for seed in SEEDS)) == set()
