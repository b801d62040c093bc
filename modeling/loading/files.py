"""Reads a checkpoint's index and safetensors headers, and says what is wrong with a damaged file."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PureWindowsPath

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
Shapes = dict[str, tuple[int, ...]]
Types = dict[str, str]  # as safetensors spells them


class CheckpointError(ValueError, RuntimeError):
    """A checkpoint is damaged, or does not fit its config. Code written for transformers expects a RuntimeError."""


def listed(names: Collection[str]) -> str:
    first = next(iter(names))
    return first if len(names) == 1 else f"{first} and {len(names) - 1:,} more"


def check_present(path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Download or copy the whole checkpoint again.")
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def read_text(path: Path) -> str:
    check_present(path)
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, object]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Mend it, or download it again.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold one JSON object. Mend it, or download it again.")
    return content


def shard_names(weight_map: object, index: str | Path) -> list[str]:
    """The files that an index names. A name must stay in the folder, but a symbolic link may lead out of it."""
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise CheckpointError(f"{index} has no `weight_map` from tensor names to file names. Download it again.")
    names = sorted(set(weight_map.values()))
    for name in names:
        path = PureWindowsPath(name)  # knows both separators, and drives
        if path.anchor or ".." in path.parts:
            raise CheckpointError(f"{index} names {name!r}, a file outside its folder. Keep the shards beside it.")
    return names


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would load from a folder, if any."""
    if os.path.lexists(folder / WEIGHTS):
        return [folder / WEIGHTS]
    if not os.path.lexists(folder / INDEX):
        return []
    weight_map = read_json(folder / INDEX).get("weight_map", {})
    return [folder / name for name in shard_names(weight_map, folder / INDEX)]


def describe(source: str | Path, files: Iterable[str | Path]) -> str:
    """The checkpoint's name for a message about its tensors, with the likeliest cause of missing ones."""
    unlisted = sorted({path.name for path in Path(source).glob("*-of-*.safetensors")} - {Path(f).name for f in files})
    return f"{source} (whose index leaves out {unlisted[0]})" if unlisted else str(source)


def read_headers(files: Iterable[str | Path]) -> tuple[Shapes, Types]:
    """Every tensor's shape and type."""
    shapes: Shapes = {}
    types: Types = {}
    homes: dict[str, Path] = {}
    for path in map(Path, files):
        check_present(path)
        try:
            with safe_open(path, framework="numpy") as file:
                found = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CheckpointError(
                f"{path} ({path.stat().st_size:,} bytes) is cut short, or is not a safetensors file: {error}. "
                "Download or copy it again."
            ) from None
        if twice := found.keys() & shapes.keys():
            raise CheckpointError(
                f"{min(twice)} is in both {homes[min(twice)]} and {path.name}. "
                "These shards come from different saves; download or save the checkpoint again."
            )
        shapes.update({name: tuple(entry.get_shape()) for name, entry in found.items()})
        types.update({name: entry.get_dtype() for name, entry in found.items()})
        homes.update(dict.fromkeys(found, path))
    return shapes, types


def stored_where(
    state_dict: dict[str, Tensor] | None, files: list[str], wanted: Callable[[str], bool]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors with a wanted name, one at a time. Those without values are left out."""
    if state_dict is not None:
        yield from ((name, tensor) for name, tensor in state_dict.items() if wanted(name) and not tensor.is_meta)
        return
    for path in files:
        if str(path).endswith(".safetensors"):
            with safe_open(path, framework="pt") as file:
                yield from ((name, file.get_tensor(name)) for name in filter(wanted, file.keys()))
        else:
            yield from stored_where(load_state_dict(path), [], wanted)


def skipped_generation_settings(folder: Path) -> dict[str, object] | None:
    """The keys of a generation_config.json that transformers would skip without a word. Raises if it is damaged."""
    path = folder / GENERATION_CONFIG
    if not path.is_file() or not read_text(path).strip():
        return None
    keys = read_json(path)
    return None if json.detect_encoding(path.read_bytes()) == "utf-8" else keys


def check_folder(folder: Path) -> None:
    """Finds damaged files before transformers does, whose errors for them name no file."""
    files = weight_files(folder)
    if files and files != [folder / WEIGHTS]:
        has_mark = not (folder / INDEX).read_bytes().lstrip().startswith(b"{")
        if has_mark or not isinstance(read_json(folder / INDEX).get("metadata"), dict):
            raise CheckpointError(
                f"transformers needs {folder / INDEX} to have `metadata` and no byte-order mark. "
                "`hybridlm export` writes a mended copy."
            )
    read_headers(files[:1])  # transformers may open this one for its dtype, before our check of them all
