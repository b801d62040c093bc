"""The gradients of the Mamba-1 scan, from the checkpoints that `_scan_walk` leaves.

A program goes through its span's tiles in reverse, and through each tile once for each of the N states. Every thread
owns two channels, which halves the shuffles that sum the gradients of B and C over the channels.
"""

from ..access_triton import load_float
from ..recurrence_triton import LOG2_E, softplus
from .vectors import LANES, STAGES, TILE, own_channels, rate_of, repeat, store_vectors, unstack

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error


@triton.jit
def _dot_in_thread(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(a * b, (LANES, 2)), 1)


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
def _stack(parts: tl.tuple) -> tl.tensor:
    for _level in tl.static_range(3):
        joined: tl.tuple = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    return tl.reshape(parts[0], (parts[0].shape[0], TILE))


@triton.jit
def _load_tile(
    sources: tl.tuple, strides: tl.tuple, lookback: tl.tensor, start: tl.tensor, time: int, live: tl.tensor
) -> tuple:
    """Each input as it is stored: converting it here would wait for the loads."""
    i = tl.arange(0, TILE)[None, :]
    inside, start = i < time - start, start.to(tl.int64)
    tiles: tl.tuple = ()
    for j in tl.static_range(len(sources)):
        tiles += (tl.load(sources[j] + start * strides[j] + i * strides[j], live[:, None] & inside, 0.0),)
    return tiles, tl.load(lookback + start + i, inside, -1)


@triton.jit(do_not_specialize=["time", "span", "has_state", "has_dfinal"])
def scan_backward(
    x: tl.tensor, dt: tl.tensor, z: tl.tensor, A_log: tl.tensor, D: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, lookback: tl.tensor, pair: tl.tensor, time: int, span: int, has_state: int,
    z_row: tl.int64, z_token: tl.int64, dfinal: tl.tensor, has_dfinal: int, dy: tl.tensor, checkpoints: tl.tensor,
    dsummaries: tl.tensor, carries: tl.tensor, dx: tl.tensor, ddt: tl.tensor, dpair: tl.tensor, sums: tl.tensor,
    CHANNELS: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` gets the span's share of the gradients of A_log, D and dt_bias, and `dpair` the block's of B and C.

    The loop over the N states cannot index registers, so each thread keeps their gradients and rates in `carries`.
    """
    c, live = own_channels(CHANNELS, BLOCK)
    index, spans, row = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    carries += (row * spans + index) * 2 * N * CHANNELS + c
    sums += (row * spans + index) * (N + 2) * CHANNELS + c
    for group in range(0, N, 16):
        ns = group + tl.arange(0, 16)[None, :]
        exists = live[:, None] & (ns < N)
        rates = rate_of(load_float(A_log + c[:, None] * N + ns, exists))
        dh = load_float(dfinal + (row * CHANNELS + c[:, None]) * N + ns, exists & (has_dfinal != 0))
        for later in range(1, spans - index):
            summary = dsummaries + ((row + 1) * spans - later) * (N + 1) * CHANNELS + c[:, None]
            total = load_float(summary + N * CHANNELS, live[:, None])
            dh = tl.exp2(total * rates) * dh + load_float(summary + ns * CHANNELS, exists)
        tl.store(carries[:, None] + ns * CHANNELS, dh, exists)
        tl.store(carries[:, None] + (N + ns) * CHANNELS, rates, exists)
        tl.store(sums[:, None] + ns * CHANNELS, 0.0, exists)
    skip = load_float(D + c, live)[:, None]
    bias = 0.0 if dt_bias is None else load_float(dt_bias + c, live)[:, None]
    dskip, dbias = repeat(0.0, 2, BLOCK)

    tiles, lane = tl.cdiv(time, TILE), tl.arange(0, LANES)
    dpair += tl.program_id(0).to(tl.int64) * tl.num_programs(2) * tiles * N * 2 * TILE + lane
    first = index * (span // TILE)
    last = tl.minimum(first + span // TILE, tiles) - 1
    at = row * time * CHANNELS + c[:, None]
    sources: tl.tuple = (x + at, dt + at, dy + at)
    strides: tl.tuple = (CHANNELS, CHANNELS, CHANNELS)
    if z is not None:
        sources, strides = sources + (z + row * z_row + c[:, None],), strides + (z_token,)
    lookback += row * time
    tokens, seen = _load_tile(sources, strides, lookback, last * TILE, time, live)
    for back in range(last - first + 1):
        tile, start = row * tiles + last - back, (last - back) * TILE
        inputs, dout = tokens[0].to(tl.float32), tokens[2].to(tl.float32)
        if z is not None:
            dout *= tokens[3].to(tl.float32) * tl.sigmoid(tokens[3].to(tl.float32))
        dskip += tl.sum(dout * inputs, 1)
        step = tl.where(seen < 0, 0.0, softplus(tokens[1].to(tl.float32) + bias))
        steps, us, douts = unstack(step), unstack(step * inputs), unstack(dout)
        wipes = unstack(tl.where(seen == 0, -float("inf"), 0.0))

        tl.debug_barrier()  # `carries` and `sums` may have been stored by other threads than load them
        dus, dsteps = repeat(0.0, TILE, BLOCK), repeat(0.0, TILE, BLOCK)
        for n in tl.range(N, num_stages=STAGES):
            hs: tl.tuple = (load_float(checkpoints + (tile * N + n) * CHANNELS + c, live),)
            rate = load_float(carries + (N + n) * CHANNELS, live)
            grad = load_float(carries + n * CHANNELS, live)
            dA_log = load_float(sums + n * CHANNELS, live)
            # With a value for each lane, the copy is a single instruction.
            BC = unstack(tl.load(pair + (tile * N + n) * 2 * TILE + lane, lane < 2 * TILE))
            decays: tl.tuple = ()
            for i in tl.static_range(TILE):
                decays += (tl.exp2(steps[i] * rate + wipes[i]),)
                hs += (decays[i] * hs[i] + us[i] * BC[i],)
            drate = tl.zeros((BLOCK,), tl.float32)
            new_dus: tl.tuple = ()
            new_dsteps: tl.tuple = ()
            dBC: tl.tuple = ()
            for i in tl.static_range(TILE - 1, -1, -1):
                grad += douts[i] * BC[TILE + i]
                dBC = (_sum_pairs(_dot_in_thread(grad, us[i]), _dot_in_thread(douts[i], hs[i + 1]), TILE),) + dBC
                new_dus = (dus[i] + grad * BC[i],) + new_dus
                grad *= decays[i]
                dlog = grad * hs[i]
                new_dsteps = (dsteps[i] + dlog * rate,) + new_dsteps
                drate += dlog * steps[i]
            dus, dsteps = new_dus, new_dsteps
            tl.store(carries + n * CHANNELS, grad, live)
            tl.store(sums + n * CHANNELS, dA_log + drate * rate * (1 / LOG2_E), live)
            half = _halve(_halve(_halve(dBC, 1), 2), 4)[0]
            tl.store(dpair + (tile * N + n) * 2 * TILE, half + tl.gather(half, lane ^ (2 * TILE), 0), lane < 2 * TILE)

        # The loads of the next tile are under way while this one's gradients are written.
        following = _load_tile(sources, strides, lookback, tl.maximum(start - TILE, 0), time, live)
        du, t = _stack(dus), tl.arange(0, TILE)[None, :]
        dstep = du * inputs + _stack(dsteps) * (1 / LOG2_E)
        draw = tl.where(seen < 0, 0.0, dstep * tl.sigmoid(tokens[1].to(tl.float32) + bias))
        dbias += tl.sum(draw, 1)
        here, inside = at + start.to(tl.int64) * CHANNELS + t * CHANNELS, live[:, None] & (t < time - start)
        tl.store(dx + here, step * du + skip * dout, inside)
        tl.store(ddt + here, draw, inside)
        tokens, seen = following
    store_vectors(sums + N * CHANNELS, (dskip, dbias), live, CHANNELS)
