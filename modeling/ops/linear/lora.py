"""Computes plain LoRA layers as one autograd node, which adds the low-rank products to the bases' outputs in place."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ...compat.peft_layers import base_of, is_lora_layer
from ..autograd import Context, once_differentiable, weight_gradient
from ..backends import choose, forced
from ..numerics import cast, matmul_dtype, without_autocast
from .formats import DENSE
from .resolve import resolve_weight
from .rounding import rounds
from .weight import Lora, Weight


def call_projections(x: Tensor, linears: Sequence[nn.Module]) -> tuple[Tensor, ...]:
    """Returns each module's output for x. The plain LoRA layers are computed together, and the others are called.

    This holds without gradients too, so that reentrant checkpointing computes the same values in both of its passes.
    """
    layers: dict[int, tuple[Weight, Lora]] = {}
    for index, linear in enumerate(() if torch.compiler.is_compiling() else linears):
        if is_lora_layer(linear) and (weight := resolve_weight(linear)) and weight.lora:
            layers[index] = weight, weight.lora
    if not layers or (dtypes := _dtypes(x, layers.values())) is None or forced() == "reference":
        return tuple([linear(x) for linear in linears])
    tensors: list[Tensor | None] = []
    packed: list[Weight | None] = []
    for index, (weight, lora) in layers.items():
        base = None if weight.format is DENSE else base_of(linears[index])
        packed.append(weight if base is not None and _unpacks(x, weight, base, dtypes[0]) else None)
        if base is None or packed[-1]:
            bias = None if weight.bias is None else cast(weight.bias, dtypes[0])
            tensors += None if packed[-1] else cast(weight.data, dtypes[0]), bias, lora.A.data, lora.B.data
        else:
            tensors += None, base(x), lora.A.data, lora.B.data
    outputs = _Products.apply(x, *dtypes, [lora.scale for _, lora in layers.values()], packed, *tensors)
    if len(layers) == len(linears):
        return outputs
    remaining = iter(outputs)
    return tuple(next(remaining) if index in layers else linear(x) for index, linear in enumerate(linears))


def _unpacks(x: Tensor, weight: Weight, base: nn.Module, dtype: torch.dtype) -> bool:
    """Whether a call of the quantised base would only multiply by its dequantised matrix, in `dtype`."""
    plain = x.dtype == dtype == base.compute_dtype and weight.data.device == x.device and not rounds(x, weight)
    return plain and choose("unpack", x) == "triton"


def _matrix(dense: Tensor | None, packed: Weight | None, dtype: torch.dtype) -> Tensor | None:
    if packed is None:
        return dense
    from .dequantise_triton import dequantise_triton

    return dequantise_triton(packed, dtype)


def _dtypes(x: Tensor, layers: Collection[tuple[Weight, Lora]]) -> tuple[torch.dtype, torch.dtype] | None:
    """Returns the dtypes in which PEFT takes the base products and the low-rank ones, or None in an unusual case."""
    if type(x) is not Tensor or not x.numel():
        return None
    dtype, first = matmul_dtype(x), next(iter(layers))[1].A.data
    for weight, lora in layers:
        if not lora.A.data.dtype == lora.B.data.dtype == first.dtype:
            return None
        if weight.format is DENSE and weight.data.dtype != dtype and matmul_dtype(weight.data) != dtype:
            return None
    # Under autocast both products take one dtype. Without it, the adapter's may be the wider one.
    low = dtype if first.dtype == x.dtype else matmul_dtype(first)
    usual = x.dtype in (dtype, torch.float32) if low == dtype else x.dtype == dtype and low.itemsize > dtype.itemsize
    return (dtype, low) if usual else None


def _add_product(total: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
    """total += scale * a @ b. Where the dtypes differ, the sum is taken in the wider one."""
    return total.addmm_(a, b, alpha=scale) if total.dtype == a.dtype else total.add_(a.mm(b), alpha=scale)


def _parts(whole: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return whole.split_with_sizes(sizes, dim) if len(sizes) > 1 else (whole,)


class _Context(Context, Protocol):
    ranks: list[int]
    scales: list[float]
    packed: list[Weight | None]
    has_matrix: list[bool]
    shape: torch.Size
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # of x, of the low-rank products and of the adapters


class _Products(torch.autograd.Function):
    """x @ weight.T + bias + scale * (x @ A.T) @ B.T for each layer. `tensors` holds weight, bias, A and B of each.

    A quantised layer passes no weight. It is either `packed`, and dequantised in both passes, or it passes its base's
    output as the bias. The layers' A are concatenated, so that one product serves all. The base products are in
    `dtype`, and the low-rank ones in `low_dtype`.
    """

    @staticmethod
    def forward(
        ctx: _Context, x: Tensor, dtype: torch.dtype, low_dtype: torch.dtype, scales: list[float],
        packed: list[Weight | None], *tensors: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        weights, biases, As = tensors[0::4], tensors[1::4], tensors[2::4]
        A, Bs = cast(torch.cat(As) if len(As) > 1 else As[0], low_dtype), [cast(B, low_dtype) for B in tensors[3::4]]
        ctx.shape, ctx.dtypes = x.shape, (x.dtype, low_dtype, As[0].dtype)
        ctx.ranks, ctx.scales, ctx.packed, ctx.has_matrix = [B.shape[1] for B in Bs], scales, packed, []
        rows = cast(x.reshape(-1, x.shape[-1]), dtype)
        low = cast(rows, low_dtype).mm(A.t())  # (tokens, the sum of the ranks)
        outputs = []
        for dense, own, bias, B, part, scale in zip(weights, packed, biases, Bs, _parts(low, ctx.ranks, 1), scales):
            weight = _matrix(dense, own, dtype)
            ctx.has_matrix.append(weight is not None)
            # Callers may change an output in place, so it is no view. Selective checkpointing may keep the result of a
            # plain product, so none of those is changed in place here.
            y = rows.new_empty(*x.shape[:-1], B.shape[0], dtype=bias.dtype if weight is None else dtype)
            out = y.view(-1, B.shape[0])
            if weight is None:
                y.copy_(bias)
            elif bias is None:
                torch.mm(rows, weight.t(), out=out)
            else:
                torch.addmm(bias, rows, weight.t(), out=out)
            _add_product(out, part, B.t(), scale)
            outputs.append(y)
        train_x, trained, nothing = ctx.needs_input_grad[0], ctx.needs_input_grad[5:], [None] * len(Bs)
        ctx.save_for_backward(
            rows if any(trained[0::2]) else None,  # for a weight or an A
            low if any(trained[3::4]) else None,
            A if train_x else None,
            *(Bs if train_x or any(trained[2::4]) else nothing),
            *(weights if train_x else nothing),
        )
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, A, *others = ctx.saved_tensors
        Bs, weights, trained = others[: len(grads)], others[len(grads) :], ctx.needs_input_grad[5:]
        (x_dtype, low_dtype, adapter_dtype), dx = ctx.dtypes, None
        dlow = grads[0].new_empty(ctx.shape[:-1].numel(), sum(ctx.ranks), dtype=low_dtype)
        lows, dlows = () if low is None else _parts(low, ctx.ranks, 1), _parts(dlow, ctx.ranks, 1)
        found: list[Tensor | None] = [None] * len(trained)
        with without_autocast(dlow):
            for index, (whole, dense, B, scale) in enumerate(zip(grads, weights, Bs, ctx.scales)):
                grad, at = whole.reshape(-1, whole.shape[-1]), 4 * index
                low_grad = cast(grad, low_dtype)
                if B is not None:
                    dlows[index].addmm_(low_grad, B, beta=0, alpha=scale)
                if A is not None and (weight := _matrix(dense, ctx.packed[index], grad.dtype)) is not None:
                    dx = cast(grad.mm(weight), x_dtype) if dx is None else _add_product(dx, grad, weight)
                if trained[at]:
                    found[at] = grad.t().mm(rows)
                if trained[at + 1]:
                    found[at + 1] = grad.sum(0) if ctx.has_matrix[index] else whole
                if trained[at + 3]:
                    found[at + 3] = weight_gradient(low_grad, lows[index], scale, adapter_dtype)
            if any(trained[2::4]):
                found[2::4] = _parts(weight_gradient(dlow, cast(rows, low_dtype), 1.0, adapter_dtype), ctx.ranks, 0)
            if A is not None:
                dx = (dlow.mm(A) if dx is None else _add_product(dx, dlow, A)).view(*ctx.shape)
        return dx, None, None, None, None, *found
