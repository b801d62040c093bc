"""The dense projections of a decode step, which are bound by reading their weights.

One launch serves several projections of the same input, or a gate, an up projection and their activation. The weights
stay where they are, so merging costs no memory and follows every update.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.entry import Activation, activate
from ..activation.kernels import activated
from ..launch import launch, pdl_launch, pdl_wait, processors
from ..numerics import as_rows, ceil_div, power_of_two
from .grid import GemmConfig
from .skinny import MAX_SKINNY_ROWS, WIDE, fits_skinny, skinny_gemm
from .weight import Weight

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

ROWS_PER_PROGRAM = 32  # all batches of several rows share this BLOCK_M, so that none compiles another kernel
NARROW, REREAD_BYTES = 1024, 2**21  # up to these outputs and bytes, each of a few rows reads the weights itself


def gemv_config(N: int, K: int, like: Tensor, min_block_n: int = 1) -> GemmConfig:
    """Chooses the blocks for one row, by measurements on an H200."""
    if like.is_cpu:  # the interpreter runs programs one by one
        return GemmConfig(1, 64, 32, 4, 1)
    span = max(16, power_of_two(K))
    if N <= NARROW:  # there are too few programs to hide latency, so each loads its row of weights at once
        return GemmConfig(1, min_block_n, min(span, 8192), 4, 1)
    if N <= 2816 and K >= 4096:
        return GemmConfig(1, min_block_n, 2048, 2, 1)
    if 1 < N / (32 * processors(like.device)) < 2 and K >= 8192:  # a BLOCK_N of 4 would leave a thin second wave
        return GemmConfig(1, 2, 2048, 4, 1)
    return GemmConfig(1, 4096 // min(span, 1024), min(span, 1024), 4, 1)


def _gemm_config(N: int, like: Tensor) -> GemmConfig | None:
    """Chooses the blocks for several rows. None leaves the product to cuBLAS."""
    if like.is_cpu:
        return GemmConfig(ROWS_PER_PROGRAM, 64, 32, 4, 1)
    return GemmConfig(ROWS_PER_PROGRAM, 64, 128, 4, 4) if like.itemsize == 2 and N >= WIDE else None


@triton.jit
def sum_by_eight(x: tl.tensor) -> tl.tensor:
    """Sums each 8 neighbouring columns. One thread holds all 8, so no values move between threads."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), 2)


@triton.jit
def row_products(
    X: tl.tensor, weight_rows: tl.tensor, K: int, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr
) -> tl.tensor:
    """Returns the float32 products of one vector with the rows that begin at `weight_rows`, and calls `pdl_wait`.

    It requests the first tile of weights before that wait, and each further tile before it uses the one before.
    """
    lane = tl.arange(0, BLOCK_K)[None, :]
    weights = weight_rows[:, None] + lane
    tile = tl.load(weights, lane < K, 0.0, eviction_policy="evict_first")
    pdl_wait(OVERLAP)
    total = tl.zeros((weight_rows.shape[0], BLOCK_K // 8), tl.float32)
    for start in range(0, K, BLOCK_K):
        x = tl.load(X + start + lane, lane < K - start, 0.0)
        ahead = tl.load(weights + start + BLOCK_K, lane < K - start - BLOCK_K, 0.0, eviction_policy="evict_first")
        total += sum_by_eight(tile.to(tl.float32) * x.to(tl.float32))
        tile = ahead
    return tl.sum(total, 1)


@triton.jit
def _products(
    X: tl.tensor, weight_rows: tl.tensor, x_stride: int, rows: int, K: int, BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the float32 products (BLOCK_M, outputs)."""
    if BLOCK_M == 1:
        total = row_products(X, weight_rows, K, BLOCK_K, OVERLAP)[None, :]
    else:
        pdl_wait(OVERLAP)
        row, lane = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
        turned = tl.zeros((weight_rows.shape[0], BLOCK_M), tl.float32)
        for start in range(0, K, BLOCK_K):
            inside = lane < K - start
            tile = tl.load(weight_rows[:, None] + start + lane[None, :], inside[None, :], 0.0)
            x = tl.load(
                X + row[None, :] * x_stride + start + lane[:, None], inside[:, None] & (row < rows)[None, :], 0.0
            )
            turned = tl.dot(tile, x, turned, input_precision="ieee")
        total = tl.trans(turned)
    return total


@triton.jit
def _place(rows: int, BLOCK_M: tl.constexpr) -> tuple:
    """Returns this program's block of weights and first row. Neighbouring programs share a block through the cache."""
    groups = 1 if BLOCK_M == 1 else tl.cdiv(rows, BLOCK_M)
    return tl.program_id(0) // groups, tl.program_id(0) % groups * BLOCK_M


@triton.jit(do_not_specialize=["rows"])
def _linear_step(
    X: tl.tensor, WEIGHTS: tl.tuple, BIASES: tl.tuple, Y: tl.tensor, sizes: tl.tuple, x_stride: int, rows: int, K: int,
    width: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, ROW_BY_ROW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """ROW_BY_ROW is a constant, because its registers would push a single row's programs into a second wave."""
    pdl_launch(OVERLAP)
    block, first = _place(rows, BLOCK_M)
    if ROW_BY_ROW:
        first += tl.program_id(1)
    X, Y, rows = X + first * x_stride, Y + first * width, rows - first
    column, size = 0, sizes[0] + 0 * width
    weight = WEIGHTS[0]
    if BIASES is not None:
        bias = BIASES[0]
    for i in tl.static_range(1, len(WEIGHTS)):  # find this program's projection
        if block >= tl.cdiv(size, BLOCK_N):
            block, column = block - tl.cdiv(size, BLOCK_N), column + size
            size, weight = sizes[i] + 0 * width, WEIGHTS[i]
            if BIASES is not None:
                bias = BIASES[i]
    output, row = block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)[:, None]
    safe = tl.minimum(output, size - 1)
    shift = tl.zeros((BLOCK_N,), tl.float32)
    if BIASES is not None:
        shift = tl.load(bias + safe).to(tl.float32)
    y = _products(X, weight + safe.to(tl.int64) * K, x_stride, rows, K, BLOCK_M, BLOCK_K, OVERLAP)
    tl.store(Y + row * width + column + output[None, :], y + shift[None, :], (row < rows) & (output < size)[None, :])


@triton.jit
def paired_rows(
    GATE: tl.tensor, UP: tl.tensor, block: int, width: int, K: int, GATED: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Returns where this program's rows of weights begin. With a gate, each gate row is followed by its up row."""
    index = block * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:
        offset = tl.minimum(index // 2, width - 1).to(tl.int64) * K
        starts = tl.where(index % 2 == 0, GATE + offset, UP + offset)
    else:
        starts = GATE + tl.minimum(index, width - 1).to(tl.int64) * K
    return starts


@triton.jit
def store_activated(
    Y: tl.tensor, y: tl.tensor, block: int, rows: int, width: int, beta: float, linear_beta: float, NAME: tl.constexpr,
    GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the activation of the products (rows, outputs) with the weights of `paired_rows`."""
    gate, up = y, y
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    row, column = tl.arange(0, y.shape[0])[:, None], block * up.shape[1] + tl.arange(0, up.shape[1])[None, :]
    tl.store(
        Y + row * width + column, activated(gate, up, NAME, GATED, beta, linear_beta), (row < rows) & (column < width)
    )


@triton.jit(do_not_specialize=["rows"])
def _activated_step(
    X: tl.tensor, GATE: tl.tensor, UP: tl.tensor, Y: tl.tensor, x_stride: int, rows: int, K: int, width: int,
    beta: float, linear_beta: float, NAME: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    block, first = _place(rows, BLOCK_M)
    weight_rows = paired_rows(GATE, UP, block, width, K, GATED, BLOCK_N)
    y = _products(X + first * x_stride, weight_rows, x_stride, rows - first, K, BLOCK_M, BLOCK_K, OVERLAP)
    store_activated(Y + first * width, y, block, rows - first, width, beta, linear_beta, NAME, GATED)


def goes_row_by_row(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether each row gets its own programs. A narrow matrix needs them to fill the GPU, and stays in the cache."""
    rows = x.numel() // x.shape[-1]
    if not 1 < rows <= MAX_SKINNY_ROWS:
        return rows == 1
    return sum(map(len, weights)) <= NARROW and sum(weight.nbytes for weight in weights) <= REREAD_BYTES


def _is_skinny(x: Tensor, rows: int, weights: Sequence[Weight]) -> bool:
    """Whether the skinny GEMM takes the product. A single row is faster without tensor cores."""
    return 1 < rows <= MAX_SKINNY_ROWS and all(fits_skinny(x, weight) for weight in weights)


def linear_step(x: Tensor, weights: Sequence[Weight], dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    """Multiplies x by each of some contiguous dense weights, which all have a bias or all lack one."""
    matrices, biases, sizes = zip(*[(weight.data, weight.bias, weight.N) for weight in weights])
    K, width, by_row = x.shape[-1], sum(sizes), goes_row_by_row(x, matrices)
    rows = x.numel() // K
    if not by_row and _is_skinny(x, rows, weights):
        return skinny_gemm(x, weights).split(sizes, dim=-1)
    config = gemv_config(width, K, x) if by_row else _gemm_config(width, x)
    if config is None:
        return tuple(F.linear(x, matrix, bias) for matrix, bias in zip(matrices, biases))
    y, x = x.new_empty(*x.shape[:-1], width, dtype=dtype), as_rows(x)
    blocks = sum(ceil_div(size, config.BLOCK_N) for size in sizes)
    launch(
        _linear_step, (blocks, rows) if by_row else (blocks * ceil_div(rows, config.BLOCK_M),), x, matrices,
        None if biases[0] is None else biases, y, sizes, x.stride(0), rows, K, width, **config._asdict(),
        ROW_BY_ROW=by_row and rows > 1, overlap=True,
    )  # fmt: skip
    return y.split(sizes, dim=-1) if len(sizes) > 1 else (y,)


def activated_step(x: Tensor, weights: Sequence[Weight], activation: Activation) -> Tensor:
    """Returns activation(x gate^T) * (x up^T) for the weights (gate, up), or the activation of one product."""
    gate, up, width, K, gated = weights[0].data, weights[-1].data, weights[0].N, weights[0].K, len(weights) == 2
    rows, N = x.numel() // K, len(weights) * width
    if _is_skinny(x, rows, weights):
        return skinny_gemm(x, weights, activation, gated)
    config = gemv_config(N, K, x, min_block_n=2) if rows == 1 else _gemm_config(N, x)
    if config is None:
        return activate(F.linear(x, gate), F.linear(x, up) if gated else None, activation)
    y, x = x.new_empty(*x.shape[:-1], width), as_rows(x)
    blocks = ceil_div(N, config.BLOCK_N) * ceil_div(rows, config.BLOCK_M)
    launch(
        _activated_step, (blocks,), x, gate, up, y, x.stride(0), rows, K, width, **activation.kernel_arguments,
        GATED=gated, **config._asdict(), overlap=True,
    )  # fmt: skip
    return y
