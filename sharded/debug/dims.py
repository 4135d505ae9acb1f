"""The text that names a tensor's dims and the axes that split them, such as "b s[cp:zigzag] h[tp]"."""

import re
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple


class ParallelAxis(Enum):
    """Tensor, context, expert, sequence and data parallelism."""

    TP = "tp"
    CP = "cp"
    EP = "ep"
    SP = "sp"
    DP = "dp"


class DimSpec(NamedTuple):
    name: str
    axes: tuple[ParallelAxis, ...] = ()  # major first
    kinds: tuple[str, ...] = ()  # for each axis: "sharded", "zigzag" or "partial"


class Dims(list[DimSpec]):
    """A spec for each dim, and the axes along which the whole tensor is repeated."""

    def __init__(self, specs: Iterable[DimSpec] = (), replicated: Iterable[ParallelAxis] = ()) -> None:
        super().__init__(specs)
        self.replicated = tuple(replicated)


_AXES = {axis.value: axis for axis in ParallelAxis}
_KINDS = {"sharded": "sharded", "natural": "sharded", "zigzag": "zigzag", "partial": "partial"}
_FUSED_NAME = r"\(\s*\w+(?:\s*\*\s*\w+)+\s*\)"  # (heads*width)
_DIM = re.compile(rf"(\w+|{_FUSED_NAME})(?:\s*(?:\[([^][()]*)\]|\(([^][()*]*)\)))?\s*")


def parse_dims(text: str) -> Dims:
    """Reads text such as "b s[cp:zigzag] h[tp:partial] # dp:replicated" into a list with a spec for each dim."""
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"dims must be text such as 'b s h[tp]', but it is {'empty' if text == '' else repr(text)}")
    body, _, comment = text.partition("#")
    try:
        dims = Dims(_specs(body.strip()), _replicated(comment.lower()))
        _check_once("axis", [axis.value for axis in (*(a for spec in dims for a in spec.axes), *dims.replicated)])
    except ValueError as error:
        raise ValueError(f"dims {text!r}: {error}") from None
    return dims


def _specs(body: str) -> list[DimSpec]:
    specs, names = [], []
    while body:
        match = _DIM.match(body)
        if not match:
            raise ValueError(f"can't read {body!r}; a dim is a name, and perhaps its axes in brackets, as in h[tp]")
        names.append("".join(match[1].split()))
        inside = match[2] if match[3] is None else match[3]
        specs.append(_spec(names[-1].lower(), inside))
        body = body[match.end() :]
    _check_once("dim", [name for name in names if name not in ("1", "_")])
    return specs


def _spec(name: str, inside: str | None) -> DimSpec:
    if inside is None:
        return DimSpec(name)
    words = [word.strip() for word in re.split("[,:+]", inside.lower())]
    for word in words:
        if word not in _AXES and word not in _KINDS:
            raise ValueError(f"unknown word {word!r} on dim {name}; the words are {', '.join([*_AXES, *_KINDS])}")
    axes = [word for word in words if word in _AXES]
    if not axes or (len(axes) > 1 and words[0] in _KINDS):
        raise ValueError(f"{words[0]!r} on dim {name} must follow an axis, as in {name}[tp:{words[0]}]")
    _check_once("axis", axes)
    kinds: dict[str, str] = {}
    axis = axes[0]
    for word in words:
        if word in _AXES:
            axis = word
        elif kinds.setdefault(axis, _KINDS[word]) != _KINDS[word]:
            raise ValueError(f"{axis} as both {kinds[axis]} and {word} is unsupported")
    return DimSpec(name, tuple(_AXES[axis] for axis in axes), tuple(kinds.get(axis, "sharded") for axis in axes))


def _replicated(comment: str) -> list[ParallelAxis]:
    axes = []
    for note in re.sub(r"\s*:\s*", ":", comment).replace(",", " ").split():
        axis, _, word = note.partition(":")
        if axis not in _AXES or word != "replicated":
            raise ValueError(f"unknown word {note!r} after #, where only notes such as tp:replicated may stand")
        axes.append(_AXES[axis])
    return axes


def _check_once(what: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"duplicate {what}: {name} is named twice")
