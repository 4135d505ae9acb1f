"""Random programs of all-reduces, adds, norms, views, casts and writes. The pass must never change what they do."""

import random

import torch
import torch.nn.functional as F

from tests.fx import cases
from tests.fx.harness import assert_same_results, by_make_fx, inputs, naming, rewrite
from tests.ranks import on_ranks

NORMS = [
    "F.rms_norm({a}, (8,), w.to({a}.dtype), 0.1)",
    "F.layer_norm({a}, (8,), None, w.to({a}.dtype), 0.1)",
    "w * ({a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 0.1))",
    "({a} * torch.rsqrt(({a} * {a}).mean(-1, keepdim=True).add_(0.1))).mul_(w)",
    "ops.add_rms_norm2({a}, {b}, None, 0.1)[0]",
]
SUMS = ["reduced(x * {b})", "waited(y + {b})", "reduced((x * {b}).reshape(-1, 8)).view(r.shape)", "waited(x, 'max')"]
ADDS = ["{a} + {b}", "{b} + {a}", "torch.add({b}, {a}, alpha=2)", "{b}.add_({a}.clone())", "{a}.add_({b}.clone())"]
OTHERS = [
    *("{a}.clone()", "{a}.contiguous()", "{a}.detach()", "{a}[:]", "{a}.double()", "{a}.float()", "{b}.sin()"),
    *("{a}.reshape(-1, 8).view(r.shape)", "{b}.transpose(0, 1).contiguous().transpose(0, 1)", "{b}.copy_({a}.clone())"),
    *("{a}.mul_(0.5)", "{b}.mul_(0.5)", "F.relu({b}, True)", "torch.neg({a}.clone(), out={a})"),
    *("{b}; {b}[0, 1] = 1", "{a}; w.mul_(0.9)", "{a}; x.neg_()", "{b}.mul_(1); {b} += 1"),
]


def program(seed):
    """Every value is the same on all ranks. `a` is the last one, and `b` any."""
    choose, names, lines = random.Random(seed), ["r"], []
    for _ in range(choose.randint(1, 3)):
        for forms, chance in (SUMS, 1), (OTHERS, 0.3), (ADDS, 0.7), (OTHERS, 0.3), (NORMS, 0.9), (OTHERS, 0.4):
            if choose.random() < chance:
                lines.append(f"v{len(names)} = " + choose.choice(forms).format(a=names[-1], b=choose.choice(names)))
                names.append(f"v{len(names)}")
    lines.append(f"return {', '.join([names[-1], *choose.sample(names, choose.randint(0, 2))])}")
    text, scope = "\n    ".join(["def run(x, y, r, w):", *lines]), {**vars(cases), "torch": torch, "F": F}
    exec(text, scope)
    return scope["run"], text


@on_ranks(2)
def test_random_programs():
    cases.name_groups()
    rewritten = 0
    for seed in range(40):
        function, text = program(seed)
        with naming(text):
            module = by_make_fx(function, inputs())
            rewritten += sum(each.fate == "rewritten" for each in rewrite(module))
            assert_same_results(module, function, inputs(), rtol=1e-4, atol=1e-4)
    assert rewritten > 15
