"""Rounds of drafts for the requests that decode. A plain pass costs the drafter nothing until it catches up."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.transfer import Readback, upload
from ...state.flat_batch import BatchShape
from ...state.sequence import Sequence
from ..buckets import Pad, padded
from ..drafting.method import Method
from ..drafting.verifier import Verifier
from ..runner import ModelRunner
from ..stepper import LanguageModel
from .request import Request
from .sampler import Sampler
from .scheduler import Scheduler, SchedulerOutput

_MOST_UNREAD = 8192  # hidden states that wait for a drafting head


class Verified(NamedTuple):
    """A pass over the requests' last tokens and drafts, which has changed no state yet."""

    requests: list[Request]
    drafts: Tensor
    hidden: Tensor
    logits: Tensor


class Round(NamedTuple):
    """On their way to the host: request i emits the first counts[i] of tokens[i], which has `drafted` + 1 columns."""

    requests: list[Request]
    drafted: int
    tokens: Readback
    counts: Readback
    logprobs: Readback | None


class Drafting:
    """The drafter's seats are the scheduler's. `pad` gives the bucket of a pass of steps."""

    def __init__(
        self,
        model: LanguageModel,
        method: Method,
        scheduler: Scheduler,
        sampler: Sampler,
        device: torch.device,
        pad: Pad,
    ) -> None:
        self._model, self._scheduler, self._sampler, self._device, self._pad = model, scheduler, sampler, device, pad
        self._verifier = Verifier(ModelRunner(model.get_decoder()), scheduler.pool, pad)
        self._drafter, self._pace = method.drafter(device, self._pad_drafter), method.pace(model)
        self.reads_hidden = self._drafter.reads_hidden
        self._texts: dict[Sequence, tuple[int, int]] = {}  # the drafter's seat for each, and the tokens read there
        self._unread: list[
            tuple[SchedulerOutput, list[int], Tensor]
        ] = []  # plain passes, their lengths after, their outputs
        self._unread_tokens = 0

    @property
    def must_catch_up(self) -> bool:
        return self._unread_tokens > _MOST_UNREAD

    @property
    def runs_ahead(self) -> bool:
        return self._verifier.runs_ahead

    def drafts(self, work: SchedulerOutput) -> int:
        """The number of drafts for the next pass. One that reads a prompt has none, since it has no time to spare."""
        return self._pace.drafts(work.steps) if work.only_decodes else 0

    def note(self, work: SchedulerOutput, hidden: Tensor) -> None:
        """Keeps a plain pass's final hidden states (tokens, hidden) for a head."""
        self._unread.append((work, [sequence.length for sequence in work.sequences], hidden.clone()))
        self._unread_tokens += len(hidden)

    def catch_up(self) -> None:
        """Lets the drafter read what the running requests have. All their tokens have reached the host."""
        active = self._scheduler.active_requests
        for sequence in self._texts.keys() - active.values():
            self._drafter.forget(self._texts.pop(sequence)[0])
        tokens, places = self._with_hidden() if self.reads_hidden else (self._without_hidden(), None)
        self._texts = {sequence: (request.seat, len(request.tokens)) for request, sequence in active.items()}
        if tokens:
            counts, hidden = [len(text) for text in tokens.values()], None
            if places is not None:
                states = torch.cat([states for _, _, states in self._unread])
                hidden = list(
                    states.index_select(0, upload(list(chain(*places.values())), states.device)).split(counts)
                )
            ids = upload(list(chain(*tokens.values())), self._device)
            self._drafter.read(list(tokens), list(ids.split(counts)), hidden)
        self._unread, self._unread_tokens = [], 0

    def _without_hidden(self) -> dict[int, list[int]]:
        unread = (
            (request.seat, request.tokens[self._texts.get(sequence, (0, 0))[1] :])
            for request, sequence in self._scheduler.active_requests.items()
        )
        return {seat: tokens for seat, tokens in unread if tokens}

    def _with_hidden(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """For each seat, the places of its unread hidden states, and the tokens that follow those."""
        tokens, places, first = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list), 0
        for work, lengths, _ in self._unread:
            for request, sequence, count, length in zip(work.requests, work.sequences, work.counts, lengths):
                if self._scheduler.active_requests.get(request) is sequence:
                    tokens[request.seat] += request.tokens[length - count + 1 : length + 1]
                    places[request.seat] += range(first, first + count)
                first += count
        return tokens, places

    def verify(self, work: SchedulerOutput, count: int) -> Verified:
        decoder, last = self._model.get_decoder(), self._sampler.inputs(work.requests, [])[1]
        drafts = self._drafter.propose([request.seat for request in work.requests], count).to(last.device)
        self._verifier.runner = ModelRunner(decoder)
        embeddings = decoder.get_input_embeddings()(torch.cat([last[:, None], drafts], dim=1))
        hidden = self._verifier.verify(work.sequences, embeddings)
        return Verified(work.requests, drafts, hidden, self._model.logits(hidden))

    def commit(self, verified: Verified) -> Round | None:
        """The round before has been taken in meanwhile, and may have ended some of the requests."""
        requests, drafts, hidden, logits = verified
        rows = [row for row, request in enumerate(requests) if not request.ended]
        if not rows:
            return None
        if len(rows) < len(requests):
            requests = [requests[row] for row in rows]
            drafts, hidden, logits = (tensor[upload(rows, tensor.device)] for tensor in (drafts, hidden, logits))
        longest = self._scheduler.longest
        tokens, counts, logprobs = self._sampler.choose_after_drafts(logits, drafts, requests, longest)
        readbacks = Readback.of(tokens), Readback.of(counts), None if logprobs is None else Readback.of(logprobs)
        self._verifier.commit(counts, rows)
        self._drafter.follow([request.seat for request in requests], tokens.clamp(min=0), hidden, counts)
        return Round(requests, drafts.shape[1], *readbacks)

    def settle(self, round_: Round) -> list[int]:
        """Moves the sequences on, and returns the counts."""
        self._verifier.settle()
        counts = round_.counts.result().tolist()
        self._pace.record(round_.drafted, [count - 1 for count in counts])
        for request, count in zip(round_.requests, counts):
            del request.uniforms[:count]
            if (sequence := self._scheduler.active_requests.get(request)) is not None:
                self._texts[sequence] = request.seat, len(request.tokens) + count
        return counts

    def warm_up(self, sequences: list[Sequence], token: Tensor) -> None:
        """Compiles the kernels of a round, on a spare sequence, and in a seat that no request has."""
        seats = [self._scheduler.budget.seats]
        tokens = torch.cat([token, self._drafter.propose(seats, 1).to(token.device)], dim=1)
        hidden = self._verifier.verify(sequences, self._model.get_decoder().get_input_embeddings()(tokens))
        one = token.new_ones(1)
        self._verifier.commit(one)
        self._verifier.settle()
        self._drafter.follow(seats, tokens, hidden, one)
        self._drafter.read(seats, [tokens[0]], [hidden[0]] if self.reads_hidden else None)
        self._drafter.forget(*seats)

    def _pad_drafter(self, shape: BatchShape) -> BatchShape | None:
        """The drafter catches up on any number of prompts at once, for which the engine has no bucket."""
        if not shape.prompts:
            return self._pad(shape)
        return None if self._pad(BatchShape(1, 0, 1)) is None else padded(shape)
