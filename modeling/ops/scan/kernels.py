"""The Mamba-1 scan in Triton.

A program is one warp. Each thread owns one or two channels and walks a span of tokens, with the N states as a tuple
of registers. So that one row fills the GPU, time is cut into spans: a first pass sums up each span from a zero state,
and the second pass folds the summaries before its own span into its first state.

The backward pass walks forward once more to leave a checkpoint every TILE tokens, and backward.py goes on from those.
It uses no atomics, so it is repeatable.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..access import Slots
from ..access_triton import find_chunk, is_kept, load_float, record
from ..autograd import Context, once_differentiable
from ..launch import launch, processors
from ..narrow_triton import state_address, store_state
from ..numerics import ceil_div, most_chunks, power_of_two
from ..pieces import empty_gradient
from ..recurrence_triton import lookback_of, silu_slope, softplus, unit_stride
from ..segments import Segments
from .backward import scan_backward
from .vectors import LANES, STAGES, TILE, own_channels, rate_of, repeat, store_vectors, unstack

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

RESIDENT = 8  # programs of the backward kernel that a processor holds at once
FEWEST_SPANS = 3  # two gain no more than the extra pass costs
SHORTEST_SPAN = 32
WIPE = tl.constexpr(1e30)  # the step, as far as the decay goes, of a document's first token
SUMMARIES, OUTPUTS, CHECKPOINTS = (tl.constexpr(mode) for mode in range(3))


def span_of(x: Tensor) -> int:
    """The tokens of a program: a multiple of TILE. The programs fill the GPU once or twice, with none left over."""
    rows, time, channels = x.shape
    room, blocks = processors(x.device) * RESIDENT, rows * ceil_div(channels, 2 * LANES.value)
    spans = next((waves * room // blocks for waves in (1, 2) if waves * room >= FEWEST_SPANS * blocks), 1)
    return ceil_div(max(ceil_div(time, spans), SHORTEST_SPAN), TILE.value) * TILE.value


def scan_triton(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor | None,
    z: Tensor | None,
    state: Tensor | None,
    segments: Segments,
) -> tuple[Tensor, Tensor]:
    return _Scan.apply(
        x.contiguous(),
        dt.contiguous(),
        None if z is None else unit_stride(z),
        A_log.contiguous(),
        D.contiguous(),
        None if dt_bias is None else dt_bias.contiguous(),
        None if state is None else state.float().contiguous(),
        lookback_of(segments, x.device),
        B,
        C,
    )


def scan_prefills(
    x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor | None, z: Tensor | None,
    slots: Slots, y: Tensor,
) -> None:  # fmt: skip
    """Writes the prompts' outputs to y, and carries their slots' states on. All tokens lie in one row."""
    table, records = slots.table, slots.prefills
    assert records is not None
    (_, time, channels), size, span, pair = x.shape, B.shape[2], span_of(x), _pair(B, C)
    spans = most_chunks(time, len(records), span)
    summaries = pair.new_empty(spans, size + 1, channels)
    x, dt, settings = x.contiguous(), dt.contiguous(), _walk_settings(size)
    for mode in (SUMMARIES, OUTPUTS) if span < time else (OUTPUTS,):
        launch(
            _scan_walk, (ceil_div(channels, settings["BLOCK"]), spans, 1), x, dt, z, A_log, D, dt_bias, table, None,
            pair, time, span, 0, 0, 0 if z is None else z.stride(1), summaries, y, None, None, None, records,
            len(records), CHANNELS=channels, N=size, MODE=mode.value, OUT_TOKEN=channels, NARROW=slots.narrow,
            num_warps=1, **settings,
        )  # fmt: skip


def _walk_settings(size: int) -> dict[str, int]:
    """A thread takes two channels, unless their states would not fit in its registers."""
    return {"BLOCK": LANES.value * (2 if size <= 16 else 1), "WIDTH": power_of_two(size)}


def _pair(B: Tensor, C: Tensor) -> Tensor:
    """(rows, time, 2 * WIDTH) in float32: B and then C, each with zeros up to a power of two."""
    if missing := power_of_two(B.shape[2]) - B.shape[2]:
        B, C = F.pad(B, (0, missing)), F.pad(C, (0, missing))
    return torch.cat([B, C], dim=2).float().contiguous()


def _run(
    kernel: triton.JITFunction, inputs: tuple, span: int, pair: Tensor, *more: Tensor | int | None, **constants: int
) -> None:
    x, dt, z, A_log, D, dt_bias, state, lookback = inputs
    rows, time, channels = x.shape
    grid = (ceil_div(channels, constants["BLOCK"]), ceil_div(time, span), rows)
    tensors = (x, dt, z, A_log, D, dt_bias, pair if state is None else state, lookback, pair)
    sizes = (time, span, int(state is not None), *((0, 0) if z is None else z.stride()[:2]))
    launch(kernel, grid, *tensors, *sizes, *more, CHANNELS=channels, N=A_log.shape[1], num_warps=1, **constants)


def _walk(
    mode: tl.constexpr, inputs: tuple, span: int, pair: Tensor, summaries: Tensor, out: Tensor | None,
    *more: Tensor | None,
) -> None:  # fmt: skip
    settings = {"OUT_TOKEN": 0 if out is None else out.stride(1), **_walk_settings(inputs[3].shape[1])}
    _run(_scan_walk, inputs, span, pair, summaries, out, *more, None, 0, MODE=mode.value, NARROW=False, **settings)


class _Context(Context, Protocol):
    span: int
    pair_dtype: torch.dtype


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        inputs, (B, C) = arguments[:-2], arguments[-2:]
        x, size = inputs[0], B.shape[2]
        rows, time, channels = x.shape
        span, pair = span_of(x), _pair(B, C)
        summaries = pair.new_empty(rows, ceil_div(time, span), size + 1, channels)
        y, final = x.new_empty(*x.shape), pair.new_empty(rows, channels, size)
        if span < time:
            _walk(SUMMARIES, inputs, span, pair, summaries, None, None, None, None)
        _walk(OUTPUTS, inputs, span, pair, summaries, y, final, None, None)
        ctx.save_for_backward(*inputs, pair, summaries)
        ctx.span, ctx.pair_dtype = span, torch.promote_types(B.dtype, C.dtype)
        ctx.set_materialize_grads(False)
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, pair, summaries = ctx.saved_tensors
        x, dt, z, A_log, _, dt_bias, state, _ = inputs
        (rows, time, channels), size, spans = x.shape, A_log.shape[1], summaries.shape[1]
        tiles, block = ceil_div(time, TILE.value), 2 * LANES.value
        dy = x.new_zeros(x.shape) if dy is None else dy.contiguous()
        dx, ddt, dz = torch.empty_like(x), torch.empty_like(dt), None if z is None else empty_gradient(z)
        checkpoints, dsummaries = pair.new_empty(rows, tiles, size, channels), torch.empty_like(summaries)
        _walk(CHECKPOINTS, tuple(inputs), ctx.span, pair, summaries, dz, checkpoints, dy, dsummaries)

        if time % TILE.value:
            pair = F.pad(pair, (0, 0, 0, -time % TILE.value))
        width = pair.shape[2]
        strides = (tiles * TILE.value * width, TILE.value * width, 1, width // 2, width)
        pair = pair.contiguous().as_strided((rows, tiles, size, 2, TILE.value), strides).contiguous()
        dpair = pair.new_empty(ceil_div(channels, block), *pair.shape)
        carries, sums = pair.new_empty(rows, spans, 2, size, channels), pair.new_empty(rows * spans, size + 2, channels)
        last = (pair, 0) if dfinal is None else (dfinal.contiguous(), 1)
        rest = (*last, dy, checkpoints, dsummaries, carries, dx, ddt, dpair, sums)
        _run(scan_backward, tuple(inputs), ctx.span, pair, *rest, BLOCK=block)
        dBC = x.new_empty(2, rows, tiles * TILE.value, size, dtype=ctx.pair_dtype)
        dBC.view(2, rows, tiles, TILE.value, size).copy_(dpair.sum(0).permute(3, 0, 1, 4, 2))
        dB, dC = (dBC[:, :, :time] if time % TILE.value else dBC).unbind()
        dA_log = dD = dbias = None
        if any(ctx.needs_input_grad[3:6]):
            sums = sums.sum(0)
            dA_log, dD, dbias = sums[:size].t(), sums[size], None if dt_bias is None else sums[-1]
        return dx, ddt, dz, dA_log, dD, dbias, None if state is None else carries[:, 0, 0].mT, None, dB, dC


@triton.jit
def _load_vectors(pointer: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tuple:
    vectors: tl.tuple = ()
    for n in tl.static_range(COUNT):
        vectors += (load_float(pointer + n * STRIDE, mask),)
    return vectors


@triton.jit
def _fold(h: tl.tuple, rates: tl.tuple, summary: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr) -> tuple:
    """Carries `h` across a span, whose summary holds what it adds to each state and then the sum of its steps."""
    added = _load_vectors(summary, live, len(h) + 1, CHANNELS)
    folded: tl.tuple = ()
    for n in tl.static_range(len(h)):
        folded += (tl.exp2(added[len(h)] * rates[n]) * h[n] + added[n],)
    return folded


@triton.jit(do_not_specialize=["time", "span", "has_state", "sequences"])
def _scan_walk(
    x: tl.tensor, dt: tl.tensor, z: tl.tensor, A_log: tl.tensor, D: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, lookback: tl.tensor, pair: tl.tensor, time: int, span: int, has_state: int,
    z_row: tl.int64, z_token: tl.int64, summaries: tl.tensor, out: tl.tensor, states: tl.tensor, dy: tl.tensor,
    dsummaries: tl.tensor, records: tl.tensor, sequences: int, CHANNELS: tl.constexpr, N: tl.constexpr,
    MODE: tl.constexpr, OUT_TOKEN: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, NARROW: tl.constexpr,
) -> None:  # fmt: skip
    """SUMMARIES writes `summaries`. OUTPUTS writes y to `out` and the final state to `states`.

    CHECKPOINTS writes dz to `out`, the state before each tile to `states`, and to `dsummaries` the gradient that
    the span's own outputs give its first state.

    With `records`, the row holds several sequences and `state` is the address table. The state is then changed in
    place, so only a sequence's first span touches it: its summary includes the state, and it writes the final one.
    """
    c, live = own_channels(CHANNELS, BLOCK)
    index, spans, row = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    if records is None:
        start = index.to(tl.int64) * span
        count = tl.minimum(time - start, span).to(tl.int32)
    else:
        sequence, first = find_chunk(records, sequences, index, span)
        slot, start, length, past = record(records, sequence)
        start, count = start + first, tl.minimum(length - first, span)
        if count <= 0:
            return
        if MODE == SUMMARIES:
            if length <= span:
                return
    rates: tl.tuple = ()
    for n in tl.static_range(N):
        rates += (rate_of(load_float(A_log + c * N + n, live)),)
    skip = load_float(D + c, live)
    bias = 0.0 if dt_bias is None else load_float(dt_bias + c, live)
    summary = (row * spans + index) * (N + 1) * CHANNELS + c
    h = repeat(0.0, N, BLOCK)
    if records is not None:
        stored = state_address(state, NARROW) + (slot * CHANNELS + c) * N
        h = _load_vectors(stored, live & (first == 0) & (past > 0), N, 1)
        if MODE == OUTPUTS:
            for earlier in range(index - first // span, index):
                h = _fold(h, rates, summaries + earlier * (N + 1) * CHANNELS + c, live, CHANNELS)
    elif MODE != SUMMARIES:
        h = _load_vectors(state + (row * CHANNELS + c) * N, live & (has_state != 0), N, 1)
        for earlier in range(index):
            h = _fold(h, rates, summaries + (row * spans + earlier) * (N + 1) * CHANNELS + c, live, CHANNELS)

    total = tl.zeros((BLOCK,), tl.float32)
    kept, dh = repeat(1.0, N, BLOCK), repeat(0.0, N, BLOCK)  # what is left of the span's first state, and its gradient
    for i in tl.range(count, num_stages=STAGES):
        t = start + i
        token = row * time + t
        inputs = load_float(x + token * CHANNELS + c, live)
        raw = load_float(dt + token * CHANNELS + c, live)
        seen = 1 if lookback is None else tl.load(lookback + token)
        BC = unstack(tl.load(pair + token * 2 * WIDTH + tl.arange(0, 2 * WIDTH)))
        gate = 1.0
        if MODE != SUMMARIES and z is not None:
            raw_gate = load_float(z + row * z_row + t * z_token + c, live)
            gate = raw_gate * tl.sigmoid(raw_gate)
        if MODE == CHECKPOINTS:
            dout = load_float(dy + token * CHANNELS + c, live)
            if t % TILE == 0:
                store_vectors(states + (row * tl.cdiv(time, TILE) + t // TILE) * N * CHANNELS + c, h, live, CHANNELS)
        step = tl.where(seen < 0, 0.0, softplus(raw + bias))
        y, u = skip * inputs, step * inputs
        step = tl.where(seen == 0, WIPE, step)
        total += step
        new_h: tl.tuple = ()
        new_kept: tl.tuple = ()
        new_dh: tl.tuple = ()
        for n in tl.static_range(N):
            decay = tl.exp2(step * rates[n])
            new_h += (decay * h[n] + u * BC[n],)
            y += new_h[n] * BC[WIDTH + n]
            if MODE == CHECKPOINTS:
                new_kept += (kept[n] * decay,)
                new_dh += (dh[n] + new_kept[n] * (dout * gate * BC[WIDTH + n]),)
        h = new_h
        if MODE == OUTPUTS:
            tl.store(out + token * OUT_TOKEN + c, y * gate, live)
        if MODE == CHECKPOINTS:
            kept, dh = new_kept, new_dh
            if z is not None:
                tl.store(out + token * OUT_TOKEN + c, dout * y * silu_slope(raw_gate), live)

    if MODE == SUMMARIES:
        store_vectors(summaries + summary, h + (total,), live, CHANNELS)
    elif MODE == CHECKPOINTS:
        store_vectors(dsummaries + summary, dh + (total,), live, CHANNELS)
    elif records is not None:
        if first == 0:
            for later in range(index + 1, index + tl.cdiv(length, span)):
                h = _fold(h, rates, summaries + later * (N + 1) * CHANNELS + c, live, CHANNELS)
            for n in tl.static_range(N):
                store_state(stored + n, h[n], live & is_kept(state), c * N + n, state, past + length)
    elif index == spans - 1:
        store_vectors(states + (row * CHANNELS + c) * N, h, live, 1)
