"""What tensors, gradients, checkpoints and compilers need of torch."""

from functools import partial
from typing import Any

from sharded import checkpoint, dynamo
from sharded.comm import graphs
from sharded.comm.compiled import OP_NAME
from sharded.features import Feature
from sharded.fx.lowering import draws, entries, nodes, program
from sharded.integrations import untraced
from sharded.integrations.applying import Integration, split_groups
from sharded.integrations.rows import Change, Patch, Read
from sharded.kernels.flex_attention import is_mask_understood
from sharded.models.files import one_writer
from sharded.nn.exporting import export_with_own_shards
from sharded.nn.packed import PackedWeight
from sharded.ops.backward import run_engine
from sharded.ops.saving_shards import split_tensors_in
from sharded.tensor import assigning, offloading, user_functions
from sharded.tensor.sharded_tensor import ShardedTensor

_STATE_DICT = "torch.distributed.checkpoint.state_dict"
_LOADER = "torch.distributed.checkpoint.state_dict_loader"
_SAVER = "torch.distributed.checkpoint.state_dict_saver"

_NO_SUBCLASS_HOOK = "Torch uses foreach ops by default only for the types on this list."
_RELEASING_GRAPHS = Patch(
    "torch.distributed:ProcessGroup.shutdown",
    "NCCL can't shut down while a graph that captured it is alive, and destroy_process_group has no hook.",
    graphs.release_and_shut_down,
)
_NO_EXPORT_HOOK = "Export makes a fake twin of each parameter, and has no hook that runs before it does."


def wants_whole_state(args: tuple, kwargs: dict[str, Any]) -> bool:
    return getattr(kwargs.get("options"), "full_state_dict", False) and bool(split_groups(args, kwargs))


def _add_sharded_tensor(kinds: list[type]) -> None:
    kinds.append(ShardedTensor)


INTEGRATIONS = [
    Integration(
        Feature.SPLITTING,
        [
            Read("torch.nn:Module._call_impl", "No hook encloses the other hooks of a call, and sees their errors."),
            *(
                Read(f"torch.nn.modules.module:_global_{kind}_hooks", "No function lists the global hooks.")
                for kind in ("forward_pre", "forward", "backward_pre", "backward")
            ),
        ],
    ),
    Integration(
        Feature.GRADIENTS,
        [
            Patch(
                "torch.autograd:_engine_run_backward",
                "A backward pass that names only plain tensors may meet sharded ones, and no hook sees it start.",
                run_engine,
            ),
            Patch(
                "torch.autograd.function:BackwardCFunction.apply",
                "A user's Function may give a plain tensor a split gradient, and no hook sees its operands.",
                user_functions.run_backward,
            ),
            Patch(
                "torch.autograd.graph:saved_tensors_hooks.__enter__",
                "Offloading would gather a ShardedTensor, and checkpointing would then repeat other ops.",
                offloading.enter_hooks,
            ),
        ],
        module="torch.autograd",
        waits_for_group=True,
    ),
    Integration(
        Feature.ASSIGNING,
        [
            Change(
                f"torch:ops.aten.{name}",
                "Torch would give a plain tensor the memory of a wrapper, which has none, and asks no subclass.",
                lambda op: assigning.refuse_as_source(op, untraced.TENSORS),
            )
            for name in ("_has_compatible_shallow_copy_type.default", "set_.source_Tensor_storage_offset")
        ]
        + [
            Patch(
                "torch.nn.utils.convert_parameters:vector_to_parameters",
                "It would assign a part of a split vector to a plain parameter, and asks no subclass.",
                assigning.vector_to_parameters,
                imported_by_name=True,
            ),
            Patch(
                "torch.utils:swap_tensors",
                "Converting a module would drop a split parameter's hooks, and raise once a compiler has seen it.",
                assigning.swap_tensors,
            ),
        ],
        module="torch.library",
        waits_for_group=True,
    ),
    Integration(
        Feature.FOREACH,
        [
            Change("torch.utils._foreach_utils:_foreach_supported_types", _NO_SUBCLASS_HOOK, _add_sharded_tensor),
            Change("torch.optim.optimizer:_foreach_supported_types", _NO_SUBCLASS_HOOK, _add_sharded_tensor),
        ],
        module="torch.optim",
        waits_for_group=True,
    ),
    Integration(
        Feature.FLEX_ATTENTION,
        [
            Read(
                "torch.nn.attention.flex_attention:BlockMask.as_tuple",
                "A subclass sees only the op behind the public function, which gets its mask as this tuple.",
                holds=is_mask_understood,
            )
        ],
    ),
    Integration(
        Feature.FULL_STATE_DICT,
        [
            Patch(
                f"{_STATE_DICT}:_gather_state_dict",
                "Torch gathers only its own tensor types, and would pass a rank's shards off as the whole model.",
                checkpoint.gather_state_dict,
            )
        ],
        module=_STATE_DICT,
        waits_for_group=True,
        entries=[f"{_STATE_DICT}:get_{kind}state_dict" for kind in ("", "model_", "optimizer_")],
        refuses=wants_whole_state,
    ),
    Integration(
        Feature.TORCH_SAVE,
        [
            Patch(
                "torch.serialization:save",
                "Torch empties the file before it pickles, which is the first that a tensor hears of a save.",
                one_writer.save_pickle,
                imported_by_name=True,
            )
        ],
        module="torch.serialization",
        waits_for_group=True,
    ),
    Integration(
        Feature.CHECKPOINTS,
        [
            Patch(
                f"{_LOADER}:_load_state_dict",
                "A tensor is not told which checkpoint it is filled from, and each rank may name another.",
                checkpoint.load_from_one_save,
            ),
            Patch(
                f"{_SAVER}:_save_state_dict",
                "A tensor is told neither which ranks save it nor with which writer, and some of those lose shards.",
                checkpoint.save_whole,
            ),
            Patch(
                f"{_SAVER}:async_save",
                "Torch would stage a shard as if it were a plain tensor, and has no hook before it does.",
                checkpoint.refuse_async_save,
                imported_by_name=True,
            ),
        ],
        module=_SAVER,
        waits_for_group=True,
        refuses=lambda args, kwargs: split_tensors_in((args, kwargs)),
    ),
    # This one doesn't wait for a group, which a compiled function may make. It tells Dynamo only of our own code.
    Integration(
        Feature.TRACING,
        [
            Change(
                "torch.compiler:assume_constant_result",
                "These decorators import Dynamo, which is slow, so they are applied only once it has been imported.",
                lambda _: dynamo.apply_decorators(),
            ),
            Change(
                "torch._dynamo.config:nontraceable_tensor_subclasses",
                "No decorator makes Dynamo take a subclass for an ordinary object.",
                lambda _: dynamo.hide_tensors([PackedWeight]),
            ),
            Change(
                "torch._dynamo.trace_rules:FORCE_SKIP_FILES",
                "torch.compiler.disable would add a wrapper to each eager call.",
                untraced.hide_modules,
            ),
        ],
        module="torch._dynamo",
    ),
    Integration(
        Feature.COMPILING,
        [
            Patch(
                "torch._dynamo.variables.builder:VariableBuilder.mark_static_input",
                "For a tied parameter that it doesn't trace, Dynamo looks for a node that the graph lacks.",
                untraced.mark_unless_hidden,
            ),
            Patch(
                "torch._dynamo.utils:run_node",
                "A subclass is not told that Dynamo runs it on fake tensors, and can't ask for a graph break.",
                nodes.run_on_fakes,
            ),
            Patch(
                "torch._functorch.autograd_function:AutogradFunctionApply.__call__",
                "Dynamo runs this op on fake tensors without `run_node`.",
                nodes.apply_on_fakes,
            ),
            Patch(
                "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
                "Torch's own unwrapping of subclasses knows nothing of snapshots, deferred adds or plain gradients.",
                program.compile_lowered,
            ),
            Patch(
                "torch._functorch.partitioners:force_save_effectful_ops",
                "It spares ops inside a checkpoint, which would then draw other numbers in the backward pass.",
                partial(dynamo.save_results, OP_NAME),
            ),
            Patch(
                "torch._dynamo.variables.tensor:TensorVariable.call_method",
                "Dynamo puts a subclass's own method into the graph with its arguments, and a node can't hold a spec.",
                entries.call_method,
            ),
            Change(
                "torch.compiler:substitute_in_graph",
                "It imports Dynamo, which is slow, so it is applied only once that has been imported.",
                entries.substitute,
            ),
            Read(
                "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
                "A local block sets attributes for the length of its call, also inside a checkpoint.",
            ),
            Read("torch._guards:CompileContext.try_get", "No public function says that Dynamo is looking at a tensor."),
            Change(
                "torch._dynamo.variables.torch:get_overridable_functions",
                "A torch function mode sees random ops in eager code, but Dynamo passes it only those on this list.",
                lambda functions: functions().update(draws.RANDOM),
            ),
            Read(
                "torch._dynamo.output_graph:OutputGraph.add_graph_finalizer",
                "A model's graph is rewritten whichever back end the user has chosen.",
            ),
            Read(
                "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
                "It leads to that graph, and knows of fullgraph=True.",
            ),
            Read("torch._dynamo:maybe_mark_dynamic", "No public function marks a size as dynamic."),
            Read("torch._subclasses:FakeTensorMode", "Nothing else sets fake tensors up in a thread that lasts."),
            Read("torch._guards:TracingContext.try_get", "No public function says whether guards will be checked."),
            Read("torch.library:_register_effectful_op", "Nothing else keeps a compiler from reordering collectives."),
            Read("torch.library:EffectType.ORDERED", "That function takes it."),
            Read("torch._C:_storage_Use_Count", "A leaf takes a graph's gradient only if nothing else has its memory."),
            Read("torch._ops:HigherOrderOperator", "No public class says that a node holds other graphs."),
        ],
        module="torch._dynamo",
        waits_for_group=True,
    ),
    Integration(
        Feature.SCHEDULING,
        [
            Patch(
                "torch._inductor.scheduler:Scheduler.compute_dependencies",
                "Before torch 2.16, Inductor loses the order of ops with effects, so ranks may sort them apart.",
                partial(dynamo.schedule_in_order, OP_NAME),
            )
        ],
    ),
    Integration(
        Feature.EXPORTING,
        [
            Patch("torch.export:export", _NO_EXPORT_HOOK, export_with_own_shards, imported_by_name=True),
            Patch("torch.export:draft_export", _NO_EXPORT_HOOK, export_with_own_shards, imported_by_name=True),
        ],
        module="torch.export",
        waits_for_group=True,
    ),
    Integration(Feature.CAPTURING, [_RELEASING_GRAPHS]),
    Integration(
        Feature.CUDA_GRAPHS,
        [
            _RELEASING_GRAPHS,
            Read(
                "torch._inductor.cudagraph_trees:local",
                "Inductor keeps its CUDA graphs by thread.",
                holds=lambda: dynamo.GraphTrees().is_found_by_inductor(),
            ),
            Read("torch._inductor.cudagraph_trees:CUDAGraphTreeManager.shutdown", "It frees another thread's graphs."),
            Read(
                "torch._inductor.config:custom_should_partition_ops",
                "Inductor would capture a collective that goes through the host, whatever its tags say.",
            ),
        ],
    ),
]
