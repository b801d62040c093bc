"""What a pass costs, in bytes that could be read meanwhile: estimated from sizes, and corrected by a clock."""

import math
import statistics
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from ...compat.torch_modules import tensors
from ...layers.router import Router
from ...ops.backends import has_kernels
from ...ops.numerics import power_of_two
from ...state.specs import KeyValueSpec, slot_bytes
from ..layer_loop import roots
from ..resolved import ResolvedModel
from ..runner import ModelRunner
from ..watch import walk

_GROUP = 8  # queries that a token has for each key, roughly
_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 9  # whose median is a measurement. It outvotes the two passes of a capture
# Passes after which an unused cost is measured again. It doubles each time, so one that a stall has spoilt soon goes.
_FIRST_LIFETIME, _LONGEST_LIFETIME = 128, 4096


class Load(NamedTuple):
    """rows: the requests that decode. context: all their tokens so far. prefill: the prompts' tokens beside them."""

    rows: int
    context: int = 0
    prefill: int = 0


class Machine(NamedTuple):
    """balance: the tokens whose arithmetic takes as long as reading the weights.

    layer: the bytes that could be read in the time that it takes to launch a layer.
    round: the steps that a pass over drafts costs with its commit, apart from the work of its further tokens.
    least_prefill: the fewest tokens of prompts beside which drafts are verified. No graph holds such a pass, so it has
        to be long enough to keep the device busy.
    """

    balance: int
    layer: float
    round: float
    least_prefill: float = 0


# The first is fitted to steps and rounds on an H200. The others are estimates.
GRAPHS, _EAGER_GPU, _CPU = Machine(250, 6e7, 1.3, 768), Machine(250, 1e9, 2.0), Machine(16, 4e6, 1.6)


def machine_for(runner: ModelRunner, device: torch.device, narrows: bool) -> Machine:
    """`narrows`: a prefill skips the model's later layers, which it could not beside drafts."""
    machine = _CPU
    if device.type not in ("cpu", "meta"):
        graphs = has_kernels(device) and runner.resolved.graphs.enabled and not runner.resolved.fallback_reason
        machine = GRAPHS if graphs else _EAGER_GPU
    return machine._replace(least_prefill=math.inf) if narrows else machine


class Cost(NamedTuple):
    """The bytes of a pass: of the weights that all tokens read, of the routed experts, and of a sequence's states.

    share: of a layer's experts that one token reads. entries: the keys and values of a token, outside windows.
    """

    dense: int
    experts: int
    share: float
    states: int
    layers: int
    entries: int = 0

    @classmethod
    def of(cls, runner: ModelRunner, output: nn.Module) -> "Cost":
        resolved, model = runner.resolved, runner.model
        if model.peers is not None:  # the processes hold different shares of the bytes, but have to decide alike
            return cls(0, 0, 1.0, 0, len(model.blocks))
        if resolved not in _COSTS:
            modules = walk(roots(model))
            experts = size_of(part for module in modules for name, part in module.named_children() if name == "experts")
            shares = (module.routing.top_k / len(module.weight) for module in modules if isinstance(module, Router))
            states, paged = slot_bytes(resolved.specs, torch.bfloat16), resolved.specs.values()
            whole = (spec for spec in paged if isinstance(spec, KeyValueSpec) and spec.window is None)
            entries = sum(spec.width * spec.dtype(torch.bfloat16).itemsize for spec in whole)
            _COSTS[resolved] = cls(
                size_of(roots(model)) - experts, experts, next(shares, 1.0), states, len(model.blocks), entries
            )
        return _COSTS[resolved]._replace(dense=_COSTS[resolved].dense + size_of([output]))

    def of_pass(self, load: Load, width: float, machine: Machine) -> float:
        tokens = load.rows * width + load.prefill
        read = self.dense + self.experts * (1 - (1 - self.share) ** tokens)
        arithmetic = (self.dense + self.experts * self.share) * tokens / machine.balance
        attention = self.entries * load.context * (1 + _GROUP * width / machine.balance)
        return read + arithmetic + attention + load.rows * self.states + self.layers * machine.layer

    def of_drafts(self, load: Load, count: int, machine: Machine) -> float:
        """A model drafts by a pass for each token."""
        return count * machine.round * self.of_pass(load, count / 2 + 1, machine)


class BlockCost(NamedTuple):
    """A block drafter makes one pass. `each` is what it reads beside that for every draft."""

    block: Cost
    each: int

    def of_drafts(self, load: Load, count: int, machine: Machine) -> float:
        return self.block.of_pass(load, count + 1, machine) + count * (self.each and self.each + machine.layer)


_COSTS: weakref.WeakKeyDictionary[ResolvedModel, Cost] = weakref.WeakKeyDictionary()


def size_of(modules: Iterable[nn.Module]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(walk(list(modules))))


class Timings:
    """The seconds that a unit of estimated cost has really taken, by the number of rows and of drafts.

    A sample is the time between the tokens of two like passes in a row, so it holds whatever the host adds too.
    """

    def __init__(self) -> None:
        self._samples: dict[tuple[int, int], deque[float]] = {}
        self._medians: dict[tuple[int, int], tuple[float, int]] = {}  # each with the pass at which it lapses
        self._lifetimes = defaultdict[tuple[int, int], int](lambda: _FIRST_LIFETIME)
        self._last: tuple[tuple[int, int] | None, float] = None, 0.0
        self._passes = 0

    def note(self, load: Load, count: int, estimate: float, now: float) -> None:
        """Is told of each pass when its tokens reach the host."""
        key = None if load.prefill else (power_of_two(load.rows), count)
        (before, then), self._last, self._passes = self._last, (key, now), self._passes + 1
        if key is not None and key == before:
            samples = self._samples.setdefault(key, deque(maxlen=_MOST_SAMPLES))
            samples.append((now - then) / estimate)
            if len(samples) >= _FEWEST_SAMPLES:
                self._medians[key] = statistics.median(samples), self._passes + self._lifetimes[key]

    def factor(self, rows: int, count: int) -> float | None:
        key = power_of_two(rows), count
        if key in self._medians and self._medians[key][1] < self._passes:
            del self._medians[key], self._samples[key]
            self._lifetimes[key] = min(2 * self._lifetimes[key], _LONGEST_LIFETIME)
        return self._medians[key][0] if key in self._medians else None
