"""How many tokens to draft: as many as give the most tokens for their cost, at the acceptance measured so far."""

import statistics
from itertools import accumulate
from operator import mul

from ...ops.access import MAX_VERIFIED
from .costs import BlockCost, Cost, Load, Machine, Timings

MAX_DRAFTS = MAX_VERIFIED - 1
_COUNTS = (1, 3, 7)  # beside the caller's limit. Each count has graphs of its own
# What remains of a measured acceptance after each round. The first draft's is short, since it says when to stop.
_FIRST_MEMORY, _LATER_MEMORY = 0.9, 0.97
_DOUBT = 0.5  # rejections that are added to those measured, so that one lucky draft does not start long rounds
_LIKENESS = 1.0  # trials at the rate of the draft before, which are added to those of a later one
_FIRST_PAUSE, _LONGEST_PAUSE = 4, 32  # steps between two trials, while drafting does not pay
_SURPRISE = 0.3  # a trial that is right this much more often than expected is repeated at once
_WORTH_TIMING = 0.8  # of the best gain: a count that promises this much is timed too, and so is a plain step


class DraftPolicy:
    """`most` limits the drafts of a round. With `constant`, every round has that many.

    timings: corrects the estimated costs. Without it no decision depends on a clock, so a seeded call repeats, and
        all processes of a model decide alike.
    """

    def __init__(
        self, most: int, constant: bool, target: Cost, drafter: Cost | BlockCost | None, machine: Machine,
        timings: Timings | None = None,
    ) -> None:  # fmt: skip
        self._most, self._constant = most, constant
        self.counts = (most,) if constant else (*(count for count in _COUNTS if count < most), most)
        self._target, self._drafter, self._machine, self._timings = target, drafter, machine, timings
        self._right, self._tried = ([2.0] + [0.0] * (most - 1) for _ in range(2))  # as if two first drafts were right
        self._pause, self._waited = _FIRST_PAUSE, 0

    def can_gain(self, load: Load) -> bool:
        """Whether drafts that are all right would pay at this load."""
        return self._constant or self._best(load, [1.0] * self._most) > 0

    def drafts(self, load: Load) -> int:
        """The number of drafts for the next pass. 0 stands for a plain step."""
        if 0 < load.prefill < self._machine.least_prefill:
            return 0
        if self._constant:
            return self._most
        if count := self._best(load, self._rates()):
            self._pause, self._waited = _FIRST_PAUSE, 0
        elif self._waited < self._pause:
            self._waited += 1
        elif self.can_gain(load):  # the text may have become easier, which only a trial can tell
            self._pause, self._waited, count = min(2 * self._pause, _LONGEST_PAUSE), 0, min(_COUNTS)
        return count

    def record(self, drafted: int, accepted: list[int]) -> None:
        """A draft behind a rejected one was never tried."""
        if not accepted:
            return
        reached = [sum(count >= depth for count in accepted) / len(accepted) for depth in range(drafted + 1)]
        if reached[1] > self._rates()[0] + _SURPRISE:
            self._waited = self._pause
        for depth in range(self._most):
            memory = _LATER_MEMORY if depth else _FIRST_MEMORY
            tried, right = reached[depth : depth + 2] if depth < drafted else (0.0, 0.0)
            self._tried[depth] = self._tried[depth] * memory + tried
            self._right[depth] = self._right[depth] * memory + right

    def time(self, load: Load, count: int, now: float) -> None:
        """Is told of each pass when its tokens reach the host."""
        if self._timings is not None:
            self._timings.note(load, count, self._estimate(load, count), now)

    def _rates(self) -> list[float]:
        """The chance of each draft to be right, if those before it are."""
        rates = [self._right[0] / (self._tried[0] + _DOUBT)]
        for right, tried in zip(self._right[1:], self._tried[1:]):
            rates.append((right + _LIKENESS * rates[-1]) / (tried + _LIKENESS))
        return rates

    def _best(self, load: Load, rates: list[float]) -> int:
        counts, alone = (0, *self.counts), load._replace(prefill=0)
        tokens = list(accumulate(accumulate(rates, mul, initial=1.0)))  # that a round is expected to give, by count
        factors = {n: factor for n in counts if self._timings and (factor := self._timings.factor(load.rows, n))}
        usual = statistics.median(factors.values()) if factors else 1.0
        gains = {n: tokens[n] / (self._estimate(alone, n) * factors.get(n, usual) / usual) for n in counts}
        best = max(counts, key=gains.__getitem__)
        if load.prefill:  # the prompts pay for the weights, so a draft has to be worth only what it adds
            return max(counts, key=lambda n: tokens[n] - gains[best] * self._estimate(load, n))
        if self._timings is not None and best in factors:
            worth = (n for n in counts if n not in factors and (not n or gains[n] > _WORTH_TIMING * gains[best]))
            return next(worth, best)
        return best

    def _estimate(self, load: Load, count: int) -> float:
        """A round's commit reads and writes the states once more."""
        target, machine, alone = self._target, self._machine, load._replace(prefill=0)
        cost = target.of_pass(load, count + 1, machine)
        if count:
            cost += (machine.round - 1) * target.of_pass(Load(load.rows), 1, machine) + 2 * load.rows * target.states
            cost += 0 if self._drafter is None else self._drafter.of_drafts(alone, count, machine)
        return cost
