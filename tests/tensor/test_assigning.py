"""Assignments to the `.data` of a ShardedTensor. The oracle is the same assignment to a plain one."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from sharded import ShardingError, parallelize
from sharded.errors import DifferentInputs
from sharded.tensor.state import form_of, local_of
from tests.layout.layouts import every_spec, square
from tests.oracle import assert_exact, assert_matches, communicates, layouts, pending, rank, refused, shard, whole
from tests.ranks import PURE_TORCH, on_cpus, on_ranks

OUTDATED = "assign it again"


def parameter(dim=0):
    return nn.Parameter(shard(torch.randn(5, 4), dim))


def mlp_twins():
    plain = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4))
    return parallelize(copy.deepcopy(plain), {"0": "column", "2": "row"}), plain


@on_ranks(2, 3, PURE_TORCH)
def test_it_takes_any_value_and_stays_split_as_it_was():
    values = torch.randn(5, 4)
    for weight in parameter(0), parameter(1):
        form = form_of(weight)
        transposed = shard(values.T.contiguous(), 0).T
        cases = [(each, values) for each in (values.clone(), *layouts(values), transposed, values.T.contiguous().T)]
        for value, expected in [*cases, pending(5, 4), (values.double(), values.double())]:
            weight.data = value
            assert form_of(weight) is form and isinstance(weight, nn.Parameter) and weight.requires_grad
            assert_matches(weight, expected)
            weight.grad = None
            weight.square().sum().backward()
            assert_matches(weight.grad, 2 * expected)
    with communicates():
        weight.data = values


@on_ranks(3)
def test_earlier_views_keep_the_old_values_and_can_be_assigned_back():
    weight = parameter()
    before, backup, columns = whole(weight.detach()), weight.data, weight.detach()[:, :2]
    weight.data = torch.zeros(5, 4)
    weight.data += 1
    assert_exact(backup, before)
    assert_exact(columns, before[:, :2])
    assert_exact(weight, torch.ones(5, 4))
    weight.data = backup
    weight.data *= 2
    assert_exact(columns, 2 * before[:, :2])
    backup.zero_()
    assert_exact(weight, torch.zeros(5, 4))


@on_cpus(3, PURE_TORCH)
def test_a_write_to_a_value_that_had_to_be_copied_is_not_lost():
    def from_numpy():
        return torch.from_numpy(torch.ones(5, 4).numpy().copy())

    weight = parameter()
    for make in lambda: torch.ones(5, 4), lambda: shard(torch.ones(5, 4), 1), from_numpy:
        for mode in torch.no_grad, torch.inference_mode:
            for write in torch.Tensor.zero_, lambda value: value.data[4].zero_():
                with mode():
                    weight.data = (value := make()).data
                    view = weight.data
                    assert value.tolist() == weight.tolist()
                    write(value)
                del value
                for each in weight, view:
                    with refused(ShardingError, OUTDATED):
                        each.sum()
    weight.data = value = shard(torch.ones(5, 4), 1)
    view = value[1:]
    weight.data += 1
    assert_exact(weight, torch.full((5, 4), 2.0))
    for each in value, view:
        with refused(ShardingError, OUTDATED):
            each.sum()


@on_ranks(3)
def test_a_value_that_nobody_else_has_is_let_go():
    weights, storages = [parameter() for _ in range(3)], []
    for weight in weights:
        weight.data = value = torch.randn(5, 4)
        storages.append(weakref.ref(value.untyped_storage()))
        del value
        assert sum(each() is not None for each in storages) == 1
    weights[0].data = shard(torch.ones(5, 4), 1)
    for weight in weights:
        assert local_of(weight).untyped_storage().nbytes() == local_of(weight).nbytes
        assert "_local" in vars(weight)  # so native dispatch serves it again
    assert not any(each() is not None for each in storages)


@on_ranks(3)
def test_another_length_is_split_evenly():
    weight = parameter()
    for shape in (8, 4), (2, 6):
        weight.data, weight.grad = (values := torch.randn(shape)), None
        assert form_of(weight) is form_of(shard(values, 0))
        weight.square().sum().backward()
        assert_matches(weight.grad, 2 * values)


@pytest.mark.slow
@on_ranks(4)
def test_on_a_mesh():
    specs = list(every_spec(square(), 2))
    for spec, other in zip(specs, reversed(specs), strict=True):
        weight = nn.Parameter(shard(torch.randn(5, 4), spec))
        for values in torch.randn(5, 4), torch.randn(7, 3):
            for value in values, shard(values, other):
                weight.data = value
                assert form_of(weight) is form_of(shard(values, spec))
                assert_exact(weight, values)


@on_cpus(3)
def test_bad_values_leave_it_as_it_was():
    weight = parameter()
    before = whole(weight.detach())
    for value, error, text in [
        (None, TypeError, "has to be a tensor"),
        (torch.ones(20), ShardingError, "replace the tensor"),
        (torch.ones(5, 4).to_sparse(), ShardingError, "sparse"),
        (torch.ones(5, 4, dtype=torch.long), RuntimeError, "floating point"),
    ]:
        with refused(error, text):
            weight.data = value
    assert_exact(weight, before)
    with pytest.raises(DifferentInputs, match=r"assigning \.data"):
        weight.data = torch.full((5, 4), float(rank()))
        weight.full_tensor()


@on_ranks(3)
def test_an_optimizer_and_a_graph_follow_as_in_torch():
    (model, plain), x = mlp_twins(), torch.randn(3, 4)
    values = [torch.randn(each.shape) for each in plain.parameters()]
    for each in model, plain:
        optimizer = torch.optim.Adam(each.parameters(), lr=0.1)
        for _ in range(2):
            loss = each(x).square().sum()
            for weight, value in zip(each.parameters(), values, strict=True):
                weight.data = value.clone()
            (loss + each(x).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_matches(model(x), plain(x))


@on_ranks(3)
def test_vector_to_parameters():
    (model, plain), x = mlp_twins(), torch.randn(3, 4)
    with torch.no_grad():
        start = parameters_to_vector(plain.parameters())
        assert_exact(gathered := parameters_to_vector(model.parameters()), start)
    forms = [form_of(model[at].weight) for at in (0, 2)]
    for vector in start.clone(), gathered:
        expected = start.clone()
        for _ in range(2):
            for each, own in (model, vector), (plain, expected):
                vector_to_parameters(own.mul_(0.5), each.parameters())
            assert_matches(model(x), plain(x))
        for each in model, plain:
            each(x).sum().backward()
            torch.optim.SGD(each.parameters(), lr=0.1).step()
        assert_matches(model(x), plain(x))
    assert forms == [form_of(model[at].weight) for at in (0, 2)]
    vector_to_parameters(start, model.parameters())
    start.add_(1)
    with pytest.raises(ShardingError, match=OUTDATED):
        model(x)
