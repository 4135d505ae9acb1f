"""Ops on batches of images, matrices, signals and vectors. The sweep of torch's samples checks other arguments."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from sharded import ShardedTensor
from sharded.tensor.state import form_of
from tests.oracle import (
    assert_as_in_torch,
    assert_gradients_as_in_torch,
    assert_matches,
    communicates,
    layouts,
    leaf,
    receives_at_most,
    shard,
    without_fallback,
    world,
)
from tests.ranks import on_ranks, slow_except

CLOSE = {"rtol": 1e-4, "atol": 1e-4}

# Each takes a [4, 6, 5, 5] tensor, and names the dims whose split costs nothing.
LOCAL_ON = {
    "max_pool2d": (partial(F.max_pool2d, kernel_size=2), (0, 1)),
    "avg_pool2d": (partial(F.avg_pool2d, kernel_size=3, padding=1), (0, 1)),
    "adaptive_avg_pool2d": (partial(F.adaptive_avg_pool2d, output_size=(None, 2)), (0, 1)),
    "interpolate": (partial(F.interpolate, scale_factor=2, mode="bicubic"), (0, 1)),
    "pad": (partial(F.pad, pad=(1, 2, 1, 0), mode="reflect"), (0, 1)),
    "fft2": (lambda x: torch.view_as_real(torch.fft.rfft2(x)), (0, 1)),
    "fftn": (lambda x: torch.fft.fftn(x, dim=(0, 2)).abs(), (1, 3)),
    "inv": (torch.linalg.inv, (0, 1)),
    "qr": (lambda x: torch.linalg.qr(x).R, (0, 1)),
    "solve": (lambda x: torch.linalg.solve(x, x[..., 0] + 1), (0, 1)),
    "cdist": (lambda x: torch.cdist(x, x.flip(-1) + 1), (0, 1)),
    "cosine_similarity": (lambda x: F.cosine_similarity(x, x.exp(), -1), (0, 1, 2)),
    "group_norm": (partial(F.group_norm, num_groups=6), (0, 1)),
}


@on_ranks(2, 3, name=list(LOCAL_ON))
def test_values_and_gradients_without_communication(name):
    op, local_dims = LOCAL_ON[name]
    values = torch.randn(4, 6, 5, 5) + 4 * torch.eye(5)
    assert_as_in_torch(op, values, **CLOSE)
    for x in layouts(values, local_dims):
        with without_fallback():
            assert_gradients_as_in_torch(op, [x], **CLOSE)
        with communicates():
            result = op(leaf(x))
            result.backward(result.detach())
        assert isinstance(result, ShardedTensor)


@on_ranks(2, 3, 4, transposed=[False, True], groups=slow_except([1, 2, 6], 2))
def test_convolutions(transposed, groups):
    x, weight, bias = torch.randn(3, 6, 5, 5), torch.randn(6, 6 // groups, 3, 3), torch.randn(6)
    convolve = partial(F.conv_transpose2d if transposed else F.conv2d, padding=1, groups=groups)
    cases = [(each, weight, bias) for each in layouts(x, (0, 1, 3))] + [(shard(x[0], 0), weight, bias)]
    for inputs in cases + [(x, each, shard(bias, 0)) for each in layouts(weight, (0, 1))]:
        with without_fallback():
            assert_gradients_as_in_torch(convolve, inputs, **CLOSE)
    for dim in (0,) if groups == 2 or (groups, world()) == (1, 4) else (0, 1):
        with communicates():
            found = convolve(shard(x, dim), weight, bias)
        assert bool(form_of(found).layout.pending) == (dim == 1 and groups == 1)


@on_ranks(3)
def test_a_stock_network_may_write_results_in_place():
    layers = torch.nn.Conv2d(3, 6, 3), torch.nn.ReLU(True), torch.nn.GroupNorm(2, 6), torch.nn.BatchNorm2d(6)
    model = torch.nn.Sequential(*layers, torch.nn.ReLU(True), torch.nn.AvgPool2d(2), torch.nn.ReLU(True)).eval()
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    with without_fallback():
        assert_gradients_as_in_torch(model, [shard(x, 0)], **CLOSE)


@on_ranks(2, dim=[0, 1, 2])
def test_group_norm_keeps_the_channels_last(dim):
    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    found, expected = F.group_norm(shard(x.movedim(1, -1), [0, 3, 1][dim]).movedim(-1, 1), 2), F.group_norm(x, 2)
    assert found.stride() == expected.stride()
    assert_matches(found, expected, **CLOSE)


@on_ranks(3)
def test_a_write_to_a_saved_result_raises_on_a_rank_without_a_shard_too():
    inverse = torch.linalg.inv(leaf(shard(torch.randn(2, 3, 3), 0)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        inverse.mul_(2).sum().backward()


@on_ranks(3)
def test_a_result_that_the_backward_pass_does_not_read_may_be_written():
    assert_gradients_as_in_torch(lambda x: x.sort(1).values.mul_(2), [shard(torch.randn(4, 5), 0)])


@on_ranks(3)
def test_one_ranks_singular_matrix_raises_on_all():
    matrices = torch.eye(2).repeat(3, 1, 1)
    matrices[2] = 0
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.linalg.inv(shard(matrices, 0))


@on_ranks(2, 3)
def test_only_statistics_travel():
    x, y = torch.randn(2, 2, 4, 3000)
    with receives_at_most(1000):
        results = F.cosine_similarity(shard(x, 2), y, 2), F.group_norm(shard(x, 2), 2), F.normalize(shard(x, 2), dim=2)
    expected = F.cosine_similarity(x, y, 2), F.group_norm(x, 2), F.normalize(x, dim=2)
    for pair in zip(results, expected, strict=True):
        assert_matches(*pair, **CLOSE)


@on_ranks(2, 3)
def test_complex_views_share_their_bases_memory():
    turns = torch.polar(torch.ones(4, 3), torch.randn(4, 3))

    def rotate_in_place(x):
        pairs = torch.view_as_complex(x)
        return torch.view_as_real(pairs.mul_(turns))

    assert_as_in_torch(rotate_in_place, torch.randn(4, 3, 2), dims=(0, 1))
    for x in layouts(torch.randn(4, 3, 2), (0, 1)):
        with without_fallback():
            assert_gradients_as_in_torch(lambda x: torch.view_as_real(torch.view_as_complex(x) * turns), [x])
