"""When a call becomes a CUDA graph, or on a CPU a tape, and how long that is kept."""

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.distributed import before_shutdown
from ..ops.backends import has_cpu_kernels, say_once
from ..ops.graphs import CAPTURE_LOCK, Graph, GraphPool, Result, graphs_enabled, graphs_turned_off
from ..ops.transfer import arrived

Replay = Callable[..., Any]  # a Graph, or a Tape
_RETRY_AFTER = 64  # calls, when other threads did not let a capture begin
_REMEMBERED = 1024  # keys that have run once


class Graphs:
    """The `most` recently used graphs of some functions. A key stands for a function and its arguments' shapes.

    A key is captured when it comes a second time, so a call that is never repeated pays nothing.
    The graphs of a device share their working memory, which is thus about that of the largest.
    With `in_step`, a failed capture leaves `enabled` alone, since other processes go on padding their passes.
    Such graphs hold collectives, and are released before a process group shuts down, or NCCL would wait for ever.
    """

    def __init__(self, most: int, enabled: bool = True, in_step: bool = False) -> None:
        self.most, self.enabled, self._in_step = most, enabled, in_step
        self.kept: OrderedDict[Hashable, Replay] = OrderedDict()
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._pools: dict[torch.device, GraphPool] = {}
        self._lock, self._delay = threading.Lock(), 0
        self.misses = 0  # the calls in which the function itself ran, or was captured
        if in_step:
            _IN_STEP.add(self)
            before_shutdown(_release_in_step)

    def release(self) -> None:
        with self._lock:
            self.kept.clear()
            self._seen.clear()
            self._pools.clear()

    def run(self, key: Hashable, function: Callable[..., Result], *arguments: Tensor) -> Result:
        """The first argument lies on the device. The others may be staged on the host. A key of None gets no graph."""
        device = arguments[0].device
        if key is not None and self.enabled and (graphs_enabled(device) or self._tapes_enabled(device)):
            CAPTURE_LOCK.between_steps()
            with self._lock:
                graph, again = self.kept.get(key), key in self._seen
                _use(self._seen if graph is None else self.kept, key, _REMEMBERED)
            self.misses += graph is None
            if graph is None and again:
                graph = self._capture(key, function, arguments)
            if graph is not None:
                return graph(*arguments)
        self.misses += 1
        return function(*(arrived(argument, device) for argument in arguments))

    def _capture(self, key: Hashable, function: Callable[..., Result], arguments: Sequence[Tensor]) -> Replay | None:
        self._delay -= 1
        if self._delay > 0:
            return None
        device = arguments[0].device
        if not graphs_enabled(device):
            return self._record(key, function, arguments)
        with CAPTURE_LOCK.alone() as alone:
            self._delay = 0 if alone else _RETRY_AFTER
            if not alone or key in self.kept:
                return self.kept.get(key)
            if device not in self._pools:
                self._pools[device] = GraphPool(device)
            try:
                graph = Graph(function, arguments, self._pools[device])
            except RuntimeError as error:
                self.enabled, self._delay = self._in_step, sys.maxsize
                say_once(f"inference runs without CUDA graphs, which is much slower. A capture failed: {error}")
                return None
            return self._keep(key, graph)

    def _record(self, key: Hashable, function: Callable[..., Result], arguments: Sequence[Tensor]) -> Replay | None:
        """A pass with a part that no CPU kernel serves is not much slower without a tape, so that is not reported."""
        from ..ops.simd.tape import NeedsValues, Tape

        try:
            return self._keep(key, Tape(function, arguments))
        except NeedsValues:
            self._delay = sys.maxsize
            return None

    def _tapes_enabled(self, device: torch.device) -> bool:
        """A tape cannot replay a collective."""
        return device.type == "cpu" and has_cpu_kernels() and not (graphs_turned_off() or self._in_step)

    def _keep(self, key: Hashable, graph: Replay) -> Replay:
        with self._lock:
            self.kept[key] = graph
            _use(self.kept, key, self.most)
        return graph


_IN_STEP = weakref.WeakSet[Graphs]()


def _release_in_step() -> None:
    for graphs in list(_IN_STEP):
        graphs.release()


def _use(entries: OrderedDict, key: Hashable, most: int) -> None:
    """Makes `key` the most recently used, and drops the least recently used beyond `most`."""
    entries.setdefault(key)
    entries.move_to_end(key)
    while len(entries) > most:
        entries.popitem(last=False)
