"""The Triton kernel of `norm_parts`. A block holds a few whole rows."""

from typing import Protocol

import torch
from torch import Tensor

from ..autograd import Context, once_differentiable
from ..launch import launch, processors
from ..numerics import ceil_div, power_of_two, with_row_stride
from ..shares import summed_shares

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

TILE = 2048


@triton.jit
def _part_means(x: tl.tensor, column: tl.tensor, ends: tl.tuple) -> tl.tensor:
    """For each value, the mean over its part of the row."""
    means = tl.zeros(x.shape, tl.float32)
    for i in tl.static_range(1, len(ends)):
        within = (column >= ends[i - 1]) & (column < ends[i])
        means = tl.where(within, tl.sum(tl.where(within, x, 0.0), 1)[:, None] / (ends[i] - ends[i - 1]), means)
    return means


@triton.jit(do_not_specialize=["rows"])
def _norm_parts(
    X: tl.tensor, WEIGHTS: tl.tuple, DY: tl.tensor, OUT: tl.tensor, SUMS: tl.tensor, ends: tl.tuple, x_stride: int,
    rows: int, width: int, eps: float, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the norms or, given DY, x's gradient and each program's share of the weights' gradients."""
    column = tl.arange(0, BLOCK)[None, :]
    weight, dweight = tl.zeros((1, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for i in tl.static_range(len(WEIGHTS)):
        within = (column >= ends[i]) & (column < ends[i + 1])
        weight += tl.load(WEIGHTS[i] + (column - ends[i]), within, 0.0).to(tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (row < rows) & (column < width)
        x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.where(inside, _part_means(x * x, column, ends) + eps, 1.0))
        unit = x * scale
        if DY is None:
            out = unit * weight
        else:
            dy = tl.load(DY + row * width + column, inside, 0.0).to(tl.float32)
            dweight += dy * unit
            out = (dy * weight - unit * _part_means(dy * weight * unit, column, ends)) * scale
        tl.store(OUT + row * width + column, out, inside)
    if SUMS is not None:
        tl.store(SUMS + tl.program_id(0) * width + column, tl.sum(dweight, 0)[None, :], column < width)


def _run(
    x: Tensor, weights: tuple[Tensor, ...], eps: float, dy: Tensor | None, trained: bool
) -> tuple[Tensor, Tensor | None]:
    out, width, ends = x.new_empty(*x.shape), x.shape[-1], [0]
    for weight in weights:
        ends.append(ends[-1] + weight.numel())
    (source, stride), rows = with_row_stride(x), x.numel() // width
    block = power_of_two(width)
    height = max(1, TILE // block)
    programs = min(ceil_div(rows, height), 4 * processors(x.device))
    sums = x.new_empty(programs, width, dtype=torch.float32) if trained else None
    launch(
        _norm_parts, (programs,), source, weights, dy, out, sums, tuple(ends), stride, rows, width, eps, ROWS=height,
        BLOCK=block, num_warps=8,
    )  # fmt: skip
    return out, sums


class _Context(Context, Protocol):
    eps: float


class NormParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, eps: float, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        ctx.eps = eps
        return _run(x, weights, eps, None, False)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        dx, sums = _run(x, tuple(weights), ctx.eps, dy.contiguous(), any(ctx.needs_input_grad[2:]))
        return dx, None, *([None] * len(weights) if sums is None else summed_shares(sums, weights))
