"""A gated norm and the projection after it, without keeping the norm's output for the backward pass."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..autograd import Context
from ..norm.entry import norm
from ..numerics import matmul_dtype, needs_grad, without_autocast


def normed_linear(
    x: Tensor, gate: Tensor, scale: Tensor, eps: float, group: int | None, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """F.linear(norm(x * silu(gate)) * scale, weight, bias)."""
    normed = norm(x, scale, eps, group=group, gate=gate, gate_first=True)
    if not needs_grad(weight) or torch.compiler.is_compiling():
        return F.linear(normed, weight, bias)
    dtype = matmul_dtype(normed)
    cast = (None if tensor is None else tensor.to(dtype) for tensor in (normed, weight, bias))
    return _Linear.apply(*cast, x.detach(), gate.detach(), scale.detach(), eps, group)


class _Context(Context, Protocol):
    eps: float
    group: int | None


class _Linear(torch.autograd.Function):
    """Saves the norm's inputs, which the norm saves anyway, and computes its output again in backward."""

    @staticmethod
    def forward(
        ctx: _Context, normed: Tensor, weight: Tensor, bias: Tensor | None, x: Tensor, gate: Tensor, scale: Tensor,
        eps: float, group: int | None,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(weight, x, gate, scale)
        ctx.eps, ctx.group = eps, group
        return F.linear(normed, weight, bias).detach()  # no view, so that callers may change it in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, gate, scale = ctx.saved_tensors
        with without_autocast(x):
            normed = norm(x, scale, ctx.eps, group=ctx.group, gate=gate, gate_first=True).to(grad.dtype)
            rows = grad.flatten(0, -2)
            dweight = rows.T @ normed.flatten(0, -2)
            return grad @ weight, dweight, rows.sum(0) if ctx.needs_input_grad[2] else None, *[None] * 5
