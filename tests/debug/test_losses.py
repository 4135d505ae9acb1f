"""In bfloat16, single rounding errors are as large as those of a lost token, feature or head."""

from itertools import takewhile

import pytest
import torch

from tests.debug import real_models
from tests.debug.folders import compare, pairs, report, save, statuses
from tests.models.models import SMOLLM
from tests.ranks import pool_of


def noisy_pair(*shape):
    seeded = {"generator": torch.Generator(device="cpu").manual_seed(0), "device": "cpu"}
    whole = torch.randn(shape, **seeded)
    return whole.bfloat16(), (whole + 0.01 * torch.randn(shape, **seeded)).bfloat16()


def spans(part, shape):
    slices = [slice(each, each + 1) if isinstance(each, int) else each for each in part]
    return [list(span.indices(size)[:2]) for span, size in zip(slices, shape, strict=True)]


ALL = slice(None)
PARTS = {
    "[17, :]": ((256, 1024), (17, ALL)),
    "[:, 1023]": ((256, 1024), (ALL, 1023)),
    "[17, 128:192]": ((256, 1024), (17, slice(128, 192))),
    "[1, :, 7]": ((4, 40, 512), (1, ALL, 7)),
    "[0, :, 9]": ((1, 6, 4096), (0, ALL, 9)),
    "[0, 0, 64:96]": ((1, 1, 8192), (0, 0, slice(64, 96))),
    "[3, 100, :, :]": ((4, 128, 8, 16), (3, 100, ALL, ALL)),
}


@pytest.mark.parametrize("text", PARTS)
def test_a_zeroed_part_is_found_and_named(runs, text):
    shape, part = PARTS[text]
    expected, found = noisy_pair(*shape)
    pairs(runs, noise=(expected, found))
    found[part] = 0
    pairs(runs, lost=(expected, found))
    status, first, tensors = report(*runs)
    assert (status, first["name"], first["lost"]) == (1, "lost", spans(part, shape))
    assert (tensors["noise"]["status"], tensors["noise"]["lost"]) == ("match", None)
    assert f"\n  lost: {text}, where most" in compare(*runs)[1]


@pytest.mark.parametrize("text", list(PARTS)[:3])
def test_a_part_with_other_values_is_found(runs, text):
    shape, part = PARTS[text]
    expected, found = noisy_pair(*shape)
    for name, values in ("doubled", found * 2), ("halved", found / 2), ("misplaced", found.roll((1, 64), (0, 1))):
        damaged = found.clone()
        damaged[part] = values[part]
        pairs(runs, **{name: (expected, damaged)})
    assert statuses(*runs) == dict.fromkeys(["doubled", "halved", "misplaced"], "differs")


def test_a_huge_element_may_not_become_zero(runs):
    expected, found = noisy_pair(64, 256)
    expected[3, 5], found[3, 5] = 3000, 0
    pairs(runs, x=(expected, found))
    first = report(*runs)[1]
    assert (first["worst"]["index"], first["failing_elements"], first["lost"]) == ([3, 5], 1, None)


def test_a_row_that_repeats_counts_once(runs):
    """Beams and padding repeat one large rounding error down a whole column."""
    expected, found = noisy_pair(1, 1024)
    expected[0, 9], found[0, 9] = 0.3, 0
    pairs(runs, x=(expected.repeat(32, 1), found.repeat(32, 1)))
    assert statuses(*runs) == {"x": "match"}


def test_one_noisy_token_passes_however_often_it_repeats_but_many_do_not(runs):
    """A token that is padding attends to nothing, which makes it far noisier than the others."""
    expected, found = noisy_pair(32, 512)
    very_noisy = expected + 12 * (found - expected)
    padding = [torch.cat([first[:1].repeat(32, 1), rest[1:]]) for first, rest in ((expected,) * 2, (very_noisy, found))]
    pairs(runs, padding=padding, beam=(expected.repeat(2, 1), torch.cat([found, very_noisy])))
    assert statuses(*runs) == {"padding": "match", "beam": "differs"}


def test_noise_passes_where_most_elements_round_alike(runs):
    expected, found = noisy_pair(64, 256)
    found[:48] = expected[:48]
    found[60, 0] += 0.1 * (1 + expected[60, 0].abs())
    pairs(runs, x=(expected, found))
    assert statuses(*runs) == {"x": "match"}


def test_each_replica_that_lost_a_part_is_blamed(runs):
    expected, found = noisy_pair(256, 1024)
    found[17, :64] = 0
    save(runs[0], "x", expected)
    for rank in 0, 1:
        save(runs[1], "x", found, "t h # tp:replicated", {"tp_rank": rank, "tp_size": 2}, rank=rank)
    assert report(*runs)[1]["worst"]["ranks"] == [0, 1]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.exhaustive
@pytest.mark.long
def test_a_real_model_in_bfloat16(tmp_path):
    real_models.run(SMOLLM, "bfloat16", tmp_path / "one", False)
    pool_of(2, "cpu").run(real_models.run, SMOLLM, "bfloat16", tmp_path / "two", True)
    prompt = takewhile(lambda pair: pair[0].step == 0, real_models.pairs(tmp_path / "one", tmp_path / "two"))
    alarms, outcomes = real_models.measure(list(prompt), sample=10)
    assert not alarms
    assert {what for _, what in outcomes} == {"named"} and outcomes.total() == 40
