"""The delta rule over drafts. An update's added values are the key, and its vector is the correction of the value."""

from torch import Tensor

from ..access import Slots
from ..access_triton import load_float, record, rms
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div, power_of_two
from ..recurrence_triton import softplus
from .updates import load_state, update_parts

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

COLUMNS_A_PROGRAM = 32  # each column of a state goes its own way


@triton.jit(do_not_specialize=["width"])
def _kda_drafts(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DECAY: tl.tensor, BETA: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor,
    table: tl.tensor, pending: tl.tensor, records: tl.tensor, Y: tl.tensor, decay_stride: int, beta_stride: int,
    width: int, lower_bound: float, heads: tl.constexpr, size: tl.constexpr, BOUNDED: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, NARROW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    head, index = tl.program_id(1), tl.program_id(2) * width
    _, first, count, _ = record(records, index)
    if count == 0:
        pdl_wait(OVERLAP)
        return
    inner: tl.constexpr = heads * size
    d, n = tl.arange(0, SIZE), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, inside = head * size + d, d < size
    _, state = load_state(table, records, index, head, row, inside, n, inner, heads, size, 0, NARROW)
    A, dt_bias = tl.exp(tl.load(A_LOG + head).to(tl.float32)), load_float(DT_BIAS + row, inside)
    pdl_wait(OVERLAP)
    for t in range(width):
        token = first + t
        q, k = load_float(Q + token * inner + row, inside), load_float(K + token * inner + row, inside)
        v = load_float(V + token * inner + head * size + n, n < size)
        a = load_float(DECAY + token * decay_stride + row, inside) + dt_bias
        beta = tl.load(BETA + token * beta_stride + head).to(tl.float32)
        q, k = rms(q, 1, 1e-6) * size**-0.5, rms(k, 1, 1e-6)
        decay = lower_bound * tl.sigmoid(A * a) if BOUNDED else -A * softplus(a)
        state *= tl.exp(decay)[:, None]
        correction = tl.sigmoid(beta) * (v - tl.sum(state * k[:, None], 0))
        state += k[:, None] * correction[None, :]
        tl.store(Y + token * inner + head * size + n, tl.sum(state * q[:, None], 0), n < size)
        update = update_parts(pending, token, head, row, n, inner, heads, size)
        tl.store(update[0], decay, inside & (tl.program_id(0) == 0))
        tl.store(update[1], k, inside & (tl.program_id(0) == 0))
        tl.store(update[2], correction, n < size)


def kda_drafts(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor,
    lower_bound: float | None, slots: Slots,
) -> Tensor:  # fmt: skip
    """q, k, v and the result are (1, tokens, heads, size), and contiguous."""
    assert slots.decodes is not None and slots.drafts is not None
    y, (pending, width), (heads, size) = v.new_empty(v.shape), slots.drafts, v.shape[2:]
    launch(
        _kda_drafts, (ceil_div(size, COLUMNS_A_PROGRAM), heads, len(slots.decodes) // width), q, k, v, decay, beta,
        A_log, dt_bias, slots.table, pending, slots.decodes, y, decay.stride(1), beta.stride(1), width,
        float(lower_bound or 0), heads=heads, size=size, BOUNDED=lower_bound is not None, SIZE=power_of_two(size),
        BLOCK=COLUMNS_A_PROGRAM, NARROW=slots.narrow, overlap=True,
    )  # fmt: skip
    return y
