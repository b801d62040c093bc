"""Writes a folder so that it appears whole or not at all."""

import glob
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_destination(destination: Path, force: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    is_model = (destination / "config.json").exists() or any(destination.glob("modeling_*.py"))
    if not is_model or (destination / ".git").exists():
        raise FileExistsError(
            f"{destination} exists, and even --force replaces only a model folder that is not a Git clone. "
            "Name a new folder."
        )
    if not force:
        raise FileExistsError(f"{destination} exists. Name a new folder, or replace all that it holds with --force.")


@contextmanager
def staged(destination: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder beside `destination`, which takes its place if the block ends without an error."""
    destination = destination.resolve()
    check_destination(destination, force)
    destination.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{destination.name}.partial-"
    for left_by_a_killed_run in destination.parent.glob(f"{glob.escape(prefix)}*"):
        shutil.rmtree(left_by_a_killed_run)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=destination.parent) as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        yield new
        check_destination(destination, force)
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)
