"""The Mamba-1 scan in Triton.

A program is one warp. Each thread owns a channel and walks a span of tokens, with the N states as a tuple of
registers. So that one row fills the GPU, time is cut into spans: a first pass sums up each span from a zero state,
and the second pass folds the summaries before its own span into its first state.

The backward walks forward once more to leave a checkpoint every TILE tokens, then goes through the tiles in
reverse, one of the N states at a time. It uses no atomics, so it is repeatable.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..access_triton import STATE_AT, address, find_chunk, is_kept, record
from ..autograd import Context
from ..launch import launch, processors
from ..numerics import ceil_div, most_chunks
from ..recurrence_triton import LOG2_E, lookback_of, silu_slope, softplus, unit_stride
from ..segments import Segments

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

PROGRAMS_PER_PROCESSOR = 48
SHORTEST_SPAN = 32
LANES = tl.constexpr(32)
TILE = tl.constexpr(16)  # the gradients of B and C at TILE tokens fill the LANES
WIPE = tl.constexpr(1e30)  # the step, as far as the decay goes, of a document's first token
SUMMARIES, OUTPUTS, CHECKPOINTS = (tl.constexpr(mode) for mode in range(3))
_SIZES = ["time", "span", "has_state", "x_row", "x_token", "dt_row", "dt_token", "z_row", "z_token"]


def span_of(x: Tensor) -> int:
    """The tokens of a program: a multiple of TILE."""
    rows, time, channels = x.shape
    spans = processors(x.device) * PROGRAMS_PER_PROCESSOR // (rows * ceil_div(channels, LANES.value))
    spans = spans if spans > 2 else 1  # two spans gain no more than the extra pass costs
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
        unit_stride(x),
        unit_stride(dt),
        None if z is None else unit_stride(z),
        A_log.contiguous(),
        D.contiguous(),
        None if dt_bias is None else dt_bias.contiguous(),
        None if state is None else state.float().contiguous(),
        lookback_of(segments, x.device),
        B,
        C,
    )


def scan_prompts(
    x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor | None, z: Tensor | None,
    table: Tensor, records: Tensor, y: Tensor,
) -> None:  # fmt: skip
    """Writes the prompts' outputs to y, and carries their slots' states on. All tokens lie in one row."""
    (_, time, channels), size, span, pair = x.shape, B.shape[2], span_of(x), _pair(B, C)
    spans = most_chunks(time, len(records), span)
    summaries = pair.new_empty(spans, size + 1, channels)
    for mode in (SUMMARIES, OUTPUTS) if span < time else (OUTPUTS,):
        launch(
            _scan_walk, (ceil_div(channels, LANES.value), spans, 1), x, dt, z, A_log, D, dt_bias, table, None, pair,
            time, span, 0, 0, x.stride(1), 0, dt.stride(1), 0, 0 if z is None else z.stride(1), summaries, y, None,
            None, None, records, len(records), CHANNELS=channels, N=size, MODE=mode.value, num_warps=1,
        )  # fmt: skip


def _pair(B: Tensor, C: Tensor) -> Tensor:
    """(rows, time, 2, N rounded up to whole 16-byte loads) in float32."""
    pair, missing = torch.cat([B, C], dim=2).float().unflatten(2, (2, -1)), -B.shape[2] % 4
    return (F.pad(pair, (0, missing)) if missing else pair).contiguous()


def _run(
    kernel: triton.JITFunction, inputs: tuple, span: int, pair: Tensor, *more: Tensor | int | None, **constants: int
) -> None:
    x, dt, z, A_log, D, dt_bias, state, lookback = inputs
    rows, time, channels = x.shape
    grid = (ceil_div(channels, LANES.value), ceil_div(time, span), rows)
    tensors = (x, dt, z, A_log, D, dt_bias, pair if state is None else state, lookback, pair)
    sizes = (
        time,
        span,
        int(state is not None),
        *x.stride()[:2],
        *dt.stride()[:2],
        *(x if z is None else z).stride()[:2],
    )
    launch(kernel, grid, *tensors, *sizes, *more, CHANNELS=channels, N=A_log.shape[1], num_warps=1, **constants)


class _Context(Context, Protocol):
    span: int


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        inputs, (B, C) = arguments[:-2], arguments[-2:]
        x, size = inputs[0], B.shape[2]
        rows, time, channels = x.shape
        span, pair = span_of(x), _pair(B, C)
        summaries = pair.new_empty(rows, ceil_div(time, span), size + 1, channels)
        y, final = x.new_empty(x.shape), pair.new_empty(rows, channels, size)
        if span < time:
            _run(_scan_walk, inputs, span, pair, summaries, None, None, None, None, None, 0, MODE=SUMMARIES.value)
        _run(_scan_walk, inputs, span, pair, summaries, y, final, None, None, None, 0, MODE=OUTPUTS.value)
        ctx.save_for_backward(*arguments, summaries)
        ctx.span = span
        ctx.set_materialize_grads(False)
        return y, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _Context, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, B, C, summaries = ctx.saved_tensors
        x, dt, z, _, _, dt_bias, state, _ = inputs
        (rows, time, channels), size, spans = x.shape, B.shape[2], summaries.shape[1]
        tiles, blocks, pair = ceil_div(time, TILE.value), ceil_div(channels, LANES.value), _pair(B, C)
        dy = x.new_zeros(x.shape) if dy is None else dy.contiguous()
        dx, ddt, dz = (None if t is None else t.new_empty(t.shape) for t in (x, dt, z))
        checkpoints, dsummaries = pair.new_empty(rows, tiles, size, channels), torch.empty_like(summaries)
        more = (summaries, dz, checkpoints, dy, dsummaries, None, 0)
        _run(_scan_walk, tuple(inputs), ctx.span, pair, *more, MODE=CHECKPOINTS.value)

        if time % TILE.value:
            pair = F.pad(pair, (0, 0, 0, 0, 0, -time % TILE.value))
        pair = pair[..., :size].unflatten(1, (tiles, -1)).permute(0, 1, 4, 3, 2).contiguous()  # (.., N, 2, TILE)
        dpair = pair.new_empty(blocks, *pair.shape)
        carries, sums = pair.new_empty(rows, spans, 2, size, channels), pair.new_empty(rows * spans, size + 2, channels)
        last = (pair, 0) if dfinal is None else (dfinal.contiguous(), 1)
        rest = (channels, *last, dy, checkpoints, dsummaries, carries, dx, ddt, dpair, sums)
        _run(_scan_backward, tuple(inputs), ctx.span, pair, *rest)
        dB, dC = dpair.sum(0).permute(3, 0, 1, 4, 2).contiguous().flatten(2, 3)[:, :, :time]
        sums = sums.sum(0)
        dstate = None if state is None else carries[:, 0, 0].mT
        return dx, ddt, dz, sums[:size].T, sums[size], None if dt_bias is None else sums[-1], dstate, None, dB, dC


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0.0).to(tl.float32)


@triton.jit
def _load_vectors(pointer: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tuple:
    vectors: tl.tuple = ()
    for n in tl.static_range(COUNT):
        vectors += (tl.load(pointer + n * STRIDE, mask, 0.0).to(tl.float32),)
    return vectors


@triton.jit
def _store_vectors(pointer: tl.tensor, vectors: tl.tuple, mask: tl.tensor, STRIDE: tl.constexpr) -> None:
    for n in tl.static_range(len(vectors)):
        tl.store(pointer + n * STRIDE, vectors[n], mask)


@triton.jit
def _repeat(value: tl.constexpr, COUNT: tl.constexpr) -> tuple:
    vector = tl.full((LANES,), value, tl.float32)
    vectors: tl.tuple = ()
    for _n in tl.static_range(COUNT):
        vectors += (vector,)
    return vectors


@triton.jit
def _load_for_all(pointer: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """Every lane gets the same COUNT floats, four to a load."""
    values: tl.tuple = ()
    for n in tl.static_range(0, COUNT, 4):
        four = tl.load(pointer + n + tl.broadcast_to(tl.arange(0, 4)[None, :], (LANES, 4)))
        even, odd = tl.split(tl.reshape(four, (LANES, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        values += (first, second, third, fourth)
    return values


@triton.jit
def _rate(A_log: tl.tensor) -> tl.tensor:
    """A in base 2, and never so near 0 that WIPE would leave something."""
    return tl.exp(tl.maximum(A_log, -60.0)) * -LOG2_E


@triton.jit
def _fold(h: tl.tuple, rates: tl.tuple, summary: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr) -> tuple:
    """Carries `h` across a span, whose summary holds what it adds to each state and then the sum of its steps."""
    added = _load_vectors(summary, live, len(h) + 1, CHANNELS)
    folded: tl.tuple = ()
    for n in tl.static_range(len(h)):
        folded += (tl.exp2(added[len(h)] * rates[n]) * h[n] + added[n],)
    return folded


@triton.jit
def _load_token(
    sources: tl.tuple, strides: tl.tuple, lookback: tl.tensor, t: int, inside: int, live: tl.tensor
) -> tuple:
    """A token's inputs as they are stored: converting them here would wait for the loads."""
    token: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        token += (tl.load(sources[i] + t * strides[i], live & inside, 0.0),)
    return token, 1 if lookback is None else tl.load(lookback + t, inside, -1)


@triton.jit(do_not_specialize=[*_SIZES, "sequences"])
def _scan_walk(
    x: tl.tensor, dt: tl.tensor, z: tl.tensor, A_log: tl.tensor, D: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, lookback: tl.tensor, pair: tl.tensor, time: int, span: int, has_state: int,
    x_row: tl.int64, x_token: tl.int64, dt_row: tl.int64, dt_token: tl.int64, z_row: tl.int64, z_token: tl.int64,
    summaries: tl.tensor, out: tl.tensor, states: tl.tensor, dy: tl.tensor, dsummaries: tl.tensor,
    records: tl.tensor, sequences: int, CHANNELS: tl.constexpr, N: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """SUMMARIES writes `summaries`. OUTPUTS writes y to `out` and the final state to `states`.

    CHECKPOINTS writes dz to `out`, the state before each tile to `states`, and to `dsummaries` the gradient that
    the span's own outputs give its first state.

    With `records`, the row holds several sequences and `state` is the address table. The state is then changed in
    place, so only a sequence's first span touches it: its summary includes the state, and it writes the final one.
    """
    c = tl.program_id(0) * LANES + tl.arange(0, LANES)
    index, spans, row = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    live = c < CHANNELS
    WIDTH: tl.constexpr = (N + 3) // 4 * 4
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
        rates += (_rate(_load(A_log + c * N + n, live)),)
    skip = _load(D + c, live)
    bias = 0.0 if dt_bias is None else _load(dt_bias + c, live)
    summary = (row * spans + index) * (N + 1) * CHANNELS + c
    h = _repeat(0.0, N)
    if records is not None:
        stored = address(state, STATE_AT, tl.float32) + (slot * CHANNELS + c) * N
        h = _load_vectors(stored, live & (first == 0) & (past > 0), N, 1)
        if MODE == OUTPUTS:
            for earlier in range(index - first // span, index):
                h = _fold(h, rates, summaries + earlier * (N + 1) * CHANNELS + c, live, CHANNELS)
    elif MODE != SUMMARIES:
        h = _load_vectors(state + (row * CHANNELS + c) * N, live & (has_state != 0), N, 1)
        for earlier in range(index):
            h = _fold(h, rates, summaries + (row * spans + earlier) * (N + 1) * CHANNELS + c, live, CHANNELS)

    sources: tl.tuple = (x + row * x_row + c, dt + row * dt_row + c)
    strides: tl.tuple = (x_token, dt_token)
    if MODE != SUMMARIES and z is not None:
        sources += (z + row * z_row + c,)
        strides += (z_token,)
    if MODE == CHECKPOINTS:
        sources += (dy + row * time * CHANNELS + c,)
        strides += (CHANNELS,)
    if lookback is not None:
        lookback += row * time
    token, seen = _load_token(sources, strides, lookback, start, count > 0, live)
    total = tl.zeros((LANES,), tl.float32)
    kept, dh = _repeat(1.0, N), _repeat(0.0, N)  # of the span's first state: what is left of it, and its gradient
    for i in range(count):
        t = start + i
        following, next_seen = _load_token(sources, strides, lookback, t + 1, i + 1 < count, live)
        B = _load_for_all(pair + (row * time + t) * 2 * WIDTH, N)
        C = _load_for_all(pair + (row * time + t) * 2 * WIDTH + WIDTH, N)
        if MODE == CHECKPOINTS:  # noqa: SIM102 (one condition is a constant)
            if t % TILE == 0:
                tile = row * tl.cdiv(time, TILE) + t // TILE
                _store_vectors(states + tile * N * CHANNELS + c, h, live, CHANNELS)
        step = tl.where(seen < 0, 0.0, softplus(token[1].to(tl.float32) + bias))
        y = skip * token[0].to(tl.float32)
        u = step * token[0].to(tl.float32)
        step = tl.where(seen == 0, WIPE, step)
        total += step
        gate = 1.0
        if MODE != SUMMARIES and z is not None:
            gate = token[2].to(tl.float32) * tl.sigmoid(token[2].to(tl.float32))
        dout = token[len(token) - 1].to(tl.float32)
        new_h: tl.tuple = ()
        new_kept: tl.tuple = ()
        new_dh: tl.tuple = ()
        for n in tl.static_range(N):
            decay = tl.exp2(step * rates[n])
            new_h += (decay * h[n] + u * B[n],)
            y += new_h[n] * C[n]
            if MODE == CHECKPOINTS:
                new_kept += (kept[n] * decay,)
                new_dh += (dh[n] + new_kept[n] * (dout * gate * C[n]),)
        h = new_h
        if MODE == OUTPUTS:
            tl.store(out + (row * time + t) * CHANNELS + c, y * gate, live)
        if MODE == CHECKPOINTS:
            kept, dh = new_kept, new_dh
            if z is not None:
                tl.store(out + (row * time + t) * CHANNELS + c, dout * y * silu_slope(token[2].to(tl.float32)), live)
        token, seen = following, next_seen

    if MODE == SUMMARIES:
        _store_vectors(summaries + summary, h + (total,), live, CHANNELS)
    elif MODE == CHECKPOINTS:
        _store_vectors(dsummaries + summary, dh + (total,), live, CHANNELS)
    elif records is not None:
        if first == 0:
            for later in range(index + 1, index + tl.cdiv(length, span)):
                h = _fold(h, rates, summaries + later * (N + 1) * CHANNELS + c, live, CHANNELS)
            _store_vectors(stored, h, live & is_kept(state), 1)
    elif index == spans - 1:
        _store_vectors(states + (row * CHANNELS + c) * N, h, live, 1)


@triton.jit
def _sum_pairs(low: tl.tensor, high: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Sums two vectors over the lanes that differ in BIT with one shuffle: `low`'s sums land where BIT is clear."""
    lane = tl.arange(0, LANES)
    clear = (lane & BIT) == 0
    return tl.where(clear, low, high) + tl.gather(tl.where(clear, high, low), lane ^ BIT, 0)


@triton.jit
def _halve(vectors: tl.tuple, BIT: tl.constexpr) -> tuple:
    halved: tl.tuple = ()
    for i in tl.static_range(0, len(vectors), 2):
        halved += (_sum_pairs(vectors[i], vectors[i + 1], BIT),)
    return halved


@triton.jit
def _unstack(tile: tl.tensor) -> tl.tuple:
    """The TILE columns of a (LANES, TILE) tile. They lie in each thread's registers, so nothing moves."""
    parts = (tl.reshape(tile, (LANES, 2, 2, 2, 2)),)
    for _level in tl.static_range(4):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(parts[i])
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _stack(parts: tl.tuple) -> tl.tensor:
    for _level in tl.static_range(4):
        joined: tl.tuple = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    return tl.reshape(parts[0], (LANES, TILE))


@triton.jit(do_not_specialize=[*_SIZES, "has_dfinal", "channels"])
def _scan_backward(
    x: tl.tensor, dt: tl.tensor, z: tl.tensor, A_log: tl.tensor, D: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, lookback: tl.tensor, pair: tl.tensor, time: int, span: int, has_state: int,
    x_row: tl.int64, x_token: tl.int64, dt_row: tl.int64, dt_token: tl.int64, z_row: tl.int64, z_token: tl.int64,
    channels: int, dfinal: tl.tensor, has_dfinal: int, dy: tl.tensor, checkpoints: tl.tensor, dsummaries: tl.tensor,
    carries: tl.tensor, dx: tl.tensor, ddt: tl.tensor, dpair: tl.tensor, sums: tl.tensor,
    CHANNELS: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` gets the span's share of the gradients of A_log, D and dt_bias, and `dpair` the lanes' of B and C.

    The loop over the N states cannot index registers, so each thread keeps their gradients and rates in `carries`.
    `channels` hides the alignment of CHANNELS, so that the compiler leaves each channel of a tile to one thread.
    """
    c = tl.program_id(0) * LANES + tl.arange(0, LANES)
    index, spans, row = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    live = c < CHANNELS
    carries += (row * spans + index) * 2 * N * CHANNELS + c
    sums += (row * spans + index) * (N + 2) * CHANNELS + c
    for group in range(0, N, TILE):
        ns = group + tl.arange(0, TILE)[None, :]
        exists = live[:, None] & (ns < N)
        rates = _rate(_load(A_log + c[:, None] * N + ns, exists))
        dh = _load(dfinal + (row * CHANNELS + c[:, None]) * N + ns, exists & (has_dfinal != 0))
        for later in range(1, spans - index):
            summary = dsummaries + ((row + 1) * spans - later) * (N + 1) * channels + c[:, None]
            total = _load(summary + N * channels, live[:, None])
            dh = tl.exp2(total * rates) * dh + _load(summary + ns * channels, exists)
        tl.store(carries[:, None] + ns * channels, dh, exists)
        tl.store(carries[:, None] + (N + ns) * channels, rates, exists)
        tl.store(sums[:, None] + ns * channels, 0.0, exists)
    tl.debug_barrier()
    skip = _load(D + c, live)[:, None]
    bias = 0.0 if dt_bias is None else _load(dt_bias + c, live)[:, None]
    dskip, dbias = _repeat(0.0, 2)

    tiles = tl.cdiv(time, TILE)
    dpair += tl.program_id(0).to(tl.int64) * tl.num_programs(2) * tiles * N * LANES + tl.arange(0, LANES)
    first = index * (span // TILE)
    last = tl.minimum(first + span // TILE, tiles) - 1
    for back in range(last - first + 1):
        tile = row * tiles + last - back
        next_h = _load(checkpoints + tile * N * CHANNELS + c, live)
        next_rate = _load(carries + N * CHANNELS, live)
        t = (last - back) * TILE + tl.arange(0, TILE)[None, :]
        inside, at = live[:, None] & (t < time), (row * time + t) * channels + c[:, None]
        seen = tl.load(lookback + row * time + t, t < time, -1)
        inputs = _load(x + row * x_row + t * x_token + c[:, None], inside)
        raw = _load(dt + row * dt_row + t * dt_token + c[:, None], inside) + bias
        dout = _load(dy + at, inside)
        if z is not None:
            gate = _load(z + row * z_row + t * z_token + c[:, None], inside)
            dout *= gate * tl.sigmoid(gate)
        dskip += tl.sum(dout * inputs, 1)
        step = tl.where(seen < 0, 0.0, softplus(raw))
        steps, us, douts = _unstack(tl.where(seen == 0, WIPE, step)), _unstack(step * inputs), _unstack(dout)

        dus, dsteps = _repeat(0.0, TILE), _repeat(0.0, TILE)
        for n in range(N):
            hs: tl.tuple = (next_h,)
            rate = next_rate
            next_h = _load(checkpoints + (tile * N + n + 1) * CHANNELS + c, live & (n + 1 < N))
            next_rate = _load(carries + (N + n + 1) * CHANNELS, live & (n + 1 < N))
            grad = _load(carries + n * CHANNELS, live)
            dA_log = _load(sums + n * CHANNELS, live)
            BC = _load_for_all(pair + (tile * N + n) * 2 * TILE, 2 * TILE)
            decays: tl.tuple = ()
            for i in tl.static_range(TILE):
                decays += (tl.exp2(steps[i] * rate),)
                hs += (decays[i] * hs[i] + us[i] * BC[i],)
            drate = tl.zeros((LANES,), tl.float32)
            new_dus: tl.tuple = ()
            new_dsteps: tl.tuple = ()
            dBC: tl.tuple = ()
            for i in tl.static_range(TILE - 1, -1, -1):
                grad += douts[i] * BC[TILE + i]
                dBC = (_sum_pairs(grad * us[i], douts[i] * hs[i + 1], TILE),) + dBC
                new_dus = (dus[i] + grad * BC[i],) + new_dus
                grad *= decays[i]
                dlog = grad * hs[i]
                new_dsteps = (dsteps[i] + dlog * rate,) + new_dsteps
                drate += dlog * steps[i]
            dus, dsteps = new_dus, new_dsteps
            tl.store(carries + n * CHANNELS, grad, live)
            tl.store(sums + n * CHANNELS, dA_log + drate * rate * (1 / LOG2_E), live)
            tl.store(dpair + (tile * N + n) * LANES, _halve(_halve(_halve(_halve(dBC, 1), 2), 4), 8)[0])

        # Loading the inputs again, which the stores above force, frees their registers for that loop.
        real = tl.load(lookback + row * time + t, t < time, -1) >= 0
        inputs = _load(x + row * x_row + t * x_token + c[:, None], inside)
        raw = _load(dt + row * dt_row + t * dt_token + c[:, None], inside) + bias
        du = _stack(dus)
        draw = tl.where(real, (du * inputs + _stack(dsteps) * (1 / LOG2_E)) * tl.sigmoid(raw), 0.0)
        dbias += tl.sum(draw, 1)
        tl.store(dx + at, tl.where(real, softplus(raw), 0.0) * du + skip * dout, inside)
        tl.store(ddt + at, draw, inside)
    _store_vectors(sums + N * CHANNELS, (dskip, dbias), live, CHANNELS)
