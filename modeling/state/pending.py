"""What a pass over drafts leaves for its commit, in place of changing the pool. No state is stored for a draft."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..ops.access import ADDRESSES, CONV, ENTRIES, LOG, STATE, Drafts, Scan, Slots
from ..ops.segments import Segments
from .flat_batch import FlatBatch, Integers
from .pool import Homes, StatePool
from .row_store import RowStore
from .sequence import Sequence
from .specs import KeyValueSpec, RecurrentSpec, Specs, StateSpec


def update_shape(spec: RecurrentSpec) -> tuple[int, int, int]:
    """The rows, groups and width of a state, as ops/drafts/updates.py sees it."""
    *heads, rows, size = spec.state
    return math.prod(heads) * rows, spec.groups or math.prod(heads), size


def has_rates(spec: RecurrentSpec) -> bool:
    """Mamba-1's state has no heads, and each of its values decays at its own rate."""
    return len(spec.state) == 2


def _part_bytes(spec: StateSpec, tokens: int, itemsize: int) -> dict[int, int]:
    if isinstance(spec, KeyValueSpec):
        return {ENTRIES: tokens * spec.width * itemsize} if spec.source is None else {}
    rows, groups, size = update_shape(spec)
    inputs = {CONV + index: tokens * spec.conv_channels * itemsize for index in range(spec.convs)}
    return {STATE: 4 * tokens * (2 * rows + groups * size), LOG: 4 * rows * size * has_rates(spec), **inputs}


class Pending:
    """For the kernels: each token's update (STATE), convolution inputs (CONV) or entry, and Mamba-1's rates (LOG)."""

    def __init__(self, specs: Specs) -> None:
        self._specs, self._tokens, self._memory = specs, 0, list[Tensor]()
        self._table = np.zeros((max(specs, default=0) + 1, ADDRESSES), dtype=np.int64)

    def addresses(self, tokens: int, like: Tensor, homes: Homes) -> Integers:
        """An address table with room for this many tokens. Making more room discards what is pending."""
        if tokens > self._tokens:
            self._tokens, self._memory = tokens, []
            for layer, spec in self._specs.items():
                for column, size in _part_bytes(spec, tokens, like.itemsize).items():
                    self._memory.append(torch.empty(size, dtype=torch.uint8, device=homes.get(layer, like.device)))
                    self._table[layer, column] = self._memory[-1].data_ptr()
        return self._table


class DraftBatch(FlatBatch):
    def __init__(
        self, table: Tensor, pending: Tensor, records: Tensor, width: int, positions: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(table, records, len(records), positions, dtype, None)
        self._pending, self._width = pending, width

    def recurrent(self, layer: int, spec: RecurrentSpec) -> Slots:
        return super().recurrent(layer, spec)._replace(drafts=Drafts(self._pending[layer], self._width))

    def key_value(self, layer: int, spec: KeyValueSpec) -> Slots:
        return super().key_value(layer, spec)._replace(drafts=Drafts(self._pending[layer], self._width))


class DeferredStore(RowStore):
    """For a pass on rows. It keeps each scan's inputs, and the commit scans the accepted tokens again."""

    def __init__(self, pool: StatePool, sequences: list[Sequence], width: int) -> None:
        super().__init__(pool, sequences, [width] * len(sequences), [0] * len(sequences))
        self._sequences, self._width = sequences, width
        self._writes: list[Callable[[RowStore, Segments], object]] = []

    def advance(self, layer: int, spec: RecurrentSpec, column: int, scan: Scan, segments: Segments) -> Tensor:
        outputs = scan(segments, self.read(layer, spec, column))[0]
        device = outputs.device
        self._writes.append(lambda store, accepted: store.advance(layer, spec, column, scan, accepted.to(device)))
        return outputs

    def extend(self, layer: int, spec: KeyValueSpec, new: Tensor) -> Tensor:
        self._writes.append(lambda store, _: store.put(layer, spec, new))
        return self.visible(layer, spec, new, will_store=False)

    def commit(self, counts: list[int]) -> None:
        self._pool.reserve(self._sequences, counts)
        store = RowStore(self._pool, self._sequences, counts, [0] * len(counts))
        accepted = Segments(len(counts), self._width, torch.tensor(counts, dtype=torch.int32, device="cpu"))
        for write in self._writes:
            write(store, accepted)
