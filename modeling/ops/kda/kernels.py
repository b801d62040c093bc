"""KDA token by token, forward only. A warp keeps a few value columns of one head's state in its registers."""

import torch
from torch import Tensor

from ..launch import launch
from ..numerics import as_rows, ceil_div, power_of_two
from ..recurrence_triton import softplus
from ..segments import Segments

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

VALUE_BLOCK, WARPS, STAGES = 8, 1, 3


@triton.jit(do_not_specialize=["time", "beta_stride", "has_state", "has_lengths", "has_documents", "keep_state"])
def _kda_recurrent(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, GATE: tl.tensor, BETA: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor,
    LENGTHS: tl.tensor, DOCUMENTS: tl.tensor, STATE: tl.tensor, FINAL: tl.tensor, OUT: tl.tensor, q_stride: int,
    k_stride: int, v_stride: int, gate_stride: int, beta_stride: int, time: int, heads: int, size: int, scale: float,
    lower_bound: float, has_state: int, has_lengths: int, has_documents: int, keep_state: int, BOUNDED: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(size, VALUES)
    row, head = (tl.program_id(0) // blocks // heads).to(tl.int64), tl.program_id(0) // blocks % heads
    key = tl.arange(0, KEYS)
    value = tl.program_id(0) % blocks * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < size, value < size
    # Hiding that values are adjacent keeps the keys across the warp's threads, where their decays are computed once.
    cell = tl.max_contiguous(((row * heads + head) * size + key[None, :]) * size + value[:, None], [1, 1])
    is_cell = is_key[None, :] & is_value[:, None]
    state = tl.load(STATE + cell, is_cell & (has_state != 0), 0.0)
    key, value = key + head * size, value + head * size
    A = tl.exp(tl.load(A_LOG + head).to(tl.float32))
    dt_bias = tl.load(DT_BIAS + key, is_key, 0.0).to(tl.float32)
    length = tl.load(LENGTHS + row, has_lengths != 0, time)
    document = 0
    for t in tl.range(time, num_stages=STAGES):
        token = row * time + t
        q = tl.load(Q + token * q_stride + key, is_key, 0.0).to(tl.float32)
        k = tl.load(K + token * k_stride + key, is_key, 0.0).to(tl.float32)
        a = tl.load(GATE + token * gate_stride + key, is_key, 0.0).to(tl.float32) + dt_bias
        v = tl.load(V + token * v_stride + value, is_value, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(BETA + token * beta_stride + head).to(tl.float32))
        previous, document = document, tl.load(DOCUMENTS + token, has_documents != 0, 0)
        decay = tl.exp(lower_bound * tl.sigmoid(A * a) if BOUNDED else -A * softplus(a))
        k = (k * tl.rsqrt(tl.sum(k * k) + 1e-6))[None, :]
        decayed = state * tl.where(document == previous, decay, 0.0)[None, :]
        written = beta * (v - tl.sum(decayed * k, 1))
        state = tl.where(t < length, decayed + written[:, None] * k, state)
        o = tl.sum(state * q[None, :], 1) * (tl.rsqrt(tl.sum(q * q) + 1e-6) * scale)
        tl.store(OUT + token * heads * size + value, o, is_value)
    tl.store(FINAL + cell, state, is_cell & (keep_state != 0))


def kda_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    segments: Segments,
    state: Tensor | None,
    lower_bound: float | None,
    keep_state: bool,
) -> tuple[Tensor, Tensor | None]:
    rows, time, heads, size = q.shape
    out, final = v.new_empty(v.shape), v.new_empty((rows, heads, size, size) if keep_state else 1, dtype=torch.float32)
    inputs = [as_rows(t.flatten(2)) for t in (q, k, v, gate, beta)]
    # An absent tensor is a flag and a pointer that is never followed, so that all calls share one compiled kernel.
    marks = [
        final.view(torch.int32) if t is None else t.int().contiguous() for t in (segments.lengths, segments.documents)
    ]
    flags = [int(t is not None) for t in (state, segments.lengths, segments.documents)]
    launch(
        _kda_recurrent, (rows * heads * ceil_div(size, VALUE_BLOCK),), *inputs, A_log.contiguous(),
        dt_bias.contiguous(), *marks, final if state is None else state.float().contiguous(), final, out, *(t.stride(0)
        for t in inputs), time, heads, size, size**-0.5, float(lower_bound or 0.0), *flags, int(keep_state),
        BOUNDED=lower_bound is not None, KEYS=power_of_two(size), VALUES=VALUE_BLOCK, STAGES=STAGES, num_warps=WARPS,
    )  # fmt: skip
    return out, final if keep_state else None
