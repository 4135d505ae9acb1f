"""Runs on imitated releases, in which some names have changed throughout: renamed.py SCENARIO FOLDER

The libraries still work, but our table no longer finds its targets. Everything is imported late, after the renaming.
"""

import contextlib
import copy
import io
import re
import sys
from importlib.machinery import SourceFileLoader

import pytest


def rename(*names):
    pattern, get_code = re.compile(rb"\b(%s)\b" % "|".join(names).encode()), SourceFileLoader.get_code

    def get_changed_code(loader, module):
        if module.partition(".")[0] in ("torch", "transformers", "peft"):
            source = loader.get_data(loader.path)
            if any(name.encode() in source for name in names):
                return loader.source_to_code(pattern.sub(rb"\1_2", source), loader.path)
        return get_code(loader, module)

    SourceFileLoader.get_code = get_changed_code


def start():
    import torch.distributed as dist

    import sharded

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return sharded


def refused(feature, package, name):
    version = re.escape(sys.modules[package].__version__)
    return pytest.raises(RuntimeError, match=f"{feature} is refused for split models: {package} {version} .*{name}")


def listed_by_info():
    from sharded import cli

    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["info"]) == 0
    listed = set(re.findall(r" {2,}(\S.*) is refused for split models", output.getvalue()))
    return listed - {"generate_batch"}  # which some of the tested releases lack


def mlps(sharded):
    from torch import nn

    plain = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4))
    return sharded.parallelize(copy.deepcopy(plain), {"0": "column", "2": "row"}), plain


def torch_lacks_names(folder):
    rename("_gather_state_dict", "_engine_run_backward", "_register_effectful_op", "_foreach_supported_types")
    import torch
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    sharded = start()
    (model, plain), x, whole = mlps(sharded), torch.randn(3, 4), StateDictOptions(full_state_dict=True)
    split = sharded.shard_tensor(x, sharded.ChunkShardingSpec(1, [0]))
    torch.testing.assert_close(split.softmax(1).full_tensor(), x.softmax(1))
    torch.testing.assert_close(model(x), plain(x))

    with refused("full_state_dict=True", "torch", "_gather_state_dict"):
        get_model_state_dict(model, options=whole)
    assert isinstance(get_model_state_dict(model)["0.weight"], sharded.ShardedTensor)
    torch.testing.assert_close(get_model_state_dict(plain, options=whole), plain.state_dict())

    for loss in model(x).sum(), (split.requires_grad_() * 2).sum():
        with refused("the backward pass", "torch", "_engine_run_backward"):
            loss.backward()
    plain(x).sum().backward()
    assert plain[0].weight.grad is not None and model[0].weight.grad is None

    for compile_it in torch.compile(model, backend="eager"), lambda x: torch.export.export(model, (x,)):
        with refused("compiling a model", "torch", "_register_effectful_op"):
            compile_it(x)
    torch.testing.assert_close(torch.compile(plain, backend="eager", fullgraph=True)(x), plain(x))
    features = {
        "full_state_dict=True",
        "the backward pass",
        "compiling a model",
        "foreach as the default of optimizers",
    }
    assert listed_by_info() == features


def dynamo_lacks_names(folder):
    rename("nontraceable_tensor_subclasses", "_disable_dynamo", "HigherOrderOperator")
    import torch

    sharded = start()
    (model, plain), x = mlps(sharded), torch.randn(3, 4)
    split = sharded.shard_tensor(x, sharded.ChunkShardingSpec(1, [0]))
    torch.testing.assert_close(model(x), plain(x))
    with refused("torch.compile", "torch", "nontraceable_tensor_subclasses"):
        torch.compile(model, backend="eager")(x)
    with refused("torch.compile", "torch", "nontraceable_tensor_subclasses"):
        torch.compile(lambda x: (x * 2).softmax(1), backend="eager")(split)
    torch.compiler.reset()  # after any graph break in one `nn.Sequential`, Dynamo skips all of them
    torch.testing.assert_close(torch.compile(plain, backend="eager", fullgraph=True)(x), plain(x))
    torch.testing.assert_close((split * 2).full_tensor(), x * 2)


def others_lack_names(folder):
    rename("_get_stopping_criteria", "_load_pretrained_model", "safe_save_file", "add_weighted_adapter")
    import torchao
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torchao.__version__ = "0.16.0+cpu"
    sharded = start()
    import peft
    import torch

    from tests.models.models import CLOSE, tiny, with_twin

    (model, plain), ids = with_twin(tiny()), torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(model(ids).logits, plain(ids).logits, **CLOSE)

    assert plain.generate(ids, max_new_tokens=2).shape == (1, 5)
    for generate in model.generate, lambda *args, **options: plain.generate(*args, **options, assistant_model=model):
        with refused("generate", "transformers", "_get_stopping_criteria"):
            generate(ids, max_new_tokens=2)

    with refused("save_pretrained", "transformers", "safe_save_file"):
        model.save_pretrained(folder)
    plain.save_pretrained(folder)
    with refused("from_pretrained", "transformers", "_load_pretrained_model"):
        sharded.from_pretrained(folder)
    torch.testing.assert_close(type(plain).from_pretrained(folder).state_dict(), plain.state_dict())

    adapted = peft.get_peft_model(plain, peft.LoraConfig())
    for add in lambda: peft.get_peft_model(model, peft.LoraConfig()), lambda: sharded.parallelize(adapted):
        with refused("merging an adapter", "peft", "add_weighted_adapter"):
            add()
    assert not any("lora" in name for name, _ in model.named_parameters())

    model, plain = mlps(sharded)
    with pytest.raises(sharded.ShardingError, match=r"needs torchao 0\.18 or later, and this is torchao 0\.16\.0"):
        quantize_(model, Int8WeightOnlyConfig())
    quantize_(plain, Int8WeightOnlyConfig())
    assert plain[0].weight.qdata.dtype is torch.int8
    features = {"generate", "save_pretrained", "from_pretrained", "adding, loading or merging an adapter", "quantize_"}
    assert listed_by_info() == features


def details_have_changed(folder):
    rename("_mixed_batch_forward", "EffectType", "tree_manager_containers", "get_compiled_call")
    sharded = start()
    import peft
    import torch

    from tests.models.models import CLOSE, tiny, with_twin

    model, plain = (peft.get_peft_model(each, peft.LoraConfig(task_type="CAUSAL_LM")) for each in with_twin(tiny()))
    inputs, names = {"input_ids": torch.tensor([[5, 6], [7, 8]])}, {"adapter_names": ["default", "__base__"]}
    torch.testing.assert_close(model.eval()(**inputs).logits, plain.eval()(**inputs, **names).logits, **CLOSE)
    for call in model, model.forward, model.generate:
        with refused("adapter_names", "peft", "_mixed_batch_forward"):
            call(**inputs, **names)
    with refused("compiling a model", "torch", "EffectType"):
        torch.compile(mlps(sharded)[0], backend="eager")(torch.ones(3, 4))
    assert listed_by_info() == {"adapter_names", "compiling a model", "compiling for GPUs", "compiling the decode step"}


SCENARIOS = {
    "torch": torch_lacks_names,
    "dynamo": dynamo_lacks_names,
    "others": others_lack_names,
    "details": details_have_changed,
}

if __name__ == "__main__":
    SCENARIOS[sys.argv[1]](sys.argv[2])
    print("all is as expected")
