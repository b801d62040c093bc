"""Experts on the GPU: sort the (token, choice) slots by expert, multiply by groups, and sum each token's rows."""

from typing import Protocol

import torch
from torch import Tensor

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, activate_gradients, halves
from ..activation.kernels import activated_with_slopes
from ..autograd import Context, once_differentiable
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div, needs_grad, without_autocast
from .grouped import grouped_activated, grouped_gemm, grouped_outer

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
    """A stable counting sort with one program an expert. TOKENS: each sorted row's token. PLACES: each slot's row."""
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


@triton.jit
def _middle_backward(
    PRE: tl.tensor, GRAD: tl.tensor, PLACES: tl.tensor, WEIGHTS: tl.tensor, DPRE: tl.tensor, DWEIGHTS: tl.tensor,
    WEIGHTED: tl.tensor, inner: int, beta: float, linear_beta: float, NAME: tl.constexpr, GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0)
    row, weight = tl.load(PLACES + slot).to(tl.int64), tl.load(WEIGHTS + slot)
    dweight = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, inner, BLOCK):
        column = first + tl.arange(0, BLOCK)
        inside, at = column < inner, row * inner * (2 if GATED else 1) + column
        grad = tl.load(GRAD + row * inner + column, inside, 0.0).to(tl.float32)
        x = tl.load(PRE + at, inside, 0.0).to(tl.float32)
        up = x
        if GATED:
            up = tl.load(PRE + at + inner, inside, 0.0).to(tl.float32)
        h, slope, up_slope = activated_with_slopes(x, up, NAME, GATED, beta, linear_beta)
        dweight += grad * h
        tl.store(DPRE + at, grad * weight * slope, inside)
        if GATED:
            tl.store(DPRE + at + inner, grad * weight * up_slope, inside)
        if WEIGHTED is not None:
            tl.store(WEIGHTED + row * inner + column, h * weight, inside)
    tl.store(DWEIGHTS + slot, tl.sum(dweight))


def sort_slots(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's token, each slot's row, and each expert's end."""
    tokens, places, ends = (chosen.new_empty(n, dtype=torch.int32) for n in (chosen.numel(), chosen.shape, experts))
    launch(
        _sort_slots, (experts,), chosen.contiguous(), tokens, places, ends, chosen.numel(), chosen.shape[1],
        BLOCK=SORT_BLOCK, num_warps=SORT_WARPS, overlap=True,
    )  # fmt: skip
    return tokens, places, ends


def experts_triton(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, activation: Activation, gated: bool,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """x, up and down share a dtype, and the result has `dtype`."""
    tokens, places, ends = sort_slots(chosen, len(up))
    weights, up, down = weights.float().contiguous(), up.contiguous(), down.contiguous()
    tensors = x, weights, up, down, tokens, places, ends
    if needs_grad(x, weights, up, down):
        return _Experts.apply(activation, gated, dtype, *tensors)
    if activation.name not in KERNEL_ACTIVATIONS:
        return _forward(activation, gated, dtype, *tensors)[0]
    middle = grouped_activated(x.contiguous(), tokens, up.mT, ends, activation, gated)
    return combined(grouped_gemm(middle, down.mT, ends), places, weights, dtype)


def _forward(activation: Activation, gated: bool, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the sorted rows before their activation."""
    x, weights, up, down, tokens, places, ends = tensors
    pre = grouped_gemm(x.index_select(0, tokens), up.mT, ends)
    rows = grouped_gemm(activate(*halves(pre, gated), activation).contiguous(), down.mT, ends)
    return combined(rows, places, weights, dtype), pre


def combined(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The sum of each token's rows, with their weights if there are any."""
    (count, top_k), width = places.shape, rows.shape[1]
    out = rows.new_empty(count, width, dtype=dtype)
    launch(
        _combine, (count, ceil_div(width, BLOCK)), rows, places, weights, out, width, TOP_K=top_k, BLOCK=BLOCK,
        num_warps=WARPS, overlap=True,
    )  # fmt: skip
    return out


def combined_gradients(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of `combined`, those of its rows and weights."""
    drows, dweights = torch.empty_like(rows), torch.empty_like(weights)
    launch(
        _combine_backward, (places.numel(),), grad.contiguous(), rows, places, weights, drows, dweights, rows.shape[1],
        TOP_K=places.shape[1], BLOCK=BLOCK, num_warps=WARPS,
    )  # fmt: skip
    return drows, dweights


def _middle_gradients(
    pre: Tensor, grad: Tensor, places: Tensor, weights: Tensor, activation: Activation, gated: bool, train_down: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """From the gradient of weights * activation(pre): those of pre and weights, and that product if `train_down`."""
    if activation.name in KERNEL_ACTIVATIONS:
        dpre, dweights = torch.empty_like(pre), torch.empty_like(weights)
        weighted = torch.empty_like(grad) if train_down else None
        launch(
            _middle_backward, (len(pre),), pre, grad, places, weights, dpre, dweights, weighted, grad.shape[1],
            **activation.kernel_arguments, GATED=gated, BLOCK=BLOCK, num_warps=WARPS,
        )  # fmt: skip
        return dpre, dweights, weighted
    by_row = weights.new_empty(places.numel(), 1).index_put_((places.flatten(),), weights.view(-1, 1))
    dx, dup, h = activate_gradients(grad * by_row, *halves(pre, gated), activation, with_output=True)
    assert h is not None
    dweights = (grad.float() * h).sum(1)[places]
    return dx if dup is None else torch.cat([dx, dup], 1), dweights, (h * by_row).to(h.dtype) if train_down else None


class _Context(Context, Protocol):
    activation: Activation
    gated: bool


class _Experts(torch.autograd.Function):
    """Saves only the rows before the activation. Routing weights commute with `down`, so backward needs no output."""

    @staticmethod
    def forward(ctx: _Context, activation: Activation, gated: bool, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        out, pre = _forward(activation, gated, dtype, *tensors)
        ctx.save_for_backward(*tensors, pre)
        ctx.activation, ctx.gated = activation, gated
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, up, down, tokens, places, ends, pre = ctx.saved_tensors
        train_x, _, train_up, train_down = ctx.needs_input_grad[3:7]
        with without_autocast(x):
            grad = grad.to(x.dtype).index_select(0, tokens)
            dpre, dweights, weighted = _middle_gradients(
                pre, grouped_gemm(grad, down, ends), places, weights, ctx.activation, ctx.gated, train_down
            )
            ddown = None if weighted is None else grouped_outer(grad, weighted, ends)
            del grad, weighted
            dx = combined(grouped_gemm(dpre, up, ends), places, None, x.dtype) if train_x else None
            dup = grouped_outer(dpre, x.index_select(0, tokens), ends) if train_up else None
        return None, None, None, dx, dweights, dup, ddown, None, None, None
