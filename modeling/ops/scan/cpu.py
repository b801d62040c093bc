"""The Mamba-1 and Mamba-2 scans in place on a CPU. A thread takes 16 rows of a state through all of a pass's tokens."""

import math

import torch
from torch import Tensor

from ..access import LOG, STATE, Slots
from ..access_cpu import Pass, by_token, pass_arguments
from ..numerics import ceil_div
from ..simd.functions import exp, fma, maximum, minimum, silu, softplus, sums_of_each
from ..simd.launch import launch
from ..simd.loops import loop, share, span, unrolled, when
from ..simd.memory import Pointer, Span
from ..simd.values import LANES, Value, zeros


def _scan(
    x: Pointer, x_stride: Value, dt: Pointer, dt_stride: Value, B: Pointer, B_stride: Value, C: Pointer,
    C_stride: Value, z: Pointer | None, z_stride: Value, dt_bias: Pointer | None, A_log: Pointer, D: Pointer,
    y: Pointer, low: Value, high: Value, heads: Value, head_dim: Value, groups: Value, *slots: Pointer, size: int,
    by_head: bool, ragged: bool,
) -> None:  # fmt: skip
    """Without `by_head` it is Mamba-1: one head, whose every row has a time step, and every value a decay rate."""
    now, channels, blocks = Pass(*slots), heads * head_dim, (head_dim + (LANES - 1)) // LANES  # type: ignore[arg-type]
    rates, sums, steps, added = (Pointer.local(LANES * count) for count in (size, LANES, 1, 1))
    for own in now.sequences():
        for block in loop(*share(heads * blocks)):
            head, first = block // blocks, block % blocks * LANES
            rows, row, vector = minimum(head_dim - first, LANES), head * head_dim + first, head // (heads // groups)
            at = span(row, rows if ragged else LANES)
            parameter = head if by_head else at
            state = Pointer.at(now.table[STATE], torch.float32) + (own.slot * channels + row) * size
            source, target = now.state_places(own, state, rows * size, LANES * size)
            rate = -exp(A_log[head]) if by_head else None
            for r in () if by_head else loop(0, rows):
                for part in unrolled(size):
                    (rates + r * size)[part] = own_rates = -exp((A_log + (row + r) * size)[part])
                    if now.pending is not None:
                        (Pointer.at(now.pending[LOG], torch.float32) + (row + r) * size)[part] = own_rates
            for token in loop(own.start, own.start + own.count):
                step, inputs = (dt + token * dt_stride)[parameter], (x + token * x_stride)[at]
                step = minimum(maximum(softplus(step if dt_bias is None else step + dt_bias[parameter]), low), high)
                decay = step if rate is None else rate * step
                steps[Span(0)], added[Span(0)], fade = step, step * inputs, exp(decay)
                B_t, C_t = ([(p + vector * size)[part] for part in unrolled(size)] for p in (
                    B + token * B_stride, C + token * C_stride
                ))  # fmt: skip
                for r in loop(0, rows):
                    old, total = Pointer.at(source, torch.float32) + r * size, zeros()
                    for part, b, c in zip(unrolled(size), B_t, C_t):
                        (old + (2 * LANES * size + part.first)).prefetch()
                        kept = fade if by_head else exp((rates + r * size)[part] * steps[r])
                        (target + r * size)[part] = new = fma(old[part], kept, b * added[r])
                        total = fma(new, c, total)
                    sums[Span(r * LANES)] = total
                source.set(target.as_integer())
                out = fma(inputs, D[parameter], sums_of_each([sums[Span(r * LANES)] for r in range(LANES)]))
                (y + token * channels)[at] = out if z is None else out * silu((z + token * z_stride)[at])
                if now.pending is not None:
                    update = Pointer.at(now.pending[STATE], torch.float32) + token * (2 * channels + groups * size)
                    update[at], (update + channels)[at] = decay, step * inputs
                    with when((row % (channels // groups)).equals(0)):
                        for part, b in zip(unrolled(size), B_t):
                            (update + (2 * channels + vector * size))[part] = b


def scan_on_cpu(
    x: Tensor, dt: Tensor, dt_bias: Tensor | None, B: Tensor, C: Tensor, A_log: Tensor, D: Tensor, slots: Slots,
    z: Tensor | None, dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:  # fmt: skip
    """The arguments have the shapes that `scan_dense` takes, or those that `ssd_dense` takes."""
    y, size, by_head = x.new_empty(x.shape), B.shape[-1], x.ndim == 4
    heads, head_dim, groups = (*x.shape[2:], B.shape[2]) if by_head else (1, x.shape[2], 1)
    launch(
        _scan, y.numel() * ceil_div(size, LANES) * LANES, *by_token(x, dt, B, C, z), dt_bias, A_log, D, y,
        *map(float, dt_limit), heads, head_dim, groups, *pass_arguments(slots), size=size, by_head=by_head,
        ragged=head_dim % LANES > 0,
    )  # fmt: skip
    return y
