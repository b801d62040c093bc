"""How CPU kernels read the address table and the sequences' records that access.py describes.

These kernels treat a decode as a prefill of one token, and keep no Mamba-2 log: every pass writes the state itself.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .access import COLUMNS, COUNT, EARLIER, PAST, SLOT, START, STATE, Slots
from .numerics import with_row_stride
from .simd.functions import maximum
from .simd.loops import loop, when
from .simd.memory import Pointer
from .simd.values import Operand, Value, Variable, where


class Record(NamedTuple):
    slot: Value
    start: Value
    count: Value  # type: ignore[assignment]
    past: Value
    earlier: Value


class Pass(NamedTuple):
    """A layer's `Slots` in a kernel. `pending` is None, and `width` is 0, unless the pass verifies drafts."""

    table: Pointer
    pending: Pointer | None
    records: Pointer
    size: Value
    width: Value

    def sequences(self) -> Iterator[Record]:
        """Loops over the sequences that read tokens."""
        for index in loop(0, self.size, maximum(self.width, 1)):
            own = record(self.records, index)
            with when(own.count > 0):
                yield own if self.pending is None else own._replace(count=self.width)

    @property
    def is_kept(self) -> Value:
        """Whether a recurrent layer has storage. In a forward without a cache it has none."""
        return ~self.table[STATE].equals(0)

    def state_places(self, own: Record, state: Pointer, size: Operand, most: int) -> tuple[Variable, Pointer]:
        """Returns the address from which the first token reads `size` values of a state, and where tokens write them.

        Drafts, and a pass without a cache, write to the stack, which has room for `most` values.
        """
        target = Pointer.local(most)
        if self.pending is None:
            target = Pointer.at(where(self.is_kept, state.as_integer(), target.as_integer()), torch.float32)
        with when(own.past.equals(0)):
            target.clear(size)
        return Variable(where(own.past > 0, state.as_integer(), target.as_integer())), target


def record(records: Pointer, index: Value) -> Record:
    return Record(*(records[index * COLUMNS + column] for column in (SLOT, START, COUNT, PAST, EARLIER)))


def pass_arguments(slots: Slots) -> tuple[Tensor, Tensor | None, Tensor, int, int]:
    """Returns the launch's arguments from which a kernel makes its `Pass`."""
    parts = [part for part in (slots.decodes, slots.prefills) if part is not None]
    records, (pending, width) = torch.cat(parts) if len(parts) > 1 else parts[0], slots.drafts or (None, 0)
    return slots.table, pending, records, len(records), width


def by_token(*tensors: Tensor | None) -> list[Tensor | int | None]:
    """Returns each tensor (1, tokens, ...) with a token's values side by side, and the stride of its tokens."""
    return [part for x in tensors for part in with_row_stride(x if x is None or x.ndim == 3 else x.flatten(2))]
