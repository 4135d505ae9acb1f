import os
import pickle
import sys
import weakref

import pytest
import torch

from sharded.cli import main
from sharded.debug import files
from tests.debug.folders import LAYOUTS, compare, cut, info_of, pairs, report, save, statuses, values


@pytest.mark.parametrize("text, shape, cuts, sizes", LAYOUTS, ids=[layout[0] for layout in LAYOUTS])
def test_sglang_dumps_compare_and_each_rank_is_found_out(runs, text, shape, cuts, sizes):
    whole = values(*shape)
    ranks = cut(whole, cuts, sizes)
    faulty = [rank for rank, (_, piece) in enumerate(ranks) if piece.numel()]
    for index, name in enumerate(["clean", *faulty]):
        save(runs[0], name, whole, text, index=index)
        for rank, (place, piece) in enumerate(ranks):
            piece = piece.clone()
            piece.view(-1)[-1:] += rank == name
            save(runs[1], name, piece, text, info_of(place, sizes), rank=rank, index=index)
    status, first, tensors = report(*runs)
    assert (status, first["name"], tensors["clean"]["status"], tensors["clean"]["abs_error"]) == (1, "0", "match", 0)
    for rank in faulty:
        worst = tensors[str(rank)]["worst"]
        assert worst["target"] - 1 == worst["baseline"] == whole[tuple(worst["index"])]
        assert rank in worst["ranks"] if "partial" in text else worst["ranks"] == [rank]


def test_what_real_dumpers_write(runs):
    whole = values(4, 6)
    for rank in 0, 1:
        tp = {"tp_rank": rank, "tp_size": 2, "pp_rank": 0, "pp_size": 1, "vpp_rank": None, "vpp_size": None}
        megatron, moe = tp | {"sp_rank": rank, "sp_size": 2}, tp | {"moe_ep_rank": rank, "moe_ep_size": 2}
        rows, columns = whole.chunk(2)[rank], whole.chunk(2, 1)[rank]
        cases = [(rows, "t[sp] h", megatron), (columns, "t h[tp]", megatron), (rows, "e[ep] h", moe)]
        cases += [(whole, "t h # tp:replicated", moe), (whole, None, tp), (whole.tolist(), None, tp)]
        cases += [(whole, "t h[tp]", {"tp_rank": 0, "tp_size": 1, "pp_rank": rank, "pp_size": 2})]
        for index, case in enumerate(cases):
            save(runs[0], f"a___{index}", whole, index=index)
            path = save(runs[1], f"a___{index}___recompute_status=disabled", *case, rank=rank, index=index)
            content = torch.load(path)
            content["meta"]["megatron_parallel_info"] = content["meta"]["sglang_parallel_info"]
            content["meta"]["sglang_parallel_info"] = {"distributed_error": True}
            torch.save(content, path)
    for folder in runs:
        save(folder, "rids", ["a", "b"])
    torch.save(whole, runs[0] / "bare.pt")
    torch.save(torch.nn.Parameter(whole), runs[1] / "forward_pass_id=0___rank=0___name=bare___dump_index=9.pt")
    assert statuses(*runs) == {f"a___{index}": "match" for index in range(7)} | {"rids": "skipped", "bare": "match"}
    assert compare(*runs)[0] == 0


def test_torchs_first_format_is_read_wherever_torch_reads_it_safely(runs):
    for folder, is_zip in zip(runs, (False, True), strict=True):
        folder.mkdir(exist_ok=True)
        torch.save(torch.ones(3), folder / "bare.pt", _use_new_zipfile_serialization=is_zip)
    try:
        torch.load(runs[0] / "bare.pt", weights_only=True)
    except pickle.UnpicklingError:
        status, text = compare(*runs)
        assert status and "can't load safely; save it again" in text
    else:
        assert statuses(*runs) == {"bare": "match"}


def test_execution_order_is_by_step_then_stage_then_index(runs):
    order = [(2, 0, 9, "z"), (2, 0, 10, "x___layer_id=0"), (2, 1, 1, "x___layer_id=1"), (10, 0, 1, "a")]
    for folder, shift in zip(runs, (0, 1), strict=True):
        for value, (step, stage, index, name) in enumerate(order):
            save(folder, name, torch.tensor(value + shift), info={"pp_rank": stage}, step=step, rank=stage, index=index)
    lines = compare(*runs)[1].splitlines()
    assert lines[0] == "First divergence: z, at step 2"
    assert [line.split("  ")[0] + line[6:20].strip() for line in lines[5:9]] == [
        "2z",
        "2x (layer_id=0)",
        "2x (layer_id=1)",
        "10a",
    ]


def test_a_name_that_recurs_pairs_call_by_call(runs):
    pairs(runs, x=(values(2), values(2)))
    pairs(runs, x=(values(3), values(3) + 1))
    status, text = compare(*runs)
    assert status == 1 and text.startswith("First divergence: x (call 2), at step 0") and "match: 1" in text


def test_the_report(runs):
    expected = torch.tensor([[3.0, 0], [0, 4]])
    pairs(runs, same=(expected, expected), gone=(expected, None), new=(None, expected))
    pairs(runs, off=(expected, expected + torch.tensor([[0, 0], [0.5, 0]])), flat=(expected, expected.flatten()))
    assert compare(*runs) == (
        1,
        """First divergence: off, at step 0
  worst element: [1, 0], on rank 0, is 0.5; the baseline has 0
  1 of 4 elements exceed rtol=0.0001, atol=0.0003

step  name  shape   dtype    abs error  rel error  result
0     same  [2, 2]  float32  0.00e+00   0.00e+00   match
0     new   -       -        -          -          missing (baseline: there is no such tensor)
0     gone  -       -        -          -          missing (target: there is no such tensor)
0     off   [2, 2]  float32  5.00e-01   1.00e-01   differs
0     flat  [4]     float32  -          -          differs (the shape is [4], but the baseline's is [2, 2])

match: 1, differs: 2, missing: 2
""",
    )
    assert [compare(*runs, "--filter", name)[0] for name in ("^sa", "gone", "new", "nothing")] == [0, 1, 1, 2]


def test_tolerances_follow_the_dtype(runs):
    x = torch.linspace(-2, 2, 400, dtype=torch.float64)
    noise = {"float64": (1e-13, 1e-8), "float32": (1e-6, 1e-3), "float16": (2e-3, 0.05), "bfloat16": (0.02, 0.3)}
    noise |= {"complex64": (1e-6, 1e-3), "float8_e4m3fn": (0.01, 1), "int32": (0, 1), "bool": (0, 2)}
    for name, errors in noise.items():
        dtype = getattr(torch, name)
        pairs(runs, **{f"{name} {fails}": (x.to(dtype), (x + errors[fails]).to(dtype)) for fails in (0, 1)})
    pairs(runs, **{"mixed 0": (x, x.bfloat16()), "large 1": (torch.tensor(2**60), torch.tensor(2**60 + 1))})
    pairs(runs, **{"tiny 1": (x.float() * 1e-9, x.float() * 2e-9), "empty 0": (x[:0], x[:0])})
    for name, extreme in ("masked", -1e9), ("outlier", 1e9):
        hidden = torch.cat([x, torch.full((500 if name == "masked" else 5,), extreme)]).float()
        pairs(runs, **{f"{name} 1": (hidden, hidden + 0.01)})
    found = statuses(*runs)
    assert found == {name: "differs" if name.endswith("1") else "match" for name in found} and len(found) == 22
    for flags, status in ("--atol 0.01", 0), ("--rtol 1", 0), ("--rtol 0 --atol 0", 1), ("--rtol 0 --atol 9e-4", 1):
        assert compare(*runs, "--filter", "float32", *flags.split())[0] == status


def test_the_tail_of_rounding_noise_passes_but_no_fault_hides_in_it(runs):
    x = torch.linspace(1, 2, 3000)
    noisy = x + 1e-5 * x.mul(1e4).sin()
    tail, spike, third = noisy.clone(), noisy.clone(), noisy.clone()
    tail[7] += 1e-3
    spike[7] += 1e-2
    third[:1000] += 1e-3
    pairs(runs, tail=(x, tail), spike=(x, spike), third=(x, third), alone=(x, x + (tail - noisy)))
    assert statuses(*runs) == {"tail": "match", "spike": "differs", "third": "differs", "alone": "differs"}
    assert statuses(*runs, "--rtol", 1e-4)["tail"] == "differs"


def test_nan_and_infinity_must_be_on_both_sides(runs):
    numbers = 1.0, torch.nan, torch.inf, -torch.inf
    pairs(runs, **{f"{a} {b}": (torch.tensor([2, a]), torch.tensor([2, b])) for a in numbers for b in numbers})
    for name, tensor in report(*runs, "--rtol", 1e308, "--atol", 1e308)[2].items():
        a, b = name.split()
        assert (tensor["status"], tensor["abs_error"]) == (("match", 0) if a == b else ("differs", "inf"))


def test_the_worst_element_of_a_large_tensor(runs):
    expected = torch.ones(3, 200_000)
    found = expected.clone()
    found[0, 5], found[2, 77] = 2, 4
    pairs(runs, x=(expected, found))
    first = report(*runs)[1]
    assert (first["worst"]["index"], first["failing_elements"], first["abs_error"]) == ([2, 77], 2, 3)
    assert first["rel_error"] == pytest.approx(((found - expected).norm() / expected.norm()).item())


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_files_are_named_and_the_rest_compared(runs, tmp_path):
    def edit(**changes):
        def change(path):
            content = torch.load(path)
            content["meta"]["sharded"] |= changes
            torch.save(content, path)

        return change

    damages = [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("hello"), "truncated"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "torch.save didn't write it"),
        (lambda path: (path.unlink(), path.mkdir()), "not a regular file"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "neither a tensor nor"),
        (lambda path: torch.save({"value": "text", "meta": {}}, path), "holds no tensor"),
        (lambda path: torch.save({"value": MakesAFolder(tmp_path / "ran")}, path), "unsafe"),
        (lambda path: torch.save(torch.ones(3, device="meta"), path), "no values"),
        (lambda path: torch.save({"value": values(3), "meta": {"dims": "h[xp]"}}, path), "unknown word 'xp'"),
        (lambda path: torch.save({"value": values(3), "meta": {"dims": "b h"}}, path), "don't fit"),
        (edit(version=2), "needs a newer torch-sharded"),
        (edit(spans=[[[0, 4]]]), "layout is damaged"),
        (edit(shape=None), "layout is damaged"),
    ]
    pairs(runs, **{f"t{index}": (values(3), values(3)) for index in range(len(damages) + 1)})
    paths = [next(runs[1].glob(f"*name=t{index}.pt")) for index in range(len(damages))]
    for path, (damage, _) in zip(paths, damages, strict=True):
        damage(path)
    status, _, tensors = report(*runs)
    for index, (_, cause) in enumerate(damages):
        (note,) = tensors[f"t{index}"]["notes"]
        assert tensors[f"t{index}"]["status"] == "unusable" and str(paths[index]) in note and cause in note
    assert (status, tensors[f"t{len(damages)}"]["status"]) == (1, "match") and not (tmp_path / "ran").exists()
    assert compare(*runs, "--filter", "t0")[0] == 2


def test_stray_files_are_named(runs):
    pairs(runs, x=(values(3), values(3)))
    (runs[1] / "notes\x1b[2J.txt").touch()
    status, text = compare(*runs)
    assert status == 0 and r"notes\x1b[2J.txt is not a .pt file" in text
    (runs[1] / "step=last___name=x.pt").touch()
    status, text = compare(*runs)
    assert status == 1 and "step=last___name=x.pt: its name is not like" in text


def test_a_missing_or_unmentioned_rank(runs):
    for name, dims in ("short", "h[tp]"), ("silent", "h"):
        save(runs[0], name, values(4))
        save(runs[1], name, values(4), dims, {"tp_rank": 0, "tp_size": 2})
    status, _, tensors = report(*runs)
    assert (status, tensors["short"]["status"], tensors["silent"]["status"]) == (1, "missing", "unusable")
    assert "tp rank 1 is missing" in tensors["short"]["notes"][0] and "tp is active" in tensors["silent"]["notes"][0]


def test_unusable_input_is_one_line(runs, tmp_path, capsys, monkeypatch):
    pairs(runs, x=(values(3), values(3)))
    (tmp_path / "empty").mkdir()
    cases = [
        ([runs[0], tmp_path / "empty"], "holds no dump files"),
        ([tmp_path, runs[1]], " does\n"),
        ([runs[0], tmp_path / "absent"], "doesn't exist"),
        ([runs[0], next(runs[1].iterdir())], "is not a folder"),
        ([*runs, "--plot", tmp_path / "plot.doc"], "image format"),
        ([*runs, "--plot", tmp_path / "absent" / "plot.png"], "doesn't exist"),
    ]
    for arguments, cause in cases:
        assert compare(*arguments) == (2, "")
        error = capsys.readouterr().err
        assert cause in error and error.count("\n") == 1
    for flags in ["--rtol=-1"], ["--atol", "nan"], ["--atol", "0,1"], ["--filter", "*.mlp"]:
        with pytest.raises(SystemExit, match="2"):
            main(["compare", *map(str, runs), *flags])
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert compare(*runs, "--plot", tmp_path / "plot.png")[0] == 2 and "needs matplotlib" in capsys.readouterr().err


def test_plot_and_progress(runs, tmp_path, capsys, monkeypatch):
    x = values(3)
    pairs(runs, same=(x, x), off=(x, x + 1), nan=(x, x * torch.nan), **{"$\\gone$": (x, None)})
    assert compare(*runs)[0] == 1 and not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert compare(*runs, "--plot", tmp_path / "plot.svg")[0] == 1 and "] 3/4" in capsys.readouterr().err
    assert "First divergence: off" in (tmp_path / "plot.svg").read_text()


def test_one_pair_of_tensors_is_in_memory_at_a_time(runs, monkeypatch):
    pairs(runs, **{f"t{index}": (values(3), values(3)) for index in range(10)})
    storages, alive, load = [], [], files.load

    def counting(path):
        value, meta = load(path)
        storages.append(weakref.ref(value.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return value, meta

    monkeypatch.setattr(files, "load", counting)
    assert compare(*runs)[0] == 0 and alive == [1, 2] * 10
