"""Schedules the rows of a call to generate(), whose sequences the call's cache lends."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..state.cache_rows import CacheRows
from ..state.flat_batch import ForwardBatch
from ..state.journal import Call
from ..state.pool import StatePool
from ..state.sequence import Sequence
from .buckets import Pad, padded
from .engine import SchedulerOutput
from .request import Request
from .runner import ForwardOutput, ModelRunner


class LentCache(NamedTuple):
    """private: nobody sees the rows again. So those that have ended can leave, and a step too many does no harm.

    runner: returns the runner for the next pass.
    """

    rows: CacheRows
    private: bool
    runner: Callable[[], ModelRunner]

    def decode(self, tokens: Tensor) -> Tensor:
        """Reads a token into every row, and returns the logits (rows, vocabulary)."""
        rows, runner, count = self.rows, self.runner(), len(tokens)
        assert rows.pool is not None
        rows.interrupted = not isinstance(runner, ForwardRunner)
        output = runner.execute(ForwardBatch(rows.pool, rows.sequences, [1] * count, count), tokens)
        runner.commit(output)
        if rows.interrupted:
            rows.advance(Call(tokens[:, None], None))
        assert output.logits is not None
        return output.logits[:, 0]


class ForwardRunner(ModelRunner):
    """Decodes by calling the model itself, for a caller who has hooked, compiled or replaced its forward.

    forward: maps ids (rows, 1) to the logits, and the hidden states if they are wanted. It moves the cache on.
    """

    def __init__(self, forward: Callable[[Tensor], tuple[Tensor, list[Tensor]]], private: bool) -> None:
        self._forward, self._private = forward, private

    def runs_ahead(self, decoding: bool) -> bool:
        return self._private

    def execute(
        self, batch: ForwardBatch, inputs: Tensor, pad: Pad = padded, last: Tensor | None = None
    ) -> ForwardOutput:
        logits, states = self._forward(inputs.clamp(min=0)[:, None])
        return ForwardOutput(batch, states[-1] if states else logits[:, 0, :0], states[:-1], logits)


class FixedBatch:
    """Schedules every row that has not ended, and keeps the cache's account of what its rows have read."""

    def __init__(self, cache: LentCache, requests: list[Request]) -> None:
        assert cache.rows.pool is not None
        self.pool: StatePool = cache.rows.pool
        for index, (request, sequence) in enumerate(zip(requests, cache.rows.sequences)):
            request.index, request.sequence = index, sequence
        self.running, self._cache, self._requests = dict(enumerate(requests)), cache, requests
        self._in_cache = list(self.running)
        self._length, self._positions = cache.rows.sequences[0].length, cache.rows.positions

    def schedule(self) -> SchedulerOutput:
        indices = [index for index, r in self.running.items() if len(r.generated) + r.in_flight < r.max_tokens]
        if self._cache.private and indices and len(indices) < len(self._in_cache):
            rows = {index: row for row, index in enumerate(self._in_cache)}
            self._cache.rows.select([rows[index] for index in indices])
            self._in_cache = indices
        return SchedulerOutput(indices, [1] * len(indices), len(indices))

    def make_room(self, sequences: list[Sequence], counts: list[int]) -> bool:
        return True

    def update(self, output: SchedulerOutput) -> None:
        """Rows that anyone sees again go together, so the first says how many generated tokens all have read."""
        rows = self._cache.rows
        rows.interrupted = False
        noted, read = rows.positions - self._positions, rows.sequences[0].length - self._length
        if read > noted and not self._cache.private:
            rows.advance(Call(torch.tensor([r.generated[noted:read] for r in self._requests], device="cpu"), None))

    def remove(self, request: Request) -> None:
        del self.running[request.index]
