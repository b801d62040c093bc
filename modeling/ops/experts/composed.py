"""Experts from their sides, each a grouped product with a backward pass of its own."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, halves
from ..autograd import Context, once_differentiable
from ..linear.dequantise_triton import dequantise_triton
from ..numerics import needs_grad, without_autocast
from .grouped import grouped_gemm, grouped_outer
from .kernels import combined, combined_gradients, sort_slots
from .pointer_table import table_gemm
from .sides import Side, Stack


def composed_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, sides: Sequence[Side], activation: Activation, dtype: torch.dtype
) -> Tensor:
    *ups, down = sides
    stack = down.weights
    count, inner = (stack.size, stack.first.K) if isinstance(stack, Stack) else stack.shape[::2]
    tokens, places, ends = sort_slots(chosen, count)
    bare = [up.weights for up in ups if isinstance(up.weights, Stack) and up.factors is None]
    alike = len(bare) == len(ups) and len({stack.first.kind for stack in bare}) == 1
    if alike and activation.name in KERNEL_ACTIVATIONS and not needs_grad(x):
        middle = table_gemm(x, bare, ends, tokens, activation)
    else:
        rows = _Spread.apply(x, tokens, places)
        wide = [_side_product(rows, up, ends) for up in ups]
        gate, up = halves(wide[0], wide[0].shape[1] > inner) if len(wide) == 1 else wide
        middle = activate(gate, up, activation).contiguous()
    return _Combine.apply(_side_product(middle, down, ends), weights, places, dtype)


def _side_product(x: Tensor, side: Side, ends: Tensor) -> Tensor:
    y = _product(x, side.weights, ends)
    if side.factors is None:
        return y
    low = _product(F.dropout(x, side.dropout) if side.dropout else x, side.factors[0], ends)
    return y.add_(_product(low, side.factors[1], ends), alpha=side.scale)


def _product(x: Tensor, weights: Stack | Tensor, ends: Tensor) -> Tensor:
    if isinstance(weights, Stack):
        return _StackProduct.apply(x, weights, ends)
    return _TensorProduct.apply(x, weights.to(x.dtype).contiguous(), ends)


class _StackContext(Context, Protocol):
    stack: Stack


class _StackProduct(torch.autograd.Function):
    """The backward pass dequantises one side at a time, so that no full-size weight is kept."""

    @staticmethod
    def forward(ctx: _StackContext, x: Tensor, stack: Stack, ends: Tensor) -> Tensor:
        ctx.stack = stack
        ctx.save_for_backward(ends)
        return table_gemm(x, [stack], ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: _StackContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights = dequantise_triton(ctx.stack.first, grad.dtype, ctx.stack.table())
        with without_autocast(grad):
            return grouped_gemm(grad.contiguous(), weights, ctx.saved_tensors[0]), None, None


class _TensorProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights, ends)
        return grouped_gemm(x, weights.mT, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, ends), grad = ctx.saved_tensors, grad.contiguous()
        with without_autocast(grad):
            dx = grouped_gemm(grad, weights, ends) if ctx.needs_input_grad[0] else None
            return dx, grouped_outer(grad, x, ends) if ctx.needs_input_grad[1] else None, None


class _Spread(torch.autograd.Function):
    """x[tokens]. torch's backward would sum a token's rows by atomics, in their own precision and in any order."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return combined(grad.contiguous(), ctx.saved_tensors[0], None, grad.dtype), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, rows: Tensor, weights: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, weights, places)
        return combined(rows, places, weights, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, places = ctx.saved_tensors
        return *combined_gradients(grad, rows, places, weights), None, None
