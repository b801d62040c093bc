"""The one loop of generate(), continuous batching and drafting: schedule, execute, sample and commit.

It runs one pass ahead of the GPU. A forward is queued on the last pass's tokens while those are still on the device.
The host takes them in during that forward, and only then samples, so a token mask can depend on all earlier tokens.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers.generation.continuous_batching.requests import RequestStatus

from ..ops.sampling.settings import NO_TOKEN
from ..ops.transfer import Readback, upload
from ..state.flat_batch import BatchShape, ForwardBatch
from ..state.pool import StatePool
from ..state.sequence import Sequence
from .drafting.costs import Load
from .drafting.speculator import Speculator
from .request import Request
from .runner import ForwardOutput, ModelRunner
from .sampler import PendingOutput, Sampler, top_logprobs

NO_CHOICE = "No token could be chosen: the logits hold NaN or inf, or the settings allow no token."
_SCORED_LOGITS = 2**25  # a prompt's log-probabilities are computed from this many logits at a time


class SchedulerOutput(NamedTuple):
    """Says in plain numbers what a pass does: the request with indices[i] reads counts[i] tokens.

    The first `decodes` requests decode, and the others prefill. Their adapters have one turn.
    """

    indices: list[int]
    counts: list[int]
    decodes: int

    @property
    def only_decodes(self) -> bool:
        return 0 < self.decodes == len(self.indices)


class Schedule(Protocol):
    """Continuous batching's `Scheduler`, or the `FixedBatch` of a call to generate()."""

    pool: StatePool
    running: dict[int, Request]  # by index

    def schedule(self) -> SchedulerOutput: ...

    def make_room(self, sequences: list[Sequence], counts: list[int]) -> bool:
        """Whether the pages hold counts[i] more tokens of sequences[i]."""

    def update(self, output: SchedulerOutput) -> None:
        """Is told of a pass once the sequences have moved on by it."""

    def remove(self, request: Request) -> None:
        """Takes out a request that has ended."""


class Engine:
    """Steps the scheduled requests, on one thread at a time. A subclass supplies the runner and takes the tokens.

    runs_ahead: whether a pass may be queued before the tokens of the one before have arrived.
    """

    hidden_layers: tuple[int, ...] = ()
    verifies_in_turn = False  # callbacks see the positions of a round one by one, and the host waits for each

    def __init__(self, scheduler: Schedule, sampler: Sampler, speculator: Speculator | None, runs_ahead: bool) -> None:
        self.scheduler, self.sampler, self.speculator, self._runs_ahead = scheduler, sampler, speculator, runs_ahead
        self._pending: PendingOutput | None = None
        self._load, self._queued = Load(0), (Load(0), 0)  # of the next pass; of the pending one, with its drafts

    def runner(self, adapter: str | None) -> ModelRunner:
        raise NotImplementedError

    def turn(self, adapter: str | None) -> str | None:
        """Names the adapter in whose passes this one's requests run."""
        return adapter

    def adapted(self, runner: ModelRunner, requests: list[Request], tokens: int) -> tuple[ModelRunner, tuple[int, ...]]:
        """Takes the runner of a pass's turn. Returns the one that applies its adapters, and any numbers for those."""
        return runner, ()

    def pad(self, shape: BatchShape, kept: int = 1) -> BatchShape | None:
        raise NotImplementedError

    def report(self, requests: list[Request]) -> None:
        """Is told of the requests that have new tokens, or have ended."""
        raise NotImplementedError

    def observe(self, output: ForwardOutput) -> None:
        """Is shown each pass that yields tokens."""

    def end(self, request: Request, error: str | None = None, reason: str | None = None) -> None:
        request.end(error, reason)
        self.scheduler.remove(request)

    def step(self) -> None:
        """Queues a pass, takes in the tokens of the one before, and queues the choice of the next."""
        output, runner, count = self._schedule()
        if runner is None:
            return self.synchronize()
        requests, speculator = [self.scheduler.running[index] for index in output.indices], self.speculator
        decoding, tokens, drafts, host_drafts = requests[: output.decodes], self._inputs(requests, output), None, None
        if speculator is not None and count:
            anchors, prompts = tokens[: output.decodes], tokens[output.decodes :]
            drafts = speculator.propose(self.scheduler.running, decoding, count, anchors, self._tokens)
            drafts = self.adjust(drafts).to(tokens.device)
            host_drafts = Readback.of(drafts) if self.verifies_in_turn or any(r.token_mask for r in decoding) else None
            tokens = torch.cat([anchors[:, None], drafts], dim=1).flatten()
            tokens = torch.cat([tokens, prompts]) if len(prompts) else tokens
        tapped = None if speculator is None else speculator.layers
        kept = int(not (count or tapped is not None or any(r.is_scoring for r in requests[output.decodes :])))
        sequences = [request.state for request in requests]
        widths = [1 + count] * output.decodes + output.counts[output.decodes :] if count else output.counts
        (runner, adapters), layers = self.adapted(runner, requests, len(tokens)), tapped or self.hidden_layers
        batch = ForwardBatch(self.scheduler.pool, sequences, widths, output.decodes, kept, count > 0, layers, adapters)
        result = runner.execute(batch, tokens, lambda shape: self.pad(shape, kept))
        arrived = self._collect()
        self._queued, skipped = (self._load, count), _ended(requests)
        if drafts is None:
            self._commit(requests, result, tokens, runner)
        elif not output.only_decodes:
            result, prefilled = result.split()
            self._commit(requests[output.decodes :], prefilled, prompts, runner)
        self.scheduler.update(output)
        self.report(arrived)
        if result.logits is None or skipped.issuperset(range(output.decodes)):
            return
        self.observe(result)
        if speculator is None or drafts is None:
            return self.sample(decoding, result.logits)
        if self.verifies_in_turn and host_drafts is not None:
            chosen, counts = self._verify_in_turn(decoding, result.logits, host_drafts.result().tolist())
        else:
            self.sample(decoding, result.logits, drafts, host_drafts)
            assert self._pending is not None and self._pending.counts is not None
            chosen, counts = self._pending.tokens, self._pending.counts
        runner.commit_drafts(result, counts, skipped if self.verifies_in_turn else _ended(decoding))
        speculator.follow(decoding, chosen, result, counts)
        if self._pending is None:
            self.synchronize()

    def adjust(self, drafts: Tensor) -> Tensor:
        """Returns the drafts as the model is to read them."""
        return drafts

    def sample(
        self, requests: list[Request], logits: Tensor, drafts: Tensor | None = None, host_drafts: Readback | None = None
    ) -> None:
        self._pending = self.sampler(requests, logits, drafts, host_drafts)
        for request in requests:
            if not request.ended:
                request.in_flight, request.status = True, RequestStatus.DECODING

    def synchronize(self) -> None:
        """Takes in the tokens of the last pass."""
        arrived = self._collect()
        self.scheduler.update(SchedulerOutput([], [], 0))
        self.report(arrived)

    def _schedule(self) -> tuple[SchedulerOutput, ModelRunner | None, int]:
        """Returns the next pass, its runner unless it is empty, and its number of drafts."""
        scheduler, asked, count, runners = self.scheduler, None, 0, dict[str | None, ModelRunner]()
        if not self._runs_ahead and self._pending is not None:
            self.synchronize()
        while (output := scheduler.schedule()).indices:
            requests, pending = [scheduler.running[index] for index in output.indices], self._pending
            if (adapter := self.turn(requests[0].adapter)) not in runners:
                runners[adapter] = self.runner(adapter)  # this may walk the model, so it overlaps the last pass
            runner, unseen = runners[adapter], pending.tokens.shape[1] if pending else 0
            decoding = requests[: output.decodes]
            if self.speculator is None or not decoding:
                count = 0
            else:
                prefill = sum(output.counts[output.decodes :])
                self._load = Load(len(decoding), sum(request.state.length for request in decoding), prefill)
                if asked != output:  # it is asked once for a pass, even if that has to wait
                    useful = self.verifies_in_turn or not all(request.callbacks for request in decoding)
                    asked, count = output, self.speculator.policy.drafts(self._load) if useful else 0
            room = [unseen + count + 1] * output.decodes + output.counts[output.decodes :]
            if count and not scheduler.make_room([request.state for request in requests], room):
                count = 0
            # Only a round can follow a round whose counts the host lacks, and it is wasted behind the last token.
            follows = unseen == 1 or (count and any(request.room > unseen for request in decoding))
            if pending is None or (follows and runner.runs_ahead(output.only_decodes)):
                return output, runner, count
            self.synchronize()
        return output, None, 0

    def _inputs(self, requests: list[Request], output: SchedulerOutput) -> Tensor:
        if self._pending is not None and output.only_decodes and self._pending.requests == requests:
            return self._pending.following
        spans = [(request, len(request.tokens) + request.in_flight - 1, 1) for request in requests[: output.decodes]]
        prefills = zip(requests[output.decodes :], output.counts[output.decodes :])
        return self._tokens([*spans, *((r, r.state.length, count) for r, count in prefills)])

    def _tokens(self, spans: Iterable[tuple[Request, int, int]]) -> Tensor:
        """Returns `count` tokens from `start` on of each request, end to end. Its last one may still be in flight."""
        ids, places, rows, pending = list[int](), list[int](), list[int](), self._pending
        row_of = {} if pending is None else {request: row for row, request in enumerate(pending.requests)}
        for request, start, count in spans:
            ids += request.tokens[start : start + count]
            if start + count > len(request.tokens):
                places.append(len(ids))
                rows.append(row_of[request])
                ids.append(0)
        tokens, at, source = upload(ids + places + rows, self.sampler.device).split([len(ids), len(rows), len(rows)])
        return tokens.index_copy_(0, at, pending.following[source]) if pending is not None and rows else tokens

    def _collect(self) -> list[Request]:
        """Appends the pending tokens to their requests, and returns the requests that got some or have ended."""
        pending, self._pending = self._pending, None
        self.scheduler.pool.pending.synchronize()
        if pending is None:
            return []
        results = pending.results.result().tolist()
        width, now, arrived, accepted = pending.tokens.shape[1], time.perf_counter(), [], []
        values, tops = (part.result().tolist() for part in pending.logprobs) if pending.logprobs else ([], [])
        for row, (request, result) in enumerate(zip(pending.requests, results)):
            request.in_flight = False
            if request.ended:
                continue
            count = result[-1] if width > 1 else 1
            failed = result[count - 1] == NO_TOKEN  # only the last token of a run can end it
            if width > 1 and request.callbacks is None:
                accepted.append(count - 1)
            tokens = result[: count - failed]
            request.tokens += tokens
            request.generated += tokens
            if values and (top := request.params.logprobs) is not None:
                for place in range(row * width, row * width + len(tokens)):
                    request.logprobs.append(values[place][0])
                    request.top_logprobs.append(top_logprobs(values[place], tops[place], top))
            if request.timestamps is not None:
                request.timestamps += [now] * len(tokens)
            arrived.append(request)
            if result[width] == NO_TOKEN:
                self.end(request, NO_CHOICE if failed else None, "stop")
            elif len(request.generated) >= request.max_tokens:
                self.end(request, request.overflow, "length")
        if self.speculator is not None:
            self.speculator.policy.time(*self._queued, now)
            if width > 1:
                self.speculator.record(width - 1, accepted)
        return arrived

    def _verify_in_turn(
        self, requests: list[Request], logits: Tensor, drafts: list[list[int]]
    ) -> tuple[Tensor, Tensor]:
        """Samples position after position as plain steps would, while all rows agree. Returns tokens and counts."""
        before, width = [len(request.generated) for request in requests], logits.shape[1]
        for place in range(width):
            self.sample(requests, logits[:, place : place + 1])
            self.report(self._collect())
            agreed = [r.generated[-1] == row[place] for r, row in zip(requests, drafts) if not r.ended and row[place:]]
            if not (agreed and all(agreed)):
                break
        new = [request.generated[start:] for request, start in zip(requests, before)]
        table = upload([[*tokens, *[0] * (width - len(tokens)), len(tokens)] for tokens in new], self.sampler.device)
        assert self.speculator is not None
        self.speculator.record(width - 1, [place])
        return table[:, :-1], table[:, -1].contiguous()

    def _commit(self, requests: list[Request], result: ForwardOutput, tokens: Tensor, runner: ModelRunner) -> None:
        """Commits a pass without drafts, gives its states to a drafter, and scores the prompts that ask for it."""
        batch, end, skipped = result.batch, result.batch.decodes, _ended(requests)
        runner.commit(result, skipped)
        if self.speculator is not None and self.speculator.layers is not None:
            self.speculator.note(result, tokens, skipped)
        for request, count, sequence in zip(requests[end:], batch.counts[end:], batch.sequences[end:]):
            end, length = end + count, sequence.length
            while request.is_scoring and request.scored <= length:
                assert runner.ends is not None and request.prompt_logprobs is not None
                most = max(1, _SCORED_LOGITS // runner.ends.vocabulary)
                targets = request.prompt[request.scored : min(length + 1, request.scored + most)]
                hidden = result.hidden[end - length + request.scored - 1 :][None, : len(targets)]
                logits = runner.ends.logits(hidden)[0]
                values, tops = self.sampler.logprobs(logits, upload(targets, logits.device), request.prompt_logprobs)
                request.prompt_scores.append((Readback.of(values), Readback.of(tops)))
                request.scored += len(targets)


def _ended(requests: list[Request]) -> set[int]:
    return {row for row, request in enumerate(requests) if request.ended}
