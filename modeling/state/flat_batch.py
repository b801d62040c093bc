"""Describes a pass of the in-place kernels, in which the new tokens of all sequences lie end to end in one row.

One integer tensor, the metadata, is all that changes between two passes of one `BatchShape`, so one graph serves both.
"""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.access import ADDRESSES, COLUMNS, COUNT, EARLIER, ENTRIES, LOGGED, PAST, SLOT, START, Chunk, Drafts, Slots
from ..ops.linear.tiles import TILES, Tiles, read_tiles, write_tiles
from ..ops.narrow import from_codes
from ..ops.numerics import ranges
from ..ops.transfer import upload
from .batch import Tail
from .pool import StatePool
from .sequence import Sequence
from .specs import Integers, KeyValueSpec, RecurrentSpec

_QUERIES_A_KEY = 128  # from this many on average, it pays to gather the keys, and in latent attention to expand them
_MAX_GATHERED = 2**19  # keys of several sequences, which bounds the copy's memory


class BatchShape(NamedTuple):
    """The sizes of a pass, padding included.

    decodes, prefills: the numbers of sequences that decode, and that read a chunk of any length.
    kept: the most outputs that a sequence has, or 0 for all. `outputs` is then their number in all.
    width: the tokens of each sequence that decodes, in a pass that verifies drafts, and 0 in any other.
    adapters: the most that its tokens can name, none included, or 0 if they name none.
    """

    decodes: int
    prefills: int
    tokens: int
    kept: int = 0
    outputs: int = 0
    width: int = 0
    adapters: int = 0

    @property
    def records(self) -> int:
        """A sequence has one record, but one for each token when its drafts are verified."""
        return self.decodes * (self.width or 1) + self.prefills


class ForwardBatch(NamedTuple):
    """Says that sequences[i] reads counts[i] tokens. The first `decodes` sequences decode, and the others prefill.

    kept: how many final outputs of each sequence are wanted, or 0 for all.
    verifies: those that decode read their last token and some drafts, and their states stay until the commit.
    hidden_layers: the layers whose inputs are wanted too.
    adapters: the number of each sequence's adapter, for a runner that mixes them. Without them, none has one.
    """

    pool: StatePool
    sequences: list[Sequence]
    counts: list[int]
    decodes: int
    kept: int = 0
    verifies: bool = False
    hidden_layers: tuple[int, ...] = ()
    adapters: tuple[int, ...] = ()

    @property
    def shape(self) -> BatchShape:
        rows, decodes, tokens = len(self.counts), self.decodes, sum(self.counts)
        if rows == decodes or self.verifies:
            return BatchShape(decodes, rows - decodes, tokens, width=self.counts[0] * self.verifies)
        outputs = sum(min(count, self.kept) for count in self.counts)
        tail = (self.kept, outputs) if self.kept and outputs < tokens else (0, 0)
        return BatchShape(decodes, rows - decodes, tokens, *tail)

    @property
    def gathered_scores(self) -> int:
        """The pairs of a query and a key that the prefills have, or 0 if it does not pay to gather their keys."""
        chunks = [(s.length, count) for s, count in zip(self.sequences[self.decodes :], self.counts[self.decodes :])]
        pairs = sum(count * (past + count // 2) for past, count in chunks)
        keys = sum(map(sum, chunks))
        return pairs if pairs >= _QUERIES_A_KEY * keys and (keys <= _MAX_GATHERED or len(chunks) == 1) else 0

    def part(self, first: int, end: int) -> "ForwardBatch":
        """The rows from `first` to `end`, which either are all the decodes or only prefill."""
        decodes = self.decodes * (first == 0)
        rows = {"sequences": self.sequences[first:end], "counts": self.counts[first:end]}
        return self._replace(**rows, decodes=decodes, verifies=self.verifies and decodes > 0)  # type: ignore[arg-type]

    @property
    def is_rectangular(self) -> bool:
        """Whether the tokens can be laid out as (sequences, time)."""
        return self.decodes == len(self.counts) or (not self.decodes and len(set(self.counts)) == 1)


def sequence_records(sequences: list[Sequence], counts: list[int], decodes: int, shape: BatchShape) -> Integers:
    """Returns a record for each sequence of the shape. Those of the padding have a count of 0."""
    known = np.array([(s.slot, count, *s.progress[:2]) for s, count in zip(sequences, counts)], dtype=np.int64)
    records = np.zeros((shape.decodes + shape.prefills, COLUMNS), dtype=np.int64)
    places = (
        slice(len(known))
        if decodes in (shape.decodes, len(known))
        else np.r_[:decodes, shape.decodes : shape.decodes + len(known) - decodes]
    )
    records[places, SLOT], records[places, COUNT], records[places, PAST], records[places, LOGGED] = known.T
    records[:, START] = records[:, COUNT].cumsum() - records[:, COUNT]
    return records


def write_metadata(shape: BatchShape, addresses: Integers, batch: ForwardBatch) -> Integers:
    """Joins the address tables, the records, with `kept` the outputs' records and tokens, and the tokens' positions.

    With adapters, the tiles of the tokens and of the outputs come first.
    """
    records = sequence_records(batch.sequences, batch.counts, batch.decodes, shape)
    count, past = records[:, COUNT], records[:, PAST]
    positions = ranges(past, count, shape.tokens)
    if shape.prefills:
        total = (past + count)[shape.decodes :]
        records[shape.decodes :, EARLIER] = total.cumsum() - total
    if shape.width:
        drafts = records[: shape.decodes].repeat(shape.width, axis=0)
        drafts[:, START], drafts[:, COUNT] = np.arange(len(drafts)), drafts[:, COUNT] > 0
        records = np.concatenate([drafts, records[shape.decodes :]])
    parts = [addresses.ravel(), records.ravel()]
    if shape.kept:
        tail = records.copy()
        kept = tail[:, COUNT] = np.minimum(count, shape.kept)
        tail[:, START], tail[:, PAST] = kept.cumsum() - kept, past + count - kept
        parts += [tail.ravel(), ranges(records[:, START] + count - kept, kept, shape.outputs)]
    if shape.adapters:
        adapters = np.array(batch.adapters or [0] * len(batch.counts), dtype=np.int64)
        spans = (batch.counts, shape.tokens), (np.minimum(batch.counts, shape.kept), shape.outputs)
        parts[:0] = [write_tiles(adapters.repeat(counts), size, shape.adapters) for counts, size in spans if size]
    return np.concatenate([*parts, positions])


class Gatherer:
    """Reads all entries of a batch's prefills out of their pages, for a pass that no graph captures."""

    def __init__(self, batch: ForwardBatch, like: Tensor) -> None:
        self._pool, self._device, self._dtype = batch.pool, like.device, like.dtype
        records = sequence_records(*batch[1:4], batch.shape)[batch.decodes :]
        self._slots, self._lengths = records[:, SLOT], records[:, PAST] + records[:, COUNT]
        self.chunks = [Chunk(*row) for row in records[:, [START, COUNT, PAST]].tolist()]

    @functools.cached_property
    def _cells(self) -> Tensor:
        positions = ranges(np.zeros_like(self._lengths), self._lengths)
        return upload(self._pool.tables[None].cells(self._slots.repeat(self._lengths), positions), self._device)

    def __call__(self, layer: int) -> Tensor:
        entries = self._pool.stored(layer, ENTRIES)
        assert entries is not None
        gathered = entries.flatten(0, 1).index_select(0, self._cells.to(entries.device))[None]
        return from_codes(gathered, self._dtype) if self._pool.specs[layer].narrow else gathered


class _BesidePrefills(Slots):
    """Drafts and prompts in one row. They have kernels of their own, so an operation runs once for each."""

    def flattened(self, operation: Callable[..., Tensor], *arguments: object) -> Tensor:
        assert self.decodes is not None
        slots, drafts = Slots(*self)._replace(rows=0), len(self.decodes)
        y = operation(*arguments, slots._replace(decodes=None, drafts=None))
        first = (x[:, :drafts] if isinstance(x, Tensor) else x for x in arguments)
        y[:, :drafts] = operation(*first, slots._replace(prefills=None, gather=None))
        return y


class FlatBatch:
    """The metadata on the device, as the layers see it.

    rows: if it is not 0, the hidden states are (rows, time), as a hook expects, and each operation flattens them.
    """

    real = None
    tiles: tuple[Tiles, ...] = ()  # of the tokens and of the outputs, if they name adapters
    router_logits: list[Tensor] | None = None
    replay: Callable[..., list[Tensor] | None] | None = None

    def __init__(
        self, metadata: Tensor, shape: BatchShape, layers: int, dtype: torch.dtype, gather: Gatherer | None,
        rows: int = 0,
    ) -> None:  # fmt: skip
        for count in filter(None, (shape.tokens, shape.outputs)) if shape.adapters else ():
            tiles, metadata = read_tiles(metadata, count, shape.adapters)
            self.tiles += (tiles,)
        size, tables = shape.records * COLUMNS, 2 if shape.width else 1
        parts = metadata.split(
            [tables * layers * ADDRESSES, size, size * bool(shape.kept), shape.outputs, shape.tokens]
        )
        self.dtype, self._shape, self._gather, self._rows = dtype, shape, gather, rows
        self._tables, self._tail = parts[0].view(tables, layers, ADDRESSES).unbind(), parts[2:4]
        self._read(parts[1], parts[4], shape.records - shape.prefills)

    def _read(self, records: Tensor, positions: Tensor, decodes: int) -> None:
        self.records, self.positions = records.view(-1, COLUMNS), positions.view(self._rows or 1, -1)
        self._split = [part if len(part) else None for part in self.records.tensor_split([decodes])]

    def recurrent(self, layer: int, spec: RecurrentSpec) -> Slots:
        drafts = Drafts(self._tables[1][layer], self._shape.width) if self._shape.width else None
        decodes, prefills = self._split
        slots = Slots(self._tables[0][layer], decodes, prefills, drafts=drafts, rows=self._rows, narrow=spec.narrow)
        return _BesidePrefills(*slots._replace(rows=1)) if drafts and self._shape.prefills else slots

    def key_value(self, layer: int, spec: KeyValueSpec) -> Slots:
        owner = layer if spec.source is None else spec.source
        slots = self.recurrent(layer, spec)  # type: ignore[arg-type]
        if self._gather is not None:
            slots = slots._replace(gather=functools.partial(self._gather, owner), chunks=self._gather.chunks)
        return slots._replace(window=spec.window, writes=spec.source is None)

    def tail(self) -> Tail | None:
        """Returns the tokens whose outputs are kept, unless that is all of them."""
        if not self._shape.kept:
            return None
        (records, tokens), narrowed = self._tail, copy.copy(self)
        narrowed._gather = None
        narrowed._read(records, self.positions[0, tokens], self._shape.records * (self._shape.kept == 1))

        def take(x: Tensor) -> Tensor:
            if self.tiles:  # every projection from here on reads the tail
                TILES.set(self.tiles[1])
            return x.index_select(1, tokens)

        return Tail(take, narrowed, lambda x: x)

    # The next two change the records on the device. Another kernel has to follow, before one that reads them early.
    def skip_ended(self, tokens: Tensor) -> None:
        """Turns the decodes whose token is negative into padding."""
        decodes = min(self._shape.decodes, len(tokens))
        self.records[:decodes, COUNT].masked_fill_(tokens[:decodes] < 0, 0)

    def advance(self, counts: Tensor) -> None:
        """Adds to each sequence of a verifying pass the tokens of a commit that the host has not seen yet."""
        drafts = len(counts) * self._shape.width
        by_sequence = self.records[:drafts].view(len(counts), -1, COLUMNS)
        by_sequence[..., PAST] += counts[:, None]
        by_sequence[..., LOGGED].masked_fill_(counts[:, None] > 0, 0)
        self.positions.view(-1)[:drafts].view(len(counts), -1).add_(counts[:, None])
