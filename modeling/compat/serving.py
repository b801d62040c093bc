"""What transformers' server reads of a batching manager beyond its documented methods."""

import sys
from types import SimpleNamespace
from typing import Any


class ServerView:
    fatal_error: BaseException | None
    logit_processor = SimpleNamespace(supported_keys={"temperature": float, "top_k": int, "top_p": float})

    @property
    def background_thread_status(self) -> "ServerView":
        """The server reads `fatal_error` from this object."""
        return self

    @property
    def batch_processor(view) -> SimpleNamespace:
        self: Any = view
        cache = SimpleNamespace(
            can_hold_request=lambda tokens: tokens <= self.max_request_tokens,
            max_single_request_tokens=int(min(self.max_request_tokens, sys.maxsize)),
            compute_free_capacity=lambda: 1 - self.cache_usage,
        )
        scheduler = SimpleNamespace(active_requests=range(self.running), waiting_requests=range(self.waiting))
        return SimpleNamespace(cache=cache, scheduler=scheduler)
