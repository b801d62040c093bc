"""What the application needs of each protocol's answer."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import NamedTuple

from pydantic_core import to_json

from ..choice import Choice, Delta, Scored
from ..limits import Json, RequestError
from ..service import Service

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int
    reasoning: int


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data(payload: Json) -> bytes:
    return b"data: %b\n\n" % to_json(payload)


def event(kind: str, **payload: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **payload}))


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def openai_error(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Writer(ABC):
    """Writes one request's answer, either whole or as server-sent events."""

    def __init__(self, service: Service, choices: list[Choice]) -> None:
        self.choices, self.settings, self.vocabulary = choices, choices[0].settings, service.vocabulary
        self.model, self.created = service.name, int(time.time())

    @abstractmethod
    def whole(self, answers: list[Delta]) -> Json:
        """`answers` has all of each choice."""

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def last_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: RequestError) -> bytes: ...

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self.settings.n]
        return Usage(
            sum(len(choice.prompt) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(choice.tokens for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    def logprobs(self, scores: list[Scored]) -> list[Json]:
        def entry(token: int, logprob: float) -> dict[str, Json]:
            name, piece = self.vocabulary.name(token), self.vocabulary.pieces[token]
            return {"token": name, "logprob": finite(logprob), "bytes": list(piece)}

        return [
            {**entry(token, logprob), "top_logprobs": [entry(*pair) for pair in (top or {}).items()]}
            for token, logprob, top, _ in scores
            if logprob is not None
        ]
