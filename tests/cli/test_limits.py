"""`sharded plan` and `sharded generate` state their limits, and refuse what exceeds them before doing the work."""

import math
import time

import pytest
import transformers

from sharded import Mesh, MeshShardingSpec, plan_reshard
from sharded.cli import generate, main
from sharded.layout import planner
from sharded.models.generation import read_prompt
from sharded.specs.mesh_spec import layout_of
from tests.models.models import SMOLLM, tiny

CONTEXT = 16


def status_of(arguments):
    try:
        return main(arguments)
    except SystemExit as exit:
        return exit.code


def refusal(arguments, capsys):
    assert status_of(arguments) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert not printed.out and len(line) < 300
    return line


def plan(shape, mesh, source, target, *flags):
    return ["plan", "--shape", shape, "--mesh", mesh, "--from", source, "--to", target, *flags]


@pytest.mark.parametrize(
    "command, limits",
    [("plan", ["262,144 ranks", "10 axes", "120,000 moves"]), ("generate", ["64 ranks", "1,000,000 new", "context"])],
)
def test_the_help_states_the_limits(command, limits, capsys):
    assert status_of([command, "--help"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert [limit for limit in limits if limit not in text] == []


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (plan("8", "1000000000", "S0", "R"), "262,144 ranks"),
        (plan("8,8", "100000x100000", "S0,S1", "R,R"), "262,144 ranks"),
        (plan("8", "x".join("1" * 11), "S0", "R"), "10"),
        (plan("9" * 400, "2", "S0", "R"), "2**63 - 1"),
        (plan("9" * 5000, "2", "S0", "R"), "2**63 - 1"),
        (plan("4294967296,4294967296", "2", "S0,R", "R,R"), "2**63 - 1 elements"),
        (plan(",".join("1" * 65), "2", ",".join("R" * 65), ",".join("R" * 65)), "the limit is 64"),
        (plan("64,64", "2x2x2x2x2x2", "S012,S345", "S543,S210", "--no-direct"), "120,000 moves"),
        (plan("64,64,64", "64x64x64", "S0,S1,S2", "S2,S0,S1", "--bandwidth", "1e9,1e10,1e11"), "moves times ranks"),
        (plan("8", "2", "S0", "R", "--bandwidth", "1e-320"), "bandwidth must be"),
        (plan("8", "2", "S0", "R", "--latency", "1e308"), "latency must be"),
        (plan("1,024", "2", "S0", "R"), "write 1024"),
    ],
    ids=lambda value: " ".join(value)[:70] if isinstance(value, list) else "",
)
def test_plan_refuses_at_once(arguments, cause, capsys):
    start = time.process_time()
    assert cause in refusal(arguments, capsys)
    assert time.process_time() - start < 5


def test_plan_takes_a_large_cluster_and_a_near_target_on_many_axes(capsys):
    assert main(plan("16384,16384", "8x16x16x8", "S012,S3", "S01,S3")) == 0
    assert "1. all_gather on axis 2" in capsys.readouterr().out
    assert main(plan("64,64", "2x2x2x2x2x2", "S012,S345", "S012,S34", "--no-direct")) == 0
    assert "1. all_gather on axis 5" in capsys.readouterr().out


@pytest.mark.parametrize("shape", [(256, 512), (32, 16, 16), (8, 4, 4, 8)])
def test_the_searches_that_the_help_promises_run_to_their_end(shape):
    source = layout_of(MeshShardingSpec(Mesh(shape), "R,R,R", pending=[0]), [8, 8, 8])
    assert planner._most_moves(source, planner._MAX_STOPS) == math.inf


def test_only_the_command_limits_a_search(monkeypatch, capsys):
    monkeypatch.setattr(planner, "MAX_MOVES", 0)
    monkeypatch.setattr(planner, "_TRIAL_WORK", 0)
    assert "too large" in refusal(plan("14,6", "2x2", "S0,S1", "S0,R", "--no-direct"), capsys)
    source, target = (MeshShardingSpec(Mesh((2, 2)), text) for text in ("S0,S1", "S0,R"))
    assert [step.kind for step in plan_reshard((14, 6), source, target, direct=False).steps] == ["all_gather"]


@pytest.mark.parametrize("shape", ["64, 32", "64x32", "(64, 32)", " 64 32 ", "64;32", "torch.Size([64, 32])"])
def test_plan_reads_a_shape_as_it_is_pasted(shape, capsys):
    assert main(plan(shape, "2X2", "S0,S1", "R,R", "--dtype", "BF16")) == 0
    assert "1,536 elements (3,072 bytes)" in capsys.readouterr().out


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    tiny("gpt2", vocab_size=49152, max_position_embeddings=CONTEXT).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM, chat_template=None).save_pretrained(folder)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    return str(folder)


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--prompt", " the" * (CONTEXT + 1)], "has 17 tokens, but the limit is the model's context of 16"),
        (["--prompt", "café".encode("latin-1").decode(errors="surrogateescape")], "not UTF-8 at character 4"),
        (["--prompt", ""], "the prompt is empty"),
        (["--ranks", "65"], "the limit is 64"),
        (["--max-new-tokens", "1,000,001"], "the limit is 1,000,000"),
        (["--max-new-tokens", "9" * 5000], "--max-new-tokens"),
    ],
    ids=["long", "Latin-1", "empty", "ranks", "tokens", "digits"],
)
def test_generate_refuses_before_any_rank_starts(short_model, flags, cause, capsys, monkeypatch):
    monkeypatch.setattr(generate, "run_on_ranks", lambda *args: pytest.fail("it started ranks"))
    assert cause in refusal(["generate", "--model", short_model, *flags], capsys)


def test_a_prompt_may_fill_the_context(short_model):
    assert read_prompt(short_model, " the" * CONTEXT).room == 1


@pytest.mark.slow
def test_the_reply_ends_when_the_context_is_full(short_model, capfd):
    assert main(["generate", "--model", short_model, "--prompt", " the" * 13, "--device", "cpu", "--check"]) == 0
    notes = capfd.readouterr().err
    assert "context is full" in notes and "\n4 tokens in" in notes and "check passed" in notes


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (plan("8", "2", "R", "S" + "0" * 100_000), "too long"),
        (plan("8", "2", "R," * 50_000, "S0"), "too long"),
        (["compare", "a", "b", "--filter", "a{99999999999}"], "not a regular expression"),
        (["compare", "a", "b", "--filter", "(" * 5000], "not a regular expression"),
        (["compare", "a", "b", "--filter", "a{" + "9" * 5000 + "}"], "not a regular expression"),
        (["compare", "~nobody-here/a", "b"], "~nobody-here/a"),
    ],
    ids=["axes", "dims", "repeats", "nesting", "digits", "home"],
)
def test_an_absurd_argument_gets_one_line(arguments, cause, capsys):
    assert cause in refusal(arguments, capsys)
