"""What all formats share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from sharded.kernels.packed import Packed, per_byte
from sharded.models.files.lazy import Box, lazy
from sharded.models.files.patch_points import import_transformers
from sharded.models.quantised.unread import UnreadWeight, read_now, reinterpreted
from sharded.nn import packed_cuts as cuts
from sharded.nn.packed import PackedWeight, Packing

Stored = dict[str, Any]  # a checkpoint's tensors, by key
Parts = dict[str, Any]  # those of one weight, by a pattern for the end of their keys, in which {} is the weight's name
_PIECE_ELEMENTS = 1 << 20
WHOLE = 1 << 40  # a block that is longer than any dim


class Scheme(NamedTuple):
    """How a weight is quantised."""

    code: str
    block_rows: int
    block_columns: int
    scale_dtype: torch.dtype
    has_zeros: bool = False

    def blocks_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-2], cuts.blocks_in(shape[-2], self.block_rows), cuts.blocks_in(shape[-1], self.block_columns))

    def empty(self, shape: Sequence[int]) -> Packed:
        """On the meta device."""
        empty, dtype = partial(torch.empty, device="meta"), torch.int8 if self.code == "int8" else torch.uint8
        values = empty(*shape[:-1], shape[-1] // per_byte(self.code), dtype=dtype)
        zeros = empty(self.blocks_in(shape), dtype=torch.int8) if self.has_zeros else None
        return Packed(values, empty(self.blocks_in(shape), dtype=self.scale_dtype), zeros, *self[:3])


class Origin(NamedTuple):
    """How a file held a weight, before it was joined to others and split."""

    format: "Format"
    shape: tuple[int, ...]
    blocks: tuple[int, ...]
    parts: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]  # each one's pattern, shape and dtype
    run: int = 0  # how many elements share a scale, if blocks run on from row to row

    def holds(self, pattern: str) -> bool:
        return any(each[0] == pattern for each in self.parts)

    def as_stored(self, parts: Parts) -> Parts:
        """The same bytes, in the shapes and dtypes that the file had."""
        return {
            pattern: reinterpreted(parts[pattern], dtype).reshape(shape)
            if parts[pattern].dtype is not dtype or parts[pattern].shape != shape
            else parts[pattern]
            for pattern, shape, dtype in self.parts
        }


class Format:
    """One checkpoint's. The constructor raises ValueError for settings that it can't honour."""

    # Activations and caches stay in the model's dtype, so these tensors are only kept for saving.
    _UNUSED: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.unused: dict[str, Tensor] = {}
        self.has_unpacked = False  # whether the loader or the writer has turned one of its weights into floats
        self.floats_at_first: int | None = None  # how many of the weights that its settings name were loaded as floats

    def read(self, stored: Stored, model: nn.Module) -> None:
        """Replaces the tensors of each quantised weight with one `UnreadWeight`."""
        raise NotImplementedError

    def write(self, packed: Packed, origin: Origin) -> Parts:
        raise NotImplementedError

    def more_parts(self, packed: Packed, packing: Packing) -> Parts:
        """Those that `origin` doesn't list, since they differ between weights that may be stacked."""
        return {}

    def schemes(self, model: nn.Module) -> dict[str, Scheme]:
        """By the settings alone, for the names of the parameters that they quantise."""
        raise NotImplementedError

    def quantise(self, model: nn.Module) -> None:
        """Gives a model that has been loaded from floats its unread, packed weights."""
        raise NotImplementedError

    def finish(self, model: nn.Module) -> None:
        """All ranks call this once they have read their slices."""

    def settings_to_save(self, model: nn.Module) -> dict[str, Any]:
        return self.settings

    def metadata(self, state: Stored) -> dict[str, str]:
        """For each safetensors file."""
        return {}

    def set_aside_unused(self, stored: Stored) -> None:
        self.unused |= {key: read_now(stored.pop(key)) for key in list(stored) if key.endswith(self._UNUSED)}

    def weight(self, key: str, packed: Packed, parts: Parts, is_transposed: bool = False, run: int = 0) -> UnreadWeight:
        """From the `parts` that a file holds, and what they mean."""
        rows, columns = packed.shape[-2:]
        packed = packed._replace(
            block_rows=min(packed.block_rows, rows), block_columns=min(packed.block_columns, columns)
        )
        needed = Scheme(packed.code, packed.block_rows, packed.block_columns, packed.scale.dtype).blocks_in(
            packed.shape
        )
        if any(each.shape != needed for each in cuts.parts_of(packed)[1:]):
            raise ValueError(
                f"{key} has shape {list(packed.shape)}, and so needs {list(needed)} scales and zero points, "
                f"but the checkpoint has {[list(each.shape) for each in cuts.parts_of(packed)[1:]]}"
            )
        facts = tuple((pattern, tuple(each.shape), each.dtype) for pattern, each in parts.items())
        origin = Origin(self, packed.shape, (packed.block_rows, packed.block_columns), facts, run)
        return UnreadWeight.of(packed, torch.float32, is_transposed=is_transposed, origin=origin)


def key_of(weight: str, pattern: str) -> str:
    owner, dot, name = weight.rpartition(".")
    return owner + dot + pattern.format(name)


def take(stored: Stored, weight: str, required: Iterable[str], optional: Iterable[str] = ()) -> Parts:
    for pattern in required:
        if key_of(weight, pattern) not in stored:
            raise ValueError(f"{weight} is quantised, but the checkpoint lacks {key_of(weight, pattern)}")
    keys = {pattern: key_of(weight, pattern) for pattern in (*required, *optional)}
    return {pattern: stored.pop(key) for pattern, key in keys.items() if key in stored}


def scale_for_kernels(scale: Tensor, ndim: int) -> Tensor:
    """With a dim for each of the weight's. A scale for the whole matrix, or for each row, may lack some."""
    scale = reinterpreted(scale, torch.uint8) if scale.dtype is torch.float8_e8m0fnu else scale
    if scale.dtype not in (torch.uint8, torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"this checkpoint has scales of {scale.dtype}, which we can't read")
    return scale if scale.ndim >= ndim else scale.reshape(*scale.shape, *[1] * (ndim - scale.ndim))


def linear_layers(model: Any, skipped: list[str] | None, kinds: tuple[type, ...] = (nn.Linear,)) -> Iterator[str]:
    """The names of those that transformers would quantise. One whose weight is tied to another is left out."""
    quantizers = import_transformers().quantizers
    skipped = quantizers.HfQuantizer.get_modules_to_not_convert(model, skipped, list(model._keep_in_fp32_modules or ()))
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    for name, module in model.named_modules():
        is_chosen = isinstance(module, kinds) and quantizers.quantizers_utils.should_convert_module(name, skipped)
        if is_chosen and f"{name}.weight" not in tied:
            yield name


def float_layers(model: nn.Module) -> list[str]:
    layers = [name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nn.Linear)]
    return [name for name in layers if not isinstance(model.get_submodule(name).weight, PackedWeight)]


def stacked_experts(model: nn.Module) -> list[str]:
    """The names of their weights."""
    return [name for name, each in model.named_parameters() if each.ndim == 3 and "experts" in name.split(".")]


def quantised_on_reading(source: Any, scheme: Scheme, rows: int, *finders: Callable[[Tensor], Tensor]) -> Packed:
    """The `finders` give the values and the scales of a piece of floats, which has whole blocks.

    If blocks run on from row to row, it has a multiple of `rows` whole rows.
    """
    like, (height, width) = scheme.empty(source.shape), source.shape
    columns = scheme.block_columns if rows == 1 else width

    def read(index: int, step: int, box: Box) -> Tensor:
        top, left = box[0].start // rows * rows, box[1].start * step // columns * columns
        bottom, right = cuts.blocks_in(box[0].stop, rows) * rows, cuts.blocks_in(box[1].stop * step, columns) * columns
        across = slice(left, min(right, width))
        # A box of scales may stand for far more floats than it has elements.
        tall = max(1, _PIECE_ELEMENTS // (across.stop - left) // rows) * rows
        pieces = (source[at : min(at + tall, bottom, height), across].read() for at in range(top, bottom, tall))
        found = torch.cat([finders[index](piece).reshape(len(piece), -1) for piece in pieces])
        return found[box[0].start - top : box[0].stop - top, box[1].start - left // step : box[1].stop - left // step]

    steps = per_byte(scheme.code), scheme.block_columns
    parts = [lazy(each.shape, each.dtype, partial(read, at, steps[at])) for at, each in enumerate(like[:2])]
    return cuts.with_parts(like, parts)
