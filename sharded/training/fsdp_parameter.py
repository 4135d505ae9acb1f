"""Takes the place of FSDP's object for each parameter. It imports FSDP, so it waits for the first `fully_shard`.

FSDP takes the rank's part of a parameter for a flat, plain tensor, with a slot of one length for each rank of the data
axis. So it never meets a shard that is uneven or empty. Modules see the usual parameter while they run, and otherwise a
ShardedTensor over all ranks.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from sharded import compat
from sharded.comm import group_of
from sharded.comm.transient import mark_transient
from sharded.errors import ShardingError
from sharded.layout import Layout, chunk_sizes
from sharded.nn.weights import note_group_of
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap, wrap_result
from sharded.tensor.state import before_write, form_of, local_of
from sharded.training.fsdp_copies import align, align_later
from sharded.training.fsdp_mesh import TrainingMesh

_OP = "fully_shard"


class SplitParameter(FSDPParam):
    """The data axis cuts `dim`. The other arguments are FSDP's."""

    sharded_param: Any

    def __init__(self, mesh: TrainingMesh, dim: int, parameter: nn.Parameter, place: Any, *others: Any) -> None:
        self.group, self._dim = mesh.group, dim
        is_split = isinstance(parameter, ShardedTensor)
        layout = form_of(parameter).layout if is_split else Layout(mesh.group.grid, parameter.shape)
        self.layout, self._at_rest = layout, Form(group_of(None), mesh.at_rest(layout, dim))
        own = (local_of(parameter) if is_split else parameter).detach()
        self._own_shape, self._sizes = own.shape, chunk_sizes(own.shape[dim], mesh.data_size)
        self._slot = max(self._sizes[0] * math.prod(own.shape[:dim] + own.shape[dim + 1 :]), 1)
        chunk = own.split(self._sizes, dim)[mesh.grid.position(self._at_rest.group.rank, (mesh.data_axis,))]
        self._chunk_shape = chunk.shape
        self._unpacked: Tensor | None = None  # the buffer in use, unless FSDP's own can serve
        self._earlier_gradient: Any = None
        self._stream: Any = None  # on which the gradient was last written

        flat = nn.Parameter(own.new_empty(self._slot * mesh.data_size, device="meta"), parameter.requires_grad)
        super().__init__(_with_grad_dtype(flat, parameter), place, *others)
        chunk = chunk.to("cpu" if self.offload_to_cpu and not chunk.is_meta else chunk.device, copy=True).contiguous()
        chunk = chunk.pin_memory() if self.pin_memory and not chunk.is_meta else chunk
        at_rest = nn.Parameter(wrap(chunk, self._at_rest), parameter.requires_grad)
        self.sharded_param = _with_grad_dtype(at_rest, parameter)
        for module, name in self.places():
            module.register_parameter(name, self.sharded_param)  # whose hooks let a whole tensor be loaded into it
            note_group_of(module, mesh.group)

    def places(self) -> list[tuple[nn.Module, str]]:
        info = self._module_info
        return [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]

    def _setattr_on_modules(self, param: nn.Parameter) -> None:
        for module, name in self.places():
            compat.parameter_table(module)[name] = param

    # At rest.

    @property
    def _sharded_local_tensor(self) -> Tensor:
        return local_of(self.sharded_param)

    @property
    def _sharded_param_data(self) -> Tensor:
        """FSDP keeps no view of the parameter, so it never gathers a buffer that has been replaced."""
        self.reset_sharded_param()
        return self._in_slot(local_of(self.sharded_param))

    @_sharded_param_data.setter
    def _sharded_param_data(self, _: Tensor) -> None:
        pass

    def _in_slot(self, chunk: Tensor) -> Tensor:
        flat = chunk.reshape(-1)
        return flat if len(flat) == self._slot else F.pad(flat, (0, self._slot - len(flat)))

    def reset_sharded_param(self) -> None:
        """Loading or casting may have replaced it."""
        module, name = self.places()[0]
        parameter = getattr(module, name)
        if not isinstance(parameter, ShardedTensor) or form_of(parameter) is not self._at_rest:
            raise ShardingError(
                f"the {name} of a {type(module).__name__} has been replaced or moved since fully_shard; "
                "resize, quantise or reshard a model's weights before that call"
            )
        self.sharded_param = parameter

    # In use. A first call in inference mode must leave buffers that training can use.

    def init_all_gather_outputs(self, *args: Any, **kwargs: Any) -> None:
        with torch.inference_mode(False):
            super().init_all_gather_outputs(*args, **kwargs)

    def init_unsharded_param(self) -> None:
        """FSDP calls this after each gather."""
        gathered = self.all_gather_outputs[0]
        if not hasattr(self, "_unsharded_param"):
            with torch.inference_mode(False):
                super().init_unsharded_param()
                if self._dim:
                    own = self._unpacked = gathered.new_empty(self._own_shape)
                else:
                    own = gathered[: self._own_shape.numel()].view(self._own_shape)
                in_use = wrap_result(own, Form(self.group, self.layout))
                parameter = nn.Parameter(in_use, self.sharded_param.requires_grad)
                self._unsharded_param = _with_grad_dtype(parameter, self._unsharded_param)
                mark_transient(parameter)
        if self._unpacked is not None:
            self._unpack(gathered, self._unpacked.data)  # autograd must not take this for a write

    def _unpack(self, gathered: Tensor, own: Tensor) -> None:
        if not own.untyped_storage().nbytes():
            own.untyped_storage().resize_(own.nbytes)
        for chunk, slot in zip(own.split(self._sizes, self._dim), gathered.split(self._slot), strict=True):
            chunk.copy_(slot[: chunk.numel()].view(chunk.shape))
        gathered.untyped_storage().resize_(0)

    def free_unsharded_param(self) -> None:
        super().free_unsharded_param()
        if self._unpacked is not None:
            self._unpacked.untyped_storage().resize_(0)

    # Gradients.

    def _get_grad_inner_tensor(self, grad: Tensor) -> Tensor:
        own = local_as(grad, self.layout, self.group, _OP)
        if own.numel() and not self._dim:  # FSDP pads its rows to the same slots
            return own
        return torch.cat([self._in_slot(chunk) for chunk in own.split(self._sizes, self._dim)])

    @contextmanager
    def being_reduced(self) -> Iterator[None]:
        """FSDP adds only to a DTensor, so it finds no gradient, and `to_sharded_dtensor` adds."""
        parameter = self.sharded_param
        self._earlier_gradient, parameter.grad = parameter.grad, None
        try:
            yield
        finally:
            if self._earlier_gradient is not None:
                parameter.grad, self._earlier_gradient = self._earlier_gradient, None

    def to_sharded_dtensor(self, tensor: Tensor) -> Any:
        chunk = tensor[: self._chunk_shape.numel()].view(self._chunk_shape)
        self._stream = torch.cuda.current_stream(chunk.device) if chunk.is_cuda else None
        gradient, self._earlier_gradient = self._earlier_gradient, None
        if gradient is None:
            gradient = wrap(chunk, self._at_rest)
        else:
            self._wait_for_copy_to_host()
            before_write(gradient, _OP)
            local_of(gradient).add_(chunk)
        if not chunk.is_meta and (self.layout.is_whole or self.layout.has_repeats):
            if compat.is_in_backward() and not compat.has_accumulation_hooks(self.sharded_param):
                align_later(self)
            else:  # an optimizer inside `backward` may be about to use it
                self._wait_for_copy_to_host()
                align({self: gradient}, self.group)
        return gradient

    def finished_gradient(self) -> Any:
        """The current stream may use it."""
        self._wait_for_copy_to_host()
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        return self.sharded_param.grad

    def _wait_for_copy_to_host(self) -> None:
        if self.grad_offload_event is not None:
            self.grad_offload_event.synchronize()


def _with_grad_dtype(parameter: nn.Parameter, like: Tensor) -> nn.Parameter:
    if like.grad_dtype != like.dtype:
        parameter.grad_dtype = like.grad_dtype
    return parameter
