"""The split-K GEMM: a few rows times weights that are quantised or have a LoRA adapter, in two kernels.

The first kernel splits K, so that even a narrow matrix occupies the GPU, and computes each adapter's A as further
outputs. The second sums the splits, and applies the bias, the adapter's B and the activation.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import launch, pdl_launch, pdl_wait, processors
from ..numerics import as_rows, ceil_div, power_of_two
from ..precompiler import PRECOMPILER
from .formats import DENSE
from .grid import GemmConfig, item_at, locate
from .rounding import Rounded, rounded, rounds
from .skinny import (
    MAX_SKINNY_ROWS,
    WIDE,
    SkinnyConfig,
    aligned,
    fits_skinny,
    skinny_dot,
    skinny_gemm,
    skinny_layout,
    vector_columns,
)  # fmt: skip
from .step import gemv_config, row_products
from .tiled import fitted, reordered, run_of, tiled_dot
from .weight import Weight, dense_weight

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

CONFIGS = [GemmConfig(16, 64, 128, 4, 4), GemmConfig(32, 64, 128, 4, 4), GemmConfig(64, 64, 128, 4, 3)]
ROUNDED_CONFIGS = [GemmConfig(32, 64, 256, 4, 3), GemmConfig(64, 128, 256, 8, 4), GemmConfig(128, 128, 128, 8, 5)]
SKINNY_CONFIG = SkinnyConfig(32, 2, 1, True)  # for quantised weights and up to MAX_SKINNY_ROWS
# By BLOCK_M, the warps that the splits should give each multiprocessor. Dense weights are bound by memory and need few.
# With rounded rows, one program's stages keep enough loads in flight.
WARPS, DENSE_WARPS = {MAX_SKINNY_ROWS: 12, 16: 14, 32: 14, 64: 8}, 4
SPLIT_FROM = 24_000_000  # from this many 4-bit weights on, a narrow matrix saves more by splits than their sum costs
ONE_WAVE_REGISTERS = 48  # with more registers, the programs of one row and 2,560 outputs are not all resident at once
MAX_SPLITS, REDUCE_ROWS, REDUCE_COLUMNS = 16, 16, 64


@triton.jit
def _store_partial(
    OUT: tl.tensor, X: tl.tensor, SCALES: tl.tensor, T: tl.tuple, first: int, N: int, row: tl.tensor, rows: int,
    x_stride: int, width: tl.constexpr, LAYOUT: tl.constexpr, RUN: tl.constexpr, SPLIT_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WARPS: tl.constexpr, VECTORS: tl.constexpr, PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    output, begin = first + tl.arange(0, BLOCK_N), tl.program_id(1) * SPLIT_SIZE
    end = tl.minimum(begin + SPLIT_SIZE, LAYOUT[1])
    if row.shape[0] == 1:  # one row meets dense weights, and K is not split
        total = row_products(X, T[0] + tl.minimum(output, N - 1) * LAYOUT[1], LAYOUT[1], BLOCK_K, OVERLAP)[:, None]
    elif VECTORS is not None:
        total, _ = skinny_dot(
            X, None, x_stride, 0, rows, T, None, first, 0, N, begin, end, LAYOUT, BLOCK_N, WARPS, VECTORS, PREFETCH,
            OVERLAP,
        )  # fmt: skip
    else:
        pdl_wait(OVERLAP)
        total = tiled_dot(X + row * x_stride, row < rows, T, first, N, begin, end, LAYOUT, RUN, BLOCK_N, BLOCK_K)
        if SCALES is not None:
            total *= tl.load(SCALES + row, row < rows, 0.0)[None, :]
    tl.store(OUT + row[None, :] * width + output[:, None], total, (row < rows)[None, :] & (output < N)[:, None])


@triton.jit(do_not_specialize=["rows"])
def _split_k(
    X: tl.tensor, REORDERED: tl.tensor, SCALES: tl.tensor, MATRICES: tl.tuple, AS: tl.tuple, PARTIALS: tl.tensor,
    x_stride: int, reordered_stride: int, rows: int, width: tl.constexpr, SIZES: tl.constexpr, rank: tl.constexpr,
    LAYOUT: tl.constexpr, A_LAYOUT: tl.constexpr, RUN: tl.constexpr, SPLIT_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, A_BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
    WARPS: tl.constexpr = None, VECTORS: tl.constexpr = None, PREFETCH: tl.constexpr = None,
) -> None:  # fmt: skip
    """A row of PARTIALS holds one split's `width` sums: each projection's outputs, and then each adapter's.

    The weights meet REORDERED, which with SCALES is X rounded to e4m3. The adapters meet X itself.
    """
    pdl_launch(OVERLAP)
    groups = tl.cdiv(rows, BLOCK_M)
    block, row = tl.program_id(0) // groups, tl.program_id(0) % groups * BLOCK_M + tl.arange(0, BLOCK_M)
    PARTIALS += tl.program_id(1) * rows * width
    if AS is not None:
        each: tl.constexpr = (rank + A_BLOCK_N - 1) // A_BLOCK_N
        if block < len(AS) * each:
            _store_partial(
                PARTIALS + width - (len(AS) - block // each) * rank, X, None, item_at(AS, block // each),
                block % each * A_BLOCK_N, rank, row, rows, x_stride, width, A_LAYOUT, 1, SPLIT_SIZE, A_BLOCK_N, BLOCK_K,
                None, None, None, OVERLAP,
            )  # fmt: skip
            return
        block -= len(AS) * each
    index, first, column, size = locate(block, SIZES, BLOCK_N)
    _store_partial(
        PARTIALS + column, REORDERED, SCALES, item_at(MATRICES, index), first, size, row, rows, reordered_stride, width,
        LAYOUT, RUN, SPLIT_SIZE, BLOCK_N, BLOCK_K, WARPS, VECTORS, PREFETCH, OVERLAP,
    )  # fmt: skip


@triton.jit
def sum_of_splits(at: tl.tensor, inside: tl.tensor, stride: int, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(at, inside, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(at + split * stride, inside, 0.0)
    return total


@triton.jit
def _reduced(
    PARTIALS: tl.tensor, BIASES: tl.tuple, BS: tl.tuple, scales: tl.tuple, index: int, column: int, output: tl.tensor,
    inside: tl.tensor, row: tl.tensor, rows: int, width: tl.constexpr, rank: tl.constexpr, RANK: tl.constexpr,
    SPLITS: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns some finished outputs of projection `index`, whose partial sums begin at `column`."""
    r = tl.arange(0, RANK)
    if BS is not None:
        B = tl.load(item_at(BS, index) + output * rank + r[:, None], inside & (r < rank)[:, None], 0.0).to(tl.float32)
    pdl_wait(OVERLAP)
    PARTIALS += row * width
    y = sum_of_splits(PARTIALS + column + output, inside & (row < rows), rows * width, SPLITS)
    if BIASES is not None:
        y += tl.load(item_at(BIASES, index) + output, inside, 0.0).to(tl.float32)
    if BS is not None:
        low = PARTIALS + width - (len(BS) - index) * rank + r[None, :]
        low = sum_of_splits(low, (r < rank)[None, :] & (row < rows), rows * width, SPLITS)
        y = tl.dot(low * item_at(scales, index), B, y, input_precision=PRECISION)
    return y


@triton.jit(do_not_specialize=["rows"])
def _reduce_splits(
    PARTIALS: tl.tensor, BIASES: tl.tuple, BS: tl.tuple, scales: tl.tuple, Y: tl.tensor, rows: int, beta: float,
    linear_beta: float, width: tl.constexpr, out_width: tl.constexpr, SIZES: tl.constexpr, rank: tl.constexpr,
    RANK: tl.constexpr, SPLITS: tl.constexpr, NAME: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr,
    COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    PRECISION: tl.constexpr = "ieee" if Y.dtype.element_ty == tl.float32 else "tf32"
    index, first, column, size = locate(tl.program_id(0), SIZES, COLUMNS)
    row, output = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    inside = output < tl.minimum(size, out_width)
    y = _reduced(
        PARTIALS, BIASES, BS, scales, index, column, output, inside, row, rows, width, rank, RANK, SPLITS, PRECISION,
        OVERLAP,
    )  # fmt: skip
    up = y
    if GATED:  # the up projection is the second one, or the second half of the only one
        merged: tl.constexpr = out_width if len(SIZES) == 1 else 0
        up = _reduced(
            PARTIALS, BIASES, BS, scales, len(SIZES) - 1, out_width - merged, output + merged, inside, row, rows, width,
            rank, RANK, SPLITS, PRECISION, False,
        )  # fmt: skip
    if NAME is not None:
        y = activated(y, up, NAME, GATED, beta, linear_beta)
    tl.store(Y + row * out_width + column + output, y, inside & (row < rows))


def split_k_gemm(
    x: Tensor | Rounded, weights: Sequence[Weight], activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """Returns the outputs of weights of one kind side by side, or their activation as `feed_forward` takes it.

    Weights with an adapter need x as a tensor.
    """
    first, N = weights[0], sum([weight.N for weight in weights])
    narrow = x if isinstance(x, Rounded) else rounded(x) if rounds(x, first) else None
    x = x.codes if isinstance(x, Rounded) else x
    rows, dense = x.numel() // first.K, first.format is DENSE
    if narrow is not None:
        configs = ROUNDED_CONFIGS if PRECOMPILER.get() else [tiled_config(rows, ROUNDED_CONFIGS)]
        configs = [fitted(config, narrow.codes, first) for config in configs]
    elif rows <= MAX_SKINNY_ROWS and not dense and fits_skinny(x, first):
        if first.lora is None and (first.format.per_code == 1 or N >= WIDE or N * first.K < SPLIT_FROM):
            return skinny_gemm(x, weights, activation, gated)
        # Only the adapters' programs use this BLOCK_K and these stages.
        configs = [GemmConfig(MAX_SKINNY_ROWS, SKINNY_CONFIG.BLOCK_N, 128, SKINNY_CONFIG.WARPS, 3)]
    elif rows == 1 and dense:
        configs = [gemv_config(N, first.K, x)]
    else:
        configs = CONFIGS if PRECOMPILER.get() else [tiled_config(rows)]
        if x.itemsize == 4:
            configs = [config._replace(BLOCK_K=32, num_stages=2) for config in configs]
    y, x = x.new_empty(*x.shape[:-1], N // (1 + gated), dtype=(narrow or x).dtype), as_rows(x)
    for config in configs:
        _launch(x, narrow, y, weights, config, activation, gated)
    return y


def tiled_config(rows: int, configs: list[GemmConfig] | None = None) -> GemmConfig:
    configs = configs or CONFIGS
    return next((config for config in configs if rows <= config.BLOCK_M), configs[-1])


@functools.cache
def _tiles_per_split(tiles: int, programs: float, at_least: float) -> int:
    """Returns the number of K tiles in a split with which the busiest multiprocessor finishes first.

    Each split brings `programs` to a multiprocessor, which is no faster with fewer than `at_least`. Starting a program
    costs about as much as a tile.
    """
    spans = (ceil_div(tiles, count) for count in range(1, MAX_SPLITS + 1))
    return min(spans, key=lambda span: max(math.ceil(programs * ceil_div(tiles, span)), at_least) * (span + 1))


def _launch(
    x: Tensor, narrow: Rounded | None, y: Tensor, weights: Sequence[Weight], config: GemmConfig,
    activation: Activation | None, gated: bool,
) -> None:  # fmt: skip
    matrices, biases, sizes = zip(*[(weight.arguments, weight.bias, weight.N) for weight in weights])
    loras = [(lora.A.data, lora.B.data, lora.scale) for weight in weights if (lora := weight.lora)]
    As, Bs, scales = zip(*loras) if loras else ((), None, None)
    first, (rows, K), options = weights[0], x.shape, config._asdict()
    rank = first.lora.A.N if first.lora else 0
    if config.BLOCK_M == MAX_SKINNY_ROWS:
        in_order, run, layout, options = aligned(x), 1, skinny_layout(first), options | SKINNY_CONFIG._asdict()
        tile_k = SKINNY_CONFIG.WARPS * SKINNY_CONFIG.VECTORS * 4 * vector_columns(first)
    else:
        in_order = reordered(x, first) if narrow is None else narrow.codes.view(rows, K)
        run, layout, tile_k = run_of(in_order, first), first.layout, config.BLOCK_K
    width, a_block_n, tiles = sum(sizes) + rank * len(loras), min(config.BLOCK_N, 16), ceil_div(K, tile_k)
    programs = sum(ceil_div(size, config.BLOCK_N) for size in sizes) + len(loras) * ceil_div(rank, a_block_n)
    if config.BLOCK_M > 1:
        warps = config.num_warps if narrow else DENSE_WARPS if first.format is DENSE else WARPS[config.BLOCK_M]
        tiles = _tiles_per_split(tiles, programs / processors(x.device), warps / config.num_warps)
    elif config.num_warps == 2 and all(A.itemsize == 2 for A in As):
        options["maxnreg"] = ONE_WAVE_REGISTERS
    splits = ceil_div(K, tile_k * tiles)
    partials = x.new_empty(splits, rows, width, dtype=torch.float32)
    launch(
        _split_k, (programs * ceil_div(rows, config.BLOCK_M), splits), x, in_order, narrow and narrow.scales, matrices,
        tuple(zip(As)) or None, partials, x.stride(0), in_order.stride(0), rows, width=width, SIZES=sizes, rank=rank,
        LAYOUT=layout, A_LAYOUT=dense_weight(x).layout, RUN=run, SPLIT_SIZE=tile_k * tiles, A_BLOCK_N=a_block_n,
        **options, overlap=True,
    )  # fmt: skip
    columns = sum(ceil_div(size, REDUCE_COLUMNS) for size in (sizes if activation is None else y.shape[-1:]))
    launch(
        _reduce_splits, (columns, ceil_div(rows, REDUCE_ROWS)), partials, None if first.bias is None else biases, Bs,
        scales, y, rows, **(NO_ACTIVATION if activation is None else activation.kernel_arguments), width=width,
        out_width=y.shape[-1], SIZES=sizes, rank=rank, RANK=max(16, power_of_two(rank)), SPLITS=splits, GATED=gated,
        BLOCK_M=REDUCE_ROWS, COLUMNS=REDUCE_COLUMNS, overlap=True,
    )  # fmt: skip
