"""Triton kernels for the gated activations, and the device functions that other kernels share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..launch import launch, pdl_launch, pdl_wait
from ..narrow import LARGEST_FLOAT8
from ..numerics import ceil_div, power_of_two, with_row_stride

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

BLOCK, WARPS = 1024, 4
_LARGEST_FLOAT8 = tl.constexpr(LARGEST_FLOAT8)
ROUNDED_A_THREAD, _MAX_WARPS = 16, 16  # a program holds a whole row in blocks, of which a thread has this many values


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Computes tanh with full relative precision near 0, where the usual quotient would cancel."""
    e, s = tl.exp(-2 * tl.abs(x)), x * x
    series = x * (1 - s * (1 / 3 - s * (2 / 15 - s * (17 / 315))))
    return tl.where(s < 0.04, series, tl.where(x < 0, e - 1, 1 - e) / (1 + e))


@triton.jit
def activated_with_slopes(
    x: tl.tensor, up: tl.tensor, NAME: tl.constexpr, GATED: tl.constexpr, beta: float, linear_beta: float
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The activation of float32 values, and its derivatives by x and by up."""
    if NAME == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        h, slope = positive * positive, 2 * positive
    elif NAME == "relu2 of output":
        h, slope = x, 2 * tl.sqrt(x)
    elif NAME == "silu":
        s = tl.sigmoid(x)
        h = x * s
        slope = s + h * (1 - s)
    else:
        tl.static_assert(NAME == "situ")
        s, t = tl.sigmoid(x), _tanh(x / beta)
        h = beta * t * s
        slope = (1 - t * t) * s + h * (1 - s)
    up_slope = h
    if GATED:
        if NAME == "situ":
            capped = _tanh(up / tl.where(linear_beta == 0, 1.0, linear_beta))
            up = tl.where(linear_beta == 0, up, linear_beta * capped)
            up_slope = tl.where(linear_beta == 0, h, h * (1 - capped * capped))
        h, slope = h * up, slope * up
    return h, slope, up_slope


@triton.jit
def activated(
    x: tl.tensor, up: tl.tensor, NAME: tl.constexpr, GATED: tl.constexpr, beta: float, linear_beta: float
) -> tl.tensor:
    """act(x) * up of float32 values, or act(x) unless GATED. A linear_beta of 0 leaves situ's `up` uncapped."""
    h, _, _ = activated_with_slopes(x, up, NAME, GATED, beta, linear_beta)
    return h


@triton.jit
def _activate_forward(
    X: tl.tensor, UP: tl.tensor, OUT: tl.tensor, x_stride: int, up_stride: int, width: int, beta: float,
    linear_beta: float, NAME: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    pdl_wait(OVERLAP)
    x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
    up = x
    if UP is not None:
        up = tl.load(UP + row * up_stride + column, inside, 0.0).to(tl.float32)
    tl.store(OUT + row * width + column, activated(x, up, NAME, UP is not None, beta, linear_beta), inside)


@triton.jit
def token_scale(largest: tl.tensor) -> tl.tensor:
    """Returns the scale of a token whose greatest magnitude is `largest`."""
    return tl.maximum(largest, 2.0**-100) / _LARGEST_FLOAT8


@triton.jit
def _activate_rounded(
    X: tl.tensor, UP: tl.tensor, CODES: tl.tensor, SCALES: tl.tensor, x_stride: int, up_stride: int, beta: float,
    linear_beta: float, NAME: tl.constexpr, width: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_wait(OVERLAP)
    largest = tl.zeros((BLOCK,), tl.float32)
    blocks: tl.tuple = ()
    for first in tl.static_range(0, width, BLOCK):
        h = tl.load(X + row * x_stride + first + lane, lane < width - first, 0.0)
        if NAME is not None:
            up = h if UP is None else tl.load(UP + row * up_stride + first + lane, lane < width - first, 0.0)
            h = activated(h.to(tl.float32), up.to(tl.float32), NAME, UP is not None, beta, linear_beta).to(h.dtype)
        largest, blocks = tl.maximum(largest, tl.abs(h.to(tl.float32))), blocks + (h,)
    scale = token_scale(tl.max(largest, 0))
    for i in tl.static_range(len(blocks)):
        tl.store(
            CODES + row * width + i * BLOCK + lane, blocks[i].to(tl.float32) * (1 / scale), lane < width - i * BLOCK
        )
    tl.store(SCALES + row, scale)


@triton.jit
def _activate_backward(
    X: tl.tensor, UP: tl.tensor, GRAD: tl.tensor, DX: tl.tensor, DUP: tl.tensor, OUT: tl.tensor, x_stride: int,
    up_stride: int, grad_stride: int, width: int, beta: float, linear_beta: float, NAME: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    grad = tl.load(GRAD + row * grad_stride + column, inside, 0.0).to(tl.float32)
    x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
    up = x
    if UP is not None:
        up = tl.load(UP + row * up_stride + column, inside, 0.0).to(tl.float32)
    h, slope, up_slope = activated_with_slopes(x, up, NAME, UP is not None, beta, linear_beta)
    tl.store(DX + row * width + column, grad * slope, inside)
    if UP is not None:
        tl.store(DUP + row * width + column, grad * up_slope, inside)
    if OUT is not None:
        tl.store(OUT + row * width + column, h, inside)


def _empty_output(x: Tensor, up: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape, dtype=x.dtype if up is None else torch.promote_types(x.dtype, up.dtype))


def _grid(x: Tensor) -> tuple[int]:
    return (x.numel() // x.shape[-1] * ceil_div(x.shape[-1], BLOCK),)


def activate_forward(x: Tensor, up: Tensor | None, activation: dict[str, str | float]) -> Tensor:
    out, (inputs, strides) = _empty_output(x, up), zip(*map(with_row_stride, (x, up)))
    launch(
        _activate_forward, _grid(x), *inputs, out, *strides, x.shape[-1], **activation, BLOCK=BLOCK, num_warps=WARPS,
        overlap=True,
    )  # fmt: skip
    return out


def activate_rounded(
    x: Tensor, up: Tensor | None, activation: Mapping[str, object], codes: Tensor, scales: Tensor
) -> None:
    """Writes what `activate_forward` would return, or without an activation x itself, as e4m3 and each row's scale."""
    width, (inputs, strides) = x.shape[-1], zip(*map(with_row_stride, (x, up)))
    warps = min(power_of_two(ceil_div(width, 4 * 32 * ROUNDED_A_THREAD)), _MAX_WARPS)
    launch(
        _activate_rounded, (len(scales),), *inputs, codes, scales, *strides, **activation, width=width,
        BLOCK=32 * warps * ROUNDED_A_THREAD, num_warps=warps, overlap=True,
    )  # fmt: skip


def activate_backward(
    grad: Tensor, x: Tensor, up: Tensor | None, activation: dict[str, str | float], with_output: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dx, dup = x.new_empty(*x.shape), None if up is None else up.new_empty(*x.shape)
    out, (inputs, strides) = _empty_output(x, up) if with_output else None, zip(*map(with_row_stride, (x, up, grad)))
    launch(
        _activate_backward, _grid(x), *inputs, dx, dup, out, *strides, x.shape[-1], **activation, BLOCK=BLOCK,
        num_warps=WARPS,
    )  # fmt: skip
    return dx, dup, out
