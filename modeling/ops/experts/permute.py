"""Sorts the (token, choice) slots by expert, and sums each token's rows again after the experts' products."""

import torch
from torch import Tensor

from ..autograd import Context, once_differentiable
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

SORT_BLOCK, SORT_WARPS = 2048, 8
BLOCK, WARPS = 1024, 4


@triton.jit(do_not_specialize=["slots"])
def _sort_slots(
    CHOSEN: tl.tensor, TOKENS: tl.tensor, PLACES: tl.tensor, ENDS: tl.tensor, slots: int, top_k: int,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A stable counting sort, with one program for each expert."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        earlier += (tl.load(CHOSEN + slot, slot < slots, expert) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, slots, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        mine = tl.load(CHOSEN + slot, slot < slots, -1) == expert
        row = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(TOKENS + row, slot // top_k, mine)
        tl.store(PLACES + slot, row, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(ENDS + expert, end)


@triton.jit
def _combine(
    ROWS: tl.tensor, PLACES: tl.tensor, WEIGHTS: tl.tensor, OUT: tl.tensor, width: int, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(TOP_K):
        row = tl.load(PLACES + token * TOP_K + j).to(tl.int64)
        values = tl.load(ROWS + row * width + column, column < width, 0.0).to(tl.float32)
        if WEIGHTS is not None:
            values *= tl.load(WEIGHTS + token * TOP_K + j)
        total += values
    tl.store(OUT + token * width + column, total, column < width)


@triton.jit
def _combine_backward(
    GRAD: tl.tensor, ROWS: tl.tensor, PLACES: tl.tensor, WEIGHTS: tl.tensor, DROWS: tl.tensor, DWEIGHTS: tl.tensor,
    width: int, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0).to(tl.int64)
    row, weight = tl.load(PLACES + slot).to(tl.int64), tl.load(WEIGHTS + slot)
    dweight = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        grad = tl.load(GRAD + slot // TOP_K * width + column, column < width, 0.0).to(tl.float32)
        dweight += grad * tl.load(ROWS + row * width + column, column < width, 0.0).to(tl.float32)
        tl.store(DROWS + row * width + column, grad * weight, column < width)
    tl.store(DWEIGHTS + slot, tl.sum(dweight))


def sort_slots(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each sorted row's token, each slot's row, and each expert's end."""
    tokens, places, ends = (chosen.new_empty(n, dtype=torch.int32) for n in (chosen.numel(), chosen.shape, experts))
    launch(
        _sort_slots, (experts,), chosen.contiguous(), tokens, places, ends, chosen.numel(), chosen.shape[1],
        BLOCK=SORT_BLOCK, num_warps=SORT_WARPS, overlap=True,
    )  # fmt: skip
    return tokens, places, ends


def combined(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Sums each token's rows, times their routing weights if those are given."""
    (count, top_k), width = places.shape, rows.shape[1]
    out = rows.new_empty(count, width, dtype=dtype)
    launch(
        _combine, (count, ceil_div(width, BLOCK)), rows, places, weights, out, width, TOP_K=top_k, BLOCK=BLOCK,
        num_warps=WARPS, overlap=True,
    )  # fmt: skip
    return out


def combined_gradients(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the rows and weights of `combined`."""
    drows, dweights = torch.empty_like(rows), torch.empty_like(weights)
    launch(
        _combine_backward, (places.numel(),), grad.contiguous(), rows, places, weights, drows, dweights, rows.shape[1],
        TOP_K=places.shape[1], BLOCK=BLOCK, num_warps=WARPS,
    )  # fmt: skip
    return drows, dweights


class Spread(torch.autograd.Function):
    """Gathers x[tokens]. torch's backward would sum a token's rows by atomics, in their own dtype and in any order."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return combined(grad.contiguous(), ctx.saved_tensors[0], None, grad.dtype), None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, rows: Tensor, weights: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, weights, places)
        return combined(rows, places, weights, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, places = ctx.saved_tensors
        return *combined_gradients(grad, rows, places, weights), None, None
