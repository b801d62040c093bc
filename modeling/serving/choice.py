"""One of a request's answers: the engine's outputs go in, and reasoning, content and calls come out."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ..runtime.batching.outbox import RequestOutput
from .calls import Call
from .masks import TokenMask
from .parser import AnswerParser, Kind, Part
from .request import Settings
from .text import TextStream


class Scored(NamedTuple):
    """A token's log-probability and its likeliest alternatives. The first token of a prompt has neither."""

    token: int
    logprob: float | None
    top: dict[int, float] | None
    is_content: bool = False


class Delta(NamedTuple):
    """What one choice has gained. It is the choice's last if `choice.finish_reason` is set."""

    choice: "Choice"
    parts: list[Part]
    scores: list[Scored]

    def text(self, kind: Kind) -> str:
        return "".join([part[1] for part in self.parts if not isinstance(part, Call) and part[0] == kind])


def random_call_id(name: str, index: int) -> str:
    return f"call_{secrets.token_hex(12)}"


def merged(parts: list[Part]) -> list[Part]:
    """Neighbouring text of one kind becomes one part."""
    if len(parts) < 2:
        return parts
    whole: list[Part] = []
    for kind, run in groupby(parts, lambda part: None if isinstance(part, Call) else part[0]):
        neighbours = list(run)
        whole += neighbours if kind is None else [(kind, "".join([part[1] for part in neighbours]))]
    return whole


@dataclass(eq=False)
class Choice:
    """eventful: the tokens that are read one at a time, since they are hidden or may belong to a marker.

    one_call: the answer ends with its first call.
    repeats_reasoning: an answer without content or calls gets its reasoning as the content.
    finish_reason: "stop", "length" or "tool_calls", once the answer has ended.
    """

    index: int
    prompt: list[int]
    max_tokens: int
    settings: Settings
    end_tokens: Collection[int]
    eventful: frozenset[int]
    text: TextStream
    parser: AnswerParser
    mask: TokenMask | None = None
    call_id: Callable[[str, int], str] = random_call_id
    one_call: bool = False
    repeats_reasoning: bool = False

    finish_reason: str | None = field(default=None, init=False)
    tokens: int = field(default=0, init=False)
    reasoning_tokens: int = field(default=0, init=False)
    cached_tokens: int = field(default=0, init=False)
    calls: int = field(default=0, init=False)
    prompt_scores: list[Scored] = field(default_factory=list, init=False)
    _undecided: int = field(default=0, init=False)  # tokens that are reasoning unless they turn out to be a marker
    _kept: list[Part] = field(default_factory=list, init=False)

    @property
    def may_end_early(self) -> bool:
        """Whether the server, and not the engine, may see the answer's end."""
        return bool(self.settings.stops) or self.one_call

    def read(self, outputs: Sequence[RequestOutput]) -> Delta:
        """Each output holds the tokens since the one before."""
        settings, last, scores = self.settings, outputs[-1], list[Scored]()
        tokens = [token for output in outputs for token in output.generated_tokens][: self.max_tokens - self.tokens]
        self.cached_tokens = last.cached_tokens
        if settings.logprobs is not None:
            scores = self._scores(outputs)
        is_quiet = not scores and not self.may_end_early and not self.parser.is_undecided
        if not is_quiet or last.is_finished() or not self.eventful.isdisjoint(tokens):
            scores = self._add_singly(tokens, scores)
        elif tokens:
            self._add(tokens)
        if self.finish_reason is None and last.is_finished():
            self.finish_reason = last.finish_reason if self.max_tokens else "length"
        if self.finish_reason is not None and not (self.one_call and self._has_call()):
            self.parser.feed(self.text.finish())
            self.parser.finish(cut_off=self.finish_reason == "length")
            self.reasoning_tokens += self._undecided
        return Delta(self, self._take_parts(), scores)

    def _add_singly(self, tokens: list[int], scores: list[Scored]) -> list[Scored]:
        """Returns the scores of the tokens up to the answer's end."""
        for place, token in enumerate(tokens):
            if token in self.end_tokens:
                self.tokens += 1
                continue
            was_reasoning, parts = self.parser.is_reasoning, len(self.parser.parts)
            self._add([token])
            if scores and not (was_reasoning or self.parser.is_reasoning or self.parser.is_in_call):
                is_marker = token in self.eventful and not self.parser.is_undecided
                wrote = any(part[0] == "content" for part in self.parser.parts[parts:] if not isinstance(part, Call))
                scores[place] = scores[place]._replace(is_content=wrote or not is_marker)
            if self.text.stop is not None or (self.one_call and self._has_call(parts)):
                self.finish_reason = "stop"
                return scores[: place + 1]
        return scores[: len(tokens)]

    def _add(self, tokens: list[int]) -> None:
        parser, was_reasoning = self.parser, self.parser.is_reasoning
        self.tokens += len(tokens)
        parser.feed(self.text.add(tokens, self.tokens > self.settings.min_tokens))
        if not (was_reasoning and parser.is_reasoning):
            self._undecided = 0
        elif parser.is_undecided:
            self._undecided += len(tokens)
        else:
            self.reasoning_tokens += self._undecided + len(tokens)
            self._undecided = 0

    def _has_call(self, start: int = 0) -> bool:
        return any(isinstance(part, Call) for part in self.parser.parts[start:])

    def _take_parts(self) -> list[Part]:
        parts: list[Part] = []
        for part in merged(self.parser.parts):
            if isinstance(part, Call):
                part = part._replace(id=self.call_id(part.name, self.calls))
                self.calls += 1
            parts.append(part)
            if self.one_call and self.calls:
                break
        self.parser.parts = []
        if self.repeats_reasoning:
            self._kept += parts
            if self.finish_reason and not self.calls and all(part[0] == "reasoning" for part in self._kept):
                parts += [("content", text) for _, text, *_ in merged(self._kept)]
        if self.finish_reason == "stop" and self.calls:
            self.finish_reason = "tool_calls"
        return parts

    def _scores(self, outputs: Sequence[RequestOutput]) -> list[Scored]:
        scores: list[Scored] = []
        for output in outputs:
            if output.prompt_logprobs and not self.prompt_scores:
                tops = output.prompt_top_logprobs or [None] * len(self.prompt)
                self.prompt_scores = list(map(Scored, self.prompt, output.prompt_logprobs, tops))
            scores += map(Scored, output.generated_tokens, output.logprobs, output.top_logprobs)
        return scores
