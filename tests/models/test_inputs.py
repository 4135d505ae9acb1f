"""A parallel model checks that all ranks gave it the same inputs, and fails on all if it fails on one."""

import copy
import time

import pytest
import torch
import transformers
from torch import nn

from sharded import CollectiveError, ReplicatedTensor, parallelize
from sharded.comm import group_of
from sharded.models.inputs import check_inputs
from sharded.nn import ColumnParallelLinear
from tests import strict_nccl
from tests.comm.groups import ONE_QUICK_TRANSPORT, new_group
from tests.models.models import CLOSE, padded_batch, tiny, with_twin
from tests.oracle import communicates, rank, world
from tests.ranks import GLOO, PURE_TORCH, on_cpus


def is_last():
    return rank() == world() - 1


def names(argument):
    return pytest.raises(ValueError, match=f"{argument}.* differs between.*manual_seed")


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(20, 4), nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, batch, scale=1.0, verbose=False):
        return self.down(self.up(self.table(batch["ids"]))) * scale


EMBEDDER_PLAN = {"table": "vocab", "up": "column", "down": "row"}


@on_cpus(2, 3, GLOO)
def test_own_sampling_loop_with_a_seed_for_each_rank():
    model, reference = with_twin(tiny())
    torch.manual_seed(rank())
    ids = torch.tensor([[5, 6]])
    with pytest.raises(CollectiveError, match=r"input_ids differs between ranks.*manual_seed.*broadcast") as caught:
        for _ in range(6):
            ids = torch.cat([ids, torch.multinomial(model(ids).logits[:, -1].softmax(-1), 1)], 1)
    assert isinstance(caught.value, ValueError)
    torch.testing.assert_close(model(ids[:, :2]).logits, reference(ids[:, :2]).logits, **CLOSE)


@on_cpus(2, 3)
def test_each_kind_of_difference_is_named():
    model, reference = with_twin(tiny())
    batch = padded_batch(2, 6)
    ids, mask = batch.values()
    four_dims = torch.zeros(2, 1, 6, 6)
    for argument, usual, odd in [
        ("input_ids", batch, batch | {"input_ids": ids.flip(0)}),
        ("input_ids", {"input_ids": ids}, {"input_ids": ids[:, :5]}),
        ("input_ids", {"input_ids": ids}, {"input_ids": ids.view(3, 4)}),
        ("attention_mask", batch, batch | {"attention_mask": mask.flip(0)}),
        ("attention_mask", batch, {"input_ids": ids}),
        ("attention_mask", batch | {"attention_mask": four_dims}, batch | {"attention_mask": four_dims - 1}),
        ("labels", batch | {"labels": ids}, batch | {"labels": ids.flip(1)}),
        ("inputs_embeds", {"inputs_embeds": torch.ones(1, 3, 24)}, {"inputs_embeds": torch.ones(1, 4, 24)}),
        ("inputs_embeds", {"inputs_embeds": torch.ones(1, 3, 24)}, {"inputs_embeds": torch.ones(1, 3, 24).tril()}),
        ("output_hidden_states", batch, batch | {"output_hidden_states": True}),
    ]:
        for module in model, model.model:
            with communicates(), names(argument):
                module(**odd if is_last() else usual)
    found = model(ids, attention_mask=mask) if is_last() else model(attention_mask=mask, input_ids=ids)
    torch.testing.assert_close(found.logits, reference(**batch).logits, **CLOSE)


@on_cpus(2)
def test_a_cache_of_another_length_is_named():
    model, ids = parallelize(tiny()), torch.tensor([[5, 6, 7]])
    cache = transformers.DynamicCache(config=model.config)
    name = "cache" if "cache" in model(ids) else "past_key_values"
    model(ids, **{name: cache})
    if is_last():
        cache.crop(-1)
    with names(f"the length of {name}"):
        model(ids, **{name: cache})


@on_cpus(2, 3)
def test_a_model_of_ones_own_its_copy_and_its_hooks():
    model, reference = with_twin(Embedder(), plan=EMBEDDER_PLAN)
    same, own = {"ids": torch.tensor([1, 2])}, {"ids": torch.tensor([1, rank()])}
    twin = copy.deepcopy(model)
    for each in model, twin:
        with names(r"batch\['ids'\]"):
            each(own)
    with torch.no_grad():
        twin.down.weight.zero_()
    torch.testing.assert_close(twin(same), reference.down.bias.expand(2, 4))
    torch.testing.assert_close(model(same, verbose=is_last()), reference(same))
    with model.register_forward_pre_hook(lambda module, args: (same,)):
        torch.testing.assert_close(model({"ids": ReplicatedTensor(own["ids"])}), reference(same))
    with model.register_forward_pre_hook(lambda module, args: (own,)), names("ids"):
        model(same)


@on_cpus(2)
def test_a_forward_that_the_user_has_replaced_is_checked_too():
    model, reference = with_twin(Embedder(), plan=EMBEDDER_PLAN)
    model.forward = lambda batch: Embedder.forward(model, batch, batch.pop("scale", 1.0))
    same = {"ids": torch.tensor([1, 2])}
    torch.testing.assert_close(model(same), reference(same), **CLOSE)
    with names(r"batch\['scale'\]"):
        model(same | {"scale": torch.tensor(rank() + 1.0)})
    with model.register_forward_pre_hook(lambda module, args: (same,)):
        torch.testing.assert_close(model({"ids": torch.tensor([1, rank()])}), reference(same), **CLOSE)


@on_cpus(2)
def test_a_frozen_layers_own_features_are_compared_as_any_plain_input():
    first, second = (ColumnParallelLinear.from_module(nn.Linear(*sizes)) for sizes in [(3, 8), (4, 6)])
    own = first.requires_grad_(False)(torch.ones(2, 3)).local_tensor()
    with names("the input of a column layer"):
        second(own).full_tensor()


@on_cpus(2)
def test_bare_logits_are_whole_even_with_labels():
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 6)

        def get_output_embeddings(self):
            return self.head

        def forward(self, x, labels):
            return self.head(x)

    model = parallelize(Scorer(), {"head": "column"})
    assert type(model(torch.ones(2, 4), labels=torch.ones(2))) is torch.Tensor


@on_cpus(2)
def test_a_holder_that_samples_between_calls():
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = tiny()

        def forward(self, ids):
            return self.lm(ids + rank()).logits

    with names("input_ids"):
        parallelize(Sampler())(torch.tensor([[5, 6]]))


@pytest.mark.slow
@on_cpus(PURE_TORCH)
def test_over_nccl_values_are_compared_on_the_device():
    group, ids = group_of(None), torch.arange(12).view(2, 6)
    many = {f"ids{index}": ids for index in range(10)}
    long_mask = torch.zeros(3 << 20, dtype=torch.bool)
    for argument, usual, odd in [
        ("input_ids", {"input_ids": ids}, {"input_ids": ids.flip(1)}),
        ("input_ids", {"input_ids": ids}, {"input_ids": ids.view(3, 4)}),
        ("mask", {"ids": ids, "mask": long_mask}, {"ids": ids, "mask": long_mask.index_fill(0, ids[0, 1:2], True)}),
        ("pixels", {"pixels": torch.ones(2)}, {"pixels": torch.ones(3)}),
        ("ids9", many, many | {"ids9": ids + 1}),
    ]:
        check_inputs(group, "Model", usual)
        with names(argument):
            check_inputs(group, "Model", odd if is_last() else usual)
    with strict_nccl.on_meta():  # reading a value, which would wait for a GPU, raises there
        check_inputs(group, "Model", {"input_ids": ids.to("meta")})
    check_inputs(group, "Model", {"pixel_values": torch.ones(2) + 1e-6 * rank()})
    with names("pixel_values"):
        check_inputs(group, "Model", {"pixel_values": torch.ones(2) * rank()})


@pytest.mark.slow
@on_cpus(2, backend=["aot_eager", "inductor"])
def test_the_check_is_part_of_a_compiled_graph(backend):
    from sharded.models.call import ModelWrapper

    reference = Embedder()
    model = copy.deepcopy(reference)
    ModelWrapper(model, group_of(None))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    same = {"ids": torch.tensor([1, 2])}
    with torch.no_grad():
        torch.testing.assert_close(compiled(same), reference(same))
        with names("ids"):
            compiled({"ids": torch.tensor([1, rank()])})
    torch.compiler.reset()


@on_cpus(2, transport=ONE_QUICK_TRANSPORT, place=["first hook", "inner hook", "last hook"])
def test_a_hook_that_raises_on_one_rank(transport, place):
    def fail(*args):
        if is_last():
            raise KeyError("the hook's own error")

    with new_group(transport) as group:
        model, reference = with_twin(tiny(), process_group=group)
        ids = torch.tensor([[5, 6]])
        register = {
            "first hook": model.register_forward_pre_hook,
            "inner hook": model.model.layers[1].mlp.register_forward_hook,
            "last hook": model.register_forward_hook,
        }[place]
        start = time.monotonic()
        with register(fail), pytest.raises(KeyError if is_last() else CollectiveError, match="the hook's own error"):
            model(ids)
        assert time.monotonic() - start < 30  # the group's timeout is 60 s
        torch.testing.assert_close(model(ids).logits, reference(ids).logits, **CLOSE)
