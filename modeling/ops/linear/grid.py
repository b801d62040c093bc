"""How the programs of a launch divide a product, and find their projection among several."""

from typing import NamedTuple

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error


class GemmConfig(NamedTuple):
    """A program computes BLOCK_M rows by BLOCK_N outputs, and sums BLOCK_K terms at a time."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


@triton.jit
def item_at(items: tl.tuple, index: int) -> tl.tensor:
    item = items[0]
    for i in tl.static_range(1, len(items)):
        if index == i:
            item = items[i]
    return item


@triton.jit
def locate(block: int, SIZES: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Each projection's outputs are cut into blocks, and all blocks are numbered in turn.

    Returns the block's projection, its first output there, and that projection's first column and size.
    """
    index, first, column, size = block * 0, block * BLOCK, block * 0, block * 0 + SIZES[0]
    for i in tl.static_range(1, len(SIZES)):
        if (index == i - 1) & (first >= size):
            index, first = index + 1, first - (SIZES[i - 1] + BLOCK - 1) // BLOCK * BLOCK
            column, size = column + SIZES[i - 1], block * 0 + SIZES[i]
    return index, first, column, size
