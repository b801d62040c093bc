"""Decides what each pass reads: a token of every request that decodes, and chunks of prompts in the room left.

Requests start in the order of their arrival. When pages run out, snapshots go first and then the youngest request,
which later reads its tokens again. The oldest always goes on, so none starves.

A pass is large unless it decodes a request that streams or times its tokens. It is then paced: it has few tokens, and
still fewer where they attend on a long past.

A prompt's last token is read as a decode. So only decodes yield tokens, and a snapshot just before that token serves
the same prompt again.
"""

import bisect
import math
import time
from collections import OrderedDict
from collections.abc import Callable

from transformers.generation.continuous_batching.requests import RequestStatus

from ...ops.access import PAGE_TOKENS
from ...state.pool import StatePool
from ...state.prefixes import PrefixCache, PrefixIndex, prefix
from ...state.sequence import Sequence
from ..engine import SchedulerOutput
from ..request import Request
from .budget import Budget

MAX_CHUNKS = 32  # of prompts in one pass
# A chat template ends a prompt with a few tokens that the next turn drops, so a snapshot also stands before those.
TEMPLATE_TOKENS = 16
_LEAST_GAIN = 16  # tokens that a snapshot at a fork has to save
_DOUBLING_PAST = 131072  # in a paced pass, a token with this many before it counts as two
_SHORT_PROMPT = 1024  # tokens
Salt = Callable[[Request], int]
Turn = Callable[[str | None], str | None]


class Scheduler:
    """turn: maps an adapter to a name that it shares with those that may be in one pass with it."""

    def __init__(self, pool: StatePool, budget: Budget, sharing: bool, turn: Turn = lambda adapter: adapter) -> None:
        self._turn = turn
        self.pool, self.budget, self.prefixes = pool, budget, PrefixCache(pool)
        self.running: dict[int, Request] = {}
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self._sharing, self._indices = sharing, list(range(budget.requests))[::-1]
        self._reading = PrefixIndex[Request]()  # the running requests, by their tokens when they started
        self._keys: dict[Request, bytes] = {}
        self._leaders: dict[Request, tuple[Request, int]] = {}  # who reads a waiting request's first tokens for it
        self._stale: set[Request] = set()  # they began under other weights
        self._served: dict[str | None, int] = {}  # the order in which the turns last had a pass
        self._due: list[str | None] = []  # the turn of the pass that was scheduled last, if several were waiting

    @property
    def usage(self) -> float:
        """The share of the pages that requests and snapshots hold."""
        return max((table.used / self.budget.pages for table in self.pool.tables.values()), default=0)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def forget_prefixes(self) -> None:
        self.prefixes.clear()
        self._leaders.clear()
        self._stale.update(self.running.values())

    def remove(self, request: Request) -> None:
        """Takes out a request that has ended. A finished one's sequence stays as a snapshot, for the next turn."""
        self._leaders.pop(request, None)
        self.waiting.pop(request, None)
        if request.sequence is not None:
            self._release(request, keep=request.status == RequestStatus.FINISHED)

    def finds_prefix(self, request: Request, salt: Salt) -> bool:
        """Whether a waiting request could begin from a state that another has made, or is about to make."""
        request.salt = salt(request)
        key = _shareable(request)
        return self.prefixes.best(key) is not None or any(shared for shared, _ in self._reading.nearest(key))

    def admit(self, salt: Salt) -> list[Request]:
        """Starts the waiting requests that have room.

        A request that shares a prefix with a running prefill waits for its checkpoint, and keeps its place.
        """
        started, following, unread = list[Request](), 0, None
        for request in self.waiting:
            if len(self._indices) <= following or request.in_flight:
                break
            request.salt = salt(request)
            if self._follows(request):
                following += 1
                continue
            unread = {r.state: _unread(r, r.state) for r in self.running.values()} if unread is None else unread
            if not self._start(request, unread):
                break
            started.append(request)
        for request in started:
            del self.waiting[request]
        return started

    def schedule(self) -> SchedulerOutput:
        while True:
            requests, counts, decodes = self._next_pass()
            if self.make_room([request.state for request in requests], counts):
                return SchedulerOutput([request.index for request in requests], counts, decodes)
            self._preempt()

    def update(self, output: SchedulerOutput) -> None:
        """Takes the snapshots that are due after a pass. They are optional, so none is taken without a free slot."""
        if output.indices and self._due:  # a pass may be scheduled again before it runs, and only this counts
            self._served[self._due[0]] = max(self._served.values(), default=0) + 1
        due: dict[bytes, Sequence] = {}
        for request in (self.running[index] for index in output.indices[output.decodes :] if index in self.running):
            if request.checkpoints and request.checkpoints[0] == request.state.length:
                key = prefix(self._keys[request], request.checkpoints.pop(0))
                new = key not in self.prefixes and key not in due and request not in self._stale
                if new and self._has_slot(beside=len(due)):
                    due[key] = request.state
        for key, snapshot in zip(due, self.pool.fork(list(due.values())) if due else ()):
            self.prefixes.keep(key, snapshot)

    def make_room(self, sequences: list[Sequence], counts: list[int]) -> bool:
        """Evicts snapshots until the pages hold counts[i] more tokens of sequences[i]. Returns whether they do."""
        most = sum(counts) + 2 * PAGE_TOKENS * len(counts)  # cells; counting the pages exactly takes long
        if all(table.used + most / table.size <= self.budget.pages for table in self.pool.tables.values()):
            return True
        while True:
            missing = self.pool.missing_pages(sequences, counts)
            if all(table.used + missing[window] <= self.budget.pages for window, table in self.pool.tables.items()):
                return True
            if not self.prefixes.evict():
                return False

    def release_memory(self) -> int:
        self.prefixes.clear()
        while self.running:
            self._preempt()
        return self.pool.release_memory()

    def _preempt(self) -> None:
        youngest = max(self.running.values(), key=lambda request: request.created)
        self._release(youngest, keep=False)
        youngest.status = RequestStatus.PENDING
        self.add(youngest)
        self.waiting.move_to_end(youngest, last=False)

    def _next_pass(self) -> tuple[list[Request], list[int], int]:
        decodes, prefills = [], []
        for request in self.running.values():
            if request.state.length < len(request.tokens) - 1:
                prefills.append(request)
            elif len(request.generated) + request.in_flight < request.max_tokens:
                decodes.append(request)
        adapters, self._due = dict.fromkeys([request.adapter for request in (*decodes, *prefills)]), []
        if len(adapters) > 1 and len(set((turns := {name: self._turn(name) for name in adapters}).values())) > 1:
            self._due = [due := min(turns.values(), key=lambda turn: self._served.get(turn, 0))]
            decodes, prefills = ([r for r in group if turns[r.adapter] == due] for group in (decodes, prefills))
        paced = bool(prefills) and any(request.streaming or request.timestamps is not None for request in decodes)
        limit = self.budget.paced if paced else None
        requests, counts, room = list(decodes), [1] * len(decodes), (limit or self.budget.tokens) - len(decodes)
        for request in prefills[:MAX_CHUNKS]:
            end = request.checkpoints[0] if request.checkpoints else len(request.tokens) - 1
            cost = 1 if limit is None else 1 + request.state.length / _DOUBLING_PAST
            if (count := min(end - request.state.length, math.ceil(room / cost))) > 0:
                requests.append(request)
                counts.append(count)
                room -= math.ceil(count * cost)
        return requests, counts, len(decodes)

    def _follows(self, request: Request) -> bool:
        """Whether a running request is about to read a prefix that this one shares, and to leave a snapshot there."""
        if not self._sharing:
            return False
        leader, length = self._leaders.get(request, (None, 0))
        if leader is not None and length in leader.checkpoints:
            return True
        snapshot = self.prefixes.best(key := _shareable(request))
        for shared, other in self._reading.nearest(key):
            gain = shared - (0 if snapshot is None else snapshot.length)
            worth = gain >= _LEAST_GAIN or (gain > 0 and shared in other.checkpoints)
            if worth and other.state.length < shared and other not in self._stale:
                if shared not in other.checkpoints:
                    bisect.insort(other.checkpoints, shared)
                self._leaders[request] = other, shared
                return True
        return False

    def _start(self, request: Request, unread: dict[Sequence, int]) -> bool:
        """`unread` has the tokens that each running sequence has yet to read, and gets this one's."""
        key, last = _shareable(request), len(request.tokens) - 1
        self.prefixes.best(key)  # so that it is the last to be evicted
        if not self._has_slot():
            return False
        snapshot = self.prefixes.best(key)
        sequence = self.pool.add(1)[0] if snapshot is None else self.pool.fork([snapshot])[0]
        shared = max([self.prefixes.shared(key), *(length for length, _ in self._reading.nearest(key))])
        unread[sequence] = _unread(request, sequence)
        if not self.make_room(list(unread), list(unread.values())):
            self.pool.free([sequence])
            return False
        # Many short prompts that get one token each are labels and no chats, and a snapshot would add a tenth to each.
        is_label = request.max_tokens == 1 and last < _SHORT_PROMPT and len(self.waiting) + len(unread) > MAX_CHUNKS
        turn = 0 if is_label else last - TEMPLATE_TOKENS
        worth = [length for length in (shared, turn) if length >= sequence.length + _LEAST_GAIN]
        request.checkpoints = sorted({*worth, last}) if self._sharing and last > sequence.length else []
        request.index, request.sequence, request.status = self._indices.pop(), sequence, RequestStatus.PREFILLING
        if request.lifespan[0] < 0:
            request.lifespan, request.cached_tokens = (time.perf_counter(), -1), sequence.length
        self.running[request.index], self._keys[request] = request, request.key(last)
        self._reading.add(self._keys[request], request)
        self._leaders.pop(request, None)
        return True

    def _release(self, request: Request, keep: bool) -> None:
        sequence, request.sequence, request.checkpoints = request.state, None, []
        self._reading.remove(self._keys.pop(request), self.running.pop(request.index))
        self._indices.append(request.index)
        if keep and self._sharing and request not in self._stale:
            self.prefixes.keep(request.key(sequence.length), sequence)
        else:
            self.pool.free([sequence])
        self._stale.discard(request)

    def _has_slot(self, beside: int = 0) -> bool:
        return self.pool.used + beside < self.budget.slots or self.prefixes.evict()


def _unread(request: Request, sequence: Sequence) -> int:
    return max(0, len(request.tokens) + request.in_flight - sequence.length)


def _shareable(request: Request) -> bytes:
    """Returns the key of the tokens that a snapshot may stand in for. It has no logits for a prompt that is scored."""
    return request.key((request.scored if request.is_scoring else len(request.tokens)) - 1)
