"""The Mamba-2 scan in Triton.

`_ssd_steps` works out each token's step and decays, `_ssd_states` carries the state across the chunks in float32,
and `_ssd_outputs` then does all chunks at once on the tensor cores. The backward computes the states again, carries
their gradients the other way with the same kernel, and uses no atomics, so it is repeatable.

Given `records`, the three forward kernels take one row that holds several sequences, whose states lie in the pool.
"""

from typing import Protocol

import torch
from torch import Tensor

from ..access import LOG_PERIOD
from ..access_triton import (
    LOG_AT,
    STATE_AT,
    address,
    chunks_before,
    find_chunk,
    is_kept,
    load_float,
    logged_tokens,
    record,
)
from ..autograd import Context, once_differentiable
from ..launch import launch
from ..numerics import cast, ceil_div, most_chunks
from ..pieces import empty_gradient
from ..recurrence_triton import LOG2_E, lookback_of, silu_slope, softplus, unit_stride
from ..segments import Segments

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# By bytes of an element: the tokens of a chunk (Q), and the blocks of the head (BP) and of the state size (BN).
BLOCKS = {2: {"Q": 64, "BP": 64, "BN": 64}, 4: {"Q": 32, "BP": 32, "BN": 32}}
STATES = {"num_warps": 4, "num_stages": 4}
OUTPUTS = {"num_warps": 4, "num_stages": 2}
HEAD_GRADIENTS = {"num_warps": 4, "num_stages": 2}
GROUP_GRADIENTS = {"num_warps": 4, "num_stages": 2}
HEADS_PER_PROGRAM = 16  # of the group gradients

# The fields of the table that `_ssd_steps` writes, (rows, heads, chunks, FIELDS, Q) in float32:
# STEP; the running sum of the log2 decays as COARSE + FINE; the decay FROM_START and TO_END of the chunk;
# TO_END times STEP (WEIGHT); and the derivatives of the step by dt (SLOPE) and of the log decay by the step (RATE).
STEP, COARSE, FINE, FROM_START, TO_END, WEIGHT, SLOPE, RATE, FIELDS = (tl.constexpr(i) for i in range(9))
_LOG_ENTRIES = tl.constexpr(LOG_PERIOD - 1)
WIPE = tl.constexpr(-200.0)  # a log2 decay that leaves exactly nothing in float32


def ssd_triton(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    z: Tensor | None,
    state: Tensor | None,
    segments: Segments,
    dt_limit: tuple[float, float],
) -> tuple[Tensor, Tensor]:
    return _Ssd.apply(
        dt_limit,
        *(unit_stride(t) for t in (x, dt, A_log, cast(B, x.dtype), cast(C, x.dtype), D, dt_bias)),
        None if z is None else unit_stride(z),
        None if state is None else state.float().contiguous(),
        lookback_of(segments, x.device),
    )


def ssd_prompts(
    x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor, z: Tensor | None,
    dt_limit: tuple[float, float], addresses: Tensor, records: Tensor, y: Tensor,
) -> None:  # fmt: skip
    """Writes the prompts' outputs to y, and carries their slots' states on. All tokens lie in one row."""
    plan = _Plan(dt_limit, (x, dt, A_log, B, C, D, dt_bias, z, None, None), records)
    states = x.new_empty(plan.chunks, *plan.state_shape)
    grid = (plan.heads * plan.p_blocks * plan.n_blocks, len(records))
    plan.run(_ssd_states, grid, STATES, *_strided(x), *_strided(B), addresses, 0, 0, states, None, records)
    plan.outputs(states, out=y)


def _strided(tensor: Tensor) -> tuple:
    """A lone row's stride is never used. It is passed as 0, since Triton compiles again when its alignment changes."""
    return tensor, tensor.stride(0) if tensor.shape[0] > 1 else 0, *tensor.stride()[1:3]


class _Plan:
    """The sizes and the table of one call, and the launches that the forward and the backward share."""

    def __init__(self, limit: tuple[float, float], inputs: tuple, records: Tensor | None = None):
        self.x, dt, A_log, self.B, self.C, self.D, dt_bias, self.z, _, lookback = inputs
        self.rows, self.time, self.heads, head_dim = self.x.shape
        self.groups, size = self.B.shape[2:]
        blocks = BLOCKS[self.x.element_size()]
        self.sequences = (records, 1 if records is None else len(records))
        self.chunks = most_chunks(self.time, self.sequences[1], blocks["Q"])
        self.p_blocks, self.n_blocks = ceil_div(head_dim, blocks["BP"]), ceil_div(size, blocks["BN"])
        self.head_grid = (self.chunks * self.heads * self.p_blocks, self.rows)
        self.constants = {"H": self.heads, "P": head_dim, "G": self.groups, "N": size, **blocks}
        self.state_shape = (self.heads, head_dim, size)
        self.table = self.floats(self.rows, self.heads, self.chunks, FIELDS.value, blocks["Q"])
        grid = (self.chunks, self.rows, ceil_div(self.heads, 8))
        arguments = (self.table, dt, *dt.stride()[:2], A_log, dt_bias, lookback, *limit, self.time, *self.sequences)
        launch(_ssd_steps, grid, *arguments, H=self.heads, Q=blocks["Q"], BH=8)

    def floats(self, *shape: int) -> Tensor:
        return self.x.new_empty(*shape, dtype=torch.float32)

    def run(
        self, kernel: triton.JITFunction, grid: tuple[int, ...], settings: dict[str, int], *arguments: object
    ) -> None:
        options: dict[str, int] = {**self.constants, **settings}
        launch(kernel, grid, self.table, self.time, *arguments, **options)

    def carry(self, values: Tensor, keys: Tensor, first: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
        """The state on entering each chunk, in x's dtype, and the one after the last, in float32."""
        states = self.x.new_empty(self.rows, self.chunks, *self.state_shape)
        last = self.floats(self.rows, *self.state_shape)
        grid = (self.heads * self.p_blocks * self.n_blocks, self.rows)
        given = (last, 0) if first is None else (first, 1)
        self.run(
            _ssd_states, grid, STATES, *_strided(values), *_strided(keys), *given, int(reverse), states, last, None
        )
        return states, last

    def operands(self) -> tuple:
        return *_strided(self.x), *_strided(self.B), *_strided(self.C)

    def outputs(
        self, states: Tensor, dy: Tensor | None = None, dz: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.x.new_empty(*self.x.shape) if out is None else out
        gate = (None, 0, 0, 0) if self.z is None else _strided(self.z)
        self.run(
            _ssd_outputs, self.head_grid, OUTPUTS, *self.operands(), *gate, self.D, states, out, dy, dz, *self.sequences
        )
        return out


class _Context(Context, Protocol):
    limit: tuple[float, float]


class _Ssd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, limit: tuple[float, float], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        plan = _Plan(limit, inputs)
        states, final = plan.carry(plan.x, plan.B, inputs[-2], reverse=False)
        ctx.save_for_backward(*inputs)
        ctx.limit = limit
        ctx.set_materialize_grads(False)
        return plan.outputs(states), final

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        x, dt, _, B, C, D, _, z, state, _ = inputs = ctx.saved_tensors
        plan = _Plan(ctx.limit, inputs)
        states, _ = plan.carry(x, B, state, reverse=False)
        dy, dz = x.new_zeros(x.shape) if dy is None else dy.contiguous(), None
        if z is not None:
            dz = z.new_empty(z.shape)
            dy = plan.outputs(states, dy, dz)
        dstates, dstate = plan.carry(dy, C, None if dfinal is None else dfinal.contiguous(), reverse=True)
        shared = (*plan.operands(), dy, states, dstates)

        dx, ddt = empty_gradient(x), plan.floats(*dt.shape, plan.p_blocks)
        sums = plan.floats(plan.rows * plan.chunks * plan.p_blocks, 3, plan.heads)
        plan.run(_ssd_head_gradients, plan.head_grid, HEAD_GRADIENTS, *shared, D, dx, dx.stride(1), ddt, sums)
        trained = ctx.needs_input_grad[3] or any(ctx.needs_input_grad[6:8])
        dA_log, dD, dbias = sums.sum(0).unbind() if trained else [None] * 3

        parts = ceil_div(plan.heads // plan.groups, HEADS_PER_PROGRAM)
        dB, dC = empty_gradient(B), empty_gradient(C)
        shares = None if parts == 1 else plan.floats(2, parts * plan.rows, *B.shape[1:])
        outputs = (dB, dC) if shares is None else shares.unbind()
        grid = (plan.chunks * plan.groups * plan.n_blocks, plan.rows, parts)
        plan.run(_ssd_group_gradients, grid, GROUP_GRADIENTS, *shared, *outputs, *(t.stride(1) for t in outputs))
        if shares is not None:
            for grad, total in zip((dB, dC), shares.unflatten(1, (parts, -1)).sum(1).unbind()):
                grad.copy_(total)
        ddt = empty_gradient(dt).copy_(ddt.squeeze(-1) if plan.p_blocks == 1 else ddt.sum(-1))
        return None, dx, ddt, dA_log, dB, dC, dD, dbias, dz, None if state is None else dstate, None


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a b, with `a` rounded to b's dtype."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _tile(corner: tl.tensor, stride: int, rows: int, columns: int, R: tl.constexpr, C: tl.constexpr) -> tuple:
    """The pointers and the mask of an (R, C) tile, of which `rows` by `columns` exist."""
    i, j = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    return corner + i.to(tl.int64) * stride + j, (i < rows) & (j < columns)


@triton.jit
def _load(corner: tl.tensor, stride: int, rows: int, columns: int, R: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    pointers, mask = _tile(corner, stride, rows, columns, R, C)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(corner: tl.tensor, stride: int, rows: int, columns: int, tile: tl.tensor) -> None:
    pointers, mask = _tile(corner, stride, rows, columns, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, mask)


@triton.jit
def _field(entry: tl.tensor, field: int, Q: tl.constexpr) -> tl.tensor:
    return tl.load(entry + field * Q + tl.arange(0, Q))


@triton.jit
def _decays(entry: tl.tensor, Q: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """(to, from): the decay between two tokens of a chunk, and 0 against the direction of time."""
    i, coarse, fine = tl.arange(0, Q), _field(entry, COARSE, Q), _field(entry, FINE, Q)
    logs = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    if TRANSPOSED:
        logs = tl.where(i[:, None] <= i[None, :], -logs, WIPE)
    else:
        logs = tl.where(i[:, None] >= i[None, :], logs, WIPE)
    return tl.exp2(logs)


@triton.jit
def _place(OUTER: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's row, chunk, head or group, and first index along SIZE."""
    blocks = (SIZE + BLOCK - 1) // BLOCK
    chunk, outer = tl.program_id(0) // (blocks * OUTER), tl.program_id(0) // blocks % OUTER
    return tl.program_id(1).to(tl.int64), chunk.to(tl.int64), outer.to(tl.int64), tl.program_id(0) % blocks * BLOCK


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
def _ssd_steps(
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
def _ssd_states(
    table: tl.tensor, time: int,
    values: tl.tensor, v_row: tl.int64, v_token: tl.int64, v_head: tl.int64,
    keys: tl.tensor, k_row: tl.int64, k_token: tl.int64, k_group: tl.int64,
    first: tl.tensor, has_first: int, reverse: int, states: tl.tensor, last: tl.tensor, records: tl.tensor,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up outer products of x and B over the chunks, or in reverse those of dy and C.

    With `records`, a program takes a sequence and `first` is the address table.
    """
    row, head, p_block, n = _place((P + BP - 1) // BP, N, BN)
    p, chunks = p_block.to(tl.int32) * BP, tl.cdiv(time, Q)
    corner = (head * P + p) * N + n
    if records is None:
        values += row * v_row
        keys += row * k_row
        table += (row * H + head) * chunks * FIELDS * Q
        states += row * chunks * H * P * N
        last += row * H * P * N
        h = _load(first + row * H * P * N + corner, N, (P - p) * has_first, N - n, BP, BN)
        length, written = time, P - p
    else:
        slot, token, length, past = record(records, row)
        if length == 0:
            return
        before, logged = chunks_before(records, tl.program_id(1), Q).to(tl.int64), logged_tokens(records, row)
        values += token * v_token
        keys += token * k_token
        table += (head * (chunks + tl.num_programs(1) - 1) + before) * FIELDS * Q
        states += before * H * P * N
        last = address(first, STATE_AT, tl.float32) + slot * H * P * N
        h = _load(last + corner, N, tl.where(past > logged, P - p, 0), N - n, BP, BN)
        rows, columns = p + tl.arange(0, BP), n + tl.arange(0, BN)
        added, B, decay_at, width = log_columns(first, slot, head, rows, columns, H, P, G, N)
        h = fold_log(h, added, B, decay_at, width, logged, rows < P, columns < N)
        chunks, written = tl.cdiv(length, Q), tl.where(is_kept(first), P - p, 0)
    values += head * v_head + p
    keys += head // (H // G) * k_group + n
    field = tl.where(reverse != 0, FROM_START, WEIGHT)
    decays = table + FROM_START * Q + Q - 1
    decay = tl.load(decays + tl.where(reverse != 0, chunks - 1, 0) * FIELDS * Q)
    for i in range(chunks):
        chunk = tl.where(reverse != 0, chunks - 1 - i, i)
        start, count = chunk.to(tl.int64) * Q, length - chunk * Q
        following = tl.load(decays + tl.where(reverse != 0, chunk - 1, chunk + 1) * FIELDS * Q, i + 1 < chunks, 0.0)
        # Loaded as (BP, Q). Triton prefetches a tile that is transposed later into registers, and waits for it at once.
        t, j = tl.arange(0, Q)[None, :], tl.arange(0, BP)[:, None]
        v = tl.load(values + (start + t) * v_token + j, (t < count) & (j < P - p), 0.0)
        k = _load(keys + start * k_token, k_token, count, N - n, Q, BN)
        _store(states + chunk.to(tl.int64) * H * P * N + corner, N, P - p, N - n, h)
        h = _dot(v * _field(table + chunk * FIELDS * Q, field, Q)[None, :], k, h * decay)
        decay = following
    _store(last + corner, N, written, N - n, h)


@triton.jit(do_not_specialize=["time", "sequences"])
def _ssd_outputs(
    table: tl.tensor, time: int, x: tl.tensor, x_row: tl.int64, x_token: tl.int64, x_head: tl.int64,
    B: tl.tensor, B_row: tl.int64, B_token: tl.int64, B_group: tl.int64,
    C: tl.tensor, C_row: tl.int64, C_token: tl.int64, C_group: tl.int64,
    z: tl.tensor, z_row: tl.int64, z_token: tl.int64, z_head: tl.int64,
    D: tl.tensor, states: tl.tensor, out: tl.tensor, dy: tl.tensor, dz: tl.tensor, records: tl.tensor, sequences: int,
    H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y to `out`. Given dy, it writes dz, and to `out` the gradient of y before the gate."""
    row, chunk, head, p = _place(H, P, BP)
    start, count = _tokens(records, sequences, chunk, time, Q)
    if count <= 0:
        return
    chunks, group = tl.cdiv(time, Q) + sequences - 1, head // (H // G)
    entry = table + ((row * H + head) * chunks + chunk) * FIELDS * Q
    B += row * B_row + start * B_token + group * B_group
    C += row * C_row + start * C_token + group * C_group
    states += (((row * chunks + chunk) * H + head) * P + p) * N
    inputs = _load(x + row * x_row + start * x_token + head * x_head + p, x_token, count, P - p, Q, BP)
    scores, y = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, BP), tl.float32)
    for n in range(0, N, BN):
        c = _load(C + n, C_token, count, N - n, Q, BN)
        scores = _dot(c, tl.trans(_load(B + n, B_token, count, N - n, Q, BN)), scores)
        y = _dot(c, tl.trans(_load(states + n, N, P - p, N - n, BP, BN)), y)
    scores *= _decays(entry, Q, False) * _field(entry, STEP, Q)[None, :]
    y = _dot(scores, inputs, y * _field(entry, FROM_START, Q)[:, None]) + tl.load(D + head).to(tl.float32) * inputs
    corner = ((row * time + start) * H + head) * P + p
    if z is not None:
        gate = _load(z + row * z_row + start * z_token + head * z_head + p, z_token, count, P - p, Q, BP).to(tl.float32)
        if dy is not None:
            dout = _load(dy + corner, H * P, count, P - p, Q, BP).to(tl.float32)
            _store(dz + corner, H * P, count, P - p, dout * y * silu_slope(gate))
            y = dout
        y *= gate * tl.sigmoid(gate)
    _store(out + corner, H * P, count, P - p, y)


@triton.jit(do_not_specialize=["time"])
def _ssd_head_gradients(
    table: tl.tensor, time: int, x: tl.tensor, x_row: tl.int64, x_token: tl.int64, x_head: tl.int64,
    B: tl.tensor, B_row: tl.int64, B_token: tl.int64, B_group: tl.int64,
    C: tl.tensor, C_row: tl.int64, C_token: tl.int64, C_group: tl.int64,
    dy: tl.tensor, states: tl.tensor, dstates: tl.tensor, D: tl.tensor, dx: tl.tensor, dx_token: tl.int64,
    ddt: tl.tensor, sums: tl.tensor, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """dx, and this block's share of the gradients of dt and, in `sums`, of A_log, D and dt_bias."""
    row, chunk, head, p = _place(H, P, BP)
    start, chunks, group, i = chunk * Q, tl.cdiv(time, Q), head // (H // G), tl.arange(0, Q)
    count = (time - start).to(tl.int32)
    entry = table + ((row * H + head) * chunks + chunk) * FIELDS * Q
    B += row * B_row + start * B_token + group * B_group
    C += row * C_row + start * C_token + group * C_group
    state = (((row * chunks + chunk) * H + head) * P + p) * N
    corner = ((row * time + start) * H + head) * P + p
    inputs = _load(x + row * x_row + start * x_token + head * x_head + p, x_token, count, P - p, Q, BP)
    dout = _load(dy + corner, H * P, count, P - p, Q, BP)
    scores = tl.zeros((Q, Q), tl.float32)  # (from, to)
    carried, du = tl.zeros((Q, BP), tl.float32), tl.zeros((Q, BP), tl.float32)  # u is x times its step
    through = tl.zeros((BP,), tl.float32)
    for n in range(0, N, BN):
        b, c = _load(B + n, B_token, count, N - n, Q, BN), _load(C + n, C_token, count, N - n, Q, BN)
        h = _load(states + state + n, N, P - p, N - n, BP, BN)
        dh = _load(dstates + state + n, N, P - p, N - n, BP, BN)
        scores = _dot(b, tl.trans(c), scores)
        carried = _dot(c, tl.trans(h), carried)
        du = _dot(b, tl.trans(dh), du)
        through += tl.sum(h.to(tl.float32) * dh, 1)

    # A token's log decay acts on every path that crosses it: from the first state or an earlier token, to the last
    # state or a token from itself on. Paths within the chunk count where they arrive, less where they leave.
    step = _field(entry, STEP, Q)
    du *= _field(entry, TO_END, Q)[:, None]
    leaving = tl.sum(du * inputs, 1) * step
    arriving = tl.sum(carried * dout, 1) * _field(entry, FROM_START, Q)
    scores *= _decays(entry, Q, True)
    products = _dot(inputs, tl.trans(dout), tl.zeros((Q, Q), tl.float32))
    dskip = tl.sum(tl.where(i[:, None] == i[None, :], products, 0.0))
    paths = tl.where(i[:, None] < i[None, :], products * scores * step[:, None], 0.0)
    arriving += tl.sum(paths, 0) - tl.sum(paths, 1)
    du = _dot(scores, dout, du)
    dx += (row * time + start) * dx_token + head * P + p
    _store(dx, dx_token, count, P - p, du * step[:, None] + tl.load(D + head).to(tl.float32) * dout)
    direct = tl.sum(du * inputs, 1)
    dlog = tl.sum(tl.where(i[None, :] >= i[:, None], arriving[None, :], leaving[None, :]), 1)
    dlog += tl.sum(through) * tl.load(entry + FROM_START * Q + Q - 1)
    dstep = dlog * _field(entry, RATE, Q)
    draw = (dstep + direct) * _field(entry, SLOPE, Q)

    blocks = (P + BP - 1) // BP
    tl.store(ddt + ((row * time + start + i) * H + head) * blocks + p // BP, draw, i < count)
    sums += ((row * chunks + chunk) * blocks + p // BP) * 3 * H + head
    tl.store(sums, tl.sum(dstep * step))
    tl.store(sums + H, dskip)
    tl.store(sums + 2 * H, tl.sum(draw))


@triton.jit(do_not_specialize=["time"])
def _ssd_group_gradients(
    table: tl.tensor, time: int, x: tl.tensor, x_row: tl.int64, x_token: tl.int64, x_head: tl.int64,
    B: tl.tensor, B_row: tl.int64, B_token: tl.int64, B_group: tl.int64,
    C: tl.tensor, C_row: tl.int64, C_token: tl.int64, C_group: tl.int64,
    dy: tl.tensor, states: tl.tensor, dstates: tl.tensor, dB_out: tl.tensor, dC_out: tl.tensor, dB_token: tl.int64,
    dC_token: tl.int64, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of B and C, summed over one part of the group's heads. Each part has rows of its own."""
    row, chunk, group, n = _place(G, N, BN)
    start, chunks, blocks = chunk * Q, tl.cdiv(time, Q), (P + BP - 1) // BP
    count = (time - start).to(tl.int32)
    part, share = tl.program_id(2), tl.cdiv(H // G, tl.num_programs(2))
    dB, dC = tl.zeros((Q, BN), tl.float32), tl.zeros((Q, BN), tl.float32)
    dscores = tl.zeros((Q, Q), tl.float32)  # (to, from)
    for i in range(part * share * blocks, tl.minimum((part + 1) * share, H // G) * blocks):
        head, p = group * (H // G) + i // blocks, i % blocks * BP
        entry = table + ((row * H + head) * chunks + chunk) * FIELDS * Q
        state = (((row * chunks + chunk) * H + head) * P + p) * N + n
        inputs = _load(x + row * x_row + start * x_token + head * x_head + p, x_token, count, P - p, Q, BP)
        dout = _load(dy + ((row * time + start) * H + head) * P + p, H * P, count, P - p, Q, BP)
        products = _dot(dout, tl.trans(inputs), tl.zeros((Q, Q), tl.float32))
        dscores += products * _decays(entry, Q, False) * _field(entry, STEP, Q)[None, :]
        # Each product is scaled afterwards. With scaled operands, Hopper's assembler waits for every part of a product.
        h, dh = _load(states + state, N, P - p, N - n, BP, BN), _load(dstates + state, N, P - p, N - n, BP, BN)
        dC += _dot(dout, h, tl.zeros((Q, BN), tl.float32)) * _field(entry, FROM_START, Q)[:, None]
        dB += _dot(inputs, dh, tl.zeros((Q, BN), tl.float32)) * _field(entry, WEIGHT, Q)[:, None]
    b = _load(B + row * B_row + start * B_token + group * B_group + n, B_token, count, N - n, Q, BN)
    c = _load(C + row * C_row + start * C_token + group * C_group + n, C_token, count, N - n, Q, BN)
    token, column = (part * tl.num_programs(1) + row) * time + start, group * N + n
    _store(dB_out + token * dB_token + column, dB_token, count, N - n, _dot(tl.trans(dscores.to(c.dtype)), c, dB))
    _store(dC_out + token * dC_token + column, dC_token, count, N - n, _dot(dscores, b, dC))
