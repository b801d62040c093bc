"""Runs a block drafter. With Triton's kernels, one graph proposes a round's drafts and one stores its context."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ...ops.access import COUNT
from ...ops.attention.block import store_context
from ...ops.backends import has_triton_steps
from ...ops.numerics import without_autocast
from ...ops.transfer import Readback, arrived, staged, upload
from ...state.flat_batch import BatchShape, FlatBatch, ForwardBatch, write_metadata
from ...state.pending import QueuedCommit
from ...state.row_store import DeferredStore, RowStore
from ...state.sequence import Progress
from ...state.specs import Specs
from ..buckets import Pad
from ..ends import Ends, LanguageModel
from ..layer_loop import Decoder
from ..padded_pass import Wanted, padded_pass
from ..runner import ModelRunner, with_rows
from .costs import BlockCost, Cost, size_of
from .drafters import DraftCache


class BlockModel(Decoder, Protocol):
    """Without an embedding or a head of its own, it uses the target's."""

    embed_tokens: nn.Module | None
    lm_head: nn.Module | None
    markov_head: nn.Module | None
    hidden_norm: nn.RMSNorm

    def entries(self, states: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each layer's keys and values (rows, time, size) for the target's states at these positions."""

    def width(self, count: int) -> int:
        """The tokens of a block that gives `count` drafts."""

    def block(self, anchors: Tensor, count: int) -> Tensor:
        """Returns the ids (rows, width) of the blocks."""

    def choose(
        self, hidden: Tensor, anchors: Tensor, target_head: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """From the final hidden states (rows, count, hidden) to the drafts, and the logits of each."""


class BlockSource(NamedTuple):
    model: BlockModel
    target: LanguageModel
    layers: tuple[int, ...]

    @property
    def specs(self) -> Specs:
        return ModelRunner(self.model).resolved.specs

    def drafter(self, pad: Pad) -> "BlockProposer":
        return BlockProposer(self, pad)

    def cost(self) -> BlockCost:
        model, head = self.model, self.model.lm_head or self.target.get_output_embeddings()
        whole = Cost.of(ModelRunner(model), head)
        # Of the embeddings only rows are read. A layer launches as much as two of a model with one block in each.
        layers = whole._replace(dense=size_of([*model.blocks, head]), layers=2 * whole.layers)
        return BlockCost(layers, 0 if model.markov_head is None else size_of([*model.markov_head.children()][1:]))


class BlockProposer:
    """Its cache has an entry for each token that the target has read. A block leaves nothing there."""

    def __init__(self, source: BlockSource, pad: Pad) -> None:
        self._model, self._target, self._pad, self.cache = source.model, source.target, pad, DraftCache(source.specs)
        self.fork, self.forget = self.cache.fork, self.cache.forget
        self._resolve()

    def _resolve(self) -> None:
        model, runner = self._model, ModelRunner(self._model)
        self._runner, self._ends, self._like = runner, Ends.of(self._target), model.hidden_norm.weight.detach()[:0]
        self._in_place = has_triton_steps(self._like) and runner.is_whole and runner.works_in_place(self._like, True)
        lent = [
            key
            for own, key in ((model.embed_tokens, self._ends.embedding_key), (model.lm_head, self._ends.head_key))
            if own is None
        ]
        at_home = not lent or self._ends.like.device == self._like.device
        self._ends_key: Hashable = tuple(lent) if at_home and None not in lent else None

    def read(self, slots: list[int], counts: list[int], tokens: Tensor, states: Tensor) -> None:
        """An entry depends on its own token's states alone, so none is computed that no window would keep."""
        self._resolve()
        widest = max(window or max(counts) for window in self.cache.pool.tables)
        if (kept := [min(count, widest) for count in counts]) != counts:
            for sequence, count, own in zip(self.cache.settled(slots), counts, kept):
                sequence.progress = Progress(sequence.length + count - own)
            states, counts = torch.cat([part[-own:] for part, own in zip(states.split(counts), kept)]), kept
        batch, states = self._reserved(slots, counts), states.to(self._like)
        if self._in_place:
            self._store(batch, batch.shape, None, states)
        else:
            for sequence, own in zip(batch.sequences, states.split(counts)):
                self._store_rows(batch._replace(sequences=[sequence], counts=[len(own)]), own[None])
        for sequence, count in zip(batch.sequences, counts):
            sequence.progress = Progress(sequence.length + count)

    def follow(self, slots: list[int], tokens: Tensor, states: Tensor, counts: Tensor) -> None:
        (rows, width, _), states, counts = states.shape, states.to(self._like), counts.to(self._like.device)
        batch, readback = self._reserved(slots, [width] * rows), Readback.of(counts)
        if self._in_place:
            bucket = self._bucket(BatchShape(rows, 0, rows * width, width=width))
            size = bucket.decodes if bucket else rows
            shape, key = BatchShape(0, size, size * width), bucket and ("context", size, width)
            self._store(batch, shape, key, with_rows(states, size).flatten(0, 1), with_rows(counts, size))
        else:
            self._store_rows(batch._replace(counts=readback.result().tolist()), states)
        batch.pool.pending.commit = QueuedCommit(batch.sequences, counts[:, None, None], counts, readback)

    def propose(self, slots: list[int], count: int, anchors: Tensor) -> Tensor:
        return self._draft(slots, count, anchors, False)

    def logits(self, slots: list[int], count: int, anchors: Tensor) -> Tensor:
        """Returns the logits (slots, count, vocabulary) from which `propose` would choose."""
        return self._draft(slots, count, anchors, True)

    def _draft(self, slots: list[int], count: int, anchors: Tensor, scores: bool) -> Tensor:
        model, runner, like, rows, width = self._model, self._runner, self._like, len(slots), self._model.width(count)
        batch = ForwardBatch(self.cache.pool, self.cache.at(slots), [width] * rows, rows, verifies=True)
        ends, anchors = self._ends, arrived(anchors, like.device)

        def embedded(anchors: Tensor) -> Tensor:
            ids = model.block(anchors, count)
            return (model.embed_tokens(ids) if model.embed_tokens else ends.embed(ids.to(ends.like.device))).to(like)

        def chosen(hidden: Tensor, anchors: Tensor) -> Tensor:
            drafts, logits = model.choose(
                hidden[:, -count:], anchors, lambda x: ends.logits(x.to(ends.like).contiguous()).to(like.device)
            )
            return torch.stack(logits, dim=1) if scores else drafts

        if not self._in_place:
            batch.pool.pending.synchronize()
            store, anchors = DeferredStore(batch.pool, batch.sequences, width), anchors.clamp(min=0)
            return chosen(padded_pass(model, embedded(anchors), None, None, Wanted(), store)[0], anchors)
        bucket = self._bucket(batch.shape)
        shape = bucket or batch.shape

        def whole(anchors: Tensor, metadata: Tensor, unseen: Tensor) -> Tensor:
            anchors = anchors.clamp(min=0)
            hidden = runner.run(batch, shape, False, embedded(anchors).flatten(0, 1)[None], metadata, unseen)[0]
            return chosen(hidden.view(shape.decodes, width, -1), anchors)

        graphed = bucket and self._ends_key is not None and not scores
        key = ("block", shape.decodes, count, self._ends_key) if graphed else None
        unseen, metadata = runner.unseen_counts(batch, shape.decodes, like.device), self._metadata(batch, shape)
        with without_autocast(like):
            return runner.resolved.graphs.run(key, whole, with_rows(anchors, shape.decodes), metadata, unseen)[:rows]

    def _bucket(self, shape: BatchShape) -> BatchShape | None:
        return self._pad(shape) if self._runner.resolved.graphs.enabled else None

    def _reserved(self, slots: list[int], counts: list[int]) -> ForwardBatch:
        batch = ForwardBatch(self.cache.pool, self.cache.at(slots), counts, 0)
        batch.pool.pending.synchronize()
        batch.pool.reserve(batch.sequences, counts)
        return batch

    def _metadata(self, batch: ForwardBatch, shape: BatchShape) -> Tensor:
        """A block keeps nothing for a commit, so its second table of addresses is empty."""
        table = batch.pool.addresses(self._like.dtype, self._like.device, {})
        tables = np.stack([table, np.zeros_like(table)]) if shape.width else table
        return staged(write_metadata(shape, tables, batch), self._like.device)

    def _store(self, batch: ForwardBatch, shape: BatchShape, key: Hashable, states: Tensor, *counts: Tensor) -> None:
        """Writes the entries of states (tokens, width) into the pages: with `counts`, each sequence's first ones."""
        resolved = self._runner.resolved

        def store(states: Tensor, metadata: Tensor, *counts: Tensor) -> list[Tensor]:
            flat = FlatBatch(metadata, shape, resolved.layers, states.dtype, None)
            if counts:
                flat.records[:, COUNT] = counts[0]
            for (layer, spec), entries in zip(
                resolved.specs.items(), self._model.entries(states[None], flat.positions)
            ):
                store_context(*entries, flat.key_value(layer, spec))  # type: ignore[arg-type]
            return []

        with without_autocast(states):
            resolved.graphs.run(key, store, states, self._metadata(batch, shape), *counts)

    def _store_rows(self, batch: ForwardBatch, states: Tensor) -> None:
        """As `_store`, for states (sequences, time, width) and without the kernels."""
        store = RowStore(batch.pool, batch.sequences, batch.counts, [0] * len(states))
        positions = upload(np.add.outer(store.lengths, np.arange(states.shape[1])), states.device)
        for (layer, spec), entries in zip(batch.pool.specs.items(), self._model.entries(states, positions)):
            store.put(layer, spec, torch.cat(entries, dim=-1).to(states.dtype))  # type: ignore[arg-type]
