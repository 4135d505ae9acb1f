"""What a rank has taken to be equal on all ranks, since they last compared."""

import marshal
import math
import struct
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain, takewhile
from numbers import Integral, Number, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded import compat
from sharded.comm.agreement import fingerprints
from sharded.comm.agreement.fingerprints import POINT, SUMS, bytes_of
from sharded.comm.agreement.on_device import DeviceNotes, is_capturing
from sharded.kernels import native

# An op, its positional arguments, and its named ones or None. A described argument holds only numbers, strings, tuples
# and, for each tensor, a list: its dtype, its shape, and its sketch, or _ON_DEVICE. That is
# quick to marshal.
Note = tuple[str, tuple, dict[str, Any] | None]

_LARGEST_SMALL, _SAMPLES = 1024, 64  # as in csrc/sketch.h
_MOST_NOTES = 4096
MARSHAL_VERSION = 2  # later ones depend on which objects are shared
_DTYPE_NAMES = {each: str(each) for each in vars(torch).values() if isinstance(each, torch.dtype)}
_ROUNDINGS = {name: fingerprints.rounding_of(dtype) for dtype, name in _DTYPE_NAMES.items()}
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_FOLDING = "before a collective"
_UNREAD = (), b"", b""
_ON_DEVICE = True
_FOLDED = "summary"  # in place of a dtype, where the sketch is a sum of points

if native.cpu is not None:
    native.cpu.configure_notes(fingerprints.WEIGHTS.tobytes(), _DTYPE_NAMES, _MOST_NOTES)


class Ledger:
    """Of one group. csrc/notes.cpp is the twin of `add` and of `describe`'s commonest cases.

    Args:
        ranks: How many the group has. One alone notes nothing.
        device_types: Those on which a value can't be read without waiting, and whose collectives don't wait either.
        is_exact: Whether to note every bit, as SHARDED_CHECK=1 asks.
    """

    def __init__(self, ranks: int, device_types: set[str], is_exact: bool) -> None:
        self.notes: Any = [] if ranks > 1 else None
        self._eager, self._captured = DeviceNotes(), DeviceNotes()
        self._device_types, self._is_exact = device_types, is_exact
        self._is_native = native.cpu is not None and not is_exact and "cpu" not in device_types
        # By storage: the state, the samples and the sketch of the large tensor that was last read in it.
        self._read: weakref.WeakKeyDictionary[Any, tuple[tuple, bytes, bytes]] = weakref.WeakKeyDictionary()
        self._reused: dict[bytes, tuple[weakref.ref[Tensor], tuple]] = {}  # the sketches in the notes that were kept
        self._reads_all = False
        if self._is_native:
            vars(self)["note_one"] = partial(native.cpu.note_one, self)

    @property
    def on_device(self) -> DeviceNotes:
        """A CUDA graph must read only what it writes itself, and that has no values outside a replay."""
        if not self._device_types or not is_capturing():
            if self._captured.count:
                self._captured = DeviceNotes()
            return self._eager
        return self._captured

    def note(self, op: str, values: dict[str, Any], *, thorough: bool = False) -> None:
        """Has the ranks compare these by their next collective. If `thorough`, every element is read at each call."""
        if self.notes is not None:
            self._reads_all = thorough
            try:
                self.add(op, (), values)
            finally:
                self._reads_all = False

    def note_one(self, op: str, name: str, value: Any) -> None:
        """For the layers of a decode step, to which each call in Python matters."""
        if self.notes is not None:
            self._append((op, (), {name: self.describe(value)}))

    @contextmanager
    def diverted(self) -> Iterator[list[Tensor]]:
        """For a step that is only recorded. It notes nothing, but lists the plain tensors that `note_one` gets."""
        tensors: list[Tensor] = []
        notes, note_one = self.notes, self.note_one

        def collect(op: str, name: str, value: Any) -> None:
            if notes is not None and type(value) is Tensor and not (tensors and tensors[-1] is value):
                tensors.append(value)

        vars(self).update(notes=None, note_one=collect)
        try:
            yield tensors
        finally:
            vars(self).update(notes=notes, note_one=note_one)

    def add(self, op: str, args: tuple, kwargs: dict[str, Any]) -> None:
        positional = self.described(args) if args else ()
        self._append((op, positional, dict(zip(kwargs, self.described(tuple(kwargs.values())), strict=True)) or None))

    def described(self, value: Any) -> Any:
        return native.cpu.describe(self, value) if self._is_native else self.describe(value)

    def extend(self, notes: list[Note]) -> None:
        self.notes += notes
        if len(self.notes) >= _MOST_NOTES:
            self.fold()

    def _append(self, note: Note) -> None:
        self.notes.append(note)
        if len(self.notes) >= _MOST_NOTES:
            self.fold()

    def describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if type(value) in _PLAIN_TYPES and compat.is_unwatched():
                return self._describe_plain(value)
            with compat.out_of_sight():
                return self._describe_tensor(value)
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        if isinstance(value, tuple | list | range):
            return tuple(map(self.describe, value))
        if isinstance(value, Integral):
            return value if isinstance(value, bool) else int(value)
        if isinstance(value, Real):
            return repr(float(value)) if self._is_exact else float(value)
        if isinstance(value, str | torch.dtype | Number) or value is ...:
            return str(value)
        if hasattr(value, "__array_interface__") and value.dtype.kind in "biufc":
            return self.describe(torch.as_tensor(value.copy(), device="cpu"))
        return None

    def _describe_plain(self, tensor: Tensor) -> Any:
        """A model notes two such tensors for each layer, and on a GPU each call in Python delays a kernel."""
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        if is_dense and not self._is_exact and tensor.device.type in self._device_types and tensor.numel():
            self.on_device.add(tensor, self._reads_all)
            return [_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), _ON_DEVICE]
        with compat.out_of_sight():
            return self._describe_tensor(tensor)

    def _describe_tensor(self, tensor: Tensor) -> Any:
        if hasattr(tensor, "__tensor_flatten__") or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
            return None  # as for a ShardedTensor
        if tensor.layout is not torch.strided:
            sparse = tensor.detach().to_sparse(layout=torch.sparse_coo).coalesce()
            return tuple(map(self._describe_tensor, (sparse.indices(), sparse.values())))
        described: list = [_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), None]
        if not _has_values(tensor):
            return described
        if self._is_exact:
            described[0] += f" with checksum {fingerprints.checksum(tensor)}"
        elif tensor.device.type in self._device_types:
            self.on_device.add(tensor, self._reads_all)
            described[2] = _ON_DEVICE
        elif tensor.numel() <= _LARGEST_SMALL:
            described[2] = _sketch(tensor)
        else:
            described[2] = self.sketch_of_large(tensor, _sketch(fingerprints.sample(tensor.detach(), _SAMPLES)))
        return described

    def sketch_of_large(self, tensor: Tensor, samples: bytes) -> bytes:
        """A weight is read once. Its samples still show most of the writes that torch doesn't count."""
        storage, is_parameter = tensor.untyped_storage(), type(tensor) is not Tensor
        state, (known, known_samples, sketch) = _state_of(tensor), self._read.get(storage, _UNREAD)
        # Torch counts no write to an inference tensor.
        if known != state or known_samples != samples or self._reads_all or not (state[-1] >= 0 or is_parameter):
            with compat.out_of_sight():
                sketch = _sketch(tensor)
            self._read[storage] = state, samples, sketch
        elif not is_parameter:  # `Module.to` may refuse one that has a weak reference
            self._reused[sketch] = weakref.ref(tensor), state
        return sketch

    def notes_read_again(self) -> list[Note]:
        """For when ranks seem to differ. A write such as `dist.broadcast`'s may have outdated a kept sketch."""
        current = {}
        with compat.out_of_sight():
            for kept, (reference, state) in self._reused.items():
                if (tensor := reference()) is not None and _state_of(tensor) == state:
                    current[kept] = _sketch(tensor)
        return compat.tree_map_only(bytes, lambda each: current.get(each, each), self.notes) if current else self.notes

    def is_empty(self) -> bool:
        return not self.notes and not self.on_device.count

    def fold(self) -> None:
        """Bounds the notes of a program that runs long without a collective."""
        self.name_those_on_device()
        earlier = list(takewhile(lambda note: note[0] == _FOLDING, self.notes))
        earlier = earlier if len(earlier) < _MOST_NOTES // 2 else []  # else they are folded too
        del self.notes[: len(earlier)]
        exact, point = self.summary()
        self._reused.clear()
        name = f"one of the plain operands of {_MOST_NOTES} ops in a row"
        self.notes[:] = [*earlier, (_FOLDING, (), {name: [_FOLDED, (exact,), bytes_of(point)]})]

    def summary(self) -> tuple[int, Tensor]:
        """A digest of all that must be equal, and a sum of the points of all that may be rounded."""
        exact = 0
        by_kind: dict[str, list[bytes]] = defaultdict(list)
        for marshalled, count in _counted(self.notes).items():
            digest, sketched = _summary_of_note(marshalled)
            exact += count * digest
            for leaf in sketched:
                by_kind[leaf.kind] += [leaf.sketch] * count
        with compat.out_of_sight():
            total = torch.zeros(POINT, dtype=torch.float64, device="cpu")
            for kind, sketches in by_kind.items():  # the roundings of many add up as a random walk does
                total.add_(_sum_of_points(kind, b"".join(sketches)), alpha=1 / math.sqrt(len(sketches)))
        return exact % (1 << 32), total

    def subjects(self) -> str:
        """What the notes are of, for an error that can't tell which of them differs."""
        names = [name for op, _, named in self.notes[::-1] for name in named or [f"the operands of {op}"]]
        return ", ".join(list(dict.fromkeys(names))[:6])

    def name_those_on_device(self) -> None:
        if self.on_device.count:
            self.on_device.names.append(partial(_names_on_device, list(self.notes)))

    def clear(self) -> None:
        """Once the ranks have compared the notes. Values on a device stay until they are posted."""
        if self._device_types:
            self.name_those_on_device()
        self.notes.clear()
        self._reused.clear()

    def forget_all(self) -> None:
        """After an error, at which the ranks may have been at different ops."""
        self.notes = None if self.notes is None else []
        self._eager, self._captured = DeviceNotes(), DeviceNotes()
        self._read.clear()
        self._reused.clear()


class Leaf(NamedTuple):
    """A number, a string or a tensor in a note."""

    name: str
    exact: Any  # what must be equal
    kind: str = ""  # which says how far its sketches may be apart
    sketch: Any = None
    shown: Any = None


def _counted(notes: list[Note]) -> Counter[bytes]:
    """A graph adds the same objects at each run, and each is marshalled once."""
    repeats = Counter(map(id, notes))
    if len(repeats) == len(notes):
        return Counter([marshal.dumps(note, MARSHAL_VERSION) for note in notes])
    counts: Counter[bytes] = Counter()
    for note in notes:
        if not repeats:
            break
        if count := repeats.pop(id(note), 0):
            counts[marshal.dumps(note, MARSHAL_VERSION)] += count
    return counts


@lru_cache(maxsize=256)
def _summary_of_note(marshalled: bytes) -> tuple[int, list[Leaf]]:
    """A digest of what must be equal, and the values that may be rounded."""
    op, *arguments = marshal.loads(marshalled)
    found = list(leaves(*arguments))
    digest = zlib.crc32(repr([op, *(each[:2] for each in found)]).encode())
    return digest, [each for each in found if type(each.sketch) is bytes]


def _names_on_device(notes: list[Note]) -> Iterator[str]:
    """In the order in which the tensors were described."""
    for op, positional, named in notes:
        found = chain(leaves(positional, None), *(_leaves(*item) for item in (named or {}).items()))
        yield from (f"{op}: {leaf.name}" for leaf in found if leaf.sketch is _ON_DEVICE)


def leaves(positional: tuple, named: dict[str, Any] | None) -> Iterator[Leaf]:
    for index, value in enumerate(positional):
        yield from _leaves(f"argument {index + 1}", value)
    for name in sorted(named or ()):
        yield from _leaves(name, named[name])  # type: ignore[index]


def _leaves(name: str, value: Any) -> Iterator[Leaf]:
    if type(value) is tuple:
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    elif type(value) is list:
        kind, shape, sketch = value
        text = f"a {kind} {list(shape)}"
        checksum = f" with checksum {zlib.crc32(sketch):08x}" if type(sketch) is bytes else ""
        yield Leaf(name, text, kind, sketch, text + checksum)
    elif type(value) is float:
        yield Leaf(name, "a float", "float", struct.pack("d", value).ljust(4 * SUMS, b"\0") * 2, value)
    elif value is not None:
        yield Leaf(name, value, shown=value)


def points_of(kind: str, sketches: bytes) -> Tensor:
    """For sketches that lie end to end."""
    numbers = torch.frombuffer(bytearray(sketches), dtype=torch.float64)
    if kind == _FOLDED:
        return numbers.view(-1, POINT)
    return fingerprints.points(numbers.view(-1, SUMS), _ROUNDINGS.get(kind, fingerprints.ROUNDING_OF_NUMBERS))


@lru_cache(maxsize=16)
def _sum_of_points(kind: str, sketches: bytes) -> Tensor:
    """Each call of a model notes the same few numbers."""
    return points_of(kind, sketches).sum(0)


def _state_of(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.numel(), -1 if tensor.is_inference() else compat.version(tensor)


def _has_values(tensor: Tensor) -> bool:
    is_real = not compat.is_fake(tensor) and torch.func.debug_unwrap(tensor, recurse=False) is tensor
    is_real = is_real and type(tensor).__module__ != "torch.nn.attention.bias"  # whose memory is never written
    return is_real and not (tensor.is_quantized or tensor.is_meta) and tensor.numel() > 0


def _sketch(tensor: Tensor) -> bytes:
    plain = tensor if type(tensor) is Tensor else tensor.detach().as_subclass(Tensor)
    found = native.cpu and native.cpu.sketch(plain)
    return found or bytes_of(fingerprints.sketches(plain.detach().reshape(1, -1)))
