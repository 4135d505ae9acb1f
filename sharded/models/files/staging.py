"""Replaces the model in a folder only once the new one is written, so that a folder never loads as a mix of the two."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

_WEIGHTS = re.compile(r"(?P<stem>.+?)(-\d{5}-of-\d{5})?\.(safetensors|bin)")
# Nothing loads or resumes from a folder in which one of these is unreadable.
_CONFIGS = ("config.json", "adapter_config.json", "trainer_state.json", "optimizer.bin")
# A save's scratch folder has its files, a file that it locks while it lives, and a mark once all are on the disk.
_SCRATCH, _STAGE, _OWNER, _COMPLETE = ".saving-", "new", "owner", "complete"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a place to write to. Its files move into `folder` if the block succeeds. A new folder appears whole."""
    home = folder if os.path.lexists(folder) else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with _alone_in(home):
            _sweep(home, replaced=None)
            scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=home))  # on the folder's own file system
            _lock(stack.enter_context((scratch / _OWNER).open("a")), waits=False)
        stage = scratch / _STAGE
        try:
            stage.mkdir()
            yield stage
            if home != folder and _rename_unless_taken(stage, folder):
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                return
            files = sorted(_files_in(stage), key=_turn_to_move)
            # Without any config.json, a model's class would take its defaults, and an adapter would be passed over.
            blockers = {
                scratch / str(index): folder / file for index, file in enumerate(files) if file.name in _CONFIGS
            }
            for blocker in blockers:
                blocker.write_text(f"A save was interrupted. The files that it had yet to move here are in {stage}\n")
            for file in files:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (scratch / _COMPLETE).touch()
            _flush([*scratch.rglob("*"), scratch, folder])
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        # From here on, a failure leaves the stage, since it may hold the only whole model.
        with _alone_in(folder):
            _move_in(stage, folder, files, blockers)
            _sweep(folder, replaced=files)
    shutil.rmtree(scratch, ignore_errors=True)


def _rename_unless_taken(stage: Path, folder: Path) -> bool:
    _flush([*stage.rglob("*"), stage])
    try:
        stage.rename(folder)
    except OSError:
        if folder.is_dir():  # another save has made it meanwhile
            return False
        raise
    _flush([folder.parent])
    return True


def _files_in(stage: Path) -> list[Path]:
    return [each.relative_to(stage) for each in stage.rglob("*") if each.is_file()]


def _move_in(stage: Path, folder: Path, files: list[Path], blockers: dict[Path, Path]) -> None:
    """Each step is on the disk before the next starts, so a power cut leaves only what a kill could."""
    folders = {folder, *((folder / file).parent for file in files)}
    for blocker, config in blockers.items():
        blocker.replace(config)
    _flush(folders)
    _remove_older_weights([folder / file for file in files])
    for file in files:
        if file.name in _CONFIGS:
            _flush(folders)
        (stage / file).replace(folder / file)
    _flush(folders)


def _flush(paths: Collection[Path]) -> None:
    for path in paths:
        # Windows, and some network file systems, can't flush a folder.
        with suppress(OSError) if path.is_dir() else nullcontext():
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _sweep(folder: Path, replaced: list[Path] | None) -> None:
    """Removes what killed saves have left. One that was complete stays until a save has `replaced` its model."""
    for scratch in list(folder.glob(f"{_SCRATCH}*")):
        with suppress(OSError), (scratch / _OWNER).open("a") as owner:
            configs = {file for file in _files_in(scratch / _STAGE) if file.name in _CONFIGS}
            is_needed = (scratch / _COMPLETE).exists() and (replaced is None or not configs.issubset(replaced))
            if not is_needed and _lock(owner, waits=False):
                # If the lock has hidden a live save on another host, that one now fails, and moves nothing.
                shutil.rmtree(scratch.rename(f"{scratch}-"), ignore_errors=True)


def _lock(file: IO, waits: bool) -> bool:
    """The lock lasts until the file is closed, or the process is killed. Some systems have no such locks."""
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        return True
    return False


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Several groups may save to one folder at once. Over NFS, only the lock of a file reaches other hosts."""
    path = folder / ".saving.lock"
    while True:
        with path.open("a") as file:
            if _lock(file, waits=True) and not _is_at(file, path):
                continue  # its last holder has removed it
            try:
                yield
            finally:
                with suppress(OSError):
                    os.unlink(path)
            return


def _is_at(file: IO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def _turn_to_move(file: Path) -> tuple[bool, bool]:
    """An index comes after its shards, and a configuration after everything."""
    return file.name in _CONFIGS, ".index." in file.name


def _remove_older_weights(new_files: list[Path]) -> None:
    """Those of the same name and variant, which would hide the new files or be mixed with them."""
    stems = {(file.parent, match["stem"]) for file in new_files if (match := _WEIGHTS.fullmatch(file.name))}
    for folder, stem in stems:
        name, dot, variant = stem.partition(".")
        (folder / f"{name}.safetensors.index{dot}{variant}.json").unlink(missing_ok=True)
        for file in list(folder.glob("*.safetensors")):
            if (match := _WEIGHTS.fullmatch(file.name)) and match["stem"] == stem:
                file.unlink(missing_ok=True)
