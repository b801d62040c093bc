"""The Mamba-1 scan in place on the pool. A slot holds the state, (channels, N)."""

from torch import Tensor, nn

from ..access import Slots
from ..access_triton import load_float, record, rms
from ..launch import launch, pdl_launch, pdl_wait
from ..linear.formats import DENSE
from ..linear.resolve import resolve_weight
from ..linear.weight import Weight
from ..narrow_triton import state_address, store_state
from ..numerics import ceil_div, power_of_two
from ..recurrence_triton import softplus
from ..selection import Selection
from .kernels import scan_prefills

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

CHANNELS_A_PROGRAM = 32
FEW_TOKENS = 4  # up to here, each token of a step may read dt_proj's weight again
LARGEST_LORA_RANK = 32  # each program holds all of the adapter's first factor


@triton.jit
def _scan_step(
    X: tl.tensor, Z: tl.tensor, DT: tl.tensor, B_IN: tl.tensor, C_IN: tl.tensor, DT_WEIGHT: tl.tensor,
    DT_BIAS: tl.tensor, LORA: tl.tuple, NORMS: tl.tuple, A_LOG: tl.tensor, D: tl.tensor, table: tl.tensor,
    records: tl.tensor, Y: tl.tensor, z_stride: int, dt_stride: int, B_stride: int, C_stride: int, channels: int,
    eps: float, lora_scale: float, rank: tl.constexpr, size: tl.constexpr, lora_rank: tl.constexpr, RANK: tl.constexpr,
    SIZE: tl.constexpr, LORA_RANK: tl.constexpr, BLOCK: tl.constexpr, NARROW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With DT_WEIGHT, DT is dt_proj's input, and NORMS are still to be applied to it, B and C.

    LORA: the two factors of dt_proj's adapter.
    """
    pdl_launch(OVERLAP)
    slot, token, count, past = record(records, tl.program_id(1))
    if count == 0:
        pdl_wait(OVERLAP)
        return
    channel, n, r = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SIZE), tl.arange(0, RANK)
    inside = channel < channels
    at, within = channel[:, None] * size + n[None, :], inside[:, None] & (n < size)[None, :]
    states = state_address(table, NARROW) + slot * channels * size + at
    state, A_log = load_float(states, within & (past > 0)), load_float(A_LOG + at, within)
    skip, dt = load_float(D + channel, inside), tl.zeros((BLOCK,), tl.float32)
    if DT_BIAS is not None:
        dt = load_float(DT_BIAS + channel, inside)
    if DT_WEIGHT is not None:
        used = inside[:, None] & (r < rank)[None, :]
        dt_weight = tl.load(DT_WEIGHT + channel[:, None] * rank + r[None, :], used, 0.0)
    if LORA is not None:
        j = tl.arange(0, LORA_RANK)
        down = load_float(LORA[0] + j[:, None] * rank + r[None, :], (j < lora_rank)[:, None] & (r < rank)[None, :])
        up = load_float(LORA[1] + channel[:, None] * lora_rank + j[None, :], inside[:, None] & (j < lora_rank)[None, :])
    if NORMS is not None:
        r_scale = load_float(NORMS[0] + r, r < rank)
        B_scale, C_scale = load_float(NORMS[1] + n, n < size), load_float(NORMS[2] + n, n < size)
    pdl_wait(OVERLAP)
    B, C = load_float(B_IN + token * B_stride + n, n < size), load_float(C_IN + token * C_stride + n, n < size)
    x = load_float(X + token * channels + channel, inside)
    if Z is not None:
        z = load_float(Z + token * z_stride + channel, inside)
    if DT_WEIGHT is not None:
        low_rank = load_float(DT + token * dt_stride + r, r < rank)
        if NORMS is not None:
            low_rank, B, C = (
                rms(low_rank, rank, eps) * r_scale,
                rms(B, size, eps) * B_scale,
                rms(C, size, eps) * C_scale,
            )
        dt += tl.sum(dt_weight.to(tl.float32) * low_rank[None, :], 1)
        if LORA is not None:
            dt += lora_scale * tl.sum(up * tl.sum(down * low_rank[None, :], 1)[None, :], 1)
    else:
        dt += load_float(DT + token * dt_stride + channel, inside)
    dt = softplus(dt)
    state = state * tl.exp(-tl.exp(A_log) * dt[:, None]) + (dt * x)[:, None] * B[None, :]
    y = tl.sum(state * C[None, :], 1) + skip * x
    if Z is not None:
        y *= z * tl.sigmoid(z)
    tl.debug_barrier()  # a small tile is held by several warps
    store_state(states, state, within, at, table, past + 1)
    tl.store(Y + token * channels + channel, y, inside)


def _readable(dt_proj: nn.Linear) -> Weight | None:
    """Returns dt_proj's weight, if the step kernel can apply that and its adapter."""
    weight = resolve_weight(dt_proj)
    if weight is None or weight.format is not DENSE:
        return None
    return weight if weight.lora is None or weight.lora.A.N <= LARGEST_LORA_RANK else None


def scan_in_place(x: Tensor, selection: Selection, A_log: Tensor, D: Tensor, slots: Slots, z: Tensor | None) -> Tensor:
    y, (channels, size), rank = x.new_empty(x.shape), A_log.shape, selection.sizes[0]
    weight = _readable(selection.dt_proj) if slots.prefills is None and x.shape[1] <= FEW_TOKENS else None
    factors, lora_rank, lora_scale = None, 1, 0.0
    if weight is None:
        dt, dt_bias, B, C = selection.evaluate()
        dt_weight, norms, block = None, None, 4 * CHANNELS_A_PROGRAM
    else:
        (dt, B, C), dt_bias = selection.projected.split(selection.sizes, dim=-1), weight.bias
        dt_weight, norms, block = weight.data.contiguous(), tuple(selection.norms) or None, CHANNELS_A_PROGRAM
        if lora := weight.lora:
            factors, lora_rank, lora_scale = (lora.A.data, lora.B.data), lora.A.N, lora.scale
    if slots.prefills is not None:
        scan_prefills(x, dt, A_log, B, C, D, dt_bias, z, slots, y)
    if slots.decodes is not None:
        strides = (0 if t is None else t.stride(1) for t in (z, dt, B, C))
        launch(
            _scan_step, (ceil_div(channels, block), len(slots.decodes)), x, z, dt, B, C, dt_weight, dt_bias, factors,
            norms, A_log, D, slots.table, slots.decodes, y, *strides, channels, float(selection.eps), lora_scale,
            rank=rank, size=size, lora_rank=lora_rank, RANK=power_of_two(rank), SIZE=power_of_two(size),
            LORA_RANK=power_of_two(lora_rank), BLOCK=block, NARROW=slots.narrow, overlap=True,
        )  # fmt: skip
    return y
