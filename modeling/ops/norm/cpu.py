"""The norms on a CPU, without gradients. entry.py describes the arguments."""

import torch
from torch import Tensor

from ..numerics import with_row_stride
from ..simd.functions import fma, reduced, sigmoid, silu, sqrt
from ..simd.launch import launch
from ..simd.loops import loop, share, spans
from ..simd.memory import Pointer, Span
from ..simd.values import F32, Value, Variable, where, zeros


def _norm(
    x: Pointer, x_stride: Value, other: Pointer | None, other_stride: Value, weight: Pointer, bias: Pointer | None,
    y: Pointer, total: Pointer | None, rows: Value, width: Value, group: Value, eps: Value, offset: Value, *,
    center: bool, gate_first: bool,
) -> None:  # fmt: skip
    """`other` is the addend if there is a `total`, and else the gate."""
    for index in loop(*share(rows * (width // group))):
        row, first = index // (width // group), index % (width // group) * group
        own, second = x + (row * x_stride + first), other and other + (row * other_stride + first)
        if total is not None and second is not None:
            for at in spans(0, group):
                (total + index * group)[at] = own[at] + second[at]
            own, second = total + index * group, None
        gate, mean = second if gate_first else None, None

        def values(at: Span, mean: Value | None, own: Pointer = own, gate: Pointer | None = gate) -> Value:
            h = own[at] if gate is None else own[at] * silu(gate[at])
            return h if mean is None else h - mean if at.mask is None else where(at.mask, h - mean, 0.0)

        if center:
            sums = Variable(zeros())
            for at in spans(0, group):
                sums += values(at, None)
            mean = reduced(sums) / group.to(F32)
        squares = Variable(zeros())
        for at in spans(0, group):
            squares.set(fma(h := values(at, mean), h, squares))
        factor = 1.0 / sqrt(reduced(squares) / group.to(F32) + eps)
        for at in spans(0, group):
            h = values(at, mean) * factor * ((weight + first)[at] + offset)
            h = h if bias is None else h + (bias + first)[at]
            (y + index * group)[at] = h if second is None or gate_first else h * sigmoid(second[at])


def norm_on_cpu(
    x: Tensor, addend: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    center: bool, offset: float, group: int, gate_first: bool, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the norm, and x plus any addend."""
    y, total, width = x.new_empty(x.shape, dtype=dtype), None if addend is None else x.new_empty(x.shape), x.shape[-1]
    launch(
        _norm, x.numel(), *with_row_stride(x), *with_row_stride(gate if addend is None else addend), weight, bias, y,
        total, x.numel() // width, width, group, float(eps), float(offset), center=center, gate_first=gate_first,
    )  # fmt: skip
    return y, x if total is None else total
