"""KDA on prompts, in chunks on the tensor cores and in place on the pool. It has no backward pass.

In a chunk that starts from the state S, let G be the running sum of the log decays. The values that the tokens write
are U = T (V - (K e^G) S), the outputs are (Q e^G) S + P U, and the next state is e^G_last S + (K e^(G_last - G))^T U.
P holds the decayed products of queries with earlier keys. With A those of keys, T = (I + beta A)^-1 beta.
`_kda_prepare` works out all that does not depend on S, for all chunks at once. `_kda_carry` then walks the chunks.
"""

import torch
from torch import Tensor

from ..access import Slots
from ..access_triton import chunks_before, find_chunk, is_kept, load_float, record
from ..launch import launch
from ..narrow_triton import state_address, store_state
from ..numerics import ceil_div, most_chunks, power_of_two
from ..recurrence_triton import LOG2_E, softplus

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

CHUNK = {2: 32, 4: 16}  # by bytes of an element
PREPARE = {"num_warps": 4, "num_stages": 1}
CARRY = {"VALUES": 32, "num_warps": 2, "num_stages": 3}
_LOWEST = tl.constexpr(-200.0)  # a log2 decay that leaves exactly nothing in float32


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(dtype), b.to(dtype), total, input_precision="ieee")


@triton.jit(do_not_specialize=["sequences", "beta_stride"])
def _kda_prepare(
    Q: tl.tensor, K: tl.tensor, GATE: tl.tensor, BETA: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor,
    records: tl.tensor, WIDE: tl.tensor, SQUARE: tl.tensor, FADE: tl.tensor, gate_stride: int, beta_stride: int,
    sequences: int, lower_bound: float, heads: tl.constexpr, size: tl.constexpr, BOUNDED: tl.constexpr,
    SIZE: tl.constexpr, C: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """For each chunk and head: WIDE gets K e^G, Q e^G and K e^(G_last - G), SQUARE gets T and P, FADE gets e^G_last."""
    sequence, first = find_chunk(records, sequences, tl.program_id(0), C)
    _, start, count, _past = record(records, sequence)
    if first >= count:
        return
    dtype: tl.constexpr = Q.dtype.element_ty
    # Sums of log decays have one sign and stay in float16's range. Its rounding is below that of the half products.
    fine: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    head, d = tl.program_id(1), tl.arange(0, SIZE)[None, :]
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    token, channel, inside = start + first + i, head * size + d, (i < count - first) & (d < size)
    q = load_float(Q + token * heads * size + channel, inside)
    k = load_float(K + token * heads * size + channel, inside)
    q, k = q * (tl.rsqrt(tl.sum(q * q, 1) + 1e-6) * size**-0.5)[:, None], k * tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]
    a = load_float(GATE + token * gate_stride + channel, inside) + load_float(DT_BIAS + channel, d < size)
    A = tl.exp(tl.load(A_LOG + head).to(tl.float32))
    g = (lower_bound * tl.sigmoid(A * a) if BOUNDED else -A * softplus(a)) * LOG2_E
    g = tl.where(inside, tl.where(g < _LOWEST, _LOWEST, g), 0.0)
    beta = tl.sigmoid(load_float(BETA + token * beta_stride + head, i < count - first))

    place = tl.program_id(0).to(tl.int64) * heads + head
    wide = WIDE + (place * 3 * C + i) * SIZE + d
    tl.store(FADE + place * SIZE + d, tl.exp2(tl.sum(g, 0))[None, :])
    g = g.to(fine)
    from_start = tl.exp2(_dot(tl.where(j <= i, 1.0, 0.0), g, fine))
    tl.store(wide, k * from_start)
    tl.store(wide + C * SIZE, q * from_start)
    tl.store(wide + 2 * C * SIZE, k * tl.exp2(_dot(tl.where(j > i, 1.0, 0.0), g, fine)))

    # Two tokens first share a block of 2, 4, 8, ... at some level. Their decay is split at that block's middle into
    # two factors of at most 1, so nothing overflows. The inverse grows over the same blocks.
    products, inverse = tl.where(i == j, tl.sum(q * k, 1)[:, None], 0.0), tl.where(i == j, 1.0, 0.0)
    for level in range(LEVELS):
        middle = ((i >> level) | 1) << level
        between = tl.where(i >= middle, (j >= middle) & (j <= i), (j > i) & (j < middle))
        factor = tl.exp2(_dot(tl.where(between, 1.0, 0.0), g, fine))
        keys, paired = (k * factor).to(fine), (i >= middle) & ((i >> level) - 1 == (j >> level))
        products += tl.where(paired, _dot(q * factor, tl.trans(keys), fine), 0.0)
        across = tl.where(paired, _dot(keys, tl.trans(keys), fine) * beta, 0.0)
        inverse -= _dot(inverse, _dot(across, inverse, fine), fine)
    square = SQUARE + (place * 2 * C + i) * C + j
    tl.store(square, inverse * tl.trans(beta))
    tl.store(square + C * C, products)


@triton.jit
def _kda_carry(
    V: tl.tensor, WIDE: tl.tensor, SQUARE: tl.tensor, FADE: tl.tensor, table: tl.tensor, records: tl.tensor,
    OUT: tl.tensor, heads: tl.constexpr, size: tl.constexpr, SIZE: tl.constexpr, C: tl.constexpr, VALUES: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:  # fmt: skip
    """Everything is transposed, so that the state is a left operand and stays in registers."""
    slot, start, count, past = record(records, tl.program_id(2))
    if count == 0:
        return
    dtype: tl.constexpr = V.dtype.element_ty
    head, value = tl.program_id(1), tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    d, i = tl.arange(0, SIZE), tl.arange(0, C)
    index = (head * size + d[None, :]) * size + value
    states = state_address(table, NARROW) + slot * heads * size * size + index
    within = (value < size) & (d < size)[None, :]
    state = load_float(states, within & (past > 0))
    place = chunks_before(records, tl.program_id(2), C).to(tl.int64) * heads + head
    wide, square = i[:, None] * SIZE + d[None, :], i[:, None] * C + i[None, :]
    for first in range(0, count, C):
        here = place + first // C * heads
        at, inside = (
            ((start + first + i[None, :]) * heads + head) * size + value,
            (i < count - first)[None, :] & (value < size),
        )
        keys, queries = tl.load(WIDE + here * 3 * C * SIZE + wide), tl.load(WIDE + (here * 3 + 1) * C * SIZE + wide)
        inverse, products = (
            tl.load(SQUARE + here * 2 * C * C + square),
            tl.load(SQUARE + (here * 2 + 1) * C * C + square),
        )
        written = _dot(load_float(V + at, inside) - _dot(state, tl.trans(keys), dtype), tl.trans(inverse), dtype)
        tl.store(OUT + at, _dot(written, tl.trans(products), dtype, _dot(state, tl.trans(queries), dtype)), inside)
        state *= tl.load(FADE + here * SIZE + d[None, :])
        state = _dot(written, tl.load(WIDE + (here * 3 + 2) * C * SIZE + wide), dtype, state)
    store_state(states, state, within & is_kept(table), index, table, past + count)


def kda_prefills(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor,
    lower_bound: float | None, slots: Slots,
) -> Tensor:  # fmt: skip
    """q, k and v are contiguous (1, tokens, heads, size), and gate is (1, tokens, heads * size)."""
    (_, tokens, heads, size), records = q.shape, slots.prefills
    assert records is not None
    chunk, padded = CHUNK[q.itemsize], max(16, power_of_two(size))
    chunks = most_chunks(tokens, len(records), chunk)
    wide, square = q.new_empty(chunks, heads, 3, chunk, padded), q.new_empty(chunks, heads, 2, chunk, chunk)
    fade, out = q.new_empty(chunks, heads, padded, dtype=torch.float32), v.new_empty(v.shape)
    sizes = {"heads": heads, "size": size, "SIZE": padded, "C": chunk}
    launch(
        _kda_prepare, (chunks, heads), q, k, gate, beta, A_log, dt_bias, records, wide, square, fade, gate.stride(1),
        beta.stride(1), len(records), float(lower_bound or 0), BOUNDED=lower_bound is not None,
        LEVELS=chunk.bit_length() - 1, **sizes, **PREPARE,
    )  # fmt: skip
    grid = (ceil_div(size, CARRY["VALUES"]), heads, len(records))
    launch(_kda_carry, grid, v, wide, square, fade, slots.table, records, out, **sizes, NARROW=slots.narrow, **CARRY)
    return out
