"""Continuous batching on the engine: requests start as soon as there is room, and leave as soon as they end."""

from collections.abc import Callable
from itertools import islice
from typing import cast

import torch
from torch import nn
from transformers import ContinuousBatchingConfig

from ...compat.peft_layers import with_adapter
from ...ops.backends import has_kernels
from ...ops.checksum.entry import checksums
from ...state.flat_batch import BatchShape, ForwardBatch
from ...state.pool import StatePool
from ..buckets import batched, batched_shapes, padded
from ..drafting.method import Method
from ..drafting.speculator import Speculator
from ..ends import Ends, LanguageModel, home_device
from ..engine import Engine
from ..request import Request
from ..resolved import resolve_model
from ..runner import ModelRunner
from ..sampler import Sampler
from .budget import plan_budget
from .guard import Guard
from .scheduler import MAX_CHUNKS, Scheduler

BASE = "__base__"  # PEFT's name for no adapter
_PAGES_A_SLOT = 16  # the pool starts with this many pages for each slot, and grows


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
        self._adapters: dict[str | None, int] = {None: 0}
        scheduler = Scheduler(pool, budget, config.allow_block_sharing)
        super().__init__(scheduler, self._new_sampler(), None, has_kernels(self._device) if ahead is None else ahead)

    @property
    def busy(self) -> bool:
        return bool(self._pending or self.scheduler.running or self.scheduler.waiting)

    def runner(self, adapter: str | None) -> ModelRunner:
        """An adapter's model shares every weight, and has graphs of its own. An unknown name is a ValueError."""
        if adapter not in self._runners:
            model = self._model
            if adapter is not None:
                self.check_adapter(adapter)
                model = cast(LanguageModel, with_adapter(cast(nn.Module, model), None if adapter == BASE else adapter))
            self._runners[adapter] = ModelRunner(model.get_decoder(), Ends.of(model))
        return self._runners[adapter]

    def check_adapter(self, name: str) -> None:
        if name not in (names := [*getattr(self._model, "peft_config", ()), BASE]):
            raise ValueError(
                f"`adapter` is {name!r}, but the model has only {', '.join(map(repr, names))}. Load it first."
            )
        if self._method is not None:
            raise ValueError("A request cannot name its adapter while the manager drafts. Leave out one of the two.")

    def pad(self, shape: BatchShape, kept: int = 1) -> BatchShape | None:
        return batched(shape, self.budget.requests, MAX_CHUNKS, kept) if self._graphs else None

    def report(self, requests: list[Request]) -> None:
        self._report(requests)

    def step(self) -> None:
        self._look_for_changes()
        self.speculator = self.speculator or self._new_speculator()
        for request in self.scheduler.admit(self._salt):
            try:
                self.runner(request.adapter)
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
        self._guard, self._runners, self.speculator = None, {}, None

    def warm_up(self, capture: bool) -> None:
        """Compiles the kernels, and with `capture` makes every graph that passes without drafts can need."""
        runner, pool, budget = (
            ModelRunner(self._model.get_decoder(), ends := Ends.of(self._model)),
            self.scheduler.pool,
            self.budget,
        )
        if not (has_kernels(self._device) and runner.runs_ahead(False) and runner.works_in_place(ends.like, False)):
            return
        self.speculator = self._new_speculator()
        kept, token = (
            int(not (self.speculator and self.speculator.reads_hidden)),
            ends.like.new_zeros(1, dtype=torch.long),
        )
        batch = ForwardBatch(pool, pool.add(1), [1], 1, kept)
        runner.execute(batch, token, lambda _: None)
        for shape in (
            batched_shapes(budget.requests, MAX_CHUNKS, budget.tokens, kept) if capture and self._graphs else ()
        ):
            for _ in range(2):  # the second call captures
                runner.execute(batch, token, lambda _, bucket=shape: bucket)  # type: ignore[misc]
        pool.free(batch.sequences)
        if self.speculator is not None:
            self._warm_up_drafts(self.speculator, runner, token)
        checksums([token])  # this compiles the guard's kernel, and waits for the passes so that no request has to

    def _warm_up_drafts(self, speculator: Speculator, runner: ModelRunner, token: torch.Tensor) -> None:
        """Runs a round on a spare sequence, at an index that no request has."""
        drafter, pool, indices, one = speculator.drafter, self.scheduler.pool, [self.budget.requests], token + 1
        tokens = torch.cat([token, drafter.propose(indices, 1)[0].to(token.device)])
        output = runner.execute(ForwardBatch(pool, pool.add(1), [2], 1, verifies=True), tokens, self.pad)
        runner.commit_drafts(output, one)
        pool.pending.synchronize()
        pool.free(output.batch.sequences)
        drafter.follow(indices, tokens[None], output.hidden[None], one)
        drafter.read(indices, [tokens], [output.hidden] if drafter.reads_hidden else None)
        drafter.forget(*indices)

    def _new_sampler(self) -> Sampler:
        return Sampler(self.budget.requests, self._model.config.vocab_size, self._device, self._fail)

    def _new_speculator(self) -> Speculator | None:
        def pad(shape: BatchShape) -> BatchShape | None:  # a drafter catches up on any number of prompts at once
            return padded(shape) if shape.prefills and self._graphs else self.pad(shape)

        method = self._method
        return None if method is None else Speculator(method.drafter(self._device, pad), method.policy(self._model))

    def _fail(self, request: Request, error: Exception) -> None:
        self.end(request, str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")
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
            misses = sum(runner.resolved.graphs.misses for runner in self._runners.values())
            change = guard.change(misses, max((request.created for request in new), default=0.0))
            sharing = (scheduler.finds_prefix(request, self._salt) for request in new if self.compares_values)
            if not change and new and (not scheduler.running or any(sharing)):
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
