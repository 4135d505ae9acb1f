"""Torch's packed products, as a GPU takes them. The oracle is the product with the unpacked weight."""

from unittest import mock

import pytest
import torch

from sharded import compat
from sharded.kernels import packed_gpu
from sharded.kernels.packed import Packed, unpacked

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def weights(code, *stack, group=256):
    torch.manual_seed(0)
    values = torch.randint(256, (*stack, 24, 128 if code == "int4" else 256), dtype=torch.uint8, device=DEVICE)
    scale = torch.rand(*stack, 24, 256 // group, device=DEVICE).bfloat16() / 64
    zeros = torch.randint(-8, 8, scale.shape, dtype=torch.int8, device=DEVICE) if code == "int4" else None
    return Packed(values.view(torch.int8) if code == "int8" else values, scale, zeros, code, 1, group)


def described_int4_product(x, values, group, table):
    """What torch's kernel is said to compute, for a host without one."""
    levels = torch.stack([values >> 4, values & 15], -1).flatten(1).float() - 8
    scale, offset = table.float().repeat_interleave(group, 0).permute(2, 1, 0)
    return (x.float() @ (levels * scale + offset).T).to(x.dtype)


@pytest.fixture
def int4_kernel(monkeypatch):
    monkeypatch.setattr(packed_gpu, "_verdicts", {})
    if DEVICE == "cpu":
        monkeypatch.setattr(compat, "int4_tiles", lambda values, tiles: values)
        monkeypatch.setattr(compat, "int4_product", described_int4_product)


@pytest.mark.parametrize(("code", "group", "dtype"), [("int8", 256, torch.float16), ("int4", 64, torch.bfloat16)])
def test_few_tokens(int4_kernel, code, group, dtype):
    weight = weights(code, group=group)
    x, bias = torch.randn(2, 3, 256, dtype=dtype, device=DEVICE), torch.randn(24, dtype=dtype, device=DEVICE)
    expected = torch.nn.functional.linear(x.float(), unpacked(weight, torch.float32), bias.float())
    torch.testing.assert_close(packed_gpu.few_tokens_linear(x, weight, bias).float(), expected, rtol=0.02, atol=0.02)
    assert packed_gpu.few_tokens_linear(x.repeat(3, 1, 1), weight, bias) is None


def test_a_kernel_that_gives_another_result_is_not_used(int4_kernel):
    x, right = torch.randn(1, 256, dtype=torch.bfloat16, device=DEVICE), compat.int4_product
    with (
        mock.patch.object(compat, "int4_product", lambda x, *others: right(x.flip(1), *others)),
        pytest.warns(RuntimeWarning, match="int4 product gives another result"),
    ):
        assert packed_gpu.few_tokens_linear(x, weights("int4", group=64), None) is None


def test_few_rows_of_experts():
    stack, x = weights("int4", 4, group=32), torch.randn(7, 256, device=DEVICE)
    offsets, whole = torch.tensor([0, 2, 2, 5], dtype=torch.int32, device=DEVICE), unpacked(stack, torch.float32)
    expected = torch.cat([x[:2] @ whole[1].T, x[2:5] @ whole[3].T, x.new_zeros(2, 24)])
    torch.testing.assert_close(packed_gpu.few_rows_grouped(x, stack, offsets), expected, rtol=1e-4, atol=1e-4)
