"""Keeps a drafter in step with the engine. A plain step costs the drafter nothing until it catches up."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ...ops.transfer import upload
from ...state.sequence import Sequence
from ..layer_loop import Decoder
from ..prefill import tapped, tapped_states
from ..request import Request
from ..runner import ForwardOutput
from .drafters import Drafter, StateDrafter
from .policy import DraftPolicy

_MAX_UNREAD = 2048  # tokens whose states wait for the drafter
Tokens = Callable[[Iterable[tuple[Request, int, int]]], Tensor]  # gives `count` tokens of each request from `start` on


class TextSpeculator:
    """Its drafter has a text for each request index, and reads the requests' tokens."""

    layers = None

    def __init__(self, drafter: Drafter, policy: DraftPolicy) -> None:
        self.drafter, self.policy = drafter, policy
        self._sequences: dict[int, Sequence | None] = {}  # the model's sequence for which each index has a text
        self._read: dict[int, int] = {}  # how many of its request's tokens each text has
        self._following: list[Request] = []  # the drafter has these requests' round, which the host still lacks

    def listening(self, model: Decoder) -> AbstractContextManager[None]:
        return nullcontext()

    def propose(
        self, running: dict[int, Request], requests: list[Request], count: int, anchors: Tensor, tokens: Tokens
    ) -> Tensor:
        for index, sequence in list(self._sequences.items()):
            if index not in running or running[index].sequence is not sequence:
                self.drafter.forget(index)
                del self._sequences[index], self._read[index]
        current = set(self._following)
        starts = ((request, self._read.get(request.index, 0)) for request in requests if request not in current)
        spans = [(r, start, new) for r, start in starts if (new := len(r.tokens) + r.in_flight - start) > 0]
        if spans:
            texts = tokens(spans).clamp(min=0).split([new for _, _, new in spans])
            self.drafter.read([request.index for request, _, _ in spans], list(texts))
        for request, start, new in spans:
            self._read[request.index] = start + new
        for request in requests:
            self._sequences[request.index] = request.sequence
            self._read.setdefault(request.index, 0)
        return self.drafter.propose([request.index for request in requests], count)

    def follow(self, requests: list[Request], tokens: Tensor, output: ForwardOutput, counts: Tensor) -> None:
        """Gives the drafter a round's tokens, whose counts are still on the device."""
        self.drafter.follow([request.index for request in requests], tokens.clamp(min=0), counts)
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


class StateSpeculator:
    """Its drafter reads the model's states, which nothing could compute again. So it follows the pool's sequences.

    layers: those whose inputs the drafter reads, or none for the final hidden state.
    """

    def __init__(self, drafter: StateDrafter, policy: DraftPolicy, layers: tuple[int, ...]) -> None:
        self.drafter, self.policy, self.layers = drafter, policy, layers
        self._tokens, self._states, self._noted = list[Tensor](), list[Tensor](), 0
        self._unread: dict[int, list[int]] = {}  # each slot's places among those tokens

    def listening(self, model: Decoder) -> AbstractContextManager[None]:
        """Within it, the drafter also reads the prompts that the model's forward does."""
        return tapped(model, self.layers, self.drafter.read)

    def note(self, output: ForwardOutput, tokens: Tensor, skipped: set[int]) -> None:
        """Keeps the states of a committed pass. Those of prompts are read at once, and those of a step can wait."""
        batch, prefills = output.batch, output.batch.decodes < len(output.batch.counts)
        if prefills:  # joining a long chunk to earlier steps would copy it twice
            self._catch_up()
        for row, (sequence, count) in enumerate(zip(batch.sequences, batch.counts)):
            if row not in skipped:
                self._unread.setdefault(sequence.slot, []).extend(range(self._noted, self._noted + count))
            self._noted += count
        self._tokens.append(tokens)
        self._states.append(tapped_states(output.hidden, output.inner))
        if prefills or self._noted > _MAX_UNREAD:
            self._catch_up()

    def propose(
        self, running: dict[int, Request], requests: list[Request], count: int, anchors: Tensor, tokens: Tokens
    ) -> Tensor:
        self._catch_up()
        return self.drafter.propose([request.state.slot for request in requests], count, anchors)

    def follow(self, requests: list[Request], tokens: Tensor, output: ForwardOutput, counts: Tensor) -> None:
        """Gives the drafter a round's states and tokens. A request that has ended may have lost its slot already."""
        rows = [row for row, request in enumerate(requests) if not request.ended]
        parts = [tokens, tapped_states(output.hidden, output.inner).unflatten(0, (len(requests), -1)), counts]
        if len(rows) < len(requests):
            parts = [part.index_select(0, upload(rows, part.device)) for part in parts]
        if rows:
            self.drafter.follow([requests[row].state.slot for row in rows], *parts)

    def record(self, drafted: int, accepted: list[int]) -> None:
        self.policy.record(drafted, accepted)

    def fork(self, parents: list[Sequence], children: list[Sequence]) -> None:
        if any(parent.slot in self._unread for parent in parents):
            self._catch_up()
        self.drafter.fork([parent.slot for parent in parents], [child.slot for child in children])

    def free(self, sequence: Sequence) -> None:
        self._unread.pop(sequence.slot, None)
        self.drafter.forget(sequence.slot)

    def _catch_up(self) -> None:
        unread, tokens, states = self._unread, self._tokens, self._states
        self._unread, self._tokens, self._states, self._noted = {}, [], [], 0
        if unread:
            places = [place for own in unread.values() for place in own]
            parts = [noted[0] if len(noted) == 1 else torch.cat(noted) for noted in (tokens, states)]
            if places != list(range(len(parts[0]))):
                parts = [part.index_select(0, upload(places, part.device)) for part in parts]
            self.drafter.read(list(unread), [len(own) for own in unread.values()], *parts)


Speculator = TextSpeculator | StateSpeculator
