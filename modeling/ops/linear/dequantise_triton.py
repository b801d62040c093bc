"""Dequantises whole matrices, for products with so many rows that a dense product is faster."""

import torch
from torch import Tensor

from ..access_triton import address
from ..launch import launch
from ..numerics import ceil_div
from .matrix import Matrix
from .unpack import read_tile, row_scales, transposed

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

BLOCK_N, BLOCK_K = 32, 256


@triton.jit
def table_row(LIKE: tl.tuple, TABLE: tl.tensor, index: int) -> tl.tuple:
    """The tensors whose addresses stand in a row of the table. They have the types of LIKE's."""
    tensors: tl.tuple = ()
    for i in tl.static_range(len(LIKE)):
        tensors += (address(TABLE + index * len(LIKE), i, LIKE[i].dtype.element_ty),)
    return tensors


@triton.jit
def _dequantise(
    OUT: tl.tensor, LIKE: tl.tuple, TABLE: tl.tensor, N: int, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    start, first, index = tl.program_id(0) * BLOCK_K, tl.program_id(1) * BLOCK_N, tl.program_id(2)
    T = LIKE
    if TABLE is not None:
        T = table_row(LIKE, TABLE, index)
    tile = read_tile(T, first, N, start, LAYOUT, BLOCK_N, BLOCK_K, tl.float32)
    if LAYOUT[3] > 1:
        tile = transposed(tile, LAYOUT[3] // 2, 2, 1)
    row, column = first + tl.arange(0, BLOCK_N)[:, None], start + tl.arange(0, BLOCK_K)[None, :]
    OUT += index.to(tl.int64) * N * LAYOUT[1] + (row * LAYOUT[1] + column)
    tl.store(OUT, tile * row_scales(T, first, N, LAYOUT, BLOCK_N), (row < N) & (column < LAYOUT[1]))


def dequantise_triton(matrix: Matrix, dtype: torch.dtype, table: Tensor | None = None) -> Tensor:
    """(outputs, depth), or with a table of matrices like this one (matrices, outputs, depth)."""
    count = () if table is None else (len(table),)
    out = matrix.tensors[0].new_empty(*count, matrix.N, matrix.K, dtype=dtype)
    grid = (ceil_div(matrix.K, BLOCK_K), ceil_div(matrix.N, BLOCK_N), *count)
    launch(_dequantise, grid, out, matrix.arguments, table, matrix.N, matrix.layout, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K)
    return out
