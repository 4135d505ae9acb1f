"""Replaces the model in a folder only once the new one is written, so that a folder never loads as a mix of the two."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_WEIGHTS = re.compile(r"(?P<stem>.+?)(-\d{5}-of-\d{5})?\.(safetensors|bin)")
_CONFIGS = ("config.json", "adapter_config.json")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a place to write to. Its files move into `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))  # on the folder's own file system
    stage = scratch / "new"
    try:
        stage.mkdir()
        yield stage
        files = sorted((each.relative_to(stage) for each in stage.rglob("*") if each.is_file()), key=_turn_to_move)
        # Without any config.json, a model's class would take its defaults, and an adapter would be passed over.
        blockers = {scratch / str(index): folder / file for index, file in enumerate(files) if file.name in _CONFIGS}
        for blocker in blockers:
            blocker.write_text(f"A save was interrupted. The files that it had yet to move here are in {stage}\n")
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    # From here on, a failure leaves the stage, since it may hold the only whole model.
    with _alone_in(folder):
        for blocker, config in blockers.items():
            blocker.replace(config)
        _remove_older_weights([folder / file for file in files])
        for file in files:
            (stage / file).replace(folder / file)
    shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Several groups may save to one folder at once. The system drops the lock of a process that is killed."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # Windows, and some network file systems, can't lock a folder
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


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
