"""Keeps the inputs of checkpoints in host memory. The copies run on a stream of their own, beside the layers' work."""

import functools
import weakref
from collections import deque
from typing import ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

# A tensor's memory is not free until its copy is done, so the host may queue only this many checkpoints' copies.
_MAX_QUEUED = 2


class CopyStream:
    """Copies between one GPU and pinned memory. A copy begins when the work that was queued before it is done."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._queued = device, torch.cuda.Stream(device), deque[torch.cuda.Event]()

    def to_host(self, tensor: Tensor) -> Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._copy(host, tensor, tensor)
        return host

    def to_device(self, host: Tensor) -> Tensor:
        """The result may be read after `wait_for` a later `mark`."""
        tensor = torch.empty(host.shape, dtype=host.dtype, device=self._device)
        self._copy(tensor, host, tensor)
        return tensor

    def mark(self) -> torch.cuda.Event:
        """Ends one checkpoint's copies."""
        self._queued.append(event := self._stream.record_event())
        if len(self._queued) > _MAX_QUEUED:
            self._queued.popleft().synchronize()
        return event

    def wait_for(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)

    def _copy(self, target: Tensor, source: Tensor, on_device: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        on_device.record_stream(self._stream)


@functools.cache
def copy_stream(device: torch.device) -> CopyStream | None:
    return CopyStream(device) if device.type == "cuda" else None


class _Inputs:
    """One checkpoint's inputs on the host. The backward pass fetches them while it works on the checkpoint after."""

    latest: ClassVar["weakref.ref[_Inputs] | None"] = None

    def __init__(self, stream: CopyStream) -> None:
        self.stream, self.hosts = stream, list[Tensor]()
        self._fetched: dict[int, Tensor] = {}
        self._before, _Inputs.latest = _Inputs.latest, weakref.ref(self)

    def fetch(self) -> None:
        if not self._fetched:
            self._fetched = dict(enumerate(map(self.stream.to_device, self.hosts)))
            self._arrived = self.stream.mark()

    def take(self, index: int) -> Tensor:
        if index not in self._fetched:  # it is the last checkpoint, or the graph was retained
            self._fetched.clear()
            self.fetch()
        if self._before is not None and (before := self._before()) is not None:
            before.fetch()
        self.stream.wait_for(self._arrived)
        return self._fetched.pop(index)


def offloading(device: torch.device) -> saved_tensors_hooks | None:
    """Returns a context for one checkpoint whose inputs are on `device`, or None if that is the host itself."""
    if (stream := copy_stream(device)) is None:
        return None
    stream.mark()
    inputs = _Inputs(stream)

    def pack(tensor: Tensor) -> Tensor | int:
        if tensor.device != device or not tensor.numel():
            return tensor
        inputs.hosts.append(stream.to_host(tensor.detach()))
        return len(inputs.hosts) - 1

    return saved_tensors_hooks(pack, lambda packed: packed if isinstance(packed, Tensor) else inputs.take(packed))
