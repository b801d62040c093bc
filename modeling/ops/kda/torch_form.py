"""KDA in chunks, on any device. Decays are only ever multiplied, so none overflows or cancels, however strong."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import at_least_float32, power_of_two
from ..recomputed import in_spans
from ..recurrence import wide_dtype
from ..segments import Segments

CHUNK = 32
# Values of q in one slab of chunks: a slab stays in a CPU's cache, and backward recomputes one at a time.
CPU_SLAB, GPU_SLAB = 2**18, 2**23


def kda_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    real: Tensor | None,
    starts: Tensor | None,
    lower_bound: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The recurrence's q, k, v, decay and beta. Padding leaves the state alone, and a document's start wipes it."""
    q, k, v, gate, beta = (at_least_float32(t) for t in (q, k, v, gate, beta))
    q = q * (torch.rsqrt((q * q).sum(-1, keepdim=True) + 1e-6) * q.shape[-1] ** -0.5)
    k = k * torch.rsqrt((k * k).sum(-1, keepdim=True) + 1e-6)
    a, A = gate + dt_bias.view(q.shape[-2:]), at_least_float32(A_log).exp()[:, None]
    decay = (-A * F.softplus(a) if lower_bound is None else lower_bound * torch.sigmoid(A * a)).exp()
    beta = beta.sigmoid()
    if starts is not None:
        decay = decay.masked_fill(starts[..., None, None], 0.0)
    if real is not None:
        decay, beta = decay.masked_fill(~real[..., None, None], 1.0), beta.masked_fill(~real[..., None], 0.0)
    return q, k, v, decay, beta


@torch.compiler.disable
def kda_torch(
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
) -> tuple[Tensor, Tensor]:
    rows, _, heads, size = q.shape
    dtype = wide_dtype(q)
    state = q.new_zeros(rows, heads, size, size, dtype=dtype) if state is None else state.to(dtype)
    # At least half as many tokens as channels, or the states kept for backward would outweigh the inputs.
    span = max((CPU_SLAB if q.is_cpu else GPU_SLAB) // (rows * heads * size), size // 2)
    span = max(span // CHUNK, 1) * CHUNK
    masks = segments.real, None if segments.documents is None else segments.starts
    return in_spans(partial(_slab, lower_bound), span, state, (q, k, v, gate, beta, *masks), (A_log, dt_bias))


def _slab(
    lower_bound: float | None, state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor,
    real: Tensor | None, starts: Tensor | None, A_log: Tensor, dt_bias: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, time, heads, _ = q.shape
    chunk, dtype = min(CHUNK, power_of_two(time)), v.dtype

    def chunked(x: Tensor, fill: float = 0.0) -> Tensor:
        """(chunks, rows * heads, chunk, channels)"""
        if time % chunk:
            x = F.pad(x, (0, 0, 0, 0, 0, -time % chunk), value=fill)
        return x.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4).contiguous().flatten(1, 2)

    q, k, v, decay, beta = kda_inputs(q, k, v, gate, beta, A_log, dt_bias, real, starts, lower_bound)
    q, k, v, decay, beta = chunked(q), chunked(k), chunked(v), chunked(decay, 1.0), chunked(beta[..., None])
    qk, kk, since_start, until_end = _within_chunks(q, k, decay)
    identity = torch.eye(chunk, dtype=q.dtype, device=q.device)
    solve = torch.linalg.solve_triangular(beta * kk, identity, upper=False, unitriangular=True) * beta.mT
    parts = (q * since_start, k * since_start, k * until_end, v, qk, solve, since_start[..., -1, :, None])
    state, outputs = state.flatten(0, 1), []
    for q_in, k_in, k_out, v_c, qk_c, solve_c, total in zip(*(t.unbind() for t in parts)):
        written = solve_c @ torch.baddbmm(v_c, k_in, state, alpha=-1)
        outputs.append((q_in @ state).baddbmm_(qk_c, written).unflatten(0, (rows, heads)).transpose(1, 2))
        state = (state * total).baddbmm_(k_out.mT, written)
    return torch.cat(outputs, dim=1)[:, :time].to(dtype), state.unflatten(0, (rows, heads))


def _within_chunks(q: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The decayed products q_t . k_s (s <= t) and k_t . k_s (s < t), and each token's decay from and to the edges.

    Blocks of tokens merge in pairs. The decay from a left token to a right one is the left's `until_end` times the
    right's `since_start`, so one matrix product gives all the new pairs.
    """
    batch, chunk, size = q.shape[:2], q.shape[2], q.shape[3]
    negligible = torch.finfo(q.dtype).tiny ** 0.35  # products of two stay clear of denormals, which are slow
    since_start, until_end = F.threshold(decay, negligible, 0.0), torch.ones_like(decay)
    products = F.pad((q * k).sum(-1).view(-1, 1, 1, 1), (0, 0, 0, 0, 0, 1))  # (blocks, q or k, t, s)
    block = 1
    while block < chunk:
        (_, q_right), (k_left, k_right), (since_left, since_right), (until_left, until_right) = (
            t.view(-1, 2, block, size).unbind(1) for t in (q, k, since_start, until_end)
        )
        earlier = (k_left * until_left).mT
        across = torch.stack([(x * since_right) @ earlier for x in (q_right, k_right)], dim=1)
        left, right = products.view(-1, 2, 2, block, block).unbind(1)
        products = torch.cat([F.pad(left, (0, block)), torch.cat([across, right], dim=-1)], dim=-2)
        until_end = torch.cat([F.threshold(until_left * since_right[:, -1:], negligible, 0.0), until_right], dim=1)
        since_start = torch.cat([since_left, F.threshold(since_right * since_left[:, -1:], negligible, 0.0)], dim=1)
        block *= 2
    qk, kk = products.view(*batch, 2, chunk, chunk).unbind(2)
    return qk, kk, since_start.view(q.shape), until_end.view(q.shape)
