"""A gated norm and the projection after it, without keeping the norm's output for the backward pass."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from ..norm.entry import gated_norm_gradients, norm
from ..numerics import cast, matmul_dtype, needs_grad
from ..recomputed import RecomputedLinear


def normed_linear(
    x: Tensor, gate: Tensor, scale: Tensor, eps: float, group: int | None, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """F.linear(norm(x * silu(gate)) * scale, weight, bias)."""
    recomputes = needs_grad(weight) and not torch.compiler.is_compiling()
    with torch.no_grad() if recomputes else contextlib.nullcontext():
        normed = norm(x, scale, eps, group=group, gate=gate, gate_first=True)
    if not recomputes:
        return F.linear(normed, weight, bias)

    def again(grad: Tensor, wanted: bool, x: Tensor, gate: Tensor, scale: Tensor) -> tuple[Tensor | None, ...]:
        h, *grads = gated_norm_gradients(grad, x, gate, scale, eps, group)
        return h, None, *grads

    dtype = matmul_dtype(normed)
    weight, bias = cast(weight, dtype), None if bias is None else cast(bias, dtype)
    return RecomputedLinear.apply(again, weight, bias, normed, x, gate, scale)
