"""What a drafter is, and two of them: prompt lookup, and a model that drafts token by token.

All draft greedily. A draft is accepted where the target chooses that very token, so no drafter can change the output.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...ops.backends import has_cpu_kernels
from ...ops.numerics import power_of_two, without_autocast
from ...ops.transfer import staged, upload
from ...state.flat_batch import ForwardBatch
from ...state.pool import StatePool
from ...state.sequence import Sequence
from ...state.specs import Specs
from ..buckets import Pad
from ..ends import Ends, LanguageModel
from ..layer_loop import Decoder
from ..prefill import CHUNK_TOKENS
from ..runner import ForwardOutput, ModelRunner, with_rows
from .costs import Cost

LONGEST_MATCH = 32
_SHORTEST_TEXT, _LONGEST_TEXT = 256, 32768  # the latest tokens that prompt lookup keeps of each text


class Drafter(Protocol):
    """Proposes tokens for a text at each request index. With the in-place kernels, no method waits for the device."""

    def read(self, indices: list[int], tokens: list[Tensor]) -> None:
        """Appends any number of tokens to each request index's text."""

    def follow(self, indices: list[int], tokens: Tensor, counts: Tensor) -> None:
        """Appends a round's tokens: the first counts[i] of tokens[i], where the counts are still on the device."""

    def propose(self, indices: list[int], count: int) -> Tensor:
        """(indices, count) tokens that may come next."""

    def forget(self, index: int) -> None: ...


class StateDrafter(Protocol):
    """Proposes tokens for the sequence in each slot of the target's pool, from the target's states at its tokens."""

    def read(self, slots: list[int], counts: list[int], tokens: Tensor, states: Tensor) -> None:
        """The target has read counts[i] more tokens in slots[i]. They lie end to end, as ids or as embeddings."""

    def follow(self, slots: list[int], tokens: Tensor, states: Tensor, counts: Tensor) -> None:
        """It has kept the first counts[i] positions of a round, and has chosen tokens[i] from the states[i] there."""

    def propose(self, slots: list[int], count: int, anchors: Tensor) -> Tensor:
        """(slots, count) tokens that may follow the anchors, which are the last tokens and have not been read."""

    def fork(self, parents: list[int], children: list[int]) -> None: ...

    def forget(self, slot: int) -> None: ...


class DraftCache:
    """A drafter's own pool, with a sequence for each request index or slot that it has met."""

    def __init__(self, specs: Specs) -> None:
        self.pool, self._sequences = StatePool(specs), dict[int, Sequence]()

    def at(self, indices: list[int]) -> list[Sequence]:
        if new := [index for index in indices if index not in self._sequences]:
            self._sequences.update(zip(new, self.pool.add(len(new))))
        return [self._sequences[index] for index in indices]

    def settled(self, indices: list[int]) -> list[Sequence]:
        """As `at`, and waits for the device if the host does not know one of their lengths yet."""
        sequences, commit = self.at(indices), self.pool.pending.commit
        if commit is not None and not set(sequences).isdisjoint(commit.sequences):
            self.pool.pending.synchronize()
        return sequences

    def fork(self, parents: list[int], children: list[int]) -> None:
        self._sequences.update(zip(children, self.pool.fork(self.settled(parents))))

    def forget(self, index: int) -> None:
        if index in self._sequences:
            self.pool.free([self._sequences.pop(index)])


class Table:
    """A row for each request index, on the device. A new row holds `fill`."""

    def __init__(self, fill: int) -> None:
        self.rows: Tensor | None = None
        self._fill, self._indices, self._rows_at = fill, list[int](), torch.empty(0)

    def at(self, indices: list[int], like: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The table, grown on the left to `width`, and the indices on its device."""
        rows = like.new_empty(0, width) if self.rows is None else self.rows
        missing = (max(0, width - rows.shape[1]), 0, 0, max(0, max(indices) + 1 - len(rows)))
        self.rows = F.pad(rows, missing, value=self._fill) if any(missing) else rows
        if indices != self._indices:
            self._indices, self._rows_at = list(indices), upload(indices, rows.device)
        return self.rows, self._rows_at

    def clear(self, index: int) -> None:
        if self.rows is not None and index < len(self.rows):
            self.rows[index].fill_(self._fill)


class Lookup:
    """Proposes what came after the latest of the longest matches of the text's last `longest` tokens."""

    def __init__(self, longest: int, device: torch.device) -> None:
        self._longest, self._texts, self._bounds = longest, Table(-1), dict[int, int]()  # on each text's length
        self._steps = torch.arange(_LONGEST_TEXT, device=device)

    def read(self, indices: list[int], tokens: list[Tensor]) -> None:
        tokens = [text[-_LONGEST_TEXT:] for text in tokens]
        counts = upload([len(text) for text in tokens], self._steps.device)
        self.follow(indices, pad_sequence(tokens, batch_first=True), counts)

    def follow(self, indices: list[int], tokens: Tensor, counts: Tensor) -> None:
        self._bounds.update({index: self._bounds.get(index, 0) + tokens.shape[1] for index in indices})
        table, rows = self._table(indices)
        places = self._steps[: table.shape[1]] + counts[:, None]
        table.index_copy_(0, rows, torch.cat([table.index_select(0, rows), tokens], dim=1).gather(1, places))

    def propose(self, indices: list[int], count: int) -> Tensor:
        table, rows = self._table(indices)
        texts, length, longest, steps = table.index_select(0, rows), table.shape[1], self._longest, self._steps
        endings = F.pad(texts, (longest - 1, 0), value=-1).unfold(1, longest, 1)  # (indices, length, longest)
        # A later token of an ending outweighs all before it together, and a later place breaks ties.
        likeness = ((endings[:, :-1] == endings[:, -1:]) * (length << steps[:longest])).sum(dim=2)
        first = (likeness + steps[: length - 1]).argmax(dim=1, keepdim=True) + 1
        return texts.gather(1, first + steps[:count] % (length - first)).clamp(min=0)  # a match near the end repeats

    def forget(self, index: int) -> None:
        self._bounds.pop(index, None)
        self._texts.clear(index)

    def _table(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        bound = max(_SHORTEST_TEXT, *(self._bounds.get(index, 0) for index in indices))
        return self._texts.at(indices, self._steps, min(power_of_two(bound), _LONGEST_TEXT))


class DraftModel(NamedTuple):
    """A decoder that drafts through the embedding and head of `ends`, which is itself or the target."""

    decoder: Decoder
    ends: LanguageModel

    @property
    def layers(self) -> tuple[int, ...] | None:
        return None

    @property
    def specs(self) -> Specs:
        return ModelRunner(self.decoder).resolved.specs

    def drafter(self, pad: Pad) -> Drafter | StateDrafter:
        return ModelDrafter(self, pad)

    def cost(self) -> Cost:
        return Cost.of(ModelRunner(self.decoder), self.ends.get_output_embeddings())


class ModelDrafter:
    """Its sequences hold accepted tokens only. Each further draft comes from a pass over the drafts before it.

    A drafting head also gets `hidden`: for each token, the target's final hidden state from which that was chosen.
    """

    def __init__(self, model: DraftModel, pad: Pad) -> None:
        self._model, self._pad, self.cache = model, pad, DraftCache(model.specs)
        self._runner, self._ends = ModelRunner(model.decoder), Ends.of(model.ends)
        self._outputs = Table(0)  # the final hidden state at each text's last token

    def read(self, indices: list[int], tokens: list[Tensor], hidden: list[Tensor] | None = None) -> None:
        self._runner, self._ends = ModelRunner(self._model.decoder), Ends.of(self._model.ends)
        length = CHUNK_TOKENS if sum(map(len, tokens)) <= CHUNK_TOKENS else max(1, CHUNK_TOKENS // len(indices))
        for start in range(0, max(map(len, tokens)), length):
            rows, chunk = [row for row, text in enumerate(tokens) if len(text) > start], slice(start, start + length)
            ids, taken = [tokens[row][chunk] for row in rows], [indices[row] for row in rows]
            states = None if hidden is None else torch.cat([hidden[row][chunk] for row in rows])[None]
            batch = ForwardBatch(self.cache.pool, self.cache.at(taken), [len(text) for text in ids], 0, kept=1)
            output = self._runner.execute(batch, self._embed(torch.cat(ids)[None], states)[0], self._pad)
            self._runner.commit(output)
            self._keep(taken, output.hidden)

    def follow(self, indices: list[int], tokens: Tensor, counts: Tensor, hidden: Tensor | None = None) -> None:
        output = self._verify(indices, self._embed(tokens, hidden), counts)
        self._runner.commit_drafts(output, counts)
        self._keep(indices, output.hidden)

    def propose(self, indices: list[int], count: int) -> Tensor:
        """Where it can, one graph holds all `count - 1` passes and the heads between them."""
        runner, ends, rows = self._runner, self._ends, len(indices)
        table, index = self._outputs.at(indices, ends.like, ends.like.shape[-1])
        hidden = table.index_select(0, index)[:, None]
        batches = [self._batch(indices, width) for width in range(count - 1, 0, -1)]  # the widest needs most room
        shapes = [self._pad(batch.shape) for batch in batches] if runner.resolved.graphs.enabled else []
        fuses = (
            runner.is_whole and not has_cpu_kernels(hidden) and None not in (*shapes, ends.embedding_key, ends.head_key)
        )
        if not (shapes and fuses and runner.works_in_place(hidden, decoding=True)):
            return self._draft(
                count, lambda x: self._verify(indices, x).hidden.unflatten(0, (rows, -1))[:, -1:], hidden
            )
        passes = [
            (batch, shape, runner.prepare(batch, shape, hidden)) for batch, shape in zip(batches, shapes) if shape
        ]
        size = passes[0][1].decodes

        def whole(hidden: Tensor, metadata: Tensor, unseen: Tensor) -> Tensor:
            parts = metadata.split([len(own) for _, _, own in passes])

            def read(embeddings: Tensor) -> Tensor:
                width = embeddings.shape[1]
                batch, shape, _ = passes[-width]
                inputs = embeddings.flatten(0, 1)[None], parts[-width], unseen, torch.full_like(unseen, width)
                return runner.run(batch, shape, False, *inputs)[0].transpose(0, 1)

            return self._draft(count, read, hidden)

        key = ("propose", size, count, hidden.dtype, ends.embedding_key, ends.head_key)
        metadata = staged(np.concatenate([own for _, _, own in passes]), hidden.device)
        with without_autocast(hidden):
            unseen = runner.unseen_counts(batches[0], size, hidden.device)
            return runner.resolved.graphs.run(key, whole, with_rows(hidden, size), metadata, unseen)[:rows]

    def _draft(self, count: int, read: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """`read` maps embeddings to the final hidden state (rows, 1, hidden) after them, and changes no state."""
        drafts, joins = self._ends.logits(hidden).argmax(dim=-1), self._model.layers is not None
        while drafts.shape[1] < count:
            last = read(self._embed(drafts, hidden if joins else None))
            drafts = torch.cat([drafts, self._ends.logits(last).argmax(dim=-1)], dim=1)
            hidden = torch.cat([hidden, last.to(hidden)], dim=1) if joins else hidden
        return drafts

    def forget(self, index: int) -> None:
        self.cache.forget(index)
        self._outputs.clear(index)

    def _embed(self, tokens: Tensor, hidden: Tensor | None) -> Tensor:
        like = self._ends.like
        embeddings = tokens.to(like) if tokens.is_floating_point() else self._ends.embed(tokens.to(like.device))
        return embeddings if hidden is None else torch.cat([embeddings, hidden.to(embeddings)], dim=-1)

    def _batch(self, indices: list[int], width: int) -> ForwardBatch:
        rows = len(indices)
        return ForwardBatch(self.cache.pool, self.cache.at(indices), [width] * rows, rows, verifies=True)

    def _verify(self, indices: list[int], embeddings: Tensor, last: Tensor | None = None) -> ForwardOutput:
        return self._runner.execute(
            self._batch(indices, embeddings.shape[1]), embeddings.flatten(0, 1), self._pad, last
        )

    def _keep(self, indices: list[int], outputs: Tensor) -> None:
        table, rows = self._outputs.at(indices, self._ends.like, outputs.shape[-1])
        table.index_copy_(0, rows, outputs.to(table))
