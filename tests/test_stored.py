"""What a release has stored opens whole today. fixtures/write_release.py wrote the files, with that release."""

import pickle
import pickletools
import typing

import pytest
import torch
import torch.distributed.checkpoint as dcp

import sharded
from sharded.tensor.state import form_of
from tests.commands import FIXTURES, python
from tests.debug.folders import assembled
from tests.fixtures import write_programs, write_release
from tests.oracle import assert_exact, assert_matches, rank
from tests.ranks import on_cpus, on_ranks, pool_of

RELEASES = ["08f3221"]


@on_ranks(2, release=RELEASES)
def test_shards(release):
    today = write_release.tensors()
    stored = torch.load(FIXTURES / release / f"shards-rank{rank()}.pt", weights_only=True)
    assert stored.keys() == today.keys() and isinstance(stored["parameter"], torch.nn.Parameter)
    for name, (tensor, value) in today.items():
        assert form_of(stored[name]) is form_of(tensor), name
        assert_exact(stored[name], value)

    (stored_shard,) = torch.load(FIXTURES / release / f"local-shards-rank{rank()}.pt", weights_only=False)
    (shard,) = today["split"][0].local_shards()
    assert stored_shard.metadata == shard.metadata and torch.equal(stored_shard.tensor, shard.tensor)


@on_ranks(2, release=RELEASES, how=["copied", "assigned", "checkpoint"])
@torch.no_grad()
def test_state_dicts(release, how):
    reference, model = write_release.plain_model(), sharded.parallelize(write_release.plain_model())
    for parameter in model.parameters():
        parameter.zero_()
    if how == "checkpoint":
        dcp.load(model.state_dict(), checkpoint_id=FIXTURES / release / "checkpoint")
    else:
        stored = torch.load(FIXTURES / release / f"state-dict-rank{rank()}.pt", weights_only=True)
        model.load_state_dict(stored, assign=how == "assigned")
    for name, expected in reference.named_parameters():
        assert_exact(model.get_parameter(name), expected)
    ids = torch.tensor([[1, 5, 3]])
    assert_matches(model(ids).logits, reference(ids).logits)


@pytest.mark.parametrize("release", RELEASES)
def test_dumps(release):
    values = write_release.VALUES
    expected = dict.fromkeys(["split", "parameter", "on a mesh"], values)
    expected |= {"transposed": values.T, "scalar": values[2, 1], "pending": 3 * values, "deferred": 4 * values}
    expected["fused"] = write_release.plain_model().model.layers[0].self_attn.qkv_proj.weight.detach()
    torch.testing.assert_close(assembled(FIXTURES / release / "dump"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("release", RELEASES)
def test_specs_meshes_and_metadata(release):
    stored = pickle.loads((FIXTURES / release / "descriptions.pickle").read_bytes())
    today = pool_of(2, "cpu").run(write_release.descriptions)[0]
    assert stored == today
    assert [str(each) for each in stored.values()] == [str(each) for each in today.values()]
    assert torch.load(FIXTURES / release / "spec.pt", weights_only=True) == today["chunk spec"]


@pytest.mark.parametrize("folder", [*RELEASES, "programs-v1"])
def test_the_ops_of_stored_graphs(folder):
    """An op may only gain arguments at the end, with defaults."""
    today = {each.name: each for each in write_programs.schemas()}
    for line in (FIXTURES / folder / "op-schemas.txt").read_text().splitlines():
        stored = torch._C.parse_schema(line)
        assert today[stored.name].is_backward_compatible_with(stored), line


@pytest.mark.slow
@on_cpus(2)
@torch.no_grad()
def test_exported_programs():
    reference = write_release.plain_model()  # which imports the class of the program's result
    program = torch.export.load(FIXTURES / "programs-v1" / f"rank{rank()}.pt2").module()
    for tokens in 3, 19:
        inputs = {"input_ids": torch.randint(7, (1, tokens)), "use_cache": False}
        assert_matches(program(**inputs).logits, reference(**inputs).logits)
    with pytest.raises(sharded.ShardingError, match="rank 1 runs a program of format version 2; upgrade"):
        torch.ops.sharded._check_exporter(1 + rank(), rank(), 2, torch.distributed.group.WORLD.group_name)


@pytest.mark.slow
def test_a_pickle_loads_before_the_package_is_imported():
    path = FIXTURES / RELEASES[0] / "descriptions.pickle"
    result = python("-c", "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['mesh'])", path)
    assert result.stdout == "Mesh((2, 4), names=('dp', 'tp'))\n", result.stderr


def test_new_pickles_name_no_module_that_may_move():
    today = pickle.dumps(pool_of(2, "cpu").run(write_release.descriptions)[0], protocol=2)
    named = {argument for opcode, argument, _ in pickletools.genops(today) if opcode.name == "GLOBAL"}
    ours = {name.replace(" ", ".") for name in named if name.startswith("sharded")}
    public = {f"sharded.{name}" for name in sharded.__all__}
    assert "sharded.ChunkShardingSpec" in ours and ours <= public | sharded.stored_names.STORED_NAMES.keys()


def test_a_pickle_of_a_model_with_only_norms_loads_with_its_hooks():
    """A model with any other parallel layer can't be pickled."""
    model, output = pickle.loads((FIXTURES / "model-of-norms-660ae75.pickle").read_bytes())
    assert_matches(model(torch.ones(2, 4)).detach(), output)


def test_a_pickle_of_a_public_function_loads():
    assert pickle.loads(b"csharded.scatter\nshard_tensor\n.") is sharded.shard_tensor
    assert pickle.loads(b"csharded.nn.parallelize\nparallelize\n.") is sharded.parallelize


def test_renamed_classes_keep_their_type_hints():
    assert all(typing.get_type_hints(each) for each in (sharded.Mesh, sharded.ChunkShardingSpec, sharded.nn.RMSNorm))
