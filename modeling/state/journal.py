"""The inputs that a cache has read, so that it can notice a changed text, or read them again after a rollback."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    """Ids (rows, time) or embeddings (rows, time, hidden), and on the host which are real; None if all are."""

    tokens: Tensor
    real: Tensor | None

    def part(self, rows: list[int] | None, time: slice) -> "Call":
        index = (slice(None) if rows is None else rows, time)
        return Call(self.tokens[index], None if self.real is None else self.real[index])


class Journal:
    """No method's cost depends on how much was recorded. So a change of rows is noted, and applied only on reading."""

    def __init__(self) -> None:
        # Each call, and for each of its rows the row of the call before; None where the rows stayed as they were.
        self._calls: list[tuple[Call, list[int] | None]] = []
        self._rows: list[int] | None = None  # the same, from the present rows to the last call's

    def copy(self) -> "Journal":
        twin = Journal()
        twin._calls, twin._rows = list(self._calls), self._rows
        return twin

    def append(self, call: Call) -> None:
        self._calls.append((call, self._rows))
        self._rows = None

    def select(self, rows: list[int]) -> None:
        self._rows = _composed(rows, self._rows)

    def drop(self, count: int) -> None:
        """Forgets the last `count` positions."""
        while count:
            call, earlier = self._calls.pop()
            stay = max(0, call.tokens.shape[1] - count)
            count -= call.tokens.shape[1] - stay
            if stay:
                self._calls.append((call.part(None, slice(stay)), earlier))
            else:
                self._rows = _composed(self._rows, earlier)

    def last(self, count: int) -> list[Call]:
        """The last `count` positions of the present rows."""
        parts, rows, calls = [], self._rows, reversed(self._calls)
        while count:
            call, earlier = next(calls)
            parts.append(call.part(rows, slice(-count, None)))
            count, rows = count - parts[-1].tokens.shape[1], _composed(rows, earlier)
        return parts[::-1]


def _composed(later: list[int] | None, earlier: list[int] | None) -> list[int] | None:
    if later is None or earlier is None:
        return earlier if later is None else later
    return [earlier[row] for row in later]


def join(calls: list[Call], embed: Callable[[Tensor], Tensor]) -> Call:
    """Several calls as one. Ids become embeddings only if another call brought embeddings."""
    mixed, device = len({call.tokens.ndim for call in calls}) > 1, calls[-1].tokens.device
    parts = [embed(call.tokens.to(device)) if mixed else call.tokens for call in calls]
    tokens = torch.cat([part.to(device) for part in parts], dim=1)
    if all(call.real is None for call in calls):
        return Call(tokens, None)
    reals = [torch.ones(t.shape[:2], dtype=torch.bool, device="cpu") if real is None else real for t, real in calls]
    return Call(tokens, torch.cat(reals, dim=1))


def token_keys(tokens: Tensor) -> Tensor:
    """Returns a copy of ids, or for embeddings a negative checksum of each: (rows, time) int64."""
    if tokens.ndim == 2:
        return tokens.to(torch.int64, copy=True)
    raw = tokens.detach().contiguous().view(torch.uint8)
    words = raw.view(torch.int64) if raw.shape[2] % 8 == 0 else raw.long()
    weights = torch.arange(1, 2 * words.shape[2], 2, device=words.device)  # a plain sum misses signs and order
    return (words >> 29).bitwise_xor_(words).mul_(weights).sum(dim=2) | -(2**63)
