"""generate()'s loop for greedy search and sampling, a step ahead of the GPU so that the GPU never waits for it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, EosTokenCriteria, MaxLengthCriteria

from ..ops.numerics import power_of_two
from ..ops.transfer import Readback, upload
from ..state.cache_rows import CacheRows
from ..state.journal import Call
from .buckets import padded
from .runner import ModelRunner
from .sampling import token_chooser
from .stepper import Stepper

_FEWEST_ROWS = 16
Stop = Callable[[Tensor, tuple[Tensor, ...] | None], Tensor]  # from the ids and scores so far to the rows that end


@dataclass
class Decoded:
    sequences: Tensor
    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None


@dataclass
class Steps:
    """The two ways from each row's next token to its logits.

    private: nobody sees the rows again. So those that have ended can be dropped, and a step too many does no harm.
    forward: calls the model. stepper: returns a shorter way, if nobody could tell the difference.
    """

    rows: CacheRows
    private: bool
    forward: Callable[[Tensor], Tensor]
    stepper: Callable[[], Stepper | None]

    def __call__(
        self, tokens: Tensor, stepper: Stepper | None, skip: Tensor | None = None, least_rows: int = 0
    ) -> Tensor:
        """Only a stepper reads `skip`, and takes the graph of at least `least_rows`."""
        rows = self.rows
        if stepper is None or rows.pool is None:
            return self.forward(tokens)
        if rows.snapshot_due(1, 1) is not None:
            rows.snapshot(rows.positions)
        rows.interrupted = True
        logits = stepper(rows.pool, rows.sequences, tokens, skip, functools.partial(padded, least_rows=least_rows))
        rows.advance(Call(tokens[:, None], None))
        return logits


@dataclass
class Loop:
    """With a stepper, each step starts before the host knows whether the last token ended the text.

    If it did, the device skips the step.
    """

    steps: Steps
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    pad: Tensor | None
    streamer: BaseStreamer | None
    _live: list[int] = field(default_factory=list, init=False)
    _live_on_device: Tensor | None = field(default=None, init=False)

    def begin(self, ids: Tensor) -> tuple[Decoded, Tensor | None]:
        """The output before the first token, and what fills a row after its end, if anything does."""
        config, has_ends = self.config, any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        kept = (config.return_dict_in_generate and on for on in (config.output_scores, config.output_logits))
        return Decoded(ids, *(() if on else None for on in kept)), self.pad if len(ids) > 1 and has_ends else None

    def run(self, ids: Tensor, logits: Tensor) -> Decoded:
        """`logits` (rows, vocabulary) follow `ids`."""
        config, criteria, streamer, rows = self.config, self.criteria, self.streamer, self.steps.rows
        out, fill = self.begin(ids)
        stops = early_stops(criteria, max(logits.shape[-1], (config.pad_token_id or 0) + 1), ids.device)
        choose = token_chooser(self.processors, config.do_sample, keep_scores=out.scores is not None)
        only_compared = not (self.processors or config.do_sample) and out.scores is None and out.logits is None
        done = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        ended, chosen, last_length = Readback(done), Readback(ids.new_empty(len(ids))), criteria.max_length
        self._live, overrun = list(range(len(ids))), self.steps.private and logits.is_cuda
        while True:
            logits = logits.to(ids.device) if only_compared else logits.to(ids.device, torch.float32, copy=True)
            tokens, scores = choose(out.sequences, logits)
            if out.scores is not None:
                out.scores += (scores,)
            if out.logits is not None:
                out.logits += (logits,)
            if fill is not None:
                tokens = torch.where(done, fill, tokens)
            out.sequences = torch.cat([out.sequences, tokens[:, None]], dim=1)
            full = last_length is not None and out.sequences.shape[1] >= last_length
            for stop in stops:
                done = done | stop(out.sequences, out.scores)
            ended.request(done)
            if streamer is not None:
                chosen.request(tokens)
            before, stepper = [sequence.progress for sequence in rows.sequences], None if full else self.steps.stepper()
            ahead = not full and (overrun or stepper is not None)
            if ahead:
                skip = None if self.steps.private or not stops else done[0] if len(ids) == 1 else done.all()
                logits = self._step(tokens, stepper, skip, logits)
            flags = ended.result().tolist()
            if ahead and all(flags):
                ModelRunner.retract(rows.sequences, before)
                rows.retract()
            if streamer is not None:
                streamer.put(chosen.result())
            if full or all(flags):
                break
            if fill is not None and self.steps.private:
                self._drop(flags, ids.device)
            if not ahead:
                logits = self._step(tokens, None, None, logits)
        if streamer is not None:
            streamer.end()
        return out

    def _step(self, tokens: Tensor, stepper: Stepper | None, skip: Tensor | None, like: Tensor) -> Tensor:
        if (live := self._live_on_device) is None:
            return self.steps(tokens, stepper, skip)
        # A graph for each number of rows would cost more to capture than it saves.
        least_rows = min(len(tokens), max(_FEWEST_ROWS, power_of_two(len(live))))
        return torch.zeros_like(like).index_copy_(0, live, self.steps(tokens[live], stepper, skip, least_rows).to(like))

    def _drop(self, ended: list[bool], device: torch.device) -> None:
        places = [place for place, row in enumerate(self._live) if not ended[row]]
        if len(places) < len(self._live):
            self.steps.rows.select(places)
            self._live = [self._live[place] for place in places]
            self._live_on_device = upload(self._live, device)


def early_stops(criteria: StoppingCriteriaList, vocabulary: int, device: torch.device) -> list[Stop]:
    """The criteria that can end a text before its greatest length, each in as few kernels as possible."""
    if type(criteria) is not StoppingCriteriaList:
        return [criteria]

    def by_table(ends: Tensor) -> Stop:
        is_end = torch.isin(torch.arange(vocabulary, device=device), ends.to(device))
        return lambda ids, _: is_end.index_select(0, ids[:, -1])

    early = [criterion for criterion in criteria if type(criterion) is not MaxLengthCriteria]
    return [by_table(stop.eos_token_id) if type(stop) is EosTokenCriteria else stop for stop in early]
