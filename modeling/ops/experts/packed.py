"""Products of rows that are sorted by expert with a `Stack`, whose weights are read as they are stored."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import launch, pdl_launch, pdl_wait
from ..linear.product import multiply, reordered
from ..linear.stream import MOST_ROWS, ROWS, Stream, aligned, can_stream, stream_product, streamed_layout
from ..linear.whole import stacked_matrix
from ..numerics import ceil_div, power_of_two
from ..rehearsal import REHEARSAL
from .grouped import Tile, find_tile, fitting, launches
from .sides import Stack

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# By the most rows that an expert has on average.
STREAMS = {0.1: Stream(32, 4, 1, True), 4: Stream(32, 2, 1, True)}
TILES = {12: Tile(16, 128, 128, 4, 4), 56: Tile(64, 128, 64, 4, 4), math.inf: Tile(128, 128, 64, 4, 4)}


@triton.jit
def _stack_product(
    X: tl.tensor, TOKENS: tl.tensor, LIKE: tl.tuple, TABLES: tl.tuple, OUT: tl.tensor, ENDS: tl.tensor, experts: int,
    beta: float, linear_beta: float, x_stride: int, outputs: tl.constexpr, LAYOUT: tl.constexpr, NAME: tl.constexpr,
    RUN: tl.constexpr, EXPERTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    expert, start, end, block = find_tile(ENDS, experts, outputs, EXPERTS, M, N)
    if expert < experts:
        row, first = start + tl.arange(0, M), block * N
        real = row < end
        x_rows = X + (row if TOKENS is None else tl.load(TOKENS + row, real, 0).to(tl.int64)) * x_stride
        T = stacked_matrix(LIKE, TABLES[0], expert)
        y = multiply(x_rows, real, T, first, outputs, 0, LAYOUT[1], LAYOUT, RUN, N, K)
        up = y
        if len(TABLES) == 2:
            T = stacked_matrix(LIKE, TABLES[1], expert)
            up = multiply(x_rows, real, T, first, outputs, 0, LAYOUT[1], LAYOUT, RUN, N, K)
        if NAME is not None:
            y = activated(y, up, NAME, len(TABLES) == 2, beta, linear_beta)
        output = first + tl.arange(0, N)[:, None]
        tl.store(OUT + row[None, :] * outputs + output, y, real[None, :] & (output < outputs))


@triton.jit
def _stack_streamed(
    X: tl.tensor, TOKENS: tl.tensor, LIKE: tl.tuple, TABLES: tl.tuple, OUT: tl.tensor, ENDS: tl.tensor, experts: int,
    beta: float, linear_beta: float, x_stride: int, outputs: tl.constexpr, LAYOUT: tl.constexpr, NAME: tl.constexpr,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, WARPS: tl.constexpr, PIECES: tl.constexpr, AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    COLUMNS: tl.constexpr = OUTPUTS // len(TABLES)
    expert, start, end, block = find_tile(ENDS, experts, outputs, EXPERTS, ROWS, COLUMNS)
    if expert < experts:
        first, GATE = block * COLUMNS, stacked_matrix(LIKE, TABLES[0], expert)
        UP = stacked_matrix(LIKE, TABLES[1], expert) if len(TABLES) == 2 else None
        y, up = stream_product(
            X, TOKENS, x_stride, start, end, GATE, UP, first, first, outputs, 0, LAYOUT[1], LAYOUT, OUTPUTS, WARPS,
            PIECES, AHEAD, False,
        )  # fmt: skip
        if NAME is not None:
            y = activated(y, up, NAME, len(TABLES) == 2, beta, linear_beta)
        output, row = first + tl.arange(0, COLUMNS)[:, None], start + tl.arange(0, ROWS)[None, :]
        tl.store(OUT + row * outputs + output, y, (row < end) & (output < outputs))


def stack_product(
    x: Tensor, stacks: Sequence[Stack], ends: Tensor, tokens: Tensor | None = None, activation: Activation | None = None
) -> Tensor:
    """Each row of a contiguous x, or of x[tokens], times its expert's matrix transposed.

    With an activation there may be two stacks of one kind, a gate and an up projection.
    """
    like, rows, experts = stacks[0].first, len(x if tokens is None else tokens), len(ends)
    out, tables = x.new_empty(rows, like.outputs), tuple(stack.table() for stack in stacks)
    arguments = NO_ACTIVATION if activation is None else activation.kernel_arguments
    streams = fitting(STREAMS, rows, experts) if can_stream(x, like) else []
    for stream in streams:
        x, blocks = aligned(x), ceil_div(len(stacks) * like.outputs, stream.OUTPUTS)
        launch(
            _stack_streamed, (min(rows, rows // MOST_ROWS + experts) * blocks,), x, tokens, like.arguments, tables, out,
            ends, experts, **arguments, x_stride=x.stride(0), outputs=like.outputs, LAYOUT=streamed_layout(like),
            EXPERTS=power_of_two(experts), **stream._asdict(), num_warps=stream.WARPS, overlap=True,
        )  # fmt: skip
    if streams and not REHEARSAL.get():
        return out
    for tile, grid in launches(x, rows, experts, like.outputs, TILES):
        warps = tile.num_warps * (len(stacks) if tile.M > 64 else 1)  # two such sums would not fit the registers
        tile = tile._replace(K=min(tile.K, max(16, power_of_two(like.depth))), num_warps=warps)
        in_order, run = reordered(x, like, tile.K)
        launch(
            _stack_product, grid, in_order, tokens, like.arguments, tables, out, ends, experts, **arguments,
            x_stride=in_order.stride(0), outputs=like.outputs, LAYOUT=like.layout, RUN=run,
            EXPERTS=power_of_two(experts), **tile._asdict(), overlap=True,
        )  # fmt: skip
    return out
