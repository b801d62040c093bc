"""The product of many rows with a quantised weight, and its gradient."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..autograd import Context
from ..backends import choose, forced
from ..numerics import cast, matmul_dtype
from .dequantise import dequantise
from .entry import multiply_on_cpu, multiply_rounded
from .formats import Format
from .rounding import rounded, rounds
from .unpacked import unpacked_once
from .weight import Weight, quantised_weight


def _matrix(weight: Weight, like: Tensor) -> Tensor:
    if choose("unpack", like) == "triton" and weight.readable:
        from .dequantise_triton import dequantise_triton

        return dequantise_triton(weight, like.dtype)
    return dequantise(weight, like.dtype)


class _Context(Context, Protocol):
    format: Format


class _QuantisedProduct(torch.autograd.Function):
    """Dequantises again in the backward pass, so that no full-size weight is kept."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, format: Format, *tensors: Tensor) -> Tensor:
        ctx.format = format
        ctx.save_for_backward(*tensors)
        return F.linear(x, _matrix(quantised_weight(format, *tensors), x))

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors = ctx.saved_tensors
        return grad @ _matrix(quantised_weight(ctx.format, *tensors), grad), None, *[None] * len(tensors)


def _may_keep_unpacked(x: Tensor) -> bool:
    """Training multiplies many rows at once, and needs the memory more."""
    plain = not torch.compiler.is_compiling() and type(x) is Tensor and x.is_cpu
    return plain and not torch.is_grad_enabled() and forced() not in ("reference", "triton")


def quantised_linear(x: Tensor, weight: Weight) -> Tensor:
    """F.linear with the dequantised matrix and the bias. lora.py adds an adapter."""
    x = cast(x, matmul_dtype(x))
    if (y := multiply_on_cpu(x, weight)) is not None:
        return y
    if rounds(x, weight) and weight.readable:
        return multiply_rounded(rounded(x), weight)
    if _may_keep_unpacked(x):
        y = F.linear(x, unpacked_once(weight, x.dtype))
    else:
        y = _QuantisedProduct.apply(x, weight.format, weight.data, *weight.scales)
    return y if weight.bias is None else y + weight.bias.to(y.dtype)
