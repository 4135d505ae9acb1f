"""The private names of torch, and the differences between its releases, that tensors, collectives and modules rely on.

Those of compilers are in `dynamo.py`. Only a name that tensors need may be looked up while this is imported.
"""

import importlib
import json
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
forbid_data_ptr: Callable[[torch.Tensor], None] = torch._C._set_throw_on_mutable_data_ptr
without_subclasses: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
# Tensors that are no user's subclass. A compiler runs our code on the last two.
PLAIN_TYPES = frozenset([torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor])
is_alias: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
is_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = torch._C._DisableAutocast
swap_identities: Callable[[Any, Any], None] = torch._C._swap_tensor_impl  # what autograd knows of each; not attributes
with_torch_functions: Callable[[], Any] = torch._C._EnableTorchFunction
without_torch_functions: Callable[[], Any] = torch._C.DisableTorchFunction
without_dispatch_modes: Callable[[], Any] = _python_dispatch._disable_current_modes  # an export's too
assert_on_device = torch._assert_async
norm_of_each: Callable[..., Any] = torch._foreach_norm
copy_each: Callable[..., Any] = torch._foreach_copy_
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Torch 2.13 renamed this, and warns about the old name.
all_gather_single: Callable[..., Any] = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

grouped_mm = torch._grouped_mm  # which `F.grouped_mm` calls, and is all that a function mode sees of it
flex_attention: Any = torch.ops.higher_order.flex_attention  # which the public function calls, compiled or not


def tree_items(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf, with the keys that lead to it."""
    return [(_pytree.keystr(path), leaf) for path, leaf in _pytree.tree_leaves_with_path(tree)]


def is_looking_for_symbols() -> bool:
    """Whether torch reads a tensor's geometry only to see if it is symbolic, as flex attention does in torch 2.16."""
    return any(frame.f_code.co_name == "_iterate_exprs" for frame, _ in traceback.walk_stack(sys._getframe()))


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def init_fake_group(size: int) -> None:
    """Makes this process rank 0 of a default group whose other ranks don't exist. Gathers repeat its own part."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("cpu:fake,meta:fake", store=dist.HashStore(), rank=0, world_size=size)
    world: Any = dist.group.WORLD
    world._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)  # or destroying the group would warn


def cpu_timeout_seconds(process_group: dist.ProcessGroup) -> float:
    backend: Any = process_group._get_backend(torch.device("cpu"))
    return backend.options._timeout.total_seconds()


def copy_timeout(source: dist.ProcessGroup, target: dist.ProcessGroup, device: torch.device) -> None:
    """New groups get torch's default timeout, and not that of the group that they are cut from."""
    backend: Any = source._get_backend(device)
    target.set_timeout(backend.options._timeout)


def is_slice(device_mesh: Any) -> bool:
    return device_mesh._root_mesh is not None


def flattened_group(device_mesh: Any) -> dist.ProcessGroup:
    return device_mesh._flatten().get_group()


def schemas(op: Any) -> dict[Any, Any]:
    """The schema of each object that torch may name when a `torch.library` op is called. Empty for other functions."""
    op = getattr(op, "_opoverload", op)
    packet = op_packet(op)
    if not isinstance(packet, OpOverloadPacket):
        return {}
    overloads = [getattr(packet, name) for name in packet.overloads()]
    if len(overloads) == 1:
        return dict.fromkeys([packet, *overloads], overloads[0]._schema)
    if op is packet:
        raise ValueError(f"{op} has several overloads; register one of them, such as {overloads[0]}")
    return {op: op._schema}


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def tensor_hooks(tensor: torch.Tensor) -> dict:
    return tensor._backward_hooks or {}


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """It runs when the backward pass that this thread is in has accumulated all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def reattach_hooks(tensor: Any) -> None:
    """`Module.to` swaps what autograd knows of a parameter, and so leaves the parameter a dict that nothing reads."""
    if tensor.is_leaf and tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks


def built_in_functions(name: str) -> list[Any]:
    """The function and the method that torch generates from an aten op's schemas, and which take its arguments."""
    return [
        getattr(owner, name) for owner in (torch._C._VariableFunctions, torch._C.TensorBase) if hasattr(owner, name)
    ]


_Key = torch._C.DispatchKey
_BELOW_AUTOGRAD = torch._C.DispatchKeySet(_Key.ADInplaceOrView).add(_Key.Conjugate).add(_Key.Negative)


@contextmanager
def as_in_eager_code() -> Iterator[None]:
    """Inside `__torch_dispatch__`, turns torch functions, version counters and lazy conjugates on again."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded - _BELOW_AUTOGRAD), with_torch_functions():
        yield


@contextmanager
def out_of_sight() -> Iterator[None]:
    """For arithmetic of our own on plain tensors, which no mode, transform or autocast is to see or change."""
    with torch._C._DisableTorchDispatch(), without_torch_functions(), torch._C._DisableFuncTorch(), without_autocast():
        yield


dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
pop_dispatch_mode, push_dispatch_mode = _python_dispatch._pop_mode, _python_dispatch._push_mode


current_dispatch_mode: Callable[[], Any] = _python_dispatch._get_current_dispatch_mode


def is_unwatched() -> bool:
    """Whether no mode or transform would see an op on a plain tensor, so that `out_of_sight` is needless."""
    has_modes = dispatch_mode_count() or torch._C._len_torch_function_stack()
    return not has_modes and not torch._C._are_functorch_transforms_active()


def has_transforms() -> bool:
    """Whether one of torch.func's is on."""
    return torch._C._are_functorch_transforms_active()


def has_modes() -> bool:
    """Whether any torch function or dispatch mode is on, other than the one behind a default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return dispatch_mode_count() > 0 or any(type(each).__module__ != "torch.utils._device" for each in modes)


def has_fake_mode() -> bool:
    """As there is while a compiler traces."""
    return dispatch_mode_count() > 0 and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Leaves all that a compiler has switched on to trace."""
    with without_dispatch_modes(), torch._C._DisablePythonDispatcher():
        yield


def is_dynamo_at_work() -> bool:
    """Whether this thread is making a graph or its guards."""
    return torch._guards.CompileContext.try_get() is not None


def has_users_dispatch_mode() -> bool:
    """A compiler's own modes lie below those of users."""
    mode = current_dispatch_mode()
    return mode is not None and not mode.is_infra_mode()


def is_passed_on(op: Any) -> bool:
    """Whether a mode's `__torch_dispatch__` is calling the op, below autograd. Ours turns the second key on again."""
    if op is torch.ops.aten.detach.default:  # autograd hands this one straight to the mode, and sets no key
        return True
    return all(map(torch._C._dispatch_tls_is_dispatch_key_excluded, (_Key.PythonTLSSnapshot, _Key.ADInplaceOrView)))


def has_saved_tensors_hooks() -> bool:
    """As there are inside a non-reentrant checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_held_by_torch(tensor: torch.Tensor) -> bool:
    """Whether autograd has saved it, or it is the base of a view or a tensor's gradient."""
    with without_subclasses():
        return tensor._use_count() > 1  # type: ignore[attr-defined]


def function_of(node: Any) -> type:
    """The `autograd.Function` that made this node."""
    return node._forward_cls


def live_process_groups() -> Collection[dist.ProcessGroup]:
    """A view, which follows groups as they are made and destroyed."""
    return dist.distributed_c10d._world.pg_map.keys()


def forward_hook_tables(module: torch.nn.Module) -> list[dict]:
    """The module's own dicts, which follow later changes."""
    return [module._forward_pre_hooks, module._forward_hooks]


# A module's tables that no forward pass reads, or that change only along with those of its forward hooks.
TABLES_BESIDE_FORWARD = tuple(
    name for name in vars(torch.nn.Module()) if re.search("backward|state_dict|persistent|forward.*_hooks_", name)
)


def hook_tables(module: torch.nn.Module) -> list[dict]:
    return [*forward_hook_tables(module), module._backward_pre_hooks, module._backward_hooks]


def load_hooks(module: torch.nn.Module) -> list[Any]:
    return [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]


def state_dict_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._state_dict_hooks.values())


def call_with_hooks(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)


def set_call_with_hooks(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Calls of this one module then go to `call`."""
    vars(module)["_call_impl"] = call


@contextmanager
def stock_calls(model: torch.nn.Module) -> Iterator[None]:
    """Undoes `set_call_with_hooks` for a while. A strict export in torch 2.11 can't name what lies behind one."""
    calls = {each: vars(each).pop("_call_impl") for each in model.modules() if "_call_impl" in vars(each)}
    try:
        yield
    finally:
        for module, call in calls.items():
            set_call_with_hooks(module, call)


def is_compiled(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None


def forget_compiled_call(module: torch.nn.Module) -> None:
    """For a copy, whose `compile` would run the original."""
    vars(module).pop("_compiled_call_impl", None)


def child_table(module: torch.nn.Module) -> dict:
    return module._modules


def parameter_table(module: torch.nn.Module) -> dict:
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict:
    return module._buffers


def global_forward_hook_tables() -> list[dict]:
    return [torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks]


def global_hook_tables() -> list[dict]:
    owner = torch.nn.modules.module
    return [*global_forward_hook_tables(), owner._global_backward_pre_hooks, owner._global_backward_hooks]


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """Quicker than the attributes, which Python looks for in vain before it asks the module."""
    try:
        return module._parameters["weight"], module._parameters["bias"]
    except KeyError:  # pruned or parametrized
        return module.weight, module.bias


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


# Renamed along with `all_gather_single`.
reduce_scatter_single: Callable[..., Any] = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def current_cuda_stream(device_index: int) -> int:
    """The stream's handle, without the cost of making a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """A capture that fails leaves that undone in torch 2.11."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def has_cuda_context(device_index: int) -> bool:
    """Whether any thread of this process has used that GPU."""
    return hasattr(torch._C, "_cuda_hasPrimaryContext") and torch._C._cuda_hasPrimaryContext(device_index)


def nccl_collective_count(process_group: dist.ProcessGroup) -> int:
    """How many collectives this rank has enqueued, the user's own included."""
    backend: Any = process_group._get_backend(torch.device("cuda"))
    return backend._get_sequence_number_for_group()


def gloo_operation_count(process_group: dist.ProcessGroup) -> int:
    """Unlike NCCL's count, this includes each `send` and `recv`, and so may differ between ranks that are in step."""
    backend: Any = process_group._get_backend(torch.device("cpu"))
    return backend._get_sequence_number_for_group()


def _flight_record(backend: str, with_entries: bool) -> dict[str, Any]:
    c10d: Any = torch._C._distributed_c10d
    if backend == "gloo":
        return json.loads(c10d._dump_fr_trace_json(with_entries, False))
    if not dist.is_nccl_available():
        return {}
    if c10d.ProcessGroupNCCL is getattr(c10d, "ProcessGroupNCCL2", None):  # which records under a name of its own
        return json.loads(c10d._dump_fr_trace_json(with_entries, False, "nccl2"))
    return json.loads(c10d._dump_nccl_trace_json(with_entries, False))


def collective_progress(backend: str) -> frozenset[tuple[str, str, str]]:
    """For each group of "gloo" or "nccl": a key, its last collective that was enqueued, and its last that ended."""
    statuses = _flight_record(backend, with_entries=False).get("pg_status") or {}
    return frozenset(
        (key, each["last_enqueued_collective"], each["last_completed_collective"]) for key, each in statuses.items()
    )


class GlooRecord(NamedTuple):
    group_name: str
    number: int  # within its group, where `send` and `recv` don't count
    name: str
    is_done: bool
    is_first: bool  # of this process


def gloo_records() -> list[GlooRecord]:
    """The latest collectives in torch's flight recorder, oldest first. It keeps 2,000 by default."""
    return [
        GlooRecord(
            entry["process_group"][0],
            entry["collective_seq_id"],
            entry["profiling_name"].removeprefix("gloo:"),
            entry["retired"],
            entry["record_id"] == 0,
        )
        for entry in _flight_record("gloo", with_entries=True).get("entries") or ()
    ]


C10D_FILE = dist.distributed_c10d.__file__


def group_being_made(top: FrameType) -> tuple[str, tuple[int, ...]] | None:
    """Its name and members, if a thread whose top frame is in `C10D_FILE` waits for them in `new_group`."""
    for frame, _ in traceback.walk_stack(top):  # newer releases wait one call further down
        if frame.f_code.co_name == "_new_process_group_helper":
            return frame.f_locals["group_name"], tuple(frame.f_locals["global_ranks_in_group"])
    return None


def resolve_process_group(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket


def op_packet(op: Any) -> Any:
    """All overloads of an op or of a `torch.library.custom_op`. Anything else is returned as it is."""
    op = getattr(op, "_opoverload", op)
    return op.overloadpacket if isinstance(op, OpOverload) else op


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def remove_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Unlike `__exit__`, it leaves alone any mode that was entered later."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for each in reversed(stack):
        if each is not mode:
            torch.overrides._push_mode(each)


def op_name(packet: Any) -> str:
    return packet._qualified_op_name


def op_schema(overload: Any) -> torch.FunctionSchema:
    return overload._schema


@cache
def decomposition(op: Any) -> Callable[..., Any] | None:
    """The kernel that writes an op in terms of others, if it has one."""
    key = _Key.CompositeImplicitAutograd
    is_known = torch._C._dispatch_has_kernel(op.name())  # some exist only for TorchScript
    return (
        partial(op._op_dk, key) if is_known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) else None
    )


def int8_product(*operands: Any) -> torch.Tensor:
    """This and the next two are looked up at each call, so that only a GPU's packed products would miss them."""
    return torch._weight_int8pack_mm(*operands)


def int4_product(*operands: Any) -> torch.Tensor:
    return torch._weight_int4pack_mm(*operands)


def int4_tiles(*operands: Any) -> torch.Tensor:
    return torch._convert_weight_to_int4pack(*operands)


def written_arguments(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


@cache
def out_variant(op: Any) -> tuple[Any, list[str]]:
    """The overload that takes the same arguments and those for its results, and their names. Or None, and none."""
    if isinstance(op, OpOverload):
        wanted = [(each.name, each.type) for each in op._schema.arguments]
        for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
            names = [each.name for each in other._schema.arguments if each.is_out]
            if names and wanted == [(each.name, each.type) for each in other._schema.arguments if not each.is_out]:
                return other, names
    return None, []


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """It doesn't own that memory."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


def count_of_holders(tensor: torch.Tensor) -> int:
    """It grows with each tensor that shares this one's memory."""
    return torch._C._storage_Use_Count(storage_id(tensor))


def is_held_by_at_most(tensor: torch.Tensor, count: int) -> bool:
    """Whether no more tensors than that have its memory. The storage's own Python object is one more holder."""
    return count_of_holders(tensor) <= count + 1


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Whether its memory takes that mark. The clone dies at once, so a later write copies nothing."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for views of one tensor, even a fake one."""
    return torch.func.debug_unwrap(tensor).untyped_storage()._cdata  # vmap's wrappers have no storage


def files_that_pytest_rewrote() -> dict[str, str]:
    """By module name."""
    namespaces = {name: vars(each) for name, each in sys.modules.copy().items() if type(each) is ModuleType}
    return {name: each["__file__"] for name, each in namespaces.items() if "@pytest_ar" in each and "__file__" in each}


def code_that_pytest_runs(file: str) -> CodeType | None:
    """A module's code with its asserts rewritten. None if pytest has changed, so that they only lack their values."""
    try:
        rewrite, path = importlib.import_module("_pytest.assertion.rewrite"), Path(file)
        cached = rewrite.get_cache_dir(path) / (path.stem + rewrite.PYC_TAIL)
        return rewrite._read_pyc(path, cached) or rewrite._rewrite_test(path, None)[1]
    except (ImportError, AttributeError, TypeError):
        return None
