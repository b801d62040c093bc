"""Finds a GGUF file and its other parts, and reads their headers."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from transformers.utils import cached_file

from ...compat.gguf import Keys, Repo, TensorEntry, read_header
from ...compat.tokenizers import HUB_OPTIONS, find_file
from ..files import CheckpointError, check_present

Value = TypeVar("Value")
ARCHITECTURES = ("jamba", "nemotron_h", "nemotron_h_moe", "plamo2", "kimi-linear")
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class GgufFile:
    """`name` is the first part's name in `repo`, and `hub` holds the options by which that was found."""

    repo: Repo
    name: str
    hub: Keys
    path: Path
    metadata: Keys
    tensors: dict[str, TensorEntry]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def setting(self, key: str, default: Value | None = None) -> Value:
        """Returns a value of the metadata. A key that begins with a dot is one of the architecture's."""
        key = self.architecture + key if key.startswith(".") else key
        if (value := self.metadata.get(key, default)) is None:
            raise self.lacks(f"the key `{key}`")
        return value  # type: ignore[return-value]

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise self.lacks(f"the tensor {name}")
        return self.tensors[name].shape

    def lacks(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self.path} lacks {what}. Convert the model again with a current llama.cpp.")

    def beside(self, name: str) -> Path | None:
        """Returns a file of the same folder, if there is one."""
        path = find_file(self.repo, Path(self.name).with_name(name).as_posix(), self.hub)
        return Path(path) if path else None

    def check_architecture(self) -> None:
        if self.architecture not in ARCHITECTURES:
            raise CheckpointError(
                f"{self.path} holds a model of the architecture {self.architecture!r}, and hybridlm reads "
                f"{', '.join(ARCHITECTURES)}. Name another file."
            )
        if (kind := self.metadata.get("general.type", "model")) != "model":
            raise CheckpointError(
                f"{self.path} is of the type {kind!r}, and holds no whole model. Name the model's file."
            )


def open_gguf(repo: Repo | None, options: Mapping[str, object]) -> GgufFile | None:
    """Opens the `gguf_file` among from_pretrained's arguments, if they have one."""
    if not (name := str(options.get("gguf_file") or "")):
        return None
    hub = {key: options[key] for key in (*HUB_OPTIONS, "force_download") if options.get(key) is not None}
    if repo is None or os.path.isabs(name):
        repo, name, hub = Path(name).parent, Path(name).name, {}
    names = [name]
    if part := _PART.fullmatch(name):
        names = [f"{part[1]}-{number:05}-of-{part[2]}.gguf" for number in range(1, int(part[2]) + 1)] or names
    paths = [_fetch(repo, each, hub) for each in names]
    headers = list(map(_checked_header, paths))
    tensors = {key: entry for _, entries in headers for key, entry in entries.items()}
    for number, (path, (metadata, _)) in enumerate(zip(paths, headers)):
        place = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if place != (number, len(paths)) or metadata.get("split.tensors.count", len(tensors)) != len(tensors):
            raise CheckpointError(
                f"{path} is one of {place[1]} parts, and its name or the other parts do not fit it. Keep all parts of "
                "one model in one folder, under the names that end as in -00001-of-00002.gguf."
            )
    return GgufFile(repo, names[0], hub, paths[0], headers[0][0], tensors)


def _fetch(repo: Repo, name: str, hub: Keys) -> Path:
    local = os.path.isdir(repo)
    path = Path(repo, str(hub.get("subfolder", "")), name) if local else Path(cached_file(repo, name, **hub))
    check_present(path)
    return path


def _checked_header(path: Path) -> tuple[Keys, dict[str, TensorEntry]]:
    try:
        return read_header(path)
    except ValueError as error:
        raise CheckpointError(
            f"{path} ({path.stat().st_size:,} bytes) is cut short, or is not a GGUF file that the gguf package reads: "
            f"{error}. Download or copy it again."
        ) from None
