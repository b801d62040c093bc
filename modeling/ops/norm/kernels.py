"""Triton kernels for the norms. A block holds one group of one long row, or of several short ones."""

import functools
from typing import NamedTuple, Protocol, TypedDict

import torch
from torch import Tensor

from ..activation.kernels import token_scale
from ..autograd import Context, once_differentiable
from ..launch import launch, pdl_launch, pdl_wait, processors
from ..linear.rounding import Rounded
from ..numerics import ceil_div, needs_grad, power_of_two, with_row_stride
from ..pieces import empty_gradient
from ..shares import summed_shares

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

TILE = 1024  # values that a block holds at least
VALUES_A_THREAD, MAX_WARPS = 8, 16
GATED_A_THREAD = 64  # where a block holds all of a token's groups
# The backward's programs must all be resident at once. A thread needs up to 64 registers, or 96 with a first gate.
BACKWARD_WARPS_A_PROCESSOR, GATED_WARPS_A_PROCESSOR = 32, 20


class NormSettings(NamedTuple):
    eps: float
    center: bool
    offset: float
    group: int
    gate_first: bool
    dtype: torch.dtype


@triton.jit
def _columns(X: tl.tensor, group: int, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The indices within this program's group and within the row, as (1, BLOCK)."""
    lane = tl.arange(0, BLOCK)
    column = tl.program_id(1) * group + lane
    if X.dtype.element_ty == tl.float32 and BLOCK > 4:
        # Half-precision tensors then load 4 values a thread as well, and need no exchange between threads.
        column = tl.max_contiguous(column, 4)
    return lane[None, :], column[None, :]


@triton.jit
def _normalised(
    x: tl.tensor, inside: tl.tensor, group: int, eps: float, CENTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if CENTER:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / group, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1) / group + eps)[:, None]
    return x * scale, scale


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    X: tl.tensor, ADDEND: tl.tensor, GATE: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, Y: tl.tensor,
    TOTAL: tl.tensor, CODES: tl.tensor, SCALES: tl.tensor, x_stride: int, addend_stride: int, gate_stride: int,
    rows: int, width: int, group: int, eps: float, offset: float, CENTER: tl.constexpr, GATE_FIRST: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With CODES it rounds the result to e4m3, and then needs no Y. A block's ROWS are then the groups of one token."""
    pdl_launch(OVERLAP)
    lane, column = _columns(X, group, BLOCK)
    if CODES is None:
        row, exists = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], lane < group
    else:
        row, column = tl.program_id(0).to(tl.int64), column + tl.arange(0, ROWS)[:, None] * group
        exists = (lane < group) & (column < width)
    inside = (row < rows) & exists
    weight = tl.load(WEIGHT + column, exists, 0.0)
    if BIAS is not None:
        bias = tl.load(BIAS + column, exists, 0.0)
    pdl_wait(OVERLAP)
    x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
    if ADDEND is not None:
        total = (x + tl.load(ADDEND + row * addend_stride + column, inside, 0.0).to(tl.float32)).to(X.dtype.element_ty)
        tl.store(TOTAL + row * width + column, total, inside)
        x = total.to(tl.float32)
    if GATE is not None:
        gate = tl.load(GATE + row * gate_stride + column, inside, 0.0).to(tl.float32)
        if GATE_FIRST:
            x *= gate * tl.sigmoid(gate)
    y, _ = _normalised(x, inside, group, eps, CENTER)
    y *= weight.to(tl.float32) + offset
    if BIAS is not None:
        y += bias.to(tl.float32)
    if GATE is not None and not GATE_FIRST:
        y *= tl.sigmoid(gate)
    if Y is not None:
        tl.store(Y + row * width + column, y, inside)
    if CODES is not None:  # it rounds the 16-bit values, as a kernel of its own would
        y = tl.where(inside, y, 0.0).to(X.dtype.element_ty if Y is None else Y.dtype.element_ty).to(tl.float32)
        scale = token_scale(tl.max(tl.max(tl.abs(y), 1), 0))
        tl.store(CODES + row * width + column, y * (1 / scale), inside)
        tl.store(SCALES + row, scale)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    X: tl.tensor, GATE: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, DY: tl.tensor, DTOTAL: tl.tensor,
    DX: tl.tensor, DADDEND: tl.tensor, DGATE: tl.tensor, SUMS: tl.tensor, Y: tl.tensor, x_stride: int,
    gate_stride: int, dgate_stride: int, rows: int, width: int, group: int, eps: float, offset: float,
    CENTER: tl.constexpr, GATE_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """SUMS is (programs, weight or bias, width): each program's share of the parameters' gradients.

    Y gets the norm itself, before a gate that follows it.
    """
    lane, column = _columns(X, group, BLOCK)
    weight = tl.load(WEIGHT + column, lane < group, 0.0).to(tl.float32) + offset
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (row < rows) & (lane < group)
        at = row * width + column
        x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + at, inside, 0.0).to(tl.float32)
        if DTOTAL is not None:
            dtotal = tl.load(DTOTAL + at, inside, 0.0)
        h = x
        if GATE is not None:
            gate = tl.load(GATE + row * gate_stride + column, inside, 0.0).to(tl.float32)
            s = tl.sigmoid(gate)
            if GATE_FIRST:
                h = x * gate * s
        unit, scale = _normalised(h, inside, group, eps, CENTER)
        unit, scale = tl.where(row < rows, unit, 0.0), tl.where(row < rows, scale, 0.0)  # eps may be 0
        y = unit * weight
        if BIAS is not None:
            y += tl.load(BIAS + column, lane < group, 0.0).to(tl.float32)
        if Y is not None:
            tl.store(Y + at, y, inside)
        if GATE is not None and not GATE_FIRST:
            dy *= s
            tl.store(DGATE + row * dgate_stride + column, dy * y * (1 - s), inside)
        dweight += dy * unit
        dbias += dy
        dunit = dy * weight
        dx = dunit - unit * (tl.sum(dunit * unit, 1)[:, None] / group)
        if CENTER:
            dx -= tl.sum(dunit, 1)[:, None] / group
        dx *= scale
        if GATE is not None and GATE_FIRST:
            tl.store(DGATE + row * dgate_stride + column, dx * x * s * (1 + gate * (1 - s)), inside)
            dx *= gate * s
        if DTOTAL is not None:
            dx += dtotal.to(tl.float32)
        tl.store(DX + at, dx, inside)
        if DADDEND is not None:
            tl.store(DADDEND + at, dx, inside)
    if SUMS is not None:
        share = SUMS + tl.program_id(0).to(tl.int64) * width * (1 if BIAS is None else 2) + column
        tl.store(share, tl.sum(dweight, 0)[None, :], lane < group)
        if BIAS is not None:
            tl.store(share + width, tl.sum(dbias, 0)[None, :], lane < group)


class _Options(TypedDict):
    group: int
    eps: float
    offset: float
    CENTER: bool
    GATE_FIRST: bool
    ROWS: int
    BLOCK: int
    num_warps: int


@functools.cache
def _options(settings: NormSettings) -> _Options:
    block = power_of_two(settings.group)
    rows = max(TILE // block, 1)
    return {
        "group": settings.group,
        "eps": float(settings.eps),
        "offset": float(settings.offset),
        "CENTER": settings.center,
        "GATE_FIRST": settings.gate_first,
        "ROWS": rows,
        "BLOCK": block,
        "num_warps": min(rows * block // (32 * VALUES_A_THREAD), MAX_WARPS),
    }


def norm_triton(
    x: Tensor, addend: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor | None, settings: NormSettings
) -> tuple[Tensor, Tensor]:
    """The norm, and what was normed: x + addend, or x."""
    run = _Norm.apply if needs_grad(x, addend, gate, weight, bias) else _forward
    y, total = run(x, addend, gate, weight.contiguous(), None if bias is None else bias.contiguous(), settings)
    return y, x if total is None else total


def _forward(
    x: Tensor, addend: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor | None, settings: NormSettings
) -> tuple[Tensor, Tensor | None]:
    shape, options = x.shape, _options(settings)
    y, total = x.new_empty(*shape, dtype=settings.dtype), None if addend is None else x.new_empty(*shape)
    (inputs, strides), rows = zip(*map(with_row_stride, (x, addend, gate))), x.numel() // shape[-1]
    launch(
        _norm_forward, (ceil_div(rows, options["ROWS"]), shape[-1] // settings.group), *inputs, weight, bias, y, total,
        None, None, *strides, rows, shape[-1], **options, overlap=True,
    )  # fmt: skip
    return y, total


def norm_rounding(
    x: Tensor, addend: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor | None, settings: NormSettings,
    y: Tensor | None,
) -> tuple[Rounded, Tensor]:  # fmt: skip
    """As `norm_triton`, but it returns the norm in FP8. The wide one goes to y, if that is given."""
    out, total = Rounded.empty(x, settings.dtype), None if addend is None else x.new_empty(*x.shape)
    options, groups = _options(settings), power_of_two(x.shape[-1] // settings.group)
    each = VALUES_A_THREAD if groups == 1 else GATED_A_THREAD
    warps = min(ceil_div(groups * options["BLOCK"], 32 * each), MAX_WARPS)
    inputs, strides = zip(*map(with_row_stride, (x, addend, gate)))
    launch(
        _norm_forward, (len(out.scales),), *inputs, weight, bias, y, total, out.codes, out.scales, *strides,
        len(out.scales), x.shape[-1], **{**options, "ROWS": groups, "num_warps": warps}, overlap=True,
    )  # fmt: skip
    return out, x if total is None else total


def norm_backward(
    dy: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor | None, settings: NormSettings,
    trained: bool, *, dtotal: Tensor | None = None, daddend: Tensor | None = None, y: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of x and gate, and if `trained` of weight and bias. `daddend` gets a copy of x's, `y` the norm."""
    width, options = x.shape[-1], _options(settings)
    rows, groups = x.numel() // width, width // settings.group
    dx, dgate = x.new_empty(*x.shape), None if gate is None else empty_gradient(gate)
    warps = GATED_WARPS_A_PROCESSOR if settings.gate_first else BACKWARD_WARPS_A_PROCESSOR
    resident = processors(x.device) * (warps // options["num_warps"])
    programs = min(ceil_div(rows, options["ROWS"]), max(resident // groups, 1))
    weights = (weight,) if bias is None else (weight, bias)
    sums = x.new_empty(programs, len(weights) * width, dtype=torch.float32) if trained else None
    inputs, strides = zip(*map(with_row_stride, (x, gate)))
    launch(
        _norm_backward, (programs, groups), *inputs, weight.contiguous(), bias, dy.contiguous(),
        None if dtotal is None else dtotal.contiguous(), dx, daddend, dgate, sums, y, *strides,
        with_row_stride(dgate)[1], rows, width, **options,
    )  # fmt: skip
    dweight, dbias = (None, None) if sums is None else (*summed_shares(sums, weights), None)[:2]
    return dx, dgate, dweight, dbias


class _Context(Context, Protocol):
    settings: NormSettings
    addend_dtype: torch.dtype | None


class _Norm(torch.autograd.Function):
    """Without an addend it hands x on as the total, so that the kernel adds the residual stream's gradient too."""

    @staticmethod
    def forward(
        ctx: _Context, x: Tensor, addend: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor | None,
        settings: NormSettings,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        y, total = _forward(x, addend, gate, weight, bias, settings)
        ctx.save_for_backward(x if total is None else total, gate, weight, bias)
        ctx.settings, ctx.addend_dtype = settings, None if addend is None else addend.dtype
        ctx.set_materialize_grads(False)
        return y, x.detach() if total is None and gate is None and x.requires_grad else total

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        x, gate, weight, bias = ctx.saved_tensors
        dy = x.new_zeros(x.shape, dtype=ctx.settings.dtype) if dy is None else dy
        daddend = None if ctx.addend_dtype in (None, x.dtype) else x.new_empty(*x.shape, dtype=ctx.addend_dtype)
        trained = any(ctx.needs_input_grad[3:5])
        dx, *others = norm_backward(dy, x, gate, weight, bias, ctx.settings, trained, dtotal=dtotal, daddend=daddend)
        return dx, dx if ctx.addend_dtype == x.dtype else daddend, *others, None
