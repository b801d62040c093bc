"""The Mamba-2 scan over drafts, as one chunk on the tensor cores. It reads the state once, and stores the updates."""

from torch import Tensor

from ..access import MAX_VERIFIED, Slots
from ..access_triton import load_float, record
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div, power_of_two
from ..recurrence_triton import softplus
from .updates import load_state, update_parts

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

ROWS, WARPS = 32, 2  # of a program, whose rows lie within one head
_TOKENS = tl.constexpr(MAX_VERIFIED)


@triton.jit(do_not_specialize=["width"])
def _ssd_drafts(
    X: tl.tensor, Z: tl.tensor, DT: tl.tensor, DT_BIAS: tl.tensor, B_IN: tl.tensor, C_IN: tl.tensor, A_LOG: tl.tensor,
    D: tl.tensor, table: tl.tensor, pending: tl.tensor, records: tl.tensor, Y: tl.tensor, strides: tl.tuple,
    z_head_stride: int, width: int, low: float, high: float, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr,
    N: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, NARROW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are (tokens, rows), (tokens, N) or (tokens, tokens). Three products in TF32 keep 22 bits of a float32."""
    pdl_launch(OVERLAP)
    head, index = tl.program_id(1), tl.program_id(2) * width
    _, first, count, _ = record(records, index)
    if count == 0:
        pdl_wait(OVERLAP)
        return
    p, n, t = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SIZE), tl.arange(0, _TOKENS)
    group, row = head // (H // G), head * P + p
    _, state = load_state(table, records, index, group, row, p < P, n, H * P, G, N, P, NARROW)
    rate = -tl.exp(tl.load(A_LOG + head).to(tl.float32))
    skip, bias = tl.load(D + head).to(tl.float32), tl.load(DT_BIAS + head).to(tl.float32)
    token, read = first + t[:, None], t[:, None] < width
    rows, columns = read & (p < P)[None, :], read & (n < N)[None, :]
    pdl_wait(OVERLAP)
    x, dt = load_float(X + token * strides[0] + row[None, :], rows), load_float(DT + token * strides[1] + head, read)
    B = tl.load(B_IN + token * strides[2] + group * N + n[None, :], columns, 0.0)
    C = tl.load(C_IN + token * strides[3] + group * N + n[None, :], columns, 0.0)
    dt = tl.minimum(tl.maximum(softplus(dt + bias), low), high)
    decay, added = rate * dt, dt * x
    # Each span has a sum of its own, since a difference of sums would lose a slow decay that follows a strong one.
    seen = t[:, None] >= t[None, :]
    spans = tl.dot(seen.to(tl.float32), tl.where(t[:, None] > t[None, :], decay, 0.0), input_precision="tf32x3")
    mixing = tl.where(seen, tl.exp(spans) * tl.dot(C, tl.trans(B), input_precision="ieee"), 0.0)
    fade = tl.exp(tl.sum(tl.where(seen, tl.trans(decay), 0.0), 1, keep_dims=True))
    y = fade * tl.dot(C.to(tl.float32), tl.trans(state), input_precision="tf32x3")
    y += tl.dot(mixing, added, input_precision="tf32x3") + skip * x
    if Z is not None:
        z = load_float(Z + token * strides[4] + head * z_head_stride + p[None, :], rows)
        y *= z * tl.sigmoid(z)
    tl.store(Y + token * H * P + row[None, :], y, rows)
    update = update_parts(pending, token, group, row[None, :], n[None, :], H * P, G, N)
    tl.store(update[0], decay, rows)
    tl.store(update[1], added, rows)
    if (tl.program_id(0) == 0) & (head % (H // G) == 0):
        tl.store(update[2], B, columns)


def ssd_drafts(
    x: Tensor, dt: Tensor, dt_bias: Tensor, B: Tensor, C: Tensor, A_log: Tensor, D: Tensor, slots: Slots,
    z: Tensor | None, dt_limit: tuple[float, float],
) -> Tensor:  # fmt: skip
    """The arguments have the shapes that `ssd_dense` takes."""
    assert slots.decodes is not None and slots.drafts is not None
    y, (pending, width) = x.new_empty(x.shape), slots.drafts
    (heads, head_dim), (groups, size) = x.shape[2:], B.shape[2:]
    block = min(ROWS, max(16, power_of_two(head_dim)))
    strides = tuple(0 if t is None else t.stride(1) for t in (x, dt, B, C, z))
    launch(
        _ssd_drafts, (ceil_div(head_dim, block), heads, len(slots.decodes) // width), x, z, dt, dt_bias, B, C, A_log, D,
        slots.table, pending, slots.decodes, y, strides, 0 if z is None else z.stride(2), width, float(dt_limit[0]),
        min(dt_limit[1], 3e38), H=heads, P=head_dim, G=groups, N=size, SIZE=max(16, power_of_two(size)), BLOCK=block,
        NARROW=slots.narrow, num_warps=WARPS, overlap=True,
    )  # fmt: skip
    return y
