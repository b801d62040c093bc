"""Runs a request's choices on the engine, and brings their outputs to the event loop."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from itertools import count

from ..runtime.batching.manager import Manager
from ..runtime.batching.outbox import RequestOutput
from .choice import Choice, Delta
from .limits import RequestError

_NUMBERS = count()


def shutting_down() -> RequestError:
    return RequestError("The server is shutting down. Send the request again later.", status=503)


class Generation:
    """It may be made on any thread. Whoever makes it has to close it."""

    def __init__(self, manager: Manager, choices: list[Choice], adapter: str | None = None) -> None:
        self._manager, self._open = manager, {choice: f"choice_{next(_NUMBERS)}" for choice in choices}
        self._outputs: dict[Choice, list[RequestOutput]] = {}
        self._arrived = asyncio.Event()
        self._error: RequestError | None = None
        try:
            for choice in choices:
                self._add(choice, adapter)
        except BaseException:
            self.close()
            raise

    def _add(self, choice: Choice, adapter: str | None) -> None:
        settings, copy = choice.settings, choice.index % choice.settings.n
        if not copy:
            try:
                self._manager.validate(choice.prompt, 1)  # the model may lack a token, or have it stand for media
            except ValueError as error:
                raise RequestError(str(error)) if self._manager.fatal_error is None else shutting_down() from None
        name = self._manager.add_request(
            choice.prompt,
            self._open[choice],
            max(1, choice.max_tokens),  # a prompt is scored on the way to its first token
            streaming=True,
            eos_token_id=sorted(choice.end_tokens) or -1,
            deltas=True,
            n=1,
            seed=None if settings.seed is None else settings.seed + (copy << 66),
            min_new_tokens=settings.min_tokens or None,
            logprobs=settings.logprobs,
            raw_logprobs=True,
            prompt_logprobs=settings.logprobs if settings.echo else None,
            token_mask=choice.mask,
            adapter=adapter,
            **settings.sampling,
        )
        if name is None:
            raise shutting_down()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Raises a RequestError if a choice fails."""
        for choice, name in self._open.items():
            self._manager.register_result_handler(name, partial(self._receive, choice))
        while self._open:
            await self._arrived.wait()
            self._arrived.clear()
            if self._error is not None:
                raise self._error
            outputs, self._outputs = self._outputs, {}
            deltas = [self._read(choice, own) for choice, own in outputs.items() if choice in self._open]
            yield deltas

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._arrived.set()

    def close(self) -> None:
        while self._open:
            self._manager.cancel_request(self._open.popitem()[1])

    def _receive(self, choice: Choice, output: RequestOutput) -> None:
        self._outputs.setdefault(choice, []).append(output)
        self._arrived.set()

    def _read(self, choice: Choice, outputs: list[RequestOutput]) -> Delta:
        if (error := outputs[-1].error) is not None:
            if choice.mask is not None and choice.mask.error is not None:
                raise RequestError(f"The schema is too complex, or no answer matches it: {choice.mask.error}.")
            raise RequestError(error, status=500)
        delta = choice.read(outputs)
        if choice.finish_reason is not None:
            name = self._open.pop(choice)
            if not outputs[-1].is_finished():
                self._manager.cancel_request(name)
        return delta
