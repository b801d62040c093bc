"""The `gguf` package's reader, and the private names by which transformers reaches a GGUF file."""

import functools
import importlib
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel

from .tokenizers import HUB_OPTIONS, Repo

_LIST_HEAD, _TEXT_HEAD = struct.Struct("<IQ"), struct.Struct("<Q")
_READER_OPTIONS = (*HUB_OPTIONS, "force_download", "trust_remote_code", "_commit_hash", "_from_auto", "_from_pipeline")
Keys = dict[str, object]


class TensorEntry(NamedTuple):
    """Where a tensor lies. `kind` is the name of its type, such as "Q4_K", and `shape` is in torch's order."""

    path: Path
    offset: int
    nbytes: int
    kind: str
    shape: tuple[int, ...]


def gguf_package() -> ModuleType:
    """It is imported by name, since transformers would make every export require a plainly imported package."""
    try:
        return importlib.import_module("gguf")
    except ImportError as error:
        raise ImportError("Reading a GGUF file needs the gguf package: pip install gguf") from error


def _read_list(data: np.ndarray, start: int) -> tuple[int, np.ndarray]:
    """Returns the size and the values of the list at `start`."""
    gguf, view = gguf_package(), data.data
    (kind, count), position = _LIST_HEAD.unpack_from(view, start), start + _LIST_HEAD.size
    if kind != gguf.GGUFValueType.STRING:
        numbers = np.frombuffer(view, gguf.GGUFReader.gguf_scalar_to_np[kind], count, position)
        return _LIST_HEAD.size + numbers.nbytes, numbers
    texts = []
    for _ in range(count):
        first = position + _TEXT_HEAD.size
        position = first + _TEXT_HEAD.unpack_from(view, position)[0]
        texts.append(str(view[first:position], "utf-8"))
    return position - start, np.array(texts, dtype=object)


def read_header(path: Path) -> tuple[Keys, dict[str, TensorEntry]]:
    """Returns a file's metadata and tensors. Raises a ValueError if the file is damaged.

    The package makes several arrays for each item of a list, which for Nemotron's vocabulary takes 0.6 GB and many
    seconds. So lists are read here.
    """
    gguf = gguf_package()
    types = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _get_field_parts(self, start: int, kind: int) -> tuple[int, list[np.ndarray], list[int], list[int]]:
            if self.byte_order != "I":
                raise ValueError("its byte order is not this machine's")
            if kind != types.ARRAY:
                return super()._get_field_parts(start, kind)
            size, values = _read_list(self.data, start)
            return size, [values], [0], [types.ARRAY]

    metadata: Keys = {}
    try:
        reader = Reader(path)
        for key, field in reader.fields.items():
            if field.types == [types.ARRAY]:
                metadata[key] = field.parts[-1].tolist()
            elif field.types == [types.FLOAT32]:  # the shortest decimal, so that 1e-5 stays 1e-5
                metadata[key] = float(str(field.parts[-1][0]))
            else:
                metadata[key] = field.contents()
    except (LookupError, OverflowError, struct.error) as error:
        raise ValueError("its header cannot be read") from error
    return metadata, {
        t.name: TensorEntry(path, t.data_offset, t.n_bytes, t.tensor_type.name, tuple(t.shape.tolist()[::-1]))
        for t in reader.tensors
    }


def config_options(options: Mapping[str, object]) -> Keys:
    """Returns the options that `get_config_dict` hands on to `from_dict`."""
    return {key: value for key, value in options.items() if key not in _READER_OPTIONS}


def redirect_configs(read: Callable[[Repo, Keys], Keys | None]) -> None:
    """Makes AutoConfig take the keys that `read` returns. Where it returns None, nothing changes."""
    original = PreTrainedConfig.get_config_dict.__func__  # type: ignore[attr-defined]

    @functools.wraps(original)
    def get_config_dict(cls: type, pretrained_model_name_or_path: Repo, **options: object) -> tuple[Keys, Keys]:
        keys = read(pretrained_model_name_or_path, options) if cls is PreTrainedConfig else None
        if keys is None:
            return original(cls, pretrained_model_name_or_path, **options)
        return keys, config_options(options)

    PreTrainedConfig.get_config_dict = classmethod(get_config_dict)  # type: ignore[assignment,method-assign]


def load_requested_adapter(model: PreTrainedModel, options: Mapping[str, object]) -> None:
    """An Auto class that was given an adapter's folder names it in `adapter_kwargs`. A state dict's load skips that."""
    settings: Keys = dict(options.get("adapter_kwargs") or {})  # type: ignore[call-overload]
    if (folder := settings.pop("_adapter_model_path", None)) is not None:
        model.load_adapter(folder, adapter_name=options.get("adapter_name"), adapter_kwargs=settings)
