"""Reads states out of a pool as rows and writes them back, for the operations that do not work in place.

Reading copies wherever gradients are on, so that a later write cannot disturb a backward pass.
"""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..ops.access import ENTRIES, LOG, STATE, Scan
from ..ops.narrow import from_codes, layer_seed, narrow_state, to_codes
from ..ops.segments import Segments
from ..ops.ssd.log import folded
from ..ops.transfer import upload
from .pool import StatePool
from .sequence import Sequence
from .specs import KeyValueSpec, RecurrentSpec


class RowStore:
    """Row i continues sequences[i]. Of its compacted tokens, counts[i] from firsts[i] on go into the pool."""

    def __init__(self, pool: StatePool, sequences: list[Sequence], counts: list[int], firsts: list[int]) -> None:
        self._pool, self._indices = pool, dict[Hashable, Tensor]()
        self._slots, self._lengths, self._logged = np.array([(s.slot, *s.progress[:2]) for s in sequences]).T
        self._counts, self._firsts = np.array(counts), np.array(firsts)
        consecutive = (np.diff(self._slots) == 1).all() and not torch.is_grad_enabled()
        self._run = slice(int(self._slots[0]), int(self._slots[-1]) + 1) if consecutive else None
        self.lengths: tuple[int, ...] = tuple(self._lengths.tolist())

    def on_device(self, key: Hashable, values: Callable[[], ArrayLike], device: torch.device) -> Tensor:
        """Integers that are worked out and uploaded once for all layers."""
        if (key, device) not in self._indices:
            self._indices[key, device] = upload(values(), device)
        return self._indices[key, device]

    def advance(self, layer: int, spec: RecurrentSpec, column: int, scan: Scan, segments: Segments) -> Tensor:
        outputs, final = scan(segments, self.read(layer, spec, column))
        assert final is not None
        if column == STATE and spec.seed is not None:
            ends = self.on_device("ends", lambda: self._lengths + self._counts, final.device)
            final = narrow_state(final, layer_seed(spec.seed, layer), ends)
        self.write(layer, column, final)
        return outputs

    def read(self, layer: int, spec: RecurrentSpec, column: int) -> Tensor | None:
        value = self._rows(layer, column) if any(self.lengths) else None
        if value is None:
            return None
        value = value.float() if column == STATE and spec.narrow else value
        logs = column == STATE and spec.groups > 0
        held = self._lengths - self._logged if logs else self._lengths
        if not held.all():
            filled = self.on_device(("held", logs), lambda: held, value.device) > 0
            value = torch.where(filled.view(-1, *[1] * (value.ndim - 1)), value, 0)
        if logs and self._logged.any():
            log = self._rows(layer, LOG)
            assert log is not None
            value = folded(
                value, log[:, : self._logged.max()], self.on_device("logged", lambda: self._logged, log.device)
            )
        return value

    def write(self, layer: int, column: int, value: Tensor) -> None:
        stored = self._pool.writable(layer, column, value.dtype, value.device)
        if self._run is None:
            stored.index_copy_(0, self.on_device("slots", lambda: self._slots, value.device), value)
        else:
            stored[self._run] = value

    def _rows(self, layer: int, column: int) -> Tensor | None:
        stored = self._pool.stored(layer, column)
        if stored is None or self._run is not None:
            return None if stored is None else stored[self._run]
        return stored.index_select(0, self.on_device("slots", lambda: self._slots, stored.device))

    def extend(self, layer: int, spec: KeyValueSpec, new: Tensor) -> Tensor:
        """Stores the entries (rows, time, width). Returns each row's earlier entries within the window, then `new`."""
        visible = self.visible(layer, spec, new, will_store=True)
        self.put(layer, spec, new)
        return visible

    def visible(self, layer: int, spec: KeyValueSpec, new: Tensor, will_store: bool) -> Tensor:
        """With `will_store` the result may be a view of the pages, which holds `new` only after `put`."""
        (rows, time, _), window, device = new.shape, spec.window, new.device
        table, entries = self._pool.tables[window], self._entries(layer, spec, new)
        past = self._lengths if window is None else np.minimum(self._lengths, window - 1)
        longest = int(past.max())

        def earlier() -> ArrayLike:
            row, at = np.nonzero(np.arange(longest) < past[:, None])
            cells = np.full((rows, longest + time), -1)
            cells[row, at] = table.cells(self._slots[row], (self._lengths - past)[row] + at)
            return cells

        visible = new
        whole = will_store and rows == 1 and self._run and self._counts[0] == time and not spec.narrow
        pages = table.held(self._slots[0]) if whole else None
        unwrapped = window is None or self.lengths[0] + time <= window
        if longest and pages is not None and unwrapped and (np.diff(pages) == 1).all():  # a view saves a copy of all
            visible = entries[None, pages[0] * table.size : pages[0] * table.size + longest + time]
        elif longest:
            cells = self.on_device(("earlier", window), earlier, device)
            visible = entries[cells].masked_fill_((cells < 0)[..., None], 0)
            visible = from_codes(visible, new.dtype) if spec.narrow else visible
            places = self.on_device(("new", window), lambda: past[:, None] + np.arange(time), device)
            visible[torch.arange(rows, device=device)[:, None], places] = new
        return visible

    def put(self, layer: int, spec: KeyValueSpec, new: Tensor) -> None:
        time, window, table = new.shape[1], spec.window, self._pool.tables[spec.window]

        def written() -> ArrayLike:
            t = np.arange(time) - self._firsts[:, None]
            row, at = np.nonzero(
                (t >= np.maximum(self._counts - (window or time), 0)[:, None]) & (t < self._counts[:, None])
            )
            return row * time + at, table.cells(self._slots[row], self._lengths[row] + t[row, at])

        tokens, cells = self.on_device(("written", window), written, new.device)
        stored = new.flatten(0, 1).index_select(0, tokens)
        self._entries(layer, spec, new).index_copy_(0, cells, to_codes(stored) if spec.narrow else stored)

    def _entries(self, layer: int, spec: KeyValueSpec, like: Tensor) -> Tensor:
        return self._pool.writable(layer, ENTRIES, spec.dtype(like.dtype), like.device).flatten(0, 1)


class DeferredStore(RowStore):
    """Verifies drafts in a padded pass. It keeps each scan's inputs, and the commit scans the accepted tokens again."""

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
