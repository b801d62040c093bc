"""Attention of one token on the cache: store its entry, attend on parts of the live length, and merge the parts.

The grids depend on the batch size alone, so a captured graph serves every length. Keys carry their positions, so
their order in a ring does not matter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..launch import await_inputs, launch, let_next_start, processors
from ..numerics import ceil_div, power_of_two
from ..step import Stored
from ..step_recurrent import address

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

MOST_PARTS, PROGRAMS_A_PROCESSOR = 64, 2
_NO_WINDOW = 2**31 - 1
_GRANULE = tl.constexpr(64)  # a part holds a multiple of this many keys


@triton.jit
def _row_entries(TABLE: tl.tensor, row: tl.tensor, width: int, dtype: tl.constexpr) -> tl.tensor:
    return address(TABLE, dtype) + row * tl.load(TABLE + 1) * width


@triton.jit
def _parts(LENGTHS: tl.tensor, row: tl.tensor, window: int, parts: int) -> tuple[tl.tensor, tl.tensor]:
    """The keys that this token sees, and how many of them a part takes."""
    count = tl.minimum(tl.load(LENGTHS + row) + 1, window).to(tl.int32)
    return count, tl.cdiv(count, parts * _GRANULE) * _GRANULE


@triton.jit(do_not_specialize=["window"])
def _store_step(
    FIRST: tl.tensor, SECOND: tl.tensor, TABLE: tl.tensor, LENGTHS: tl.tensor, first_stride: int, second_stride: int,
    cut: int, width: int, window: int, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    row, i = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    entry = _row_entries(TABLE, row, width, FIRST.dtype.element_ty) + tl.load(LENGTHS + row) % window * width
    await_inputs(OVERLAP)
    source = tl.where(i < cut, FIRST + row * first_stride + i, SECOND + row * second_stride + i - cut)
    tl.store(entry + i, tl.load(source, i < width), i < width)


def store_step(first: Tensor, second: Tensor, stored: Stored) -> None:
    """Stores two (rows, 1, size) tensors side by side as this token's entry."""
    cut, width = first.shape[-1], first.shape[-1] + second.shape[-1]
    launch(
        _store_step, (ceil_div(width, 512), len(first)), first, second, stored.table, stored.lengths, first.stride(0),
        second.stride(0), cut, width, stored.window or _NO_WINDOW, BLOCK=512, overlap=True,
    )  # fmt: skip


@triton.jit(do_not_specialize=["window"])
def _rotary_store_step(
    QKV: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor, FREQUENCIES: tl.tensor, TABLE: tl.tensor,
    LENGTHS: tl.tensor, Q: tl.tensor, stride: int, window: int, eps: float, heads: tl.constexpr,
    kv_heads: tl.constexpr, size: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of q, k or v."""
    let_next_start(OVERLAP)
    row, head, d = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.arange(0, SIZE)
    inside, partner, position = d < size, (d + size // 2) % size, tl.load(LENGTHS + row)
    width: tl.constexpr = 2 * kv_heads * size
    if head < heads:
        weight, target = Q_WEIGHT + head * size, Q + (row * heads + head) * size
    else:
        entry = _row_entries(TABLE, row, width, Q.dtype.element_ty) + position % window * width
        weight, target = K_WEIGHT + (head - heads) % kv_heads * size, entry + (head - heads) * size
    angle = position.to(tl.float32) * tl.load(FREQUENCIES + d % (size // 2))
    own = tl.load(weight + d, inside, 0.0).to(tl.float32) * tl.cos(angle)
    other = tl.load(weight + partner).to(tl.float32) * tl.sin(angle) * tl.where(d < size // 2, -1.0, 1.0)
    await_inputs(OVERLAP)
    source = QKV + row * stride + head * size
    x, swapped = tl.load(source + d, inside, 0.0).to(tl.float32), tl.load(source + partner).to(tl.float32)
    rotated = (x * own + swapped * other) * tl.rsqrt(tl.sum(x * x, 0) / size + eps)
    tl.store(target + d, tl.where(head < heads + kv_heads, rotated, x), inside)


def rotary_store_step(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, frequencies: Tensor, stored: Stored
) -> Tensor:
    """Norms and rotates the q and k heads of (rows, 1, all heads, size), stores k and v, and returns q."""
    (rows, _, all_heads, size), heads = qkv.shape, len(q_weight)
    q = qkv.new_empty(rows, 1, heads, size)
    launch(
        _rotary_store_step, (all_heads, rows), qkv, q_weight, k_weight, frequencies, stored.table, stored.lengths, q,
        qkv.stride(0), stored.window or _NO_WINDOW, eps, heads=heads, kv_heads=len(k_weight), size=size,
        SIZE=power_of_two(size), overlap=True,
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["window", "parts"])
def _attend_parts(
    Q: tl.tensor, Q_COMMON: tl.tensor, TABLE: tl.tensor, LENGTHS: tl.tensor, PARTS: tl.tensor, LOG_SUMS: tl.tensor,
    strides: tl.tuple, window: int, parts: int, scale: float, kv_heads: tl.constexpr, group: tl.constexpr,
    size: tl.constexpr, common: tl.constexpr, PAIRED: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    COMMON: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """An entry is all heads' keys and then their values or, with Q_COMMON, a latent and then the common key."""
    let_next_start(OVERLAP)
    blocks: tl.constexpr = (group + GROUP - 1) // GROUP
    width: tl.constexpr = 2 * kv_heads * size if Q_COMMON is None else size + common
    kv_head, part, row = tl.program_id(0) // blocks, tl.program_id(1), tl.program_id(2).to(tl.int64)
    member, d, c = tl.program_id(0) % blocks * GROUP + tl.arange(0, GROUP), tl.arange(0, SIZE), tl.arange(0, COMMON)
    head, asking = kv_head * group + member, (member < group)[:, None] & (d < size)[None, :]
    count, span = _parts(LENGTHS, row, window, parts)
    entries = _row_entries(TABLE, row, width, Q.dtype.element_ty) + kv_head * size
    await_inputs(OVERLAP)
    if part * span < count:
        queries = Q + row * strides[0] + head[:, None] * strides[1]
        if PAIRED:  # an even head meets the key's first half, an odd one its second
            q = tl.load(
                queries + d[None, :] % (size // 2), asking & (d[None, :] // (size // 2) == head[:, None] % 2), 0.0
            )
        else:
            q = tl.load(queries + d[None, :], asking, 0.0)
        if Q_COMMON is not None:
            at = Q_COMMON + row * strides[2] + head[:, None] * strides[3] + c[None, :]
            q_common = tl.load(at, (member < group)[:, None] & (c < common)[None, :], 0.0)
        top, total = tl.full((GROUP,), -float("inf"), tl.float32), tl.zeros((GROUP,), tl.float32)
        mixed = tl.zeros((GROUP, SIZE), tl.float32)
        for start in range(part * span, tl.minimum(part * span + span, count), KEYS):
            key = start + tl.arange(0, KEYS)
            entry, live = entries + key[:, None].to(tl.int64) * width, (key < count)[:, None]
            k = tl.load(entry + d[None, :], live & (d < size)[None, :], 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if Q_COMMON is None:
                v = tl.load(entry + kv_heads * size + d[None, :], live & (d < size)[None, :], 0.0)
            else:
                v, k_common = k, tl.load(entry + size + c[None, :], live & (c < common)[None, :], 0.0)
                scores = tl.dot(q_common, tl.trans(k_common), scores, input_precision="ieee")
            scores = tl.where((key < count)[None, :], scores * scale, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
            top, total = higher, total * fade + tl.sum(weights, 1)
        slot = (row * kv_heads * group + head) * parts + part
        tl.store(PARTS + slot[:, None] * size + d[None, :], mixed / total[:, None], asking)
        tl.store(LOG_SUMS + slot, top + tl.log(total), member < group)


@triton.jit
def _merged(
    PARTS: tl.tensor, LOG_SUMS: tl.tensor, head: tl.tensor, d: tl.tensor, live: tl.tensor, parts: int, size: int,
    MOST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    part = tl.arange(0, MOST)
    slot = head * parts + part
    log_sums = tl.load(LOG_SUMS + slot, part < live, -float("inf"))
    values = tl.load(PARTS + slot[:, None] * size + d[None, :], (part < live)[:, None] & (d < size)[None, :], 0.0)
    weights = tl.exp(log_sums - tl.max(log_sums, 0))
    return tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)


@triton.jit(do_not_specialize=["window", "parts"])
def _merge_parts(
    PARTS: tl.tensor, LOG_SUMS: tl.tensor, LENGTHS: tl.tensor, Y: tl.tensor, window: int, parts: int,
    size: tl.constexpr, MOST: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    row, d = tl.program_id(2).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = row * tl.num_programs(1) + tl.program_id(1)
    count, span = _parts(LENGTHS, row, window, parts)
    await_inputs(OVERLAP)
    tl.store(Y + head * size + d, _merged(PARTS, LOG_SUMS, head, d, tl.cdiv(count, span), parts, size, MOST), d < size)


@triton.jit(do_not_specialize=["window", "parts"])
def _merge_pairs(
    PARTS: tl.tensor, LOG_SUMS: tl.tensor, LENGTHS: tl.tensor, LAMBDAS: tl.tuple, NORM: tl.tensor, Y: tl.tensor,
    window: int, parts: int, lambda_init: float, eps: float, size: tl.constexpr, MOST: tl.constexpr,
    SIZE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    row, d = tl.program_id(1).to(tl.int64), tl.arange(0, SIZE)
    pair, half = row * tl.num_programs(0) + tl.program_id(0), d < size // 2
    count, span = _parts(LENGTHS, row, window, parts)
    first = tl.load(LAMBDAS[0] + d, half, 0.0).to(tl.float32) * tl.load(LAMBDAS[1] + d, half, 0.0).to(tl.float32)
    second = tl.load(LAMBDAS[2] + d, half, 0.0).to(tl.float32) * tl.load(LAMBDAS[3] + d, half, 0.0).to(tl.float32)
    weight = tl.exp(tl.sum(first, 0)) - tl.exp(tl.sum(second, 0)) + lambda_init
    scale = tl.load(NORM + d, d < size, 0.0).to(tl.float32) * (1 - lambda_init)
    await_inputs(OVERLAP)
    o = _merged(PARTS, LOG_SUMS, 2 * pair, d, tl.cdiv(count, span), parts, size, MOST)
    o -= weight * _merged(PARTS, LOG_SUMS, 2 * pair + 1, d, tl.cdiv(count, span), parts, size, MOST)
    tl.store(Y + pair * size + d, o * tl.rsqrt(tl.sum(o * o, 0) / size + eps) * scale, d < size)


def _attend(
    q: Tensor, q_common: Tensor | None, kv_heads: int, stored: Stored, scale: float, paired: bool = False
) -> tuple[Tensor, Tensor]:
    """Each part's output (rows, heads, parts, size), and the log of its sum of weights."""
    rows, _, heads, size = q.shape
    size, group, common = size * (1 + paired), heads // kv_heads, 0 if q_common is None else q_common.shape[-1]
    padded = max(16, power_of_two(size))
    members = 16 if padded > 128 else min(max(16, power_of_two(group)), 32)
    blocks = kv_heads * ceil_div(group, members)
    parts = min(max(1, PROGRAMS_A_PROCESSOR * processors(q.device) // (rows * blocks)), MOST_PARTS)
    outputs = q.new_empty(rows, heads, parts, size, dtype=torch.float32)
    log_sums = outputs.new_empty(rows, heads, parts)
    strides = tuple(x.stride(axis) for x in (q, q_common) if x is not None for axis in (0, 2))
    keys = min(64, max(16, 32768 // (padded * q.itemsize * (1 if common else 2))))  # 32 KB a stage
    launch(
        _attend_parts, (blocks, parts, rows), q, q_common, stored.table, stored.lengths, outputs, log_sums, strides,
        stored.window or _NO_WINDOW, parts, scale, kv_heads=kv_heads, group=group, size=size, common=common,
        PAIRED=paired, GROUP=members, SIZE=padded, COMMON=max(16, power_of_two(common)), KEYS=keys,
        num_stages=1 if q.itemsize == 4 else 3, overlap=True,
    )  # fmt: skip
    return outputs, log_sums


def _merge(outputs: Tensor, log_sums: Tensor, stored: Stored, dtype: torch.dtype) -> Tensor:
    rows, heads, parts, size = outputs.shape
    y, most = outputs.new_empty(rows, 1, heads, size, dtype=dtype), power_of_two(parts)
    block = min(4096 // most, power_of_two(size))
    launch(
        _merge_parts, (ceil_div(size, block), heads, rows), outputs, log_sums, stored.lengths, y,
        stored.window or _NO_WINDOW, parts, size=size, MOST=most, BLOCK=block, overlap=True,
    )  # fmt: skip
    return y


def attention_step(q: Tensor, kv_heads: int, stored: Stored, scale: float) -> Tensor:
    """q (rows, 1, heads, size) on the stored keys and values, this token's included."""
    return _merge(*_attend(q, None, kv_heads, stored, scale), stored, q.dtype)


def latent_step(q: Tensor, q_common: Tensor, stored: Stored, scale: float) -> Tensor:
    """Attends on stored latents, which are keys and values at once. Returns each head's mixture of them."""
    return _merge(*_attend(q, q_common, 1, stored, scale), stored, q.dtype)


def differential_step(
    q: Tensor, kv_pairs: int, stored: Stored, scale: float, lambdas: Sequence[Tensor], lambda_init: float,
    norm_weight: Tensor, eps: float,
) -> Tensor:  # fmt: skip
    """Differential attention up to its output projection: (rows, 1, heads, size) to (rows, 1, heads * size)."""
    outputs, log_sums = _attend(q, None, kv_pairs, stored, scale, paired=True)
    rows, heads, parts, size = outputs.shape
    y = q.new_empty(rows, 1, heads // 2 * size)
    launch(
        _merge_pairs, (heads // 2, rows), outputs, log_sums, stored.lengths, tuple(lambdas), norm_weight, y,
        stored.window or _NO_WINDOW, parts, lambda_init, eps, size=size, MOST=power_of_two(parts),
        SIZE=power_of_two(size), overlap=True,
    )  # fmt: skip
    return y
