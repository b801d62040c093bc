"""One token of each recurrence, in place on the cache.

`table` holds two addresses: of the layer's float32 state, and of its convolution's last inputs (rows, width - 1,
channels). Both were last written by the step before, so the kernels load them before they await their inputs.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from .activation.kernels import sigmoid
from .launch import await_inputs, launch, let_next_start, softplus
from .numerics import ceil_div, power_of_two

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

CONV_CHANNELS, SCAN_CHANNELS, SSD_TILE = 256, 32, 4096


@triton.jit
def address(TABLE: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(TABLE).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _rms(x: tl.tensor, size: int, eps: float) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) / size + eps)


@triton.jit
def _window(
    history: tl.tensor, stride: int, taps: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The earlier inputs and the weights, (taps, channels), from pointers to each channel's first."""
    tap = tl.arange(0, TAPS)[:, None]
    earlier = _load(history[None, :] + tap * stride, inside[None, :] & (tap < WIDTH - 1))
    return earlier, _load(taps[None, :] + tap, inside[None, :] & (tap < WIDTH))


@triton.jit
def _convolve(
    x: tl.tensor, earlier: tl.tensor, taps: tl.tensor, bias: tl.tensor, history: tl.tensor, stride: int,
    inside: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution and its SiLU. Moves the history on by one."""
    tap = tl.arange(0, taps.shape[0])[:, None]
    inputs = tl.where(tap == WIDTH - 1, x[None, :], earlier)
    y = tl.sum(inputs * taps, 0) + bias
    tl.debug_barrier()  # other threads hold the inputs that this one overwrites
    tl.store(history[None, :] + (tap - 1) * stride, inputs, inside[None, :] & (tap > 0) & (tap < WIDTH))
    return y * sigmoid(y)


@triton.jit
def _conv_step(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, TABLE: tl.tensor, Y: tl.tensor, x_stride: int, run: int,
    run_stride: int, channels: int, WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    row, channel = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < channels
    history = address(TABLE + 1, X.dtype.element_ty) + row * (WIDTH - 1) * channels + channel
    earlier, taps = _window(history, channels, WEIGHT + channel * WIDTH, inside, WIDTH, TAPS)
    bias = tl.zeros((BLOCK,), tl.float32)
    if BIAS is not None:
        bias = _load(BIAS + channel, inside)
    await_inputs(OVERLAP)
    x = _load(X + row * x_stride + channel // run * run_stride + channel % run, inside)
    tl.store(Y + row * channels + channel, _convolve(x, earlier, taps, bias, history, channels, inside, WIDTH), inside)


def conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor) -> Tensor:
    """x is (rows, 1, channels), or (rows, 1, heads, size) with gaps between heads. Returns (rows, 1, channels)."""
    channels, _, width = weight.shape
    y = x.new_empty(len(x), 1, channels)
    launch(
        _conv_step, (ceil_div(channels, CONV_CHANNELS), len(x)), x, weight, bias, table, y, x.stride(0), x.shape[-1],
        x.stride(2) if x.ndim == 4 else 0, channels, WIDTH=width, TAPS=power_of_two(width), BLOCK=CONV_CHANNELS,
        overlap=True,
    )  # fmt: skip
    return y


@triton.jit
def _scan_step(
    X: tl.tensor, Z: tl.tensor, RBC: tl.tensor, DT: tl.tensor, DT_WEIGHT: tl.tensor, DT_BIAS: tl.tensor,
    NORMS: tl.tuple, A_LOG: tl.tensor, D: tl.tensor, TABLE: tl.tensor, Y: tl.tensor, z_stride: int, channels: int,
    eps: float, rank: tl.constexpr, size: tl.constexpr, RANK: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    row, channel = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    n, r, inside = tl.arange(0, SIZE), tl.arange(0, RANK), channel < channels
    at, within = channel[:, None] * size + n[None, :], inside[:, None] & (n < size)[None, :]
    states = address(TABLE, tl.float32) + row * channels * size + at
    state, A_log, skip = _load(states, within), _load(A_LOG + at, within), _load(D + channel, inside)
    dt = tl.zeros((BLOCK,), tl.float32)
    if DT_BIAS is not None:
        dt = _load(DT_BIAS + channel, inside)
    if DT_WEIGHT is not None:
        dt_weight = tl.load(
            DT_WEIGHT + channel[:, None] * rank + r[None, :], inside[:, None] & (r < rank)[None, :], 0.0
        )
    if NORMS is not None:
        r_scale, B_scale, C_scale = (
            _load(NORMS[0] + r, r < rank),
            _load(NORMS[1] + n, n < size),
            _load(NORMS[2] + n, n < size),
        )
    await_inputs(OVERLAP)
    projected = RBC + row * (rank + 2 * size)
    low_rank = _load(projected + r, r < rank)
    B, C = _load(projected + rank + n, n < size), _load(projected + rank + size + n, n < size)
    x = _load(X + row * channels + channel, inside)
    if Z is not None:
        z = _load(Z + row * z_stride + channel, inside)
    if NORMS is not None:
        low_rank, B, C = _rms(low_rank, rank, eps) * r_scale, _rms(B, size, eps) * B_scale, _rms(C, size, eps) * C_scale
    if DT_WEIGHT is not None:
        dt += tl.sum(dt_weight.to(tl.float32) * low_rank[None, :], 1)
    else:
        dt += _load(DT + row * channels + channel, inside)
    dt = softplus(dt)
    state = state * tl.exp(-tl.exp(A_log) * dt[:, None]) + (dt * x)[:, None] * B[None, :]
    y = tl.sum(state * C[None, :], 1) + skip * x
    if Z is not None:
        y *= z * sigmoid(z)
    tl.debug_barrier()  # a small tile is held by several warps
    tl.store(states, state, within)
    tl.store(Y + row * channels + channel, y, inside)


def scan_step(
    x: Tensor, z: Tensor | None, rBC: Tensor, dt: Tensor | None, dt_weight: Tensor | None, dt_bias: Tensor | None,
    norms: Sequence[Tensor], eps: float, A_log: Tensor, D: Tensor, table: Tensor,
) -> Tensor:  # fmt: skip
    """Mamba-1 from x_proj's output on: its three norms, if there are any, and dt_proj, unless `dt` is given."""
    channels, size = A_log.shape
    y, rank = x.new_empty(x.shape), rBC.shape[-1] - 2 * size
    block = SCAN_CHANNELS if dt is None else 4 * SCAN_CHANNELS
    launch(
        _scan_step, (ceil_div(channels, block), len(x)), x, z, rBC.contiguous(), None if dt is None else
        dt.contiguous(), dt_weight, dt_bias, tuple(norms) or None, A_log, D, table, y, 0 if z is None else z.stride(0),
        channels, float(eps), rank=rank, size=size, RANK=power_of_two(rank), SIZE=power_of_two(size), BLOCK=block,
        overlap=True,
    )  # fmt: skip
    return y


@triton.jit
def _ssd_step(
    X: tl.tensor, Z: tl.tensor, DT: tl.tensor, DT_WEIGHT: tl.tensor, DT_BIAS: tl.tensor, B_IN: tl.tensor,
    C_IN: tl.tensor, NORMS: tl.tuple, A_LOG: tl.tensor, D: tl.tensor, TABLE: tl.tensor, Y: tl.tensor, x_stride: int,
    z_stride: int, z_head_stride: int, dt_stride: int, bc_stride: int, low: float, high: float, eps: float,
    heads: tl.constexpr, group: tl.constexpr, head_dim: tl.constexpr, rank: tl.constexpr, size: tl.constexpr,
    RANK: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    row, head = tl.program_id(2).to(tl.int64), tl.program_id(1)
    p, n, r = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SIZE), tl.arange(0, RANK)
    inside, channel = p < head_dim, head * head_dim + p
    within = inside[:, None] & (n < size)[None, :]
    states = address(TABLE, tl.float32) + (row * heads * head_dim + channel[:, None]) * size + n[None, :]
    state = tl.load(states, within, 0.0, eviction_policy="evict_first")
    A = -tl.exp(tl.load(A_LOG + head).to(tl.float32))
    skip, dt = tl.load(D + head).to(tl.float32), tl.load(DT_BIAS + head).to(tl.float32)
    if NORMS is not None:
        B_scale, C_scale = _load(NORMS[0] + n, n < size), _load(NORMS[1] + n, n < size)
    if DT_WEIGHT is not None:
        dt_weight = _load(DT_WEIGHT + head * rank + r, r < rank) * _load(NORMS[2] + r, r < rank)
    await_inputs(OVERLAP)
    shared = row * bc_stride + head // group * size + n
    B, C, x = (
        _load(B_IN + shared, n < size),
        _load(C_IN + shared, n < size),
        _load(X + row * x_stride + channel, inside),
    )
    if Z is not None:
        z = _load(Z + row * z_stride + head * z_head_stride + p, inside)
    if DT_WEIGHT is not None:
        dt += tl.sum(dt_weight * _rms(_load(DT + row * dt_stride + r, r < rank), rank, eps), 0)
    else:
        dt += tl.load(DT + row * dt_stride + head).to(tl.float32)
    if NORMS is not None:
        B, C = _rms(B, size, eps) * B_scale, _rms(C, size, eps) * C_scale
    dt = tl.minimum(tl.maximum(softplus(dt), low), high)
    state = state * tl.exp(A * dt) + (dt * x)[:, None] * B[None, :]
    y = tl.sum(state * C[None, :], 1) + skip * x
    if Z is not None:
        y *= z * sigmoid(z)
    tl.debug_barrier()
    tl.store(states, state, within)
    tl.store(Y + row * heads * head_dim + channel, y, inside)


def ssd_step(
    x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor, table: Tensor, *,
    dt_limit: tuple[float, float] = (0.0, math.inf), z: Tensor | None = None, norms: Sequence[Tensor] = (),
    eps: float = 0.0, dt_weight: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """As `ssd`, with B and C parts of one tensor.

    `norms` are the weights of RMS norms on B, C and dt. With `dt_weight`, dt is still to be normed and projected.
    """
    (rows, _, heads, head_dim), (groups, size) = x.shape, B.shape[2:]
    y, rank = x.new_empty(x.shape), 1 if dt_weight is None else dt.shape[-1]
    block = min(max(1, SSD_TILE // power_of_two(size)), head_dim & -head_dim if head_dim % 16 == 0 else 16)
    z_strides = (0, 0) if z is None else (z.stride(0), z.stride(2))
    launch(
        _ssd_step, (ceil_div(head_dim, block), heads, rows), x, z, dt, dt_weight, dt_bias, B, C, tuple(norms) or None,
        A_log, D, table, y, x.stride(0), *z_strides, dt.stride(0), B.stride(0), float(dt_limit[0]),
        min(dt_limit[1], 3e38), float(eps), heads=heads, group=heads // groups, head_dim=head_dim, rank=rank, size=size,
        RANK=power_of_two(rank), SIZE=power_of_two(size), BLOCK=block, overlap=True,
    )  # fmt: skip
    return y


@triton.jit
def _kda_step(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, TAPS_OF: tl.tuple, DECAY: tl.tensor, BETA: tl.tensor, GATE: tl.tensor,
    A_LOG: tl.tensor, DT_BIAS: tl.tensor, NORM: tl.tensor, TABLE: tl.tensor, Y: tl.tensor, strides: tl.tuple,
    lower_bound: float, eps: float, heads: tl.constexpr, size: tl.constexpr, BOUNDED: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    row, head, d = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.arange(0, SIZE)
    inner: tl.constexpr = heads * size
    inside, channel = d < size, head * size + d
    within = inside[:, None] & inside[None, :]
    states = address(TABLE, tl.float32) + (row * inner + channel[:, None]) * size + d[None, :]
    state = tl.load(states, within, 0.0, eviction_policy="evict_first")
    history = address(TABLE + 1, Q.dtype.element_ty) + row * (WIDTH - 1) * 3 * inner + channel
    q_earlier, q_taps = _window(history, 3 * inner, TAPS_OF[0] + channel * WIDTH, inside, WIDTH, TAPS)
    k_earlier, k_taps = _window(history + inner, 3 * inner, TAPS_OF[1] + channel * WIDTH, inside, WIDTH, TAPS)
    v_earlier, v_taps = _window(history + 2 * inner, 3 * inner, TAPS_OF[2] + channel * WIDTH, inside, WIDTH, TAPS)
    A, dt_bias = tl.exp(tl.load(A_LOG + head).to(tl.float32)), _load(DT_BIAS + channel, inside)
    scale = _load(NORM + d, inside)
    await_inputs(OVERLAP)
    q, k = _load(Q + row * strides[0] + channel, inside), _load(K + row * strides[1] + channel, inside)
    v, a = _load(V + row * strides[2] + channel, inside), _load(DECAY + row * strides[3] + channel, inside) + dt_bias
    beta, gate = (
        tl.load(BETA + row * strides[4] + head).to(tl.float32),
        _load(GATE + row * strides[5] + channel, inside),
    )
    q = _convolve(q, q_earlier, q_taps, 0.0, history, 3 * inner, inside, WIDTH)
    k = _convolve(k, k_earlier, k_taps, 0.0, history + inner, 3 * inner, inside, WIDTH)
    v = _convolve(v, v_earlier, v_taps, 0.0, history + 2 * inner, 3 * inner, inside, WIDTH)
    q, k = _rms(q, 1, 1e-6) * size**-0.5, _rms(k, 1, 1e-6)
    state *= tl.exp(lower_bound * sigmoid(A * a) if BOUNDED else -A * softplus(a))[:, None]
    state += k[:, None] * (sigmoid(beta) * (v - tl.sum(state * k[:, None], 0)))[None, :]
    tl.store(states, state, within)
    o = _rms(tl.sum(state * q[:, None], 0), size, eps) * scale * sigmoid(gate)
    tl.store(Y + row * inner + channel, o, inside)


def kda_step(
    qkv: Sequence[Tensor], taps: Sequence[Tensor], decay: Tensor, beta: Tensor, gate: Tensor, A_log: Tensor,
    dt_bias: Tensor, lower_bound: float | None, norm_weight: Tensor, eps: float, table: Tensor,
) -> Tensor:  # fmt: skip
    """KDA between its projections: the three convolutions, the recurrence, and the gated norm of each head."""
    rows, heads, size, width = len(beta), beta.shape[-1], len(norm_weight), taps[0].shape[-1]
    y, strides = gate.new_empty(gate.shape), tuple(x.stride(0) for x in (*qkv, decay, beta, gate))
    launch(
        _kda_step, (heads, rows), *qkv, tuple(taps), decay, beta, gate, A_log, dt_bias, norm_weight, table, y, strides,
        float(lower_bound or 0), float(eps), heads=heads, size=size, BOUNDED=lower_bound is not None, WIDTH=width,
        TAPS=power_of_two(width), SIZE=power_of_two(size), num_warps=16, overlap=True,
    )  # fmt: skip
    return y
