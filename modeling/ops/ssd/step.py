"""The Mamba-2 scan in place on the pool. A slot holds the state, (heads, P, N), and its log (see log.py)."""

from torch import Tensor

from ..access import LOG_PERIOD, Slots
from ..access_triton import load_float, logged_tokens, record, rms
from ..launch import launch, pdl_launch, pdl_wait
from ..linear.resolve import resolve_dense
from ..narrow_triton import state_address, store_state
from ..numerics import ceil_div, power_of_two
from ..recurrence_triton import softplus
from ..selection import Selection
from .dense import ssd_inputs
from .forward import log_columns
from .kernels import ssd_prefills

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

TILE = 2048  # the values of the state that a program holds; it is one warp, which never waits at a barrier
# A thread's, by whether the state is narrow. Left alone, the rare fold would take so many that few programs fit.
REGISTERS = {False: 168, True: 128}


@triton.jit
def _ssd_step(
    X: tl.tensor, Z: tl.tensor, DT: tl.tensor, DT_WEIGHT: tl.tensor, DT_BIAS: tl.tensor, B_IN: tl.tensor,
    C_IN: tl.tensor, NORMS: tl.tuple, A_LOG: tl.tensor, D: tl.tensor, table: tl.tensor, records: tl.tensor,
    Y: tl.tensor, x_stride: int, z_stride: int, z_head_stride: int, dt_stride: int, B_stride: int, C_stride: int,
    low: float, high: float, eps: float, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    rank: tl.constexpr, RANK: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PERIOD: tl.constexpr,
    NARROW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With DT_WEIGHT, DT is dt_proj's input, and NORMS are still to be applied to it, B and C."""
    pdl_launch(OVERLAP)
    slot, token, count, past = record(records, tl.program_id(2))
    if count == 0:
        pdl_wait(OVERLAP)
        return
    logged, head, first = logged_tokens(records, tl.program_id(2)), tl.program_id(1), tl.program_id(0) * BLOCK
    # Scalar bases and constant offsets keep the registers few, and so the programs on a multiprocessor many.
    p, n, r, j = tl.arange(0, BLOCK), tl.arange(0, SIZE), tl.arange(0, RANK), tl.arange(0, PERIOD)[:, None]
    inside, channel, shared = p < (P - first if P % BLOCK else BLOCK), head * P + first, head // (H // G) * N
    within = inside[:, None] & (n < N)[None, :]
    states = state_address(table, NARROW) + (slot * H * P + channel) * N + (p[:, None] * N + n[None, :])
    state = tl.load(states, within & (past > logged), 0.0, eviction_policy="evict_first")
    added_at, B_at, decay_at, width = log_columns(table, slot, head, first, 0, H, P, G, N)
    added = load_float(added_at + (j * width + p[None, :]), (j < logged) & inside[None, :])
    earlier_B = load_float(B_at + (j * width + n[None, :]), (j < logged) & (n < N)[None, :])
    later = tl.arange(0, PERIOD)[None, :]
    decays = load_float(decay_at + later * width, later < logged)
    A_log, skip, dt = tl.load(A_LOG + head), tl.load(D + head), tl.load(DT_BIAS + head)
    if DT_WEIGHT is not None:
        dt_weight = load_float(DT_WEIGHT + head * rank + r, r < rank) * load_float(NORMS[0] + r, r < rank)
        B_scale, C_scale = load_float(NORMS[1] + n, n < N), load_float(NORMS[2] + n, n < N)
    pdl_wait(OVERLAP)
    B = load_float(B_IN + token * B_stride + shared + n, n < N)
    C = load_float(C_IN + token * C_stride + shared + n, n < N)
    x = load_float(X + token * x_stride + channel + p, inside)
    if Z is not None:
        z = load_float(Z + token * z_stride + head * z_head_stride + first + p, inside)
    if DT_WEIGHT is not None:
        dt = dt.to(tl.float32) + tl.sum(dt_weight * rms(load_float(DT + token * dt_stride + r, r < rank), rank, eps), 0)
        B, C = rms(B, N, eps) * B_scale, rms(C, N, eps) * C_scale
    else:
        dt = dt.to(tl.float32) + tl.load(DT + token * dt_stride + head).to(tl.float32)
    dt = tl.minimum(tl.maximum(softplus(dt), low), high)
    decay = -tl.exp(A_log.to(tl.float32)) * dt
    fades, fade = tl.exp(tl.sum(tl.where(later > j, decays, 0.0), 1)), tl.exp(tl.sum(decays))
    state = state.to(tl.float32)
    y = fade * tl.sum(state * C[None, :], 1) + tl.sum(added * (fades * tl.sum(earlier_B * C[None, :], 1))[:, None], 0)
    y = y * tl.exp(decay) + (dt * tl.sum(B * C, 0) + skip.to(tl.float32)) * x
    if Z is not None:
        y *= z * tl.sigmoid(z)
    tl.store(Y + token * H * P + channel + p, y, inside)
    if logged == PERIOD - 1:
        state, since = state * (fade * tl.exp(decay)) + (dt * x)[:, None] * B[None, :], decay
        for i in tl.static_range(PERIOD - 2, -1, -1):  # in a loop that stays one, the state would move between threads
            entry = load_float(added_at + i * width + p, inside) * tl.exp(since)
            state += entry[:, None] * load_float(B_at + i * width + n, n < N)
            since += tl.load(decay_at + i * width)
        tl.debug_barrier()  # several threads may hold one value of a small tile
        store_state(states, state, within, (channel + p[:, None]) * N + n[None, :], table, past + 1)
    else:
        tl.store(added_at + logged * width + p, dt * x, inside)
        tl.store(B_at + logged * width + n, B, (n < N) & (first == 0) & (head % (H // G) == 0))
        tl.store(decay_at + logged * width, decay, first == 0)


def ssd_in_place(
    x: Tensor, selection: Selection | tuple[Tensor, Tensor, Tensor], A_log: Tensor, D: Tensor, dt_bias: Tensor,
    slots: Slots, dt_limit: tuple[float, float], z: Tensor | None,
) -> Tensor:  # fmt: skip
    y, (heads, head_dim), limit = x.new_empty(x.shape), x.shape[2:], (float(dt_limit[0]), min(dt_limit[1], 3e38))
    dt_weight, norms, eps = None, None, 0.0
    if isinstance(selection, Selection) and slots.prefills is None and (weight := resolve_dense(selection.dt_proj)):
        dt, B, C = selection.ordered(selection.projected[:, :, None].split(selection.sizes, dim=-1))
        dt_weight, norms, eps = weight.data.contiguous(), selection.ordered(selection.norms), float(selection.eps)
    else:
        dt, B, C = ssd_inputs(selection)
    if slots.prefills is not None:
        ssd_prefills(x, dt, A_log, B, C, D, dt_bias, z, limit, slots, y)
    if slots.decodes is not None:
        (groups, size), rank = B.shape[2:], 1 if dt_weight is None else dt.shape[-1]
        block = min(max(1, TILE // power_of_two(size)), head_dim & -head_dim if head_dim % 16 == 0 else 16)
        launch(
            _ssd_step, (ceil_div(head_dim, block), heads, len(slots.decodes)), x, z, dt, dt_weight, dt_bias, B, C,
            norms, A_log, D, slots.table, slots.decodes, y, x.stride(1), *((0, 0) if z is None else z.stride()[1:3]),
            dt.stride(1), B.stride(1), C.stride(1), *limit, eps, H=heads, P=head_dim, G=groups, N=size, rank=rank,
            RANK=power_of_two(rank), SIZE=power_of_two(size), BLOCK=block, PERIOD=LOG_PERIOD, NARROW=slots.narrow,
            num_warps=1, maxnreg=REGISTERS[slots.narrow], overlap=True,
        )  # fmt: skip
    return y
