"""Reads a GGUF file's tensors into memory of their own. A mapping would change with the file."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...compat.gguf import TensorEntry
from ...ops.linear.formats import gguf_values
from ..files import CheckpointError

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_AT_ONCE = 2**21  # values are converted this many at a time, to bound the float32 memory


def read_bytes(entry: TensorEntry) -> Tensor:
    """Returns uint8 of the tensor's shape, in which the last axis is the bytes of a row."""
    data = torch.empty(entry.nbytes, dtype=torch.uint8, device="cpu")
    with entry.path.open("rb") as file:
        file.seek(entry.offset)
        if file.readinto(data.numpy().data) != entry.nbytes:
            raise CheckpointError(f"{entry.path} is cut short. Download or copy it again.")
    return data.view(*entry.shape[:-1], -1)


def rows_of(entry: TensorEntry, start: int, count: int) -> TensorEntry:
    """Returns these rows as a matrix. All leading axes count as rows."""
    size = entry.nbytes // math.prod(entry.shape[:-1])
    return entry._replace(offset=entry.offset + start * size, nbytes=count * size, shape=(count, entry.shape[-1]))


def read_values(entry: TensorEntry, dtype: torch.dtype) -> Tensor:
    if FLOATS.get(entry.kind) == dtype:
        return read_bytes(entry).view(dtype)
    rows, step = math.prod(entry.shape[:-1]), max(_AT_ONCE // entry.shape[-1], 1)
    values = torch.empty(rows, entry.shape[-1], dtype=dtype, device="cpu")
    for start in range(0, rows, step):
        data = read_bytes(rows_of(entry, start, min(step, rows - start)))
        try:
            part = data.view(FLOATS[entry.kind]) if entry.kind in FLOATS else gguf_values(entry.kind, data)
        except NotImplementedError:
            raise CheckpointError(
                f"{entry.path} has {entry.kind} weights, which the gguf package cannot unpack. Use another type, such "
                "as Q4_K_M."
            ) from None
        values[start : start + step] = part
    return values.view(entry.shape)


@dataclass
class SharedBytes:
    """The bytes of a stack of experts, which are read once for all of them."""

    entry: TensorEntry
    _data: Tensor | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def expert(self, index: int) -> Tensor:
        with self._lock:  # transformers reads in several threads
            if self._data is None:
                self._data = read_bytes(self.entry)
        return self._data[index]


@dataclass(frozen=True)
class HubTensor:
    """One of the hub's tensors, as a GGUF file holds it.

    name, kind: of the file's tensor.
    values: reads it. A tensor that the file holds in float32 stays so, whatever dtype is asked for.
    codes: reads its rows as they are stored, in the hub's order. It is None if they cannot stay packed.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    values: Callable[[torch.dtype], Tensor]
    codes: Callable[[], Tensor] | None = None
