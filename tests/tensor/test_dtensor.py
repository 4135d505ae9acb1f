import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from sharded import ShardedTensor
from sharded.tensor.state import local_of
from tests.layout.layouts import every_tensor, on_square
from tests.oracle import assert_exact, assert_matches, communicates, layouts, pending, rank, refused, shard, world
from tests.ranks import device, on_ranks


def shares_memory(ours, theirs):
    return local_of(ours).data_ptr() == theirs.to_local().data_ptr()


@on_ranks(1, 4)
def test_one_axis():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    values, mesh = torch.randn(5, 3), init_device_mesh(device().type, (world(),), mesh_dim_names=("tp",))
    for placement in Shard(0), Shard(1), Replicate():
        theirs = distribute_tensor(values, mesh, [placement], src_data_rank=None)
        with communicates():
            ours = ShardedTensor.from_dtensor(theirs)
            back = ours.to_dtensor()
        assert shares_memory(ours, theirs) and shares_memory(ours, back)
        assert (back.device_mesh, back.placements) == (mesh, (placement,))
        assert_exact(ours, values)
        assert shares_memory(ShardedTensor.from_dtensor(theirs.T), theirs)
        assert_exact(ShardedTensor.from_dtensor(theirs.T).reshape(-1), values.T.reshape(-1))
    for ours in layouts(values):
        assert_exact((ours.T.to_dtensor() * 2).full_tensor(), values.T * 2)
    assert_exact(shard(values, 0)[3, 1].to_dtensor().full_tensor(), values[3, 1])
    owed, total = pending(2, 3)
    assert owed.to_dtensor().placements[0].is_partial()
    assert_matches(ShardedTensor.from_dtensor(owed.to_dtensor()), total)


@on_ranks(4)
def test_two_axes():
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    values = torch.randint(9, (5, 3)).float()
    for ours in every_tensor(values):
        theirs = ours.to_dtensor()
        assert theirs.device_mesh.mesh_dim_names == ("dp", "tp")
        assert shares_memory(ours, theirs) or "S10" in repr(ours)
        assert_exact(theirs.full_tensor(), values)
        assert_exact(ShardedTensor.from_dtensor(theirs), values)
    mesh = on_square(values, "R,R").to_dtensor().device_mesh
    assert_exact(ShardedTensor.from_dtensor(distribute_tensor(values, mesh, [Shard(0), Shard(0)])), values)
    peak = DTensor.from_local(values + rank(), mesh, [Partial("max"), Shard(0)])
    assert_exact(ShardedTensor.from_dtensor(peak), torch.cat([values + 2, values + 3]))
    local = on_square(torch.arange(32.0), "S10").local_tensor()
    strided = DTensor.from_local(local, mesh, [_StridedShard(0, split_factor=2), Shard(0)])
    assert_exact(ShardedTensor.from_dtensor(strided), torch.arange(32.0))


@on_ranks(4)
def test_refusals():
    from torch.distributed.tensor import DTensor, Shard

    values, line = torch.randn(4, 4), init_device_mesh(device().type, (4,))
    with refused(ValueError, "needs a DTensor"):
        ShardedTensor.from_dtensor(values)
    with refused(ValueError, "shape differs"):
        ShardedTensor.from_dtensor(DTensor.from_local(values[: 1 + rank() % 2], line, [Shard(0)]))
    with refused(ValueError, "ascend"):
        transposed = DeviceMesh(device().type, [[0, 2], [1, 3]])
        ShardedTensor.from_dtensor(DTensor.from_local(values, transposed, [Shard(0), Shard(1)]))


@on_ranks(4)
def test_gradients_reach_a_leaf_of_either_kind():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    values, line = torch.randn(5, 4), init_device_mesh(device().type, (4,))
    for placement in Shard(0), Replicate():
        theirs = distribute_tensor(values, line, [placement]).requires_grad_()
        ShardedTensor.from_dtensor(theirs).square().sum().backward()
        assert theirs.grad.placements == theirs.placements
        torch.testing.assert_close(theirs.grad.full_tensor(), 2 * values)
    ours = shard(values, 0).requires_grad_()
    ours.to_dtensor().square().sum().full_tensor().backward()
    assert_matches(ours.grad, 2 * values)
