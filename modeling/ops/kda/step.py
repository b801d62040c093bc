"""One token of KDA in place on the pool. A slot holds the state (heads, key, value) and three histories."""

from collections.abc import Sequence

from torch import Tensor

from ..access import Slots
from ..access_triton import CONV_AT, address, load_float, record, rms
from ..launch import launch, pdl_launch, pdl_wait
from ..modules import NormModule
from ..narrow_triton import state_address, store_state
from ..numerics import power_of_two
from ..recurrence_triton import softplus

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

BLOCK = 32  # values of a head that a program updates at a time; its whole state would not fit the registers


@triton.jit
def _window(
    history: tl.tensor, stride: int, taps: tl.tensor, inside: tl.tensor, past: int, WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The earlier inputs and the weights, (taps, channels), from pointers to each channel's first."""
    tap = tl.arange(0, TAPS)[:, None]
    earlier = load_float(history[None, :] + tap * stride, inside[None, :] & (tap < WIDTH - 1) & (past > 0))
    return earlier, load_float(taps[None, :] + tap, inside[None, :] & (tap < WIDTH))


@triton.jit
def _convolve(
    x: tl.tensor, earlier: tl.tensor, taps: tl.tensor, history: tl.tensor, stride: int, inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution and its SiLU. Moves the history on by one."""
    tap = tl.arange(0, taps.shape[0])[:, None]
    inputs = tl.where(tap == WIDTH - 1, x[None, :], earlier)
    y = tl.sum(inputs * taps, 0)
    tl.debug_barrier()  # other threads hold the inputs that this one overwrites
    tl.store(history[None, :] + (tap - 1) * stride, inputs, inside[None, :] & (tap > 0) & (tap < WIDTH))
    return y * tl.sigmoid(y)


@triton.jit
def _kda_step(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, TAPS_OF: tl.tuple, DECAY: tl.tensor, BETA: tl.tensor, GATE: tl.tensor,
    A_LOG: tl.tensor, DT_BIAS: tl.tensor, NORM: tl.tensor, table: tl.tensor, records: tl.tensor, Y: tl.tensor,
    strides: tl.tuple, lower_bound: float, eps: float, heads: tl.constexpr, size: tl.constexpr, BOUNDED: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, NARROW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    slot, token, count, past = record(records, tl.program_id(1))
    if count == 0:
        pdl_wait(OVERLAP)
        return
    head, d = tl.program_id(0), tl.arange(0, SIZE)
    inner: tl.constexpr = heads * size
    inside, channel = d < size, head * size + d
    value = tl.arange(0, BLOCK)[None, :]
    states = state_address(table, NARROW) + (slot * heads + head) * size * size + (d[:, None] * size + value)
    state = tl.load(states, inside[:, None] & (value < size) & (past > 0), 0.0, eviction_policy="evict_first")
    at = slot * (WIDTH - 1) * inner + channel
    q_history = address(table, CONV_AT, Q.dtype.element_ty) + at
    k_history = address(table, CONV_AT + 1, Q.dtype.element_ty) + at
    v_history = address(table, CONV_AT + 2, Q.dtype.element_ty) + at
    q_earlier, q_taps = _window(q_history, inner, TAPS_OF[0] + channel * WIDTH, inside, past, WIDTH, TAPS)
    k_earlier, k_taps = _window(k_history, inner, TAPS_OF[1] + channel * WIDTH, inside, past, WIDTH, TAPS)
    v_earlier, v_taps = _window(v_history, inner, TAPS_OF[2] + channel * WIDTH, inside, past, WIDTH, TAPS)
    A, dt_bias = tl.exp(tl.load(A_LOG + head).to(tl.float32)), load_float(DT_BIAS + channel, inside)
    scale = load_float(NORM + d, inside)
    pdl_wait(OVERLAP)
    q, k = load_float(Q + token * strides[0] + channel, inside), load_float(K + token * strides[1] + channel, inside)
    v = load_float(V + token * strides[2] + channel, inside)
    a = load_float(DECAY + token * strides[3] + channel, inside) + dt_bias
    beta = tl.load(BETA + token * strides[4] + head).to(tl.float32)
    gate = load_float(GATE + token * strides[5] + channel, inside)
    q = _convolve(q, q_earlier, q_taps, q_history, inner, inside, WIDTH)
    k = _convolve(k, k_earlier, k_taps, k_history, inner, inside, WIDTH)
    v = _convolve(v, v_earlier, v_taps, v_history, inner, inside, WIDTH)
    q, k = rms(q, 1, 1e-6) * size**-0.5, rms(k, 1, 1e-6)
    fade = tl.exp(lower_bound * tl.sigmoid(A * a) if BOUNDED else -A * softplus(a))[:, None]
    v, blocks = tl.reshape(v, (SIZE // BLOCK, BLOCK)), tl.arange(0, SIZE // BLOCK)[:, None]
    o = tl.zeros_like(v)
    for block in tl.static_range(SIZE // BLOCK):
        now = state.to(tl.float32) * fade
        if (block + 1) * BLOCK < SIZE:
            ahead = inside[:, None] & (value < size - (block + 1) * BLOCK) & (past > 0)
            state = tl.load(states + (block + 1) * BLOCK, ahead, 0.0, eviction_policy="evict_first")
        error = tl.sum(tl.where(blocks == block, v, 0.0), 0) - tl.sum(now * k[:, None], 0)
        now += k[:, None] * (tl.sigmoid(beta) * error)[None, :]
        within, index = inside[:, None] & (value < size - block * BLOCK), channel[:, None] * size + value
        store_state(states + block * BLOCK, now, within, index + block * BLOCK, table, past + 1)
        o = tl.where(blocks == block, tl.sum(now * q[:, None], 0)[None, :], o)
    o = rms(tl.reshape(o, (SIZE,)), size, eps) * scale * tl.sigmoid(gate)
    tl.store(Y + token * inner + channel, o, inside)


def kda_step(
    qkv: Sequence[Tensor], taps: Sequence[Tensor], decay: Tensor, beta: Tensor, gate: Tensor, A_log: Tensor,
    dt_bias: Tensor, lower_bound: float | None, norm: NormModule, slots: Slots, y: Tensor,
) -> None:  # fmt: skip
    """Writes to y, for the decodes' tokens: the three convolutions, the recurrence, and each head's gated norm."""
    table, records = slots.table, slots.decodes
    assert records is not None
    heads, size, width = beta.shape[-1], len(norm.weight), taps[0].shape[-1]
    strides = tuple(x.stride(1) for x in (*qkv, decay, beta, gate))
    launch(
        _kda_step, (heads, len(records)), *qkv, tuple(taps), decay, beta, gate, A_log, dt_bias, norm.weight, table,
        records, y, strides, float(lower_bound or 0), float(norm.eps), heads=heads, size=size,
        BOUNDED=lower_bound is not None, WIDTH=width, TAPS=power_of_two(width), SIZE=power_of_two(size),
        BLOCK=min(BLOCK, power_of_two(size)), NARROW=slots.narrow, num_warps=4, overlap=True,
    )  # fmt: skip
