"""torch.distributed.checkpoint, between rank counts and to and from one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from sharded import Mesh, MeshShardingSpec, ReplicatedTensor, parallelize
from tests.models.models import CLOSE, FAMILIES, with_twin
from tests.oracle import assert_exact, assert_matches, communicates, layouts, pending, shard, whole
from tests.ranks import pool_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

VALUES = {
    "uneven": torch.arange(35.0).view(7, 5),
    "short": torch.tensor([[16777217, 2]]),
    "half": torch.arange(24).view(2, 3, 4).bfloat16(),
    "empty": torch.zeros(0, 3),
}
LAYOUTS = 8


def in_every_layout(fill, shift=0):
    """Names that mean different layouts for different shifts."""
    state = {}
    for name, values in VALUES.items():
        tensors = list(layouts(fill(values), [0, values.ndim - 1]))
        state[name] = {str(index): tensors[(index + shift) % len(tensors)] for index in range(LAYOUTS)}
    uneven = fill(VALUES["uneven"])
    summed = pending(7, 5)[0]
    summed.copy_(uneven)  # which leaves a whole copy on every rank
    odd = {"view": shard(uneven, shift).T[1:], "scalar": shard(uneven, shift)[5, 1], "whole": summed}
    return state | odd | {"replicated": ReplicatedTensor(uneven)}


def expected_state():
    uneven = VALUES["uneven"]
    state = {name: dict.fromkeys(map(str, range(LAYOUTS)), values) for name, values in VALUES.items()}
    return state | {"view": uneven.T[1:], "scalar": uneven[5, 1], "whole": uneven, "replicated": uneven}


def save_tensors(folder):
    state = in_every_layout(torch.clone)
    with communicates():
        dcp.save(state, checkpoint_id=folder)


def load_tensors(folder):
    state = in_every_layout(torch.zeros_like, shift=1)
    with communicates():
        dcp.load(state, checkpoint_id=folder)
    torch.utils._pytree.tree_map(assert_exact, state, expected_state())


def test_tensors_in_every_layout(tmp_path):
    pool_of(3).run(save_tensors, tmp_path / "sharded")
    dcp.save(expected_state(), checkpoint_id=tmp_path / "plain")
    for ranks, folder in (1, "sharded"), (2, "sharded"), (4, "sharded"), (3, "plain"):
        pool_of(ranks).run(load_tensors, tmp_path / folder)
    state = torch.utils._pytree.tree_map(torch.zeros_like, expected_state())
    dcp.load(state, checkpoint_id=tmp_path / "sharded")
    torch.testing.assert_close(state, expected_state(), rtol=0, atol=0)


def between_meshes(folder):
    mesh, values = Mesh((2, 2)), VALUES["uneven"]
    specs = [MeshShardingSpec(mesh, splits) for splits in ("S0,S1", "S1,R", "R,S01", "R,R")]

    def state(values, specs):
        tensors = [shard(values, spec) for spec in specs]
        return {"whole": tensors, "scalars": [tensor[5, 1] for tensor in tensors]}

    dcp.save(state(values, specs), checkpoint_id=folder)
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert all(sum(chunk.sizes.numel() for chunk in each.chunks) == each.size.numel() for each in stored.values())
    found = state(torch.zeros(7, 5), specs[::-1])
    dcp.load(found, checkpoint_id=folder)
    for tensor, scalar in zip(*found.values(), strict=True):
        assert_exact(tensor, values), assert_exact(scalar, values[5, 1])


def test_replicas_on_a_mesh(tmp_path):
    pool_of(4).run(between_meshes, tmp_path)


def refuse_and_fill_meta(folder):
    values = VALUES["uneven"]
    dcp.save({"x": shard(values, 0)}, checkpoint_id=folder / "good")
    for call, tensor, message in [
        (dcp.save, pending(7, 5)[0], "pending sum"),
        (dcp.load, pending(7, 5)[0], "pending sum"),
        (dcp.load, shard(values[1:], 0), "Size mismatch"),
        (dcp.load, shard(values.T.contiguous(), 1).view(7, 5), "read-only"),
    ]:
        with pytest.raises(dcp.CheckpointException, match=message):
            call({"x": tensor}, checkpoint_id=folder / ("good" if call is dcp.load else "bad"))
    state = {"x": shard(values.to("meta"), 1)}
    dcp.load(state, checkpoint_id=folder / "good")
    assert_exact(state["x"].cpu(), values)


def test_what_cant_be_stored_raises_on_every_rank(tmp_path):
    pool_of(2).run(refuse_and_fill_meta, tmp_path)


def models(seed):
    torch.manual_seed(seed)
    return torch.nn.ModuleDict({family: FAMILIES[family]() for family in ("llama, 2 heads", "phi3", "gpt2", "bert")})


def parallel_models(seed):
    return torch.nn.ModuleDict({family: parallelize(model) for family, model in models(seed).items()})


def save_models(folder):
    dcp.save(parallel_models(0).state_dict(), checkpoint_id=folder)


def load_models(folder, in_place):
    found, expected, ids = parallel_models(1), models(0), torch.tensor([[3, 100, 50]])
    with communicates():
        state = found.state_dict() if in_place else get_model_state_dict(found)
        dcp.load(state, checkpoint_id=folder)
        if not in_place:
            set_model_state_dict(found, state)
    for name, value in found.state_dict().items():
        assert torch.equal(whole(value), expected.get_parameter(name))
    for family, model in found.items():
        assert_matches(model(ids).logits, expected[family](ids).logits, **CLOSE)


def test_models_keep_their_names_shapes_and_order(tmp_path):
    pool_of(2).run(save_models, tmp_path / "sharded")
    expected, plain = models(0).state_dict(), models(1)
    stored = dcp.FileSystemReader(tmp_path / "sharded").read_metadata().state_dict_metadata
    assert {name: each.size for name, each in stored.items()} == {name: each.shape for name, each in expected.items()}
    assert all(sum(chunk.sizes.numel() for chunk in each.chunks) == each.size.numel() for each in stored.values())
    dcp.load(plain.state_dict(), checkpoint_id=tmp_path / "sharded")
    torch.testing.assert_close(plain.state_dict(), expected, rtol=0, atol=0)
    pool_of(4).run(load_models, tmp_path / "sharded", True)
    dcp.save(expected, checkpoint_id=tmp_path / "plain")
    pool_of(2).run(load_models, tmp_path / "plain", False)


def through_safetensors(folder):
    torch.manual_seed(0)
    model, reference = with_twin(FAMILIES["phi3"]())
    state = model.state_dict()
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    for value in state.values():
        value.zero_()
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    for name, value in reference.state_dict().items():
        assert torch.equal(whole(state[name]), value), name


def test_torchs_safetensors_writer_loses_no_part_of_a_fused_weight(tmp_path):
    pool_of(4).run(through_safetensors, tmp_path)
