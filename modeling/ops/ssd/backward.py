"""The gradients of the Mamba-2 scan, from the states that enter each chunk and the gradients of those that leave it.

A token's log decay acts on every path that crosses it: from the first state or an earlier token, to the last state or a
token from itself on. The first two kernels sum those paths by where they leave and where they arrive, and the third
turns the sums into the gradients of the steps. None uses atomics, so the result is repeatable.
"""

from .tiles import (
    FIELDS,
    FROM_START,
    RATE,
    SLOPE,
    STEP,
    TO_END,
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

# The fields of `paths`, (rows, chunks, heads, blocks of a head, fields, Q) in float32. What leaves a token is still to
# be multiplied by its step. Within the chunk: what LEAVES for later tokens, what ARRIVES from earlier ones, what a
# token gives ITSELF, and its x times dy (SKIP). Then, for each block of the state size: what goes TO_LAST state, what
# comes FROM_FIRST, and the rows' shares of what passes THROUGH from one to the other.
LEAVES, ARRIVES, ITSELF, SKIP, INNER_FIELDS = (tl.constexpr(i) for i in range(5))
TO_LAST, FROM_FIRST, THROUGH, OUTER_FIELDS = (tl.constexpr(i) for i in range(4))


@triton.jit
def _paths_of(paths: tl.tensor, index: tl.tensor, N: tl.constexpr, Q: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    return paths + index * (INNER_FIELDS + OUTER_FIELDS * ((N + BN - 1) // BN)) * Q


@triton.jit
def _diagonal(square: tl.tensor) -> tl.tensor:
    i = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(i[:, None] == i[None, :], square, 0.0), 1)


@triton.jit(do_not_specialize=["time"])
def ssd_input_gradients(
    table: tl.tensor, time: int, x: tl.tensor, x_row: tl.int64, x_token: tl.int64, x_head: tl.int64,
    B: tl.tensor, B_row: tl.int64, B_token: tl.int64, B_group: tl.int64,
    C: tl.tensor, C_row: tl.int64, C_token: tl.int64, C_group: tl.int64,
    dy: tl.tensor, dstates: tl.tensor, paths: tl.tensor, dscores_out: tl.tensor, D: tl.tensor, dx: tl.tensor,
    dx_token: tl.int64, OUTER_BN: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """dx, the paths within the chunk, and the gradient of B C^T over one part of a group's heads."""
    row, chunk, group, _n = place(G, 1, 1)
    start, chunks, blocks, i = chunk * Q, tl.cdiv(time, Q), (P + BP - 1) // BP, tl.arange(0, Q)
    count = (time - start).to(tl.int32)
    B += row * B_row + start * B_token + group * B_group
    C += row * C_row + start * C_token + group * C_group
    scores, dscores = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, Q), tl.float32)  # (from, to)
    for n in tl.static_range(0, N, BN):
        b = load_tile(B + n, B_token, count, N - n, Q, BN)
        scores = dot(b, tl.trans(load_tile(C + n, C_token, count, N - n, Q, BN)), scores)
    own_score = _diagonal(scores)
    first, last = own_heads(group, H, P, G, BP)
    for block in tl.range(first, last, num_stages=STAGES):
        head, p = block // blocks, block % blocks * BP
        entry = table + ((row * H + head) * chunks + chunk) * FIELDS * Q
        dstate = dstates + (((row * chunks + chunk) * H + head) * P + p) * N
        inputs = load_tile(x + row * x_row + start * x_token + head * x_head + p, x_token, count, P - p, Q, BP)
        dout = load_tile(dy + ((row * time + start) * H + head) * P + p, H * P, count, P - p, Q, BP)
        products = dot(inputs, tl.trans(dout), tl.zeros((Q, Q), tl.float32))
        # Not the diagonal of `products`: a tile that only tensor cores read takes a third buffer of shared memory.
        skip = tl.sum(inputs.to(tl.float32) * dout, 1)
        decays, step = decays_of(entry, Q, True), field_of(entry, STEP, Q)[:, None]
        dscores += products * decays * step
        mixing = scores * decays
        within = tl.where(i[:, None] < i[None, :], products * mixing, 0.0)
        sums = _paths_of(paths, (row * chunks + chunk) * H * blocks + block, N, Q, OUTER_BN) + i
        tl.store(sums + LEAVES * Q, tl.sum(within, 1))
        tl.store(sums + ARRIVES * Q, tl.sum(within * step, 0))
        tl.store(sums + ITSELF * Q, skip * own_score)
        tl.store(sums + SKIP * Q, skip)
        du = tl.zeros((Q, BP), tl.float32)  # u is x times its step
        for n in tl.static_range(0, N, BN):
            keys = b if n + BN >= N else load_tile(B + n, B_token, count, N - n, Q, BN)
            du = dot(keys, tl.trans(load_tile(dstate + n, N, P - p, N - n, BP, BN)), du)
        du = dot(mixing, dout, du * field_of(entry, TO_END, Q)[:, None])
        corner = dx + (row * time + start) * dx_token + head * P + p
        store_tile(corner, dx_token, count, P - p, du * step + tl.load(D + head).to(tl.float32) * dout)
    index = ((tl.program_id(2) * tl.num_programs(1) + row) * chunks + chunk) * G + group
    store_tile(dscores_out + index * Q * Q, Q, Q, Q, dscores)


@triton.jit(do_not_specialize=["time"])
def ssd_group_gradients(
    table: tl.tensor, time: int, x: tl.tensor, x_row: tl.int64, x_token: tl.int64, x_head: tl.int64,
    B: tl.tensor, B_row: tl.int64, B_token: tl.int64, B_group: tl.int64,
    C: tl.tensor, C_row: tl.int64, C_token: tl.int64, C_group: tl.int64,
    dy: tl.tensor, dstates: tl.tensor, paths: tl.tensor, dscores: tl.tensor, states: tl.tensor, dB_out: tl.tensor,
    dC_out: tl.tensor, dB_token: tl.int64, dC_token: tl.int64,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The paths that touch the states, and the gradients of B and C. Each part of a group has rows of its own."""
    row, chunk, group, n = place(G, N, BN)
    chunks, blocks, part = tl.cdiv(time, Q), (P + BP - 1) // BP, tl.program_id(2)
    chunk = chunks - 1 - chunk  # what the kernel before read last is still in the GPU's cache
    start, count = chunk * Q, (time - chunk * Q).to(tl.int32)
    B += row * B_row + start * B_token + group * B_group + n
    C += row * C_row + start * C_token + group * C_group + n
    b, c = load_tile(B, B_token, count, N - n, Q, BN), load_tile(C, C_token, count, N - n, Q, BN)
    dB, dC = tl.zeros((Q, BN), tl.float32), tl.zeros((Q, BN), tl.float32)
    first, last = own_heads(group, H, P, G, BP)
    for block in tl.range(first, last, num_stages=STAGES):
        head, p = block // blocks, block % blocks * BP
        entry = table + ((row * H + head) * chunks + chunk) * FIELDS * Q
        state = (((row * chunks + chunk) * H + head) * P + p) * N + n
        inputs = load_tile(x + row * x_row + start * x_token + head * x_head + p, x_token, count, P - p, Q, BP)
        dout = load_tile(dy + ((row * time + start) * H + head) * P + p, H * P, count, P - p, Q, BP)
        h = load_tile(states + state, N, P - p, N - n, BP, BN)
        dh = load_tile(dstates + state, N, P - p, N - n, BP, BN)
        sums = _paths_of(paths, (row * chunks + chunk) * H * blocks + block, N, Q, BN) + tl.arange(0, Q)
        sums += (INNER_FIELDS + n // BN * OUTER_FIELDS) * Q
        tl.store(sums + THROUGH * Q, _diagonal(dot(h, tl.trans(dh), tl.zeros((BP, BP), tl.float32))))
        # Each product is scaled afterwards. With scaled operands, Hopper's assembler waits for every part of a product.
        arriving = dot(dout, h, tl.zeros((Q, BN), tl.float32)) * field_of(entry, FROM_START, Q)[:, None]
        dC += arriving
        tl.store(sums + FROM_FIRST * Q, tl.sum(arriving * c, 1))
        leaving = dot(inputs, dh, tl.zeros((Q, BN), tl.float32)) * field_of(entry, TO_END, Q)[:, None]
        dB += leaving * field_of(entry, STEP, Q)[:, None]
        tl.store(sums + TO_LAST * Q, tl.sum(leaving * b, 1))
    # Loaded again, so that they take no shared memory during the loop.
    b, c = load_tile(B, B_token, count, N - n, Q, BN), load_tile(C, C_token, count, N - n, Q, BN)
    rows = part * tl.num_programs(1) + row
    square = load_tile(dscores + ((rows * chunks + chunk) * G + group) * Q * Q, Q, Q, Q, Q, Q)
    token, column = rows * time + start, group * N + n
    store_tile(dB_out + token * dB_token + column, dB_token, count, N - n, dot(square, c, dB))
    store_tile(dC_out + token * dC_token + column, dC_token, count, N - n, dot(tl.trans(square), b, dC))


@triton.jit(do_not_specialize=["time", "ddt_token"])
def ssd_step_gradients(
    table: tl.tensor, time: int, paths: tl.tensor, ddt: tl.tensor, ddt_token: tl.int64, sums: tl.tensor,
    H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
    BH: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of dt, and in `sums` the chunk's shares of those of A_log, D and dt_bias."""
    chunk, row, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    head, i = tl.program_id(2) * BH + tl.arange(0, BH)[:, None], tl.arange(0, Q)[None, :]
    live, blocks = head < H, (P + BP - 1) // BP
    entry = table + ((row * H + head) * chunks + chunk) * FIELDS * Q + i
    step = tl.load(entry + STEP * Q, live, 0.0)
    zeros = tl.zeros((BH, Q), tl.float32)
    arriving, left_before, direct, through, skip = zeros, zeros, zeros, zeros, zeros
    for block in range(blocks):
        inner = _paths_of(paths, ((row * chunks + chunk) * H + head) * blocks + block, N, Q, BN) + i
        leaves = tl.load(inner + LEAVES * Q, live, 0.0)
        arriving += tl.load(inner + ARRIVES * Q, live, 0.0) - leaves * step
        direct += leaves + tl.load(inner + ITSELF * Q, live, 0.0)
        skip += tl.load(inner + SKIP * Q, live, 0.0)
        for n in tl.static_range((N + BN - 1) // BN):
            outer = inner + (INNER_FIELDS + n * OUTER_FIELDS) * Q
            arriving += tl.load(outer + FROM_FIRST * Q, live, 0.0)
            direct += tl.load(outer + TO_LAST * Q, live, 0.0)
            left_before += tl.load(outer + TO_LAST * Q - 1, live & (i > 0), 0.0)
            through += tl.load(outer + THROUGH * Q, live, 0.0)
    left_before *= tl.load(entry + STEP * Q - 1, live & (i > 0), 0.0)
    whole = tl.load(table + (((row * H + head) * chunks + chunk) * FIELDS + FROM_START) * Q + Q - 1, live, 0.0)
    dlog = tl.cumsum(arriving, 1, reverse=True) + tl.cumsum(left_before, 1) + tl.sum(through, 1)[:, None] * whole
    dstep = dlog * tl.load(entry + RATE * Q, live, 0.0)
    draw = (dstep + direct) * tl.load(entry + SLOPE * Q, live, 0.0)
    token = chunk * Q + i
    tl.store(ddt + (row * time + token) * ddt_token + head, draw, live & (token < time))
    sums += (row * chunks + chunk) * 3 * H + head
    tl.store(sums, tl.sum(dstep * step, 1)[:, None], live)
    tl.store(sums + H, tl.sum(skip, 1)[:, None], live)
    tl.store(sums + 2 * H, tl.sum(draw, 1)[:, None], live)
