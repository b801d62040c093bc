"""Brings outputs from the manager's thread to those who wait for them."""

import asyncio
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ..request import Request
from ..sampler import top_logprobs


@dataclass
class RequestOutput(GenerationOutput):
    """top_logprobs: for each generated token, the likeliest tokens in its place with their log-probabilities.

    prompt_logprobs, prompt_top_logprobs: for each token of the prompt, or None where it was not scored.
    finish_reason: "stop" or "length", once it has finished. cached_tokens: of the prompt, from the prefix cache.
    """

    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    finish_reason: str | None = None
    cached_tokens: int = 0


Handler = Callable[[RequestOutput], object]


class Report(NamedTuple):
    """Marks how far a request had come. Its lists only grow, so they are copied when the output is taken."""

    request: Request
    start: int
    end: int
    status: RequestStatus

    @classmethod
    def of(cls, request: Request) -> "Report":
        start, request.reported = request.reported * request.deltas, len(request.generated)
        return cls(request, start, request.reported, request.status)

    def output(self) -> RequestOutput:
        request, new, final = self.request, slice(self.start, self.end), self.status >= RequestStatus.FINISHED
        output = RequestOutput(
            request.id, request.prompt, request.generated[new], request.logprobs[new], request.error if final else None,
            self.status, request.created, request.lifespan if final else (request.lifespan[0], -1),
            None if request.timestamps is None else request.timestamps[new], request.top_logprobs[new],
            finish_reason=request.finish_reason if final else None, cached_tokens=request.cached_tokens,
        )  # fmt: skip
        if request.prompt_logprobs is not None and self.end:
            output.prompt_logprobs, output.prompt_top_logprobs = _prompt_scores(request, request.prompt_logprobs)
        return output


def _prompt_scores(request: Request, top: int) -> tuple[list[float | None], list[dict[int, float] | None]]:
    if request.prompt_results is None:
        rows = [row for parts in request.prompt_scores for row in zip(*(part.result().tolist() for part in parts))]
        before = [None] * (len(request.prompt) - len(rows))
        request.prompt_results = (
            [*before, *(row[0][0] for row in rows)],
            [*before, *(top_logprobs(r[0], r[1], top) for r in rows)],
        )
    return request.prompt_results


class Reporter:
    """Collects the engine's reports. It does not hold the manager, or a dropped manager would keep its pool."""

    def __init__(self) -> None:
        self.reports, self.pause, self.longest = list[Report](), 0.0, 0.0

    def __call__(self, requests: list[Request]) -> None:
        now = time.perf_counter()
        following = now + min(self.longest, self.pause * len(requests))
        for request in requests:
            if request.ended or (request.streaming and request.report_due <= now):
                request.report_due = following
                self.reports.append(Report.of(request))


class Outbox:
    """A report goes to its request's handler if there is one, and else waits to be taken."""

    def __init__(self) -> None:
        self._changed, self._open, self._count = threading.Condition(), False, 0
        self._reports: OrderedDict[int, Report] = OrderedDict()
        self._numbers: dict[str, deque[int]] = {}  # the keys of each request's reports
        self._handlers: dict[str, tuple[Handler, asyncio.AbstractEventLoop]] = {}

    def set_open(self, is_open: bool) -> None:
        """While the outbox is not open, `take` does not wait."""
        with self._changed:
            self._open = is_open
            self._changed.notify_all()

    def wait_closed(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._open, timeout)

    def put(self, reports: list[Report]) -> None:
        calls: dict[asyncio.AbstractEventLoop, list[tuple[Handler, Report]]] = {}
        with self._changed:
            for report in reports:
                if (name := report.request.id) in self._handlers:
                    final = report.status >= RequestStatus.FINISHED
                    handler, loop = self._handlers.pop(name) if final else self._handlers[name]
                    calls.setdefault(loop, []).append((handler, report))
                else:
                    self._count += 1
                    self._reports[self._count] = report
                    self._numbers.setdefault(name, deque()).append(self._count)
            for loop, own in calls.items():
                with suppress(RuntimeError):  # its loop has closed, so nobody waits
                    loop.call_soon_threadsafe(_call_handlers, loop, own)
            self._changed.notify_all()

    def take(self, request_id: str | None, timeout: float | None) -> RequestOutput | None:
        """Returns the oldest output, of this request or of any. None after `timeout`, or when no more can come."""

        def has_one() -> bool:
            return bool(self._reports) if request_id is None else request_id in self._numbers

        with self._changed:
            if not self._changed.wait_for(lambda: not self._open or has_one(), timeout) or not has_one():
                return None
            name = next(iter(self._reports.values())).request.id if request_id is None else request_id
            report = self._reports.pop(self._numbers[name].popleft())
            if not self._numbers[name]:
                del self._numbers[name]
        return report.output()

    def register(self, request_id: str, handler: Handler) -> None:
        """Calls the handler on the caller's event loop, for the outputs that are already waiting too."""
        with self._changed:
            waiting = self.forget(request_id)
            self._handlers[request_id] = handler, asyncio.get_running_loop()
            self.put(waiting)

    def forget(self, request_id: str) -> list[Report]:
        with self._changed:
            self._handlers.pop(request_id, None)
            return [self._reports.pop(number) for number in self._numbers.pop(request_id, ())]


def _call_handlers(loop: asyncio.AbstractEventLoop, calls: list[tuple[Handler, Report]]) -> None:
    for handler, report in calls:
        try:
            handler(report.output())
        except Exception as error:  # one handler's fault must not cost the others their outputs
            loop.call_exception_handler({"message": "A result handler failed.", "exception": error})
