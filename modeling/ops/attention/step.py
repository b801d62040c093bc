"""Attention in place on the pool. A decode step attends on parts of its keys side by side, and merges the parts.

The grids depend on the number of records alone, so a captured graph serves every length.
"""

import math

import torch
from torch import Tensor

from ..access import Slots
from ..access_triton import load_float, record
from ..drafts.attention import attend_drafts
from ..launch import launch, pdl_launch, pdl_wait, processors
from ..modules import DifferenceModule
from ..numerics import ceil_div, power_of_two
from ..recurrence_triton import LOG2_E
from .pages import (
    LOWEST,
    Operands,
    accumulate,
    cells,
    entry_parts,
    key_parts,
    load_queries,
    sequence_pages,
    tile_scores,
)
from .prefill import attend_prefills

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

STAGES = 3
# A decode's warps, and the programs for each multiprocessor, by whether the entries have to be widened.
WARPS, PROGRAMS = {False: 4, True: 2}, {False: 2, True: 8}
MAX_DRAFT_QUERIES = 128  # of a tile. That holds 8 tokens of 16 heads, so that one read of the keys verifies them all
DRAFT_TILE = 4, 2  # with that many queries: the programs for each multiprocessor, and the stages
_PARTS_BESIDE_PREFILLS = 8  # a graph of such a pass has room for all requests, so most of its records may be padding
MAX_PARTS = tl.constexpr(64)
_MERGED = tl.constexpr(16)  # parts that a merge loads together


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, size: tl.constexpr, SIZE: tl.constexpr) -> None:
    d = tl.arange(0, SIZE)
    tl.store(target + d, tl.load(source + d, d < size), d < size)


@triton.jit(do_not_specialize=["parts"])
def _attend_parts(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Q_ROPE: tl.tensor, K_ROPE: tl.tensor, strides: tl.tuple,
    table: tl.tensor, records: tl.tensor, PARTS: tl.tensor, LOG_SUMS: tl.tensor, parts: int, scale: float,
    size: tl.constexpr, value: tl.constexpr, rope: tl.constexpr, SIZE: tl.constexpr, VALUE: tl.constexpr,
    ROPE: tl.constexpr, kv_heads: tl.constexpr, group: tl.constexpr, PAIRED: tl.constexpr, WINDOW: tl.constexpr,
    PAGE: tl.constexpr, NARROW: tl.constexpr, WRITES: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The part that holds the new token's cell first stores its entry there."""
    pdl_launch(OVERLAP)
    blocks: tl.constexpr = (group + GROUP - 1) // GROUP
    kv_head, part, sequence = tl.program_id(0) // blocks, tl.program_id(1), tl.program_id(2)
    member = tl.program_id(0) % blocks * GROUP + tl.arange(0, GROUP)
    head, asking = kv_head * group + member, member < group
    slot, token, count, past = record(records, sequence)
    seen, span = key_parts(count, past, parts, WINDOW)
    entries, pages = sequence_pages(table, slot, Q.dtype.element_ty, NARROW)
    own = entry_parts(entries, cells(pages, past, count > 0, WINDOW, PAGE), kv_head, kv_heads, size, rope)
    pdl_wait(OVERLAP)
    if part * span < seen:
        queries = load_queries(Q, Q_ROPE, strides, token, head, asking, size, rope, SIZE, ROPE, PAIRED, NARROW)
        if WRITES:
            if (past % WINDOW if WINDOW else past) // span == part:
                _copy(K + token * strides[2] + kv_head * strides[3], own[0], size, SIZE)
                if V is None:
                    _copy(K_ROPE + token * strides[8], own[2], rope, ROPE)
                else:
                    _copy(V + token * strides[4] + kv_head * strides[5], own[1], value, VALUE)
            tl.debug_barrier()
        top, total = tl.full((GROUP,), LOWEST, tl.float32), tl.zeros((GROUP,), tl.float32)
        mixed = tl.zeros((GROUP, VALUE), tl.float32)
        for lowest in range(part * span, tl.minimum(part * span + span, seen), KEYS):
            key = tl.arange(0, KEYS)
            live = lowest + key < seen
            cell = cells(pages, lowest, True, 0, PAGE) + key  # a tile lies within one page
            rows = entry_parts(entries, cell, kv_head, kv_heads, size, rope)
            scores, v = tile_scores(queries, rows, live, size, value, rope, VALUE, V is None)
            top, total, mixed = accumulate(tl.where(live[None, :], scores, -float("inf")), v, scale, top, total, mixed)
        place, d = (sequence.to(tl.int64) * kv_heads * group + head) * parts + part, tl.arange(0, VALUE)[None, :]
        tl.store(PARTS + place[:, None] * value + d, mixed / total[:, None], asking[:, None] & (d < value))
        tl.store(LOG_SUMS + place, top + tl.log2(total), asking)


@triton.jit
def _merged(
    PARTS: tl.tensor, LOG_SUMS: tl.tensor, head: tl.tensor, d: tl.tensor, live: tl.tensor, parts: int, size: int,
    sink: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    top, total, mixed = tl.full((), LOWEST, tl.float32), 0.0, tl.zeros(d.shape, tl.float32)
    if sink is not None:
        top, total = tl.maximum(sink.to(tl.float32) * LOG2_E, LOWEST), 1.0
    for first in range(0, live, _MERGED):
        part = first + tl.arange(0, _MERGED)
        place = head * parts + part
        log_sums = tl.load(LOG_SUMS + place, part < live, -float("inf"))
        values = tl.load(PARTS + place[:, None] * size + d[None, :], (part < live)[:, None] & (d < size)[None, :], 0.0)
        higher = tl.maximum(top, tl.max(log_sums, 0))
        weights, fade = tl.exp2(log_sums - higher), tl.exp2(top - higher)
        top, total, mixed = (
            higher,
            total * fade + tl.sum(weights, 0),
            mixed * fade + tl.sum(values * weights[:, None], 0),
        )
    return mixed / tl.where(live > 0, total, 1.0)


@triton.jit(do_not_specialize=["parts"])
def _merge_parts(
    PARTS: tl.tensor, LOG_SUMS: tl.tensor, records: tl.tensor, SINKS: tl.tensor, Y: tl.tensor, parts: int,
    size: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    head, heads, d = tl.program_id(1), tl.num_programs(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _, token, count, past = record(records, tl.program_id(2))
    seen, span = key_parts(count, past, parts, WINDOW)
    pdl_wait(OVERLAP)
    place, sink = tl.program_id(2).to(tl.int64) * heads + head, None if SINKS is None else tl.load(SINKS + head)
    o = _merged(PARTS, LOG_SUMS, place, d, tl.cdiv(seen, span), parts, size, sink)
    tl.store(Y + (token * heads + head) * size + d, o, (d < size) & (count > 0))


@triton.jit(do_not_specialize=["parts"])
def _merge_pairs(
    PARTS: tl.tensor, LOG_SUMS: tl.tensor, records: tl.tensor, LAMBDAS: tl.tuple, NORM: tl.tensor, Y: tl.tensor,
    parts: int, lambda_init: float, eps: float, size: tl.constexpr, WINDOW: tl.constexpr, SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pair, pairs, d = tl.program_id(0), tl.num_programs(0), tl.arange(0, SIZE)
    _, token, count, past = record(records, tl.program_id(1))
    seen, span = key_parts(count, past, parts, WINDOW)
    first = load_float(LAMBDAS[0] + d, d < size // 2) * load_float(LAMBDAS[1] + d, d < size // 2)
    second = load_float(LAMBDAS[2] + d, d < size // 2) * load_float(LAMBDAS[3] + d, d < size // 2)
    weight = tl.exp(tl.sum(first, 0)) - tl.exp(tl.sum(second, 0)) + lambda_init
    scale = load_float(NORM + d, d < size) * (1 - lambda_init)
    pdl_wait(OVERLAP)
    head = 2 * (tl.program_id(1).to(tl.int64) * pairs + pair)
    o = _merged(PARTS, LOG_SUMS, head, d, tl.cdiv(seen, span), parts, size)
    o -= weight * _merged(PARTS, LOG_SUMS, head + 1, d, tl.cdiv(seen, span), parts, size)
    o *= tl.rsqrt(tl.sum(o * o, 0) / size + eps) * scale
    tl.store(Y + (token * pairs + pair) * size + d, o, (d < size) & (count > 0))


def _attend_decodes(
    operands: Operands, slots: Slots, records: Tensor, scale: float, causal: bool = True
) -> tuple[Tensor, Tensor]:
    """Each part's output (records, heads, parts, size), and the base-2 log of its sum of weights."""
    q, constants = operands.q, operands.constants(slots.window)
    padded, group = constants["SIZE"], constants["group"]
    kernel, width, members = _attend_parts, 1, 16 if padded > 128 else min(max(16, power_of_two(group)), 32)
    if slots.drafts is not None:
        kernel, width, constants["CAUSAL"] = attend_drafts, slots.drafts.width, causal
        most = MAX_DRAFT_QUERIES if q.itemsize == 2 else 32
        members = 16 if padded > 128 else min(max(32, power_of_two(width * group)), most)
    sequences, blocks = len(records) // width, constants["kv_heads"] * ceil_div(width * group, members)
    narrow = slots.narrow and slots.drafts is None and padded <= 128
    keys = min(64, max(16, 32768 // (padded * q.itemsize * (1 if operands.v is None else 2))))  # 32 KB a stage
    each, stages = DRAFT_TILE if members == MAX_DRAFT_QUERIES else (PROGRAMS[narrow], 1 if q.itemsize == 4 else STAGES)
    programs = each * processors(q.device)
    # More programs than fit at once would leave the second wave half empty, which smaller ones make up for.
    parts = programs // (sequences * blocks) or ceil_div(3 * programs, sequences * blocks)
    parts = min(max(parts, 1 if slots.prefills is None else _PARTS_BESIDE_PREFILLS), MAX_PARTS.value)
    outputs = q.new_empty(len(records), q.shape[2], parts, constants["value"], dtype=torch.float32)
    log_sums = outputs.new_empty(outputs.shape[:3])
    launch(
        kernel, (blocks, parts, sequences), *operands.arguments(), slots.table, records, outputs, log_sums, parts,
        scale / math.log(2), *(slots.drafts or ()), **constants, NARROW=slots.narrow, WRITES=slots.writes,
        GROUP=members, KEYS=keys, num_warps=WARPS[narrow], num_stages=stages, overlap=True,
    )  # fmt: skip
    return outputs, log_sums


def attention_in_place(
    q: Tensor, k: Tensor, v: Tensor | None, slots: Slots, scale: float, rotary: tuple[Tensor, Tensor] | None = None,
    *, sinks: Tensor | None = None, causal: bool = True,
) -> Tensor:  # fmt: skip
    """Attends on the stored entries and the new ones, and stores those. `Operands` describes the arguments.

    A pass over drafts may have `sinks`, one more logit for each head. Unless `causal`, its tokens see each other.
    """
    operands, size = Operands(q, k, v, rotary), k.shape[-1]
    y = q.new_empty(*q.shape[:3], size) if slots.prefills is None else attend_prefills(operands, slots, scale)
    if slots.decodes is not None:
        outputs, log_sums = _attend_decodes(operands, slots, slots.decodes, scale, causal)
        block = min(128, power_of_two(size))
        launch(
            _merge_parts, (ceil_div(size, block), q.shape[2], len(slots.decodes)), outputs, log_sums, slots.decodes,
            sinks, y, outputs.shape[2], size=size, WINDOW=slots.window or 0, BLOCK=block, num_warps=1, overlap=True,
        )  # fmt: skip
    return y


def differential_in_place(
    q: Tensor, k: Tensor, v: Tensor, difference: DifferenceModule, slots: Slots, scale: float
) -> Tensor:
    """As `attention_in_place` for paired heads, followed by `difference`."""
    operands, pairs, size = Operands(q, k, v, paired=True), q.shape[2] // 2, k.shape[-1]
    if slots.prefills is None:
        y = q.new_empty(1, q.shape[1], pairs, size)
    else:
        y = difference(attend_prefills(operands, slots, scale)).contiguous()
    if slots.decodes is not None:
        outputs, log_sums = _attend_decodes(operands, slots, slots.decodes, scale)
        launch(
            _merge_pairs, (pairs, len(slots.decodes)), outputs, log_sums, slots.decodes, tuple(difference.lambdas),
            difference.subln.weight, y, outputs.shape[2], difference.lambda_init, difference.subln.eps, size=size,
            WINDOW=slots.window or 0, SIZE=power_of_two(size), num_warps=1, overlap=True,
        )  # fmt: skip
    return y
