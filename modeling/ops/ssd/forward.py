"""The forward kernels of the Mamba-2 scan.

`ssd_steps` works out each token's step and decays, `ssd_states` carries the state across the chunks in float32, and
`ssd_outputs` then does all chunks at once on the tensor cores.

Given `records`, they take one row that holds several sequences, whose states lie in the pool.
"""

from ..access import LOG_PERIOD
from ..access_triton import (
    LOG_AT,
    address,
    chunks_before,
    find_chunk,
    is_kept,
    load_float,
    logged_tokens,
    record,
)
from ..narrow_triton import state_address, store_state
from ..recurrence_triton import LOG2_E, silu_slope, softplus
from .tiles import (
    COARSE,
    FIELDS,
    FINE,
    FROM_START,
    RATE,
    SLOPE,
    STEP,
    TO_END,
    WEIGHT,
    WIPE,
    decays_of,
    dot,
    field_of,
    load_tile,
    own_heads,
    place,
    store_tile,
)

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_LOG_ENTRIES = tl.constexpr(LOG_PERIOD - 1)


@triton.jit
def _tokens(records: tl.tensor, sequences: int, chunk: tl.tensor, time: int, Q: tl.constexpr) -> tuple:
    """A chunk's first token, and how many tokens its sequence has from there on."""
    if records is None:
        start, count = chunk * Q, (time - chunk * Q).to(tl.int32)
    else:
        sequence, first = find_chunk(records, sequences, chunk.to(tl.int32), Q)
        _, start, count, _past = record(records, sequence)
        start, count = start + first, count - first
    return start, count


@triton.jit
def log_columns(
    addresses: tl.tensor, slot: tl.tensor, head: tl.tensor, p: tl.tensor, n: tl.tensor, H: tl.constexpr,
    P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
) -> tuple:  # fmt: skip
    """Where the first entry of a slot's log holds a head's dt * x, B and log decay, and the width of an entry."""
    width: tl.constexpr = H * P + G * N + H
    log = address(addresses, LOG_AT, tl.float32) + slot * _LOG_ENTRIES * width
    return log + head * P + p, log + H * P + head // (H // G) * N + n, log + H * P + G * N + head, width


@triton.jit
def fold_log(
    h: tl.tensor, added: tl.tensor, B: tl.tensor, decay: tl.tensor, width: int, count: int, rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A tile of the state after the log's first `count` entries. `rows` and `columns` say which of its own exist."""
    for j in range(count):
        outer = load_float(added[:, None] + j * width, rows[:, None]) * load_float(
            B[None, :] + j * width, columns[None, :]
        )
        h = h * tl.exp(tl.load(decay + j * width)) + outer
    return h


@triton.jit(do_not_specialize=["time", "dt_row", "dt_token", "sequences"])
def ssd_steps(
    table: tl.tensor, dt: tl.tensor, dt_row: tl.int64, dt_token: tl.int64, A_log: tl.tensor, dt_bias: tl.tensor,
    lookback: tl.tensor, lowest: float, highest: float, time: int, records: tl.tensor, sequences: int,
    H: tl.constexpr, Q: tl.constexpr, BH: tl.constexpr,
) -> None:  # fmt: skip
    chunk, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, i = tl.program_id(2) * BH + tl.arange(0, BH)[:, None], tl.arange(0, Q)[None, :]
    start, count = _tokens(records, sequences, chunk, time, Q)
    t, live = start + i, head < H
    seen = tl.load(lookback + row * time + t, i < count, -1) if records is None else tl.where(i < count, 1, -1)
    raw = tl.load(dt + row * dt_row + t * dt_token + head, live & (i < count), 0.0).to(tl.float32)
    raw += tl.load(dt_bias + head, live, 0.0).to(tl.float32)
    free = softplus(raw)
    step = tl.where(seen < 0, 0.0, tl.where(free < lowest, lowest, tl.where(free > highest, highest, free)))
    rate = -tl.exp(tl.load(A_log + head, live, 0.0).to(tl.float32))
    log = tl.where(seen == 0, WIPE, tl.maximum(step * LOG2_E * rate, WIPE))
    # Sums of multiples of 1/256 are exact, so differences of them keep a slow decay that follows a strong one.
    rounded = tl.ceil(log * 256) / 256
    coarse, fine = tl.cumsum(rounded, 1), tl.cumsum(log - rounded, 1)
    to_end = tl.exp2((tl.sum(rounded, 1)[:, None] - coarse) + (tl.sum(log - rounded, 1)[:, None] - fine))
    entry = table + ((row * H + head) * tl.num_programs(0) + chunk) * FIELDS * Q + i
    tl.store(entry + STEP * Q, step, live)
    tl.store(entry + COARSE * Q, coarse, live)
    tl.store(entry + FINE * Q, fine, live)
    tl.store(entry + FROM_START * Q, tl.exp2(coarse + fine), live)
    tl.store(entry + TO_END * Q, to_end, live)
    tl.store(entry + WEIGHT * Q, to_end * step, live)
    tl.store(entry + SLOPE * Q, tl.where((seen >= 0) & (step == free), tl.sigmoid(raw), 0.0), live)
    tl.store(entry + RATE * Q, tl.where(log > WIPE, rate, 0.0), live)


@triton.jit(do_not_specialize=["time", "has_first", "reverse"])
def ssd_states(
    table: tl.tensor, time: int,
    values: tl.tensor, v_row: tl.int64, v_token: tl.int64, v_head: tl.int64,
    keys: tl.tensor, k_row: tl.int64, k_token: tl.int64, k_group: tl.int64,
    first: tl.tensor, has_first: int, reverse: int, states: tl.tensor, last: tl.tensor, records: tl.tensor,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr, NARROW: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up outer products of x and B over the chunks, or in reverse those of dy and C.

    With `records`, a program takes a sequence and `first` is the address table.
    """
    row, head, p_block, n = place((P + BP - 1) // BP, N, BN)
    p, chunks = p_block.to(tl.int32) * BP, tl.cdiv(time, Q)
    corner = (head * P + p) * N + n
    if records is None:
        values += row * v_row
        keys += row * k_row
        table += (row * H + head) * chunks * FIELDS * Q
        states += row * chunks * H * P * N
        last += row * H * P * N
        h = load_tile(first + row * H * P * N + corner, N, (P - p) * has_first, N - n, BP, BN)
        length = time
    else:
        slot, token, length, past = record(records, row)
        if length == 0:
            return
        before, logged = chunks_before(records, tl.program_id(1), Q).to(tl.int64), logged_tokens(records, row)
        values += token * v_token
        keys += token * k_token
        table += (head * (chunks + tl.num_programs(1) - 1) + before) * FIELDS * Q
        states += before * H * P * N
        last = state_address(first, NARROW) + slot * H * P * N
        h = load_tile(last + corner, N, tl.where(past > logged, P - p, 0), N - n, BP, BN).to(tl.float32)
        rows, columns = p + tl.arange(0, BP), n + tl.arange(0, BN)
        added, B, decay_at, width = log_columns(first, slot, head, rows, columns, H, P, G, N)
        h = fold_log(h, added, B, decay_at, width, logged, rows < P, columns < N)
        chunks = tl.cdiv(length, Q)
    values += head * v_head + p
    keys += head // (H // G) * k_group + n
    field = tl.where(reverse != 0, FROM_START, WEIGHT)
    for i in tl.range(chunks, num_stages=STAGES):
        chunk = tl.where(reverse != 0, chunks - 1 - i, i)
        start, count = chunk.to(tl.int64) * Q, length - chunk * Q
        entry = table + chunk * FIELDS * Q
        # Loaded as (BP, Q). Triton prefetches a tile that is transposed later into registers, and waits for it at once.
        t, j = tl.arange(0, Q)[None, :], tl.arange(0, BP)[:, None]
        v = tl.load(values + (start + t) * v_token + j, (t < count) & (j < P - p), 0.0)
        k = load_tile(keys + start * k_token, k_token, count, N - n, Q, BN)
        store_tile(states + chunk.to(tl.int64) * H * P * N + corner, N, P - p, N - n, h)
        h = dot(v * field_of(entry, field, Q)[None, :], k, h * tl.load(entry + FROM_START * Q + Q - 1))
    if records is None:
        store_tile(last + corner, N, P - p, N - n, h)
    else:
        index, kept = (head * P + rows[:, None]) * N + columns[None, :], (rows < P)[:, None] & (columns < N)[None, :]
        store_state(last + index, h, kept & is_kept(first), index, first, past + length)


@triton.jit(do_not_specialize=["time", "sequences"])
def ssd_outputs(
    table: tl.tensor, time: int, x: tl.tensor, x_row: tl.int64, x_token: tl.int64, x_head: tl.int64,
    B: tl.tensor, B_row: tl.int64, B_token: tl.int64, B_group: tl.int64,
    C: tl.tensor, C_row: tl.int64, C_token: tl.int64, C_group: tl.int64,
    z: tl.tensor, z_row: tl.int64, z_token: tl.int64, z_head: tl.int64,
    D: tl.tensor, states: tl.tensor, out: tl.tensor, dy: tl.tensor, dz: tl.tensor, records: tl.tensor, sequences: int,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y to `out`. Given dy, it writes dz, and to `out` the gradient of y before the gate."""
    row, chunk, group, _n = place(G, 1, 1)
    chunks, blocks = tl.cdiv(time, Q) + sequences - 1, (P + BP - 1) // BP
    chunk = chunks - 1 - chunk  # the last states are still in the GPU's cache
    start, count = _tokens(records, sequences, chunk, time, Q)
    if count <= 0:
        return
    B += row * B_row + start * B_token + group * B_group
    C += row * C_row + start * C_token + group * C_group
    scores = tl.zeros((Q, Q), tl.float32)
    for n in tl.static_range(0, N, BN):
        c = load_tile(C + n, C_token, count, N - n, Q, BN)
        scores = dot(c, tl.trans(load_tile(B + n, B_token, count, N - n, Q, BN)), scores)
    first, last = own_heads(group, H, P, G, BP)
    for block in tl.range(first, last, num_stages=STAGES):
        head, p = block // blocks, block % blocks * BP
        entry = table + ((row * H + head) * chunks + chunk) * FIELDS * Q
        state = states + (((row * chunks + chunk) * H + head) * P + p) * N
        inputs = load_tile(x + row * x_row + start * x_token + head * x_head + p, x_token, count, P - p, Q, BP)
        y = tl.zeros((Q, BP), tl.float32)
        for n in tl.static_range(0, N, BN):
            keys = c if n + BN >= N else load_tile(C + n, C_token, count, N - n, Q, BN)
            y = dot(keys, tl.trans(load_tile(state + n, N, P - p, N - n, BP, BN)), y)
        mixing = scores * decays_of(entry, Q, False) * field_of(entry, STEP, Q)[None, :]
        y = dot(mixing, inputs, y * field_of(entry, FROM_START, Q)[:, None]) + tl.load(D + head).to(tl.float32) * inputs
        corner = ((row * time + start) * H + head) * P + p
        if z is not None:
            gate = load_tile(z + row * z_row + start * z_token + head * z_head + p, z_token, count, P - p, Q, BP)
            gate = gate.to(tl.float32)
            if dy is not None:
                dout = load_tile(dy + corner, H * P, count, P - p, Q, BP).to(tl.float32)
                store_tile(dz + corner, H * P, count, P - p, dout * y * silu_slope(gate))
                y = dout
            y *= gate * tl.sigmoid(gate)
        store_tile(out + corner, H * P, count, P - p, y)
