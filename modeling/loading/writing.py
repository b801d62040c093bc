"""Puts a save's files into their folder once all are written, and removes those of the checkpoint before."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .files import CheckpointError, read_json, shard_names

CONFIG = "config.json"
MODELOPT_FILE = "hf_quant_config.json"
# Quantisers leave these beside config.json. Some engines believe them, even where the config declares nothing.
_QUANTISER_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_PARTIAL = ".partial"


def follow_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read. `folder` is new, so its mode shows the umask."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.iterdir():
        with suppress(OSError):  # some mounts have no modes
            if path.is_file():
                path.chmod(mode)


@contextmanager
def replacing(folder: Path, variant: str | None) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `folder` if the block ends without an error.

    Until then the earlier checkpoint stays whole, so a failed save loses nothing and offloaded weights can be read.
    """
    partial = folder / _PARTIAL
    shutil.rmtree(partial, ignore_errors=True)  # what a killed save left
    partial.mkdir(parents=True)
    try:
        yield partial
        follow_umask(partial)
        written = sorted(path.name for path in partial.iterdir())
        stale = _stale_weights(folder, variant) if CONFIG in written else []  # an adapter replaces no checkpoint
        if CONFIG in written and variant is None:
            stale += [MODELOPT_FILE, *(() if _same_quantisation(folder, partial) else _QUANTISER_FILES)]
        for name in written:
            (partial / name).replace(folder / name)
        for name in set(stale).difference(written):
            (folder / name).unlink(missing_ok=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _stale_weights(folder: Path, variant: str | None) -> list[str]:
    """A single file would hide new shards from transformers, and an index would hide a new single file from vLLM."""
    suffix = "" if variant is None else f".{variant}"
    index, usual = f"model.safetensors.index{suffix}.json", rf"model{re.escape(suffix)}(-\d+-of-\d+)?\.safetensors"
    indexed: Collection[str] = ()
    with suppress(CheckpointError):
        indexed = shard_names(read_json(folder / index).get("weight_map"), index)
    shards = (name for name in indexed if name.endswith(".safetensors"))
    return [index, *shards, *(path.name for path in folder.iterdir() if re.fullmatch(usual, path.name))]


def _same_quantisation(*folders: Path) -> bool:
    try:
        before, after = (read_json(folder / CONFIG).get("quantization_config") for folder in folders)
    except CheckpointError:
        return False
    return before is not None and before == after
