"""Rollback: a few snapshots of the state, and the tokens read since."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..layers.state import State

_SPACING = 32  # tokens between snapshots; a rollback within a draft reads about this many again
_DRAFT = 16  # the least number of final tokens of a call that are taken to be a draft


@dataclass(eq=False)
class Snapshot:
    """The states that later tokens overwrite. Full attention only appends, so restoring `lengths` is enough."""

    seen: int
    lengths: Tensor | None
    states: dict[int, State]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Snapshot":
        lengths = None if self.lengths is None else change(self.lengths)
        return Snapshot(self.seen, lengths, {layer: state.map(change) for layer, state in self.states.items()})


class Journal:
    """Lets a cache return to any position since recording began, in constant memory beside the tokens themselves.

    A rollback restores the latest snapshot before its target. The tokens from there to the target are owed: the
    next forward reads them again, in the same pass as its own.
    """

    def __init__(self, first: Snapshot) -> None:
        self.snapshots = [first]  # the first, and the latest two
        self.calls: list[tuple[Tensor, Tensor | None]] = []  # each call's ids or embeddings, and which were real
        self.owed = 0
        self.closing = False  # recording ends once nothing is owed

    def map(self, change: Callable[[Tensor], Tensor]) -> "Journal":
        changed = Journal(self.snapshots[0])
        changed.snapshots = [snapshot.map(change) for snapshot in self.snapshots]
        changed.calls = [(change(tokens), None if real is None else change(real)) for tokens, real in self.calls]
        changed.owed, changed.closing = self.owed, self.closing
        return changed

    def add(self, snapshot: Snapshot) -> None:
        self.snapshots = [self.snapshots[0], *self.snapshots[1:][-1:], snapshot]

    def due(self, seen: int, time: int, kept: int) -> int | None:
        """How many of a call's `time` tokens to read before the next snapshot, if one is due."""
        before = max(0, time - max(kept - 1, _DRAFT))
        return before if not self.closing and seen + before - self.snapshots[-1].seen >= _SPACING else None

    def rewind(self, seen: int, count: int) -> Snapshot:
        """Forgets the last `count` of `seen` positions. Returns the snapshot to go on from."""
        self.calls, _ = self._cut(count)
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.seen <= seen - count]
        self.owed = seen - count - self.snapshots[-1].seen
        return self.snapshots[-1]

    def owed_calls(self) -> list[tuple[Tensor, Tensor | None]]:
        return self._cut(self.owed)[1]

    def _cut(self, count: int) -> tuple[list[tuple[Tensor, Tensor | None]], list[tuple[Tensor, Tensor | None]]]:
        """The calls before and after the point `count` positions from the end."""
        head, tail = list(self.calls), []
        while count:
            tokens, real = head.pop()
            stay = max(0, tokens.shape[1] - count)
            count -= tokens.shape[1] - stay
            tail.append((tokens[:, stay:], None if real is None else real[:, stay:]))
            if stay:
                head.append((tokens[:, :stay], None if real is None else real[:, :stay]))
        return head, tail[::-1]


def join(calls: list[tuple[Tensor, Tensor | None]], embed: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor | None]:
    """Several calls as one. Ids (rows, time) become embeddings only if another call brought embeddings."""
    mixed = len({tokens.ndim for tokens, _ in calls}) > 1
    parts = [embed(tokens) if mixed else tokens for tokens, _ in calls]
    joined = torch.cat([part.to(parts[-1].device) for part in parts], dim=1)
    if all(real is None for _, real in calls):
        return joined, None
    reals = [torch.ones(tokens.shape[:2], dtype=torch.bool) if real is None else real for tokens, real in calls]
    return joined, torch.cat([real.to(joined.device) for real in reals], dim=1)
