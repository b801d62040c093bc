"""Commits the first counts[i] tokens that sequence i has just read as drafts. A launch serves all layers of a kind.

`tables` and `pendings` hold those layers' rows of the two address tables, and `records` one record for each sequence.
No kernel here overlaps its neighbours, since the step kernels after it load their states early.
"""

from torch import Tensor

from ..access import ADDRESSES, MAX_VERIFIED, page_size
from ..access_triton import CONV_AT, LOG_AT, address, load_float, record
from ..attention.pages import ENTRIES_AT, cells, sequence_pages
from ..launch import launch
from ..narrow_triton import store_state
from ..numerics import ceil_div, power_of_two
from .updates import TILE, load_state, update_parts

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_ADDRESSES, _TOKENS = tl.constexpr(ADDRESSES), tl.constexpr(MAX_VERIFIED)
_CHANNELS, _VALUES = 1024, 256  # that a program takes, of a convolution and of an entry


@triton.jit
def _share(tables: tl.tensor, pendings: tl.tensor, counts: tl.tensor) -> tuple:
    """The two rows of this program's layer, and its sequence's count."""
    layer = tl.program_id(1) * _ADDRESSES
    return tables + layer, pendings + layer, tl.load(counts + tl.program_id(2)).to(tl.int32)


@triton.jit
def _commit_states(
    tables: tl.tensor, pendings: tl.tensor, records: tl.tensor, counts: tl.tensor, R: tl.constexpr, G: tl.constexpr,
    N: tl.constexpr, P: tl.constexpr, RATES: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:  # fmt: skip
    table, pending, count = _share(tables, pendings, counts)
    if count == 0:
        return
    _, first, _, past = record(records, tl.program_id(2))
    blocks: tl.constexpr = (R // G + BLOCK - 1) // BLOCK
    group, member = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row, inside, n = group * (R // G) + member, member < R // G, tl.arange(0, SIZE)
    within = inside[:, None] & (n < N)[None, :]
    states, state = load_state(table, records, tl.program_id(2), group, row, inside, n, R, G, N, P, NARROW)
    if RATES:
        rates = load_float(address(pending, LOG_AT, tl.float32) + (row[:, None] * N + n[None, :]), within)
    for t in range(count):
        update = update_parts(pending, first + t, group, row, n, R, G, N)
        decay = load_float(update[0], inside)[:, None]
        outer = load_float(update[1], inside)[:, None] * load_float(update[2], n < N)[None, :]
        state = state * tl.exp(decay * rates if RATES else decay) + outer
    tl.debug_barrier()  # a small tile is held by several warps
    store_state(states, state, within, row[:, None] * N + n[None, :], table, past + count)


@triton.jit
def _commit_histories(
    like: tl.tensor, tables: tl.tensor, pendings: tl.tensor, records: tl.tensor, counts: tl.tensor,
    CHANNELS: tl.constexpr, PAST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    table, pending, count = _share(tables, pendings, counts)
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    column, c = CONV_AT + tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    slot, first, _, past = record(records, tl.program_id(2))
    live = (c < CHANNELS) & (count > 0)
    history = address(table, column, like.dtype.element_ty) + slot * PAST * CHANNELS + c
    inputs = address(pending, column, like.dtype.element_ty) + first * CHANNELS + c
    last: tl.tuple = ()
    for k in tl.static_range(PAST):
        older = load_float(history + (count + k) * CHANNELS, live & (past > 0) & (count + k < PAST))
        last += (older + load_float(inputs + (count + k - PAST) * CHANNELS, live & (count + k >= PAST)),)
    tl.debug_barrier()
    for k in tl.static_range(PAST):
        tl.store(history + k * CHANNELS, last[k], live)


@triton.jit
def _commit_entries(
    like: tl.tensor, tables: tl.tensor, pendings: tl.tensor, records: tl.tensor, counts: tl.tensor, WIDTH: tl.constexpr,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, NARROW: tl.constexpr,
) -> None:  # fmt: skip
    table, pending, count = _share(tables, pendings, counts)
    slot, first, _, past = record(records, tl.program_id(2))
    t, i = tl.arange(0, _TOKENS)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (t < count) & (t >= count - WINDOW) if WINDOW else t < count
    entries, pages = sequence_pages(table, slot, like.dtype.element_ty, NARROW)
    new = tl.load(address(pending, ENTRIES_AT, like.dtype.element_ty) + (first + t) * WIDTH + i, live & (i < WIDTH))
    tl.store(entries + cells(pages, past + t, live, WINDOW, PAGE) * WIDTH + i, new, live & (i < WIDTH))


def commit_states(
    tables: Tensor, pendings: Tensor, records: Tensor, counts: Tensor, rows: int, groups: int, size: int, head_dim: int,
    rates: bool, narrow: bool = False,
) -> None:  # fmt: skip
    """`head_dim` is 0 unless the states have a log, which is folded in too."""
    block = min(max(1, TILE // power_of_two(size)), power_of_two(rows // groups))
    launch(
        _commit_states, (groups * ceil_div(rows // groups, block), len(tables), len(records)), tables, pendings,
        records, counts, R=rows, G=groups, N=size, P=head_dim, RATES=rates, SIZE=power_of_two(size), BLOCK=block,
        NARROW=narrow, num_warps=2,
    )  # fmt: skip


def commit_histories(
    like: Tensor, tables: Tensor, pendings: Tensor, records: Tensor, counts: Tensor, convs: int, channels: int,
    taps: int,
) -> None:  # fmt: skip
    """`like` has the model's dtype."""
    launch(
        _commit_histories, (convs * ceil_div(channels, _CHANNELS), len(tables), len(records)), like, tables, pendings,
        records, counts, CHANNELS=channels, PAST=taps - 1, BLOCK=_CHANNELS,
    )  # fmt: skip


def commit_entries(
    like: Tensor, tables: Tensor, pendings: Tensor, records: Tensor, counts: Tensor, width: int, window: int | None,
    narrow: bool = False,
) -> None:  # fmt: skip
    launch(
        _commit_entries, (ceil_div(width, _VALUES), len(tables), len(records)), like, tables, pendings, records, counts,
        WIDTH=width, WINDOW=window or 0, PAGE=page_size(window), BLOCK=_VALUES, NARROW=narrow,
    )  # fmt: skip
