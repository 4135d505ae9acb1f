"""What only a GPU would show of attention, models and backward passes, each imitated on the CPU."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import sharded
from sharded.models.blocks import routing
from tests.commands import python
from tests.models.models import CLOSE, NINE_HEADS, tiny, twins, unchecked_weights, with_twin
from tests.oracle import assert_matches, rank, shard
from tests.ranks import on_cpus


class FusedKernelsOnly(TorchDispatchMode):
    """Refuses what a GPU's fused attention kernels would, as under `sdpa_kernel`."""

    calls = 0

    @classmethod
    def is_infra_mode(cls):
        return True  # so that it sees the rehearsals too, as the kernels would

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            query, key = args[:2]
            is_causal = len(args) > 4 and args[4]
            assert query.shape[-1] % 8 == 0, "the width of a head must be a multiple of 8"
            assert not is_causal or query.shape[-2] == key.shape[-2], "is_causal needs a square problem"
            self.calls += 1
        return func(*args, **kwargs or {})


@on_cpus(3, heads=[1, 6], dim=[1, 2])
def test_attention_gives_fused_kernels_only_what_they_take(heads, dim):
    wholes = torch.randn(3, 1, heads, 50, 24).unbind()
    operands = [shard(each, dim) for each in wholes]
    with FusedKernelsOnly() as kernels:
        found = F.scaled_dot_product_attention(*operands, is_causal=True)
    assert kernels.calls
    assert_matches(found, F.scaled_dot_product_attention(*wholes, is_causal=True), **CLOSE)


@on_cpus(2, kind=["mixtral", "jetmoe"], gpus=["equal", "unequal"])
def test_routers_of_a_model_that_was_loaded_onto_gpus_are_compared(kind, gpus):
    from tests.models.test_adapters import shared_folder

    reference, ids = twins(kind)[1], torch.randint(2, 101, (2, 5))
    with shared_folder() as folder:
        sharded.parallelize(twins(kind)[1]).save_pretrained(folder)
        model = sharded.from_pretrained(folder)
    if gpus == "unequal" and rank():  # far more than rounding could do
        for name, parameter in model.named_parameters():
            if ".gate." in name or ".router." in name:
                parameter.data.neg_()
    with (
        unchecked_weights(),
        mock.patch.object(routing, "_is_on_gpu", return_value=True),
        mock.patch.object(torch.cuda, "get_device_name", return_value=f"GPU {rank() * (gpus == 'unequal')}"),
        sharded.trace() as traced,
    ):
        assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
    assert any(event.kind == "broadcast" for event in traced.events) == (gpus == "unequal")


@on_cpus(2)
@torch.no_grad()
def test_a_paged_kernel_gets_as_many_key_heads_as_its_cache_has():
    (model, reference), ids = with_twin(tiny(**NINE_HEADS)), torch.randint(2, 101, (1, 40))
    functions, key_heads = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, []

    def paged(module, query, key, *args, **kwargs):
        key_heads.append(key.shape[1])
        return functions["sdpa"](module, query, key, *args, **kwargs)

    class WithPagedKernel(type(functions)):
        def get(self, name, default=None):
            return paged if name == "sdpa" else super().get(name, default)

    source = sys.modules[type(model).__module__]
    with mock.patch.object(source, "ALL_ATTENTION_FUNCTIONS", WithPagedKernel()):
        output = model(ids, use_cache=True, block_table=torch.zeros(1, 4, dtype=torch.int32))
    assert key_heads == [layer.keys.shape[1] for layer in output.past_key_values.layers] == [2, 2]
    assert_matches(output.logits, reference(ids).logits, **CLOSE)


@on_cpus(2, kind=["mamba2", "mamba"])
def test_no_fused_scan_is_handed_a_split_weight(kind):
    (model, reference), ids = twins(kind), torch.randint(2, 101, (2, 9))
    modes = []  # the fused kernel runs if the layer finds itself in train mode
    for mixer in (each for each in model.modules() if hasattr(each, "A_log")):
        assert isinstance(mixer.out_proj.weight, sharded.ShardedTensor)
        mixer.in_proj.register_forward_hook(
            lambda layer, *_, mixer=mixer: modes.append((mixer.training, layer.training))
        )
    for each in model.train(), reference.train():
        each(ids, labels=ids, use_cache=False).loss.backward()
    assert modes == [(False, True)] * 2 and all(each.training for each in model.modules())
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(found.grad, expected.grad, **CLOSE)


SECOND_DEVICE = """
import threading, torch, torch.distributed as dist, sharded
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("other")  # autograd gives this device a thread of its own, as it does a GPU
threads = []

def on_device():
    return torch._C._acc.create_empty_tensor((), torch.float32)

class ToDevice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: on_device())

    @staticmethod
    def backward(ctx, gradient):
        threads.append(threading.current_thread())
        return torch.ones(())

class ToHost(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.ones(()))
    backward = staticmethod(lambda ctx, gradient: on_device())

ToHost.apply(ToDevice.apply(torch.ones((), requires_grad=True))).backward()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x = sharded.ones(sharded.ChunkShardingSpec(0, [0]), 3).requires_grad_()
(ToHost.apply(ToDevice.apply(x.sum())) + x.sum()).backward()
in_caller = [each is threading.main_thread() for each in threads]
print(in_caller, x.grad.tolist(), torch.autograd.is_multithreading_enabled())
"""


@pytest.mark.slow
def test_a_backward_pass_over_two_devices_runs_in_one_thread():
    result = python("-c", SECOND_DEVICE)
    assert result.stdout == "[False, True] [2.0, 2.0, 2.0] True\n", result.stderr
