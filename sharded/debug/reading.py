"""Finds the tensors in two dump folders, and loads them one at a time."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sharded.debug import files, sglang, stored
from sharded.debug.files import DumpFile
from sharded.debug.pieces import Piece


class Key(NamedTuple):
    """What pairs a tensor of one run with that of another."""

    step: int
    name: str
    tags: tuple[tuple[str, str], ...]
    call: int  # how often the rank had dumped this name in this step before


class Dump:
    """The names of a folder's files."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder" if folder.exists() else f"the folder {folder} doesn't exist")
        self.files: list[DumpFile] = []
        self.misnamed: dict[Path, str] = {}
        self.ignored: list[Path] = []
        for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
            try:
                if path.suffix.lower() == ".pt":
                    self.files.append(files.parse_name(path))
                else:
                    self.ignored.append(path)
            except ValueError as error:
                self.misnamed[path] = str(error)
        if not self.files:
            raise ValueError(f"{folder} holds no dump files{self._hint_for_empty(folder)}")

    def _hint_for_empty(self, folder: Path) -> str:
        if inner := next(folder.glob("*/*.pt"), None):
            return f"; {inner.parent} does"
        if self.misnamed:
            path, reason = next(iter(self.misnamed.items()))
            return f"; {path.name}: {reason}"
        return ""

    def tags_by_name(self) -> dict[str, set[str]]:
        """The tags that each tensor's files have, without those that differ between ranks."""
        tags: dict[str, set[str]] = {}
        for file in self.files:
            tags.setdefault(file.name, set()).update(tag for tag in file.tags if not tag.endswith(("rank", "_size")))
        return tags

    def tensors(self, other: "Dump") -> dict[Key, list[DumpFile]]:
        """Each tensor's files by rank. A tag such as layer_id tells tensors apart if both runs have it."""
        other_tags = other.tags_by_name()
        calls: Counter[tuple] = Counter()
        tensors: dict[Key, list[DumpFile]] = {}
        for file in sorted(self.files, key=lambda file: (file.step, file.rank, file.dump_index)):
            shared_tags = other_tags.get(file.name, ())
            tags = tuple(sorted((tag, value) for tag, value in file.tags.items() if tag in shared_tags))
            identity = file.step, file.name, tags
            key = Key(*identity, call=calls[identity, file.rank])
            tensors.setdefault(key, []).append(file)
            calls[identity, file.rank] += 1
        return tensors


class UnreadableFiles(ValueError):
    def __init__(self, reasons: dict[Path, str]) -> None:
        super().__init__("; ".join(f"{path}: {reason}" for path, reason in reasons.items()))


class Loaded(NamedTuple):
    pieces: list[Piece]  # empty if the value is no tensor, as SGLang's request ids are
    stage: int  # of the pipeline
    module: str | None  # whose output it is
    checksums: dict[int, Any]  # of that module's weights, by rank
    is_placed: bool = True  # False if nothing says how the ranks' pieces make a whole, so that they count as replicas
    topology: dict[str, Any] | None = None  # the sizes of SGLang's axes


def load(tensor_files: list[DumpFile]) -> Loaded:
    """Loads the files that the ranks wrote for one tensor, in our format or in SGLang's."""
    pieces = []
    metas = []
    reasons = {}
    for file in tensor_files:
        try:
            value, meta = files.load(file.path)
            metas.append(meta)
            if stored.KEY in meta:
                pieces.append(stored.piece_from(meta[stored.KEY], file.rank, value))
            elif (tensor := _as_tensor(value)) is not None:
                pieces.append(Piece.whole(file.rank, files.dense(tensor)))
        except ValueError as error:
            reasons[file.path] = str(error)
    if reasons:
        raise UnreadableFiles(reasons)
    states = {}  # our own part of each rank's meta
    for file, meta in zip(tensor_files, metas, strict=True):
        if stored.KEY in meta:
            states[file.rank] = meta[stored.KEY]
    if len(states) == len(metas):
        checksums = {rank: state["weights"] for rank, state in states.items() if "weights" in state}
        module = next(iter(states.values())).get("module")
        return Loaded(pieces, stage=0, module=module if isinstance(module, str) else None, checksums=checksums)
    try:
        if states or 0 < len(pieces) < len(metas):
            raise ValueError("the ranks' files are of different kinds")
        if pieces:
            pieces = sglang.place(pieces, metas)
        is_placed = any(meta.get("dims") for meta in metas)
        return Loaded(pieces, sglang.stage_of(metas[0]), None, {}, is_placed, sglang.topology_of(metas[0]))
    except ValueError as error:
        raise type(error)(f"{tensor_files[0].path}: {error}") from None


def _as_tensor(value: Any) -> torch.Tensor | None:
    try:
        return value if isinstance(value, torch.Tensor) else torch.tensor(value, device="cpu")
    except (RuntimeError, TypeError, ValueError, OverflowError):
        return None
