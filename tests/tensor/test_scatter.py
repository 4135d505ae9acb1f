"""Making sharded tensors, and getting the whole back."""

import pytest
import torch
import torch.distributed as dist

from sharded import ChunkShardingSpec, ShardedTensor, ShardingError, ShardingSpec, _shard_tensor, shard_tensor
from tests.oracle import assert_exact, communicates, even, layouts, pending, rank, refused, shard, specs, world
from tests.ranks import PURE_TORCH, on_ranks

DTYPES = [torch.float64, torch.bfloat16, torch.int64, torch.int16, torch.bool, torch.complex64, torch.float8_e4m3fn]


@on_ranks()
def test_the_source_ranks_values_are_scattered():
    values, source = torch.randn(world(), 7, 4), world() - 1
    for dim in range(2):
        for spec in specs((7, 4), dim):
            with communicates("scatter") as traced:
                tensor = _shard_tensor(values[rank()], spec, src_rank=source)
            assert_exact(tensor, values[source])
            assert sum(event.bytes for event in traced.events) == (rank() != source) * tensor.local_tensor().nbytes
    only_shape = values[0] if rank() == 0 else torch.empty(7, 4, device="meta")
    assert_exact(shard_tensor(only_shape, even(0)), values[0])


@on_ranks()
def test_a_shard_owns_its_memory():
    values = torch.randn(8, 4)
    for source in (0, None):
        local = _shard_tensor(values, even(0), src_rank=source).local_tensor()
        assert local.untyped_storage().nbytes() == local.nbytes
        assert local.untyped_storage().data_ptr() != values.untyped_storage().data_ptr()
    with communicates():
        _shard_tensor(values, even(0), src_rank=None)


@on_ranks(dtype=DTYPES)
def test_every_dtype_travels_exactly(dtype):
    values = (torch.arange(15) * 16777217 if dtype == torch.int64 else torch.arange(15)).to(dtype).view(3, 5).t()
    tensor = _shard_tensor(values, even(0)).reshard(even(1))
    out = torch.empty(5, 3, dtype=dtype)
    tensor.gather(dst=0, out=out)
    for found in [tensor.full_tensor()] + [out] * (rank() == 0):
        assert found.dtype == dtype and found.tolist() == values.tolist()


@on_ranks()
def test_tensors_without_elements():
    for shape in (0, 3), (3, 0):
        for dim in range(2):
            assert_exact(_shard_tensor(torch.empty(shape), even(dim)).reshard(even(1 - dim)), torch.empty(shape))


@on_ranks()
def test_gather_fills_out_on_one_rank():
    values, dst = torch.randn(5, 4), world() - 1
    for tensor, expected in [*((each, values) for each in layouts(values)), pending(5, 4)]:
        out = torch.zeros(4, 5, device="cpu").t() if rank() == dst else None
        tensor.gather(dst=dst, out=out)
        if rank() == dst:
            torch.testing.assert_close(out, expected.cpu())


@on_ranks()
def test_gather_checks_out_on_every_rank():
    tensor = shard(torch.randn(5, 4), 0)
    for out, message in [
        (None, "must pass out"),
        (torch.empty(4, 5), "out has shape"),
        (torch.empty(5, 4, dtype=torch.float64), "out has dtype"),
        (torch.empty(4).expand(5, 4), "expanded"),
        ([], "must be a tensor"),
        (tensor, "plain tensor"),
    ]:
        with refused(ValueError, message):
            tensor.gather(dst=0, out=out if rank() == 0 else None)
    with refused(ValueError, "out of range"):
        tensor.gather(dst=world(), out=torch.empty(5, 4))
    with refused(RuntimeError, "leaf"):
        tensor.gather(dst=0, out=torch.empty(5, 4, requires_grad=True))


@on_ranks()
def test_bad_specs_raise_everywhere():
    values, repeated, garbled = torch.randn(4, 4), even(0), even(0)
    repeated.placements.append(0)
    garbled.placements[0] = "rank:zero"
    for spec, message in [
        (even(2), "dim 2 is out of range"),
        (even(-3), "dim -3 is out of range"),
        (ChunkShardingSpec(0, [world()]), "out of range"),
        (ChunkShardingSpec(0, [0], sizes=[3]), "add up to 3"),
        (ChunkShardingSpec(0, ["rank:0/cuda:99"]), "CUDA is not available|sees"),
        (repeated, "repeated"),
        (garbled, "malformed"),
        ("rows", "expected a ShardingSpec"),
    ]:
        with refused(ValueError, message):
            _shard_tensor(values, spec)
        with refused(ValueError, message):  # bad on the last rank alone
            _shard_tensor(values, spec if rank() == world() - 1 else even(0))
    for arguments, message in [
        ((values, even(0), world()), "src_rank"),
        ((values, even(0), -1), "src_rank"),
        ((values.tolist(), even(0)), "must be a tensor"),
        ((shard(values, 0), even(0)), "reshard"),
        ((values.to_sparse(), even(0)), "dense"),
        ((values.to("meta"), even(0)), "meta"),
        ((values[0, 0], even(0)), "0 dims"),
    ]:
        with refused(ValueError, message):
            _shard_tensor(*arguments)


@on_ranks(2, 3, 4, PURE_TORCH)
def test_ranks_must_agree_in_a_scatter():
    odd, values = rank() == 1, torch.randn(4, 4)
    for arguments, message in [
        ((values, even(int(odd))), "spec differs"),
        ((values, ChunkShardingSpec(0, [1, 0] if odd else [0, 1])), "spec differs"),
        ((values[: 4 - odd], even(0)), "shape differs"),
        ((values.double() if odd else values, even(0)), "dtype differs"),
        ((values, even(0), int(odd)), "src_rank differs"),
    ]:
        with refused(ValueError, message):
            _shard_tensor(*arguments)


def test_there_must_be_a_process_group():
    with pytest.raises(ValueError, match="no process group"):
        _shard_tensor(torch.ones(2), ChunkShardingSpec(0, [0]))


@on_ranks(2)
def test_a_users_own_spec():
    class Backwards(ShardingSpec):
        def build_metadata(self, tensor_sizes, tensor_properties):
            return ChunkShardingSpec(1, [1, 0]).build_metadata(tensor_sizes, tensor_properties)

        def shard(self, tensor, src_rank=0, process_group=None):
            raise NotImplementedError("not yet")

    values = torch.randn(4, 5)
    with refused(NotImplementedError, "not yet"):
        _shard_tensor(values, Backwards())
    tensor = shard(values, 0).reshard(Backwards())
    assert tensor.sharding_spec() == ChunkShardingSpec(1, [1, 0])
    assert_exact(tensor, values)


@on_ranks()
def test_from_local_exchanges_lengths():
    values = torch.randn(3, 7)
    for original in layouts(values):
        spec, local = original.sharding_spec(), original.local_tensor()
        tensor = ShardedTensor.from_local(local, ChunkShardingSpec(spec.dim, spec.placements))
        assert tensor.metadata() == original.metadata()
        assert tensor.local_tensor().data_ptr() == local.data_ptr()
        assert_exact(tensor, values)
    assert_exact(
        ShardedTensor.from_local(values.tensor_split(world(), 1)[rank()], even(1)).view(3, 7, 1), values[..., None]
    )


@on_ranks(2, 3)
def test_from_local_refuses_shards_that_dont_fit():
    for local, spec, message in [
        (torch.ones(2, 3 + rank()), even(0), "shape differs"),
        (torch.ones([2] * (1 + rank())), even(0), "shape differs"),
        (torch.ones(2, dtype=torch.int32 if rank() else torch.int64), even(0), "dtype differs"),
        (torch.ones(2), ChunkShardingSpec(0, [0]), "leaves out"),
        (torch.ones(2), ChunkShardingSpec(0, range(world()), [1] * world()), "gives sizes"),
    ]:
        with refused(ValueError, message):
            ShardedTensor.from_local(local, spec)


@on_ranks(3, 4, PURE_TORCH)
def test_ranks_count_within_a_subgroup():
    group, values = dist.new_group([1, 2]), torch.randn(world(), 5, 4)
    spec = ChunkShardingSpec(0, [1, 0])
    if rank() not in (1, 2):
        with refused(ValueError, "member"):
            _shard_tensor(values[0], spec, process_group=group)
        return
    tensor = _shard_tensor(values[rank()], spec, src_rank=1, process_group=group)
    assert_exact(tensor, values[2])
    assert tensor.local_tensor().shape[0] == (2 if rank() == 1 else 3)
    assert_exact(ShardedTensor.from_partial(values[rank()], group), values[1] + values[2])
    with refused(ShardingError, "different process groups"):
        tensor + shard(values[0], 0)
    dist.destroy_process_group(group)
