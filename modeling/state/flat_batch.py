"""A pass for the in-place kernels: the new tokens of all sequences in one row, described by one integer tensor.

That tensor, the plan, is all that changes between two passes of one `BatchShape`. So one graph serves them all.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ops.access import ADDRESSES, COLUMNS, COUNT, EARLIER, ENTRIES, LOGGED, PAST, SLOT, START, Slots
from ..ops.transfer import upload
from .batch import Tail
from .pool import StatePool
from .sequence import Sequence
from .specs import KeyValueSpec, RecurrentSpec

Integers = NDArray[np.int64]


class BatchShape(NamedTuple):
    """The sizes of a pass, padding included.

    steps, prompts: the records of sequences that decode one token, and of those that read any number.
    kept: the most outputs that a sequence has, or 0 for all. `outputs` is then their number in all.
    """

    steps: int
    prompts: int
    tokens: int
    kept: int = 0
    outputs: int = 0


def write_metadata(
    shape: BatchShape, addresses: Integers, sequences: list[Sequence], counts: list[int], steps: int
) -> Integers:
    """The address table, the records and the tokens' positions; with `kept`, the outputs' records and tokens too.

    The first `steps` sequences decode. Tokens and outputs lie end to end, in the order of the sequences.
    """
    known = np.array([(s.slot, count, *s.progress[:2]) for s, count in zip(sequences, counts)], dtype=np.int64)
    records = np.zeros((shape.steps + shape.prompts, COLUMNS), dtype=np.int64)
    places = (
        slice(len(known))
        if steps in (shape.steps, len(known))
        else np.r_[:steps, shape.steps : shape.steps + len(known) - steps]
    )
    records[places, SLOT], records[places, COUNT], records[places, PAST], records[places, LOGGED] = known.T
    count, past = records[:, COUNT], records[:, PAST]
    records[:, START] = count.cumsum() - count
    if shape.prompts:
        total = (past + count)[shape.steps :]
        records[shape.steps :, EARLIER] = total.cumsum() - total
    parts = [addresses.ravel(), records.ravel()]
    if shape.kept:
        tail = records.copy()
        kept = tail[:, COUNT] = np.minimum(count, shape.kept)
        tail[:, START], tail[:, PAST] = kept.cumsum() - kept, past + count - kept
        parts += [tail.ravel(), _runs(records[:, START] + count - kept, kept, shape.outputs)]
    return np.concatenate([*parts, _runs(past, count, shape.tokens)])


def _runs(firsts: Integers, counts: Integers, size: int = 0) -> Integers:
    """range(first, first + count) for each pair, end to end, and then zeros up to `size`."""
    values = (firsts - counts.cumsum() + counts).repeat(counts)
    runs = np.zeros(max(size, len(values)), dtype=np.int64)
    runs[: len(values)] = values + np.arange(len(values))
    return runs


def skip_if(plan: Tensor, shape: BatchShape, layers: int, condition: Tensor) -> None:
    """Turns a step's records into padding if `condition`, which lies on the device, is true."""
    first = layers * ADDRESSES + COUNT
    plan[first : first + shape.steps * COLUMNS : COLUMNS].masked_fill_(condition, 0)


class Gatherer:
    """Reads all entries of some sequences out of their pages, for a pass that no graph captures."""

    def __init__(self, pool: StatePool, sequences: list[Sequence], counts: list[int], device: torch.device) -> None:
        self._pool, self._device = pool, device
        self._slots = np.array([sequence.slot for sequence in sequences], dtype=np.int64)
        self._lengths = np.array(
            [sequence.length + count for sequence, count in zip(sequences, counts)], dtype=np.int64
        )

    @functools.cached_property
    def _cells(self) -> Tensor:
        positions = _runs(np.zeros_like(self._lengths), self._lengths)
        return upload(self._pool.tables[None].cells(self._slots.repeat(self._lengths), positions), self._device)

    def __call__(self, layer: int) -> Tensor:
        entries = self._pool.stored(layer, ENTRIES)
        assert entries is not None
        return entries.flatten(0, 1).index_select(0, self._cells.to(entries.device))[None]


class FlatBatch:
    real = None
    router_logits: list[Tensor] | None = None

    def __init__(
        self, table: Tensor, records: Tensor, steps: int, positions: Tensor, dtype: torch.dtype, gather: Gatherer | None
    ) -> None:
        self.dtype, self.positions, self._table, self._gather = dtype, positions[None], table, gather
        self._records = (records[:steps] if steps else None, records[steps:] if steps < len(records) else None)

    def recurrent(self, layer: int, spec: RecurrentSpec) -> Slots:
        return Slots(self._table[layer], *self._records)

    def key_value(self, layer: int, spec: KeyValueSpec) -> Slots:
        gather = None if self._gather is None else functools.partial(self._gather, layer)
        return Slots(self._table[layer], *self._records, spec.window, spec.source is None, gather)


def read_metadata(
    plan: Tensor, shape: BatchShape, layers: int, dtype: torch.dtype, gather: Gatherer | None
) -> tuple[FlatBatch, Tail | None]:
    """Undoes `write_metadata`."""
    size = (shape.steps + shape.prompts) * COLUMNS
    sizes = [layers * ADDRESSES, size, size if shape.kept else 0, shape.outputs, shape.tokens]
    table, records, tail_records, tail_tokens, positions = plan.split(sizes)
    table = table.view(-1, ADDRESSES)
    batch = FlatBatch(table, records.view(-1, COLUMNS), shape.steps, positions, dtype, gather)
    if not shape.kept:
        return batch, None
    steps = size // COLUMNS if shape.kept == 1 else 0
    narrowed = FlatBatch(table, tail_records.view(-1, COLUMNS), steps, positions[tail_tokens], dtype, None)
    return batch, Tail(lambda x: x.index_select(1, tail_tokens), narrowed, lambda x: x)
