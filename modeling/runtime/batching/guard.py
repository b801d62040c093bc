"""Notices the changes to a model that make the states of running requests, and the snapshots, stale."""

import math
import time

import torch
from torch import Tensor, nn

from ...compat.torch_modules import any_observed, tensors, versions
from ...layers.experts import ExpertList
from ...ops.checksum.entry import checksums
from ..watch import Watch, is_foreign, walk

_WALK_PERIOD = 0.2  # seconds, at least
_WALK_SHARE = 0.02  # of the host's time, at most. Each adapter adds hundreds of modules


class Guard:
    """Records a model's modules, hooks and weights, so that a later change can be named.

    observed: the model has a hook or a part of the caller's own, whose effect can change without a trace.
    compared: when the weights' values were last read.
    """

    def __init__(self, model: nn.Module, compares_values: bool) -> None:
        outer = walk([model], into_experts=False)
        # Separate experts are too many to read at every pass, so there each layer's first stands for them all.
        self._roots = [model, *(next(module.children()) for module in outer if isinstance(module, ExpertList))]
        self._watch, self._watched = Watch(self._roots, into_experts=False), tensors(walk(self._roots, False))
        self._watched = [tensor for tensor in self._watched if not tensor.is_inference()]
        self._versions, self._model, self._misses, self._walked = versions(self._watched), model, -1, 0.0
        self._period = math.inf  # the quickest walk sets it, since any may be held up
        parts = walk([model])[1:]  # the model's own forward is not called
        self.observed, self.compared = any_observed(parts) or any(map(is_foreign, parts)), time.perf_counter()
        self._values = weight_checksums(model) if compares_values else None

    def change(self, misses: int, newest: float) -> str | None:
        """Names what has changed, as far as the host can tell quickly.

        A graph's replay follows changes in place and no others, and walking the modules takes as long as a small step.
        So they are walked only after one of `misses` passes that ran them, for a request made at `newest`, or when due.
        """
        now = time.perf_counter()
        if misses != self._misses or max(newest, now - self._period) > self._walked:
            self._misses, self._walked = misses, now
            if changed := self._watch.changed(self._roots):
                return changed
            self._period = max(_WALK_PERIOD, min(self._period, (time.perf_counter() - now) / _WALK_SHARE))
        return "a weight" if versions(self._watched) != self._versions else None

    def values_changed(self) -> bool:
        """A change through `.data` leaves no trace, so this reads every weight, which takes about as long as a step."""
        self.compared = time.perf_counter()
        return self._values is not None and weight_checksums(self._model) != self._values


def weight_checksums(model: nn.Module) -> list[int]:
    unique = {id(tensor): tensor for tensor in tensors(walk([model]))}
    return checksums([part for tensor in unique.values() for part in _storage(tensor)])


def _storage(tensor: Tensor) -> list[Tensor]:
    """Returns the plain tensors that hold a weight. One that is offloaded has none."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [inner for part in parts if isinstance(part, Tensor) for inner in _storage(part)]
    return [] if tensor.is_meta or not tensor.numel() else [torch.Tensor.as_subclass(tensor, Tensor)]
