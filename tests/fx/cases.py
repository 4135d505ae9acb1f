"""Small models, each with the collectives that its rewritten graph must hold and the reason for what is left.

`x` and `y` differ between ranks. `r` and `w` don't.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as functional

from tests.fx.harness import EPS, HIDDEN, group_names

ops = torch.ops.sharded
GROUPS = {}  # names, filled in on each rank


class Case(NamedTuple):
    function: Callable
    collectives: str
    reason: str
    dtype: torch.dtype
    options: dict


CASES = []


def case(collectives, reason="", dtype=torch.float32, **options):
    def add(function):
        CASES.append(Case(function, collectives, reason, dtype, options))
        return function

    return add


def name_groups():
    GROUPS.update(zip(["world", "other", "alone"], group_names(), strict=True))


def reduced(x, group="world"):
    return ops.all_reduce(x, GROUPS[group])


def waited(x, op="sum"):
    return functional.wait_tensor(torch.ops._c10d_functional.all_reduce(x, op, GROUPS["world"]))


def norm(x, w):
    return F.rms_norm(x, (HIDDEN,), w, EPS)


@torch.library.custom_op("sharded_tests::marker", mutates_args=())
def marker(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


marker.register_fake(torch.empty_like)


# The three patterns


@case("rs ag")
def plain_norm(x, y, r, w):
    return ops.rms_norm(reduced(x), w, EPS)


@case("rs ag rs ag")
def all_reduce_is_the_next_residual(x, y, r, w):
    total = reduced(x)
    return ops.add_rms_norm(reduced(y * ops.rms_norm(total, w, EPS)), total, w, EPS)


@case("rs ag ag")
def all_reduce_is_an_output(x, y, r, w):
    total = waited(x)
    return norm(total, w), total


@case("rs ag rs ag rs ag")
def sum_stays_local(x, y, r, w):
    normed, r = ops.add_rms_norm2(reduced(x), r, w, EPS)
    normed, r = ops.add_rms_norm2(r, reduced(y * normed), w, EPS)
    return ops.add_rms_norm(reduced(x * normed), r, w, EPS)


@case("rs ag ag rs ag")
def sum_is_gathered_once(x, y, r, w):
    normed, r = ops.add_rms_norm2(reduced(x), r, w, EPS)
    return r.sin(), r, ops.add_rms_norm(reduced(y * normed), r, w, EPS)


@case("rs rs ag ag")
def both_operands_are_all_reduces(x, y, r, w):
    return ops.add_rms_norm2(reduced(x), waited(y), w, EPS)


@case("rs ag rs ag rs ag")
def patterns_in_reverse_order(x, y, r, w):
    r = r + waited(x)
    normed, r = ops.add_rms_norm2(reduced(y * norm(r, w)), r, w, EPS)
    return norm(waited(x * normed), w)


@case("rs ag rs ag")
def view_after_the_all_reduce(x, y, r, w):
    normed, r = ops.add_rms_norm2(reduced(x), r, w, EPS)
    return norm(r + reduced((y * normed).view(-1, HIDDEN)).view(r.shape), w)


@case("rs ag ag")
def view_after_the_add(x, y, r, w):
    total = r + reduced(x)
    return norm(total.view(-1, HIDDEN), w), total


@case("rs ag rs ag")
def batch_of_one_changes_rank(x, y, r, w):
    normed, r = ops.add_rms_norm2(reduced(x[0]), r[0], w, EPS)
    return norm(r.unsqueeze(0) + reduced(y[:1] * normed), w)


@case("rs ag ag rs ag")
def residual_is_split_another_way(x, y, r, w):
    normed, r = ops.add_rms_norm2(reduced(x), r, w, EPS)
    return norm(r.flatten(0, 1) + reduced((y * normed).flatten(0, 1)), w)


@case("rs ag")
def view_splits_the_rows(x, y, r, w):
    return F.rms_norm(reduced(x).view(2, -1, 2, 4), (4,), w[:4])


@case("rs rs ag")
def parallel_attention_and_mlp(x, y, r, w):
    return norm(r + reduced(x) + reduced(y), w)


@case("rs ag")
def all_reduce_is_added_to_itself(x, y, r, w):
    total = reduced(x)
    return norm(total + total, w)


@case("rs ag ag")
def two_norms_read_one_sum(x, y, r, w):
    total = r + reduced(x)
    return norm(total, w), F.layer_norm(total, (HIDDEN,))


@case("rs ag ag")
def sum_is_read_before_the_norm(x, y, r, w):
    total = r + reduced(x)
    return norm(total, w * total.mean())


@case("rs ag rs ag", transparent_ops=[marker])
def nodes_that_keep_the_value(x, y, r, w):
    r = marker(r + F.dropout(marker(reduced(x).clone()).contiguous(), training=False).detach())
    return norm(reduced(y * norm(r, w)) + r.clone(), w)


@case("", "nothing reads it")
def dead_all_reduce(x, y, r, w):
    waited(x)
    return r * 2


# Norms, casts and adds


@case("rs ag rs ag")
def layer_norms(x, y, r, w):
    r = r + reduced(x)
    return F.layer_norm(r + reduced(y * F.layer_norm(r, (HIDDEN,), w, w.cos(), 0.1)), (HIDDEN,))


@case("rs ag rs ag")
def norms_over_two_dims(x, y, r, w):
    x, y = (each.view(2, -1, 2, 4) for each in (x, y))
    return F.rms_norm(reduced(x), (2, 4)), F.layer_norm(reduced(y), (2, 4), w.view(2, 4))


@case("rs ag rs ag rs ag")
def spelled_rms_norms(x, y, r, w):
    a, b, c = reduced(x), reduced(y), reduced(x * y)
    a = a / (a * a).mean(-1, keepdim=True).add(0.1).sqrt() * w
    b = (1 / torch.sqrt(0.2 + b.square().mean(dim=2, keepdim=True))) * b
    return a, b, w * (c * (c**2).mean([-1], True).add_(0.3).pow(-0.5)) + w


@case("rs ag rs ag rs ag")
def spelled_layer_norms(x, y, r, w):
    a, b, c = reduced(x), reduced(y), reduced(x * y)
    mean = a.mean(-1, keepdim=True)
    a = w * ((a - mean) / torch.sqrt((a - mean).pow(2).mean(-1, keepdim=True) + 0.1)) + w.cos()
    variance, mean = torch.var_mean(b, -1, correction=0, keepdim=True)
    b = (b - mean) * torch.rsqrt(variance + 0.2) + w
    return a, b, (c - c.mean(-1, True)) / (c.var(-1, False, True) + 0.3).sqrt()


def unit_rows(x):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + EPS)


@case("rs ag rs ag rs ag", dtype=torch.bfloat16)
def llama_gemma_and_a_wide_weight(x, y, r, w):
    a, b, c = r + reduced(x), reduced(y), reduced(x * y)
    return w * unit_rows(a).to(a.dtype), (unit_rows(b) * (1 + w.float())).type_as(b), w.float().exp() * unit_rows(c)


@case("rs ag rs ag", dtype=torch.bfloat16)
def residual_is_rounded_between_layers(x, y, r, w):
    total = reduced(x).float() + r.float()
    return norm(total.bfloat16() + reduced(y * norm(total, None).bfloat16()), w)


@case("rs ag ag", dtype=torch.bfloat16)
def residual_is_wider(x, y, r, w):
    total = r.float() / 3 + reduced(x)
    return norm(total, w.float()), total


@case("rs ag")
def rounding_cast_is_kept(x, y, r, w):
    return norm(reduced(x * 4).to(torch.int32).float(), w)


@case("rs ag rs ag")
def alpha_scales_either_operand(x, y, r, w):
    r = torch.add(r, reduced(x), alpha=0.5)
    return norm(torch.add(reduced(y * norm(r, w)), r, alpha=-3), w)


@case("rs ag")
def weight_varies_by_token(x, y, r, w):
    return unit_rows(reduced(x)) * r[0]


@case("rs ag")
def value_before_the_weight_is_an_output(x, y, r, w):
    unit = unit_rows(reduced(x))
    return unit * w, unit


@case("rs ag ag")
def statistic_is_an_output(x, y, r, w):
    total = reduced(x)
    scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + EPS)
    return total * scale, scale


@case("rs ag ag")
def strides_are_kept(x, y, r, w):
    total = r.transpose(0, 1).contiguous().transpose(0, 1) + reduced(x)
    return unit_rows(total).transpose(0, 1).view(-1), total


# Writes


@case("rs ag rs ag")
def in_place_all_reduce_and_add(x, y, r, w):
    x, r = x * 2, r * 2
    dist.all_reduce(x)
    r += x
    y = y * norm(r, w)
    dist.all_reduce(y)
    r += y
    return norm(r, w)


@case("rs ag")
def operands_are_written_before_the_norm(x, y, r, w):
    total = reduced(x)
    x.zero_()
    total = total + r
    r.zero_()
    w.mul_(2)
    return norm(total, w)


@case("rs ag ag rs ag")
def sum_is_written_between_layers(x, y, r, w):
    r = r + reduced(x)
    normed = norm(r, w)
    r[:, 1] = 7
    return norm(r + reduced(y * normed), w)


@case("rs ag ag")
def views_of_the_sum_stay_views(x, y, r, w):
    total = r + reduced(x)
    flat = total.view(-1, HIDDEN)
    normed = norm(flat, w)
    F.relu(total, True)
    return normed.add_(1), flat


@case("rs ag rs ag")
def cache_is_written_between_layers(x, y, r, w):
    r = r + reduced(x)
    normed = norm(r, w)
    x[:, :2] = normed[:, :2]
    return norm(r + reduced(y * normed), w)


@case("ar", "in-place write")
def all_reduce_is_written_through_a_view(x, y, r, w):
    total = reduced(x)
    total[0].mul_(2)
    return norm(total, w)


@case("ar", "in-place write")
def add_writes_an_input(x, y, r, w):
    r += reduced(x)
    return norm(r, w)


@case("ar", "in-place write")
def all_reduce_writes_an_input(x, y, r, w):
    dist.all_reduce(x)
    return norm(x, w)


@case("ar", "in-place write")
def add_writes_what_a_view_shows(x, y, r, w):
    r = r * 2
    row = r[0]
    r += reduced(x)
    return norm(r, w), row


@case("ar", "no norm")
def input_is_written_inside_the_norm(x, y, r, w):
    total = reduced(x)
    scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + EPS)
    total[0] = 1
    return total * scale


# Left alone


@case("ar", "one rank")
def group_of_one(x, y, r, w):
    return norm(reduced(x, "alone"), w)


@case("ar", "not a sum")
def maximum(x, y, r, w):
    return norm(r + waited(x, "max"), w)


@case("ar", "min_tokens")
def one_token(x, y, r, w):
    return norm(reduced(x[:, :1]), w)


@case("ar rs ag", "min_tokens (6)", min_tokens=6)
def each_candidate_counts_its_own_tokens(x, y, r, w):
    return norm(reduced(x), w), norm(reduced(y.flatten(0, 1)), w)


@case("ar", "no norm")
def no_norm(x, y, r, w):
    return norm((r + reduced(x)).relu(), w)


@case("ar", "no norm")
def marker_is_not_named(x, y, r, w):
    return norm(marker(reduced(x)), w)


@case("", "no all-reduce")
def no_all_reduce(x, y, r, w):
    return norm(x + r, w)


@case("ar ar ar", "broadcasts")
def residual_broadcasts(x, y, r, w):
    return norm(reduced(x) + w, w), ops.add_rms_norm2(reduced(y), r[:1], w, EPS), norm(r + (reduced(x * y) + w), w)


@case("ar ar", "different groups")
def different_groups(x, y, r, w):
    return ops.add_rms_norm2(reduced(x), reduced(y, "other"), w, EPS)


@case("rs ag ag ar", "different groups")
def local_residual_meets_another_group(x, y, r, w):
    normed, r = ops.add_rms_norm2(reduced(x), r, w, EPS)
    return norm(reduced(y * normed, "other") + r, w)


@case("rs ag ar ag rs ag", "not a sum")
def local_residual_meets_a_declined_candidate(x, y, r, w):
    normed, r = ops.add_rms_norm2(reduced(x), r, w, EPS)
    normed, r = ops.add_rms_norm2(waited(y * normed, "max"), r, w, EPS)
    return norm(r + reduced(x * normed), w)


@case("ar", "differs between ranks")
def residual_is_the_partial_sum(x, y, r, w):
    return norm(reduced(x) + x, w)


@case("ar ar", "no token dim")
def norm_covers_the_tokens(x, y, r, w):
    return F.layer_norm(reduced(x), x.shape[1:]), norm(reduced(y[0, 0]), w)


@case("ar ar ar ar ar", "no norm")
def almost_norms(x, y, r, w):
    a, b, c, d, e = (reduced(x + index * y) for index in range(5))
    return (
        a * torch.rsqrt(a.pow(2).mean(1, keepdim=True) + EPS),
        b * torch.rsqrt(r.pow(2).mean(-1, keepdim=True) + EPS),
        c * torch.rsqrt(torch.add(c.pow(2).mean(-1, keepdim=True), 0.1, alpha=2)),
        (d - d.mean(-1, keepdim=True)) * torch.rsqrt(d.var(-1, keepdim=True) + EPS),
        e * torch.rsqrt(e.pow(4).mean(-1, keepdim=True) + EPS),
    )
