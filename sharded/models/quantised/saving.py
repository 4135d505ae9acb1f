"""Steps into transformers' writer, so that it writes packed weights as they were read."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sharded.errors import ShardingError
from sharded.models.files.one_writer import WRITE_FILE, write_weights
from sharded.models.files.patch_points import PatchPoint, replaced
from sharded.models.quantised.base import Format, Stored, key_of
from sharded.models.quantised.formats import count_floats, drop_settings, formats_of, holders_of, stored_settings
from sharded.nn import packed_cuts as cuts
from sharded.nn.packed import PackedWeight

DEAL_INTO_FILES = PatchPoint()


@contextmanager
def writing_packed(model: Any, state: Stored | None) -> Iterator[None]:
    """Goes round a transformers model's `save_pretrained`, which was given that state dict or none."""
    state = state or dict(model.named_parameters())
    formats = formats_of(state.values())
    with ExitStack() as stack:
        if not formats:  # floats may have taken the place of all packed weights
            for holder, settings in drop_settings(model.config):
                stack.callback(setattr, holder, "quantization_config", settings)
        elif not getattr(model, "_hf_peft_config_loaded", False):  # which saves the adapter alone
            _check_is_as_read(formats, model, state)
            stack.enter_context(_writing(formats[0]))
            if not stored_settings(model.config):
                stack.enter_context(replaced(model.config, "quantization_config", formats[0].settings_to_save(model)))
            if isinstance(getattr(model.get_output_embeddings(), "weight", None), PackedWeight):
                for holder in holders_of(model.config):  # or the loader would put the embedding in its place
                    stack.enter_context(replaced(holder, "tie_word_embeddings", False))
        yield


def _check_is_as_read(formats: list[Format], model: Any, state: Stored) -> None:
    if len({type(each) for each in formats}) > 1:
        raise ShardingError("save_pretrained: this model's weights are quantised in two formats, but a file has one")
    if any(
        each.floats_at_first is not None and count_floats(each, model, state) > each.floats_at_first for each in formats
    ):
        raise ShardingError(
            "save_pretrained: floats have taken the place of a quantised weight, and loading would misread them; "
            "load the model in floats to change it"
        )


@contextmanager
def _writing(format: Format) -> Iterator[None]:
    metadata = {}

    def deal(original: Callable[..., Any], state: Stored, *args: Any, **kwargs: Any) -> Any:
        if format.has_unpacked:
            raise ShardingError(
                "save_pretrained: some weights of this checkpoint, such as an embedding, can't stay packed, and so "
                "can't be written as they were read; copy the checkpoint's files instead"
            )
        metadata.update(format.metadata(state))
        for key in [key for key, each in state.items() if isinstance(each, PackedWeight)]:
            state.update(_stored_parts(key, state.pop(key)))
        state.update(format.unused)
        return original(state, *args, **kwargs)

    def write(original: Any, tensors: Stored, filename: str, **options: Any) -> None:
        write_weights(original, tensors, filename, metadata | (options.get("metadata") or {}))

    with DEAL_INTO_FILES.through(deal), WRITE_FILE.through(write):
        yield


def _stored_parts(key: str, weight: PackedWeight) -> Stored:
    packed, origin = weight.packed, weight.packing.origin
    if packed.shape != origin.shape:
        raise ShardingError(
            f"save_pretrained: {key} is quantised, and has another shape than its checkpoint had, "
            "so it can only be saved with save_original_format=True"
        )
    packed = cuts.with_blocks(packed, origin.blocks)
    parts = origin.as_stored(origin.format.write(packed, origin)) | origin.format.more_parts(packed, weight.packing)
    return {key_of(key, pattern): each for pattern, each in parts.items()}
