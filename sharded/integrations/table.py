"""Every patch of another package, and every private name that only some features use, with the reason for each.

`compat.py` has the private names of torch that tensors and collectives can't do without.
"""

from typing import Any

from sharded import checkpoint, dynamo
from sharded.comm import graphs
from sharded.features import Feature
from sharded.integrations import untraced
from sharded.integrations.applying import Integration, split_groups
from sharded.integrations.rows import Change, Patch, Read
from sharded.models import traced_draws
from sharded.models.adapters import peft_patches, quantizing
from sharded.models.decoding import batches, replaying
from sharded.models.decoding import patches as decoding
from sharded.models.files import lazy_loading, saving
from sharded.nn.exporting import export_with_own_shards
from sharded.ops.backward import run_engine
from sharded.ops.saving_shards import save_or_keep_file, split_tensors_in
from sharded.tensor import assigning, offloading, user_functions
from sharded.tensor.sharded_tensor import ShardedTensor

_STATE_DICT = "torch.distributed.checkpoint.state_dict"
_LOADER = "torch.distributed.checkpoint.state_dict_loader"
_SAVER = "torch.distributed.checkpoint.state_dict_saver"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_MIXIN = "transformers.generation.utils:GenerationMixin"
_BATCHING = "transformers.generation.continuous_batching.continuous_api"
_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_PEFT_TASKS = (
    *("", "ForCausalLM", "ForSeq2SeqLM", "ForFeatureExtraction"),
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"),
)

_NO_SUBCLASS_HOOK = "Torch uses foreach ops by default only for the types on this list."
_NO_LOOP_HOOK = "Ranks must choose one token and stop together, and only a caller can add to a decoding loop."
_NO_PEFT_HOOK = "Ranks must end up with the same adapter or with none, and PEFT has no hook round its calls."
_RELEASING_GRAPHS = Patch(
    "torch.distributed:ProcessGroup.shutdown",
    "NCCL can't shut down while a graph that captured it is alive, and destroy_process_group has no hook.",
    graphs.release_and_shut_down,
)
_NO_EXPORT_HOOK = "Export makes a fake twin of each parameter, and has no hook that runs before it does."


def _wants_whole_state(args: tuple, kwargs: dict[str, Any]) -> bool:
    return getattr(kwargs.get("options"), "full_state_dict", False) and bool(split_groups(args, kwargs))


def _names_adapters(args: tuple, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("adapter_names") is not None and bool(split_groups(args, kwargs))


def _has_several_ranks(args: tuple, kwargs: dict[str, Any]) -> bool:
    return any(group.size > 1 for group in split_groups(args, kwargs))


def _add_sharded_tensor(kinds: list[type]) -> None:
    kinds.append(ShardedTensor)


_TORCH = [
    Integration(
        Feature.SPLITTING,
        [
            Read("torch.nn:Module._call_impl", "No hook encloses the other hooks of a call, and sees their errors."),
            *(
                Read(f"torch.nn.modules.module:_global_{kind}_hooks", "No function lists the global hooks.")
                for kind in ("forward_pre", "forward", "backward_pre", "backward")
            ),
            Read("torch._subclasses:FakeTensor", "No function says whether a tensor has values."),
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
        refuses=_wants_whole_state,
    ),
    Integration(
        Feature.TORCH_SAVE,
        [
            Patch(
                "torch.serialization:save",
                "Torch empties the file before it pickles, which is the first that a tensor hears of a save.",
                save_or_keep_file,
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
                lambda _: dynamo.hide_tensors(untraced.TENSORS),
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
            Change(
                "torch._dynamo.variables.torch:get_overridable_functions",
                "A torch function mode sees random ops in eager code, but Dynamo passes it only those on this list.",
                lambda functions: functions().update(traced_draws.RANDOM),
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
            Read("torch._ops:HigherOrderOperator", "No public class says that a node holds other graphs."),
        ],
        module="torch._dynamo",
        waits_for_group=True,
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

_TRANSFORMERS = [
    Integration(
        Feature.TRANSFORMERS_MODELS,
        [
            Read(
                f"transformers:PreTrainedConfig._{kind}_implementation",
                "No function says whose code would see a rank's own heads or experts.",
            )
            for kind in ("attn", "experts")
        ]
        + [
            Read(f"{_MODEL}._adjust_bias", "A split model overrides it, since it assigns a split bias's .data."),
            Read(f"{_MODEL}._init_weights", "A split model overrides it, since it goes by the classes of layers."),
        ],
    ),
    Integration(
        Feature.LOADING,
        [
            Patch(
                f"{_MODEL}._load_pretrained_model",
                "Only here can the loader be given lazy tensors for the files that it has found.",
                lazy_loading.LOAD_WEIGHTS,
            )
        ],
    ),
    Integration(
        Feature.SAVING,
        [
            Patch(
                "transformers.modeling_utils:safe_save_file",
                "The writer can't be chosen, and this one needs all tensors of a file whole.",
                saving.WRITE_FILE,
            ),
            Patch(
                f"{_MODEL}.should_save_on_this_rank",
                "Transformers writes only on the world's rank 0, which need not be in the model's group.",
                saving.SHOULD_SAVE,
                since="5.15",
            ),
            Patch(
                f"{_MODEL}.save_pretrained",
                "A model that holds split weights may never have been given to us, and no hook runs before it writes.",
                saving.refuse_shards,
            ),
        ],
        module="transformers.modeling_utils",
    ),
    Integration(
        Feature.UPLOADING,
        [
            Patch(
                f"{_MODEL}._upload_modified_files",
                "The upload must wait until the files are in place, so that its failure doesn't cost them.",
                saving.UPLOAD,
            )
        ],
    ),
    Integration(
        Feature.GENERATING,
        [
            Patch(
                f"{_MIXIN}.generate", "A plain model may hold a split one, or be assisted by one.", decoding.generate
            ),
            Patch(f"{_MIXIN}._get_logits_processor", _NO_LOOP_HOOK, decoding.get_processors),
            Patch(f"{_MIXIN}._get_stopping_criteria", _NO_LOOP_HOOK, decoding.get_criteria),
            Patch(
                f"{_MIXIN}._prepare_generated_length",
                "Ranks compare their settings, and no hook sees those once they are complete.",
                decoding.prepare_length,
            ),
            Patch(
                f"{_MIXIN}._get_static_cache_init_shape",
                "Transformers would size a static cache for all heads.",
                decoding.static_cache_shape,
                since="5.13",
            ),
        ],
        module="transformers.generation.utils",
    ),
    Integration(
        Feature.REPLAYING,
        [
            Patch(
                f"{_MIXIN}._sample",
                "The only hook for the step is for a compiler, and a static cache.",
                replaying.sample,
            ),
            Read("torch._C:_construct_storage_from_data_pointer", "A recording must not keep old weights alive."),
            Read("torch._C:_storage_Use_Count", "A cache's buffer is reused only if nobody has a view of it."),
        ],
        module="transformers.generation.utils",
    ),
    Integration(
        Feature.COMPILED_DECODING,
        [
            Read(f"{_MODEL}.get_compiled_call", "A split model overrides it, since no hook encloses a compiled step."),
            Read("transformers:CompileConfig._compile_all_devices", "Nothing else has the step compiled on a CPU."),
        ],
    ),
    Integration(
        Feature.BATCHING,
        [
            Patch(f"{_MIXIN}.generate_batch", "Ranks compare their prompts first.", batches.generate_batch),
            Patch(
                f"{_MIXIN}.init_continuous_batching",
                "Transformers lets one rank drive the others only for a model that it has split itself.",
                batches.make_manager,
            ),
            Read(f"{_BATCHING}:DistributedHelper", "It is that driver."),
            Patch(
                "torch.distributed.distributed_c10d:_process_group_name",
                "The driver makes a group, and can't be told its name.",
                batches.GROUP_NAME,
            ),
            Patch(f"{_BATCHING}:ContinuousBatchingManager._get_batch_processor", _NO_LOOP_HOOK, batches.get_processor),
            Patch(f"{_BATCHING}:ModelRunner._sample", _NO_LOOP_HOOK, batches.sample),
            Patch(f"{_BATCHING}:ModelRunner.compute_batch", "An error must reach all ranks.", batches.compute_batch),
        ],
        module="transformers.generation.utils",
        waits_for_group=True,
        needs="5.27",
        refuses=_has_several_ranks,
    ),
    Integration(
        Feature.LOADING_ADAPTERS,
        [Patch(f"{_MODEL}.load_adapter", _NO_PEFT_HOOK, peft_patches.load_into_shards)],
        module="transformers.modeling_utils",
    ),
]

_PEFT = [
    Integration(
        Feature.ADAPTERS,
        [
            Patch("peft:PeftModel.__init__", _NO_PEFT_HOOK, peft_patches.add_one_adapter),
            Patch("peft:PeftModel.add_adapter", _NO_PEFT_HOOK, peft_patches.add_one_adapter),
            Patch("peft:LoraModel.add_weighted_adapter", _NO_PEFT_HOOK, peft_patches.add_one_adapter),
            Patch(f"{_TUNER}.inject_adapter", _NO_PEFT_HOOK, peft_patches.add_one_adapter),
            Patch("peft:PeftModel.load_adapter", _NO_PEFT_HOOK, peft_patches.load_into_shards),
            Patch("peft:PeftModel.from_pretrained", _NO_PEFT_HOOK, peft_patches.on_all_or_none),
            Patch("peft:PeftMixedModel.from_pretrained", _NO_PEFT_HOOK, peft_patches.on_all_or_none),
            Patch(
                f"{_TUNER}.merge_and_unload",
                "PEFT compares addresses to see whether the head is tied, and a split weight has none.",
                peft_patches.merge_and_unload,
            ),
        ],
        module="peft",
        entries=["peft:inject_adapter_in_model"],
    ),
    Integration(
        Feature.MIXED_ADAPTERS,
        [
            Patch(
                "peft.tuners.lora:LoraLayer._mixed_batch_forward",
                "PEFT runs a batch's adapters in the order of a set, which differs between ranks.",
                peft_patches.adapters_in_order,
                other_owners=peft_patches.layer_classes,
            )
        ],
        module="peft",
        entries=[f"peft:PeftModel{task}.{method}" for task in _PEFT_TASKS for method in ("forward", "generate")],
        refuses=_names_adapters,
    ),
    Integration(
        Feature.HOTSWAPPING,
        [
            Patch(
                "peft.utils.hotswap:hotswap_adapter_from_state_dict",
                "Ranks compare what they have loaded, and a swap runs no hook of load_state_dict.",
                peft_patches.note_swap,
                imported_by_name=True,
            )
        ],
        module="peft.utils.hotswap",
        entries=["peft.utils.hotswap:hotswap_adapter"],
    ),
]

_TORCHAO = [
    Integration(
        Feature.QUANTIZING,
        [
            Patch(
                "torchao.quantization:quantize_",
                "Ranks must agree before any layer changes, and a config's handler sees one layer at a time.",
                quantizing.quantize,
                imported_by_name=True,
            )
        ],
        module="torchao.quantization",
        needs="0.18",
    )
]

TABLE = [*_TORCH, *_TRANSFORMERS, *_PEFT, *_TORCHAO]
