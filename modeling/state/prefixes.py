"""Finds texts by their common prefix with another, and keeps snapshots of sequences under their tokens."""

import bisect
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from .pool import StatePool
from .sequence import Sequence

Value = TypeVar("Value")
_BYTES = 8


def key_of(tokens: list[int]) -> bytes:
    """Tokens in a form that sorts and compares quickly."""
    return array("Q", tokens).tobytes()


def prefix(key: bytes, length: int) -> bytes:
    return key[: _BYTES * length]


def shared_length(a: bytes, b: bytes) -> int:
    length = min(len(a), len(b)) // _BYTES
    differ = (np.frombuffer(a, np.uint64, length) != np.frombuffer(b, np.uint64, length)).nonzero()[0]
    return int(differ[0]) if len(differ) else length


class PrefixIndex(Generic[Value]):
    """In sorted order, the text that shares most with a key is one of its two neighbours."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._values: list[Value] = []

    def add(self, key: bytes, value: Value) -> None:
        place = bisect.bisect_left(self._keys, key)
        self._keys.insert(place, key)
        self._values.insert(place, value)

    def remove(self, key: bytes, value: Value) -> None:
        place = self._values.index(value, bisect.bisect_left(self._keys, key))
        del self._keys[place], self._values[place]

    def nearest(self, key: bytes) -> Iterator[tuple[int, Value]]:
        """Yields the neighbouring prefixes in sorted order, each with the number of tokens that it shares."""
        place = bisect.bisect_left(self._keys, key)
        for other in range(max(place - 1, 0), min(place + 1, len(self._keys))):
            yield shared_length(key, self._keys[other]), self._values[other]

    def longest_prefix(self, key: bytes) -> Value | None:
        """The longest text that `key` begins with."""
        while place := bisect.bisect_right(self._keys, key):
            if key.startswith(self._keys[place - 1]):
                return self._values[place - 1]
            key = prefix(key, shared_length(key, self._keys[place - 1]))
        return None


class PrefixCache:
    """A recurrent state serves only the very tokens that it has read, so a hit is a snapshot of a whole prefix."""

    def __init__(self, pool: StatePool) -> None:
        self._pool, self._index = pool, PrefixIndex[bytes]()
        self._snapshots: OrderedDict[bytes, Sequence] = OrderedDict()  # the least recently used first

    def __len__(self) -> int:
        return len(self._snapshots)

    def __contains__(self, key: bytes) -> bool:
        return key in self._snapshots

    def keep(self, key: bytes, sequence: Sequence) -> None:
        """Takes over a sequence that has read exactly `key`."""
        if key in self._snapshots:
            self._pool.free([sequence])
        else:
            self._snapshots[key] = sequence
            self._index.add(key, key)

    def best(self, key: bytes) -> Sequence | None:
        """The longest snapshot that `key` begins with. This counts as a use."""
        found = self._index.longest_prefix(key)
        if found is None:
            return None
        self._snapshots.move_to_end(found)
        return self._snapshots[found]

    def shared(self, key: bytes) -> int:
        """How many tokens `key` has in common with the text of any snapshot."""
        return max((length for length, _ in self._index.nearest(key)), default=0)

    def evict(self) -> bool:
        """Frees the least recently used snapshot, if there is one."""
        if not self._snapshots:
            return False
        key, sequence = self._snapshots.popitem(last=False)
        self._index.remove(key, key)
        self._pool.free([sequence])
        return True

    def clear(self) -> None:
        while self.evict():
            pass
