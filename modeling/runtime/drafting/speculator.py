"""Keeps a drafter's texts in step with the engine's requests. A plain pass costs it nothing until it catches up."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ...ops.transfer import upload
from ...state.sequence import Sequence
from ..request import Request
from .drafters import Drafter
from .policy import DraftPolicy

_MAX_UNREAD = 8192  # hidden states that wait for a drafting head
Tokens = Callable[[Iterable[tuple[Request, int, int]]], Tensor]  # gives `count` tokens of each request from `start` on


class Speculator:
    def __init__(self, drafter: Drafter, policy: DraftPolicy) -> None:
        self.drafter, self.policy, self.reads_hidden = drafter, policy, drafter.reads_hidden
        self._sequences: dict[int, Sequence | None] = {}  # the model's sequence for which each index has a text
        self._read: dict[int, int] = {}  # how many of its request's tokens each text has
        self._following: list[Request] = []  # the drafter has these requests' round, which the host still lacks
        self._unread: list[tuple[Request, Sequence | None, int, int]] = []  # with each one's count and length after it
        self._hidden: list[Tensor] = []
        self._unread_tokens = 0

    @property
    def must_catch_up(self) -> bool:
        return self._unread_tokens > _MAX_UNREAD

    def note(self, requests: list[Request], counts: list[int], lengths: list[int], hidden: Tensor) -> None:
        """Keeps for a head the final hidden states of counts[i] tokens, which end at lengths[i] of requests[i]."""
        self._unread += zip(requests, (request.sequence for request in requests), counts, lengths)
        self._hidden.append(hidden)
        self._unread_tokens += len(hidden)

    def catch_up(self, running: dict[int, Request], drafting: list[Request], tokens: Tokens) -> None:
        """Lets the drafter read what the `drafting` requests have, and a head all that it was given."""
        for index, sequence in list(self._sequences.items()):
            if index not in running or running[index].sequence is not sequence:
                self.drafter.forget(index)
                del self._sequences[index], self._read[index]
        spans, places = self._after_hidden() if self.reads_hidden else (self._unread_spans(drafting), None)
        for request, start, count in spans:
            self._sequences[request.index], self._read[request.index] = request.sequence, start + count
        if spans:
            counts, hidden = [count for _, _, count in spans], None
            if places is not None:
                states = torch.cat(self._hidden)
                hidden = list(states.index_select(0, upload(places, states.device)).split(counts))
            self.drafter.read([span[0].index for span in spans], list(tokens(spans).clamp(min=0).split(counts)), hidden)
        self._unread, self._hidden, self._unread_tokens = [], [], 0

    def _unread_spans(self, requests: list[Request]) -> list[tuple[Request, int, int]]:
        current = set(self._following)
        starts = ((request, self._read.get(request.index, 0)) for request in requests if request not in current)
        return [(r, start, count) for r, start in starts if (count := len(r.tokens) + r.in_flight - start) > 0]

    def _after_hidden(self) -> tuple[list[tuple[Request, int, int]], list[int]]:
        """Returns the tokens that follow the unread hidden states, and the places of those states."""
        starts, places, first = dict[Request, int](), dict[Request, list[int]](), 0
        for request, sequence, count, length in self._unread:
            if sequence is not None and request.sequence is sequence:
                starts.setdefault(request, length - count + 1)
                places.setdefault(request, []).extend(range(first, first + count))
            first += count
        return [(r, start, len(places[r])) for r, start in starts.items()], [p for own in places.values() for p in own]

    def propose(self, requests: list[Request], count: int) -> Tensor:
        for request in requests:
            self._sequences[request.index] = request.sequence
            self._read.setdefault(request.index, 0)
        return self.drafter.propose([request.index for request in requests], count)

    def follow(self, requests: list[Request], tokens: Tensor, hidden: Tensor, counts: Tensor) -> None:
        """Gives the drafter a round's tokens, whose counts are still on the device."""
        self.drafter.follow([request.index for request in requests], tokens.clamp(min=0), hidden, counts)
        self._following = requests
        if not any(request.in_flight for request in requests):
            self._arrived()

    def record(self, drafted: int, accepted: list[int]) -> None:
        """Call it when a round's tokens have reached the host."""
        self.policy.record(drafted, accepted)
        self._arrived()

    def _arrived(self) -> None:
        for request in self._following:
            if request.sequence is not None and self._sequences.get(request.index) is request.sequence:
                self._read[request.index] = len(request.tokens)
        self._following = []
