"""The skinny GEMM: up to eight rows times a `Weight`, whose values go through registers into the tensor cores.

Each thread loads vectors of 16 bytes. A sum's terms may come in any order, so a vector's columns take the places in the
product that its thread holds, and no weight passes through shared memory. The warps of a program divide K among
themselves, so that even a narrow matrix occupies the GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import as_rows, ceil_div
from .formats import DENSE
from .grid import item_at, locate
from .unpack import halves_of, load_stored, row_scales, transposed, unpacked
from .weight import Weight

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

MAX_SKINNY_ROWS = 8
SKINNY_ROWS = tl.constexpr(MAX_SKINNY_ROWS)
WIDE = 8000  # a product with this many outputs occupies the GPU without split-K


class SkinnyConfig(NamedTuple):
    """A program's outputs, its warps, and the vectors that a thread loads from one row of weights in an iteration.

    PREFETCH loads the next tile before this one's arithmetic. That takes registers, and pays where unpacking is slow.
    """

    BLOCK_N: int
    WARPS: int
    VECTORS: int
    PREFETCH: bool


def vector_columns(weight: Weight) -> int:
    return 8 if weight.format is DENSE else 4 * weight.format.together


def skinny_config(weight: Weight, N: int, like: Tensor) -> SkinnyConfig:
    """Chooses the settings by measurements on an H200."""
    vectors = 32 // vector_columns(weight)
    if like.is_cpu:  # the interpreter runs programs one by one
        return SkinnyConfig(32, 2, min(vectors, 2), vectors == 1)
    if weight.format is not DENSE and N >= WIDE:
        return SkinnyConfig(32, 4, 1, True)
    if vectors == 2 and weight.K >= 8192:
        return SkinnyConfig(16, 16, 1, False)
    return SkinnyConfig(16, 8, vectors, vectors == 1)


def fits_skinny(x: Tensor, weight: Weight) -> bool:
    """Dense weights are read as words of x's dtype. AWQ has no vectors, because its words run along the outputs."""
    if weight.format is DENSE and (weight.data.dtype != x.dtype or weight.data.storage_offset() % 8):
        return False
    return x.itemsize == 2 and weight.format.kernel != "awq" and weight.K % vector_columns(weight) == 0


def skinny_layout(weight: Weight) -> tuple[str, int, int, int]:
    return ("pairs", weight.K, weight.K, 1) if weight.format is DENSE else weight.layout


def aligned(x: Tensor) -> Tensor:
    """Returns x with each row at a multiple of 16 bytes."""
    return x if x.stride(0) % 8 == x.storage_offset() % 8 == 0 else x.clone(memory_format=torch.contiguous_format)


@triton.jit
def _vectors(REPEATS: tl.constexpr, WARPS: tl.constexpr, VECTORS: tl.constexpr) -> tuple:
    """Returns three columns with an entry for each vector of a tile: its repeat, its row of 8, and its place there.

    The vectors are numbered in the order in which Triton gives them to the 32 threads of each warp.
    """
    index = tl.arange(0, REPEATS * VECTORS * WARPS * 32)[:, None]
    return index // (VECTORS * WARPS * 32), index // 4 % 8, index // 32 % (VECTORS * WARPS) * 4 + index % 4


@triton.jit
def _by_warp(vectors: tl.tensor, WARPS: tl.constexpr, VECTORS: tl.constexpr) -> tl.tensor:
    """Regroups vectors as (warps, rows, a warp's columns). Tensor cores give 4 threads 4 columns of a row each."""
    blocks: tl.constexpr = vectors.shape[0] // (VECTORS * WARPS * 32)
    split = tl.reshape(vectors, (blocks, VECTORS, WARPS, 8, 4, vectors.shape[1] // 4, 4))
    return tl.reshape(tl.permute(split, (2, 0, 3, 1, 5, 4, 6)), (WARPS, blocks * 8, VECTORS * 4 * vectors.shape[1]))


@triton.jit
def _add_tile(
    total: tl.tensor, weights: tl.tensor, words: tl.tensor, SHUFFLED: tl.constexpr, VECTORS: tl.constexpr
) -> tl.tensor:
    """Adds one tile's product to `total`. `words` holds each vector's activations, in repeats of eight columns."""
    x = halves_of(words, weights.dtype)
    if SHUFFLED > 1:
        x = transposed(x, 2, SHUFFLED // 2, 1)
    VECTOR: tl.constexpr = weights.shape[1]
    x = tl.permute(tl.reshape(x, (VECTOR // 8, x.numel // VECTOR, 8)), (1, 0, 2))
    x = tl.reshape(x, (x.numel // VECTOR, VECTOR))
    x = tl.permute(_by_warp(x, total.shape[0], VECTORS), (0, 2, 1))
    return tl.dot(_by_warp(weights, total.shape[0], VECTORS), x, total)


@triton.jit
def _sum_of_warps(total: tl.tensor) -> tl.tensor:
    """Sums the warps' accumulators. With `tl.sum`, each warp would compute the whole result, with bank conflicts."""
    y = tl.trans(tl.reshape(total, (total.shape[0], total.shape[1] * SKINNY_ROWS)))
    for _ in tl.static_range(5):
        if y.shape[1] > 1:
            first, second = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
            y = first + second
    return tl.reshape(y, (total.shape[1], SKINNY_ROWS))


@triton.jit
def skinny_dot(
    X: tl.tensor, TOKENS: tl.tensor, x_stride: int, top: int, bottom: int, GATE: tl.tuple, UP: tl.tuple, first: int,
    up_first: int, N: int, begin: int, end: int, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr, WARPS: tl.constexpr,
    VECTORS: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
) -> tuple:  # fmt: skip
    """Returns the gate's and the up projection's float32 products (outputs, SKINNY_ROWS), and calls `pdl_wait`.

    It sums over the columns from `begin` to `end`. The inputs are X's rows from `top` to `bottom`, or the rows that
    those TOKENS name. The outputs are BLOCK_N / 2 of GATE's from `first` on, and as many of UP's from `up_first` on.
    Without UP, both results are BLOCK_N outputs of GATE.
    """
    VECTOR: tl.constexpr = 8 if LAYOUT[0] == "pairs" else 16 if LAYOUT[3] == 4 else 32
    BLOCKS: tl.constexpr = BLOCK_N // 8
    BLOCK_K: tl.constexpr = WARPS * VECTORS * 4 * VECTOR
    dtype: tl.constexpr = X.dtype.element_ty
    block, row, place = _vectors(BLOCKS, WARPS, VECTORS)
    if UP is None:
        T, row = GATE, first + block * 8 + row
    else:
        is_up, T = block >= BLOCKS // 2, ()
        for i in tl.static_range(len(GATE)):
            T += (tl.where(is_up, UP[i], GATE[i]),)
        row += tl.where(is_up, up_first, first) + block % (BLOCKS // 2) * 8
    row, column = tl.minimum(row, N - 1), begin + place * VECTOR
    stored = load_stored(T, row, N, column, LAYOUT, VECTOR, column < end)
    pdl_wait(OVERLAP)
    eighth, x_row, x_place = _vectors(VECTOR // 8, WARPS, VECTORS)
    x_row, x_column = tl.minimum(top + x_row, bottom - 1), begin + x_place * VECTOR
    x_start = (x_row if TOKENS is None else tl.load(TOKENS + x_row)).to(tl.int64) * (x_stride // 8) * 4
    WORDS = X.to(tl.pointer_type(tl.uint32)) + x_start + ((x_column // 8 + eighth) * 4 + tl.arange(0, 4)[None, :])
    x, total = tl.load(WORDS, x_column < end, 0), tl.zeros((WARPS, BLOCK_N, SKINNY_ROWS), tl.float32)
    for start in tl.range(BLOCK_K, end - begin + BLOCK_K, BLOCK_K, num_stages=1):
        if not PREFETCH:
            total = _add_tile(total, unpacked(stored, T, row, LAYOUT, dtype), x, LAYOUT[3], VECTORS)
        next_stored = load_stored(T, row, N, column + start, LAYOUT, VECTOR, column < end - start)
        next_x = tl.load(WORDS + tl.multiple_of(start // 2, 4), x_column < end - start, 0)
        if PREFETCH:
            # This is always true. Without a branch, ptxas moves the loads to just before their use.
            if start + bottom > BLOCK_K:
                total = _add_tile(total, unpacked(stored, T, row, LAYOUT, dtype), x, LAYOUT[3], VECTORS)
        stored, x = next_stored, next_x
    y = _sum_of_warps(total)
    if UP is None:
        gate = y * row_scales(GATE, first, N, LAYOUT, BLOCK_N)
        up = gate
    else:
        gate, up = tl.split(tl.permute(tl.reshape(y, (2, BLOCK_N // 2, SKINNY_ROWS)), (1, 2, 0)))
        gate *= row_scales(GATE, first, N, LAYOUT, BLOCK_N // 2)
        up *= row_scales(UP, up_first, N, LAYOUT, BLOCK_N // 2)
    return gate, up


@triton.jit(do_not_specialize=["rows"])
def _skinny_gemm(
    X: tl.tensor, MATRICES: tl.tuple, BIASES: tl.tuple, Y: tl.tensor, x_stride: int, rows: int, beta: float,
    linear_beta: float, width: tl.constexpr, SIZES: tl.constexpr, LAYOUT: tl.constexpr, NAME: tl.constexpr,
    GATED: tl.constexpr, BLOCK_N: tl.constexpr, WARPS: tl.constexpr, VECTORS: tl.constexpr, PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each bias comes as a tuple of one, or Triton would confuse its `item_at` with that of the dense matrices."""
    pdl_launch(OVERLAP)
    COLUMNS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    merged: tl.constexpr = width if GATED and len(SIZES) == 1 else 0  # up is the second half of the only projection
    index, first, column, size = locate(tl.program_id(0), SIZES, COLUMNS)
    y, up = skinny_dot(
        X, None, x_stride, 0, rows, item_at(MATRICES, index), MATRICES[len(SIZES) - 1] if GATED else None, first,
        first + merged, size, 0, LAYOUT[1], LAYOUT, BLOCK_N, WARPS, VECTORS, PREFETCH, OVERLAP,
    )  # fmt: skip
    output, row = first + tl.arange(0, COLUMNS)[:, None], tl.arange(0, SKINNY_ROWS)[None, :]
    inside = output < size - merged
    if BIASES is not None:
        y += tl.load(item_at(BIASES, index)[0] + output, inside, 0.0).to(tl.float32)
        if GATED:
            up += tl.load(BIASES[len(SIZES) - 1][0] + merged + output, inside, 0.0).to(tl.float32)
    if NAME is not None:
        y = activated(y, up, NAME, GATED, beta, linear_beta)
    tl.store(Y + row * width + column + output, y, inside & (row < rows))


def skinny_gemm(
    x: Tensor, weights: Sequence[Weight], activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """Computes what `split_k_gemm` does in one kernel, for weights without an adapter."""
    matrices, biases, sizes = zip(*[(weight.arguments, (weight.bias,), weight.N) for weight in weights])
    width, config = sum(sizes) // (1 + gated), skinny_config(weights[0], sum(sizes), x)
    y, x = x.new_empty(*x.shape[:-1], width), aligned(as_rows(x))
    programs = sum(ceil_div(size, config.BLOCK_N) for size in ((2 * width,) if gated else sizes))
    launch(
        _skinny_gemm, (programs,), x, matrices, None if weights[0].bias is None else biases, y, x.stride(0), len(x),
        **(NO_ACTIVATION if activation is None else activation.kernel_arguments), width=width, SIZES=sizes,
        LAYOUT=skinny_layout(weights[0]), GATED=gated, **config._asdict(), num_warps=config.WARPS, overlap=True,
    )  # fmt: skip
    return y
