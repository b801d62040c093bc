"""Chooses the target's token at each position of a round, and accepts the drafts for as long as they are those tokens.

Each token is drawn from the target's own distribution, given the tokens before it. So sampling stays exact.
"""

import math
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.generation import EosTokenCriteria, MaxLengthCriteria

from ...ops.transfer import Readback, upload
from ..decoding import Decoded, Loop, early_stops
from ..sampling import reads_scores_alone, token_chooser


class Verdict(NamedTuple):
    """Row i emits the first counts[i] of tokens[i]. `last` (rows, 1) is the last of those."""

    tokens: Tensor
    counts: Tensor
    last: Tensor


class Judge(Protocol):
    """`choose` only queues work on the device, and `collect` takes in its result.

    room: how many more tokens the shortest unfinished row may have, as of the last `collect`.
    is_sparse: whether so many rows have ended that they should leave the batch.
    """

    room: float
    is_sparse: bool

    def choose(self, logits: Tensor, drafts: Tensor) -> Verdict:
        """logits: (rows, drafts + 1, vocabulary)."""

    def collect(self) -> list[int]:
        """How many drafts each unfinished row accepted; one number if they go together. Sets `room` to 0 at the end."""

    def drop_ended(self) -> list[int]:
        """Returns the rows that stay."""

    def prepared(self, drafts: Tensor) -> Tensor:
        """The drafts as the target is to read them."""

    def skip(self) -> Tensor | None:
        """A bool on the device: whether the last `choose` ended the text, if a further step would do harm then."""

    def result(self) -> Decoded: ...


def agreeing(tokens: Tensor, drafts: Tensor) -> Tensor:
    """(rows, drafts) bool: where a draft is the token that the target chose in its place."""
    return tokens[:, : drafts.shape[1]] == drafts


def emitted(going_on: Tensor) -> Tensor:
    """The number of tokens up to and including the first at which a row does not go on."""
    return going_on.cumprod(dim=1).sum(dim=1) + 1


def judge_for(loop: Loop, ids: Tensor, vocabulary: int, stateful: bool) -> Judge:
    """`stateful`: a processor or a criterion may remember its calls."""
    plain_stops = type(loop.criteria) is StoppingCriteriaList and all(
        type(criterion) in (EosTokenCriteria, MaxLengthCriteria) for criterion in loop.criteria
    )
    if loop.steps.private and loop.streamer is None and plain_stops and reads_scores_alone(loop.processors):
        return EachRow(loop, ids)
    return AllRows(loop, ids, vocabulary, stateful)


def _room(loop: Loop, ids: Tensor) -> float:
    return math.inf if loop.criteria.max_length is None else max(1, loop.criteria.max_length - ids.shape[1])


class EachRow:
    """Each row goes at its own speed, and the host cuts it at its end. So its sequence may read beyond that."""

    def __init__(self, loop: Loop, ids: Tensor) -> None:
        self._ids, self._fill, self._sampling = ids, loop.begin(ids)[1], loop.config.do_sample
        self._choose = token_chooser(loop.processors, self._sampling, keep_scores=False)
        ends = (stop.eos_token_id.tolist() for stop in loop.criteria if type(stop) is EosTokenCriteria)
        self._ends, self._ones = set(chain.from_iterable(ends)), ids.new_ones(len(ids))
        self._texts: list[list[int]] = [[] for _ in ids]
        self._live: list[list[int] | None] = list(self._texts)  # for each row of the batch; None once it has ended
        self.room = self._most = _room(loop, ids)
        self.is_sparse = False

    def choose(self, logits: Tensor, drafts: Tensor) -> Verdict:
        scores = logits.flatten(0, 1).to(self._ids.device)
        tokens = self._choose(self._ids, scores.float() if self._sampling else scores)[0].view(logits.shape[:2])
        if not drafts.shape[1]:
            self._flight = Readback.of(tokens)
            return Verdict(tokens, self._ones[: len(tokens)], tokens)
        counts = emitted(agreeing(tokens, drafts))
        self._flight = Readback.of(torch.cat([tokens, counts[:, None]], dim=1))
        return Verdict(tokens, counts, tokens.gather(1, counts[:, None] - 1))

    def collect(self) -> list[int]:
        accepted = []
        for row, (text, result) in enumerate(zip(self._live, self._flight.result().tolist())):
            if text is None:
                continue
            count = result[-1] if len(result) > 1 else 1
            accepted.append(count - 1)
            for token in result[:count]:
                text.append(token)
                if token in self._ends or len(text) >= self._most:
                    self._live[row] = None
                    break
        rooms = [self._most - len(text) for text in self._live if text is not None]
        # Each number of rows has graphs of its own, so rows leave only when half have ended.
        self.room, self.is_sparse = max(rooms, default=0), 2 * len(rooms) <= len(self._live)
        return accepted

    def drop_ended(self) -> list[int]:
        places = [row for row, text in enumerate(self._live) if text is not None]
        self._live, self.is_sparse = [self._live[row] for row in places], False
        return places

    def prepared(self, drafts: Tensor) -> Tensor:
        return drafts

    def skip(self) -> None:
        return None

    def result(self) -> Decoded:
        longest, fill = max(map(len, self._texts)), 0 if self._fill is None else int(self._fill)
        new = upload([text + [fill] * (longest - len(text)) for text in self._texts], self._ids.device)
        return Decoded(torch.cat([self._ids, new], dim=1), None, None)


class AllRows:
    """The rows go together, as far as all accept. Processors, criteria, streamer and cache see what plain steps show.

    Processors and criteria also see the positions behind a rejected draft, unless they are `stateful`. Then the host
    waits for each token.
    """

    def __init__(self, loop: Loop, ids: Tensor, vocabulary: int, stateful: bool) -> None:
        (self._out, self._fill), self._streamer, self._stateful = loop.begin(ids), loop.streamer, stateful
        self._choose = token_chooser(loop.processors, loop.config.do_sample, keep_scores=self._out.scores is not None)
        self._at_once = reads_scores_alone(loop.processors)
        self._stops = early_stops(loop.criteria, max(vocabulary, (loop.config.pad_token_id or 0) + 1), ids.device)
        self._done, self._ones = ids.new_zeros(len(ids), dtype=torch.bool), ids.new_ones(len(ids))
        self.room, self.is_sparse = _room(loop, ids), False

    def choose(self, logits: Tensor, drafts: Tensor) -> Verdict:
        out, done, (rows, width, _) = self._out, self._done, logits.shape
        logits, dones, self._outs = logits.to(done.device, torch.float32, copy=True), [], []
        chosen = self._choose(out.sequences, logits.flatten(0, 1)) if self._at_once else None
        for place in range(int(min(width, self.room))):
            raw = logits[:, place].contiguous()
            token, scores = self._choose(out.sequences, raw) if chosen is None else (x[place::width] for x in chosen)
            token = token if self._fill is None else torch.where(done, self._fill, token)
            kept = (None if old is None else (*old, new) for old, new in ((out.scores, scores), (out.logits, raw)))
            out = Decoded(torch.cat([out.sequences, token[:, None]], dim=1), *kept)
            for stop in self._stops:
                done = done | stop(out.sequences, out.scores)
            self._outs.append(out)
            dones.append(done)
            if self._stateful and place < width - 1:
                if done.all() | ~agreeing(token[:, None], drafts[:, place, None]).all():
                    break
        tokens = out.sequences[:, -len(dones) :]
        counts, last = self._ones, tokens
        if len(dones) > 1:
            ended = torch.stack(dones, dim=1)
            going_on = agreeing(tokens, drafts[:, : len(dones) - 1]).all(dim=0) & ~ended[:, :-1].all(dim=0)
            counts = emitted(going_on[None]).repeat(rows)
            done, last = ended.gather(1, counts[:, None] - 1)[:, 0], tokens.gather(1, counts[:, None] - 1)
        self._done, self._flight = done, Readback.of(torch.cat([tokens, counts[:, None], done[:, None]], dim=1))
        if len(dones) < width:
            tokens = torch.cat([tokens, drafts[:, len(dones) - 1 :]], dim=1)
        return Verdict(tokens, counts, last)

    def collect(self) -> list[int]:
        result = self._flight.result()
        count = int(result[0, -2])
        self._out, self.room = self._outs[count - 1], 0 if result[:, -1].all() else self.room - count
        if self._streamer is not None:
            for place in range(count):
                self._streamer.put(result[:, place].contiguous())
        return [count - 1]

    def drop_ended(self) -> list[int]:
        """The caller's processors, streamer or cache see every row, so none is dropped."""
        return list(range(len(self._done)))

    def prepared(self, drafts: Tensor) -> Tensor:
        """A row that has ended reads its fill, so it never holds the others back."""
        return drafts if self._fill is None else torch.where(self._done[:, None], self._fill, drafts)

    def skip(self) -> Tensor | None:
        return self._done.all() if self._stops else None

    def result(self) -> Decoded:
        if self._streamer is not None:
            self._streamer.end()
        return self._out
