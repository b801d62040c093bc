"""The commit of drafts on a CPU. commit.py describes the arguments, and updates.py a token's update."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..access import ADDRESSES, CONV, ENTRIES, LOG, STATE
from ..access_cpu import Record, record
from ..attention.cpu import store_entries
from ..simd.functions import exp, fma
from ..simd.launch import launch
from ..simd.loops import loop, share, unrolled, when
from ..simd.memory import Pointer
from ..simd.values import I64, Value


def _commits(
    tables: Pointer, pendings: Pointer, layers: Value, records: Pointer, counts: Pointer, sequences: Value
) -> Iterator[tuple[Pointer, Pointer, Record]]:
    """Loops over each layer's two rows of addresses, and the sequences that keep tokens."""
    for layer in loop(0, layers):
        for index in loop(0, sequences):
            own = record(records, index)._replace(count=counts[index].to(I64))
            with when(own.count > 0):
                yield tables + layer * ADDRESSES, pendings + layer * ADDRESSES, own


def _states(rows: Value, groups: Value, *commits: Pointer, size: int, rates: bool) -> None:
    for table, pending, own in _commits(*commits):  # type: ignore[arg-type]
        for row in loop(*share(rows)):
            state = Pointer.at(table[STATE], torch.float32) + (own.slot * rows + row) * size
            with when(own.past.equals(0)):
                state.clear(size)
            for token in loop(own.start, own.start + own.count):
                update = Pointer.at(pending[STATE], torch.float32) + token * (2 * rows + groups * size)
                vector, decay, added = (
                    update + (2 * rows + row // (rows // groups) * size),
                    update[row],
                    update[rows + row],
                )
                fade, own_rates = exp(decay), Pointer.at(pending[LOG], torch.float32) + row * size
                for part in unrolled(size):
                    state[part] = fma(
                        state[part], exp(own_rates[part] * decay) if rates else fade, vector[part] * added
                    )


def _histories(like: Pointer, convs: Value, channels: Value, kept: Value, *commits: Pointer) -> None:
    for table, pending, own in _commits(*commits):  # type: ignore[arg-type]
        for column in loop(CONV, convs + CONV):
            history = Pointer.at(table[column], like.dtype) + own.slot * kept * channels
            inputs = Pointer.at(pending[column], like.dtype) + own.start * channels
            for place in loop(0, kept):
                target, source = history + place * channels, place + own.count
                with when(source >= kept):
                    target.copy(inputs + (source - kept) * channels, channels)
                with when((source < kept) & (own.past > 0)):
                    target.copy(history + source * channels, channels)
                with when((source < kept) & own.past.equals(0)):
                    target.clear(channels)


def _entries(like: Pointer, *commits: Pointer, width: int, window: int | None) -> None:
    for table, pending, own in _commits(*commits):  # type: ignore[arg-type]
        store_entries(table, own, Pointer.at(pending[ENTRIES], like.dtype), width, window)


def _arguments(tables: Tensor, pendings: Tensor, records: Tensor, counts: Tensor) -> tuple[Tensor | int, ...]:
    return tables, pendings, len(tables), records, counts, len(records)


def commit_states(
    tables: Tensor, pendings: Tensor, records: Tensor, counts: Tensor, rows: int, groups: int, size: int, head_dim: int,
    rates: bool,
) -> None:  # fmt: skip
    """It needs no `head_dim`, since a state has no log here."""
    launch(_states, rows * size, rows, groups, *_arguments(tables, pendings, records, counts), size=size, rates=rates)


def commit_histories(
    like: Tensor, tables: Tensor, pendings: Tensor, records: Tensor, counts: Tensor, convs: int, channels: int,
    taps: int,
) -> None:  # fmt: skip
    launch(_histories, 0, like, convs, channels, taps - 1, *_arguments(tables, pendings, records, counts))


def commit_entries(
    like: Tensor, tables: Tensor, pendings: Tensor, records: Tensor, counts: Tensor, width: int, window: int | None
) -> None:
    launch(_entries, 0, like, *_arguments(tables, pendings, records, counts), width=width, window=window)
