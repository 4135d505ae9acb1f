"""Makes the CPU's autocast cast as CUDA's does, from the lists of ops in the installed torch's own header."""

import re
import warnings
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

from sharded.dispatch.cache import step_cache
from sharded.ops import norm

HEADER = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"


def _is_eligible(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64


def _cast_to(dtype, op, args, kwargs):
    args, kwargs = tree_map(lambda each: each.to(dtype) if _is_eligible(each) else each, (args, kwargs))
    return op(*args, **kwargs)


def _lower(op, *args, **kwargs):
    return _cast_to(torch.get_autocast_dtype("cpu"), op, args, kwargs)


def _fp32(op, *args, **kwargs):
    return _cast_to(torch.float32, op, args, kwargs)


def _fp32_unless_given(op, *args, **kwargs):
    is_given = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    return op(*args, **kwargs) if is_given else _fp32(op, *args, **kwargs)


def _widest(op, *args, **kwargs):
    dtypes = {each.dtype for each in tree_leaves((args, kwargs)) if _is_eligible(each)}
    return (_fp32 if torch.float32 in dtypes else _lower)(op, *args, **kwargs)


POLICIES = {"LOWER_PRECISION_FP": _lower, "FP32": _fp32, "FP32_SET_OPT_DTYPE": _fp32_unless_given, "PROMOTE": _widest}


@cache
def policies():
    """By the name of each overload, such as "aten::softmax.int"."""
    text, found = HEADER.read_text().replace("\\\n", ""), {}
    for name, policy in POLICIES.items():
        (entries,) = re.findall(rf"#define AT_FORALL_{name}\(_\)(.*)", text)
        found |= {"aten::" + entry.replace(", ", "."): policy for entry in re.findall(r" _\((.*?)\)", entries)}
    (entries,) = re.findall(r"#define AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE\(_\)(.*)", text)
    return found | {f"aten::{entry}": _fp32 for entry in re.findall(r'"(.*?)"', entries)}


def ops_under(key):
    names = torch._C._dispatch_get_all_op_names()
    return {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}


def _run(policy, op, *args, **kwargs):
    with torch._C._DisableAutocast():
        return policy(op, *args, **kwargs)


def _forget_dtypes():

    step_cache.clear()
    norm._result_dtype.cache_clear()


@contextmanager
def imitated():
    """Within this, `torch.autocast("cpu")` follows CUDA's lists."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that kernels are overridden
            for name in ops_under("AutocastCPU") - policies().keys():
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
            for name, policy in policies().items():
                packet, _, overload = name.removeprefix("aten::").partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, partial(_run, policy, op), "AutocastCPU")
        _forget_dtypes()
        try:
            yield
        finally:
            _forget_dtypes()
