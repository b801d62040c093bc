"""One text to generate: what its caller asked for, and how far it has come."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from numpy.typing import ArrayLike
from transformers.generation.continuous_batching.requests import RequestStatus

from ..ops.transfer import Readback
from ..state.prefixes import key_of, prefix
from ..state.sequence import Sequence
from .callbacks import Callbacks

TokenMask = Callable[[list[int]], ArrayLike | None]  # maps the generated tokens to those that may come next


@dataclass(frozen=True)
class SamplingParams:
    """The settings that the sampler applies to many requests at once. They mean what they mean in generate().

    temperature: 0 is greedy. logit_bias: is added first, and bans a token with -inf.
    frequency_penalty, presence_penalty: as in OpenAI's API, taken off the logits of the tokens generated so far.
    banned_early: the tokens that cannot be among the first `min_tokens`.
    logprobs: how many of the likeliest tokens to report beside the chosen one. None reports nothing.
    raw_logprobs: those are the model's own, before all settings.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_tokens: int = 0
    banned_early: frozenset[int] = frozenset()
    logprobs: int | None = None
    raw_logprobs: bool = False

    @cached_property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.frequency_penalty or self.presence_penalty)


@dataclass(eq=False)
class Request:
    """seed: with a token's position it makes that token's noise, so neither drafts nor other requests change it.

    has_length: `max_tokens` is the caller's, and not what is left of the model's context.
    overflow: the error to end with at `max_tokens`, where that is the cache's limit and not the caller's.
    prompt_logprobs: as `SamplingParams.logprobs`, for the prompt's tokens from position `scored` on.
    arrival: the number of the group of requests that were added together.
    tokens: the prompt, then `generated`, which are the tokens that have reached the host.
    in_flight: at least one more token has been chosen on the device.
    index, sequence: its row in the sampler's and the drafter's tables, and its state, while it runs.
    checkpoints: the lengths, in rising order, at which its sequence is to be kept as a snapshot.
    salt: only requests with the same salt share prefixes.
    """

    id: str
    prompt: list[int] = field(default_factory=list)
    max_tokens: float = math.inf
    stop_token_ids: frozenset[int] = frozenset()
    params: SamplingParams = SamplingParams()
    seed: int = 0
    adapter: str | None = None
    callbacks: Callbacks | None = None
    token_mask: TokenMask | None = None
    has_length: bool = True
    overflow: str | None = None
    prompt_logprobs: int | None = None
    scored: int = 1
    streaming: bool = False
    deltas: bool = False
    timestamps: list[float] | None = None
    arrival: int = 0
    created: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self.tokens, self.generated = list(self.prompt), list[int]()
        self.logprobs, self.top_logprobs = list[float](), list[dict[int, float]]()
        self.prompt_scores: list[tuple[Readback, Readback]] = []  # for each chunk, as the sampling operation gives them
        self.status, self.lifespan = RequestStatus.PENDING, (-1.0, -1.0)
        self.error: str | None = None
        self.finish_reason: str | None = None
        self.sequence: Sequence | None = None
        self.prompt_results: tuple[list[float | None], list[dict[int, float] | None]] | None = None
        self._key: tuple[int, bytes] | None = None  # with the salt that it holds
        self.ended = self.in_flight = False
        self.reported, self.report_due = 0, 0.0  # how many tokens its outputs have held, and when the next may come
        self.index, self.cached_tokens, self.salt, self.checkpoints = -1, 0, 0, list[int]()

    @property
    def state(self) -> Sequence:
        """The sequence of a running request."""
        assert self.sequence is not None
        return self.sequence

    @property
    def room(self) -> float:
        """How many more tokens it may have than have reached the host."""
        return self.max_tokens - len(self.generated)

    @property
    def is_scoring(self) -> bool:
        """Whether log-probabilities of its prompt are still due."""
        return self.prompt_logprobs is not None and self.scored < len(self.prompt)

    def key(self, length: int) -> bytes:
        """Returns the prefix cache's key for the first `length` tokens."""
        known = max(len(self.prompt) - 1, 1)  # the scheduler asks for these most often, and then nothing is copied
        if self._key is None or self._key[0] != self.salt:
            self._key = self.salt, key_of([self.tokens[0] + (self.salt << 24)]) + key_of(self.tokens[1:known])
        return prefix(self._key[1], length) + key_of(self.tokens[known:length])

    def end(self, error: str | None = None, reason: str | None = None) -> None:
        self.status, self.error = RequestStatus.FINISHED if error is None else RequestStatus.FAILED, error
        self.ended, self.finish_reason = True, reason if error is None else None
        self.lifespan = (self.lifespan[0], time.perf_counter())


def error_text(error: Exception) -> str:
    """Returns the `error` of a request whose own code has raised this."""
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
