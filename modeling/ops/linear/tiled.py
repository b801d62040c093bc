"""The tiled product of some rows with a `Weight`, for the kernels of projections and of experts.

A sum's terms may come in any order. So the columns are taken in the order that needs no instruction on the weights: as
`read_tile` yields them, with whole words going to one thread. A small kernel first puts x's columns into that order.
Rows that are rounded to e4m3 meet the weight's codes as they are stored.
"""

import functools

import torch
from torch import Tensor

from ..launch import launch, pdl_launch, pdl_wait, shared_memory
from ..numerics import ceil_div, power_of_two
from .formats import FLOAT8_BLOCK
from .grid import GemmConfig
from .unpack import block_scales, columns_from, load_columns, read_codes, read_tile, row_scales, transposed
from .weight import Weight

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_REORDERED = 1024  # columns that a program reorders


@functools.cache
def longest_run(device: torch.device) -> int:
    """Returns how many columns `_by_thread` permutes. Only Hopper needs it: elsewhere Triton keeps them together."""
    return 8 if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] != 9 else 64


@triton.jit
def _by_thread(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Permutes each RUN columns so that a thread gets a quarter of them. Tensor cores give 4 threads a pair each."""
    return transposed(tile, 4, RUN // 8, 2) if RUN > 8 else tile


@triton.jit
def in_tile_order(x: tl.tensor, SHUFFLED: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    return _by_thread(transposed(x, 2, SHUFFLED // 2, 1), RUN)


@triton.jit
def _reorder(
    X: tl.tensor, OUT: tl.tensor, x_stride: int, K: tl.constexpr, width: tl.constexpr, SHUFFLED: tl.constexpr,
    RUN: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), columns_from(tl.program_id(1) * COLUMNS, COLUMNS, 1)
    x = load_columns(X + row * x_stride + column, column, K)
    tl.store(OUT + row * width + column, in_tile_order(x, SHUFFLED, RUN), column < width)


def run_of(x: Tensor, weight: Weight) -> int:
    """Returns RUN, the columns in a permutation, which no BLOCK_K may be smaller than. It is 1 if x keeps its order."""
    if weight.format.shuffled == 1 or x.itemsize == 1:
        return 1
    return min(longest_run(x.device), 128 // x.itemsize, max(16, power_of_two(weight.K)))


def longest_block(x: Tensor, weight: Weight) -> int:
    """Returns the largest useful BLOCK_K. For rounded rows, a tile's columns have to share the weight's scales."""
    in_blocks = x.itemsize == 1 and weight.format.blocks and (weight.group < weight.K or weight.format.block[0] > 1)
    return FLOAT8_BLOCK[1] if in_blocks else max(32, power_of_two(weight.K))


def fitted(config: GemmConfig, codes: Tensor, weight: Weight) -> GemmConfig:
    """Fits a config for rounded rows to the weight and to shared memory. An adapter's programs stage wide rows."""
    block = min(config.BLOCK_K, longest_block(codes, weight))
    column = max(config.BLOCK_M + config.BLOCK_N, 2 * config.BLOCK_M + 64 if weight.lora else 0)  # its bytes in a stage
    stages = min(config.num_stages, shared_memory(codes.device) // (column * block))
    return config._replace(BLOCK_K=block, num_stages=stages)


def reordered(x: Tensor, weight: Weight) -> Tensor:
    """Returns x as `tiled_dot` takes it. Zeros fill the last run."""
    if (run := run_of(x, weight)) == 1:
        return x
    out = x.new_empty(len(x), ceil_div(weight.K, run) * run)
    launch(
        _reorder, (len(x), ceil_div(out.shape[1], _REORDERED)), x, out, x.stride(0), K=weight.K, width=out.shape[1],
        SHUFFLED=weight.format.shuffled, RUN=run, COLUMNS=_REORDERED, overlap=True,
    )  # fmt: skip
    return out


@triton.jit
def tiled_dot(
    x_rows: tl.tensor, real: tl.tensor, T: tl.tuple, first: int, N: int, begin: int, end: int, LAYOUT: tl.constexpr,
    RUN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the float32 products (BLOCK_N, rows) over the columns from `begin` to `end`, which must exist.

    The `reordered` rows begin at x_rows, and only the `real` ones are read. The weights are the left operand, since
    Hopper's instruction needs 64 rows there. The products of rounded rows still lack those rows' scales.
    """
    width: tl.constexpr = (LAYOUT[1] + RUN - 1) // RUN * RUN
    tl.assume(begin < end)  # in a loop that may be skipped, ptxas makes each product wait for the last
    total = tl.zeros((BLOCK_N, x_rows.shape[0]), tl.float32)
    for start in range(begin, end, BLOCK_K):
        start = tl.multiple_of(start, BLOCK_K)
        column = start + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(x_rows[None, :] + column, real[None, :] & (column < width if width % BLOCK_K else True), 0.0)
        if x.dtype != tl.float8e4nv:
            tile = read_tile(T, first, N, start, LAYOUT, BLOCK_N, BLOCK_K, x.dtype)
            total = tl.dot(_by_thread(tile, RUN), x, total, input_precision="ieee")
        elif LAYOUT[0] == "e4m3_blocks" or LAYOUT[2] < LAYOUT[1]:
            product = tl.dot(read_codes(T, first, N, start, LAYOUT[1], BLOCK_N, BLOCK_K), x)
            total += product * block_scales(T, first, N, start, LAYOUT, BLOCK_N)
        else:
            total = tl.dot(read_codes(T, first, N, start, LAYOUT[1], BLOCK_N, BLOCK_K), x, total)
    return total * row_scales(T, first, N, LAYOUT, BLOCK_N)
