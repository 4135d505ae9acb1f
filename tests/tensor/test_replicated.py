import copy
import operator
import pickle

import torch
import torch.nn.functional as F

from sharded import ReplicatedTensor, ShardedTensor
from tests.oracle import assert_matches, communicates, rank, refused, shard, world
from tests.ranks import on_ranks


@on_ranks()
def test_result_types():
    a, b = torch.randn(5, 4), torch.rand(5, 4) + 1
    for op in operator.add, operator.sub, operator.mul, operator.truediv, torch.add:
        for left, right, kind in [
            (ReplicatedTensor(a), ReplicatedTensor(b), ReplicatedTensor),
            (ReplicatedTensor(a), b, torch.Tensor),
            (a, ReplicatedTensor(b), torch.Tensor),
            (ReplicatedTensor(a), shard(b, 0), ShardedTensor),
            (shard(a, 1), ReplicatedTensor(b), ShardedTensor),
        ]:
            with communicates():
                result = op(left, right)
            assert type(result) is kind
            assert_matches(result, op(a, b))
    assert type(ReplicatedTensor(a).t() * 2) is type(ReplicatedTensor(a).chunk(2)[1]) is ReplicatedTensor
    assert type(F.layer_norm(shard(a, 0), (4,), ReplicatedTensor(b[0])).local_tensor()) is torch.Tensor


@on_ranks()
def test_validate():
    values = torch.tensor([[1.0, float("nan")], [2, 3]])
    assert ReplicatedTensor(values).validate() is True
    assert (ReplicatedTensor(values.t().bfloat16()) * 2).validate() is True
    last = rank() == world() - 1
    if world() > 1:
        for data in values + last, values[: 2 - last], values.double() if last else values:
            with refused(ValueError, "differs between ranks"):
                ReplicatedTensor(data).validate()


@on_ranks(2)
def test_copies_and_printing():
    values = torch.randn(3)
    marked = ReplicatedTensor(values)
    assert copy.deepcopy(marked).validate() and copy.deepcopy(marked).data_ptr() != values.data_ptr()
    assert_matches(pickle.loads(pickle.dumps(marked)), values)
    assert repr(marked).startswith("ReplicatedTensor(")
