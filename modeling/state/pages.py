"""Which pages each slot has. Forks share pages, and a shared page is copied when one of them writes to it."""

import heapq
import sys
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..ops.access import page_size
from ..ops.numerics import ceil_div

_NONE = -1


class PageTable:
    """Serves all attention layers with one window. Token p has the cell p % window, so a window's pages are a ring."""

    def __init__(self, window: int | None) -> None:
        self.window, self.size = window, page_size(window)
        self.rows = np.full((0, 1), _NONE, dtype=np.int32)  # (slots, columns)
        self.most = sys.maxsize  # pages, beyond which it keeps no room to grow
        self.changed: set[int] = set()  # the slots that have gained a page since the pool last uploaded `rows`
        self._users = np.zeros(0, dtype=np.int64)
        self._free: list[int] = []  # a heap, so that a lone sequence gets consecutive pages

    @property
    def capacity(self) -> int:
        return len(self._users)

    @property
    def used(self) -> int:
        return self.capacity - len(self._free)

    def pages_for(self, length: int) -> int:
        return ceil_div(min(length, self.window or length), self.size)

    def resize(self, slots: int = 0, columns: int = 0, pages: int = 0) -> None:
        """Grows the table to at least these sizes."""
        if slots > len(self.rows) or columns > self.rows.shape[1]:
            old, (height, width) = self.rows, self.rows.shape
            self.rows = np.full((max(slots, height), max(columns, width)), _NONE, old.dtype)  # np.pad is far slower
            self.rows[:height, :width] = old
        if pages > self.capacity:
            self._free.extend(range(self.capacity, pages))
            self._users = np.append(self._users, np.zeros(pages - self.capacity, self._users.dtype))

    def held(self, slot: int) -> NDArray[np.int32]:
        return self.rows[slot][self.rows[slot] != _NONE]

    def assign(self, slot: int, pages: NDArray[np.int32]) -> None:
        """Lets an empty slot share pages that are in use."""
        self.rows[slot, : len(pages)] = pages
        self._users[pages] += 1
        self.changed.add(slot)

    def release(self, slot: int) -> None:
        pages = self.held(slot)
        self._users[pages] -= 1
        for page in pages[self._users[pages] == 0].tolist():
            heapq.heappush(self._free, page)
        self.rows[slot] = _NONE

    def claim(self, writes: Iterable[tuple[int, int, int]]) -> tuple[list[int], list[int]]:
        """Gives each (slot, past, count) its own pages for those tokens. Returns the pages to copy, and where to.

        When the pages run out, a sixteenth more than is needed keeps both the waste and the copying small.
        """
        wanted = []
        for slot, column, page in self.unowned(writes):
            wanted.append((slot, column, page))
            if page != _NONE:  # so the last of those that share a page keeps it
                self._users[page] -= 1
        if len(wanted) > len(self._free):
            needed = self.used + len(wanted)
            self.resize(pages=max(needed, min(needed * 17 // 16, self.most)))
        sources, targets = [], []
        for slot, column, shared in wanted:
            page = self.rows[slot, column] = heapq.heappop(self._free)
            self._users[page] = 1
            self.changed.add(slot)
            if shared != _NONE:
                sources.append(shared)
                targets.append(page)
        return sources, targets

    def unowned(self, writes: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
        """Yields the slot, the column and any present page of each write that lacks an unshared page."""
        for slot, past, count in writes:
            needed = self.pages_for(past + count)
            if needed > self.rows.shape[1]:
                self.resize(columns=2 * needed)
            for column in self._columns(past, count):
                page = int(self.rows[slot, column])
                if page == _NONE or self._users[page] > 1:
                    yield slot, column, page

    def room_after(self, length: int) -> int:
        """How many more tokens go into the page of the last of `length`."""
        cell = (length - 1) % (self.window or length)
        return min(self.size - 1 - cell % self.size, (self.window or 2**62) - 1 - cell)

    def cells(self, slots: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The numbers of the entries that hold these positions of these slots."""
        positions = positions if self.window is None else positions % self.window
        return self.rows[slots, positions // self.size].astype(np.int64) * self.size + positions % self.size

    def compacted(self, slots: list[int]) -> tuple["PageTable", list[int]]:
        """Returns a table of just these slots, numbered from 0, and the old number of each of its pages."""
        rows, table = self.rows[slots], PageTable(self.window)
        pages, numbers, table._users = np.unique(rows[rows != _NONE], return_inverse=True, return_counts=True)
        rows[rows != _NONE] = numbers
        table.rows = rows
        return table, pages.tolist()

    def _columns(self, past: int, count: int) -> Iterable[int]:
        first = past if self.window is None else past % self.window
        end = first + count
        if self.window is None or end <= self.window:
            return range(first // self.size, ceil_div(end, self.size))
        return sorted({*range(self.pages_for(end - self.window)), *range(first // self.size, self.pages_for(end))})
