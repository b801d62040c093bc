"""Products with weights that are stored in 8 or 4 bits. The activations are never quantised."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..autograd import Context
from ..backends import choose
from ..numerics import matmul_dtype
from .dequantise import dequantise
from .formats import Format, Quantised
from .matrix import quantised_matrix


def _matrix(weight: Quantised, like: Tensor) -> Tensor:
    if choose("unpack", like) == "triton" and (matrix := quantised_matrix(weight)):
        from .dequantise_triton import dequantise_triton

        return dequantise_triton(matrix, like.dtype)
    return dequantise(weight, like.dtype)


class _Context(Context, Protocol):
    form: Format


class _QuantisedProduct(torch.autograd.Function):
    """Dequantises again in the backward pass, so that no full-size weight is kept."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, form: Format, codes: Tensor, *others: Tensor | None) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(codes, *others)
        return F.linear(x, _matrix(Quantised(form, codes, *others), x))

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight = Quantised(ctx.form, *ctx.saved_tensors)
        return grad @ _matrix(weight, grad), *[None] * len(weight)


def quantised_linear(x: Tensor, weight: Quantised) -> Tensor:
    """x times the transpose of `dequantise`'s matrix."""
    return _QuantisedProduct.apply(x.to(matmul_dtype(x)), *weight)
