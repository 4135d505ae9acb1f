"""What is public stays as it is in every later release. Add names and keywords; never change or remove one."""

import inspect
import re
from pathlib import Path

import torch

import sharded
from sharded.cli import main

PINNED = Path(__file__).parent / "fixtures/public-names.txt"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def describe(name, value):
    if inspect.ismodule(value):
        for inner in value.__all__:
            yield from describe(f"{name}.{inner}", getattr(value, inner))
    elif not inspect.isclass(value):
        yield name + signature(value)
    else:
        ours = [each for each in value.__mro__ if each.__module__.startswith("sharded")]
        yield f"class {name}({', '.join(each.__name__ for each in value.__mro__[1:-1] if each not in ours)})"
        for member, item in sorted({key: item for each in ours[::-1] for key, item in vars(each).items()}.items()):
            torchs = value is sharded.ShardedTensor and hasattr(torch.Tensor, member) and member != "gather"
            constructor = member == "__init__" and not hasattr(value, "from_module")  # layers are made by that alone
            if (constructor or not member.startswith("_")) and not torchs:
                is_function = inspect.isfunction(getattr(item, "__func__", item))
                yield f"{name}.{member}" + (signature(getattr(value, member)) if is_function else "")


def public_names():
    ops = ("all_reduce", "reduce_scatter", "all_gather", "rms_norm", "add_rms_norm", "add_rms_norm2")
    return [*describe("sharded", sharded), *(str(getattr(torch.ops.sharded, op).default._schema) for op in ops)]


def test_names_and_signatures_are_pinned():
    assert public_names() == PINNED.read_text().splitlines()


def test_commands_keep_their_flags(capsys):
    flags = {
        "generate": "--model --ranks --device --prompt --max-new-tokens --dtype --check --compile --adapter "
        "--revision --trust-remote-code --system --repetition-penalty --sample --temperature --top-k --top-p --min-p "
        "--seed",
        "fit": "--model --ranks --memory --context --batch --train --dtype --revision --trust-remote-code",
        "plan": "--shape --mesh --from --to --pending --no-direct --latency --bandwidth --dtype",
        "compare": "--rtol --atol --filter --json --plot",
        "info": "",
    }
    for command, expected in flags.items():
        try:
            main([command, "--help"])
        except SystemExit:
            listed = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
        assert listed == set(expected.split())
