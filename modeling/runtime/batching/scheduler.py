"""Decides what each pass reads: a token of every request that decodes, and pieces of prompts in the room left.

Requests start in the order of their arrival. When pages run out, snapshots go first and then the youngest request,
which later reads its tokens again. The oldest always goes on, so none starves.

A prompt's last token is read as a decode step. So only steps yield tokens, and a snapshot just before that token
serves the same prompt again.
"""

import bisect
import time
from collections import deque
from typing import NamedTuple

from transformers.generation.continuous_batching.requests import RequestStatus

from ...ops.access import PAGE_TOKENS
from ...state.pool import StatePool
from ...state.prefixes import PrefixCache, PrefixIndex, prefix
from ...state.sequence import Sequence
from .budget import Budget
from .request import Request

MAX_CHUNKS = 32  # of prompts in one pass
# A chat template ends a prompt with a few tokens that the next turn drops, so a snapshot also stands before those.
TEMPLATE_TOKENS = 16
_LEAST_GAIN = 16  # tokens that a snapshot at a fork has to save


class SchedulerOutput(NamedTuple):
    """The first `steps` requests decode, and request i reads counts[i] tokens. All have one adapter."""

    requests: list[Request]
    sequences: list[Sequence]
    counts: list[int]
    steps: int

    @property
    def only_decodes(self) -> bool:
        return 0 < self.steps == len(self.requests)


class Scheduler:
    """transformers' server reads the lengths of `active_requests` and `waiting_requests`."""

    def __init__(self, pool: StatePool, budget: Budget, sharing: bool) -> None:
        self.pool, self.budget, self.prefixes = pool, budget, PrefixCache(pool)
        self.active_requests: dict[Request, Sequence] = {}
        self.waiting_requests: deque[Request] = deque()
        self._sharing, self._seats = sharing, list(range(budget.seats))[::-1]
        self._reading = PrefixIndex[Request]()  # the active requests, by their tokens when they started
        self._keys: dict[Request, bytes] = {}
        self._leaders: dict[Request, tuple[Request, int]] = {}  # who reads a waiting request's first tokens for it
        self._stale: set[Request] = set()  # they began under other weights
        self._served: dict[str | None, int] = {}  # the order in which the adapters last had a pass

    @property
    def longest(self) -> float:
        return self.budget.longest

    @property
    def free_share(self) -> float:
        return 1 - max((table.used / self.budget.pages for table in self.pool.tables.values()), default=0)

    def forget_prefixes(self) -> None:
        self.prefixes.clear()
        self._stale.update(self.active_requests)

    def remove(self, request: Request) -> None:
        """Takes out a request that has ended. A finished one's sequence stays as a snapshot, for the next turn."""
        self._leaders.pop(request, None)
        if request in self.active_requests:
            self._release(request, keep=request.status == RequestStatus.FINISHED)
        elif request in self.waiting_requests:
            self.waiting_requests.remove(request)

    def admit(self) -> list[Request]:
        """Starts the waiting requests that have room. One that follows another's prompt keeps its place and a seat."""
        started, following = list[Request](), list[Request]()
        while self.waiting_requests and len(self._seats) > len(following):
            request = self.waiting_requests[0]
            if request.in_flight:
                break
            if self._follows(request):
                following.append(self.waiting_requests.popleft())
            elif self._start(request):
                started.append(self.waiting_requests.popleft())
            else:
                break
        self.waiting_requests.extendleft(reversed(following))
        return started

    def schedule(self) -> SchedulerOutput:
        while True:
            work = self._work()
            if self.make_room(work.sequences, work.counts):
                return work
            self._preempt()

    def release_memory(self) -> int:
        self.prefixes.clear()
        while self.active_requests:
            self._preempt()
        return self.pool.release_memory()

    def _preempt(self) -> None:
        youngest = max(self.active_requests, key=lambda request: request.created)
        self._release(youngest, keep=False)
        youngest.status = RequestStatus.PENDING
        self.waiting_requests.appendleft(youngest)

    def take_snapshots(self, work: SchedulerOutput) -> None:
        """Call it after the pass. A snapshot is optional, so none is taken without a free slot."""
        due: dict[bytes, Sequence] = {}
        for request, sequence in zip(work.requests[work.steps :], work.sequences[work.steps :]):
            if request.cuts and request.cuts[0] == sequence.length:
                key = prefix(self._keys[request], request.cuts.pop(0))
                new = key not in self.prefixes and key not in due and request not in self._stale
                if new and self._has_slot(beside=len(due)):
                    due[key] = sequence
        for key, snapshot in zip(due, self.pool.fork(list(due.values())) if due else ()):
            self.prefixes.keep(key, snapshot)

    def _work(self) -> SchedulerOutput:
        steps, reading = [], []
        for request, sequence in self.active_requests.items():
            if sequence.progress.length < len(request.tokens) - 1:
                reading.append(request)
            elif request.generated < request.max_tokens and sequence.progress.length < self.budget.longest:
                steps.append(request)
        if len(adapters := dict.fromkeys(request.adapter for request in (*steps, *reading))) > 1:
            due = min(adapters, key=lambda adapter: self._served.get(adapter, 0))
            self._served[due] = max(self._served.values(), default=0) + 1
            steps, reading = ([request for request in group if request.adapter == due] for group in (steps, reading))
        requests, counts, room = list(steps), [1] * len(steps), self.budget.tokens - len(steps)
        for request in reading[:MAX_CHUNKS]:
            end = request.cuts[0] if request.cuts else len(request.tokens) - 1
            if count := min(end - self.active_requests[request].length, room):
                requests.append(request)
                counts.append(count)
                room -= count
        return SchedulerOutput(requests, [self.active_requests[request] for request in requests], counts, len(steps))

    def _follows(self, request: Request) -> bool:
        """Whether an active request is about to read a prefix that this one shares, and to leave a snapshot there."""
        if not self._sharing:
            return False
        leader, length = self._leaders.get(request, (None, 0))
        if leader is not None and length in leader.cuts:
            return True
        key = request.key(len(request.tokens) - 1)
        snapshot = self.prefixes.best(key)
        for shared, other in self._reading.nearest(key):
            gain = shared - (0 if snapshot is None else snapshot.length)
            worth = gain >= _LEAST_GAIN or (gain > 0 and shared in other.cuts)
            if worth and self.active_requests[other].length < shared and other not in self._stale:
                if shared not in other.cuts:
                    bisect.insort(other.cuts, shared)
                self._leaders[request] = other, shared
                return True
        return False

    def _start(self, request: Request) -> bool:
        key, last = request.key(len(request.tokens) - 1), len(request.tokens) - 1
        self.prefixes.best(key)  # so that it is the last to be evicted
        if not self._has_slot():
            return False
        snapshot = self.prefixes.best(key)
        sequence = self.pool.add(1)[0] if snapshot is None else self.pool.fork([snapshot])[0]
        shared = max([self.prefixes.shared(key), *(length for length, _ in self._reading.nearest(key))])
        requests, sequences = [*self.active_requests, request], [*self.active_requests.values(), sequence]
        unread = [len(r.tokens) + r.in_flight - s.progress.length for r, s in zip(requests, sequences)]
        if not self.make_room(sequences, unread):
            self.pool.free([sequence])
            return False
        cuts = [cut for cut in (shared, last - TEMPLATE_TOKENS) if cut >= sequence.length + _LEAST_GAIN]
        request.cuts = sorted({*cuts, last}) if self._sharing and last > sequence.length else []
        request.seat, request.status = self._seats.pop(), RequestStatus.PREFILLING
        request.lifespan = (time.perf_counter() if request.lifespan[0] < 0 else request.lifespan[0], -1)
        self.active_requests[request], self._keys[request] = sequence, key
        self._reading.add(key, request)
        self._leaders.pop(request, None)
        return True

    def _release(self, request: Request, keep: bool) -> None:
        sequence = self.active_requests.pop(request)
        self._reading.remove(self._keys.pop(request), request)
        self._seats.append(request.seat)
        if keep and self._sharing and request not in self._stale and sequence.length <= len(request.tokens):
            self.prefixes.keep(request.key(sequence.length), sequence)
        else:
            self.pool.free([sequence])
        request.cuts = []
        self._stale.discard(request)

    def _has_slot(self, beside: int = 0) -> bool:
        return self.pool.used + beside < self.budget.slots or self.prefixes.evict()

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
