"""Grouped GEMMs with quantised or separate experts, which the kernels find by a pointer table and read as stored."""

from collections.abc import Sequence
from math import inf

from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import launch, pdl_launch, pdl_wait
from ..linear.grid import GemmConfig
from ..linear.rounding import Rounded
from ..linear.skinny import (
    MAX_SKINNY_ROWS,
    SKINNY_ROWS,
    SkinnyConfig,
    aligned,
    fits_skinny,
    skinny_dot,
    skinny_layout,
)
from ..linear.tiled import in_tile_order, longest_block, reordered, run_of, tiled_dot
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
CONFIGS = {12: GemmConfig(16, 64, 256, 4, 3), 56: GemmConfig(64, 128, 64, 4, 4), inf: GemmConfig(128, 128, 64, 4, 4)}
ROUNDED_CONFIGS = {
    12: GemmConfig(16, 64, 256, 4, 3), 56: GemmConfig(64, 64, 128, 4, 4), 400: GemmConfig(128, 128, 128, 4, 3),
    inf: GemmConfig(256, 128, 128, 8, 4),
}  # fmt: skip


@triton.jit
def _table_gemm(
    X: tl.tensor, SCALES: tl.tensor, TOKENS: tl.tensor, LIKE: tl.tuple, TABLES: tl.tuple, OUT: tl.tensor,
    ENDS: tl.tensor, experts: int, beta: float, linear_beta: float, x_stride: int, N: tl.constexpr,
    LAYOUT: tl.constexpr, NAME: tl.constexpr, RUN: tl.constexpr, ORDER: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With SCALES, X is rounded to e4m3. With ORDER, the result is stored as `reordered` would leave it."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    expert, start, end, block = find_tile(ENDS, experts, N, EXPERTS, BLOCK_M, BLOCK_N)
    if expert < experts:
        row, first = start + tl.arange(0, BLOCK_M), block * BLOCK_N
        real = row < end
        token = row if TOKENS is None else tl.load(TOKENS + row, real, 0).to(tl.int64)
        x_rows, scales = X + token * x_stride, 1.0 if SCALES is None else tl.load(SCALES + token, real, 0.0)[None, :]
        T = table_row(LIKE, TABLES[0], expert)
        y = tiled_dot(x_rows, real, T, first, N, 0, LAYOUT[1], LAYOUT, RUN, BLOCK_N, BLOCK_K) * scales
        up = y
        if len(TABLES) == 2:
            T = table_row(LIKE, TABLES[1], expert)
            up = tiled_dot(x_rows, real, T, first, N, 0, LAYOUT[1], LAYOUT, RUN, BLOCK_N, BLOCK_K) * scales
        if NAME is not None:
            y = activated(y, up, NAME, len(TABLES) == 2, beta, linear_beta)
        y, output = tl.trans(y.to(OUT.dtype.element_ty)), first + tl.arange(0, BLOCK_N)[None, :]
        if ORDER is not None:
            y = in_tile_order(y, ORDER[0], ORDER[1])
        tl.store(OUT + row[:, None] * N + output, y, real[:, None] & (output < N))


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


def _skinny_configs(x: Tensor, rows: int, stack: Weight) -> list[SkinnyConfig]:
    return fitting(SKINNY_CONFIGS, rows, stack.experts) if x.itemsize > 1 and fits_skinny(x, stack) else []


def can_write_in_order(x: Tensor, rows: int, up: Weight, down: Weight) -> bool:
    """Whether the up projections can write their result in the order in which `down` reads it, which saves a pass."""
    tiled = PRECOMPILER.get() or not (_skinny_configs(x, rows, up) or _skinny_configs(x, rows, down))
    return bool(tiled and down.table and not down.lora) and (run := run_of(x, down)) > 1 and down.K % run == 0


def table_gemm(
    x: Tensor | Rounded,
    stacks: Sequence[Weight],
    ends: Tensor,
    tokens: Tensor | None = None,
    activation: Activation | None = None,
    *,
    ordered_for: Weight | None = None,
    in_order: bool = False,
) -> Tensor:
    """Multiplies each sorted row of a contiguous x, or of x[tokens], by the transpose of its expert's matrix.

    With an activation there may be two stacks of one kind, a gate and an up projection.
    ordered_for: the weight for which the result is `reordered`. in_order: x is so already.
    """
    like, experts, dtype = stacks[0], len(ends), x.dtype
    x, scales = (x.codes.view(-1, like.K), x.scales) if isinstance(x, Rounded) else (x, None)
    rows = len(x if tokens is None else tokens)
    out, tables = x.new_empty(rows, like.N, dtype=dtype), tuple(stack.table() for stack in stacks if stack.table)
    arguments = NO_ACTIVATION if activation is None else activation.kernel_arguments
    skinny = _skinny_configs(x, rows, like)
    for each in skinny:
        x, blocks = aligned(x), ceil_div(len(stacks) * like.N, each.BLOCK_N)
        launch(
            _table_skinny_gemm, (min(rows, rows // MAX_SKINNY_ROWS + experts) * blocks,), x, tokens, like.arguments,
            tables, out, ends, experts, **arguments, x_stride=x.stride(0), N=like.N, LAYOUT=skinny_layout(like),
            EXPERTS=power_of_two(experts), **each._asdict(), num_warps=each.WARPS, overlap=True,
        )  # fmt: skip
    if skinny and not PRECOMPILER.get():
        return out
    x, order = (
        x if in_order else reordered(x, like),
        ordered_for and (ordered_for.format.shuffled, run_of(out, ordered_for)),
    )
    for config, grid in launches(x, rows, experts, like.N, CONFIGS if scales is None else ROUNDED_CONFIGS):
        # With the usual warps, a gate's and an up projection's accumulators of the largest block would spill.
        warps = config.num_warps * (len(stacks) if config.BLOCK_M > 64 else 1)
        config = config._replace(BLOCK_K=min(config.BLOCK_K, longest_block(x, like)), num_warps=warps)
        launch(
            _table_gemm, grid, x, scales, tokens, like.arguments, tables, out, ends, experts, **arguments,
            x_stride=x.stride(0), N=like.N, LAYOUT=like.layout, RUN=run_of(x, like), ORDER=order,
            EXPERTS=power_of_two(experts), **config._asdict(), overlap=True,
        )  # fmt: skip
    return out
