"""The drafters: prompt lookup, and a model that drafts, which is a smaller one or the target's own head.

All draft greedily. A draft is accepted where the target chooses that very token, so no drafter can change the output.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...ops.numerics import power_of_two
from ...ops.transfer import upload
from ...state.pool import StatePool
from ...state.sequence import Sequence
from ..buckets import Pad
from ..prefill import CHUNK_TOKENS
from ..resolved import Decoder
from ..runner import ModelRunner
from .verifier import Last, Verifier

LONGEST_MATCH = 32
_SHORTEST_TEXT, _LONGEST_TEXT = 256, 32768  # the latest tokens that prompt lookup keeps of each text


class Drafter(Protocol):
    """It keeps a text for each seat, which begins empty. With the in-place kernels no method waits for new work.

    reads_hidden: whether it wants, with each token, the target's final hidden state from which that was chosen.
    """

    reads_hidden: bool

    def read(self, seats: list[int], tokens: list[Tensor], hidden: list[Tensor] | None) -> None:
        """Appends any number of tokens to each seat's text."""

    def follow(self, seats: list[int], tokens: Tensor, hidden: Tensor | None, counts: Tensor) -> None:
        """Appends a round's tokens: the first counts[i] of tokens[i], where the counts are still on the device."""

    def propose(self, seats: list[int], count: int) -> Tensor:
        """(seats, count) tokens that may come next."""

    def forget(self, seat: int) -> None: ...


class _Table:
    """A row for each seat, on the device. A new row holds `fill`."""

    def __init__(self, fill: int) -> None:
        self.rows: Tensor | None = None
        self._fill, self._seats, self._index = fill, list[int](), torch.empty(0)

    def at(self, seats: list[int], like: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The table, grown on the left to `width`, and the seats as an index into it."""
        rows = like.new_empty(0, width) if self.rows is None else self.rows
        missing = (max(0, width - rows.shape[1]), 0, 0, max(0, max(seats) + 1 - len(rows)))
        self.rows = F.pad(rows, missing, value=self._fill) if any(missing) else rows
        if seats != self._seats:
            self._seats, self._index = list(seats), upload(seats, rows.device)
        return self.rows, self._index

    def clear(self, seat: int) -> None:
        if self.rows is not None and seat < len(self.rows):
            self.rows[seat].fill_(self._fill)


class Lookup:
    """Proposes what came after the latest of the longest matches of the text's last `longest` tokens."""

    reads_hidden = False

    def __init__(self, longest: int, device: torch.device) -> None:
        self._longest, self._texts, self._bounds = longest, _Table(-1), dict[int, int]()  # on each text's length
        self._steps = torch.arange(_LONGEST_TEXT, device=device)

    def read(self, seats: list[int], tokens: list[Tensor], hidden: list[Tensor] | None) -> None:
        tokens = [text[-_LONGEST_TEXT:] for text in tokens]
        counts = upload([len(text) for text in tokens], self._steps.device)
        self.follow(seats, pad_sequence(tokens, batch_first=True), None, counts)

    def follow(self, seats: list[int], tokens: Tensor, hidden: Tensor | None, counts: Tensor) -> None:
        self._bounds.update({seat: self._bounds.get(seat, 0) + tokens.shape[1] for seat in seats})
        table, index = self._table(seats)
        places = self._steps[: table.shape[1]] + counts[:, None]
        table.index_copy_(0, index, torch.cat([table.index_select(0, index), tokens], dim=1).gather(1, places))

    def propose(self, seats: list[int], count: int) -> Tensor:
        table, index = self._table(seats)
        texts, length, longest, steps = table.index_select(0, index), table.shape[1], self._longest, self._steps
        endings = F.pad(texts, (longest - 1, 0), value=-1).unfold(1, longest, 1)  # (seats, length, longest)
        # A later token of an ending outweighs all before it together, and a later place breaks ties.
        likeness = ((endings[:, :-1] == endings[:, -1:]) * (length << steps[:longest])).sum(dim=2)
        first = (likeness + steps[: length - 1]).argmax(dim=1, keepdim=True) + 1
        return texts.gather(1, first + steps[:count] % (length - first)).clamp(min=0)  # a match near the end repeats

    def forget(self, seat: int) -> None:
        self._bounds.pop(seat, None)
        self._texts.clear(seat)

    def _table(self, seats: list[int]) -> tuple[Tensor, Tensor]:
        bound = max(_SHORTEST_TEXT, *(self._bounds.get(seat, 0) for seat in seats))
        return self._texts.at(seats, self._steps, min(power_of_two(bound), _LONGEST_TEXT))


class DraftModel(NamedTuple):
    """embed: from tokens, and with `reads_hidden` the hidden states before them, to the decoder's input.

    output: the module that `logits` reads. like: an empty tensor with the dtype, device and width of a hidden state.
    key: returns all that `embed` and `logits` depend on, or None if no graph can stand in for them.
    """

    decoder: Decoder
    embed: Callable[[Tensor, Tensor | None], Tensor]
    logits: Callable[[Tensor], Tensor]
    output: nn.Module
    like: Tensor
    reads_hidden: bool
    key: Callable[[], Hashable | None]


class ModelDrafter:
    """Its sequences hold accepted tokens only. Each further draft comes from a pass over the drafts before it."""

    def __init__(self, model: DraftModel, pad: Pad) -> None:
        self._model, self.reads_hidden, runner = model, model.reads_hidden, ModelRunner(model.decoder)
        self._pool, self._sequences = StatePool(runner.stage.specs), dict[int, Sequence]()
        self._verifier, self._pad = Verifier(runner, self._pool, pad), pad
        self._outputs = _Table(0)  # the final hidden state at each text's last token

    def read(self, seats: list[int], tokens: list[Tensor], hidden: list[Tensor] | None) -> None:
        self._verifier.settle()
        runner = self._verifier.runner = ModelRunner(self._model.decoder)
        length = max(1, CHUNK_TOKENS // len(seats))
        for start in range(0, max(map(len, tokens)), length):
            rows, piece = [row for row, text in enumerate(tokens) if len(text) > start], slice(start, start + length)
            ids = [tokens[row][piece] for row in rows]
            states = None if hidden is None else torch.cat([hidden[row][piece] for row in rows])[None]
            inputs = self._model.embed(torch.cat(ids)[None], states)
            taken, counts = [seats[row] for row in rows], [len(text) for text in ids]
            self._keep(taken, runner.read_flat(self._pool, self._seated(taken), counts, 0, inputs, 1, self._pad))

    def follow(self, seats: list[int], tokens: Tensor, hidden: Tensor | None, counts: Tensor) -> None:
        outputs = self._verifier.verify(self._seated(seats), self._model.embed(tokens, hidden), counts)
        self._verifier.commit(counts)
        self._keep(seats, outputs[:, 0])

    def propose(self, seats: list[int], count: int) -> Tensor:
        model, sequences = self._model, self._seated(seats)
        table, index = self._outputs.at(seats, model.like, model.like.shape[-1])
        hidden = table.index_select(0, index)[:, None]
        return self._verifier.chain(sequences, partial(self._draft, count), hidden, count - 1, model.key())

    def _draft(self, count: int, read: Last, hidden: Tensor) -> Tensor:
        model = self._model
        drafts = model.logits(hidden).argmax(dim=-1)
        while drafts.shape[1] < count:
            last = read(model.embed(drafts, hidden))
            drafts = torch.cat([drafts, model.logits(last).argmax(dim=-1)], dim=1)
            hidden = torch.cat([hidden, last.to(hidden)], dim=1) if self.reads_hidden else hidden
        return drafts

    def forget(self, seat: int) -> None:
        if seat in self._sequences:
            self._verifier.settle()
            self._pool.free([self._sequences.pop(seat)])
            self._outputs.clear(seat)

    def _seated(self, seats: list[int]) -> list[Sequence]:
        new = [seat for seat in seats if seat not in self._sequences]
        self._sequences.update(zip(new, self._pool.add(len(new))))
        return [self._sequences[seat] for seat in seats]

    def _keep(self, seats: list[int], outputs: Tensor) -> None:
        table, index = self._outputs.at(seats, self._model.like, outputs.shape[-1])
        table.index_copy_(0, index, outputs.to(table))
