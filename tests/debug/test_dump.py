import shutil

import pytest
import torch
import torch.distributed as dist

import sharded
from sharded import ChunkShardingSpec, Mesh, MeshShardingSpec, ShardedTensor
from sharded.debug import dump
from sharded.tensor.state import deferred_residual_of, form_of
from tests.commands import FIXTURES
from tests.debug.folders import assembled, compare, report, shared_folder
from tests.oracle import layouts, pending, rank, shard, world
from tests.ranks import on_ranks


def states(cases):
    return [(form_of(each), deferred_residual_of(each)) for each, _ in cases if isinstance(each, ShardedTensor)]


def check_dumps(cases):
    """`cases` has tensors and their values. Our spans must give those, and so must SGLang's words, where we use any."""
    with shared_folder() as folder:
        before = states(cases)
        with sharded.trace() as collectives:
            for name, (tensor, _) in enumerate(cases):
                dump(folder / "ours", str(name), tensor)
        assert not collectives.events
        assert before == states(cases)
        (folder / "theirs").mkdir(exist_ok=True)
        for path in (folder / "ours").glob(f"*rank={rank()}_*"):
            content = torch.load(path, weights_only=True)
            if content["meta"].pop("sharded") and content["meta"]["dims"]:
                torch.save(content, folder / "theirs" / path.name)
        dist.barrier()
        if rank() == 0:
            ours, theirs = assembled(folder / "ours"), assembled(folder / "theirs")
            assert len(ours) == len(cases) and len(theirs) > len(cases) / 2
            for name, found in (*ours.items(), *theirs.items()):
                torch.testing.assert_close(found, cases[int(name)][1].cpu())


@on_ranks(1, 3)
def test_every_kind_of_tensor():
    x, row = torch.randn(2, 7), torch.randn(5)
    cases = [(x, x), (sharded.ReplicatedTensor(x), x), (x.sum(), x.sum()), (shard(x[:0], 1), x[:0])]
    cases += [(tensor, x) for tensor in layouts(x)] + [(shard(x, 1).T[2:], x.T[2:]), (shard(row, 0)[3], row[3])]
    cases += [(shard(x.to(dtype), 1), x.to(dtype)) for dtype in (torch.bool, torch.float8_e4m3fn, torch.complex64)]
    cases += [pending(2, 7), pending(), pending(4, dtype=torch.bfloat16), pending(4, dtype=torch.int64)]
    for residual in x, shard(x, 0), shard(x, 1):
        term, total = pending(2, 7, owned=True)
        cases.append((residual + term, x + total))
        assert deferred_residual_of(cases[-1][0])
    check_dumps(cases)


@on_ranks(4)
def test_meshes_with_replicas_and_pending_sums():
    mesh, x = Mesh((2, 2), ("dp", "tp")), torch.randn(3, 5)
    cases = [(shard(x, MeshShardingSpec(mesh, text)), x) for text in ("R,R", "S0,R", "R,S1", "S1,S0", "S10,R", "R,S01")]
    for text in "S0,S1", "S1,S0", "R,S0", "R,S1", "R,S01":
        product = shard(x, MeshShardingSpec(mesh, text)) @ x.T
        assert form_of(product).layout.pending
        cases += [(product, x @ x.T), (product.clone() + x[:, :3], x @ x.T + x[:, :3]), (product[2, 1], x[2] @ x[1])]
    cases += [(shard(x, MeshShardingSpec(mesh, text))[2, 4], x[2, 4]) for text in ("S0,R", "S1,S0")]
    check_dumps(cases)


@on_ranks(4)
def test_the_rank_at_fault_is_named_by_its_global_number():
    mesh, x = Mesh((2, 2)), torch.randn(4, 3)
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    own = x + (rank() == 3)
    spoiled = {
        "plain": own,
        "mesh": shard(own, MeshShardingSpec(mesh, "S1,R")),
        "subgroups": sharded.shard_tensor(own, ChunkShardingSpec(0, [1, 0]), None, group),
    }
    with shared_folder() as folder:
        for name, tensor in spoiled.items():
            dump(folder / "clean", name, x)
            dump(folder / "spoiled", name, tensor)
        dump(folder / "clean", "sums", x)
        dump(folder / "spoiled", "sums", ShardedTensor.from_partial(own / 2, group))
        dist.barrier()
        if rank() == 0:
            tensors = report(folder / "clean", folder / "spoiled")[2]
            assert [tensors[name]["worst"]["ranks"] for name in spoiled] == [[3]] * 3
            assert all(each["status"] == "differs" and "replicas" in each["notes"][0] for each in tensors.values())
    dist.destroy_process_group(group)


@on_ranks(3)
def test_another_runs_folder_is_refused_on_every_rank():
    with shared_folder() as folder:
        if rank() == 0:
            shutil.copytree(FIXTURES / "dump-v1", folder / "old")  # of 2 ranks
        dist.barrier()
        with pytest.raises(ValueError, match="another run's dump"):
            dump(folder / "old", "x", torch.ones(world()))
        assert compare(folder / "old", FIXTURES / "dump-v1")[0] == 0


def test_version_1_still_loads(tmp_path):
    x = torch.arange(6.0).view(2, 3)
    expected = {"plain": x, "split/columns": x, "pending": 3 * x, "deferred": 4 * x, "owned": x[1, 2]}
    for name, tensor in expected.items():
        dump(tmp_path, name, tensor)
    dump(tmp_path, "output", torch.tensor([3.0, 12.0]))
    status, _, tensors = report(tmp_path, FIXTURES / "dump-v1", "--rtol", 0, "--atol", 0)
    assert (status, list(tensors)) == (0, [*expected, "output"])

    shutil.copytree(FIXTURES / "dump-v1", tmp_path / "short", ignore=shutil.ignore_patterns("*rank=1*pending*"))
    status, first, _ = report(tmp_path, tmp_path / "short")
    assert (status, first["name"], first["notes"]) == (1, "pending", ["target: there is no file from rank 1"])


def test_files_follow_sglangs_convention(tmp_path):
    dump(tmp_path, "h.0", torch.nn.Parameter(torch.arange(1000.0))[:3])
    (path,) = tmp_path.iterdir()
    content = torch.load(path, weights_only=True)
    assert path.name == "step=0___rank=0___dump_index=1___name=h.0.pt" and list(content) == ["value", "meta"]
    assert content["value"].tolist() == [0, 1, 2] and content["value"].untyped_storage().nbytes() == 12
    assert content["meta"]["sglang_parallel_info"] == {"tp_rank": 0, "tp_size": 1}
    assert (content["meta"]["dims"], content["meta"]["sharded"]["version"]) == ("d0 # tp:replicated", 1)


def test_no_name_escapes_or_collides(tmp_path):
    names = ["../up", str(tmp_path / "root"), "a\\b", "..", "a___rank=7", "a/b", "a%2Fb", "\0\n", "层", "x_", "x.pt"]
    names += ["n" * 400 + "1", "n" * 400 + "2", "层" * 100]
    folder = tmp_path / "new" / "folder"
    for number, name in enumerate(names):
        dump(str(folder), name, torch.tensor(number))
    assert [path.parent for path in tmp_path.rglob("*") if path.is_file()] == [folder] * len(names)
    found = assembled(folder)
    assert [found[name].item() for name in names[:-3]] == list(range(len(names) - 3)) and len(found) == len(names)


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    def fail(content, file):
        file.write(b"half")
        assert not list(tmp_path.glob("*.pt"))
        raise OSError("no space left")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError, match="no space"):
        dump(tmp_path, "x", torch.ones(1))
    assert not list(tmp_path.iterdir())


def test_an_emptied_folder_starts_afresh(tmp_path):
    for _ in range(2):
        dump(tmp_path / "run", "x", torch.eye(2).to_sparse())
        assert [path.name for path in (tmp_path / "run").iterdir()] == ["step=0___rank=0___dump_index=1___name=x.pt"]
        assert torch.equal(assembled(tmp_path / "run")["x"], torch.eye(2))
        shutil.rmtree(tmp_path / "run")


def test_bad_arguments(tmp_path):
    x = torch.ones(1)
    cases = [(None, "x", x), ("", "x", x), (tmp_path, "", x), (tmp_path, 3, x), (tmp_path, "x", [x])]
    for arguments in *cases, (tmp_path, "x", x.to("meta")):
        with pytest.raises(ValueError):
            dump(*arguments)
    assert not list(tmp_path.iterdir())
