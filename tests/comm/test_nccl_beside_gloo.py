"""The checks of a group that has both NCCL and Gloo, as a pool on GPUs has. The CPU plays the GPU too."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from sharded import ChunkShardingSpec, CollectiveError, shard_tensor
from sharded.comm import failing, group_of, joint_call
from sharded.comm.agreement import on_device
from tests.comm.groups import new_group
from tests.comm.test_agreement import is_last
from tests.models.models import CLOSE, tiny, with_twin
from tests.oracle import rank
from tests.ranks import GLOO, on_cpus


class Copy:
    """Stands for the event of a copy from the GPU."""

    has_arrived, waits = True, 0

    def query(self):
        return Copy.has_arrived

    def synchronize(self):
        Copy.waits += not Copy.has_arrived


@contextmanager
def with_both(is_one_host):
    """Tensors then go through collectives that compare nothing, and only messages through the host's transport."""
    with new_group("gloo") as process_group:
        group = group_of(process_group)
        c10d, host = group.connection.c10d, group.connection.host
        group.ledger._device_types.add("cpu")
        group._transport = lambda op, on_host=None: host if on_host is None else c10d
        c10d.has_nccl, c10d.abort_nccl, host.meets_quickly = True, mock.Mock(), is_one_host
        Copy.has_arrived, Copy.waits = True, 0
        with mock.patch.object(on_device, "_start_copy_to_host", lambda points: (points, Copy())):
            yield group, shard_tensor(torch.ones(6, 4), ChunkShardingSpec(0, range(3)), 0, process_group)


@on_cpus(GLOO)
def test_all_ranks_raise_once_one_has_read_a_difference_and_none_waits():
    with with_both(False) as (group, x):
        Copy.has_arrived = False
        (x * torch.full([4], 1.0 + is_last())).gather(dst=0, out=None if rank() else torch.empty(6, 4))
        for _ in range(4):
            x.sum()
        Copy.has_arrived = rank() == 1
        with pytest.raises(CollectiveError, match="mul: argument 2 differs between ranks 0 and 2"):
            x.sum()
        assert x.sum() == 24 and not Copy.waits and not group.connection.c10d.abort_nccl.called


@on_cpus(GLOO, is_one_host=[True, False])
def test_different_collectives(is_one_host):
    with with_both(is_one_host) as (group, x):
        with pytest.raises(CollectiveError, match="ranks disagree"):
            x.sum(0) if is_last() else x.sum()
        with pytest.raises(CollectiveError, match="ranks disagree"), joint_call(group, "a call"):
            group.reduce(torch.ones(2), "an op" if is_last() else "another")
        assert group.connection.c10d.abort_nccl.called != is_one_host == group.connection.is_usable()


@on_cpus(GLOO, is_one_host=[True, False])
def test_an_error_on_one_rank(is_one_host):
    with (
        with_both(is_one_host) as (group, x),
        mock.patch.object(failing, "PATIENCE_SECONDS", 3 if is_one_host else 0.3),
    ):
        with pytest.raises(KeyError if is_last() else CollectiveError, match="my bug"), joint_call(group, "a call"):
            x.sum()
            if is_last():
                raise KeyError("my bug")
            x.sum()
        assert group.connection.is_usable() == is_one_host


@pytest.mark.slow
@on_cpus(GLOO, is_one_host=[True, False])
def test_a_model_trains_and_its_ids_are_compared(is_one_host):
    with with_both(is_one_host) as (group, _):
        (model, reference), ids = with_twin(tiny(), process_group=group.process_group), torch.randint(2, 99, (2, 19))
        with pytest.raises(CollectiveError, match="LlamaForCausalLM: input_ids differs between ranks"):
            model(ids + is_last())
        Copy.has_arrived = False
        for each in model, reference:
            each(ids, labels=ids).loss.backward()
        assert not Copy.waits
        torch.testing.assert_close(model.model.norm.weight.grad, reference.model.norm.weight.grad, **CLOSE)
        assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (model, reference)))
