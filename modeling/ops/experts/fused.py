"""Experts whose weights are dense stacks without an adapter. All their products are one autograd node."""

from typing import Protocol

import torch
from torch import Tensor

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, activate_gradients, halves
from ..activation.kernels import activated_with_slopes
from ..autograd import Context, once_differentiable
from ..launch import launch
from ..numerics import needs_grad, without_autocast
from .grouped import grouped_activated, grouped_gemm, grouped_outer
from .permute import BLOCK, WARPS, combined, sort_slots

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error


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


def fused_experts(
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
    """Returns the result, and the sorted rows before their activation."""
    x, weights, up, down, tokens, places, ends = tensors
    pre = grouped_gemm(x.index_select(0, tokens), up.mT, ends)
    rows = grouped_gemm(activate(*halves(pre, gated), activation).contiguous(), down.mT, ends)
    return combined(rows, places, weights, dtype), pre


def _middle_gradients(
    pre: Tensor, grad: Tensor, places: Tensor, weights: Tensor, activation: Activation, gated: bool, train_down: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Differentiates weights * activation(pre) by pre and weights. With `train_down` it also returns that product."""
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
