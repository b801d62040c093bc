"""The manager of each process that shares a model in continuous batching. The first takes the requests."""

import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from transformers import LogitsProcessorList

from ..runtime.batching.budget import Budget
from ..runtime.batching.guard import Guard
from ..runtime.batching.manager import Manager, News
from ..runtime.batching.online import OnlineEngine
from ..runtime.callbacks import Callbacks
from ..runtime.ends import Ends
from ..runtime.engine import SchedulerOutput
from ..runtime.others import Limits
from ..runtime.request import Request
from ..runtime.resolved import resolve_model
from .engine import SharedEngine
from .peers import Peers

T = TypeVar("T")
_SAME_SETTINGS = ("allow_block_sharing", "use_async_batching", "use_cuda_graph", "max_batch_tokens")


class _Order(NamedTuple):
    """What the first process tells the others before each step. A request goes by its `id()` in that process.

    arrived: the fields of each new request. schedule: that of the step, or None if there is no step.
    result: in the last order, that of `run_job`.
    """

    arrived: dict[int, dict[str, Any]]
    cancelled: list[int]
    go_on: bool
    schedule: SchedulerOutput | None
    result: object


class SharedManager(Manager):
    """All processes make it, warm it up and start it together. The others run until the first has stopped."""

    _agreed: tuple[Budget, list[int | None]] | None = None  # and the windows of all processes' page tables
    _result: object = None
    _raised = False

    @property
    def leads(self) -> bool:
        return self._peers.link.rank == 0

    @property
    def _peers(self) -> Peers:
        return self.model.base_model.peers

    def _make_engine(self) -> OnlineEngine:
        """Only the first call communicates, since the processes do not make their later engines at the same time."""
        config, method, peers = self.continuous_batching_config, self._method, self._peers
        arguments = (self.model, config, self._requests, self._reporter, method, peers)
        if self._agreed is None:
            peers.check_batchable(self.model)
            own: str | tuple[object, ...]
            try:
                engine = SharedEngine(*arguments)
                settings = [getattr(config, name) for name in _SAME_SETTINGS]
                own = (
                    (*settings, method and (method.most, method.constant)),
                    engine.budget,
                    [*engine.scheduler.pool.tables],
                )
            except ValueError as error:
                own = str(error)
            found = peers.link.exchange("init_continuous_batching()", own)
            if refusals := [refusal for refusal in found if isinstance(refusal, str)]:
                raise ValueError(refusals[0])
            all_settings, budgets, windows = zip(*found)
            _require_same(all_settings, "settings for batching or drafting")
            self._agreed = _least(budgets), [window for some in windows for window in some]
        else:
            engine = SharedEngine(*arguments)
        engine.agree(*self._agreed)
        return engine

    def warmup(self) -> None:
        self._peers.check_batchable(self.model)
        super().warmup()

    def _warm_up(self) -> None:
        with self._in_step("warmup()", lambda: None):
            super()._warm_up()

    def start(self) -> None:
        if not self.is_running():
            self._peers.check_batchable(self.model)
            self._engine = self.engine  # or the thread and the first request would each make one
            self._peers.link.busy, self._peers.link.leaving = True, False
            self._result, self._raised = None, False
            super().start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Without `hard_stop` it raises the error that the loop has died of, so that no process's script goes on."""
        super().stop(block, timeout, keep_for_next_session, hard_stop)
        if self.fatal_error is not None and not self._raised:
            self._raised = True
            if not hard_stop:
                raise self.fatal_error

    def _stop_hard(self) -> None:
        super()._stop_hard()
        if self.is_running() and not self.leads:
            self._peers.link.leaving = True

    def pause(self, release_memory: bool = False) -> NoReturn:
        raise ValueError(
            "pause() is not supported under tp_size, pp_size or ep_size. Stop the manager in every process, change the "
            "model, and start it again."
        )

    def add_request(self, *arguments: Any, **settings: Any) -> str | None:
        if not self.leads:
            raise ValueError(
                "Under tp_size, pp_size or ep_size only the first process takes requests and gets their outputs. Add "
                "them under `if manager.leads:`, or call generate_batch in every process."
            )
        return super().add_request(*arguments, **settings)

    def check_inputs(self, inputs: Sequence[Iterable[int]]) -> None:
        _require_same(self._peers.link.exchange("generate_batch()", list(map(_checksum, inputs))), "prompts")

    def run_job(self, job: Callable[[], T]) -> T:
        if self.leads:
            self._result = job()
        else:
            self.join()
        if self._result is None:
            raise self.fatal_error or RuntimeError("The first process has stopped before its job was done.")
        return self._result  # type: ignore[return-value]

    @contextmanager
    def _in_step(self, call: str, on_failure: Callable[[], None]) -> Iterator[None]:
        """It uses none of the model's groups, on which the caller's thread may be communicating meanwhile."""
        peers, resolved = self._peers, resolve_model(self.model.get_decoder())
        hooks, limits = zip(*peers.link.exchange(call, (Ends.of(self.model).observed, resolved.own_limits())))
        _require_same(hooks, "hooks on the embedding or the head")
        peers.limits = Limits(*map(any, zip(*limits)))
        resolved.follow(peers.limits)
        with peers.link.watching(on_failure, self._stop_hard if self.leads else lambda: None):
            yield

    def _loop(self) -> None:
        """The engine's own look for changes follows the clock, and would part the processes. Here a change is fatal."""
        link = self._peers.link
        try:
            guard = Guard(self.model, self.compares_values) if self.watches_model else None
            observed = any(link.exchange("start()", guard is not None and guard.observed))
            with self._in_step("start()", self._abandon):
                with self._stepping:
                    engine = self.engine
                    assert isinstance(engine, SharedEngine)
                    engine.watches_model = False
                    engine.release_model()
                known, go_on = weakref.WeakValueDictionary[int, Request](), True
                while go_on:
                    news, on_schedule = self._lead(engine) if self.leads else self._follow(known)
                    with self._stepping:
                        if guard is not None and (news.arrived or engine.busy):
                            _refuse_changes(guard, engine, bool(news.arrived))
                        if observed and news.arrived:  # what a hook computes may have changed since the last ones came
                            engine.scheduler.forget_prefixes()
                        engine.scheduler.on_schedule = on_schedule
                        self._advance(engine, news)
                        on_schedule(None)
                        link.check()  # an aborted collective leaves wrong tokens
                        self._deliver()
                    go_on = news.go_on
        except BaseException:
            self._reporter.reports.clear()
            raise
        finally:  # whether a process may keep its engine would depend on its open requests
            self._engine, link.busy = None, False

    def _lead(self, engine: OnlineEngine) -> tuple[News, Callable[[SchedulerOutput | None], None]]:
        """Returns the step's news, and a function whose first call sends them with the step's schedule."""
        news = self._wait_for_news(engine)
        arrived = {id(request): _fields(request) for request in news.arrived}
        unsent = [
            _Order(arrived, list(map(id, news.cancelled)), news.go_on, None, None if news.go_on else self._result)
        ]

        def send(schedule: SchedulerOutput | None) -> None:
            if unsent:
                self._peers.link.share(unsent.pop()._replace(schedule=schedule))

        return news, send

    def _follow(
        self, known: weakref.WeakValueDictionary[int, Request]
    ) -> tuple[News, Callable[[SchedulerOutput | None], None]]:
        """Returns the first process's news, and a function whose first call checks the schedule against that one's."""
        order: _Order = self._peers.link.share()
        arrived = {key: Request(**values) for key, values in order.arrived.items()}
        known.update(arrived)
        cancelled = [request for key in order.cancelled if (request := known.get(key)) is not None]
        self._result, unchecked = order.result, [order.schedule]

        def check(schedule: SchedulerOutput | None) -> None:
            if unchecked and unchecked.pop() != schedule:
                raise RuntimeError(f"The first process has scheduled {order.schedule}, but this one {schedule}.")

        return News(list(arrived.values()), cancelled, order.go_on), check

    def _abandon(self) -> None:
        self.abandon(self._peers.link.error())


def _least(budgets: Sequence[Budget]) -> Budget:
    """A limit that is None in one process is so in all, since they have the same settings."""
    return Budget._make(None if None in limits else min(limits) for limits in zip(*budgets))


def _fields(request: Request) -> dict[str, Any]:
    """The caller's own code stays in the first process. The others need to know only that a request has some."""
    values = {field.name: getattr(request, field.name) for field in fields(request)}
    values["token_mask"] = request.token_mask and _allow_all
    values["callbacks"] = request.callbacks and Callbacks(torch.empty(0, device="cpu"), LogitsProcessorList(), [])
    return values


def _allow_all(generated: list[int]) -> None:
    return None


def _refuse_changes(guard: Guard, engine: OnlineEngine, has_news: bool) -> None:
    change = guard.change(engine.runner(None).resolved.graphs.misses, time.perf_counter() * has_news)
    if change is None and has_news and not engine.busy and guard.values_changed():
        change = "a weight"
    if change is not None:
        raise RuntimeError(
            f"The model changed while its manager ran: {change} is no longer the same. Under tp_size, pp_size or "
            "ep_size, change it only while no manager runs."
        )


def _checksum(ids: Iterable[int]) -> int | None:
    """None for what cannot be read twice, and for a prompt that will fail as a request."""
    with suppress(TypeError, ValueError):
        return None if isinstance(ids, Iterator) else zlib.crc32(repr(list(map(int, ids))).encode())
    return None


def _require_same(values: Sequence[object], what: str) -> None:
    if any(value != values[0] for value in values):
        raise ValueError(
            f"The processes that share a model by tp_size, pp_size or ep_size have different {what}. Give all of them "
            "the same."
        )
