"""Dequantises whole matrices, for products with so many rows that a dense product is faster."""

import torch
from torch import Tensor

from ..launch import launch
from ..numerics import ceil_div
from .unpack import read_tile, row_scales, table_row, transposed
from .weight import Weight

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

BLOCK_N, BLOCK_K = 32, 256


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


def dequantise_triton(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Returns a readable weight as (N, K), or a stack with a pointer table as (experts, N, K)."""
    count, table = ((weight.experts,), weight.table()) if weight.table else ((), None)
    out = weight.data.new_empty(*count, weight.N, weight.K, dtype=dtype)
    grid = (ceil_div(weight.K, BLOCK_K), ceil_div(weight.N, BLOCK_N), *count)
    launch(_dequantise, grid, out, weight.arguments, table, weight.N, weight.layout, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K)
    return out
