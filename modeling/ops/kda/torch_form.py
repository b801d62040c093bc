"""KDA in chunks, on any device. Decays are only ever multiplied, so none overflows or cancels, however strong."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..autograd import Context
from ..numerics import at_least_float32, needs_grad, power_of_two, without_autocast
from ..recurrence import wide_dtype
from ..segments import Segments

CHUNK = 32
# Values of q in one slab of chunks: a slab stays in a CPU's cache, and backward recomputes one at a time.
CPU_SLAB, GPU_SLAB = 2**18, 2**23
Masks = tuple[Tensor | None, Tensor | None]  # the real tokens, and the documents' starts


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
    rows, time, heads, size = q.shape
    dtype = wide_dtype(q)
    training = needs_grad(q, k, v, gate, beta, A_log, dt_bias, state)
    state = q.new_zeros(rows, heads, size, size, dtype=dtype) if state is None else state.to(dtype)
    # At least half as many tokens as channels, or the states kept for backward would outweigh the inputs.
    span = max((CPU_SLAB if q.is_cpu else GPU_SLAB) // (rows * heads * size), size // 2)
    span = max(span // CHUNK, 1) * CHUNK
    masks = segments.real, None if segments.documents is None else segments.starts
    if time <= span:
        return _slab(state, (q, k, v, gate, beta, A_log, dt_bias), masks, lower_bound)
    return _Slabs.apply(span, lower_bound, training, *masks, state, A_log, dt_bias, q, k, v, gate, beta)


def _cut(tensors: Sequence[Tensor], start: int, span: int) -> list[Tensor]:
    return [t[:, start : start + span] for t in tensors]


def _cut_masks(masks: Masks, start: int, span: int) -> Masks:
    real, starts = (None if mask is None else mask[:, start : start + span] for mask in masks)
    return real, starts


class _Context(Context, Protocol):
    span: int
    lower_bound: float | None


class _Slabs(torch.autograd.Function):
    """Keeps only the state that enters each slab. Backward runs the slabs again, last first."""

    @staticmethod
    def forward(
        ctx: _Context,
        span: int,
        lower_bound: float | None,
        training: bool,
        real: Tensor | None,
        starts: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        state, A_log, dt_bias, *inputs = tensors
        out, slabs = inputs[2].new_empty(inputs[2].shape), range(0, inputs[2].shape[1], span)
        entering = state.new_empty(len(slabs) * training, *state.shape)
        for i, start in enumerate(slabs):
            if training:
                entering[i] = state
            out[:, start : start + span], state = _slab(
                state,
                (*_cut(inputs, start, span), A_log, dt_bias),
                _cut_masks((real, starts), start, span),
                lower_bound,
            )
        ctx.save_for_backward(real, starts, entering, A_log, dt_bias, *inputs)
        ctx.span, ctx.lower_bound = span, lower_bound
        return out, state.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _Context, dout: Tensor, dstate: Tensor) -> tuple[Tensor | None, ...]:
        real, starts, entering, A_log, dt_bias, *inputs = ctx.saved_tensors
        A_log, dt_bias, span = at_least_float32(A_log), at_least_float32(dt_bias), ctx.span
        dinputs, dA_log, ddt_bias = (
            [t.new_empty(t.shape) for t in inputs],
            torch.zeros_like(A_log),
            torch.zeros_like(dt_bias),
        )
        for i in reversed(range(len(entering))):
            leaves = [t.detach().requires_grad_() for t in (entering[i], *_cut(inputs, i * span, span), A_log, dt_bias)]
            with torch.enable_grad(), without_autocast(dout):
                outputs = _slab(leaves[0], leaves[1:], _cut_masks((real, starts), i * span, span), ctx.lower_bound)
                dstate, *parts, dA, dbias = torch.autograd.grad(
                    outputs, leaves, (*_cut([dout], i * span, span), dstate)
                )
            dA_log, ddt_bias = dA_log + dA, ddt_bias + dbias
            for target, part in zip(_cut(dinputs, i * span, span), parts):
                target.copy_(part)
        return None, None, None, None, None, dstate, dA_log, ddt_bias, *dinputs


def _slab(state: Tensor, inputs: Sequence[Tensor], masks: Masks, lower_bound: float | None) -> tuple[Tensor, Tensor]:
    q, k, v, gate, beta, A_log, dt_bias = inputs
    rows, time, heads, _ = q.shape
    chunk = min(CHUNK, power_of_two(time))

    def chunked(x: Tensor, fill: float = 0.0) -> Tensor:
        """(chunks, rows * heads, chunk, channels)"""
        if time % chunk:
            x = F.pad(x, (0, 0, 0, 0, 0, -time % chunk), value=fill)
        return x.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4).contiguous().flatten(1, 2)

    with without_autocast(state):
        q, k, v, decay, beta = kda_inputs(q, k, v, gate, beta, A_log, dt_bias, *masks, lower_bound)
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
    return torch.cat(outputs, dim=1)[:, :time].to(inputs[2].dtype), state.unflatten(0, (rows, heads))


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
