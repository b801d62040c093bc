"""Small transfers between the host and a device that do not wait for the work queued there."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def staged(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """A host tensor of its own memory, which can be copied to `device` with `non_blocking`."""
    host = torch.from_numpy(np.array(values, dtype=dtype))
    return host.pin_memory() if device.type == "cuda" else host


def arrived(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return arrived(staged(values, device, dtype), device)


class Readback:
    """Brings a small tensor to the host without waiting for the work that is queued after it."""

    def __init__(self, like: Tensor) -> None:
        self._host = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self._arrived = torch.cuda.Event() if like.is_cuda else None

    @classmethod
    def of(cls, value: Tensor) -> "Readback":
        readback = cls(value)
        readback.request(value)
        return readback

    def request(self, value: Tensor) -> None:
        self._host.copy_(value, non_blocking=value.is_cuda)
        if self._arrived is not None:
            self._arrived.record(torch.cuda.current_stream(value.device))

    def result(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.clone()
