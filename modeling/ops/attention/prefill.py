"""Attention of prompts on the pool: earlier keys come from the pages, and new ones from the pass itself.

The new entries are stored afterwards, since in a window they would overwrite keys that earlier queries still see.
A short pass has too few tiles to fill the GPU, so it attends on parts of the earlier keys side by side.
"""

import math

import torch
from torch import Tensor

from ..access import Slots, page_size
from ..access_triton import earlier_tokens, find_chunk, record
from ..launch import launch, processors, shared_memory
from ..numerics import ceil_div, most_chunks
from ..recurrence_triton import LOG2_E
from ..transfer import upload
from .pages import LOWEST, Operands, accumulate, cells, entry_parts, load_queries, sequence_pages, tile_scores
from .past import attend_past

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# Queries and keys of a tile, warps and stages, in the order of preference. The first that fits is taken.
TILES = ((128, 128, 8, 3), (128, 64, 8, 3), (64, 32, 8, 3), (64, 32, 4, 2), (16, 32, 4, 2), (16, 16, 4, 1))
FLOAT32_TILES = ((32, 32, 4, 1), (16, 16, 4, 1))
_OTHER_BYTES = 3072  # of shared memory, beside the tiles
_STORED_TOKENS, _STORED_VALUES = 16, 256
_MOST_PARTS, _LEAST_PART = tl.constexpr(16), tl.constexpr(2)  # the second in tiles of keys


@triton.jit
def attend_tiles(
    sums: tl.tuple, queries: tl.tuple, stored: tl.tuple, own: tl.tuple, strides: tl.tuple, begin: int, end: int,
    stop: int, position: tl.tensor, scale: float, size: tl.constexpr, value: tl.constexpr, rope: tl.constexpr,
    kv_heads: tl.constexpr, SHARED: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple:  # fmt: skip
    """Adds the keys from `begin` to `end` to the online softmax. Unless MASKED, every query sees all of them.

    stored: the entries, the sequence's pages and the head. own: in its place, where position 0 of K, V and K_ROPE is.
    """
    top, total, mixed = sums
    if begin < end:
        for lowest in range(begin, end, KEYS):
            tl.assume(begin < end)  # in a loop that may be skipped, ptxas makes each product wait for the last
            key = lowest + tl.arange(0, KEYS)
            live = key < stop if MASKED else None
            if stored is None:
                at = key.to(tl.int64)
                rows = (own[0] + at * strides[2], own[1] + at * strides[2 if SHARED else 4], own[2] + at * strides[8])
            else:
                cell = cells(stored[1], key, key < stop, WINDOW, PAGE)
                rows = entry_parts(stored[0], cell, stored[2], kv_heads, size, rope)
            scores, v = tile_scores(queries, rows, live, size, value, rope, mixed.shape[1], SHARED)
            if MASKED:
                seen = key[None, :] <= tl.minimum(position, stop - 1)
                if WINDOW:
                    seen &= key[None, :] > position - WINDOW
                scores = tl.where(seen, scores, -float("inf"))
            top, total, mixed = accumulate(scores, v, scale, top, total, mixed)
    return top, total, mixed


@triton.jit
def _attend_span(
    sums: tl.tuple, queries: tl.tuple, stored: tl.tuple, own: tl.tuple, strides: tl.tuple, begin: int, end: int,
    seen_by_all: tl.tuple, position: tl.tensor, scale: float, size: tl.constexpr, value: tl.constexpr,
    rope: tl.constexpr, kv_heads: tl.constexpr, SHARED: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Only the tiles at the two ends of the range `seen_by_all` need a mask, and the first ones only in a window."""
    first = tl.minimum(begin + tl.cdiv(tl.maximum(seen_by_all[0] - begin, 0), KEYS) * KEYS, end) if WINDOW else begin
    last = first + tl.maximum(tl.minimum(seen_by_all[1], end) - first, 0) // KEYS * KEYS
    edges = (begin, first, last, end)
    for i in tl.static_range(0 if WINDOW else 1, 3):
        sums = attend_tiles(
            sums, queries, stored, own, strides, edges[i], edges[i + 1], end, position, scale, size, value, rope,
            kv_heads, SHARED, WINDOW, PAGE, KEYS, i != 1,
        )  # fmt: skip
    return sums


@triton.jit(do_not_specialize=["sequences"])
def _attend_prompts(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Q_ROPE: tl.tensor, K_ROPE: tl.tensor, strides: tl.tuple,
    table: tl.tensor, records: tl.tensor, TAKEN: tl.tensor, OUT: tl.tensor, PARTS: tl.tensor, LOG_SUMS: tl.tensor,
    sequences: int, scale: float, size: tl.constexpr, value: tl.constexpr, rope: tl.constexpr, SIZE: tl.constexpr,
    VALUE: tl.constexpr, ROPE: tl.constexpr, kv_heads: tl.constexpr, group: tl.constexpr, PAIRED: tl.constexpr,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, NARROW: tl.constexpr, STORED: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's queries are consecutive pairs of a token and a head of the group.

    Without `table`, K and V hold every sequence's earlier tokens too. With STORED, the pages hold the new ones too.
    TAKEN: for each sequence, the first keys whose result `attend_past` has left in OUT and LOG_SUMS.
    The grid's second axis divides the stored keys into parts, of which the first also takes the pass's own keys.
    """
    # A head's programs run together, so that its keys stay in the cache. The last tiles see the most, and go first.
    tiles = tl.num_programs(0) // kv_heads
    tile, kv_head = tiles - 1 - tl.program_id(0) % tiles, tl.program_id(0) // tiles
    sequence, first = find_chunk(records, sequences, tile, QUERIES, group)
    slot, start, count, past = record(records, sequence)
    if first >= count * group:
        return
    pair = first + tl.arange(0, QUERIES)
    token, head, asking = start + pair // group, kv_head * group + pair % group, pair < count * group
    queries = load_queries(Q, Q_ROPE, strides, token, head, asking, size, rope, SIZE, ROPE, PAIRED, NARROW)
    position, earliest = (past + pair // group)[:, None], past + first // group
    end = past + tl.minimum((first + QUERIES - 1) // group + 1, count)
    begin = tl.maximum(earliest - WINDOW + 1, 0) if WINDOW else earliest * 0
    if TAKEN is not None:
        begin = tl.load(TAKEN + sequence).to(tl.int32)
    seen_by_all = (end - WINDOW, earliest + 1)
    top, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = (top, total, tl.zeros((QUERIES, VALUE), tl.float32))
    part, parts = tl.program_id(1), tl.num_programs(1)
    if table is None:
        origin = earlier_tokens(records, sequence)
    else:
        origin, stop = start - past, end if STORED else past
        entries, pages = sequence_pages(table, slot, Q.dtype.element_ty, NARROW)
        span = tl.maximum(tl.cdiv(stop - begin, parts * KEYS), _LEAST_PART) * KEYS
        sums = _attend_span(
            sums, queries, (entries, pages, kv_head), None, strides, begin + part * span,
            tl.minimum(begin + part * span + span, stop), seen_by_all, position, scale, size, value, rope, kv_heads,
            V is None, WINDOW, PAGE, KEYS,
        )  # fmt: skip
        begin = tl.maximum(begin, stop)
    if not STORED:
        keys = K + origin * strides[2] + kv_head * strides[3]
        values = keys if V is None else V + origin * strides[4] + kv_head * strides[5]
        sums = _attend_span(
            sums, queries, None, (keys, values, keys if K_ROPE is None else K_ROPE + origin * strides[8]), strides,
            begin, tl.where(part == 0, end, begin), seen_by_all, position, scale, size, value, rope, kv_heads,
            V is None, WINDOW, PAGE, KEYS,
        )  # fmt: skip
    top, total, mixed = sums
    d, place, met = tl.arange(0, VALUE)[None, :], token * kv_heads * group + head, asking & (total != 0)
    mixed /= tl.where(met, total, 1.0)[:, None]
    if TAKEN is not None:
        if begin > 0:
            earlier = tl.load(OUT + place[:, None] * value + d, asking[:, None] & (d < value), 0.0).to(tl.float32)
            share = 1 / (1 + total * tl.exp2(top - tl.load(LOG_SUMS + place, asking, 0.0) * LOG2_E))
            mixed += (earlier - mixed) * share[:, None]
    if parts == 1:
        tl.store(OUT + place[:, None] * value + d, mixed, asking[:, None] & (d < value))
    else:
        place = place * parts + part
        tl.store(PARTS + place[:, None] * value + d, mixed, met[:, None] & (d < value))
        tl.store(LOG_SUMS + place, tl.where(met, top + tl.log2(tl.where(met, total, 1.0)), LOWEST), asking)


@triton.jit(do_not_specialize=["parts"])
def _merge_prompts(
    PARTS: tl.tensor, LOG_SUMS: tl.tensor, OUT: tl.tensor, parts: int, value: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A part in which a query met no key has stored no values."""
    place, part = tl.program_id(0).to(tl.int64), tl.arange(0, _MOST_PARTS)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    log_sums = tl.load(LOG_SUMS + place * parts + part, part < parts, LOWEST)
    stored = (log_sums != LOWEST)[:, None] & (d < value)[None, :]
    values = tl.load(PARTS + (place * parts + part)[:, None] * value + d[None, :], stored, 0.0)
    weights = tl.exp2(log_sums - tl.max(log_sums, 0))
    tl.store(OUT + place * value + d, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), d < value)


@triton.jit(do_not_specialize=["sequences"])
def _store_prompts(
    FIRST: tl.tensor, SECOND: tl.tensor, table: tl.tensor, records: tl.tensor, first_stride: int, second_stride: int,
    sequences: int, cut: tl.constexpr, width: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr,
    NARROW: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sequence, first = find_chunk(records, sequences, tl.program_id(0), TOKENS)
    slot, start, count, past = record(records, sequence)
    t, i = first + tl.arange(0, TOKENS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (t < count) & (t >= count - WINDOW) if WINDOW else t < count
    entries, pages = sequence_pages(table, slot, FIRST.dtype.element_ty, NARROW)
    entry = entries + cells(pages, past + t, live, WINDOW, PAGE) * width + i
    tl.store(entry, tl.load(FIRST + (start + t) * first_stride + i, live & (i < cut)), live & (i < cut))
    rest = live & (i >= cut) & (i < width)
    tl.store(entry, tl.load(SECOND + (start + t) * second_stride + (i - cut), rest), rest)


def store_prefills(first: Tensor, second: Tensor, slots: Slots) -> None:
    """Stores two (1, tokens, size) tensors side by side as the prompts' entries."""
    assert slots.prefills is not None
    sequences, cut, width = len(slots.prefills), first.shape[-1], first.shape[-1] + second.shape[-1]
    launch(
        _store_prompts, (most_chunks(first.shape[1], sequences, _STORED_TOKENS), ceil_div(width, _STORED_VALUES)),
        first, second, slots.table, slots.prefills, first.stride(1), second.stride(1), sequences, cut=cut, width=width,
        WINDOW=slots.window or 0, PAGE=page_size(slots.window), NARROW=slots.narrow, TOKENS=_STORED_TOKENS,
        BLOCK=_STORED_VALUES,
    )  # fmt: skip


def _tile(operands: Operands, constants: dict[str, int]) -> tuple[int, int, int, int]:
    q = operands.q
    query = constants["SIZE"] + (constants["ROPE"] if constants["rope"] else 0)
    entry = query + (0 if operands.v is None else constants["VALUE"])
    tiles = FLOAT32_TILES if q.itemsize == 4 else TILES
    for queries, keys, warps, stages in tiles:
        in_registers = queries * constants["VALUE"] <= 128 * 32 * warps and queries * query <= 2**16
        if (
            in_registers
            and (queries * query + stages * keys * entry) * q.itemsize <= shared_memory(q.device) - _OTHER_BYTES
        ):
            return queries, keys, warps, stages
    return tiles[-1]


def _run(operands: Operands, slots: Slots, scale: float, gathered: bool) -> Tensor:
    table, records = None if gathered else slots.table, slots.prefills
    assert records is not None
    constants, (_, tokens, heads, _) = operands.constants(slots.window), operands.q.shape
    queries, keys, warps, stages = _tile(operands, constants)
    value, pairs = constants["value"], tokens * constants["group"]
    out, parts = operands.q.new_empty(1, tokens, heads, value), 1
    if table is not None:
        busy = ceil_div(pairs, queries) * constants["kv_heads"]
        parts = min(max(1, processors(out.device) // busy), _MOST_PARTS.value)
    log_sums, taken = out.new_empty(tokens, heads * parts, dtype=torch.float32), None
    outputs = log_sums.new_empty(log_sums.numel() if parts > 1 else 1, value)
    if gathered and operands.v is not None and not (operands.rotary or operands.paired):
        lengths = attend_past(operands.q[0], operands.k[0], operands.v[0], slots.chunks, scale, out[0], log_sums)
        taken = upload(lengths, out.device)  # zeros too, or the first long past would compile another kernel
    launch(
        _attend_prompts, (most_chunks(pairs, len(records), queries) * constants["kv_heads"], parts),
        *operands.arguments(), table, records, taken, out, outputs, log_sums, len(records), scale / math.log(2),
        **constants, NARROW=slots.narrow and not gathered, STORED=not (gathered or slots.writes), QUERIES=queries,
        KEYS=keys, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if parts > 1:
        block = min(128, constants["VALUE"])
        grid = (tokens * heads, ceil_div(value, block))
        launch(_merge_prompts, grid, outputs, log_sums, out, parts, value=value, BLOCK=block, num_warps=1)
    return out


def attend_prefills(operands: Operands, slots: Slots, scale: float) -> Tensor:
    """The outputs (1, tokens, heads, value size), written at the prompts' tokens only."""
    # Keys that lie side by side load a quarter faster than those in pages, which repays the copy in a large pass.
    k, v, gather = operands.k, operands.v, slots.gather if slots.window is None else None
    out = _run(operands, slots, scale, gathered=False) if gather is None else None
    if slots.writes:
        second = operands.rotary[1] if operands.rotary else v
        assert second is not None
        store_prefills(k.flatten(2), second.flatten(2), slots)
    if out is not None:
        return out
    assert gather is not None
    keys, values = gather().unflatten(2, (2, *k.shape[2:])).unbind(2)
    return attend_gathered(operands._replace(k=keys, v=values), slots, scale)


def attend_gathered(operands: Operands, slots: Slots, scale: float) -> Tensor:
    """As `attend_prefills`, on keys and values that hold all tokens of each prompt's sequence, end to end."""
    return _run(operands, slots, scale, gathered=True)
