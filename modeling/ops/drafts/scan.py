"""The Mamba-1 scan over drafts. The state stays in registers, and only the updates are stored."""

from torch import Tensor

from ..access import Slots
from ..access_triton import LOG_AT, address, load_float, record
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div, power_of_two
from ..recurrence_triton import softplus
from .updates import TILE, load_state, update_parts

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

MAX_ROWS = 32  # of a tile. Mamba-1's states are so narrow that larger tiles would leave most of a GPU idle


@triton.jit(do_not_specialize=["width"])
def _scan_drafts(
    X: tl.tensor, Z: tl.tensor, DT: tl.tensor, DT_BIAS: tl.tensor, B_IN: tl.tensor, C_IN: tl.tensor, A_LOG: tl.tensor,
    D: tl.tensor, table: tl.tensor, pending: tl.tensor, records: tl.tensor, Y: tl.tensor, strides: tl.tuple, width: int,
    R: tl.constexpr, N: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, NARROW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    index = tl.program_id(1) * width
    _, first, count, _ = record(records, index)
    if count == 0:
        pdl_wait(OVERLAP)
        return
    row, n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SIZE)
    inside = row < R
    _, state = load_state(table, records, index, 0, row, inside, n, R, 1, N, 0, NARROW)
    at, within = row[:, None] * N + n[None, :], inside[:, None] & (n < N)[None, :]
    rates = -tl.exp(load_float(A_LOG + at, within))
    skip, bias = load_float(D + row, inside), tl.zeros((BLOCK,), tl.float32)
    if DT_BIAS is not None:
        bias = load_float(DT_BIAS + row, inside)
    pdl_wait(OVERLAP)
    tl.store(address(pending, LOG_AT, tl.float32) + at, rates, within & (index == 0))
    for t in range(width):
        token = first + t
        x, dt = load_float(X + token * strides[0] + row, inside), load_float(DT + token * strides[1] + row, inside)
        B, C = load_float(B_IN + token * strides[2] + n, n < N), load_float(C_IN + token * strides[3] + n, n < N)
        if Z is not None:
            z = load_float(Z + token * strides[4] + row, inside)
        dt = softplus(dt + bias)
        state = state * tl.exp(dt[:, None] * rates) + (dt * x)[:, None] * B[None, :]
        y = tl.sum(state * C[None, :], 1) + skip * x
        if Z is not None:
            y *= z * tl.sigmoid(z)
        tl.store(Y + token * R + row, y, inside)
        update = update_parts(pending, token, 0, row, n, R, 1, N)
        tl.store(update[0], dt, inside)
        tl.store(update[1], dt * x, inside)
        tl.store(update[2], B, (n < N) & (tl.program_id(0) == 0))


def scan_drafts(
    x: Tensor, dt: Tensor, dt_bias: Tensor | None, B: Tensor, C: Tensor, A_log: Tensor, D: Tensor, slots: Slots,
    z: Tensor | None,
) -> Tensor:  # fmt: skip
    """The arguments have the shapes that `scan_dense` takes."""
    assert slots.decodes is not None and slots.drafts is not None
    y, (pending, width), rows, size = x.new_empty(x.shape), slots.drafts, x.shape[2], B.shape[-1]
    block = min(MAX_ROWS, max(1, TILE // power_of_two(size)))
    strides = tuple(0 if t is None else t.stride(1) for t in (x, dt, B, C, z))
    launch(
        _scan_drafts, (ceil_div(rows, block), len(slots.decodes) // width), x, z, dt, dt_bias, B, C, A_log, D,
        slots.table, pending, slots.decodes, y, strides, width, R=rows, N=size, SIZE=power_of_two(size), BLOCK=block,
        NARROW=slots.narrow, num_warps=1, overlap=True,
    )  # fmt: skip
    return y
