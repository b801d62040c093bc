"""The `token_mask` of one sequence: its grammar, and the budget of its reasoning.

The engine calls it on its own thread at every step, so it does little besides handing tokens to llguidance.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par
from numpy.typing import NDArray

from ..chat_formats import ChatFormat
from .text import Vocabulary

_TENTATIVE = 32  # at least as many tokens at the end of a sequence as drafts may take back
_LONGEST_CHARACTER = 4
_MASK_THREADS = 8


@dataclass(frozen=True)
class Budget:
    """tokens: how many tokens of reasoning may come. `closing` follows them, and ends the reasoning.

    is_open: whether the prompt has opened the reasoning. Otherwise the model may, with its first text.
    calls: whether tools may be called.
    """

    tokens: int
    closing: Sequence[int]
    format: ChatFormat
    is_open: bool
    calls: bool


class _Reasoning:
    """Follows the tokens to see where the reasoning begins and ends. Those places are counts of tokens."""

    def __init__(self, budget: Budget, pieces: Sequence[bytes]) -> None:
        self._budget, self._pieces, format = budget, pieces, budget.format
        self._begin = format.think_begin.encode()
        self._ends = [format.think_end.encode()]
        if budget.calls and format.calls and format.call_ends_reasoning:
            self._ends.append(format.calls.begin.encode())
        self._began: int | None = 0 if budget.is_open else None
        self._ended: int | None = None

    def follow(self, tokens: list[int], kept: int) -> None:
        """The first `kept` tokens were seen before."""
        if self._ended is not None and self._ended > kept:
            self._ended = None
        if self._began is not None and self._began > kept:
            self._began = None
        for count in range(kept + 1, len(tokens) + 1):
            if self._ended is not None:
                return
            if self._began is None:
                text = self._tail(tokens, count).lstrip()
                if text.startswith(self._begin):
                    self._began = count
                elif not self._begin.startswith(text):
                    self._ended = count
            elif b">" in self._pieces[tokens[count - 1]]:
                if any(end in self._tail(tokens, count) for end in self._ends):
                    self._ended = count

    def forced(self, tokens: list[int], whole_characters: bool) -> int | None:
        """The token that must come next. A grammar needs `whole_characters`, and sees to it that they come."""
        budget, closing = self._budget, list(self._budget.closing)
        if self._began is None or (over := len(tokens) - self._began - budget.tokens) < 0:
            return None
        if self._ended is not None and len(tokens) - self._ended >= len(closing):
            return None
        done = next(n for n in range(len(closing), -1, -1) if not n or tokens[-n:] == closing[:n])
        if done == len(closing) or (self._ended is not None and len(tokens) - done >= self._ended):
            return None
        if not done and (whole_characters or over < _LONGEST_CHARACTER):
            if self._tail(tokens, len(tokens)).decode(errors="surrogateescape")[-1:] in _STRAY_BYTES:
                return None
        return closing[done]

    def _tail(self, tokens: list[int], count: int) -> bytes:
        return b"".join([self._pieces[token] for token in tokens[max(0, count - _TENTATIVE) : count]])


_STRAY_BYTES = frozenset(map(chr, range(0xDC80, 0xDD00)))  # what "surrogateescape" makes of an unfinished character


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))


class TokenMask:
    """`error` says why the grammar has given up, if it has."""

    def __init__(
        self, vocabulary: Vocabulary, end_tokens: Collection[int], matcher: LLMatcher | None, budget: Budget | None
    ) -> None:
        self.error: str | None = None
        self._matcher, self._end_tokens = matcher and matcher.deep_copy(), end_tokens
        self._words = (len(vocabulary.pieces) + 31) // 32
        self._reasoning = None if budget is None else _Reasoning(budget, vocabulary.pieces)
        self._seen: list[int] = []
        self._prepared: tuple[NDArray[np.int32], int] | None = None  # the table and row of the mask after `_seen`

    @staticmethod
    def prepare(calls: Sequence[tuple["TokenMask", list[int]]]) -> NDArray[np.int32] | None:
        """Computes a step's masks on llguidance's threads, and returns them unless a budget or an error has a say."""
        ready, last_tokens = [], []
        for mask, generated in calls:
            if (matcher := mask._matcher) is not None:
                ready.append((mask, matcher))
                if len(new := mask._follow(generated)) == 1:
                    last_tokens.append((matcher, new[0]))
                elif new:
                    matcher.consume_tokens(new)
        if last_tokens:
            consume_token_par(_executor(), last_tokens)
        if not ready:
            return None
        table = np.empty((len(ready), ready[0][0]._words), np.int32)
        fill_next_token_bitmask_par(_executor(), [(pair[1], row) for row, pair in enumerate(ready)], table)
        for row, (mask, _) in enumerate(ready):
            mask._prepared = table, row
        is_final = len(ready) == len(calls) and not any([own._reasoning or one.is_error() for own, one in ready])
        return table if is_final else None

    def __call__(self, generated: list[int]) -> NDArray[np.int32] | None:
        bits, self._prepared, matcher = self._prepared and self._prepared[0][self._prepared[1]], None, self._matcher
        if bits is None or len(generated) != len(self._seen):
            bits, new = None, self._follow(generated)
            if matcher is not None and new:
                matcher.consume_tokens(new)
        if self._reasoning is not None and (token := self._reasoning.forced(self._seen, bool(matcher))) is not None:
            if matcher is None or matcher.validate_tokens([token]):
                only = np.zeros(self._words, np.uint32)
                only[token // 32] = 1 << token % 32
                return only.view(np.int32)
        if matcher is None:
            return None
        bits = np.frombuffer(matcher.compute_bitmask(), np.int32, self._words) if bits is None else bits
        if matcher.is_error():
            self.error = matcher.get_error().splitlines()[0]
            raise ValueError(self.error)
        return bits

    def _follow(self, generated: list[int]) -> list[int]:
        """Takes back the drafts that were rejected, and returns the tokens that the grammar has yet to consume."""
        seen, ends = self._seen, self._end_tokens
        is_next = len(generated) == len(seen) + 1 and generated[-_TENTATIVE - 1 : -1] == seen[-_TENTATIVE:]
        if is_next and self._reasoning is None:
            seen.append(token := generated[-1])
            return [] if token in ends else [token]
        kept = min(len(seen), len(generated))
        start = max(0, kept - _TENTATIVE)
        if seen[start:kept] != generated[start:kept]:
            kept = next(index for index in range(start, kept) if seen[index] != generated[index])
        if kept < len(seen) and self._matcher is not None:
            self._matcher.rollback(sum(token not in ends for token in seen[kept:]))
        seen[kept:] = new = generated[kept:]
        if self._reasoning is not None:
            self._reasoning.follow(seen, kept)
        return [token for token in new if token not in ends]  # with `ignore_eos`, more tokens follow an end token
