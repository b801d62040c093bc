"""The engine of each process that shares a model in continuous batching.

All keep the same books: each has a scheduler, which gets the same requests in the same passes. The first process sends
its schedule for every pass, and chooses the tokens. So only that one needs a request's grammar or processors.
"""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig

from ..ops.sampling.settings import NO_TOKEN
from ..ops.transfer import Readback, upload
from ..runtime.batching.budget import Budget
from ..runtime.batching.online import OnlineEngine
from ..runtime.batching.scheduler import Scheduler
from ..runtime.drafting.method import Method
from ..runtime.ends import LanguageModel
from ..runtime.engine import NO_CHOICE, SchedulerOutput
from ..runtime.request import Request, error_text
from ..runtime.sampler import PendingOutput, Sampler
from ..state.pages import PageTable
from ..state.pool import StatePool
from .peers import Peers

OnSchedule = Callable[[SchedulerOutput], None]


class _Scheduler(Scheduler):
    on_schedule: OnSchedule | None = None

    def schedule(self) -> SchedulerOutput:
        output = super().schedule()
        if self.on_schedule is not None:
            self.on_schedule(output)
        return output


class _Sampler(Sampler):
    """A request whose own code fails gets no token, and so ends in the same pass in every process.

    errors: in the first process, what each such request has failed with.
    """

    def __init__(self, requests: int, vocabulary: int, device: torch.device, peers: Peers, graphs: bool) -> None:
        errors = self.errors = dict[Request, str]()
        super().__init__(requests, vocabulary, device, lambda own, error: _note(errors, own, error), graphs=graphs)
        self._peers, self._leads = peers, peers.link.rank == 0

    def add(self, request: Request) -> None:
        if self._leads:
            super().add(request)

    def __call__(
        self, requests: list[Request], logits: Tensor, drafts: Tensor | None = None, host_drafts: Readback | None = None
    ) -> PendingOutput:
        (rows, width, _), logprobs = logits.shape, None
        if self._leads:
            own = super().__call__(requests, logits, drafts, host_drafts)
            columns = [own.tokens, *(part[:, None] for part in (own.following, own.counts) if part is not None)]
            results, logprobs = torch.cat(columns, dim=1), own.logprobs
            if self.errors and (failed := [row for row, request in enumerate(requests) if request in self.errors]):
                nothing = upload([NO_TOKEN] * (width + 1) + [1], self.device)[: results.shape[1]]
                results[upload(failed, self.device)] = nothing
        else:
            results = torch.empty(rows, width + 1 + (drafts is not None), dtype=torch.long, device=self.device)
        self._peers.broadcast(results)
        counts = None if drafts is None else results[:, -1].contiguous()
        return PendingOutput(requests, results[:, :width], results[:, width], counts, Readback.of(results), logprobs)


def _note(errors: dict[Request, str], request: Request, error: Exception) -> None:
    errors.setdefault(request, error_text(error))


class SharedEngine(OnlineEngine):
    """Call `agree` before its first pass."""

    scheduler: _Scheduler
    sampler: _Sampler

    def __init__(
        self,
        model: LanguageModel,
        config: ContinuousBatchingConfig,
        requests: int | None,
        report: Callable[[list[Request]], None],
        method: Method | None,
        peers: Peers,
    ) -> None:
        super().__init__(model, config, requests, report, method)
        self._peers, self._shares, self._vocabulary = peers, config.allow_block_sharing, model.config.vocab_size

    def agree(self, budget: Budget, windows: list[int | None]) -> None:
        """Takes on the budget that fits every process. A pipeline's stage also counts the other stages' pages."""
        pool: StatePool = self.scheduler.pool
        pool.tables.update({window: PageTable(window) for window in windows if window not in pool.tables})
        pool.resize(pool.capacity, 1, budget.pages)
        self.budget, self.scheduler = budget, _Scheduler(pool, budget, self._shares)
        self.sampler = _Sampler(budget.requests, self._vocabulary, self.sampler.device, self._peers, self._graphs)

    def adjust(self, drafts: Tensor) -> Tensor:
        """Each process drafts, but two GPUs need not round alike."""
        self._peers.broadcast(drafts := drafts.to(self.sampler.device).contiguous())
        return drafts

    def end(self, request: Request, error: str | None = None, reason: str | None = None) -> None:
        own = self.sampler.errors.pop(request, None)
        super().end(request, own if own is not None and error == NO_CHOICE else error, reason)

    def check_adapter(self, name: str) -> NoReturn:
        raise ValueError(
            "A request cannot name an adapter under tp_size, pp_size or ep_size. Merge it into the checkpoint, or load "
            "the model in one process."
        )
