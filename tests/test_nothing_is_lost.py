"""Each way to store a ShardedTensor gives the whole tensor, or is refused and leaves older files as they were."""

import copy
import gc
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_optimizer_state_dict

from sharded import (
    CollectiveError,
    Mesh,
    MeshShardingSpec,
    ShardedTensor,
    ShardingError,
    parallelize,
    saving_shards,
    shard_parameter,
)
from tests.forked import forked_pool
from tests.oracle import assert_exact, communicates, even, rank, refused, shard, whole
from tests.ranks import pool_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

VALUES = torch.arange(1.0, 15.0).view(7, 2)  # on 3 ranks, its rows are uneven and one rank has no column


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 7), nn.LayerNorm(7), nn.Linear(7, 4))


def split_mlp():
    return parallelize(mlp(), {"0": "column", "2": "row"})


def both_ways(values):
    return {"rows": shard(values, 0), "columns": shard(values, 1), "plain": values.clone()}


def assert_holds(values, **source):
    found = {name: torch.zeros_like(values) for name in ("rows", "columns", "plain")}
    dcp.load(found, no_dist=True, **source)
    torch.testing.assert_close(found, dict.fromkeys(found, values), rtol=0, atol=0)


def pickle_shards(folder):
    model, path = split_mlp(), folder / f"{rank()}.pt"
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    torch.save(VALUES, path)
    for value in model.state_dict(), optimizer.state_dict(), optimizer, [(model[0].weight.grad,)]:
        for save in [
            lambda value: torch.save(value, path),
            lambda value: torch.save(obj=value, f=str(path), _use_new_zipfile_serialization=False),
            lambda value: torch.save(value, folder / "new.pt"),
            pickle.dumps,
        ]:
            with refused(ShardingError, "save_pretrained.*saving_shards"):
                save(value)
        with communicates():
            copy.deepcopy(value)
    with refused(ShardingError, "parallel layer"):
        torch.save(model, path)
    with refused(RuntimeError):
        safetensors.torch.save_file(model.state_dict(), path)
    with refused(RuntimeError):
        safetensors.torch.save_model(model, str(path))
    assert torch.equal(torch.load(path), VALUES) and not (folder / "new.pt").exists()
    with communicates(), saving_shards():
        torch.save(model.state_dict(), path)
    assert_exact(torch.load(path)["0.weight"], whole(model[0].weight.detach()))
    with refused(ShardingError):
        pickle.dumps(model[0].weight)


def test_pickling_a_shard_has_to_be_asked_for(tmp_path):
    pool_of(3).run(pickle_shards, tmp_path)


def test_a_shard_that_a_rank_returns_says_to_gather_it():
    with pytest.raises(ShardingError, match="to take a tensor out of its group"):
        pool_of(3).run(shard, VALUES, 0)


def save_in_ways_that_lose_parts(folder):
    dcp.save(both_ways(VALUES), checkpoint_id=folder)
    state, own = both_ways(-VALUES), [dist.new_group([each]) for each in range(3)][rank()]
    model = split_mlp()
    for cause, save in {
        "only the parts of": lambda: dcp.save(state, checkpoint_id=folder, no_dist=True),
        "use_collectives": lambda: dcp.save(state, checkpoint_id=folder, use_collectives=False),
        "one process_group": lambda: dcp.save(state, checkpoint_id=folder, process_group=own),
        "save_distributed=True": lambda: dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder))),
        "pair is a tuple": lambda: dcp.save({"pair": (state["rows"], 1)}, checkpoint_id=folder),
        "async_save": lambda: dcp.async_save(state, checkpoint_id=folder),
        "async_save can't": lambda: dcp.async_save({"model": model}, storage_writer=dcp.FileSystemWriter(folder)),
    }.items():
        with pytest.raises(ShardingError, match=cause), saving_shards():
            save()
    dist.destroy_process_group(own)
    dcp.async_save({"plain": VALUES}, checkpoint_id=folder / f"plain-{rank()}", no_dist=True).result()


def test_a_checkpoint_that_would_lack_parts_is_refused(tmp_path):
    pool_of(3).run(save_in_ways_that_lose_parts, tmp_path)
    assert_holds(VALUES, checkpoint_id=tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def save_on_one_rank(folder):
    model = split_mlp()
    if rank() == 0:
        dcp.save(model.state_dict(), checkpoint_id=folder)
    model(torch.ones(2, 4))


@pytest.mark.slow
def test_a_save_on_one_rank_raises(tmp_path):
    with forked_pool(2) as pool, pytest.raises(CollectiveError, match=r"dcp\.save"):
        pool.run(save_on_one_rank, tmp_path)
    assert not list(tmp_path.iterdir())


def save_from_one_replica(folder):
    x, row = shard(VALUES, MeshShardingSpec(Mesh((2, 2)), "S1,R")), dist.new_group([0, 1])
    if rank() < 2:
        dcp.save({"rows": x, "columns": x, "plain": VALUES}, checkpoint_id=folder, process_group=row)
        dist.destroy_process_group(row)


@pytest.mark.slow
def test_one_replica_on_a_mesh_may_save_alone(tmp_path):
    pool_of(4).run(save_from_one_replica, tmp_path)
    assert_holds(VALUES, checkpoint_id=tmp_path)


WRITERS = {
    "torch": lambda folder: dcp.FileSystemWriter(folder),
    "ranks' safetensors": lambda folder: dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True),
    "consolidated": lambda folder: dcp.HuggingFaceStorageWriter(
        str(folder), save_distributed=True, enable_consolidation=True
    ),
}


def reader_of(kind, folder):
    return dcp.FileSystemReader(folder) if kind == "torch" else dcp.HuggingFaceStorageReader(str(folder))


def save_with(kind, folder, values, failing=None):
    writer = WRITERS[kind](folder)
    if rank() == failing:
        writer.write_data = mock.Mock(side_effect=OSError("no space left"))
    try:
        dcp.save(both_ways(values), storage_writer=writer)
    except dcp.CheckpointException as error:
        return str(error)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_checkpoint_never_loads_as_a_mix_of_two_saves(tmp_path, kind):
    assert pool_of(3).run(save_with, kind, tmp_path, -VALUES) == [None] * 3
    assert_holds(-VALUES, storage_reader=reader_of(kind, tmp_path))
    assert all("no space left" in each for each in pool_of(3).run(save_with, kind, tmp_path, 2 * VALUES, 0))
    if kind == "consolidated":
        assert_holds(-VALUES, storage_reader=reader_of(kind, tmp_path))
    else:
        with pytest.raises(dcp.CheckpointException):
            assert_holds(VALUES, storage_reader=reader_of(kind, tmp_path))
    assert pool_of(2).run(save_with, kind, tmp_path, VALUES) == [None] * 2
    assert_holds(VALUES, storage_reader=reader_of(kind, tmp_path))


def test_ranks_safetensors_are_not_put_beside_a_models(tmp_path):
    safetensors.torch.save_file({"rows": VALUES}, tmp_path / "model.safetensors")
    assert all("another folder" in each for each in pool_of(3).run(save_with, "ranks' safetensors", tmp_path, VALUES))
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]


def save_different_loads(folder):
    own = nn.Sequential(nn.Linear(4, 7))
    shard_parameter(own[0], "weight", even(0))
    for model, names in [
        (split_mlp(), ["0.weight"]),
        (copy.deepcopy(split_mlp()), ["1.weight"]),
        (own, ["0.weight"]),
    ]:
        equal = {name: mlp().state_dict()[name] for name in model.state_dict()}
        model.load_state_dict(equal | {name: equal[name] + rank() for name in names})
        for state in model.state_dict(), {"model": model}, {"model": get_model_state_dict(model)}:
            with pytest.raises(ValueError, match=names[0].partition(".")[2]):
                dcp.save(state, checkpoint_id=folder / "mixed")
        with pytest.raises(ValueError, match=names[0].partition(".")[2]):
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        model.load_state_dict(equal)
        dcp.save(model.state_dict(), checkpoint_id=folder / "equal")
    assert not (folder / "mixed").exists()


def test_ranks_that_have_loaded_different_weights_cant_save_them(tmp_path):
    pool_of(3).run(save_different_loads, tmp_path)


def count_shards():
    gc.collect()
    return sum(type(each) is ShardedTensor for each in gc.get_objects())


def save_fused_moments(folder, family):
    from tests.models.models import FAMILIES, with_twin

    torch.manual_seed(0)
    model, _ = with_twin(FAMILIES[family]())
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([[3, 100, 50]])).logits.sum().backward()
    optimizer.step()
    state = get_optimizer_state_dict(model, optimizer)["state"]
    expected = torch.utils._pytree.tree_map(whole, state)
    for name, kind in SerializationFormat.__members__.items():
        before = count_shards()
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / name, serialization_format=kind))
        assert count_shards() == before
    found = torch.utils._pytree.tree_map(torch.zeros_like, expected)
    dcp.load(found, checkpoint_id=folder / "TORCH_SAVE")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "llama, 2 heads"])
def test_no_copy_of_a_fused_weights_moments_stays(tmp_path, family):
    pool_of(3).run(save_fused_moments, tmp_path, family)
