"""The Mamba-1 and Mamba-2 scans over drafts. The state stays in registers, and only the updates are stored."""

import math

from torch import Tensor

from ..access import Slots
from ..access_triton import LOG_AT, address, load_float, record
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div, power_of_two
from ..recurrence_triton import softplus
from .updates import TILE, load_state, tile_rows, update_parts

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

MAX_ROWS = 32  # of a tile. Mamba-1's states are so narrow that larger tiles would leave most of a GPU idle


@triton.jit(do_not_specialize=["width"])
def _scan_drafts(
    X: tl.tensor, Z: tl.tensor, DT: tl.tensor, DT_BIAS: tl.tensor, B_IN: tl.tensor, C_IN: tl.tensor, A_LOG: tl.tensor,
    D: tl.tensor, table: tl.tensor, pending: tl.tensor, records: tl.tensor, Y: tl.tensor, strides: tl.tuple,
    z_head_stride: int, width: int, low: float, high: float, R: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    P: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, NARROW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """P is the number of rows in a head of Mamba-2, and 0 in Mamba-1."""
    pdl_launch(OVERLAP)
    index = tl.program_id(1) * width
    _, first, count, _ = record(records, index)
    if count == 0:
        pdl_wait(OVERLAP)
        return
    group, row, inside, opens = tile_rows(R, G, BLOCK)
    n = tl.arange(0, SIZE)
    _, state = load_state(table, records, index, group, row, inside, n, R, G, N, P, NARROW)
    if P:
        head, gate = row // P, row // P * z_head_stride + row % P
        rates = -tl.exp(load_float(A_LOG + head, inside))
    else:
        head, gate = row, row
        at, within = row[:, None] * N + n[None, :], inside[:, None] & (n < N)[None, :]
        rates = -tl.exp(load_float(A_LOG + at, within))
    skip, bias = load_float(D + head, inside), tl.zeros((BLOCK,), tl.float32)
    if DT_BIAS is not None:
        bias = load_float(DT_BIAS + head, inside)
    pdl_wait(OVERLAP)
    if not P:
        tl.store(address(pending, LOG_AT, tl.float32) + at, rates, within & (index == 0))
    for t in range(width):
        token = first + t
        x, dt = load_float(X + token * strides[0] + row, inside), load_float(DT + token * strides[1] + head, inside)
        B = load_float(B_IN + token * strides[2] + group * N + n, n < N)
        C = load_float(C_IN + token * strides[3] + group * N + n, n < N)
        if Z is not None:
            z = load_float(Z + token * strides[4] + gate, inside)
        dt = tl.minimum(tl.maximum(softplus(dt + bias), low), high)
        decay = rates * dt if P else dt
        state = state * tl.exp(decay[:, None] if P else decay[:, None] * rates) + (dt * x)[:, None] * B[None, :]
        y = tl.sum(state * C[None, :], 1) + skip * x
        if Z is not None:
            y *= z * tl.sigmoid(z)
        tl.store(Y + token * R + row, y, inside)
        update = update_parts(pending, token, group, row, n, R, G, N)
        tl.store(update[0], decay, inside)
        tl.store(update[1], dt * x, inside)
        tl.store(update[2], B, (n < N) & opens)


def scan_drafts(
    x: Tensor, dt: Tensor, dt_bias: Tensor | None, B: Tensor, C: Tensor, A_log: Tensor, D: Tensor, slots: Slots,
    z: Tensor | None, dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:  # fmt: skip
    """The arguments have the shapes that `scan_dense` takes, or those that `ssd_dense` takes."""
    assert slots.decodes is not None and slots.drafts is not None
    y, (pending, width), size = x.new_empty(x.shape), slots.drafts, B.shape[-1]
    rows, groups, head_dim = (x.shape[2], 1, 0) if x.ndim == 3 else (x.shape[2] * x.shape[3], B.shape[2], x.shape[3])
    block = min(MAX_ROWS, max(1, TILE // power_of_two(size)))
    strides = tuple(0 if t is None else t.stride(1) for t in (x, dt, B, C, z))
    launch(
        _scan_drafts, (groups * ceil_div(rows // groups, block), len(slots.decodes) // width), x, z, dt, dt_bias, B, C,
        A_log, D, slots.table, pending, slots.decodes, y, strides, 0 if z is None else z.stride(2), width,
        float(dt_limit[0]), min(dt_limit[1], 3e38), R=rows, G=groups, N=size, P=head_dim, SIZE=power_of_two(size),
        BLOCK=block, NARROW=slots.narrow, num_warps=1, overlap=True,
    )  # fmt: skip
    return y
