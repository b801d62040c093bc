"""CUDA graphs, and the other things that a decode loop needs to keep a GPU busy."""

import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .backends import say_once

MOST_GRAPHS, MOST_ROWS = 8, 512
_RETRY_AFTER = 64  # calls, when other threads did not let a capture begin


def graphs_enabled(device: torch.device) -> bool:
    if device.type != "cuda" or os.environ.get("HYBRIDLM_CUDA_GRAPHS") == "0":
        return False
    return not torch.cuda.is_current_stream_capturing()


class Turnstile:
    """Lets one thread capture while the other generating threads wait between two steps.

    A capture claims the device's random generator, so a thread that sampled meanwhile would fail.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: Counter[int] = Counter()
        self._waiting: set[int] = set()
        self._holder: int | None = None

    @contextmanager
    def generating(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._wait(me)
            self._inside[me] += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= Counter([me])
                self._changed.notify_all()

    def between_steps(self) -> None:
        if self._holder is not None:
            with self._changed:
                self._wait(threading.get_ident())

    @contextmanager
    def alone(self, patience: float = 0.25) -> Iterator[bool]:
        """Yields whether all others came to rest in time. One may be blocked for good, in a streamer for instance."""
        me = threading.get_ident()
        with self._changed:
            self._wait(me)
            self._holder = me
            quiet = self._changed.wait_for(lambda: set(self._inside) <= self._waiting | {me}, patience)
        try:
            yield quiet
        finally:
            with self._changed:
                self._holder = None
                self._changed.notify_all()

    def _wait(self, me: int) -> None:
        self._waiting.add(me)
        self._changed.notify_all()
        try:
            self._changed.wait_for(lambda: self._holder is None)
        finally:
            self._waiting.discard(me)


# On torch, so that the package and every export in a process share one.
TURNSTILE: Turnstile = vars(torch.cuda).setdefault("_hybridlm_turnstile", Turnstile())
_CAPTURE_STREAMS: dict[torch.device, torch.cuda.Stream] = {}  # one each, as cuBLAS keeps a workspace for every stream


class Graph:
    """A function of tensors, captured once and replayed on copies of its arguments. Capturing does not run it."""

    def __init__(self, function: Callable[..., Tensor], examples: Sequence[Tensor]) -> None:
        self.device = examples[0].device
        self._lock, self._graph = threading.Lock(), torch.cuda.CUDAGraph()
        self._stream = torch.cuda.current_stream(self.device)
        if self.device not in _CAPTURE_STREAMS:
            _CAPTURE_STREAMS[self.device] = torch.cuda.Stream(self.device)
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(self.device):
            self._inputs = [example.clone(memory_format=torch.contiguous_format) for example in examples]
            self._stream.synchronize()
            with torch.cuda.stream(_CAPTURE_STREAMS[self.device]):
                # Not torch.cuda.graph, which collects garbage and empties the allocator's cache first.
                pool = torch.cuda.graph_pool_handle()
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._output = function(*self._inputs)
                except BaseException:
                    self._abandon(pool)
                    raise
                self._graph.capture_end()

    def _abandon(self, pool: Any) -> None:
        """Ends a capture that failed. torch would leave its allocator and random generator believing it goes on."""
        try:
            self._graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
                torch._C._cuda_releasePool(self.device.index, pool)
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            self._inputs[0].zero_()
            trivial.capture_end()

    def __call__(self, *arguments: Tensor) -> Tensor:
        stream = torch.cuda.current_stream(self.device)
        with self._lock:
            if stream != self._stream:  # the buffers may still be in use on the last caller's stream
                stream.wait_stream(self._stream)
                self._stream = stream
            for buffer, argument in zip(self._inputs, arguments):
                buffer.copy_(argument)
            self._graph.replay()
            return self._output.clone()


class Graphs:
    """The most recently used graphs of some functions. A key stands for a function and its arguments' shapes."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.kept: OrderedDict[Hashable, Graph] = OrderedDict()
        self._lock, self._delay = threading.Lock(), 0

    def run(self, key: Hashable, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        if not (self.enabled and len(arguments[0]) <= MOST_ROWS and graphs_enabled(arguments[0].device)):
            return function(*arguments)
        TURNSTILE.between_steps()
        with self._lock:
            graph = self.kept.get(key)
            if graph is not None:
                self.kept.move_to_end(key)
        if graph is not None:
            return graph(*arguments)
        output = function(*arguments)  # the real call, which also compiles the kernels before the capture
        self._delay -= 1
        if self._delay <= 0:
            self._capture(key, function, arguments)
        return output

    def _capture(self, key: Hashable, function: Callable[..., Tensor], arguments: Sequence[Tensor]) -> None:
        with TURNSTILE.alone() as alone:
            self._delay = 0 if alone else _RETRY_AFTER
            if not alone or key in self.kept:
                return
            try:
                graph = Graph(function, arguments)
            except RuntimeError as error:
                self.enabled = False
                say_once(f"decoding runs without a CUDA graph, which is much slower. The capture failed: {error}")
                return
            with self._lock:
                self.kept[key] = graph
                while len(self.kept) > MOST_GRAPHS:
                    self.kept.popitem(last=False)


class Readback:
    """Brings a small tensor to the host without waiting for the work that is queued after it."""

    def __init__(self, like: Tensor) -> None:
        self._host = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self._arrived = torch.cuda.Event() if like.is_cuda else None

    def request(self, value: Tensor) -> None:
        self._host.copy_(value, non_blocking=value.is_cuda)
        if self._arrived is not None:
            self._arrived.record(torch.cuda.current_stream(value.device))

    def result(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.clone()
