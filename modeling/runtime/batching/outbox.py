"""Brings outputs from the manager's thread to those who wait for them."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from transformers.generation.continuous_batching.requests import GenerationOutput

Handler = Callable[[GenerationOutput], object]


class Outbox:
    """An output goes to its request's handler if there is one, and else waits to be taken."""

    def __init__(self) -> None:
        self._changed, self._open = threading.Condition(), False
        self._outputs: deque[GenerationOutput] = deque()
        self._handlers: dict[str, tuple[Handler, asyncio.AbstractEventLoop]] = {}

    def set_open(self, is_open: bool) -> None:
        """While the outbox is not open, `take` does not wait."""
        with self._changed:
            self._open = is_open
            self._changed.notify_all()

    def put(self, outputs: list[GenerationOutput]) -> None:
        with self._changed:
            for output in outputs:
                self._route(output)
            self._changed.notify_all()

    def take(self, request_id: str | None, timeout: float | None) -> GenerationOutput | None:
        """The oldest output, of this request or of any. None after `timeout`, or when no more can come."""

        def oldest() -> int | None:
            return next((i for i, output in enumerate(self._outputs) if request_id in (None, output.request_id)), None)

        with self._changed:
            self._changed.wait_for(lambda: not self._open or oldest() is not None, timeout)
            if (place := oldest()) is None:
                return None
            output = self._outputs[place]
            del self._outputs[place]
            return output

    def register(self, request_id: str, handler: Handler) -> None:
        """It is called on the caller's event loop, for the outputs that are already waiting too."""
        with self._changed:
            self._handlers[request_id] = handler, asyncio.get_running_loop()
            waiting, self._outputs = self._outputs, deque()
            for output in waiting:
                self._route(output)

    def forget(self, request_id: str) -> None:
        with self._changed:
            self._handlers.pop(request_id, None)
            self._outputs = deque(output for output in self._outputs if output.request_id != request_id)

    def _route(self, output: GenerationOutput) -> None:
        if output.request_id not in self._handlers:
            return self._outputs.append(output)
        handler, loop = (
            self._handlers.pop(output.request_id) if output.is_finished() else self._handlers[output.request_id]
        )
        with suppress(RuntimeError):  # its loop has closed, so nobody waits
            loop.call_soon_threadsafe(handler, output)
