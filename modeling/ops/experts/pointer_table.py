"""Grouped GEMMs with separate experts, whose weights the kernels find by a pointer table and read as stored."""

from collections.abc import Sequence
from math import inf

from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import launch, pdl_launch, pdl_wait
from ..linear.grid import GemmConfig
from ..linear.skinny import (
    MAX_SKINNY_ROWS,
    SKINNY_ROWS,
    SkinnyConfig,
    aligned,
    fits_skinny,
    skinny_dot,
    skinny_layout,
)
from ..linear.tiled import reordered, tiled_dot
from ..linear.unpack import table_row
from ..linear.weight import Weight
from ..numerics import ceil_div, power_of_two
from ..precompiler import PRECOMPILER
from .grouped import find_tile, fitting, launches

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# A key is the most rows that an expert may have on average.
SKINNY_CONFIGS = {0.1: SkinnyConfig(32, 4, 1, True), 4: SkinnyConfig(32, 2, 1, True)}
CONFIGS = {12: GemmConfig(16, 128, 128, 4, 4), 56: GemmConfig(64, 128, 64, 4, 4), inf: GemmConfig(128, 128, 64, 4, 4)}


@triton.jit
def _table_gemm(
    X: tl.tensor, TOKENS: tl.tensor, LIKE: tl.tuple, TABLES: tl.tuple, OUT: tl.tensor, ENDS: tl.tensor, experts: int,
    beta: float, linear_beta: float, x_stride: int, N: tl.constexpr, LAYOUT: tl.constexpr, NAME: tl.constexpr,
    RUN: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    expert, start, end, block = find_tile(ENDS, experts, N, EXPERTS, BLOCK_M, BLOCK_N)
    if expert < experts:
        row, first = start + tl.arange(0, BLOCK_M), block * BLOCK_N
        real = row < end
        x_rows = X + (row if TOKENS is None else tl.load(TOKENS + row, real, 0).to(tl.int64)) * x_stride
        T = table_row(LIKE, TABLES[0], expert)
        y = tiled_dot(x_rows, real, T, first, N, 0, LAYOUT[1], LAYOUT, RUN, BLOCK_N, BLOCK_K)
        up = y
        if len(TABLES) == 2:
            T = table_row(LIKE, TABLES[1], expert)
            up = tiled_dot(x_rows, real, T, first, N, 0, LAYOUT[1], LAYOUT, RUN, BLOCK_N, BLOCK_K)
        if NAME is not None:
            y = activated(y, up, NAME, len(TABLES) == 2, beta, linear_beta)
        output = first + tl.arange(0, BLOCK_N)[:, None]
        tl.store(OUT + row[None, :] * N + output, y, real[None, :] & (output < N))


@triton.jit
def _table_skinny_gemm(
    X: tl.tensor, TOKENS: tl.tensor, LIKE: tl.tuple, TABLES: tl.tuple, OUT: tl.tensor, ENDS: tl.tensor, experts: int,
    beta: float, linear_beta: float, x_stride: int, N: tl.constexpr, LAYOUT: tl.constexpr, NAME: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_N: tl.constexpr, WARPS: tl.constexpr, VECTORS: tl.constexpr, PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    COLUMNS: tl.constexpr = BLOCK_N // len(TABLES)
    expert, start, end, block = find_tile(ENDS, experts, N, EXPERTS, SKINNY_ROWS, COLUMNS)
    if expert < experts:
        first, GATE = block * COLUMNS, table_row(LIKE, TABLES[0], expert)
        UP = table_row(LIKE, TABLES[1], expert) if len(TABLES) == 2 else None
        y, up = skinny_dot(
            X, TOKENS, x_stride, start, end, GATE, UP, first, first, N, 0, LAYOUT[1], LAYOUT, BLOCK_N, WARPS, VECTORS,
            PREFETCH, False,
        )  # fmt: skip
        if NAME is not None:
            y = activated(y, up, NAME, len(TABLES) == 2, beta, linear_beta)
        output, row = first + tl.arange(0, COLUMNS)[:, None], start + tl.arange(0, SKINNY_ROWS)[None, :]
        tl.store(OUT + row * N + output, y, (row < end) & (output < N))


def table_gemm(
    x: Tensor,
    stacks: Sequence[Weight],
    ends: Tensor,
    tokens: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """Multiplies each sorted row of a contiguous x, or of x[tokens], by the transpose of its expert's matrix.

    With an activation there may be two stacks of one kind, a gate and an up projection.
    """
    like, rows, experts = stacks[0], len(x if tokens is None else tokens), len(ends)
    out, tables = x.new_empty(rows, like.N), tuple(stack.table() for stack in stacks if stack.table)
    arguments = NO_ACTIVATION if activation is None else activation.kernel_arguments
    skinny = fitting(SKINNY_CONFIGS, rows, experts) if fits_skinny(x, like) else []
    for each in skinny:
        x, blocks = aligned(x), ceil_div(len(stacks) * like.N, each.BLOCK_N)
        launch(
            _table_skinny_gemm, (min(rows, rows // MAX_SKINNY_ROWS + experts) * blocks,), x, tokens, like.arguments,
            tables, out, ends, experts, **arguments, x_stride=x.stride(0), N=like.N, LAYOUT=skinny_layout(like),
            EXPERTS=power_of_two(experts), **each._asdict(), num_warps=each.WARPS, overlap=True,
        )  # fmt: skip
    if skinny and not PRECOMPILER.get():
        return out
    for config, grid in launches(x, rows, experts, like.N, CONFIGS):
        # With the usual warps, a gate's and an up projection's accumulators of the largest block would spill.
        warps = config.num_warps * (len(stacks) if config.BLOCK_M > 64 else 1)
        config = config._replace(BLOCK_K=min(config.BLOCK_K, max(16, power_of_two(like.K))), num_warps=warps)
        in_order, run = reordered(x, like, config.BLOCK_K)
        launch(
            _table_gemm, grid, in_order, tokens, like.arguments, tables, out, ends, experts, **arguments,
            x_stride=in_order.stride(0), N=like.N, LAYOUT=like.layout, RUN=run, EXPERTS=power_of_two(experts),
            **config._asdict(), overlap=True,
        )  # fmt: skip
    return out
