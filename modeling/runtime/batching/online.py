"""Continuous batching on the engine: requests start as soon as there is room, and leave as soon as they end."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import cast

import torch
from torch import nn
from transformers import ContinuousBatchingConfig

from ...compat.peft_layers import with_adapter
from ...ops.backends import has_kernels
from ...ops.checksum.entry import checksums
from ...ops.linear.entry import MAX_DENSE_ROWS
from ...state.flat_batch import BatchShape, ForwardBatch
from ...state.pool import StatePool
from ..buckets import batched, batched_shapes, padded
from ..drafting.costs import Load
from ..drafting.method import Method
from ..drafting.speculator import StateSpeculator
from ..ends import Ends, LanguageModel, home_device
from ..engine import Engine
from ..request import Request, error_text
from ..resolved import resolve_model
from ..runner import ModelRunner
from ..sampler import Sampler
from .adapters import BASE, Mixture
from .budget import plan_budget
from .guard import Guard
from .scheduler import MAX_CHUNKS, Scheduler

_PAGES_A_SLOT = 16  # the pool starts with this many pages for each slot, and grows
_WARMED_DRAFTS = 256  # a round with more drafts in all is captured when it comes a second time


class OnlineEngine(Engine):
    """`report` gets the requests that have new tokens or have ended.

    watches_model: it looks for changes to the model before every pass.
    compares_values: it also reads all weights before a new request uses an earlier one's prefix.
    """

    scheduler: Scheduler

    def __init__(
        self,
        model: LanguageModel,
        config: ContinuousBatchingConfig,
        requests: int | None,
        report: Callable[[list[Request]], None],
        method: Method | None = None,
    ) -> None:
        self._model, self._report, self._method, self._device = model, report, method, home_device(model)
        resolved = resolve_model(decoder := model.get_decoder())
        # A drafter's layers count against the memory as if they followed the model's.
        extra = {} if method is None else {len(decoder.blocks) + i: spec for i, spec in method.specs.items()}
        budget = plan_budget(config, resolved.specs | extra, model.dtype, self._device, requests, resolved.devices)
        pool, graphs, ahead = StatePool(resolved.specs), config.use_cuda_graph, config.use_async_batching
        pool.resize(budget.slots, min(budget.pages, _PAGES_A_SLOT * budget.slots), budget.pages)
        self.budget, self.watches_model, self.compares_values = budget, True, config.allow_block_sharing
        self._graphs = graphs is None or all(graphs if isinstance(graphs, tuple) else [graphs])
        self._guard: Guard | None = None
        self._runners: dict[str | None, ModelRunner] = {}
        # A job of known size or a seeded one has to repeat. The passes of a service depend on the clock anyway.
        self._timed = requests is None and config.seed is None
        self._adapters: dict[str | None, int] = {None: 0}
        scheduler = Scheduler(pool, budget, config.allow_block_sharing, self.turn)
        super().__init__(scheduler, self._new_sampler(), None, has_kernels(self._device) if ahead is None else ahead)

    @property
    def busy(self) -> bool:
        return bool(self._pending or self.scheduler.running or self.scheduler.waiting)

    def runner(self, adapter: str | None) -> ModelRunner:
        """Applies one adapter alone. It shares every weight, and has its own graphs. An unknown name raises."""
        if adapter == BASE and self._mixture is not None:
            return self._mixture.bare
        if adapter not in self._runners:
            self._runners[adapter] = self._new_runner(adapter)
        return self._runners[adapter]

    def _new_runner(self, adapter: str | None) -> ModelRunner:
        model = self._model
        if adapter is not None:
            self.check_adapter(adapter)
            model = cast(LanguageModel, with_adapter(cast(nn.Module, model), None if adapter == BASE else adapter))
        return ModelRunner(model.get_decoder(), Ends.of(model))

    @cached_property
    def _mixture(self) -> Mixture | None:
        return Mixture.of(self._model, self.runner(None))

    def turn(self, adapter: str | None) -> str | None:
        return BASE if self._mixture is not None and adapter in self._mixture.rows else adapter

    def adapted(self, runner: ModelRunner, requests: list[Request], tokens: int) -> tuple[ModelRunner, tuple[int, ...]]:
        """For a few tokens with one adapter, the projections' own kernels apply it with fewer launches.

        That takes graphs for each adapter, so one that is not active gets them only for a request that runs alone.
        """
        if (mixture := self._mixture) is None or runner is not mixture.bare:
            return runner, ()
        rows = tuple([mixture.rows[request.adapter] for request in requests])
        if not any(rows):
            return runner, ()
        if tokens <= MAX_DENSE_ROWS and set(rows) == {mixture.rows.get(None)}:
            return self.runner(None), ()
        if len(requests) == 1 and requests[0].state.length >= len(requests[0].tokens) - 1:
            with suppress(ValueError):  # the model has just changed, which the guard is about to find
                return self.runner(requests[0].adapter), ()
        return mixture.mixed, rows

    def check_adapter(self, name: str) -> None:
        if name not in (names := [*getattr(self._model, "peft_config", ()), BASE]):
            raise ValueError(
                f"`adapter` is {name!r}, but the model has only {', '.join(map(repr, names))}. Load it first."
            )

    def pad(self, shape: BatchShape, kept: int = 1) -> BatchShape | None:
        return batched(shape, self.budget.requests, MAX_CHUNKS, kept) if self._graphs else None

    def report(self, requests: list[Request]) -> None:
        self._report(requests)

    def step(self) -> None:
        self._look_for_changes()
        if self.speculator is None:
            self._set_speculator(self._method)
        for request in self.scheduler.admit(self._salt):
            try:
                self.runner(self.turn(request.adapter))
                self.sampler.add(request)
            except ValueError as error:  # its adapter has gone since it was added
                self._fail(request, error)
        super().step()

    def expect_changes(self) -> None:
        """The model may change before the next pass, and the running requests are to go on under it."""
        self.synchronize()
        self.release_model()

    def release_model(self) -> None:
        """Forgets all that follows from the model as it is."""
        self.scheduler.forget_prefixes()
        self._guard, self._runners = None, {}
        vars(self).pop("_mixture", None)
        self._set_speculator(None)

    def warm_up(self, capture: bool) -> None:
        """Compiles the kernels, and with `capture` makes every graph of a plain pass, and those of small rounds."""
        own = ModelRunner(self._model.get_decoder(), ends := Ends.of(self._model))
        if not (has_kernels(self._device) and own.runs_ahead(False) and own.works_in_place(ends.like, False)):
            return
        mixture = Mixture.of(self._model, own)
        active = None if mixture is None else mixture.rows.get(None)
        if mixture is not None and any(mixture.rows.values()):
            if capture and not mixture.mixed.resolved.compiled:  # or the first request to run alone would compile
                for name in {row: name for name, row in mixture.rows.items() if row not in (0, active)}.values():
                    self._warm_up(self._new_runner(name), False)
            self._warm_up(mixture.mixed, capture)
        usual = own if mixture is None or active != 0 else mixture.bare
        self._warm_up(usual, capture, MAX_DENSE_ROWS if active else None)

    def _warm_up(self, runner: ModelRunner, capture: bool, most: int | None = None) -> None:
        """`most` is the number of tokens beyond which passes go to another runner."""
        pool, budget, ends = self.scheduler.pool, self.budget, runner.ends
        assert ends is not None
        layers, token = self._method and self._method.layers, ends.like.new_zeros(1, dtype=torch.long)
        kept = int(layers is None)
        batch = ForwardBatch(pool, pool.add(1), [1], 1, kept, hidden_layers=layers or ())
        runner.execute(batch, token, lambda _: None)
        shapes = batched_shapes(budget.requests, MAX_CHUNKS, budget.tokens, kept) if capture and self._graphs else []
        for shape in (shape for shape in shapes if most is None or shape.tokens <= most):
            for _ in range(2):  # the second call captures
                runner.execute(batch, token, lambda _, bucket=shape: bucket)  # type: ignore[misc]
        pool.free(batch.sequences)
        if capture and not most and budget.paced and budget.tokens > budget.paced:
            # The allocator then holds a large pass's memory.
            spare = StatePool(runner.resolved.specs, recurrent=False)
            runner.launch(ends.like, ForwardBatch(spare, spare.add(1), [budget.tokens], 0, kept), True)
        if self._method is not None:
            sizes = (self.pad(BatchShape(rows, 0, rows, width=1)) for rows in range(1, budget.requests + 1))
            buckets = list({size.decodes for size in sizes if size and capture})
            self._warm_up_drafts(self._method, runner, token, buckets)
        checksums([token])  # this compiles the guard's kernel, and waits for the passes so that no request has to

    def _warm_up_drafts(self, method: Method, runner: ModelRunner, token: torch.Tensor, buckets: list[int]) -> None:
        """Runs a prefill and rounds on a spare sequence, with a spare drafter. Each bucket of rows gets its graphs."""
        pool, request, rows = self.scheduler.pool, Request("", [0] * 3), 1

        def pad(shape: BatchShape) -> BatchShape | None:
            return None if shape.prefills else self.pad(shape._replace(decodes=rows, tokens=rows * shape.width))

        speculator, (request.sequence,), request.index = method.speculator(self._model, pad), pool.add(1), 0
        batch = ForwardBatch(pool, [request.state], [2], 0, hidden_layers=method.layers or ())
        runner.commit(output := runner.execute(batch, token.repeat(2), pad))
        if speculator.layers is not None:
            speculator.note(output, token.repeat(2), set())
        policy = speculator.policy
        rounds = [
            (n, k) for n in buckets for k in policy.counts if n * k <= _WARMED_DRAFTS and policy.can_gain(Load(n))
        ]
        for rows, count in sorted(2 * rounds, reverse=True) or [(1, policy.counts[0])]:  # noqa: B007
            speculator.propose({0: request}, [request], count, token, self._tokens)
            tokens = token.repeat(count + 1)
            output = runner.execute(batch._replace(counts=[count + 1], decodes=1, verifies=True), tokens, pad)
            runner.commit_drafts(output, token + 1)
            speculator.follow([request], tokens[None], output, token + 1)
        pool.pending.synchronize()
        pool.free(batch.sequences)

    def _new_sampler(self) -> Sampler:
        vocabulary = self._model.config.vocab_size
        return Sampler(self.budget.requests, vocabulary, self._device, self._fail, graphs=self._graphs)

    def _set_speculator(self, method: Method | None) -> None:
        def pad(shape: BatchShape) -> BatchShape | None:  # a drafter catches up on any number of prompts at once
            return padded(shape) if shape.prefills and self._graphs else self.pad(shape)

        self.speculator = speculator = method and method.speculator(self._model, pad, self._timed)
        self.scheduler.pool.follower = speculator if isinstance(speculator, StateSpeculator) else None

    def _fail(self, request: Request, error: Exception) -> None:
        self.end(request, error_text(error))
        self.report([request])

    def _salt(self, request: Request) -> int:
        """Adapters share no prefixes. Under a hook, only the requests that were added together do."""
        observed = (self._guard is not None and self._guard.observed) or self.runner(None).resolved.observed
        return (
            self._adapters.setdefault(request.adapter, len(self._adapters)) + (request.arrival % 2**23 << 16) * observed
        )

    def _look_for_changes(self) -> None:
        scheduler, guard = self.scheduler, self._guard
        if guard is not None:
            starting = islice(scheduler.waiting, self.budget.requests - len(scheduler.running))
            new = [request for request in starting if request.created > guard.compared]
            shared = () if (mixture := vars(self).get("_mixture")) is None else (mixture.bare, mixture.mixed)
            misses = sum(runner.resolved.graphs.misses for runner in (*self._runners.values(), *shared))
            change = guard.change(misses, max((request.created for request in new), default=0.0))
            # All their keys are made now, while the device still works. Reading the weights waits for it.
            sharing = (scheduler.finds_prefix(request, self._salt) for request in new if self.compares_values)
            if not change and new and (not scheduler.running or sum(sharing)):
                stale = resolve_model(self._model.get_decoder()) is not self.runner(None).resolved
                change = "an expert" if stale else "a weight" if guard.values_changed() else None
            if change is None:
                return
            for request in [*scheduler.running.values(), *(r for r in scheduler.waiting if r.generated or r.in_flight)]:
                message = (
                    f"The model changed while this request ran: {change} is no longer the same. Change it only while "
                    "the manager has no requests, or inside `with manager.pause():`."
                )
                self._fail(request, ValueError(message))
            self.expect_changes()
        if self.watches_model:
            self._guard, self.sampler = Guard(cast(nn.Module, self._model), self.compares_values), self._new_sampler()
            for request in scheduler.running.values():  # the vocabulary may have grown within a pause
                self.sampler.add(request)
