"""The Triton kernel of `route`, for inference. A warp takes one token."""

import torch
from torch import Tensor

from ..launch import await_inputs, launch, let_next_start
from ..linear.step import goes_row_by_row, linear_step
from ..numerics import ceil_div, power_of_two
from ..weights import Weight
from .entry import Routing, router_logits

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

MANY_TOKENS = 512  # fewer need small tiles to occupy the GPU, and those are slow for a float32 weight
FEW_TILE = {"M": 16, "N": 16, "K": 256, "num_warps": 2, "num_stages": 3}
MANY_TILE = {"M": 64, "N": 64, "K": 64, "num_warps": 4, "num_stages": 3}


@triton.jit(do_not_specialize=["tokens"])
def _wide_logits(
    X: tl.tensor, W: tl.tensor, LOGITS: tl.tensor, tokens: int, experts: int, depth: int, M: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """float32 products of 16-bit inputs. Three TF32 products keep 22 bits of a float32 weight."""
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None]
    expert, term = tl.program_id(1) * N + tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for first in range(0, depth, K):
        inside = term < depth - first
        x = tl.load(X + row * depth + first + term[None, :], (row < tokens) & inside[None, :], 0.0)
        w = tl.load(W + expert * depth + first + term[:, None], (expert < experts) & inside[:, None], 0.0)
        total += tl.dot(x.to(w.dtype), w, input_precision="tf32x3")
    tl.store(LOGITS + row * experts + expert, total, (row < tokens) & (expert < experts))


@triton.jit
def _route(
    LOGITS: tl.tensor, BIAS: tl.tensor, CHOSEN: tl.tensor, WEIGHTS: tl.tensor, experts: int, scale: float,
    TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr, SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    row, expert, slot = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, SLOTS)
    bias = tl.zeros((EXPERTS,), tl.float32)
    if BIAS is not None:
        bias = tl.load(BIAS + expert, expert < experts, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    logits = tl.load(LOGITS + row * experts + expert, expert < experts, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits, 0))
        scores /= tl.sum(scores, 0)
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


def route_triton(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts, top_k = x.shape[:-1], len(weight), routing.top_k
    many = tokens.numel() >= MANY_TOKENS
    narrow = x.itemsize == 2 and (weight.dtype == x.dtype or (weight.dtype == torch.float32 and many))
    if goes_row_by_row(x, [weight]):
        (logits,) = linear_step(x, [Weight(weight.contiguous(), None)], torch.float32 if routing.corrected else x.dtype)
    elif routing.corrected and narrow:
        logits = x.new_empty(*tokens, experts, dtype=torch.float32)
        tile = MANY_TILE if many else FEW_TILE
        grid = ceil_div(tokens.numel(), tile["M"]), ceil_div(experts, tile["N"])
        arguments = x.contiguous(), weight.contiguous(), logits, tokens.numel(), experts, x.shape[-1]
        launch(_wide_logits, grid, *arguments, **tile, overlap=True)
    else:
        logits = router_logits(x, weight, routing)
    chosen, weights = (x.new_empty(*tokens, top_k, dtype=kind) for kind in (torch.long, torch.float32))
    launch(
        _route, (tokens.numel(),), logits, bias, chosen, weights, experts, float(routing.scale), TOP_K=top_k,
        SIGMOID=routing.sigmoid, RENORMALISE=routing.renormalise, SLOTS=power_of_two(top_k),
        EXPERTS=power_of_two(experts), num_warps=1, overlap=True,
    )  # fmt: skip
    return chosen, weights, logits
