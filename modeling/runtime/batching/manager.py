"""The interface of transformers' ContinuousBatchingManager, around a thread that steps our engine."""

import copy
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import NamedTuple, TypeVar

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from ...ops.devices import on_device
from ..drafting.method import Method
from ..ends import home_device
from ..request import Request
from .evaluating import evaluating
from .online import OnlineEngine
from .outbox import Handler, Outbox, Report, Reporter, RequestOutput
from .scheduler import Scheduler
from .settings import RequestFactory

T = TypeVar("T")
DEFAULT_QUEUE = 65536
_WORTH_CAPTURING = 32  # requests from which a job wins back the capture of all graphs at its start
_START_SECONDS = 10
_ABANDONED_SECONDS = 2  # the wait for the thread of a loop that has died, since it may never end


class News(NamedTuple):
    """What has happened since the last step."""

    arrived: list[Request]
    cancelled: list[Request]
    go_on: bool


class Manager:
    """Every method may be called from any thread.

    watches_model: set it to False before `start` if nothing can change the model, which saves looking for changes.
    compares_values: the weights are read before a new request uses an earlier one's prefix.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        config: ContinuousBatchingConfig,
        requests: int | None,
        keep: Callable[["Manager"], None],
        method: Method | None,
    ) -> None:
        """`requests` is how many will come, if that is known. `keep` offers this manager to the model's next call."""
        self.model, self.generation_config, self.continuous_batching_config = model, generation_config, config
        self.queue_limit, self.warmed_up = config.max_queue_size or DEFAULT_QUEUE, False
        self.watches_model = self.compares_values = True
        self.fatal_error: BaseException | None = None
        self._factory, self._requests, self._keep = RequestFactory(model, generation_config, config), requests, keep
        self.context_length, self._method, self._numbers = self._factory.context_length, method, count()
        self._outbox, self._reporter = Outbox(), Reporter()
        self._engine: OnlineEngine | None = None
        self._thread: threading.Thread | None = None
        self._stepping = threading.RLock()  # held by whoever drives the engine
        self._changed = threading.Condition()  # it guards all the attributes below
        self._open: dict[str, Request] = {}
        self._copies: dict[str, tuple[list[str], int]] = {}  # of a request with `n`: all ids, and how many are open
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._stopping, self._hard, self._pauses, self._arrival, self._together = False, False, 0, 0, 0
        self._new_engine()  # a budget that cannot work is refused here

    @property
    def leads(self) -> bool:
        """Whether this process takes requests. Of the processes that share a model, only the first does."""
        return True

    @property
    def engine(self) -> OnlineEngine:
        return self._engine or self._new_engine()

    @property
    def scheduler(self) -> Scheduler:
        return self.engine.scheduler

    @property
    def running(self) -> int:
        return 0 if self._engine is None else len(self._engine.scheduler.running)

    @property
    def waiting(self) -> int:
        return max(0, len(self._open) - self.running)

    @property
    def cache_usage(self) -> float:
        return 0.0 if self._engine is None else self._engine.scheduler.usage

    @property
    def max_request_tokens(self) -> float:
        """The longest text that the cache holds for one request. Its last token is never read."""
        return self.engine.budget.longest + 1

    def pace_streams(self, seconds_a_request: float, longest: float) -> None:
        """Makes streams wait between outputs, for this long for each decoding request. First and last tokens do not."""
        self._reporter.pause, self._reporter.longest = seconds_a_request, longest

    @property
    def is_idle(self) -> bool:
        return not (self._open or self.is_running())

    def _new_engine(self) -> OnlineEngine:
        with self._using_model():
            self._engine = engine = self._make_engine()
        return engine

    def _make_engine(self) -> OnlineEngine:
        return OnlineEngine(self.model, self.continuous_batching_config, self._requests, self._reporter, self._method)

    @contextmanager
    def _using_model(self) -> Iterator[None]:
        """The thread could not write to an inference tensor."""
        with on_device(home_device(self.model)), torch.inference_mode(False), torch.no_grad(), evaluating(self.model):
            yield

    def warmup(self) -> None:
        with self._stepping, self._using_model():
            self._warm_up()
        self.warmed_up = True

    def _warm_up(self) -> None:
        self.engine.warm_up(capture=self._requests is None or self._requests >= _WORTH_CAPTURING)

    def start(self) -> None:
        """The model is in evaluation mode from here until the thread has ended."""
        if not self.is_running():
            self._stopping, self._hard, self.fatal_error = False, False, None
            self._outbox.set_open(True)
            begun = threading.Event()
            self._thread = threading.Thread(target=self._run, args=(begun,), name="hybridlm-batching", daemon=True)
            try:
                self._thread.start()
            finally:  # also after an interrupt, since a thread that has not begun cannot be joined
                begun.wait(_START_SECONDS)

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """The open requests are finished first. With `hard_stop`, or if the wait is interrupted, they fail."""
        with self._changed:
            if self._pauses and block:
                raise RuntimeError("A paused manager cannot finish its requests. Leave pause() before calling stop().")
            self._stopping = True
            if hard_stop:
                self._stop_hard()
            self._changed.notify_all()
        if block:
            try:
                self.join(timeout=timeout)
            except BaseException:
                self._stop_hard()
                self.join(timeout=timeout)
                raise
        if keep_for_next_session:
            self._keep(self)

    def _stop_hard(self) -> None:
        with self._changed:
            self._stopping = self._hard = True
            self._changed.notify_all()

    def abandon(self, error: BaseException) -> None:
        """Fails the open requests as if the loop had died of `error`, without waiting for its thread."""
        with self._changed:
            self.fatal_error, ended = self.fatal_error or error, list(map(copy.copy, self._open.values()))
            for request in ended:
                request.end(_died(self.fatal_error))
            self._outbox.put(list(map(Report.of, ended)))
            self._open, self._copies = {}, {}
            self._stop_hard()
        self._outbox.set_open(False)

    def join(self, stop_trigger_time: float | None = None, timeout: float | None = None) -> None:
        """Waits on the outbox first, because Python takes a thread for ended once a join was interrupted."""
        if self._thread is not None and self._thread.ident is not None and self._outbox.wait_closed(timeout):
            self._thread.join(timeout if self.fatal_error is None else _ABANDONED_SECONDS)

    def destroy(self) -> None:
        """Stops, and frees the pool."""
        self.stop()
        self._engine = None

    def reset(self) -> None:
        """Readies an idle manager for another caller, who gets none of the outputs that the last one left."""
        self._outbox, self._copies, self._stopping, self.fatal_error = Outbox(), {}, False, None
        self.watches_model = self.compares_values = True
        self._factory = RequestFactory(self.model, self.generation_config, self.continuous_batching_config)

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """No pass runs within it, and no snapshot outlives it, so the weights may change. Yields the bytes released.

        With `release_memory` the pool is freed, and running requests read their tokens again afterwards.
        """
        with self._changed:
            self._pauses += 1
        try:
            with self._stepping:
                with torch.inference_mode(False), torch.no_grad():
                    self.engine.expect_changes()
                self._deliver()
                yield self.engine.scheduler.release_memory() if release_memory else None
        finally:
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    def add_request(
        self,
        input_ids: Iterable[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **settings: object,
    ) -> str | None:
        """Returns the request's id, or None once the manager is stopping. An invalid request fails at once."""
        input_ids = list(input_ids) if isinstance(input_ids, Iterator) else input_ids  # each copy reads it
        request_id = f"req_{next(self._numbers)}" if request_id is None else request_id
        names = [request_id]
        try:
            names = self.names(request_id, settings)
            requests = [
                self._request(*pair, input_ids, max_new_tokens, eos_token_id, settings) for pair in enumerate(names)
            ]
        except ValueError as error:
            requests = [Request(name) for name in names]
            for request in requests:
                request.end(str(error))
        with self.together():
            if self._stopping and self.fatal_error is None:
                return None
            if taken := [name for name in names if name in self._open]:
                raise ValueError(f"The request {taken[0]!r} is still open. Give each request an id of its own.")
            if self.waiting >= self.queue_limit:
                raise queue.Full(
                    f"{self.queue_limit} requests are waiting, which is the limit. Try again later, or raise "
                    "`max_queue_size`."
                )
            for request in requests:
                request.streaming, request.timestamps = streaming, [] if record_timestamps else None
                request.arrival = self._arrival
                if self.fatal_error is not None:
                    request.end(_died(self.fatal_error))
                if request.ended:
                    self._outbox.put([Report.of(request)])
                else:
                    self._open[request.id] = request
                    self._arrived.append(request)
            if len(names) > 1 and request_id in self._open:
                self._copies[request_id] = names, len(names)
        return request_id

    def add_requests(
        self,
        inputs: Iterable[Iterable[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **settings: object,
    ) -> list[str | None]:
        with self.together():
            options = {"max_new_tokens": max_new_tokens, "streaming": streaming, "record_timestamps": record_timestamps}
            return [self.add_request(ids, **options, **settings) for ids in inputs]  # type: ignore[arg-type]

    def validate(
        self, input_ids: Iterable[int], max_new_tokens: object = None, eos_token_id: object = None, **settings: object
    ) -> None:
        """Raises the ValueError that this request would fail with."""
        self._request(0, "", input_ids, max_new_tokens, eos_token_id, {"seed": 0, **settings})

    def check_inputs(self, inputs: Sequence[Iterable[int]]) -> None:
        """Raises a ValueError unless all processes that share the model have these prompts."""

    def run_job(self, job: Callable[[], T]) -> T:
        """Runs a job that adds requests in the process that leads, and gives every process its result."""
        return job()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Requests that are added within it arrive in one pass, and so can wait for each other's prefixes."""
        with self._changed:
            self._arrival, self._together = self._arrival + (not self._together), self._together + 1
            try:
                yield
            finally:
                self._together -= 1
                self._changed.notify_all()

    def names(self, request_id: str, settings: dict[str, object]) -> list[str]:
        """Returns the ids of a request's outputs, one for each of its `n` copies."""
        return [*(f"{request_id}__child#{copy}" for copy in range(self._factory.copies(settings) - 1)), request_id]

    def cancel_request(self, request_id: str) -> None:
        """No last output is sent, and those that nobody has taken yet are dropped."""
        with self._changed:
            for name in self._copies.pop(request_id, ([request_id], 1))[0]:
                self._outbox.forget(name)
                if name in self._open:
                    self._cancelled.append(self._close(name))
            self._changed.notify_all()

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> RequestOutput | None:
        return self._outbox.take(request_id, timeout)

    def __iter__(self) -> Iterator[RequestOutput]:
        """Yields every output, until the manager has stopped."""
        while (output := self.get_result()) is not None:
            yield output

    def request_id_iter(self, request_id: str) -> Iterator[RequestOutput]:
        """Yields a request's outputs, until it has ended or was cancelled."""
        while True:
            with self._changed:
                more = request_id in self._open and self.is_running()
            if (output := self.get_result(request_id, 0.1 if more else 0)) is not None:
                yield output
            if output.is_finished() if output is not None else not more:
                return

    def register_result_handler(self, request_id: str, callback: Handler) -> None:
        self._outbox.register(request_id, callback)

    def _request(
        self, copy: int, name: str, ids: object, most: object, ends: object, settings: dict[str, object]
    ) -> Request:
        if self.fatal_error is not None:
            raise ValueError(_died(self.fatal_error))
        request, longest = self._factory.request(name, copy, ids, most, ends, settings), self.max_request_tokens
        if request.adapter is not None:
            self.engine.check_adapter(request.adapter)
        if (length := len(request.prompt) + request.max_tokens) > longest:
            may_end = (
                request.stop_token_ids or request.callbacks or not request.has_length
            )  # it fails only at the limit
            needed = max(len(request.prompt), longest) if may_end else length - 1
            request.overflow = (
                f"This request needs room for {needed:.0f} tokens, "
                f"but the cache holds at most {longest - 1:.0f} for one request. Shorten it, or raise `num_blocks` or "
                "`max_memory_percent`."
            )
            request.max_tokens = longest - len(request.prompt)
            if request.max_tokens < 1 or not may_end:
                raise ValueError(request.overflow)
        return request

    def _run(self, begun: threading.Event) -> None:
        error, modes = "The manager was stopped before this request had finished.", ExitStack()
        try:
            modes.enter_context(self._using_model())
            begun.set()
            self._loop()
        except BaseException as fatal:
            logging.getLogger("hybridlm").exception("hybridlm: the batching loop has died.")
            self.fatal_error = self.fatal_error or fatal
            error = _died(self.fatal_error)
        with modes, self._stepping, self._changed:
            self._deliver()
            if self._open or self._cancelled or self.fatal_error is not None or (self._engine and self._engine.busy):
                self._engine = None
            elif self._engine is not None:
                self._engine.release_model()
            for request in self._open.values():
                request.end(error)
                self._reporter.reports.append(Report.of(request))
            self._stopping, self._arrived, self._cancelled = True, [], []
            self._deliver()
        self._outbox.set_open(False)

    def _loop(self) -> None:
        with self._stepping:
            engine, go_on = self.engine, True
            engine.watches_model = self.watches_model
            engine.compares_values = self.compares_values and self.continuous_batching_config.allow_block_sharing
            engine.release_model()
        while go_on:
            *_, go_on = news = self._wait_for_news(engine)
            with self._stepping:
                self._advance(engine, news)
                self._deliver()

    def _wait_for_news(self, engine: OnlineEngine) -> News:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._pauses and (self._arrived or self._cancelled or self._stopping or engine.busy)
            )
            arrived, cancelled, self._arrived, self._cancelled = self._arrived, self._cancelled, [], []
            return News(arrived, cancelled, not self._hard and (not self._stopping or bool(arrived) or engine.busy))

    @staticmethod
    def _advance(engine: OnlineEngine, news: News) -> None:
        for request in news.arrived:
            engine.scheduler.add(request)
        for request in news.cancelled:
            if not request.ended:
                engine.end(request, "The request was cancelled.")
        if news.go_on and engine.busy:
            engine.step()

    def _deliver(self) -> None:
        if self._reporter.reports:
            with self._changed:  # a request that was cancelled meanwhile sends no output
                reports = [
                    report for report in self._reporter.reports if self._open.get(report.request.id) is report.request
                ]
                self._outbox.put(reports)
                for name in {report.request.id for report in reports if report.request.ended}:
                    self._close(name)
            self._reporter.reports.clear()

    def _close(self, name: str) -> Request:
        names, still_open = self._copies.pop(parent := name.rpartition("__child#")[0] or name, ([], 0))
        if still_open > 1:
            self._copies[parent] = names, still_open - 1
        return self._open.pop(name)


def _died(error: BaseException) -> str:
    return f"The batching loop has died of {type(error).__name__}: {error}"
