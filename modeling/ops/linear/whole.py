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

OUTPUTS, DEPTH = 32, 256


@triton.jit
def stacked_matrix(LIKE: tl.tuple, TABLE: tl.tensor, index: int) -> tl.tuple:
    """The tensors whose addresses stand in a row of the table. They have the types of LIKE's."""
    tensors: tl.tuple = ()
    for i in tl.static_range(len(LIKE)):
        tensors += (address(TABLE + index * len(LIKE), i, LIKE[i].dtype.element_ty),)
    return tensors


@triton.jit
def _unpack(
    OUT: tl.tensor, LIKE: tl.tuple, TABLE: tl.tensor, outputs: int, LAYOUT: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    start, first, index = tl.program_id(0) * DEPTH, tl.program_id(1) * OUTPUTS, tl.program_id(2)
    T = LIKE
    if TABLE is not None:
        T = stacked_matrix(LIKE, TABLE, index)
    tile = read_tile(T, first, outputs, start, LAYOUT, OUTPUTS, DEPTH, tl.float32)
    if LAYOUT[3] > 1:
        tile = transposed(tile, LAYOUT[3] // 2, 2, 1)
    row, column = first + tl.arange(0, OUTPUTS)[:, None], start + tl.arange(0, DEPTH)[None, :]
    OUT += index.to(tl.int64) * outputs * LAYOUT[1] + (row * LAYOUT[1] + column)
    tl.store(OUT, tile * row_scales(T, first, outputs, LAYOUT, OUTPUTS), (row < outputs) & (column < LAYOUT[1]))


def unpack_matrix(matrix: Matrix, dtype: torch.dtype, table: Tensor | None = None) -> Tensor:
    """(outputs, depth), or with a table of matrices like this one (matrices, outputs, depth)."""
    count = () if table is None else (len(table),)
    out = matrix.tensors[0].new_empty(*count, matrix.outputs, matrix.depth, dtype=dtype)
    grid = (ceil_div(matrix.depth, DEPTH), ceil_div(matrix.outputs, OUTPUTS), *count)
    launch(_unpack, grid, out, matrix.arguments, table, matrix.outputs, matrix.layout, OUTPUTS=OUTPUTS, DEPTH=DEPTH)
    return out
