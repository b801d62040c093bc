"""The causal convolution in Triton. A program walks a span of tokens with the last inputs in registers."""

from typing import Protocol

import torch
from torch import Tensor

from ..autograd import Context, once_differentiable
from ..launch import launch
from ..numerics import ceil_div
from ..pieces import empty_gradient
from ..recurrence_triton import lookback_of, silu_slope, unit_stride
from ..segments import Segments
from ..shares import summed_shares

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# A program's tokens and channels, its warps, and how many tokens' loads are in flight.
FORWARD = {"SPAN": 32, "BLOCK": 256, "num_warps": 1, "STAGES": 4}
BACKWARD = {"SPAN": 64, "BLOCK": 128, "num_warps": 1, "STAGES": 4}


def conv_triton(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, state: Tensor | None, silu: bool
) -> Tensor:
    bias, state = (None if t is None else t.contiguous() for t in (bias, state))
    return _Conv.apply(unit_stride(x), weight.contiguous(), bias, state, lookback_of(segments, x.device), silu)


def _run(
    kernel: triton.JITFunction, settings: dict[str, int], silu: bool, inputs: tuple, *more: Tensor | int | None
) -> None:
    x, weight, bias, state, lookback = inputs
    rows, time, channels = x.shape
    grid = (ceil_div(channels, settings["BLOCK"]) * ceil_div(time, settings["SPAN"]), rows)
    has_state = state is not None and state.numel() > 0
    tensors = (x, weight, bias, state if has_state else x, lookback)
    constants = {"CHANNELS": channels, "PAST": weight.shape[1] - 1, "SILU": silu, **settings}
    launch(kernel, grid, *tensors, *x.stride()[:2], time, int(has_state), *more, **constants)


class _Context(Context, Protocol):
    silu: bool


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor | None,
        lookback: Tensor,
        silu: bool,
    ) -> Tensor:
        y = x.new_empty(*x.shape)
        _run(_conv_forward, FORWARD, silu, (x, weight, bias, state, lookback), y)
        ctx.save_for_backward(x, weight, bias, state, lookback)
        ctx.silu = silu
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, state, _ = inputs = ctx.saved_tensors
        (rows, time, channels), width = x.shape, weight.shape[1]
        dy, dx = unit_stride(dy), empty_gradient(x)
        dstate = None if state is None else torch.empty_like(state)
        weights, sums = (weight,) if bias is None else (weight, bias), None
        if any(ctx.needs_input_grad[1:3]):
            spans = rows * ceil_div(time, BACKWARD["SPAN"])
            sums = x.new_empty(spans, (width + (bias is not None)) * channels, dtype=torch.float32)
        outputs = (dx, dx.stride(1), dx if dstate is None or width == 1 else dstate, sums)
        _run(_conv_backward, BACKWARD, ctx.silu, inputs, dy, *dy.stride()[:2], *outputs)
        if sums is None:
            return dx, None, None, dstate, None, None
        grads = summed_shares(sums, weights)
        return dx, grads[0].view(channels, width), None if bias is None else grads[1], dstate, None, None


@triton.jit
def _place(CHANNELS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's row, first token and channels."""
    blocks = (CHANNELS + BLOCK - 1) // BLOCK
    c = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(1).to(tl.int64), (tl.program_id(0) // blocks * SPAN).to(tl.int64), c


@triton.jit
def conv_parameters(weight: tl.tensor, bias: tl.tensor, c: tl.tensor, live: tl.tensor, PAST: tl.constexpr) -> tuple:
    taps: tl.tuple = ()
    for k in tl.static_range(PAST + 1):
        taps += (tl.load(weight + c * (PAST + 1) + k, live, 0.0).to(tl.float32),)
    offset = tl.zeros(c.shape, tl.float32)
    if bias is not None:
        offset = tl.load(bias + c, live, 0.0).to(tl.float32)
    return taps, offset


@triton.jit
def _first_window(
    x: tl.tensor, state: tl.tensor, start: int, x_token: tl.int64, has_state: int, live: tl.tensor,
    CHANNELS: tl.constexpr, PAST: tl.constexpr,
) -> tuple:  # fmt: skip
    """The inputs before `start`, oldest first, behind a slot that the first shift drops."""
    window: tl.tuple = (tl.zeros(live.shape, tl.float32),)
    for k in tl.static_range(PAST):
        t = start - PAST + k
        older = tl.load(state + (t + PAST) * CHANNELS, live & (t < 0) & (has_state != 0), 0.0)
        window += (tl.load(x + t * x_token, live & (t >= 0), 0.0).to(tl.float32) + older.to(tl.float32),)
    return window


@triton.jit
def _shift(window: tl.tuple, newest: tl.tensor, lookback: int, PAST: tl.constexpr) -> tuple:
    """Takes in a token, and clears the inputs that it cannot see."""
    shifted: tl.tuple = ()
    for k in tl.static_range(PAST):
        shifted += (tl.where(lookback >= PAST - k, window[k + 1], 0.0),)
    return shifted + (newest.to(tl.float32),)


@triton.jit(do_not_specialize=["time", "has_state"])
def _conv_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, state: tl.tensor, lookback: tl.tensor,
    x_row: tl.int64, x_token: tl.int64, time: int, has_state: int, y: tl.tensor,
    CHANNELS: tl.constexpr, PAST: tl.constexpr, SILU: tl.constexpr,
    SPAN: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row, start, c = _place(CHANNELS, SPAN, BLOCK)
    live = c < CHANNELS
    x += row * x_row + c
    taps, offset = conv_parameters(weight, bias, c, live, PAST)
    window = _first_window(x, state + row * PAST * CHANNELS + c, start, x_token, has_state, live, CHANNELS, PAST)
    for i in tl.range(0, tl.minimum(time - start, SPAN).to(tl.int32), num_stages=STAGES):
        t = start + i
        window = _shift(window, tl.load(x + t * x_token, live, 0.0), tl.load(lookback + row * time + t), PAST)
        out = offset
        for k in tl.static_range(PAST + 1):
            out += taps[k] * window[k]
        if SILU:
            out *= tl.sigmoid(out)
        tl.store(y + (row * time + t) * CHANNELS + c, out, live)


@triton.jit(do_not_specialize=["time", "has_state"])
def _conv_backward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, state: tl.tensor, lookback: tl.tensor,
    x_row: tl.int64, x_token: tl.int64, time: int, has_state: int,
    dy: tl.tensor, dy_row: tl.int64, dy_token: tl.int64, dx: tl.tensor, DX_TOKEN: tl.constexpr,
    dstate: tl.tensor, sums: tl.tensor, CHANNELS: tl.constexpr, PAST: tl.constexpr, SILU: tl.constexpr,
    SPAN: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """An input's gradient is complete PAST tokens later, so the walk runs that far beyond its span."""
    row, start, c = _place(CHANNELS, SPAN, BLOCK)
    live = c < CHANNELS
    x += row * x_row + c
    taps, offset = conv_parameters(weight, bias, c, live, PAST)
    window = _first_window(x, state + row * PAST * CHANNELS + c, start, x_token, has_state, live, CHANNELS, PAST)
    dbias = tl.zeros((BLOCK,), tl.float32)
    dtaps: tl.tuple = ()
    for _k in tl.static_range(PAST + 1):
        dtaps += (dbias,)
    dwindow = dtaps
    for i in tl.range(0, tl.minimum(time - start, SPAN).to(tl.int32) + PAST, num_stages=STAGES):
        t = start + i
        seen = tl.load(lookback + row * time + t, t < time, -1)
        window = _shift(window, tl.load(x + t * x_token, live & (t < time), 0.0), seen, PAST)
        dout = tl.load(dy + row * dy_row + t * dy_token + c, live & (t < time), 0.0).to(tl.float32)
        if SILU:
            out = offset
            for k in tl.static_range(PAST + 1):
                out += taps[k] * window[k]
            dout *= silu_slope(out)
        own = tl.where(i < SPAN, dout, 0.0)
        dbias += own
        new_dtaps: tl.tuple = ()
        new_dwindow: tl.tuple = ()
        for k in tl.static_range(PAST + 1):
            new_dtaps += (dtaps[k] + own * window[k],)
        for k in tl.static_range(PAST):
            new_dwindow += (dwindow[k + 1] + taps[k] * tl.where(seen >= PAST - k, dout, 0.0),)
        dtaps = new_dtaps
        dwindow = new_dwindow + (taps[PAST] * dout,)
        tl.store(dx + (row * time + t - PAST) * DX_TOKEN + c, dwindow[0], live & (i >= PAST))
        if (start == 0) & (i < PAST) & (has_state != 0):
            tl.store(dstate + (row * PAST + i) * CHANNELS + c, dwindow[0], live)
    if sums is not None:
        sums += (row * tl.cdiv(time, SPAN) + start // SPAN) * (PAST + (1 if bias is None else 2)) * CHANNELS
        for k in tl.static_range(PAST + 1):
            tl.store(sums + c * (PAST + 1) + k, dtaps[k], live)
        if bias is not None:
            tl.store(sums + (PAST + 1) * CHANNELS + c, dbias, live)
