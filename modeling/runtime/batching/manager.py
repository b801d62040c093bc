"""The interface of transformers' ContinuousBatchingManager, around a thread that turns our engine."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput

from ...compat.serving import ServerView
from ..drafting.method import Method
from ..stepper import LanguageModel
from .defaults import Defaults
from .engine import Engine, too_long
from .outbox import Handler, Outbox
from .request import Request
from .scheduler import Scheduler

DEFAULT_QUEUE = 65536
_WORTH_CAPTURING = 32  # requests from which a job wins back the capture of all graphs at its start


class Manager(ServerView):
    """Every method may be called from any thread."""

    def __init__(
        self,
        model: LanguageModel,
        generation_config: GenerationConfig,
        config: ContinuousBatchingConfig,
        defaults: Defaults,
        requests: int | None,
        keep: Callable[["Manager"], None],
        method: Method | None,
    ) -> None:
        """`requests` is how many will come, if that is known. `keep` offers this manager to the model's next call."""
        self.model, self.generation_config, self.continuous_batching_config = model, generation_config, config
        self.queue_limit, self.warmed_up = config.max_queue_size or DEFAULT_QUEUE, False
        self.fatal_error: BaseException | None = None
        self._defaults, self._requests, self._keep, self._numbers = defaults, requests, keep, count()
        self._outbox, self._reports = Outbox(), list[GenerationOutput]()
        self._method = method
        self._engine: Engine | None = None
        self._thread: threading.Thread | None = None
        self._turning = threading.RLock()  # held by whoever drives the engine
        self._changed = threading.Condition()  # it guards all the attributes below
        self._open: dict[str, Request] = {}
        self._marks: dict[str, int] = {}  # a number for each adapter
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._stopping, self._hard, self._pauses = False, False, 0
        self._new_engine()  # a budget that cannot work is refused here

    @property
    def engine(self) -> Engine:
        return self._engine or self._new_engine()

    @property
    def scheduler(self) -> Scheduler:
        return self.engine.scheduler

    def _new_engine(self) -> Engine:
        reports = self._reports
        with torch.inference_mode(False):  # the loop's thread could not write to an inference tensor
            self._engine = Engine(
                self.model,
                self.continuous_batching_config,
                self._requests,
                lambda r: reports.append(r.output()),
                self._method,
            )
        return self._engine

    def warmup(self) -> None:
        with self._turning, torch.inference_mode(False), torch.no_grad():
            self.engine.warm_up(capture=self._requests is None or self._requests >= _WORTH_CAPTURING)
        self.warmed_up = True

    def start(self) -> None:
        if not self.is_running():
            self.engine.scheduler.forget_prefixes()
            self._stopping = self._hard = False
            self.fatal_error = None
            self._thread = threading.Thread(target=self._run, name="hybridlm-batching", daemon=True)
            self._outbox.set_open(True)
            self._thread.start()

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """The open requests are finished first, or with `hard_stop` failed."""
        with self._changed:
            if self._pauses and block:
                raise RuntimeError("A paused manager cannot finish its requests. Leave pause() before calling stop().")
            self._stopping, self._hard = True, self._hard or hard_stop
            self._changed.notify_all()
        if block:
            self.join(timeout=timeout)
        if keep_for_next_session:
            self._keep(self)

    def join(self, stop_trigger_time: float | None = None, timeout: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def destroy(self) -> None:
        """Stops, and frees the pool."""
        self.stop()
        self._engine = None

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """No pass runs within it, and no snapshot outlives it, so the weights may change. Yields the bytes released.

        With `release_memory` the pool is freed, and running requests read their tokens again afterwards.
        """
        with self._changed:
            self._pauses += 1
        try:
            with self._turning:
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
        **sampling: object,
    ) -> str | None:
        """Returns the request's id, or None once the manager is stopping. An invalid request fails at once."""
        input_ids = list(input_ids) if isinstance(input_ids, Iterator) else input_ids  # each copy reads it
        with self._changed:
            if self._stopping and self.fatal_error is None:
                return None
            request_id = f"req_{next(self._numbers)}" if request_id is None else request_id
            if request_id in self._open:
                raise ValueError(f"The request {request_id!r} is still open. Give each request an id of its own.")
            if len(self._open) - self.running >= self.queue_limit:
                raise queue.Full(
                    f"{self.queue_limit} requests are waiting, which is the limit. Try again later, or raise "
                    "`max_queue_size`."
                )
            for copy, name in enumerate(self.names(request_id)):
                try:
                    request = self._defaults.request(name, copy, input_ids, max_new_tokens, eos_token_id, sampling)
                    self._check(request)
                except ValueError as error:
                    failed = Request(name)
                    failed.end(str(error))
                    self._outbox.put([failed.output()])
                    continue
                request.streaming, request.timestamps = streaming, [] if record_timestamps else None
                self._open[name] = request
                self._arrived.append(request)
            self._changed.notify_all()
        return request_id

    def add_requests(
        self,
        inputs: Iterable[Iterable[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **sampling: object,
    ) -> list[str | None]:
        with self.together():
            options = {"max_new_tokens": max_new_tokens, "streaming": streaming, "record_timestamps": record_timestamps}
            return [self.add_request(ids, **options, **sampling) for ids in inputs]  # type: ignore[arg-type]

    def validate(
        self, input_ids: Iterable[int], max_new_tokens: object = None, eos_token_id: object = None, **sampling: object
    ) -> None:
        """Raises the ValueError that this request would fail with."""
        self._check(self._defaults.request("", 0, input_ids, max_new_tokens, eos_token_id, sampling))

    def together(self) -> AbstractContextManager[object]:
        """Requests that are added within it arrive in one pass, and so can wait for each other's prefixes."""
        return self._changed

    def names(self, request_id: str) -> list[str]:
        """The ids of a request's outputs, one for each of `num_return_sequences`."""
        return [*(f"{request_id}__child#{copy}" for copy in range(self._defaults.copies - 1)), request_id]

    @property
    def running(self) -> int:
        return 0 if self._engine is None else len(self._engine.scheduler.active_requests)

    def cancel_request(self, request_id: str) -> None:
        """No last output is sent, and those that nobody has taken yet are dropped."""
        with self._changed:
            for name in self.names(request_id):
                self._outbox.forget(name)
                if name in self._open:
                    self._cancelled.append(self._open.pop(name))
            self._changed.notify_all()

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> GenerationOutput | None:
        return self._outbox.take(request_id, timeout)

    def __iter__(self) -> Iterator[GenerationOutput]:
        """Every output, until the manager has stopped."""
        while (output := self.get_result()) is not None:
            yield output

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        """A request's outputs, until it has ended or was cancelled."""
        while True:
            with self._changed:
                more = request_id in self._open and self.is_running()
            if (output := self.get_result(request_id, 0.1 if more else 0)) is not None:
                yield output
            if output.is_finished() if output is not None else not more:
                return

    def register_result_handler(self, request_id: str, callback: Handler) -> None:
        self._outbox.register(request_id, callback)

    def _check(self, request: Request) -> None:
        if self.fatal_error is not None:
            raise ValueError(_died(self.fatal_error))
        if request.adapter is not None:
            self.engine.check_adapter(request.adapter)
            request.mark = self._marks.setdefault(request.adapter, len(self._marks) + 1) * self.model.config.vocab_size
        # A request with end tokens may end in time, so it fails only when it reaches the limit.
        needed = len(request.prompt) + (0 if request.stop_token_ids else request.max_tokens - 1)
        if needed > (longest := self.engine.budget.longest):
            raise ValueError(too_long(needed, longest))

    def _run(self) -> None:
        error = "The manager was stopped before this request had finished."
        try:
            with torch.no_grad():
                while self._turn():
                    pass
        except BaseException as fatal:
            logging.getLogger("hybridlm").exception("hybridlm: the batching loop has died.")
            self.fatal_error, error = fatal, _died(fatal)
        with self._turning, self._changed:
            for request in self._open.values():
                request.end(error)
                self._reports.append(request.output())
            if self._open or self.fatal_error is not None:
                self._engine = None
            elif self._engine is not None:
                self._engine.scheduler.forget_prefixes()
            self._stopping, self._arrived, self._cancelled = True, [], []
            self._deliver()
        self._outbox.set_open(False)

    def _turn(self) -> bool:
        """Returns whether to go on."""
        engine = self.engine
        with self._changed:
            self._changed.wait_for(
                lambda: not self._pauses and (self._arrived or self._cancelled or self._stopping or engine.busy)
            )
            arrived, cancelled, self._arrived, self._cancelled = self._arrived, self._cancelled, [], []
            go_on = not self._hard and (not self._stopping or bool(arrived) or engine.busy)
        with self._turning:
            engine.scheduler.waiting_requests.extend(arrived)
            for request in cancelled:
                engine.end(request, "The request was cancelled.", report=False)
            if go_on and engine.busy:
                engine.turn()
            self._deliver()
        return go_on

    def _deliver(self) -> None:
        if self._reports:
            with self._changed:
                # A request that was cancelled meanwhile sends no output.
                outputs = [
                    o
                    for o in self._reports
                    if o.request_id in self._open and self._open[o.request_id].created == o.created_time
                ]
                self._outbox.put(outputs)
                for output in outputs:
                    if output.is_finished():
                        del self._open[output.request_id]
            self._reports.clear()


def _died(error: BaseException) -> str:
    return f"The batching loop has died of {type(error).__name__}: {error}"
