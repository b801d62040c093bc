"""Attention in place on a CPU, for decodes, prefills and drafts. pages.py describes an entry.

The 16 lanes of a vector are a tile of queries that share their keys: pairs of a token and a head of one group.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..access import ENTRIES, PAGE_COLUMNS, PAGE_TABLE, Slots, page_size
from ..access_cpu import Pass, Record, by_token, pass_arguments
from ..numerics import most_chunks
from ..simd.functions import exp, fma, maximum, minimum
from ..simd.launch import launch
from ..simd.loops import loop, share, spans, when
from ..simd.memory import Pointer, Span
from ..simd.values import F32, I32, I64, LANES, NOW, Value, Variable, constant, where, zeros

_KEYS = 8  # that a step of the online softmax takes
_LOWEST = -1e30  # the top score of a query that has seen no key yet; -inf would give NaN


class Layout(NamedTuple):
    """An entry holds each head's key of `size` values. Each head's `value` values begin at `values_at`.

    origin: the kernel's `entries` are the pass's "new" ones or "all" of each sequence, unless all are "stored".
    """

    kv_heads: int
    group: int
    size: int
    value: int
    values_at: int
    width: int
    window: int | None
    origin: str


class _Tile(NamedTuple):
    """`first` is the first of its sequence's pairs, and `number` counts the tiles of the pass."""

    own: Record
    kv_head: Value
    first: Value
    number: Value

    def place(self, lane: Value | int, group: int) -> tuple[Value, Value]:
        """Returns a lane's token within the sequence, and its head. Spare lanes repeat the last pair."""
        pair = minimum(self.first + lane, self.own.count * group - 1)
        return pair // group, self.kv_head * group + pair % group


def _tiles(now: Pass, layout: Layout) -> Iterator[_Tile]:
    number = Variable(constant(0))
    for own in now.sequences():
        for kv_head in loop(0, layout.kv_heads):
            for first in loop(0, own.count * layout.group, LANES):
                yield _Tile(own, kv_head, first, Value(number.ir))
                number += 1


def stored_entry(
    table: Pointer, slot: Value, position: Value, dtype: torch.dtype, width: int, window: int | None
) -> Pointer:
    cell, size = position % window if window else position, page_size(window)
    page = Pointer.at(table[PAGE_TABLE], torch.int32)[slot * table[PAGE_COLUMNS] + cell // size].to(I64)
    return Pointer.at(table[ENTRIES], dtype) + (page * size + cell % size) * width


def _entry(now: Pass, own: Record, position: Value, entries: Pointer, layout: Layout) -> Pointer:
    if layout.origin == "all":
        return entries + (own.earlier + position) * layout.width
    address = Variable((entries + (own.start + position - own.past) * layout.width).as_integer())
    with when(position < (own.past + own.count if layout.origin == "stored" else own.past)):
        address.set(
            stored_entry(now.table, own.slot, position, entries.dtype, layout.width, layout.window).as_integer()
        )
    return Pointer.at(address, entries.dtype)


def _write(tile: _Tile, mixed: Pointer, total: Value, y: Pointer, layout: Layout) -> None:
    for d in loop(0, layout.value):
        mixed[Span(d * LANES)] = mixed[Span(d * LANES)] / total
    for lane in loop(0, minimum(tile.own.count * layout.group - tile.first, LANES)):
        token, head = tile.place(lane, layout.group)
        out = y + ((tile.own.start + token) * (layout.kv_heads * layout.group) + head) * layout.value
        for d in loop(0, layout.value):
            out[d] = mixed[d * LANES + lane]


def _attend(
    q: Pointer, stride: Value, entries: Pointer, y: Pointer, partial: Pointer | None, parts: Value, scale: Value,
    *slots: Pointer, layout: Layout,
) -> None:  # fmt: skip
    """With `partial`, the keys are cut into parts. Each leaves there its unscaled outputs, top score and sum."""
    now, size, value, window = Pass(*slots), layout.size, layout.value, layout.window  # type: ignore[arg-type]
    queries, mixed = Pointer.local(size * LANES), Pointer.local((value + 2) * LANES)
    keys, values, places = Pointer.local(_KEYS * size), Pointer.local(_KEYS * value), Pointer.local(LANES, torch.int32)
    for tile in _tiles(now, layout):
        for part in loop(0, parts):
            with when(((tile.number * parts + part) % NOW.threads).equals(NOW.thread)):
                own, lowest = tile.own, constant(0)
                for lane in loop(0, LANES):
                    token, head = tile.place(lane, layout.group)
                    places[lane] = (own.past + token).to(I32)
                    for d in loop(0, size):
                        queries[d * LANES + lane] = q[(own.start + token) * stride + head * size + d] * scale
                if window:
                    lowest = maximum(places[0].to(I64) + (1 - window), 0)
                seen, positions = places[LANES - 1].to(I64) + 1 - lowest, places[Span(0)]
                start, stop = (lowest + seen * (part + side) // parts for side in (0, 1))
                top, total = Variable(constant(_LOWEST, F32, LANES)), Variable(zeros())
                mixed.clear(value * LANES)
                for first in loop(start, stop, _KEYS):
                    for key in loop(0, _KEYS):
                        entry = _entry(now, own, minimum(first + key, stop - 1), entries, layout)
                        for buffer, count, at in ((keys, size, 0), (values, value, layout.values_at)):
                            source = entry + (at + tile.kv_head * count)
                            for piece in spans(0, count):
                                (source + (_KEYS * layout.width + piece.first)).prefetch()
                                (buffer + key * count)[piece] = source[piece]
                    sums = [Variable(zeros()) for _ in range(_KEYS)]
                    for d in loop(0, size):
                        for i, score in enumerate(sums):
                            score.set(fma(queries[Span(d * LANES)], keys[d + i * size], score))
                    scores = []
                    for i, score in enumerate(sums):
                        behind = positions - (first + i).to(I32)
                        visible = (behind >= 0) & (first + i < stop)
                        scores.append(where(visible & (behind < window) if window else visible, score, -torch.inf))
                    higher = functools.reduce(maximum, scores, Value(top.ir))
                    fade, weights = exp(top - higher), [exp(score - higher) for score in scores]
                    top.set(higher)
                    total.set(sum(weights, total * fade))
                    for d in loop(0, value):
                        output = mixed[Span(d * LANES)] * fade
                        for i, weight in enumerate(weights):
                            output = fma(weight, values[d + i * value], output)
                        mixed[Span(d * LANES)] = output
                if partial is None:
                    _write(tile, mixed, total, y, layout)
                else:
                    mixed[Span(value * LANES)], mixed[Span((value + 1) * LANES)] = top, total
                    (partial + (tile.number * parts + part) * ((value + 2) * LANES)).copy(mixed, (value + 2) * LANES)


def _merge(partial: Pointer, y: Pointer, parts: Value, *slots: Pointer, layout: Layout) -> None:
    value, mixed = layout.value, Pointer.local(layout.value * LANES)
    for tile in _tiles(Pass(*slots), layout):  # type: ignore[arg-type]
        top, total = Variable(constant(_LOWEST, F32, LANES)), Variable(zeros())
        mixed.clear(value * LANES)
        for part in loop(0, parts):
            own = partial + (tile.number * parts + part) * ((value + 2) * LANES)
            higher = maximum(own[Span(value * LANES)], top)
            fade, weight = exp(top - higher), exp(own[Span(value * LANES)] - higher)
            top.set(higher)
            total.set(fma(own[Span((value + 1) * LANES)], weight, total * fade))
            for at in spans(0, value * LANES):
                mixed[at] = fma(own[at], weight, mixed[at] * fade)
        _write(tile, mixed, total, y, layout)


def store_entries(table: Pointer, own: Record, entries: Pointer, width: int, window: int | None) -> None:
    """Puts this thread's share of a sequence's new entries into its pages. A window takes only the last ones."""
    skipped = maximum(own.count - window, 0) if window else constant(0)
    for token in loop(*(skipped + bound for bound in share(own.count - skipped))):
        target = stored_entry(table, own.slot, own.past + token, entries.dtype, width, window)
        target.copy(entries + (own.start + token) * width, width)


def _store(entries: Pointer, *slots: Pointer, width: int, window: int | None) -> None:
    """The entries of drafts stay out of the pages, since in a window a rejected one would destroy a live one."""
    now = Pass(*slots)  # type: ignore[arg-type]
    if now.pending is not None:
        Pointer.at(now.pending[ENTRIES], entries.dtype).copy(entries, now.size * width)
        return
    for own in now.sequences():
        store_entries(now.table, own, entries, width, window)


def store_on_cpu(entries: Tensor, slots: Slots) -> None:
    work = 0 if slots.drafts else entries.numel()
    launch(_store, work, entries, *pass_arguments(slots), width=entries.shape[-1], window=slots.window)


def attend_on_cpu(
    q: Tensor, entries: Tensor, kv_heads: int, value: int, slots: Slots, scale: float, gathered: bool = False
) -> Tensor:
    """Attends with q (1, tokens, heads, size) on the stored entries and the new ones, which it then stores.

    If an entry is one key wide, its first `value` values are the value.
    gathered: `entries` are all those of each prefill, end to end, and the pages are left alone.
    """
    (_, tokens, heads, size), width, arguments = q.shape, entries.shape[-1], pass_arguments(slots)
    origin = "all" if gathered else "new" if slots.writes or slots.drafts else "stored"
    values_at = 0 if width == size else kv_heads * size
    layout = Layout(kv_heads, heads // kv_heads, size, value, values_at, width, slots.window, origin)
    tiles = kv_heads * most_chunks(tokens * layout.group, len(arguments[2]), LANES)
    parts, y = max(1, 2 * torch.get_num_threads() // tiles), q.new_empty(1, tokens, heads, value)
    partial = q.new_empty(tiles * parts, value + 2, LANES, dtype=torch.float32) if parts > 1 else None
    launch(_attend, y.numel() * 64, *by_token(q), entries, y, partial, parts, float(scale), *arguments, layout=layout)
    if partial is not None:
        launch(_merge, 0, partial, y, parts, *arguments, layout=layout)
    if slots.writes and not gathered:
        store_on_cpu(entries, slots)
    return y
