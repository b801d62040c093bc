"""Runs the scheduler's passes, one ahead of the GPU: a pass is queued before the tokens of the one before arrive."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.requests import RequestStatus

from ...ops.backends import has_kernels
from ...ops.transfer import Readback
from ...state.flat_batch import BatchShape
from ...state.pool import StatePool
from ...state.sequence import Progress
from ..buckets import batched, batched_shapes
from ..drafting.method import Method
from ..runner import ModelRunner, fixed, resolve_model
from ..stepper import LanguageModel, Stepper, home_device
from ..watch import Glance, WeightsMark
from .budget import plan_budget
from .drafting import Drafting, Round
from .request import Request
from .sampler import NO_TOKEN, Sampler
from .scheduler import MAX_CHUNKS, Scheduler, SchedulerOutput
from .variants import Variant, check_adapter

_PAGES_A_SLOT = 16  # the pool starts with this many pages for each slot, and grows


class PendingOutput(NamedTuple):
    """The steps of a pass that has been queued, and their tokens and log-probabilities on the way to the host."""

    requests: list[Request]
    tokens: Readback
    logprobs: Readback | None


class Engine:
    """Only one thread calls it at a time. `report` gets each request that has a new token to stream, or has ended."""

    def __init__(
        self,
        model: LanguageModel,
        config: ContinuousBatchingConfig,
        requests: int | None,
        report: Callable[[Request], None],
        method: Method | None = None,
    ) -> None:
        self._model, self._decoder, self._report = model, model.get_decoder(), report
        self._device = home_device(model)
        self._stage = resolve_model(self._decoder)
        # A drafter's layers count against the memory as if they followed the model's.
        extra = {} if method is None else {len(self._decoder.blocks) + i: spec for i, spec in method.specs.items()}
        specs = {**self._stage.specs, **extra}
        self.budget = plan_budget(config, specs, model.dtype, self._device, requests, self._stage.devices)
        self._pool = StatePool(self._stage.specs)
        self._pool.resize(
            self.budget.slots, min(self.budget.pages, _PAGES_A_SLOT * self.budget.slots), self.budget.pages
        )
        self.scheduler = Scheduler(self._pool, self.budget, config.allow_block_sharing)
        self._sampler = Sampler(self.budget.seats, model.config.vocab_size, self._device, config.return_logprobs)
        graphs = config.use_cuda_graph
        self._graphs = graphs is None or all(graphs if isinstance(graphs, tuple) else [graphs])
        self._bucket = functools.partial(_bucket, self.budget.seats if self._graphs else None)
        self._ahead = config.use_async_batching is not False and (
            has_kernels(self._device) or config.use_async_batching
        )
        self._flight: PendingOutput | Round | None = None
        self._mark: WeightsMark | None = None
        self._glance: Glance | None = None
        self._variants: dict[str | None, Variant] = {}
        self._method = method
        self._drafting = self._new_drafting()

    def _new_drafting(self) -> Drafting | None:
        if self._method is None:
            return None
        return Drafting(self._model, self._method, self.scheduler, self._sampler, self._device, self._bucket)

    @property
    def _keeps_hidden(self) -> bool:
        """Whether a pass returns the final hidden states of all its tokens."""
        return self._drafting is not None and self._drafting.reads_hidden

    @property
    def busy(self) -> bool:
        return bool(self._flight or self.scheduler.active_requests or self.scheduler.waiting_requests)

    def warm_up(self, capture: bool) -> None:
        """Compiles the kernels, and with `capture` makes every graph that the passes can need."""
        runner, token = ModelRunner(self._decoder), torch.zeros(1, 1, dtype=torch.long, device=self._device)
        embeddings = self._decoder.get_input_embeddings()(token) if has_kernels(self._device) else None
        if embeddings is None or not runner.works_in_place(embeddings, decoding=False):
            return
        sequences = self._pool.add(1)
        budget, stepper = self.budget, Stepper.of(self._model)
        runner.run_in_place(self._pool, sequences, [1], 1, embeddings, pad=lambda _: None)
        for shape in batched_shapes(budget.seats, MAX_CHUNKS, budget.tokens) if capture and self._graphs else ():
            pad = functools.partial(_constant, self._with_outputs(shape))
            for _ in range(2):  # the second call captures
                if stepper is None or shape.prompts:
                    runner.run_in_place(self._pool, sequences, [1], 1, embeddings, pad=pad)
                else:
                    stepper(self._pool, sequences, token[0], pad=pad)
                    runner.retract(sequences, [Progress()])
        if self._drafting is not None:
            self._drafting.warm_up(sequences, token)
        self._pool.free(sequences)
        Readback.of(token).result()  # or the first request would wait for these passes

    def turn(self) -> None:
        """Queues a pass, and takes in the tokens of the one before."""
        scheduler = self.scheduler
        if self._mark is None or (scheduler.waiting_requests and len(scheduler.active_requests) < self.budget.seats):
            self._check_weights()
            for request in scheduler.admit():
                self._sampler.seat(request)
            self._make_variants()
        work, drafts = scheduler.schedule(), 0
        variant = self._variants[work.requests[0].adapter if work.requests else None]
        with fixed(variant.decoder, variant.stage):
            if self._drafting is not None:
                work, drafts = self._plan_drafts(self._drafting, work)
            if self._drafting is not None and drafts:
                self._round(self._drafting, work, drafts)
                earlier = None
            else:
                earlier, self._flight = self._flight, self._launch(work) if work.requests else None
        scheduler.take_snapshots(work)
        if earlier is not None:
            self._collect(earlier)
        if not self._ahead:
            self.settle()

    def settle(self) -> None:
        """Takes in the tokens of the last pass."""
        flight, self._flight = self._flight, None
        if flight is not None:
            self._collect(flight)

    def expect_changes(self) -> None:
        """The model may change before the next pass. Otherwise it is looked at only when a request starts."""
        self.settle()
        self.scheduler.forget_prefixes()
        self._mark, self._drafting = None, self._new_drafting()

    def end(self, request: Request, error: str | None, report: bool = True) -> None:
        request.end(error)
        self.scheduler.remove(request)
        if report:
            self._report(request)

    def _check_weights(self) -> None:
        """Drops the snapshots if the weights have changed. While requests run, only the cheaper `Glance` is taken."""
        assert isinstance(self._model, nn.Module)
        idle = not self.scheduler.active_requests
        if not (idle or self._mark is None or self._glance is None or self._glance.changed()):
            return
        stage, self._glance = resolve_model(self._decoder), Glance(self._model)
        if self._mark is None or stage is not self._stage or self._mark.changed(values_too=idle):
            self.scheduler.forget_prefixes()
            self._stage, self._mark, self._variants = stage, WeightsMark(self._model), {}
        self._variants[None] = Variant.of(self._model, stage)

    def check_adapter(self, name: str) -> None:
        check_adapter(self._model, name)
        if self._method is not None:
            raise ValueError("A request cannot name its adapter while the manager drafts. Leave out one of the two.")

    def _make_variants(self) -> None:
        """A request whose adapter has gone since it was added fails alone."""
        for request in [request for request in self.scheduler.active_requests if request.adapter is not None]:
            try:
                if request.adapter not in self._variants:
                    self._variants[request.adapter] = self._variants[None].with_adapter(str(request.adapter))
            except ValueError as error:
                self.end(request, str(error))

    def _plan_drafts(self, drafting: Drafting, work: SchedulerOutput) -> tuple[SchedulerOutput, int]:
        """A round is queued behind another on the same requests. Any other change between passes waits for the last."""
        drafts, flight, scheduler = drafting.drafts(work), self._flight, self.scheduler
        if isinstance(flight, Round) and drafts and drafting.runs_ahead:
            same = work.requests == [request for request in flight.requests if not request.ended]
            if same and scheduler.make_room(work.sequences, [flight.drafted + drafts + 2] * work.steps):
                return work, drafts
        if drafts or isinstance(flight, Round) or drafting.must_catch_up:
            self.settle()
            work = scheduler.schedule()
            if drafts and not (work.only_decodes and scheduler.make_room(work.sequences, [drafts + 1] * work.steps)):
                drafts = 0
            if drafts or drafting.must_catch_up:
                drafting.catch_up()
        return work, drafts

    def _round(self, drafting: Drafting, work: SchedulerOutput, drafts: int) -> None:
        verified = drafting.verify(work, drafts)
        self.settle()
        self._flight = drafting.commit(verified)
        for request in self._flight.requests if self._flight is not None else ():
            request.in_flight, request.status = 1, RequestStatus.DECODING  # it emits at least one token

    def _launch(self, work: SchedulerOutput) -> PendingOutput | None:
        steps, ids = work.requests[: work.steps], []
        for request, sequence, count in zip(*(part[work.steps :] for part in work[:3])):  # type: ignore[index]
            ids += request.tokens[sequence.length : sequence.length + count]
        seats, tokens = self._sampler.inputs(steps, ids)
        model, decoder, _, stepper = self._variants[work.requests[0].adapter]
        if stepper is not None and not ids:
            logits = stepper(self._pool, work.sequences, tokens, pad=self._pad)
            output = work.sequences[0].progress.output  # one tensor holds the outputs of all steps
            assert output is not None
            hidden = output[0]
        else:
            inputs, kept = decoder.get_input_embeddings()(tokens[None]), 0 if self._keeps_hidden else 1
            hidden = ModelRunner(decoder).read_flat(
                self._pool, work.sequences, work.counts, work.steps, inputs, kept, self._pad
            )
            logits = model.logits(hidden[: work.steps]) if steps else hidden
        if self._drafting is not None and self._keeps_hidden:
            self._drafting.note(work, hidden)
        if not steps:
            return None
        tokens, logprobs = self._sampler.choose(logits, steps, seats)
        for request in steps:
            request.in_flight, request.status = request.in_flight + 1, RequestStatus.DECODING
        return PendingOutput(steps, Readback.of(tokens), None if logprobs is None else Readback.of(logprobs))

    def _pad(self, shape: BatchShape) -> BatchShape | None:
        bucket = self._bucket(shape)
        return bucket and self._with_outputs(bucket)

    def _with_outputs(self, bucket: BatchShape) -> BatchShape:
        return bucket._replace(kept=0, outputs=0) if self._keeps_hidden else bucket

    def _collect(self, flight: PendingOutput | Round) -> None:
        rows = len(flight.requests)
        tokens = flight.tokens.result().view(rows, -1).tolist()
        logprobs = None if flight.logprobs is None else flight.logprobs.result().view(rows, -1).tolist()
        counts = self._drafting.settle(flight) if self._drafting and isinstance(flight, Round) else [1] * rows
        now = time.perf_counter()
        for row, (request, count) in enumerate(zip(flight.requests, counts)):
            request.in_flight -= 1
            if request.ended:
                continue
            token = tokens[row][count - 1]  # only the last of a run can end it
            count -= token == NO_TOKEN
            request.tokens += tokens[row][:count]
            if logprobs is not None:
                request.logprobs += logprobs[row][:count]
            if request.timestamps is not None:
                request.timestamps += [now] * count
            if token == NO_TOKEN:
                self.end(request, "The model's logits for this request hold NaN or inf.")
            elif token in request.stop_token_ids or len(request.tokens) - len(request.prompt) >= request.max_tokens:
                self.end(request, None)
            elif len(request.tokens) > self.budget.longest:
                self.end(request, too_long(len(request.tokens), self.budget.longest))
            elif request.streaming:
                self._report(request)


def _bucket(seats: int | None, shape: BatchShape) -> BatchShape | None:
    """Without seats, graphs are off."""
    return None if seats is None else batched(shape, seats, MAX_CHUNKS)


def _constant(shape: BatchShape, _: BatchShape) -> BatchShape:
    return shape


def too_long(tokens: float, longest: float) -> str:
    return (
        f"This request needs room for {tokens:.0f} tokens, but the cache holds at most {longest:.0f} for one request. "
        "Shorten it, or raise `num_blocks` or `max_memory_percent`."
    )
