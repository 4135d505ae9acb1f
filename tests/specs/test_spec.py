import copy
import pickle

import pytest
import torch
from parameterized import parameterized

from sharded import ChunkShardingSpec, ShardingSpec
from sharded.layout.grid import Grid
from sharded.specs.metadata import Placement, TensorProperties
from sharded.specs.spec import resolve, spec_of

FLOAT = TensorProperties(torch.float32)


class TestChunkShardingSpec:
    @parameterized.expand([(7, [3, 3, 1]), (4, [2, 2, 0]), (1, [1, 0, 0]), (0, [0, 0, 0]), (6, [2, 2, 2])])
    def test_chunks_round_up(self, length, sizes):
        shards = ChunkShardingSpec(-1, [2, 0, 1]).build_metadata([5, length], FLOAT).shards_metadata
        assert [shard.shard_sizes for shard in shards] == [[5, size] for size in sizes]
        assert [shard.placement.rank() for shard in shards] == [2, 0, 1]

    @parameterized.expand(
        [
            ("rank:2/cuda:1", "rank:2/cuda:1"),
            (" Rank: 2 / CPU\n", "rank:2/cpu"),
            ("rank:2", "rank:2"),
            ("2", "rank:2"),
            (2, "rank:2"),
        ]
    )
    def test_spellings(self, written, meant):
        assert str(Placement(written)) == meant

    @parameterized.expand(
        [
            (bad,)
            for bad in (
                "",
                "rank:",
                "rank:-1/cpu",
                "rank:0/",
                "rank:0/gpu",
                "cuda:0",
                "rank:0/cuda:x",
                -1,
                1.0,
                True,
                None,
            )
        ]
    )
    def test_malformed_placement(self, bad):
        with pytest.raises(ValueError, match="malformed placement"):
            ChunkShardingSpec(0, [bad])

    @parameterized.expand(
        [
            ((0, [0, "rank:0/cpu"]), "repeated"),
            ((0, []), "empty"),
            ((0, "rank:0/cpu"), "must be a list"),
            (("rows", [0]), "dim must be an integer"),
            ((0, [0, 1], [3]), "for each placement"),
            ((0, [0, 1], [4, -1]), "0 or more"),
            ((0, [0, 1], [1.5, 2]), "integer"),
        ]
    )
    def test_bad_arguments(self, arguments, message):
        with pytest.raises(ValueError, match=message):
            ChunkShardingSpec(*arguments)

    def test_is_a_plain_mutable_value(self):
        spec = ChunkShardingSpec(1, ["rank:10/cpu", "rank:2/cpu"])
        changed = copy.deepcopy(spec)
        changed.dim = 0
        changed.placements.sort(key=lambda placement: placement.rank())
        assert changed == ChunkShardingSpec(0, ["rank:2/cpu", "rank:10/cpu"]) != spec
        assert sorted(spec.placements) == ["rank:2/cpu", "rank:10/cpu"] == changed.placements
        assert pickle.loads(pickle.dumps(spec)) == spec

    @parameterized.expand([([2, 0, 1], None), ([1, 2], None), ([2, 1, 0], [1, 2, 4]), ([1], None)])
    def test_survives_the_trip_through_a_layout(self, ranks, sizes):
        spec = ChunkShardingSpec(1, ranks, sizes)
        layout, _ = resolve(spec, (2, 7), torch.float32, Grid((3,)))
        assert spec_of(layout, [Placement(rank) for rank in range(3)]) == spec


def test_the_base_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        ShardingSpec()
