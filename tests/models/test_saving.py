"""`save_pretrained` on a split model writes what it writes on the plain one."""

import copy
import itertools
import shutil
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from transformers import AutoModel, AutoModelForCausalLM

from sharded import CollectiveError, ShardedTensor, ShardingError, from_pretrained, parallelize, shard_parameter
from sharded.models.files import lazy, one_writer, staging
from tests.models.models import IS_TRANSFORMERS_5_0, tiny, with_twin
from tests.models.test_adapters import adapted, lora
from tests.oracle import even, rank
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
        model.save_pretrained(folder, rank() == 2, model.state_dict())  # is_main_process, and state_dict
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), reference.state_dict())
        dist.destroy_process_group(group)


def test_a_group_without_rank_0(tmp_path):
    pool_of(3).run(save_without_rank_0, tmp_path)


def save_from_two_groups(folder):
    """Each group has a model of its own. Rank 0 is a group by itself."""
    groups, own = [dist.new_group([0]), dist.new_group([1, 2])], min(rank(), 1)
    torch.manual_seed(own)
    model, reference = with_twin(tiny(num_hidden_layers=1), process_group=groups[own])
    for name, each in ("model", model), ("base", model.model):
        each.save_pretrained(folder / name / str(own), max_shard_size="20KB")
    assert_loads_as(folder / "model" / str(own), reference)
    base = AutoModel.from_pretrained(folder / "base" / str(own))
    torch.testing.assert_close(base.state_dict(), reference.model.state_dict())
    model, reference = (adapted(each, lora(modules_to_save=["lm_head"])) for each in (model, reference))
    model.save_pretrained(folder / "adapter" / str(own))
    found = peft.load_peft_weights(folder / "adapter" / str(own), "cpu")
    torch.testing.assert_close(found, peft.get_peft_model_state_dict(reference), check_device=False)
    dist.destroy_process_group(groups[own])


def test_two_groups_save_at_once(tmp_path):
    pool_of(3).run(save_from_two_groups, tmp_path)


def test_two_saves_to_one_folder_take_turns(tmp_path):
    first, second, replace, moves = tiny(), tiny(), Path.replace, itertools.count()

    def save(model):
        with staging.staged(tmp_path) as stage:
            model.save_pretrained(stage, max_shard_size="30KB")

    def start_the_second_midway(source, target):
        if next(moves) == 3:
            rival.start()
            rival.join(0.5)  # without a lock, it would be done
        return replace(source, target)

    rival = threading.Thread(target=save, args=[second])
    with mock.patch.object(Path, "replace", start_the_second_midway):
        save(first)
        rival.join(60)
    assert_loads_as(tmp_path, second)


def assert_loads_as(folder, reference):
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), reference.state_dict())


def save_over_an_older_model(folder, size):
    model, write_file = from_pretrained(folder, rms_norm_eps=0.5), one_writer.write_file
    names, older = sorted(folder.iterdir()), contents(folder)

    def fill_the_disk(tensors, file, metadata):
        if "00001-of" not in file.name:
            raise OSError("no space left")
        write_file(tensors, file, metadata)

    with mock.patch.object(one_writer, "write_file", fill_the_disk), pytest.raises(OSError, match="no space left"):
        model.save_pretrained(folder, max_shard_size=size)
    assert sorted(folder.iterdir()) == names and (folder / "config.json").read_text() == older["config.json"]
    with pytest.raises(ValueError, match="meta device"):
        parallelize(tiny().to("meta")).save_pretrained(folder)
    model.lm_head.weight.detach().mul_(2)
    model.save_pretrained(folder, max_shard_size=size)


@pytest.mark.parametrize(("older_size", "size"), [("1GB", "20KB"), ("20KB", "1GB"), ("20KB", "30KB")])
def test_a_failed_save_keeps_the_older_model_and_a_good_one_replaces_it(tmp_path, older_size, size):
    model = tiny()
    for folder, shard_size in (tmp_path / "ours", older_size), (tmp_path / "fresh", size):
        model.save_pretrained(folder, max_shard_size=shard_size)
        model.save_pretrained(folder, max_shard_size="40KB", variant="other")
        (folder / "notes.txt").touch()
    pool_of(3).run(save_over_an_older_model, tmp_path / "ours", size)
    assert contents(tmp_path / "ours").keys() == contents(tmp_path / "fresh").keys()
    model.lm_head.weight.detach().mul_(2)
    assert_loads_as(tmp_path / "ours", model)


def save_while_one_rank_fails(folder, failing, error):
    model, gather, count = parallelize(tiny(num_hidden_layers=1)), ShardedTensor.gather, itertools.count()

    def fail_at_the_third(*args, **options):
        if rank() == failing and next(count) == 2:
            raise error("out of luck")
        return gather(*args, **options)

    with mock.patch.object(ShardedTensor, "gather", fail_at_the_third), pytest.raises((error, CollectiveError)):
        model.save_pretrained(folder)
    dist.barrier()  # no rank may need another to return before it stops waiting


@pytest.mark.parametrize(("failing", "error"), [(0, KeyboardInterrupt), (0, MemoryError), (1, MemoryError)])
def test_any_rank_may_fail_in_the_middle_of_a_save(tmp_path, failing, error):
    (older := tiny()).save_pretrained(tmp_path)
    pool_of(3).run(save_while_one_rank_fails, tmp_path, failing, error)
    assert not list(tmp_path.glob(".saving-*"))
    assert_loads_as(tmp_path, older)


def test_a_save_that_stops_while_it_moves_files_leaves_no_mix(tmp_path):
    older, newer, replace = tiny(), tiny(rms_norm_eps=0.5), Path.replace
    for allowed in itertools.count():
        folder, moves = tmp_path / str(allowed), itertools.count()
        older.save_pretrained(folder)

        def stop(source, target, moves=moves, allowed=allowed):
            if next(moves) == allowed:
                raise InterruptedError
            return replace(source, target)

        try:
            with mock.patch.object(Path, "replace", stop), staging.staged(folder) as stage:
                newer.save_pretrained(stage, max_shard_size="40KB")
        except InterruptedError:
            if allowed:
                with pytest.raises(OSError):
                    type(older).from_pretrained(folder)
            else:
                assert_loads_as(folder, older)
        else:
            return assert_loads_as(folder, newer)


def save_and_keep_each_moment(model, folder, options):
    """A killed process cleans nothing up. So a copy from before each change on disk is what a kill there leaves."""
    model, moments, count = parallelize(model), folder / "moments", itertools.count()

    def after_a_copy(change):
        def run(*args, **options):
            shutil.copytree(folder / "target", moments / str(next(count)), ignore=shutil.ignore_patterns(".saving-*"))
            return change(*args, **options)

        return run

    with mock.patch.multiple(Path, replace=after_a_copy(Path.replace), unlink=after_a_copy(Path.unlink)):
        model.save_pretrained(folder / "target", **options)


@pytest.mark.slow
@pytest.mark.parametrize(("older_size", "size"), [("30KB", "30KB"), ("30KB", "1GB"), ("1GB", "30KB"), ("20KB", "30KB")])
def test_a_save_that_is_killed_at_any_moment_leaves_no_mix(tmp_path, older_size, size):
    older, newer = tiny(), tiny(rms_norm_eps=0.5)
    older.save_pretrained(tmp_path / "target", max_shard_size=older_size)
    pool_of(3).run(save_and_keep_each_moment, newer, tmp_path, {"max_shard_size": size})
    refusals = 0
    for folder in (tmp_path / "moments").iterdir():
        try:
            assert AutoModelForCausalLM.from_pretrained(folder).config.rms_norm_eps == older.config.rms_norm_eps
            assert_loads_as(folder, older)
        except OSError:
            refusals += 1
    assert refusals
    assert_loads_as(tmp_path / "target", newer)


def test_a_save_of_an_adapter_that_is_killed_at_any_moment_leaves_no_mix(tmp_path):
    base, ids = tiny(num_hidden_layers=1), torch.tensor([[3, 100, 50]])
    older, newer = (
        peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(lora_alpha=alpha, init_lora_weights=False))
        for alpha in (1, 9)
    )
    older.save_pretrained(tmp_path / "target")
    pool_of(3).run(save_and_keep_each_moment, newer, tmp_path, {})

    def assert_adapts_as(folder, reference):
        torch.testing.assert_close(
            peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)(ids)[0], reference(ids)[0]
        )

    refusals = 0
    for folder in (tmp_path / "moments").iterdir():
        try:
            assert_adapts_as(folder, older)
        except ValueError:
            refusals += 1
    assert refusals
    assert_adapts_as(tmp_path / "target", newer)


def save_slowly(folder):
    torch.manual_seed(0)
    reference, write_file = tiny(num_hidden_layers=1), one_writer.write_file
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=3))
    model = parallelize(copy.deepcopy(reference), process_group=group)

    def stall_and_write(*args):
        time.sleep(4)
        write_file(*args)

    with mock.patch.object(one_writer, "write_file", stall_and_write):
        model.save_pretrained(folder)
    dist.destroy_process_group(group)
    assert_loads_as(folder, reference)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, PURE_TORCH])
def test_a_disk_that_stalls_for_longer_than_the_timeout(tmp_path, ranks):
    pool_of(ranks).run(save_slowly, tmp_path)


def push_and_fail(folder):
    model, reference = with_twin(tiny())
    hub = mock.Mock()
    of_model, of_utils = [{"hf_api": hub}] * 2
    if IS_TRANSFORMERS_5_0:
        of_model, of_utils = {"create_repo": hub().create_repo}, {"create_commit": hub().create_commit}
    with (
        mock.patch.multiple("transformers.modeling_utils", create_and_tag_model_card=mock.Mock(), **of_model),
        mock.patch.multiple("transformers.utils.hub", **of_utils),
    ):
        hub().create_commit.side_effect = OSError("the hub is down")
        with pytest.raises(OSError, match="the hub is down"):
            model.save_pretrained(folder, push_to_hub=True)
    if rank() == 0:
        assert hub().create_repo.call_args.args == (folder.name,)
        sent = {each.path_in_repo for each in hub().create_commit.call_args.kwargs["operations"]}
        assert sent == {"config.json", "generation_config.json", "model.safetensors"}
        assert_loads_as(folder, reference)


def test_an_upload_has_only_the_new_files_and_its_failure_keeps_them(tmp_path):
    (tmp_path / "notes.txt").touch()
    pool_of(3).run(push_and_fail, tmp_path)


def save_an_adapter_as_bin(folder):
    config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
    model, reference = with_twin(peft.get_peft_model(tiny(), config))
    with pytest.raises(TypeError, match="path_initial_model_for_weight_conversion"):
        model.save_pretrained(folder, path_initial_model_for_weight_conversion=folder)
    model.save_pretrained(folder, safe_serialization=False)
    if rank() == 0:
        torch.testing.assert_close(peft.load_peft_weights(folder, "cpu"), peft.get_peft_model_state_dict(reference))
        assert "My notes" in (folder / "README.md").read_text()


def test_an_adapter_is_saved_as_bin_over_an_older_one(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nMy notes")
    peft.get_peft_model(tiny(), peft.LoraConfig()).save_pretrained(tmp_path)
    pool_of(3).run(save_an_adapter_as_bin, tmp_path)


def save_with_a_state_dict_that_the_writer_lacks(folder):
    model = parallelize(tiny())
    for options in [
        {"state_dict": {}},
        {"state_dict": tiny().state_dict() if rank() else None, "is_main_process": rank() == 1},
    ]:
        with pytest.raises(ValueError, match="rank 0 writes the files, but its state_dict is"):
            model.save_pretrained(folder, **options)


def test_a_state_dict_that_the_writer_lacks_is_refused(tmp_path):
    pool_of(2).run(save_with_a_state_dict_that_the_writer_lacks, tmp_path)


def save_a_merged_model_beside_its_adapter(folder):
    torch.manual_seed(0)
    model, reference = with_twin(peft.get_peft_model(tiny(), peft.LoraConfig(init_lora_weights=False)))
    model.save_pretrained(folder / "adapter")
    before, merged = sorted((folder / "adapter").iterdir()), model.merge_and_unload()
    with pytest.raises(ValueError, match="holds an adapter"):
        merged.save_pretrained(folder / "adapter")
    assert sorted((folder / "adapter").iterdir()) == before
    merged.save_pretrained(folder)
    assert_loads_as(folder, reference.merge_and_unload())


def test_a_model_is_not_saved_into_an_adapters_folder(tmp_path):
    pool_of(3).run(save_a_merged_model_beside_its_adapter, tmp_path)


def save_a_model_with_one_split_weight(folder):
    model = tiny(rms_norm_eps=0.5)
    shard_parameter(model.lm_head, "weight", even(0))
    with pytest.raises(ShardingError, match="this model has split weights"):
        model.save_pretrained(folder)


def test_a_model_that_was_split_by_hand_is_refused_before_it_writes(tmp_path):
    tiny().save_pretrained(tmp_path)
    before = (tmp_path / "config.json").read_text()
    pool_of(3).run(save_a_model_with_one_split_weight, tmp_path)
    assert (tmp_path / "config.json").read_text() == before
