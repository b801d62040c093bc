"""A gated norm and the projection after it, without keeping the norm's output for the backward pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..norm.entry import norm
from ..numerics import matmul_dtype, needs_grad
from ..recomputed import RecomputedLinear


def normed_linear(
    x: Tensor, gate: Tensor, scale: Tensor, eps: float, group: int | None, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """F.linear(norm(x * silu(gate)) * scale, weight, bias)."""
    normed = norm(x, scale, eps, group=group, gate=gate, gate_first=True)
    if not needs_grad(weight) or torch.compiler.is_compiling():
        return F.linear(normed, weight, bias)

    def again(grad: Tensor, wanted: bool, x: Tensor, gate: Tensor, scale: Tensor) -> tuple[Tensor | None, ...]:
        return norm(x, scale, eps, group=group, gate=gate, gate_first=True), grad, None, None, None

    dtype = matmul_dtype(normed)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return RecomputedLinear.apply(again, weight, bias, normed, x.detach(), gate.detach(), scale.detach())
