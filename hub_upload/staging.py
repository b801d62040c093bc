"""Writes a folder so that it appears whole or not at all, and decides which folders may be replaced."""

import errno
import glob
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from transformers import CONFIG_MAPPING

from modeling.loading.files import CheckpointError, read_json

from .card import CODE_LICENCE
from .checkpoint import CONFIG, FAMILY_NAMES, holds_model
from .documents import is_export


def _is_model_folder(folder: Path) -> bool:
    """Any project may hold a config.json or a modeling file, so the folder must also have weights or be an export."""
    if not (folder / CONFIG).exists():
        return (folder / CODE_LICENCE).exists() and any((folder / f"modeling_{n}.py").exists() for n in FAMILY_NAMES)
    try:
        model_type = read_json(folder / CONFIG).get("model_type")
    except CheckpointError:
        return False
    has_weights = any(any(folder.glob(name)) for name in ("model*.safetensors*", "pytorch_model*.bin"))
    return isinstance(model_type, str) and model_type in CONFIG_MAPPING and (has_weights or is_export(folder))


def check_destination(destination: Path, force: bool) -> bool:
    """Raises unless an export may be written there. Returns whether that replaces anything."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return False
    if not _is_model_folder(destination):
        raise FileExistsError(f"{destination} exists, and even --force replaces only a model folder. Name a new one.")
    for path in destination.rglob("*"):
        if path.name == ".git" or (path.is_dir() and not path.is_symlink() and holds_model(path)):
            raise FileExistsError(
                f"{destination} holds {path}, and even --force deletes no Git clone and no other checkpoint. "
                "Name a new folder."
            )
    if not force:
        raise FileExistsError(f"{destination} exists. Name a new folder, or replace all that it holds with --force.")
    return True


def _route(path: Path) -> Iterator[Path]:
    """The file that a path leads to, and each symbolic link on the way there."""
    yield path.resolve()
    for step in (path, *path.parents):
        if step.is_symlink():
            yield step.parent.resolve() / step.name
            yield from _route(step.parent / os.readlink(step))


def check_spared(source: Path, needed: Iterable[Path], destination: Path) -> None:
    """Raises if replacing `destination` would take away the source or a file that it needs."""
    if not destination.exists():
        return
    for path in filter(Path.exists, (source, *needed)):
        holders = [source.resolve(), *(parent for step in _route(path.absolute()) for parent in step.parents)]
        if any(holder.samefile(destination) for holder in holders):
            what = "the source" if path == source else f"{path}, which the source needs"
            raise ValueError(f"Writing {destination} would replace {what}. Name a new folder.")


def _put_back(work: Path, destination: Path) -> None:
    """Undoes a run that stopped after it had moved the earlier folder aside."""
    if (work / "old").exists() and (work / "new").exists() and not destination.exists():
        (work / "old").rename(destination)


def _tidy_after_killed_runs(destination: Path, prefix: str) -> None:
    """A run takes its lock before it makes subfolders, so one with subfolders and a free lock has ended."""
    for work in destination.parent.glob(f"{glob.escape(prefix)}*"):
        if (work / "new").exists() or (work / "old").exists():
            with suppress(OSError):  # the lock is taken, or the folder is another user's
                with FileLock(work / "lock", timeout=0):
                    _put_back(work, destination)
                shutil.rmtree(work)


@contextmanager
def staged(destination: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder beside `destination`, which takes its place if the block ends without an error."""
    destination = destination.resolve()
    prefix = f".{destination.name}.partial-"
    _tidy_after_killed_runs(destination, prefix)
    check_destination(destination, force)
    destination.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory(prefix=prefix, dir=destination.parent, ignore_cleanup_errors=True)
    with scratch as name, FileLock(Path(name, "lock")):
        work = Path(name)
        (work / "new").mkdir()
        yield work / "new"
        try:
            if check_destination(destination, force):
                destination.rename(work / "old")
            elif destination.exists():
                destination.rmdir()
            (work / "new").rename(destination)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                raise FileExistsError(f"Another export has just written {destination}, and its files stay.") from error
            raise
        finally:
            _put_back(work, destination)
