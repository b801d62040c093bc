"""Runs the target's own drafting head, whose input joins each token to the hidden state at the token before it."""

import torch
from torch import Tensor

from ...state.sequence import Progress
from ..buckets import Pad
from .drafters import DraftModel, ModelDrafter, Table


class HeadSource(DraftModel):
    @property
    def layers(self) -> tuple[int, ...]:
        return ()

    def drafter(self, pad: Pad) -> "HeadDrafter":
        return HeadDrafter(self, pad)


class HeadDrafter:
    """It keeps the last hidden state of each slot, which waits for the next token.

    To draft, the head reads the anchor too, and is then ahead of the target. A snapshot must not depend on a token
    beyond its prefix, so that entry is dropped again. A head has only attention, which makes that a matter of length.
    """

    def __init__(self, model: DraftModel, pad: Pad) -> None:
        self._head, self._last = ModelDrafter(model, pad), Table(0)
        self._ahead: dict[int, bool] = {}  # of the slots that have a last hidden state

    def read(self, slots: list[int], counts: list[int], tokens: Tensor, states: Tensor) -> None:
        self._rewind(slots)
        table, rows = self._last.at(slots, states, states.shape[-1])
        texts, own, last = tokens.split(counts), states.split(counts), table.index_select(0, rows).split(1)
        table.index_copy_(0, rows, torch.stack([part[-1] for part in own]))
        first = [int(slot not in self._ahead) for slot in slots]  # a text's first token has no state before it
        if taken := [row for row, count in enumerate(counts) if count > first[row]]:
            before = [torch.cat([last[row], own[row]])[first[row] : -1] for row in taken]
            self._head.read([slots[row] for row in taken], [texts[row][first[row] :] for row in taken], before)
        self._ahead.update(dict.fromkeys(slots, False))

    def follow(self, slots: list[int], tokens: Tensor, states: Tensor, counts: Tensor) -> None:
        self._head.follow(slots, tokens.clamp(min=0), counts, states)
        table, rows = self._last.at(slots, states, states.shape[-1])
        places = counts.to(states.device).clamp(min=1)[:, None, None] - 1
        table.index_copy_(0, rows, states.take_along_dim(places, dim=1)[:, 0])
        self._ahead.update(dict.fromkeys(slots, True))

    def propose(self, slots: list[int], count: int, anchors: Tensor) -> Tensor:
        if rows := [row for row, slot in enumerate(slots) if self._ahead.get(slot) is False]:
            behind, table, anchors = [slots[row] for row in rows], self._last.rows, anchors.clamp(min=0)
            assert table is not None
            self._head.read(behind, [anchors[row, None] for row in rows], [table[slot, None] for slot in behind])
            self._ahead.update(dict.fromkeys(behind, True))
        return self._head.propose(slots, count)

    def fork(self, parents: list[int], children: list[int]) -> None:
        self._rewind(parents)
        self._head.cache.fork(parents, children)
        for parent, child in zip(parents, children):
            if parent in self._ahead and (rows := self._last.rows) is not None:
                table, _ = self._last.at([child], rows, rows.shape[1])
                table[child], self._ahead[child] = table[parent], False

    def forget(self, slot: int) -> None:
        self._head.forget(slot)
        self._ahead.pop(slot, None)

    def _rewind(self, slots: list[int]) -> None:
        if ahead := [slot for slot in dict.fromkeys(slots) if self._ahead.get(slot)]:
            for sequence in self._head.cache.settled(ahead):
                sequence.progress = Progress(sequence.length - 1)
            self._ahead.update(dict.fromkeys(ahead, False))
