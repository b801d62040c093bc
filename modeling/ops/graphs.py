"""Captures and replays CUDA graphs."""

import functools
import gc
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..compat.torch_cuda import one_per_process, release_capture_pool

Result = TypeVar("Result", Tensor, list[Tensor])
_PATIENCE = 0.25  # seconds that a capture waits for the other threads


def graphs_turned_off() -> bool:
    return os.environ.get("HYBRIDLM_CUDA_GRAPHS") == "0"


def graphs_enabled(device: torch.device) -> bool:
    return device.type == "cuda" and not graphs_turned_off() and not torch.cuda.is_current_stream_capturing()


class CaptureLock:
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
    def alone(self) -> Iterator[bool]:
        """Yields whether all others came to rest in time. One may be blocked for good, in a streamer for instance."""
        me = threading.get_ident()
        with self._changed:
            self._wait(me)
            self._holder = me
            quiet = self._changed.wait_for(lambda: set(self._inside) <= self._waiting | {me}, _PATIENCE)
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


CAPTURE_LOCK = one_per_process("turnstile", CaptureLock())  # exports of every version share it by this name


@functools.cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """The streams of a capture and of its branch. They are kept, as cuBLAS has a workspace for every stream."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


def can_branch(x: Tensor) -> bool:
    """Whether a `Graph` is being captured. Outside one, a second stream would cost the host more than it saves."""
    if torch.compiler.is_compiling() or not x.is_cuda or not torch.cuda.is_current_stream_capturing():
        return False
    return torch.cuda.current_stream() == _streams(x.device)[0]


def side_by_side(main: Callable[[], Tensor], branch: Callable[[], Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """Captures two functions so that they run at the same time. Neither may write what the other reads."""
    own, other = _streams(like.device)
    other.wait_stream(own)
    try:
        with torch.cuda.stream(other):
            second = branch()
        return main(), second
    finally:
        own.wait_stream(other)


class GraphPool:
    """The working memory that some graphs share. Only one of them runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle, self._lock = device, torch.cuda.graph_pool_handle(), threading.Lock()
        self._stream = torch.cuda.current_stream(device)

    @contextmanager
    def using(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self.device)
        with self._lock:
            if stream != self._stream:  # the memory may still be in use on the last caller's stream
                stream.wait_stream(self._stream)
                self._stream = stream
            yield


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector could free another model's graphs, which CUDA forbids during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Graph(Generic[Result]):
    """A function of tensors, captured once and replayed on copies of its arguments. Capturing does not run it."""

    def __init__(self, function: Callable[..., Result], examples: Sequence[Tensor], pool: GraphPool) -> None:
        self._pool, self._graph, device = pool, torch.cuda.CUDAGraph(), pool.device
        stream = _streams(device)[0]
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device):
            self._inputs = [torch.zeros(example.shape, dtype=example.dtype, device=device) for example in examples]
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream), _without_collection():
                torch.cuda.current_blas_handle()  # a thread's first product creates it, which a capture forbids
                # Not torch.cuda.graph, which waits for the device, collects garbage and empties the allocator's cache.
                self._graph.capture_begin(pool.handle, capture_error_mode="thread_local")
                try:
                    self._output: Result = function(*self._inputs)
                    self._graph.capture_end()
                except BaseException:
                    self._abandon()
                    raise
            torch.cuda.current_stream(device).wait_stream(stream)

    def _abandon(self) -> None:
        """Ends a capture that failed. torch would leave its allocator and random generator believing it goes on."""
        try:
            self._graph.capture_end()
        except RuntimeError:
            release_capture_pool(self._pool.device, self._pool.handle)
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            self._inputs[0].zero_()
            trivial.capture_end()

    def __call__(self, *arguments: Tensor) -> Result:
        with self._pool.using():
            for buffer, argument in zip(self._inputs, arguments):
                buffer.copy_(argument, non_blocking=True)
            self._graph.replay()
            output = self._output
            return [tensor.clone() for tensor in output] if isinstance(output, list) else output.clone()
