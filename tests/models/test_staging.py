"""A save reaches the disk before it replaces an older one, and a killed one leaves nothing for good."""

import os
from unittest import mock

import pytest

from sharded.models.files import staging
from tests.forked import CONTEXT


def write_staged(folder, config="config.json"):
    with staging.staged(folder) as stage:
        for name in config, "model.safetensors":
            (stage / name).write_text("new")


def test_new_files_are_on_the_disk_before_older_ones_go(tmp_path):
    (older := tmp_path / "model.safetensors").write_text("old")
    flushed = set()

    def note(descriptor):
        if older.exists() and older.read_text() == "old":
            flushed.add(os.fstat(descriptor).st_ino)

    with mock.patch.object(os, "fsync", note):
        write_staged(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert {each.stat().st_ino for each in (tmp_path, *tmp_path.iterdir())} <= flushed


def die_in_a_save(folder, step):
    with mock.patch.object(staging, step, lambda *_: os._exit(1)):
        write_staged(folder)


@pytest.mark.parametrize("step", ["_turn_to_move", "_remove_older_weights"])
def test_the_next_save_sweeps_up_after_a_killed_one(tmp_path, step):
    (killed := CONTEXT.Process(target=die_in_a_save, args=[tmp_path, step])).start()
    killed.join(60)
    (left,) = tmp_path.glob(".saving-*")
    write_staged(tmp_path, "adapter_config.json")
    assert left.exists() == (step == "_remove_older_weights")  # which holds the only whole model
    with staging.staged(tmp_path) as live:
        write_staged(tmp_path)
        assert list(tmp_path.glob(".saving*")) == [live.parent]
    assert not list(tmp_path.glob(".saving*"))
