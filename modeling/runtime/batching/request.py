"""One request: what its caller asked for, and how far it has come."""

import math
import random
import struct
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import cast

import numpy as np
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ...state.prefixes import key_of, prefix

LARGEST = 1e30  # of a setting, since the sampler computes in float32


@dataclass(frozen=True)
class SamplingParams:
    """The settings that each request may have of its own. They mean what they mean in generate().

    frequency_penalty, presence_penalty: as in OpenAI's API, taken off the logits of the tokens generated so far.
    seed: the request's tokens then depend on no other request.
    """

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_new_tokens: int = 0
    seed: int | None = None

    @cached_property
    def draws(self) -> bool:
        return self.do_sample and self.temperature > 0 and self.top_k != 1

    @cached_property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.frequency_penalty or self.presence_penalty)

    def changed(self, settings: Mapping[str, object]) -> "SamplingParams":
        """Raises a ValueError that names an invalid setting. One that only sampling reads turns sampling on."""
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in given.items():
            if name not in _RULES:
                raise ValueError(f"`{name}` is not a setting of a request. They are adapter, {', '.join(_RULES)}.")
            kind, holds, wanted = _RULES[name]
            if not isinstance(value, kind) or not holds(value):
                raise ValueError(f"`{name}` is {value!r}. It must be {wanted}.")
            if name != "seed" and abs(cast(float, value)) > LARGEST:
                raise ValueError(f"`{name}` is too large. It must be at most {LARGEST:g} in size.")
        if given.keys() & {"temperature", "top_k", "top_p", "min_p"}:
            given.setdefault("do_sample", True)
        return replace(self, **given)  # type: ignore[arg-type]


_RULES: dict[str, tuple[type, Callable[..., bool], str]] = {
    "do_sample": (bool, lambda _: True, "True or False"),
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number, and not negative"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number, or 0 for all tokens"),
    "top_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "a number above 0"),
    "frequency_penalty": (Real, lambda x: abs(x) < math.inf, "a number"),
    "presence_penalty": (Real, lambda x: abs(x) < math.inf, "a number"),
    "min_new_tokens": (Integral, lambda x: x >= 0, "a whole number, and not negative"),
    "seed": (Integral, lambda _: True, "a whole number"),
}
SETTINGS = tuple(setting.name for setting in fields(SamplingParams))


def token_ids(name: str, values: object, lowest: int, vocabulary: int) -> list[int]:
    """Checks them as an array, since the loop of a running manager has to wait while Python goes over a long prompt."""
    try:
        given = list(values) if isinstance(values, Iterable) else [values]
        ids = np.frombuffer(struct.pack(f"{len(given)}q", *given), np.int64)
    except (TypeError, struct.error):
        raise ValueError(f"`{name}` must be a flat list of token ids. Tokenize the text first.") from None
    if len(wrong := ids[(ids < lowest) | (ids >= vocabulary)]):
        raise ValueError(f"`{name}` holds the token id {wrong[0]}, but the vocabulary's ids are 0 to {vocabulary - 1}.")
    return ids.tolist()


@dataclass(eq=False)
class Request:
    """tokens: the prompt, then the generated tokens that have reached the host.

    adapter: the name of its own, or None for the model as it is.
    mark: added to its first token in the prefix cache, so that requests of two adapters share nothing.
    in_flight: how many more have been chosen on the device.
    seat: its row in the sampler's tables while it runs.
    cuts: the lengths, in rising order, at which its sequence is to be kept as a snapshot.
    uniforms: the numbers drawn for its next tokens. Those of rejected drafts serve again, so drafting changes no token.
    """

    id: str
    prompt: list[int] = field(default_factory=list)
    max_tokens: float = math.inf
    stop_token_ids: frozenset[int] = frozenset()
    sampling: SamplingParams = SamplingParams()
    draws: random.Random = field(default_factory=random.Random)
    adapter: str | None = None
    mark: int = 0
    streaming: bool = False
    timestamps: list[float] | None = None
    created: float = field(default_factory=time.perf_counter)

    tokens: list[int] = field(init=False)
    logprobs: list[float] = field(default_factory=list, init=False)
    status: RequestStatus = field(default=RequestStatus.PENDING, init=False)
    error: str | None = field(default=None, init=False)
    lifespan: tuple[float, float] = field(default=(-1, -1), init=False)
    in_flight: int = field(default=0, init=False)
    seat: int = field(default=-1, init=False)
    cuts: list[int] = field(default_factory=list, init=False)
    uniforms: list[float] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    def key(self, length: int) -> bytes:
        """The prefix cache's key for the first `length` tokens."""
        return prefix(self._prompt_key, length) + key_of(self.tokens[len(self.prompt) : length])

    def uniform(self, place: int) -> float:
        """The random number that draws the token `place` positions after the next one."""
        while len(self.uniforms) <= place:
            self.uniforms.append(self.draws.random())
        return self.uniforms[place]

    @cached_property
    def _prompt_key(self) -> bytes:
        return key_of([token + self.mark for token in self.prompt[:1]] + self.prompt[1:])

    @property
    def generated(self) -> int:
        """The number of tokens generated, including those that are still on the device."""
        return len(self.tokens) - len(self.prompt) + self.in_flight

    @property
    def ended(self) -> bool:
        return self.status >= RequestStatus.FINISHED

    def end(self, error: str | None = None) -> None:
        self.status, self.error = RequestStatus.FINISHED if error is None else RequestStatus.FAILED, error
        self.lifespan = (self.lifespan[0], time.perf_counter())

    def output(self) -> GenerationOutput:
        """A copy, since the request goes on while its caller reads."""
        timestamps = None if self.timestamps is None else list(self.timestamps)
        generated, logprobs = self.tokens[len(self.prompt) :], list(self.logprobs)
        return GenerationOutput(
            self.id, self.prompt, generated, logprobs, self.error, self.status, self.created, self.lifespan, timestamps
        )
