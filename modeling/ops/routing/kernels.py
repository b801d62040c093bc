"""The Triton kernels of `route`. A warp takes one token."""

from typing import Protocol

import torch
from torch import Tensor

from ..autograd import Context, once_differentiable, weight_gradient
from ..launch import launch, pdl_launch, pdl_wait
from ..linear.split_k import sum_of_splits
from ..linear.step import goes_row_by_row, linear_step
from ..linear.weight import dense_weight
from ..numerics import as_rows, cast, ceil_div, needs_grad, power_of_two, without_autocast
from .torch_form import Routing, router_logits

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

MANY_TOKENS = 512  # fewer occupy the GPU only with small tiles, and with each sum divided into parts
MOST_PARTS = 8
FEW_TILE = {"M": 16, "N": 16, "BLOCK_K": 128, "num_warps": 2, "num_stages": 3}
MANY_TILE = {"M": 64, "N": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}


@triton.jit(do_not_specialize=["tokens"])
def _wide_logits(
    X: tl.tensor, W: tl.tensor, LOGITS: tl.tensor, tokens: int, experts: int, K: int, span: int, M: tl.constexpr,
    N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """float32 products of 16-bit inputs, in parts of `span` terms. Three TF32 products keep 22 bits of a weight."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None]
    expert, term = tl.program_id(1) * N + tl.arange(0, N)[None, :], tl.arange(0, BLOCK_K)
    total, part = tl.zeros((M, N), tl.float32), tl.program_id(2)
    for first in range(part * span, tl.minimum(part * span + span, K), BLOCK_K):
        first = tl.multiple_of(first, BLOCK_K)
        inside = term < K - first
        x = tl.load(X + row * K + first + term[None, :], (row < tokens) & inside[None, :], 0.0)
        w = tl.load(W + expert * K + first + term[:, None], (expert < experts) & inside[:, None], 0.0)
        total += tl.dot(x.to(w.dtype), w, input_precision="tf32x3")
    tl.store(LOGITS + (row * tl.num_programs(2) + part) * experts + expert, total, (row < tokens) & (expert < experts))


@triton.jit
def _scores(logits: tl.tensor, exists: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    values = tl.where(exists, logits.to(tl.float32), -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(values)
    else:
        scores = tl.exp(values - tl.max(values, 0))
        scores /= tl.sum(scores, 0)
    return scores


@triton.jit
def _route(
    PARTS: tl.tensor, LOGITS: tl.tensor, BIAS: tl.tensor, CHOSEN: tl.tensor, WEIGHTS: tl.tensor, experts: int,
    scale: float, parts: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr,
    SLOTS: tl.constexpr, EXPERTS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """If a token's logits come in several parts, it stores their sum too."""
    pdl_launch(OVERLAP)
    row, expert, slot = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, SLOTS)
    bias = tl.zeros((EXPERTS,), tl.float32)
    if BIAS is not None:
        bias = tl.load(BIAS + expert, expert < experts, 0.0).to(tl.float32)
    pdl_wait(OVERLAP)
    logits = sum_of_splits(PARTS + row * parts * experts + expert, expert < experts, experts, parts)
    if parts > 1:
        tl.store(LOGITS + row * experts + expert, logits, expert < experts)
    scores = _scores(logits, expert < experts, SIGMOID)
    merit = tl.where(expert < experts, scores + bias, -float("inf"))
    chosen, weights = tl.zeros((SLOTS,), tl.int32), tl.zeros((SLOTS,), tl.float32)
    for turn in range(TOP_K):
        # The minimum keeps the index inside the weights even if the scores are NaN.
        best = tl.minimum(tl.min(tl.where(merit == tl.max(merit, 0), expert, EXPERTS), 0), experts - 1)
        chosen = tl.where(slot == turn, best, chosen)
        weights = tl.where(slot == turn, tl.sum(tl.where(expert == best, scores, 0.0), 0), weights)
        merit = tl.where(expert == best, -float("inf"), merit)
    if RENORMALISE:
        weights /= tl.sum(weights, 0) + 1e-20
    tl.store(CHOSEN + row * TOP_K + slot, chosen, slot < TOP_K)
    tl.store(WEIGHTS + row * TOP_K + slot, weights * scale, slot < TOP_K)


@triton.jit
def _route_backward(
    LOGITS: tl.tensor, CHOSEN: tl.tensor, DWEIGHTS: tl.tensor, DLOGITS: tl.tensor, OUT: tl.tensor, experts: int,
    scale: float, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr, EXPERTS: tl.constexpr,
) -> None:  # fmt: skip
    """OUT gets the logits' whole gradient: what the weights give them, and DLOGITS."""
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    at, exists = row * experts + expert, expert < experts
    scores = _scores(tl.load(LOGITS + at, exists, 0.0), exists, SIGMOID)
    taken, grad = tl.zeros((EXPERTS,), tl.float32), tl.zeros((EXPERTS,), tl.float32)
    for turn in range(TOP_K):
        is_chosen = expert == tl.load(CHOSEN + row * TOP_K + turn)
        taken = tl.where(is_chosen, 1.0, taken)
        grad = tl.where(is_chosen, tl.load(DWEIGHTS + row * TOP_K + turn) * scale, grad)
    if RENORMALISE:
        total = tl.sum(scores * taken, 0) + 1e-20
        grad = taken * (grad - tl.sum(grad * (scores / total), 0)) / total
    grad = grad * scores * (1 - scores) if SIGMOID else (grad - tl.sum(grad * scores, 0)) * scores
    if DLOGITS is not None:
        grad += tl.load(DLOGITS + at, exists, 0.0).to(tl.float32)
    tl.store(OUT + at, grad, exists)


def route_triton(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    return (_Route.apply if needs_grad(x, weight) else _forward)(x, weight, bias, routing)


def _settings(routing: Routing, experts: int) -> dict[str, float]:
    return {
        "scale": float(routing.scale),
        "TOP_K": routing.top_k,
        "SIGMOID": routing.sigmoid,
        "RENORMALISE": routing.renormalise,
        "EXPERTS": power_of_two(experts),
        "num_warps": 1,
    }


def _logits_in_parts(x: Tensor, weight: Tensor) -> Tensor:
    """Returns for each token the parts of its logits, end to end."""
    tokens, (experts, K) = x.shape[:-1].numel(), weight.shape
    tile, most = (MANY_TILE, 1) if tokens >= MANY_TOKENS else (FEW_TILE, MOST_PARTS)
    span = ceil_div(K, most * tile["BLOCK_K"]) * tile["BLOCK_K"]
    grid = ceil_div(tokens, tile["M"]), ceil_div(experts, tile["N"]), ceil_div(K, span)
    parts = x.new_empty(*x.shape[:-1], grid[2] * experts, dtype=torch.float32)
    launch(
        _wide_logits, grid, x.contiguous(), weight.contiguous(), parts, tokens, experts, K, span, **tile, overlap=True
    )
    return parts


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts, top_k = x.shape[:-1], len(weight), routing.top_k
    if goes_row_by_row(x, [weight]):
        (parts,) = linear_step(x, [dense_weight(weight.contiguous())], torch.float32 if routing.corrected else x.dtype)
    elif routing.corrected and x.itemsize == 2 and weight.dtype in (x.dtype, torch.float32):
        parts = _logits_in_parts(x, weight)
    else:
        parts = router_logits(x, weight, routing)
    logits = parts if parts.shape[-1] == experts else parts.new_empty(*tokens, experts)
    chosen, weights = (x.new_empty(*tokens, top_k, dtype=kind) for kind in (torch.long, torch.float32))
    launch(
        _route, (tokens.numel(),), parts, logits, bias, chosen, weights, experts, parts=parts.shape[-1] // experts,
        SLOTS=power_of_two(top_k), **_settings(routing, experts), overlap=True,
    )  # fmt: skip
    return chosen, weights, logits


class _Context(Context, Protocol):
    routing: Routing
    dtype: torch.dtype


class _Route(torch.autograd.Function):
    """Only the choice needs float32 logits. Their gradient is rounded to x's dtype, like that of any projection."""

    @staticmethod
    def forward(
        ctx: _Context, x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        chosen, weights, logits = _forward(x, weight, bias, routing)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, chosen, logits)
        ctx.routing, ctx.dtype = routing, x.dtype
        ctx.set_materialize_grads(False)
        return chosen, weights, logits

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, _: None, dweights: Tensor | None, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, chosen, logits = ctx.saved_tensors
        dweights = torch.zeros_like(chosen, dtype=torch.float32) if dweights is None else dweights.contiguous()
        grad, experts = logits.new_empty(*logits.shape, dtype=ctx.dtype), len(weight)
        launch(
            _route_backward, (grad.numel() // experts,), logits, chosen, dweights,
            None if dlogits is None else dlogits.contiguous(), grad, experts, **_settings(ctx.routing, experts),
        )  # fmt: skip
        with without_autocast(grad):
            dx = grad @ cast(weight, grad.dtype) if ctx.needs_input_grad[0] else None
            dweight = None if x is None else weight_gradient(as_rows(grad), as_rows(x), 1.0, weight.dtype)
        return dx, dweight, None, None
