"""What transformers' server reads of a batching manager beyond its documented methods."""

import sys
from collections.abc import Sized
from types import SimpleNamespace
from typing import Protocol


class _Scheduler(Protocol):
    @property
    def active_requests(self) -> Sized: ...

    @property
    def waiting_requests(self) -> Sized: ...

    @property
    def free_share(self) -> float: ...

    @property
    def longest(self) -> float: ...


class ServerView:
    fatal_error: BaseException | None
    logit_processor = SimpleNamespace(supported_keys={"temperature": float, "top_k": int, "top_p": float})

    @property
    def scheduler(self) -> _Scheduler:
        raise NotImplementedError

    @property
    def background_thread_status(self) -> "ServerView":
        """The server reads `fatal_error` from this object."""
        return self

    @property
    def batch_processor(self) -> SimpleNamespace:
        scheduler = self.scheduler
        cache = SimpleNamespace(
            can_hold_request=lambda tokens: tokens - 1 <= scheduler.longest,  # the last token is never read
            max_single_request_tokens=int(min(scheduler.longest + 1, sys.maxsize)),
            compute_free_capacity=lambda: scheduler.free_share,
        )
        return SimpleNamespace(cache=cache, scheduler=scheduler)
