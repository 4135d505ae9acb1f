"""The text that names a tensor's dims and the axes that split them, such as "b s[cp:zigzag] h[tp]"."""

import re
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple


class ParallelAxis(Enum):
    """An axis along which ranks differ: tensor, context, expert, sequence or data parallelism.

    Its value is the word that names it in the text that `parse_dims` reads.

    Example:
        >>> from sharded.debug import ParallelAxis, parse_dims
        >>> parse_dims("h[tp]")[0].axes == (ParallelAxis.TP,)
        True
        >>> ParallelAxis("cp")
        <ParallelAxis.CP: 'cp'>
    """

    TP = "tp"
    CP = "cp"
    EP = "ep"
    SP = "sp"
    DP = "dp"


class InnerAxis(Enum):
    """The axes into which SGLang and Megatron regroup the same ranks for attention or for experts."""

    ATTN_TP = "attn_tp"
    ATTN_CP = "attn_cp"
    ATTN_DP = "attn_dp"
    MOE_TP = "moe_tp"
    MOE_EP = "moe_ep"
    MOE_DP = "moe_dp"
    ETP = "etp"
    EDP = "edp"


Axis = ParallelAxis | InnerAxis
AXES: dict[str, Axis] = {axis.value: axis for axis in ParallelAxis} | {axis.value: axis for axis in InnerAxis}


class DimSpec(NamedTuple):
    name: str
    axes: tuple[Axis, ...] = ()  # major first
    kinds: tuple[str, ...] = ()  # for each axis: "sharded", "zigzag" or "partial"


class Dims(list[DimSpec]):
    """A spec for each dim, the axes along which the whole tensor is repeated, and the one whose ranks may be idle."""

    def __init__(
        self, specs: Iterable[DimSpec] = (), replicated: Iterable[Axis] = (), data_axis: Axis = ParallelAxis.DP
    ) -> None:
        super().__init__(specs)
        self.replicated = tuple(replicated)
        self.data_axis = data_axis


_KINDS = {"sharded": "sharded", "natural": "sharded", "zigzag": "zigzag", "partial": "partial"}
_FUSED_NAME = r"\(\s*\w+(?:\s*\*\s*\w+)+\s*\)"  # (heads*width)
# The groups are the name, the text in square brackets, and the text in round ones.
_DIM = re.compile(rf"(\w+|{_FUSED_NAME})(?:\s*(?:\[([^][()]*)\]|\(([^][()*]*)\)))?\s*")


def parse_dims(text: str) -> Dims:
    """Reads the text that names a tensor's dims and the axes that split them.

    Args:
        text: A name for each dim, with any axes that split it in brackets, the major one first, as in `t[cp,sp]`.
            `h[tp:partial]` says that the ranks hold terms of a sum, and `s[cp:zigzag]` that of 2n chunks, rank r
            holds r and 2n-1-r. A note such as `# dp:replicated` at the end says that the ranks hold copies.

    Returns:
        A list with a spec for each dim, which has a `name`, `axes`, and in `kinds` how each axis splits it. The
        list's `replicated` attribute holds the axes after the `#`.

    Raises:
        ValueError: The text has an unknown word, or names a dim or an axis twice.

    Example:
        >>> dims = sharded.debug.parse_dims("b s[cp:zigzag] h[tp] # dp:replicated")
        >>> [(dim.name, dim.kinds) for dim in dims]
        [('b', ()), ('s', ('zigzag',)), ('h', ('sharded',))]
        >>> dims.replicated
        (<ParallelAxis.DP: 'dp'>,)
    """
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"dims must be text such as 'b s h[tp]', but it is {'empty' if text == '' else repr(text)}")
    body, _, comment = text.partition("#")
    try:
        dims = Dims(_specs(body.strip()), *_notes(comment.lower()))
        splitting = [axis for spec in dims for axis in spec.axes]
        _check_once("axis", [axis.value for axis in (*splitting, *dims.replicated)])
    except ValueError as error:
        raise ValueError(f"dims {text!r}: {error}") from None
    return dims


def _specs(body: str) -> list[DimSpec]:
    specs = []
    names = []
    while body:
        match = _DIM.match(body)
        if not match:
            raise ValueError(f"can't read {body!r}; a dim is a name, and perhaps its axes in brackets, as in h[tp]")
        spaced_name, in_square_brackets, in_round_brackets = match.groups()
        name = "".join(spaced_name.split())
        inside = in_square_brackets if in_round_brackets is None else in_round_brackets
        names.append(name)
        specs.append(_spec(name.lower(), inside))
        body = body[match.end() :]
    _check_once("dim", [name for name in names if name not in ("1", "_")])
    return specs


def _spec(name: str, inside: str | None) -> DimSpec:
    """`inside` is the text in the dim's brackets, such as "cp:zigzag,sp"."""
    if inside is None:
        return DimSpec(name)
    words = [word.strip() for word in re.split("[,:+]", inside.lower())]
    for word in words:
        if word not in AXES and word not in _KINDS:
            raise ValueError(f"unknown word {word!r} on dim {name}; the words are {', '.join([*AXES, *_KINDS])}")
    axes = [word for word in words if word in AXES]
    if not axes or (len(axes) > 1 and words[0] in _KINDS):
        raise ValueError(f"{words[0]!r} on dim {name} must follow an axis, as in {name}[tp:{words[0]}]")
    _check_once("axis", axes)
    kinds: dict[str, str] = {}
    axis = axes[0]  # a kind belongs to the axis before it, or to the only one
    for word in words:
        if word in AXES:
            axis = word
        elif kinds.setdefault(axis, _KINDS[word]) != _KINDS[word]:
            raise ValueError(f"{axis} as both {kinds[axis]} and {word} is unsupported")
    return DimSpec(name, tuple(AXES[axis] for axis in axes), tuple(kinds.get(axis, "sharded") for axis in axes))


def _notes(comment: str) -> tuple[list[Axis], Axis]:
    """The axes in notes such as tp:replicated, and the axis in a note such as dp:=attn_dp."""
    replicated = []
    data_axes = []
    for note in re.sub(r"\s*(:=?)\s*", r"\1", comment).replace(",", " ").split():
        axis, _, word = note.partition(":")
        if axis in AXES and word == "replicated":
            replicated.append(AXES[axis])
        elif note.startswith("dp:=") and word[1:] in AXES:
            data_axes.append(AXES[word[1:]])
        else:
            raise ValueError(f"unknown word {note!r} after #, where notes are like tp:replicated or dp:=attn_dp")
    _check_once("note", ["dp:="] * len(data_axes))
    return replicated, data_axes[0] if data_axes else ParallelAxis.DP


def _check_once(what: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"duplicate {what}: {name} is named twice")
