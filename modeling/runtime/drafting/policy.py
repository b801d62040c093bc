"""How many tokens to draft: as many as give the most tokens for their cost, at the acceptance measured so far.

Costs are estimated from sizes and never timed. So a seeded call repeats, and all processes of a model decide alike.
"""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from ...compat.torch_modules import tensors
from ...layers.router import Router
from ...ops.access import MAX_VERIFIED
from ...ops.backends import has_kernels
from ...state.specs import slot_bytes
from ..layer_loop import roots
from ..resolved import ResolvedModel
from ..runner import ModelRunner
from ..watch import walk

MAX_DRAFTS = MAX_VERIFIED - 1
_COUNTS = (1, 3, 7)  # beside the caller's limit. Each count has graphs of its own
_MEMORY = 0.9  # what remains of a measurement after each round or step
_DOUBT = 0.5  # rejections that are added to those measured, so that one lucky draft does not start long rounds
_FIRST_PAUSE, _LONGEST_PAUSE = 4, 32  # steps between two trials, while drafting does not pay


class Machine(NamedTuple):
    """balance: the tokens whose arithmetic takes as long as reading the weights.

    layer: the bytes that could be read in the time that it takes to launch a layer.
    round: the steps that a pass over drafts costs with its commit, apart from the work of its further tokens.
    """

    balance: int
    layer: float
    round: float


# The first is fitted to steps and rounds on an H200. The others are estimates.
_GRAPHS, _EAGER_GPU, _CPU = Machine(250, 6e7, 1.3), Machine(250, 1e9, 2.0), Machine(16, 4e6, 1.6)


def machine_for(runner: ModelRunner, device: torch.device) -> Machine:
    if device.type in ("cpu", "meta"):
        return _CPU
    return (
        _GRAPHS
        if has_kernels(device) and runner.resolved.graphs.enabled and not runner.resolved.fallback_reason
        else _EAGER_GPU
    )


class Cost(NamedTuple):
    """The bytes of a pass: of the weights that all tokens read, of the routed experts, and of a sequence's states.

    share: of a layer's experts that one token reads.
    """

    dense: int
    experts: int
    share: float
    states: int
    layers: int

    @classmethod
    def of(cls, runner: ModelRunner, output: nn.Module) -> "Cost":
        resolved, model = runner.resolved, runner.model
        if model.peers is not None:  # the processes hold different shares of the bytes, but have to decide alike
            return cls(0, 0, 1.0, 0, len(model.blocks))
        if resolved not in _COSTS:
            modules = walk(roots(model))
            experts = _bytes(part for module in modules for name, part in module.named_children() if name == "experts")
            shares = (module.routing.top_k / len(module.weight) for module in modules if isinstance(module, Router))
            states = slot_bytes(resolved.specs, torch.bfloat16)
            _COSTS[resolved] = cls(
                _bytes(roots(model)) - experts, experts, next(shares, 1.0), states, len(model.blocks)
            )
        return _COSTS[resolved]._replace(dense=_COSTS[resolved].dense + _bytes([output]))

    def of_pass(self, rows: int, width: float, machine: Machine) -> float:
        tokens = rows * width
        read = self.dense + self.experts * (1 - (1 - self.share) ** tokens)
        arithmetic = (self.dense + self.experts * self.share) * tokens / machine.balance
        return read + arithmetic + rows * self.states + self.layers * machine.layer


_COSTS: weakref.WeakKeyDictionary[ResolvedModel, Cost] = weakref.WeakKeyDictionary()


def _bytes(modules: Iterable[nn.Module]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(walk(list(modules))))


class DraftPolicy:
    """`most` limits the drafts of a round. With `constant`, every round has that many."""

    def __init__(self, most: int, constant: bool, target: Cost, drafter: Cost | None, machine: Machine) -> None:
        self._most, self._constant = most, constant
        self._target, self._drafter, self._machine = target, drafter, machine
        self._prices: dict[int, dict[int, float]] = {}
        self._right, self._tried = 2.0, 2.0  # it begins as if two drafts had been right
        self._pause, self._waited = _FIRST_PAUSE, 0

    def can_gain(self, rows: int) -> bool:
        """Whether drafts that are all right would pay at this load."""
        return self._constant or self._best(rows, 1.0) > 0

    def drafts(self, rows: int) -> int:
        """The number of drafts for the next round. 0 stands for a plain step."""
        if self._constant:
            return self._most
        if not self.can_gain(rows):
            return 0
        count = self._best(rows, self._right / (self._tried + _DOUBT))
        if count:
            self._pause, self._waited = _FIRST_PAUSE, 0
        elif self._waited < self._pause:
            self._waited += 1
        else:  # the text may have become easier, which only a trial can tell
            self._pause, self._waited, count = min(2 * self._pause, _LONGEST_PAUSE), 0, min(_COUNTS)
        return count

    def record(self, drafted: int, accepted: list[int]) -> None:
        """A draft behind a rejected one was never tried."""
        if accepted:
            tried = sum(min(count + 1, drafted) for count in accepted)
            self._right = self._right * _MEMORY + sum(accepted) / len(accepted)
            self._tried = self._tried * _MEMORY + tried / len(accepted)
            if 2 * sum(accepted) > tried:  # a trial that went well is repeated at once
                self._waited = self._pause

    def _best(self, rows: int, rate: float) -> int:
        if rows not in self._prices:
            counts = (*(count for count in _COUNTS if count < self._most), self._most)
            self._prices[rows] = {0: 1.0, **{count: self._price(rows, count) for count in counts}}
        prices = self._prices[rows]
        return max(prices, key=lambda count: sum(rate**depth for depth in range(count + 1)) / prices[count])

    def _price(self, rows: int, count: int) -> float:
        """The cost of a round, in plain steps. Its commit reads and writes the states once more."""
        target, machine = self._target, self._machine
        step = target.of_pass(rows, 1, machine)
        price = target.of_pass(rows, count + 1, machine) + (machine.round - 1) * step + 2 * rows * target.states
        if self._drafter is not None:
            price += count * machine.round * self._drafter.of_pass(rows, count / 2 + 1, machine)
        return price / step
