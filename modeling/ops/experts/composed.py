"""Quantised, separate or adapted experts. Each of their stacks is a grouped product with a backward pass of its own."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, halves
from ..autograd import Context, once_differentiable
from ..linear.dequantise_triton import dequantise_triton
from ..linear.rounding import may_round, rounded
from ..linear.weight import Weight
from ..numerics import needs_grad, without_autocast
from .grouped import grouped_gemm, grouped_outer
from .permute import Combine, Spread, sort_slots
from .pointer_table import can_write_in_order, table_gemm


def composed_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, stacks: Sequence[Weight], activation: Activation, dtype: torch.dtype
) -> Tensor:
    """x may have leading axes, since a view of it would lose what the norm has rounded."""
    *ups, down = stacks
    tokens, places, ends = sort_slots(chosen, down.experts)
    rounding, rows = may_round(x), x.flatten(0, -2).contiguous()
    alike = all(up.table and not up.lora for up in ups) and len({up.kind for up in ups}) == 1
    if not alike or activation.name not in KERNEL_ACTIVATIONS or needs_grad(x):
        rows = Spread.apply(rows, tokens, places)
        wide = [stack_product(rows, up, ends, rounding) for up in ups]
        gate, up = halves(wide[0], ups[0].N > down.K) if len(wide) == 1 else wide
        outputs = stack_product(activate(gate, up, activation).contiguous(), down, ends, rounding)
    elif not (rounding and (ups[0].rounds or down.rounds)) and can_write_in_order(rows, len(tokens), ups[0], down):
        middle = table_gemm(rows, ups, ends, tokens, activation, ordered_for=down)
        outputs = table_gemm(middle, [down], ends, in_order=True)
    else:
        middle = table_gemm(rounded(x) if rounding and ups[0].rounds else rows, ups, ends, tokens, activation)
        outputs = stack_product(middle, down, ends, rounding)
    return Combine.apply(outputs, weights, places, dtype)


def stack_product(x: Tensor, stack: Weight, ends: Tensor, rounding: bool = False) -> Tensor:
    if rounding and stack.rounds:
        y = table_gemm(rounded(x), [stack], ends)
    elif stack.table:
        y = _TableProduct.apply(x, stack, ends)
    else:
        y = _TensorProduct.apply(x, stack.data.to(x.dtype).contiguous(), ends)
    if (lora := stack.lora) is None:
        return y
    low = stack_product(F.dropout(x, lora.dropout) if lora.dropout else x, lora.A, ends)
    return y.add_(stack_product(low, lora.B, ends), alpha=lora.scale)


class _TableContext(Context, Protocol):
    stack: Weight


class _TableProduct(torch.autograd.Function):
    """The backward pass dequantises one projection at a time, so that no full-size weight is kept."""

    @staticmethod
    def forward(ctx: _TableContext, x: Tensor, stack: Weight, ends: Tensor) -> Tensor:
        ctx.stack = stack._replace(lora=None) if stack.lora else stack  # stacked factors are copies, to be freed
        ctx.save_for_backward(ends)
        return table_gemm(x, [stack], ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: _TableContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights = dequantise_triton(ctx.stack, grad.dtype)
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
