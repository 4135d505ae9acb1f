"""`save_pretrained` on a split model writes what it writes on the plain one."""

from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from sharded import parallelize
from sharded.models.files import lazy, saving
from tests.models.models import tiny, with_twin
from tests.oracle import rank
from tests.ranks import PURE_TORCH, one_is_quick, pool_of


def contents(folder):
    return {
        file.name: safetensors.torch.load_file(file) if file.suffix == ".safetensors" else file.read_text()
        for file in folder.iterdir()
    }


def assert_same_files(model, reference, folder, **options):
    model.save_pretrained(folder / "ours", **options)
    if rank() == 0:
        options.pop("state_dict", None)
        reference.save_pretrained(folder / "theirs", **options)
        found, expected = contents(folder / "ours"), contents(folder / "theirs")
        assert found.keys() == expected.keys()
        for name in found:
            if name.endswith(".json"):
                assert found[name] == expected[name]
            else:
                torch.testing.assert_close(found[name], expected[name], rtol=0, atol=0)


def save_in_each_way(folder):
    torch.manual_seed(0)
    model, reference = with_twin(tiny("phi3", tie_word_embeddings=True, num_key_value_heads=2, num_hidden_layers=1))
    with mock.patch.object(lazy, "_PIECE_ELEMENTS", 500), torch.inference_mode():
        assert_same_files(model, reference, folder / "in pieces")
    assert_same_files(model, reference, folder / "given", state_dict=model.state_dict(), variant="x")
    assert_same_files(model.model, reference.model, folder / "base", max_shard_size="10KB")
    model, reference = with_twin(tiny("mixtral", num_local_experts=4, num_hidden_layers=1))
    assert_same_files(model, reference, folder / "experts")
    assert_same_files(model, reference, folder / "stacked", save_original_format=False)


@pytest.mark.parametrize("ranks", one_is_quick(3, PURE_TORCH))
def test_the_files_are_those_of_the_plain_model(tmp_path, ranks):
    pool_of(ranks).run(save_in_each_way, tmp_path)


class Holder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def save_pretrained(self, folder):
        self.inner.save_pretrained(folder)


def save_through_wrappers(folder):
    torch.manual_seed(0)
    assert_same_files(*with_twin(Holder(tiny())), folder / "holder")
    model, reference = with_twin(peft.get_peft_model(tiny(), peft.LoraConfig(init_lora_weights=False)))
    model.save_pretrained(folder / "ours")
    if rank() == 0:
        reference.save_pretrained(folder / "theirs")
        found, expected = (contents(folder / name)["adapter_model.safetensors"] for name in ("ours", "theirs"))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_module_that_holds_the_model(tmp_path):
    pool_of(3).run(save_through_wrappers, tmp_path)


def save_without_rank_0(folder):
    torch.manual_seed(0)
    group = dist.new_group([1, 2])
    if rank() > 0:
        model, reference = with_twin(tiny(), process_group=group)
        model.save_pretrained(folder)
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), reference.state_dict())
        dist.destroy_process_group(group)


def test_a_group_without_rank_0(tmp_path):
    pool_of(3).run(save_without_rank_0, tmp_path)


def save_over_an_older_model(folder):
    for older_size in "1GB", "20KB":
        parallelize(tiny()).save_pretrained(folder, max_shard_size=older_size)
        model, write_file = parallelize(tiny()), saving.write_file

        def fill_the_disk(tensors, file, metadata, write_file=write_file):
            if "00002-of" in file.name:
                raise OSError("no space left")
            write_file(tensors, file, metadata)

        with mock.patch.object(saving, "write_file", fill_the_disk), pytest.raises(OSError, match="no space left"):
            model.save_pretrained(folder, max_shard_size="20KB")
        with pytest.raises(OSError):
            AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="meta device"):
        parallelize(tiny().to("meta")).save_pretrained(folder)


def test_a_failed_save_raises_on_every_rank_and_leaves_no_mix(tmp_path):
    pool_of(3).run(save_over_an_older_model, tmp_path)
