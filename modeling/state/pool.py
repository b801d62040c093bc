"""The memory of a set of sequences: a slot of recurrent states for each, and pages of keys and values."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ops.access import ADDRESSES, ENTRIES, PAGE_COLUMNS, PAGE_TABLE, SEED
from ..ops.copy.entry import Copier, row_copier
from ..ops.narrow import layer_seed
from ..ops.transfer import upload
from .pages import PageTable
from .pending import Pending
from .sequence import Sequence
from .specs import Homes, KeyValueSpec, Specs, adopted

Part = tuple[int, int]  # a layer, and a column of its row in the address table

_SENT_WHOLE = 2**15  # entries of a page table. Of a larger one, only the rows that have changed go to the device


class Follower(Protocol):
    """Keeps more for each sequence of a pool, such as a drafter's cache, which is forked and freed along with it."""

    def fork(self, parents: list[Sequence], children: list[Sequence]) -> None: ...

    def free(self, sequence: Sequence) -> None: ...


class StatePool:
    """Only the pool allocates, forks and frees. A part of a layer is allocated where and when it is first written.

    Nothing is cleared. Every reader takes a sequence without a past for zeros, and reads no entry beyond its length.
    A pool without `recurrent` has pages alone, which is enough for a single pass.
    """

    follower: Follower | None = None

    def __init__(self, specs: Specs, recurrent: bool = True) -> None:
        self.specs, self.recurrent, self.capacity = adopted(specs), recurrent, 0
        self._windows = {layer: spec.window for layer, spec in self.specs.items() if isinstance(spec, KeyValueSpec)}
        self.tables = {window: PageTable(window) for window in dict.fromkeys(self._windows.values())}
        self._tensors: dict[Part, Tensor] = {}
        self._free: list[int] = []  # a heap
        self._addresses: tuple[NDArray[np.int64], torch.dtype, torch.device, Homes] | None = None
        self._readers: dict[tuple[int | None, torch.device], list[int]] = {}  # the layers, by window and device
        self._uploaded: dict[tuple[int | None, torch.device], Tensor] = {}  # the page tables, likewise
        self._copiers: dict[PageTable | None, Copier] = {}  # of each table's pages, and of the slots
        self._has_gradients = False
        self.pending = Pending(self.specs)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_addresses": None, "_uploaded": {}, "_copiers": {}, "pending": Pending(self.specs)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    @property
    def used(self) -> int:
        """The slots that sequences have."""
        return self.capacity - len(self._free)

    def add(self, count: int) -> list[Sequence]:
        self.resize(self.used + count)
        return [Sequence(heapq.heappop(self._free)) for _ in range(count)]

    def free(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            heapq.heappush(self._free, sequence.slot)
            for table in self.tables.values():
                table.release(sequence.slot)
            if self.follower is not None:
                self.follower.free(sequence)

    def fork(self, parents: list[Sequence]) -> list[Sequence]:
        """A copy of each sequence. This is the one thing that copies recurrent states."""
        children = self.add(len(parents))
        for parent, child in zip(parents, children):
            child.progress, parent.room = parent.progress, 0
            for table in self.tables.values():
                table.assign(child.slot, table.held(parent.slot))
        pairs = [(parent.slot, child.slot) for parent, child in zip(parents, children) if parent.length]
        self._detach_unless_training()
        self._copy(None, [source for source, _ in pairs], [target for _, target in pairs])
        if self.follower is not None:
            self.follower.fork(parents, children)
        return children

    def select(self, sequences: list[Sequence], rows: list[int]) -> list[Sequence]:
        """The sequences at `rows`. Those left out are freed, and one that is named again is forked."""
        first = {row: place for place, row in reversed(list(enumerate(rows)))}
        self.free(sequence for row, sequence in enumerate(sequences) if row not in first)
        forks = iter(self.fork([sequences[row] for place, row in enumerate(rows) if first[row] != place]))
        return [sequences[row] if first[row] == place else next(forks) for place, row in enumerate(rows)]

    def reserve(self, sequences: list[Sequence], counts: list[int]) -> None:
        """Makes the pool ready for a pass that writes counts[i] more tokens of sequences[i]."""
        self._detach_unless_training()
        short = _short(sequences, counts)
        if not short:
            return
        for table in self.tables.values():
            capacity = table.capacity
            copies = table.claim([(sequence.slot, sequence.length, count) for sequence, count in short])
            if table.capacity > capacity:
                self._grow()
            self._copy(table, *copies)
        for sequence, count in short:
            end = sequence.length + count
            sequence.room = end + min((table.room_after(end) for table in self.tables.values()), default=2**62)

    def missing_pages(self, sequences: list[Sequence], counts: list[int]) -> dict[int | None, int]:
        """At most how many more pages of each table `reserve` would take."""
        writes = [(sequence.slot, sequence.length, count) for sequence, count in _short(sequences, counts)]
        return {window: sum(1 for _ in table.unowned(writes)) for window, table in self.tables.items()}

    def resize(self, slots: int, pages: int = 0, most_pages: int | None = None) -> None:
        """Makes room for this many sequences, and pages in each table. Room to grow never exceeds `most_pages`."""
        if slots > self.capacity or pages:
            self._free.extend(range(self.capacity, slots))
            self.capacity = max(slots, self.capacity)
            for table in self.tables.values():
                table.resize(slots, pages=min(pages, slots * table.pages_for(pages * table.size)))
                table.most = most_pages or table.most
            self._grow()

    def release_memory(self) -> int:
        """Frees the tensors, once no sequence is left. Returns their bytes."""
        assert not self.used
        released, self._tensors, self.pending = self.nbytes, {}, Pending(self.specs)
        self._forget_addresses()
        return released

    def copy(self, sequences: list[Sequence]) -> tuple["StatePool", list[Sequence]]:
        """An independent pool that holds these sequences and nothing else."""
        pool, slots = StatePool(self.specs), [sequence.slot for sequence in sequences]
        pool.capacity, pool._has_gradients, pages = len(slots), self._has_gradients, {}
        for window, table in self.tables.items():
            pool.tables[window], pages[window] = table.compacted(slots)
        with _outside_inference_mode():
            for (layer, column), tensor in self._tensors.items():
                rows = pages[self._windows[layer]] if layer in self._windows else slots
                pool._tensors[layer, column] = tensor.index_select(0, upload(rows, tensor.device))
        return pool, [Sequence(slot, sequence.progress) for slot, sequence in enumerate(sequences)]

    def stored(self, layer: int, column: int) -> Tensor | None:
        """(slots, ...) of a recurrent layer's part, or (pages, page size, width) of an attention layer's ENTRIES."""
        return self._tensors.get((layer, column))

    def writable(self, layer: int, column: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """As `stored`, and of this dtype and on this device from now on."""
        tensor, spec = self._tensors.get((layer, column)), self.specs[layer]
        self._has_gradients |= torch.is_grad_enabled()
        if tensor is not None and tensor.dtype == dtype and tensor.device == device:
            return tensor
        with _outside_inference_mode():
            if tensor is not None:
                tensor = tensor.to(device, dtype)
            elif isinstance(spec, KeyValueSpec):
                table = self.tables[spec.window]
                tensor = torch.empty(table.capacity, table.size, spec.width, dtype=dtype, device=device)
            else:
                tensor = torch.empty(self.capacity, *spec.shapes()[column], dtype=dtype, device=device)
        self._tensors[layer, column] = tensor
        self._forget_addresses()
        return tensor

    def addresses(self, dtype: torch.dtype, device: torch.device, homes: Homes) -> NDArray[np.int64]:
        """The table (layers, ADDRESSES) by which kernels find the pool, so that it can grow under a captured graph."""
        if self._addresses is None or self._addresses[1:] != (dtype, device, homes):
            addresses = np.zeros((max(self.specs, default=0) + 1, ADDRESSES), dtype=np.int64)
            readers: dict[tuple[int | None, torch.device], list[int]] = {}
            for layer, spec in self.specs.items():
                home = homes.get(layer, device)
                if isinstance(spec, KeyValueSpec):
                    owner = layer if spec.source is None else spec.source
                    addresses[layer, ENTRIES] = self.writable(owner, ENTRIES, spec.dtype(dtype), home).data_ptr()
                    readers.setdefault((spec.window, home), []).append(layer)
                elif self.recurrent:
                    addresses[layer, SEED] = layer_seed(spec.seed or 0, layer)
                    for column in spec.shapes():
                        part = self.writable(layer, column, spec.dtype(column, dtype), home)
                        addresses[layer, column] = part.data_ptr()
            self._addresses, self._readers, self._uploaded = (addresses, dtype, device, homes), readers, {}
        addresses = self._addresses[0]
        for (window, home), layers in self._readers.items():
            table, known = self.tables[window], self._uploaded.get((window, home))
            if known is None or known.shape != table.rows.shape or (table.changed and table.rows.size <= _SENT_WHOLE):
                with _outside_inference_mode():
                    fresh = self._uploaded[window, home] = upload(table.rows, home, np.int32)
                addresses[layers, PAGE_TABLE], addresses[layers, PAGE_COLUMNS] = fresh.data_ptr(), fresh.shape[1]
            elif slots := list(table.changed):
                known.index_copy_(0, upload(slots, home), upload(table.rows[slots], home, np.int32))
        for table in self.tables.values():
            table.changed.clear()
        return addresses

    def _forget_addresses(self) -> None:
        self._addresses, self._copiers = None, {}

    def _copy(self, table: PageTable | None, sources: list[int], targets: list[int]) -> None:
        """Copies pages of a table, or without one slots. A beam search does both at every step."""
        if not sources:
            return
        if table not in self._copiers or self._has_gradients:
            paged = {layer: self.tables[window] for layer, window in self._windows.items()}
            self._copiers[table] = row_copier([t for part, t in self._tensors.items() if paged.get(part[0]) is table])
        self._copiers[table](sources, targets)

    def _grow(self) -> None:
        """Brings the tensors to their capacities one by one, so that little memory is held twice."""
        for layer, column in list(self._tensors):
            old = self._tensors[layer, column]
            rows = self.tables[self._windows[layer]].capacity if layer in self._windows else self.capacity
            if old.shape[0] < rows:
                self._forget_addresses()
                with _outside_inference_mode():
                    grown = old.new_empty(rows, *old.shape[1:])
                    grown[: len(old)] = old
                self._tensors[layer, column] = grown

    def _detach_unless_training(self) -> None:
        """Detaches the pool outside training, so that a new state does not inherit the old one's autograd history."""
        if self._has_gradients and not torch.is_grad_enabled():
            with _outside_inference_mode():
                self._tensors = {part: tensor.detach() for part, tensor in self._tensors.items()}
            self._has_gradients, self._copiers = False, {}


def _short(sequences: list[Sequence], counts: list[int]) -> list[tuple[Sequence, int]]:
    """Returns the sequences that will write beyond the pages that they are known to own, with their counts."""
    return [(s, count) for s, count in zip(sequences, counts) if count and s.progress.length + count > s.room]


def _outside_inference_mode() -> AbstractContextManager[None]:
    """A tensor that inference mode made could be neither written nor differentiated after it."""
    return _leaving_inference_mode() if torch.is_inference_mode_enabled() else nullcontext()


@contextmanager
def _leaving_inference_mode() -> Iterator[None]:
    training = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        yield
