"""The Mamba-2 scan of prompts, in place on the pool.

A program walks a head's chunks with its state in registers, and writes their outputs on the way. Training instead
stores the state of every chunk, which takes twice the memory traffic, since its backward pass needs them.
"""

import torch
from torch import Tensor

from ..access import Slots
from ..access_triton import chunks_before, is_kept, load_float, logged_tokens, record
from ..launch import launch, shared_memory
from ..narrow_triton import state_address, store_state
from ..numerics import ceil_div, most_chunks, power_of_two
from .forward import fold_log, log_columns, ssd_steps
from .kernels import BLOCKS, STEP_HEADS
from .tiles import FIELDS, FROM_START, STEP, WEIGHT, decays_of, dot, field_of, load_tile

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

WARPS, STAGES = 4, 3


@triton.jit(do_not_specialize=["chunks"])
def _ssd_prefills(
    X: tl.tensor, B_IN: tl.tensor, C_IN: tl.tensor, Z: tl.tensor, D: tl.tensor, steps: tl.tensor, table: tl.tensor,
    records: tl.tensor, Y: tl.tensor, strides: tl.tuple, chunks: int, H: tl.constexpr, P: tl.constexpr,
    G: tl.constexpr, N: tl.constexpr, Q: tl.constexpr, BP: tl.constexpr, SIZE: tl.constexpr, NARROW: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """All is transposed, so that the state is a left operand. `strides` are a token's and a head's in each input."""
    blocks: tl.constexpr = (P + BP - 1) // BP
    head, sequence = tl.program_id(0) // blocks, tl.program_id(1)
    slot, start, length, past = record(records, sequence)
    if length == 0:
        return
    p, n, group = tl.program_id(0) % blocks * BP + tl.arange(0, BP), tl.arange(0, SIZE), head // (H // G)
    logged, inside = logged_tokens(records, sequence), (p < P) | (P % BP == 0)
    index, within = (head * P + p[:, None]) * N + n[None, :], inside[:, None] & (n < N)[None, :]
    states = state_address(table, NARROW) + slot * H * P * N
    added, logged_B, decay, width = log_columns(table, slot, head, p, n, H, P, G, N)
    h = fold_log(
        load_float(states + index, within & (past > logged)), added, logged_B, decay, width, logged, inside, n < N
    )
    steps += (head.to(tl.int64) * chunks + chunks_before(records, sequence, Q)) * FIELDS * Q
    skip, t = tl.load(D + head).to(tl.float32), tl.arange(0, Q)[None, :]
    for first in tl.range(0, length, Q, num_stages=STAGES):
        token, count, entry = start + first, length - first, steps + first * FIELDS
        live = inside[:, None] & (t < count)
        x = tl.load(X + token * strides[0] + head * strides[1] + (t * strides[0] + p[:, None]), live, 0.0)
        B = load_tile(B_IN + token * strides[2] + group * strides[3], strides[2], count, N, Q, SIZE)
        C = load_tile(C_IN + token * strides[4] + group * strides[5], strides[4], count, N, Q, SIZE)
        scores = dot(B, tl.trans(C), tl.zeros((Q, Q), tl.float32))
        y = dot(h, tl.trans(C), tl.zeros((BP, Q), tl.float32))
        h = dot(x * field_of(entry, WEIGHT, Q)[None, :], B, h * tl.load(entry + FROM_START * Q + Q - 1))
        mixing = scores * decays_of(entry, Q, True) * field_of(entry, STEP, Q)[:, None]
        y = dot(x, mixing.to(x.dtype), y * field_of(entry, FROM_START, Q)[None, :] + skip * x)
        if Z is not None:
            gate = load_float(Z + token * strides[6] + head * strides[7] + (t * strides[6] + p[:, None]), live)
            y *= gate * tl.sigmoid(gate)
        tl.store(Y + (token * H + head) * P + (t * H * P + p[:, None]), y, live)
    store_state(states + index, h, within & is_kept(table), index, table, past + length)


def ssd_prefills(
    x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor, z: Tensor | None,
    dt_limit: tuple[float, float], slots: Slots, y: Tensor,
) -> None:  # fmt: skip
    """Writes the prompts' outputs to y, and carries their slots' states on. All tokens lie in one row."""
    (_, time, heads, head_dim), (groups, size), records = x.shape, B.shape[2:], slots.prefills
    assert records is not None
    chunk, block = BLOCKS[x.itemsize]["Q"], BLOCKS[x.itemsize]["BP"]
    chunks, padded = most_chunks(time, len(records), chunk), max(16, power_of_two(size))
    steps = x.new_empty(heads, chunks, FIELDS.value, chunk, dtype=torch.float32)
    launch(
        ssd_steps, (chunks, 1, ceil_div(heads, STEP_HEADS)), steps, dt, *dt.stride()[:2], A_log, dt_bias, None,
        *dt_limit, time, records, len(records), H=heads, Q=chunk, BH=STEP_HEADS,
    )  # fmt: skip
    strides = tuple(stride for t in (x, B, C, z) for stride in ((0, 0) if t is None else t.stride()[1:3]))
    fitting = shared_memory(x.device) // (2 * chunk * (padded + block) * x.itemsize) - 1
    launch(
        _ssd_prefills, (heads * ceil_div(head_dim, block), len(records)), x, B, C, z, D, steps, slots.table, records, y,
        strides, chunks, H=heads, P=head_dim, G=groups, N=size, Q=chunk, BP=block, SIZE=padded, NARROW=slots.narrow,
        STAGES=max(1, min(STAGES, fitting)), num_warps=WARPS,
    )  # fmt: skip
