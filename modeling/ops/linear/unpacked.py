"""Keeps quantised weights unpacked where no kernel reads them, since on a CPU unpacking takes most of a step."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..backends import NUMBA, fallback_reason, say_once
from ..memory import free_bytes
from .dequantise import dequantise
from .weight import Weight

_SUMMED = 2048  # the bytes that each sum of a fingerprint covers


@dataclass
class _Kept:
    """Each matrix with its weight's fingerprint, by the place of its codes. It goes when their storage does."""

    matrices: dict[Hashable, tuple[list[bytes], Tensor]] = field(default_factory=dict)
    nbytes: int = 0

    def drop(self, key: Hashable) -> None:
        if found := self.matrices.pop(key, None):
            self.nbytes -= found[1].nbytes


_KEPT = _Kept()


def unpacked_once(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Returns what `dequantise` does. The kept matrices take at most half of the memory that is free without them."""
    key = weight.data.data_ptr(), weight.format.name, weight.N, weight.K
    fingerprint = [part for tensor in (weight.data, *weight.scales) for part in _fingerprint(tensor)]
    if (found := _KEPT.matrices.get(key)) and found[0] == fingerprint and found[1].dtype == dtype:
        return found[1]
    _KEPT.drop(key)
    obstacle = _why_not_kept(weight.N * weight.K * dtype.itemsize)
    remedy = f" For kernels that read them packed: {NUMBA.install}" if fallback_reason(NUMBA) else ""
    if obstacle:
        say_once(f"quantised weights are unpacked at every use, which is much slower, since {obstacle}.{remedy}")
        return dequantise(weight, dtype)
    say_once(f"no CPU kernel reads these quantised weights, so unpacked copies stay in memory beside them.{remedy}")
    matrix = dequantise(weight, dtype).contiguous()
    if not found:
        weakref.finalize(weight.data.untyped_storage(), _KEPT.drop, key)
    _KEPT.matrices[key] = fingerprint, matrix
    _KEPT.nbytes += matrix.nbytes
    return matrix


def _why_not_kept(nbytes: int) -> str | None:
    try:
        free = free_bytes(torch.device("cpu"))
    except ImportError:
        return "the free memory is unknown (pip install psutil)"
    return None if _KEPT.nbytes + nbytes <= free - nbytes else "too little memory is free to keep them"


def _fingerprint(tensor: Tensor) -> tuple[bytes, bytes]:
    """Sums the bytes at the speed of memory. torch's own count of changes misses those through `.data`."""
    raw = tensor.detach().reshape(-1).view(torch.uint8).numpy()
    whole = len(raw) - len(raw) % _SUMMED
    words = torch.from_numpy(raw[:whole].view(np.int64).reshape(-1, _SUMMED // 8))
    return words.sum(1).numpy().tobytes(), raw[whole:].tobytes()
