import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import sharded
from sharded.debug import dump, record
from tests.debug.folders import assembled, compare, report, shared_folder
from tests.models.models import FAMILIES, unchecked_weights, with_twin
from tests.oracle import rank, world
from tests.ranks import device, on_ranks, pool_of

DISTILGPT2 = "distilbert/distilgpt2"


def traced(model, ids):
    with torch.inference_mode(), sharded.trace() as collectives:
        return model(ids).logits, [(event.kind, event.bytes) for event in collectives.events]


@pytest.mark.slow
@on_ranks(4)
def test_families_record_clean_and_run_unchanged():
    """Between them: fused weights, repeated KV heads, ranks with no head, norms and dropout of heads, nested blocks."""
    names = ["llama, 2 heads", "qwen3", "phi3", "gemma2", "gpt2", "bert"]
    with shared_folder() as folder:
        for number, name in enumerate(names):
            model, reference = with_twin(FAMILIES[name](attention="eager"))
            ids = torch.randint(2, 101, (2, 20))
            logits, events = traced(model, ids)
            with record(model, folder / name / "split"):
                recorded_logits, recorded_events = traced(model, ids)
            assert torch.equal(recorded_logits, logits) and recorded_events == events, name
            if rank() == number % world():
                with record(reference, folder / name / "whole"):
                    traced(reference, ids)
        dist.barrier()
        for name in names[rank() :: world()]:
            status, first, tensors = report(folder / name / "whole", folder / name / "split")
            assert (status, first) == (0, None) and len(tensors) > 25, name


@pytest.mark.slow
@on_ranks(3)
def test_a_damaged_shard_of_any_layer_is_traced_to_its_rank():
    layers = nn.Embedding(9, 6), nn.Linear(6, 7), nn.ReLU(), nn.Linear(7, 6), nn.LayerNorm(6)
    plan = {"0": "vocab", "1": "column", "3": "row", "4": "norm"}
    model, reference = with_twin(nn.Sequential(*layers), plan=plan)
    steps = torch.tensor([[0, 8]]), torch.arange(9).view(1, 9)  # rank 1's embeddings only matter in the second

    def run(model, folder):
        with unchecked_weights(), record(model, folder):
            for ids in steps:
                model(ids)

    with shared_folder() as folder:
        for name in plan:
            damaged = copy.deepcopy(model)
            weight = damaged.get_submodule(name).weight.detach()
            (weight if name == "4" else weight.local_tensor()).add_(0.5 * (rank() == 1))
            run(damaged, folder / name)
        dist.barrier()
        if rank() == 0:
            run(reference, folder / "whole")
            for name, step, ranks in ("0", 1, [0, 1, 2]), ("1", 0, [1]), ("3", 0, [0, 1, 2]), ("4", 0, [1]):
                first = report(folder / "whole", folder / name)[1]
                assert (first["name"], first["step"], first["worst"]["ranks"]) == (name, step, ranks)
                assert first["differing_weights"] == {"weight": [1]}


def record_distilgpt2(ids, folder):
    model = sharded.from_pretrained(DISTILGPT2)
    for name in "clean", "transformer.h.3.mlp.c_proj", "transformer.h.2.attn.c_attn":
        if name != "clean" and rank() == 1:
            model.get_submodule(name).weight.detach().local_tensor()[5] += 0.1
        with torch.inference_mode(), record(model, folder / name):
            model(ids.to(device()))


@pytest.mark.slow
def test_distilgpt2_on_1_and_3_ranks(tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)("The first tensor that differs", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    with torch.inference_mode(), record(model, tmp_path / "one"):
        model(ids.input_ids)
    pool_of(3).run(record_distilgpt2, ids.input_ids, tmp_path)
    status, text = compare(tmp_path / "one", tmp_path / "clean")
    assert status == 0 and text.startswith("No divergence in 79 tensors."), text
    for name, where in (
        ("transformer.h.3.mlp.c_proj", "over ranks 0, 1, 2,"),
        ("transformer.h.2.attn.c_attn", "rank 1,"),
    ):
        status, text = compare(tmp_path / "one", tmp_path / name)
        layer, element, _, weight = text.splitlines()[:4]
        assert (status, layer) == (1, f"First divergence: {name}, at step 0") and where in element
        assert weight == "  its weight differs from the baseline's on rank 1"


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    rest: object


class Nested(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.twice = folder, nn.ReLU(inplace=True)

    def forward(self, x):
        dump(self.folder, "by hand", x)
        y = self.twice(self.twice(x.clone()).sub_(1))
        return Result(y, {"pair": (None, nn.Identity()(-y)), "text": "no tensor"})


def test_names_steps_and_containers(tmp_path):
    model, x = Nested(tmp_path), torch.tensor([-1.0, 3.0])
    with record(model, tmp_path):
        model(x)
    with pytest.raises(AttributeError), record(model, tmp_path):
        model(x + 1)
        model.absent()
    model.twice(x)
    found = sorted(torch.load(path)["meta"]["dump_index"] for path in tmp_path.iterdir())
    contents = [torch.load(next(tmp_path.glob(f"*index={index}_*"))) for index in found]
    names = ["by hand", "twice", "twice", "output[scores]", "output[rest][pair][1]"]
    assert [(each["meta"]["step"], each["meta"]["name"]) for each in contents] == [
        (s, n) for s in (0, 1) for n in names
    ]
    assert [each["value"][1].item() for each in contents] == [3, 3, 2, 2, -2, 4, 4, 3, 3, -3]


def test_torchs_fused_layers_stay_fused_and_gradients_flow(tmp_path):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        expected = layer(x)
        with record(layer, tmp_path / "fused"):
            assert torch.equal(layer(x), expected)
    assert torch.equal(assembled(tmp_path / "fused")["output"], expected)
    with record(layer, tmp_path / "training"):
        layer(x).square().sum().backward()
    assert layer.linear1.weight.grad.any() and "linear1" in assembled(tmp_path / "training")
    with pytest.raises(ValueError, match="and then a folder"), record(tmp_path, layer):
        pass
