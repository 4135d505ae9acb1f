"""A parallel model's gradients and training steps are those of the plain model."""

import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import sharded
from tests.models.models import FAMILIES, NINE_HEADS, SMOLLM, padded_batch, reference_on_device, tiny, twins, with_twin
from tests.oracle import assert_gradient_matches, assert_matches, communicates, rank, whole, without_fallback
from tests.ranks import GLOO, PURE_TORCH, on_cpus, on_ranks, pool_of, slow_except

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def labelled(batch, tokens):
    inputs = padded_batch(batch, tokens)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def assert_same_gradients(model, reference, batch, seed=0):
    losses = []
    for each, its_seed in (model, seed + rank()), (reference, seed):
        torch.manual_seed(its_seed)
        with without_fallback():
            losses.append(each.train()(**batch).loss)
            losses[-1].backward()
    assert type(losses[0]) is torch.Tensor
    torch.testing.assert_close(*losses, **CLOSE)
    for name, expected in reference.named_parameters():
        try:
            assert_gradient_matches(model.get_parameter(name), expected, **CLOSE)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


TRAINED = ["llama", "llama, 9 heads", "llama, 2 heads", "qwen3", "phi3", "gpt2"]


@on_ranks(1, 2, 3, 4, PURE_TORCH, GLOO, family=slow_except(TRAINED, "llama, 9 heads", "llama, 2 heads", "gpt2"))
def test_gradients_accumulate_over_short_and_long_batches(family):
    """GPT-2 has dropout, and each rank has another seed."""
    model, reference = with_twin(FAMILIES[family]())
    for tokens in 7, 19:
        assert_same_gradients(model, reference, labelled(2, tokens), seed=tokens)


OTHERS = ["gemma2", "bert", "mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss", "olmo2", "bloom"]


@on_ranks(2, 3, family=slow_except(OTHERS, "bert", "mixtral"))
def test_other_families(family):
    model, reference = with_twin(FAMILIES[family]()) if family in FAMILIES else twins(family)
    assert_same_gradients(model, reference, labelled(2, 19))


@on_ranks(3)
def test_attention_dropout_and_an_encoder_decoder():
    assert_same_gradients(*with_twin(tiny(attention_dropout=0.3)), labelled(2, 19))
    assert_same_gradients(*twins("t5", transformers.AutoModelForSeq2SeqLM), labelled(2, 19))


@on_ranks(2, 3, use_reentrant=[False, True])
def test_activation_checkpointing(use_reentrant):
    models = with_twin(FAMILIES["qwen3"]())
    for each in models:
        each.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_gradients(*models, labelled(2, 19))


@on_ranks(2, 3)
def test_only_a_norm_inside_a_block_is_trained():
    models = with_twin(FAMILIES["qwen3"]())
    for name, parameter in (item for each in models for item in each.named_parameters()):
        parameter.requires_grad_("k_norm" in name)
    assert_same_gradients(*models, labelled(2, 19))


@on_ranks(2, 3, tokens=slow_except([7, 19], 19))
def test_a_block_takes_as_many_collectives_back_as_forth(tokens):
    """Norms' weights and repeated KV heads travel together, so more layers add nothing for them."""

    def collectives(layers):
        model, batch = with_twin(tiny("qwen3", num_hidden_layers=layers, **NINE_HEADS))[0].train(), labelled(2, tokens)
        with sharded.trace() as forward:
            output = model(**batch)
        with sharded.trace() as backward:
            output.loss.backward()
        assert isinstance(output.logits, sharded.ShardedTensor)
        assert all(event.op != "full_tensor" for event in forward.events + backward.events)
        return [Counter(event.kind for event in each.events) for each in (forward, backward)]

    (forward, backward), (longer_forward, longer_backward) = collectives(1), collectives(2)
    expected = {"all_reduce": 2} if tokens < 16 else {"reduce_scatter": 2, "all_gather": 2}
    assert longer_forward - forward == longer_backward - backward == expected


@on_ranks(3)
def test_logits_with_labels_can_be_read():
    (model, reference), batch = with_twin(tiny()), labelled(2, 7)
    assert_matches(model(**batch).logits, reference(**batch).logits, **CLOSE)
    assert type(model(batch["input_ids"]).logits) is torch.Tensor
    with torch.no_grad():
        assert type(model(**batch).logits) is torch.Tensor


OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1, nesterov=True),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "adam": partial(torch.optim.Adam, lr=0.01, eps=1e-3, amsgrad=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.01, eps=1e-3),
}


def assert_trains_alike(models, get_loss):
    for each, seed in zip(models, (rank(), 0), strict=True):
        torch.manual_seed(seed)
        get_loss(each).backward()
    for pair in zip(*(each.parameters() for each in models), strict=True):
        assert_gradient_matches(*pair, **CLOSE)


@on_ranks(2)
def test_one_kv_head_with_dropout():
    assert_same_gradients(*with_twin(tiny(num_key_value_heads=1, attention_dropout=0.2)), labelled(2, 19))


@on_ranks(2, 3)
def test_a_cache_that_is_changed_between_two_calls():
    ids = torch.randint(2, 101, (2, 9))

    def get_loss(model):
        cache = model(ids[:, :6]).past_key_values
        cache.crop(-1)
        cache.reorder_cache(torch.tensor([1, 0]))
        return model(ids[:, 5:], past_key_values=cache, labels=ids[:, 5:]).loss

    assert_trains_alike(with_twin(tiny(**NINE_HEADS)), get_loss)


@on_ranks(2)
def test_only_the_last_layer_is_in_train_mode():
    models, batch = with_twin(tiny(attention_dropout=0.3)), labelled(2, 19)
    for each in models:
        each.model.layers[-1].train()
    assert_trains_alike(models, lambda model: model(**batch).loss)


@on_ranks(2)
def test_a_frozen_model_with_learned_positions():
    batch, scales = labelled(2, 19), [torch.ones((), requires_grad=True) for _ in range(2)]
    for model, scale in zip(with_twin(tiny()), scales, strict=True):
        model.model.rotary_emb.register_forward_hook(lambda *seen, scale=scale: tuple(each * scale for each in seen[2]))
        model.requires_grad_(False)(**batch).loss.backward()
    assert_gradient_matches(*scales, **CLOSE)


@on_ranks(3, by_frequency=[False, True])
def test_an_embeddings_options_shape_its_gradient(by_frequency):
    table = nn.Sequential(nn.Embedding(7, 2, padding_idx=3, scale_grad_by_freq=by_frequency))
    models = with_twin(table, plan={"0": "vocab"})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if by_frequency else "error", sharded.FallbackWarning)
        for each in models:
            each(torch.tensor([3, 3, 6, 6, 0, 4])).square().sum().backward()
    assert_gradient_matches(*(each[0].weight for each in models))


@on_ranks(2, 3, name=list(OPTIMIZERS), how=["for-loop", "foreach", "fused"])
def test_optimizers_step_without_communication(name, how):
    models = with_twin(FAMILIES["phi3"]())
    options = {"foreach": False} if how == "for-loop" else {how: True}
    optimizers = [OPTIMIZERS[name](each.parameters(), **options) for each in models]
    for _ in range(3):
        batch, norms = labelled(2, 19), []
        for model, optimizer in zip(models, optimizers, strict=True):
            model(**batch).loss.backward()
            with sharded.trace() as traced, without_fallback():
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=options.get("foreach")))
            assert all(event.bytes < 200 for event in traced.events), str(traced)
            with communicates(), without_fallback():
                optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(*norms, **CLOSE)
    for found, expected in zip(*(each.parameters() for each in models), strict=True):
        assert_matches(found, expected, **CLOSE)
        for state in optimizers[0].state[found].values():
            assert (
                not state.ndim or repr(state) == repr(found.detach()) or type(state) is torch.Tensor is type(found.data)
            )


@on_ranks(3)
def test_clipping_counts_a_plain_gradient_once():
    split, plain = nn.Parameter(sharded.zeros(sharded.ChunkShardingSpec(0, range(3)), 4)), nn.Parameter(torch.zeros(1))
    (2 * split.sum() + 3 * plain).backward()
    assert nn.utils.clip_grad_norm_([split, plain], 1.0).item() == 5


@on_cpus(3)
def test_autocast_and_a_scaler_that_skips_on_all_ranks():
    models, batch, gradients = with_twin(tiny(**NINE_HEADS)), labelled(2, 19), []
    for each in models:
        with torch.autocast("cpu", torch.bfloat16):
            loss = each(**batch).loss
        loss.backward()
        assert all(parameter.grad.dtype is torch.float32 for parameter in each.parameters())
        gradients.append(torch.cat([whole(parameter.grad).flatten() for parameter in each.parameters()]))
    assert torch.cosine_similarity(*gradients, 0) > 0.99

    model, scaler = models[0], torch.amp.GradScaler("cpu")
    before, optimizer = model.model.norm.weight.clone(), torch.optim.SGD(model.parameters(), 0.1)
    scaler.scale(model(**batch).loss).backward()
    if rank() == 1:
        model.lm_head.weight.grad.local_tensor().fill_(torch.inf)
    scaler.step(optimizer)
    assert torch.equal(model.model.norm.weight, before)


def train_and_store(folder, is_resumed):
    torch.manual_seed(0)
    models = with_twin(FAMILIES["phi3"]())
    optimizers = [OPTIMIZERS["adamw"](each.parameters()) for each in models]
    batches = [labelled(2, 19) for _ in range(4)]

    def steps(at, batches):
        for batch in batches:
            models[at](**batch).loss.backward()
            optimizers[at].step()
            optimizers[at].zero_grad()

    if not is_resumed:
        steps(0, batches[:2])
    state = dict(zip(["model", "optimizer"], get_state_dict(models[0], optimizers[0]), strict=True))
    if not is_resumed:
        dcp.save(state, checkpoint_id=folder)
        return
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(models[0], optimizers[0], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    steps(0, batches[2:])
    steps(1, batches)
    for pair in zip(*(each.parameters() for each in models), strict=True):
        assert_matches(*pair, **CLOSE)


def test_training_resumes_on_another_number_of_ranks(tmp_path):
    pool_of(3, "cpu").run(train_and_store, tmp_path, False)
    pool_of(2, "cpu").run(train_and_store, tmp_path, True)


@on_cpus(2, 3, targets=["all-linear", "q_proj"])
def test_lora(targets):
    import peft

    models = []
    for each in with_twin(tiny(**NINE_HEADS)):
        torch.manual_seed(1)
        modules = targets if targets == "all-linear" else [targets]
        models.append(
            peft.get_peft_model(
                each, peft.LoraConfig(target_modules=modules, lora_dropout=0.2, init_lora_weights=False)
            )
        )
    assert_same_gradients(*models, labelled(2, 19))


@on_cpus(4, joined_by=["all_reduce", "DistributedDataParallel"])
def test_data_and_tensor_parallelism_together(joined_by):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model, reference = with_twin(tiny(**NINE_HEADS), process_group=mesh.get_group("tensor"))
    ids = torch.randint(2, 101, (4, 19))
    own = ids.chunk(2)[mesh.get_local_rank("data")]
    if joined_by == "all_reduce":
        model(own, labels=own).loss.backward()
        for each in model.parameters():
            local = each.grad.local_tensor() if isinstance(each, sharded.ShardedTensor) else each.grad
            dist.all_reduce(local.div_(2), group=mesh.get_group("data"))
    else:
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("data"))
        with without_fallback():
            wrapped(own, labels=own).loss.backward()
    reference(ids, labels=ids).loss.backward()
    for pair in zip(model.parameters(), reference.parameters(), strict=True):
        assert_gradient_matches(*pair, **CLOSE)


def adamw_losses(is_split):
    model = (
        sharded.from_pretrained(SMOLLM, dtype=torch.float32)
        if is_split
        else reference_on_device(SMOLLM, dtype=torch.float32)
    )
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True), []
    for ids in torch.randint(1000, (20, 1, 17), generator=torch.Generator().manual_seed(0)):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.long
@pytest.mark.timeout(400)
def test_twenty_steps_of_a_real_model():
    expected = pool_of(1, "cpu").run(adamw_losses, False)[0]
    for ranks in 2, 3:
        for found in pool_of(ranks, "cpu").run(adamw_losses, True):
            assert found == pytest.approx(expected, abs=1e-3)
