"""Compares the CUDA kernels, through the library's entry points, with torch in fp64."""

import itertools
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from sharded.kernels import native, reference
from sharded.kernels.norm import Norm, add_norm, apply_statistics, norm_gradients, row_statistics

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Five kinds, with two access widths and short or long rows; and three kinds for few rows.
KERNELS_A_DTYPE = 5 * 2 * 2 + 3


@contextmanager
def launches(count):
    """Asserts that the kernel ran so often, since the reference would pass any comparison."""
    with mock.patch.object(native.cuda, "launch", wraps=native.cuda.launch) as launch:
        yield
    assert launch.call_count == count


def in_fp64(x, norm):
    """On the CPU, where an infinity leaves the rest of its row 0 in RMSNorm. Torch's CUDA kernel makes it NaN."""
    out = (F.layer_norm if norm.centered else F.rms_norm)(x.double().cpu(), norm.shape, eps=norm.eps).to(x.device)
    if norm.weight is not None:
        out = out * (norm.weight.double() + norm.weight_offset)
    return (out if norm.bias is None else out + norm.bias.double()).to(x.dtype)


def check_whole(x, residual, norm, out=None):
    with launches(1):
        normed, total = add_norm(x, residual, norm, out)
    torch.testing.assert_close(total, x if residual is None else x + residual, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(normed, in_fp64(total, norm), equal_nan=True)


def split(x, norm, counts):
    """Each part of the rows, with its part of the norm."""
    weights, biases = (
        [None] * len(counts) if each is None else each.split(counts) for each in (norm.weight, norm.bias)
    )
    return [
        (part, norm._replace(shape=part.shape[-1:], weight=weight, bias=bias))
        for part, weight, bias in zip(x.split(counts, -1), weights, biases, strict=True)
    ]


def in_halves(x, norm, counts):
    parts = split(x, norm, counts)
    statistics = torch.stack([row_statistics(*part) for part in parts])
    return torch.cat([apply_statistics(part, statistics, counts, own) for part, own in parts], -1)


def check_halves(x, norm, counts):
    with launches(2 * sum(map(bool, counts))):
        found = in_halves(x, norm, counts)
    torch.testing.assert_close(found, in_fp64(x, norm), equal_nan=True)


def check_backward(gradient, of_total, total, norm, wanted=(True, True)):
    """Against autograd. It serves the CPU kernel too."""
    with mock.patch.object(reference, "norm_gradients", side_effect=AssertionError("no kernel was used")):
        found = norm_gradients(gradient, of_total, total, norm, wanted)
    weight = torch.ones(norm.shape) if norm.weight is None else norm.weight.double() + norm.weight_offset
    x, weight, bias = (each.double().cpu().requires_grad_() for each in (total, weight, torch.zeros(norm.shape)))
    out = (F.layer_norm if norm.centered else F.rms_norm)(x, norm.shape, eps=norm.eps) * weight + bias
    out.backward(gradient.double().cpu())
    of_input = x.grad if of_total is None else x.grad + of_total.cpu()
    torch.testing.assert_close(found[0].cpu(), of_input.to(total.dtype), equal_nan=True)
    rows = total.numel() // weight.numel()
    for sums, parameter, is_wanted in zip(found[1:], (weight, bias), wanted, strict=True):
        assert (sums is not None) == is_wanted
        if is_wanted:  # each term has fp32's tolerance, whatever the dtype is
            torch.testing.assert_close(
                sums.cpu(), parameter.grad.float(), rtol=1.3e-6, atol=1e-5 * rows**0.5, equal_nan=True
            )
    return found


def check_size(rows, hidden, dtype):
    """Both norms, with their backward. Each tensor is an allocation of its own, so that a sanitizer sees its ends."""
    x, residual, weight, bias = (torch.randn(shape).to(dtype) for shape in [(rows, hidden)] * 2 + [hidden] * 2)
    for centered in False, True:
        norm = Norm(centered, (hidden,), weight, bias if centered else None, 1e-5)
        check_whole(x, None, norm)
        check_whole(x, residual, norm)
        check_halves(x, norm, [hidden, 0])
        check_backward(residual, x if centered else None, x, norm, (True, centered))


def check_misaligned(rows, hidden, dtype):
    """Each buffer in turn starts one element late, and then each input's rows lie one element too far apart."""

    def late(shape, by):
        return torch.randn(torch.Size(shape).numel() + by).to(dtype)[by:].view(shape)

    shapes = [(rows, hidden)] * 3 + [(hidden,)] * 2
    for odd in range(len(shapes)):
        x, residual, out, weight, bias = (late(shape, int(each == odd)) for each, shape in enumerate(shapes))
        check_whole(x, residual, Norm(True, (hidden,), weight, bias, 1e-5), out)
    for x, residual in itertools.permutations(late((rows, hidden + gap), 0)[:, :hidden] for gap in (0, 1)):
        check_whole(x, residual, Norm(False, (hidden,), None, None, 1e-5))


def unfit_buffers(like):
    """Of another size, dtype or device, or with its elements elsewhere."""
    return [like[1:].clone(), like.bfloat16(), like.to("meta"), like[:1].expand(like.shape)]
