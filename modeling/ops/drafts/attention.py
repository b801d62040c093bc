"""Attention of drafts: on parts of the stored keys side by side, as in a step, and on the pass's own keys.

The new entries stay out of the pages until the commit, since in a window a rejected one would destroy a live one.
"""

from ..access import MAX_VERIFIED
from ..access_triton import address, record
from ..attention.pages import (
    ENTRIES_AT,
    LOWEST,
    accumulate,
    cells,
    entry_parts,
    key_parts,
    load_queries,
    load_rows,
    sequence_pages,
    tile_scores,
)
from ..attention.prefill import attend_tiles
from ..launch import pdl_launch, pdl_wait

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_OWN_KEYS = tl.constexpr(MAX_VERIFIED)


@triton.jit
def _keep_rows(source: tl.tensor, target: tl.tensor, live: tl.tensor, size: tl.constexpr, SIZE: tl.constexpr) -> None:
    d = tl.arange(0, SIZE)[None, :]
    tl.store(target[:, None] + d, load_rows(source, live, size, SIZE), live[:, None] & (d < size))


@triton.jit(do_not_specialize=["parts", "width"])
def attend_drafts(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Q_ROPE: tl.tensor, K_ROPE: tl.tensor, strides: tl.tuple,
    table: tl.tensor, records: tl.tensor, PARTS: tl.tensor, LOG_SUMS: tl.tensor, parts: int, scale: float,
    pending: tl.tensor, width: int, size: tl.constexpr, value: tl.constexpr, rope: tl.constexpr, SIZE: tl.constexpr,
    VALUE: tl.constexpr, ROPE: tl.constexpr, kv_heads: tl.constexpr, group: tl.constexpr, PAIRED: tl.constexpr,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr, NARROW: tl.constexpr, WRITES: tl.constexpr,
    GROUP: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's queries are pairs of a token and a head of the group. Part 0 also takes the pass's own keys."""
    pdl_launch(OVERLAP)
    kv_head, block, part = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads, tl.program_id(1)
    pair = block * GROUP + tl.arange(0, GROUP)
    t, head, asking = pair // group, kv_head * group + pair % group, pair < width * group
    slot, first, count, past = record(records, tl.program_id(2) * width)
    seen, span = key_parts(count, past, parts, WINDOW)
    stored = tl.minimum(past, WINDOW) if WINDOW else past
    entries, pages = sequence_pages(table, slot, Q.dtype.element_ty, NARROW)
    pdl_wait(OVERLAP)
    if part * span < seen:
        queries = load_queries(Q, Q_ROPE, strides, first + t, head, asking, size, rope, SIZE, ROPE, PAIRED, NARROW)
        top, total = tl.full((GROUP,), LOWEST, tl.float32), tl.zeros((GROUP,), tl.float32)
        mixed = tl.zeros((GROUP, VALUE), tl.float32)
        begin, end = part * span, tl.minimum(part * span + span, stored)
        if not WINDOW:  # whole tiles need no mask
            edge = begin + tl.maximum(end - begin, 0) // KEYS * KEYS
            top, total, mixed = attend_tiles(
                (top, total, mixed), queries, (entries, pages, kv_head), None, strides, begin, edge, edge, None, scale,
                size, value, rope, kv_heads, V is None, WINDOW, PAGE, KEYS, False,
            )  # fmt: skip
            begin = edge
        for lowest in range(begin, end, KEYS):
            cell = lowest + tl.arange(0, KEYS)
            entry = cells(pages, lowest, True, 0, PAGE) + tl.arange(0, KEYS)
            rows = entry_parts(entries, entry, kv_head, kv_heads, size, rope)
            scores, v = tile_scores(queries, rows, cell < stored, size, value, rope, VALUE, V is None)
            visible = (cell < stored)[None, :]
            if WINDOW:
                visible = visible & (((past - 1 - cell) % WINDOW)[None, :] + t[:, None] + 1 < WINDOW)
            top, total, mixed = accumulate(tl.where(visible, scores, -float("inf")), v, scale, top, total, mixed)
        if part == 0:
            j = tl.arange(0, _OWN_KEYS)
            keys = K + (first + j) * strides[2] + kv_head * strides[3]
            values = keys if V is None else V + (first + j) * strides[4] + kv_head * strides[5]
            ropes = keys if K_ROPE is None else K_ROPE + (first + j) * strides[8]
            own_scores, own_v = tile_scores(
                queries, (keys, values, ropes), j < width, size, value, rope, VALUE, V is None
            )
            earlier = j[None, :] <= (t[:, None] if CAUSAL else width - 1)
            if WINDOW:
                earlier = earlier & (j[None, :] > t[:, None] - WINDOW)
            own_scores = tl.where(earlier, own_scores, -float("inf"))
            top, total, mixed = accumulate(own_scores, own_v, scale, top, total, mixed)
            if WRITES:
                kept = address(pending, ENTRIES_AT, Q.dtype.element_ty)
                targets, writing = (
                    entry_parts(kept, first + j, kv_head, kv_heads, size, rope),
                    (j < width) & (block == 0),
                )
                _keep_rows(keys, targets[0], writing, size, SIZE)
                if V is None:
                    _keep_rows(ropes, targets[2], writing, rope, ROPE)
                else:
                    _keep_rows(values, targets[1], writing, value, VALUE)
        # A query may see none of a part's keys. Its top is then still LOWEST, so the part has no weight in the merge.
        total = tl.where(total == 0, 1.0, total)
        place, d = ((first + t) * kv_heads * group + head) * parts + part, tl.arange(0, VALUE)[None, :]
        tl.store(PARTS + place[:, None] * value + d, mixed / total[:, None], asking[:, None] & (d < value))
        tl.store(LOG_SUMS + place, top + tl.log2(total), asking)
