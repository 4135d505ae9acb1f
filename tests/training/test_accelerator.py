"""A loop under `accelerate.Accelerator`."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, broadcast, broadcast_object_list, gather_object, set_seed
from torch.utils.data import DataLoader

import sharded
from tests.training.runs import (
    MESH,
    assert_same_curves,
    assert_same_weights,
    output_of,
    rows,
    run_plain,
    run_split,
    save_base,
    worlds,
)


def loop(place, resume=None, **options):
    """As in transformers' examples, which size the schedule before they prepare anything."""
    accelerator = Accelerator(gradient_accumulation_steps=2, **options)
    set_seed(dist.get_rank() if place.shape else 0)
    model = place.load().train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 4 * accelerator.num_processes)
    data = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in rows(32)]
    loader = DataLoader(data, batch_size=4 // place.replicas)
    loader, model, optimizer, schedule = accelerator.prepare(loader, model, optimizer, schedule)
    if resume:
        accelerator.load_state(resume)
        loader = accelerator.skip_first_batches(loader, 4)
    history = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.5) if accelerator.sync_gradients else 0
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        history.append([accelerator.reduce(loss.detach(), "mean").item(), float(norm), schedule.get_last_lr()[0]])
        if len(history) == 4 and not resume:
            accelerator.save_state(place.output / "state")
    accelerator.save_model(model, place.output)
    accelerator.save(accelerator.get_state_dict(model), place.output / "weights.pt")
    return history


@pytest.mark.parametrize("world", worlds(quick=3, slow=[MESH]))
def test_the_curve_and_the_files_are_the_plain_models(world, tmp_path):
    save_base(tmp_path)
    expected, output = run_plain(loop, tmp_path), output_of(tmp_path, world)
    assert_same_curves(run_split(loop, tmp_path, world), expected)
    assert_same_weights(output / "state", output_of(tmp_path) / "state")
    assert_same_curves(run_split(loop, tmp_path, world, resume=output / "state"), expected[4:])
    assert_same_weights(output, output_of(tmp_path))
    assert_same_curves([torch.load(output / "weights.pt")], torch.load(output_of(tmp_path) / "weights.pt"))


@pytest.mark.slow
def test_a_state_loads_on_other_ranks_and_in_one_process(tmp_path):
    save_base(tmp_path)
    expected = run_plain(loop, tmp_path)
    run_split(loop, tmp_path, 3)
    assert_same_curves(run_split(loop, tmp_path, 2, resume=output_of(tmp_path) / "state"), expected[4:])
    assert_same_curves([run_plain(loop, tmp_path, resume=output_of(tmp_path, 3) / "state")], expected[4:])


def number_checkpoints(place):
    settings = ProjectConfiguration(place.output, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(project_config=settings)
    model = accelerator.prepare(place.load())
    accelerator.register_for_checkpointing(average := torch.optim.swa_utils.AveragedModel(model))
    with accelerator.register_save_state_pre_hook(lambda *_: accelerator.gather(torch.ones(1))):
        accelerator.save_state()
    with accelerator.register_save_state_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        accelerator.save_state()
    accelerator.wait_for_everyone()
    assert os.listdir(place.output / "checkpoints") == ["checkpoint_0"]
    with torch.no_grad():
        model.lm_head.weight.fill_(3), average.module.lm_head.weight.fill_(4)
        assert accelerator.save_state().name == "checkpoint_1"
        assert os.listdir(place.output / "checkpoints") == ["checkpoint_1"]
        model.lm_head.weight.zero_(), average.module.lm_head.weight.zero_()
    accelerator.load_state()
    assert model.lm_head.weight.min() == 3 and average.module.lm_head.weight.min() == 4


@pytest.mark.slow
def test_an_older_checkpoint_goes_only_once_the_new_one_is_written(tmp_path):
    save_base(tmp_path)
    run_split(number_checkpoints, tmp_path, 3)


def talk(place):
    accelerator, rank = Accelerator(), dist.get_rank()
    model, size = accelerator.prepare(place.load()), place.shape[1]
    assert (accelerator.num_processes, accelerator.process_index) == (place.replicas, rank // size)
    assert accelerator.is_main_process == accelerator.is_local_main_process == (rank == 0)
    assert accelerator.on_main_process(lambda: "ran")() == ("ran" if rank == 0 else None)
    first_ranks = list(range(0, dist.get_world_size(), size))
    assert accelerator.gather(torch.tensor([rank])).tolist() == gather_object([rank]) == first_ranks
    names, numbers = ["made on the main process" if rank == 0 else None], torch.full([2], rank + 1)
    broadcast_object_list(names), broadcast(numbers)
    assert names == ["made on the main process"] and numbers.tolist() == [1, 1]
    if rank == 1:
        accelerator.set_trigger()
    assert accelerator.check_trigger() and not accelerator.check_trigger()
    with accelerator.main_process_first():
        assert (place.folder / "mark").exists() == (rank != 0)
        (place.folder / "mark").touch()

    torch.manual_seed(rank)
    seen = []
    for batch in accelerator.prepare(DataLoader(torch.arange(2, 13), batch_size=2, shuffle=True)):
        with torch.no_grad():
            model(batch[None])
        seen += accelerator.gather_for_metrics(batch).tolist()
    assert sorted(seen) == list(range(2, 13))


@pytest.mark.parametrize("world", worlds(quick=3, slow=[MESH]))
def test_the_ranks_of_a_model_count_once(world, tmp_path):
    save_base(tmp_path)
    run_split(talk, tmp_path, world)


def prepare_the_loader_first(place):
    accelerator = Accelerator()
    accelerator.prepare(torch.nn.Linear(1, 1).requires_grad_(False))
    accelerator.prepare(DataLoader(range(8)))
    with pytest.raises(sharded.ShardingError, match="prepare the loader together with its model"):
        accelerator.prepare(place.load())


@pytest.mark.slow
def test_a_loader_that_has_another_share_of_the_data_is_refused(tmp_path):
    save_base(tmp_path)
    run_split(prepare_the_loader_first, tmp_path, MESH)
