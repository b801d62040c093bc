"""The projections of a decode step, which are bound by reading their weights.

One launch serves several projections of the same input, or a gate, an up projection and their activation. The
weights stay where they are, so merging costs no memory and follows every update.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.entry import Activation, activate
from ..activation.kernels import activated
from ..launch import launch, pdl_launch, pdl_wait, processors
from ..numerics import as_rows, ceil_div, power_of_two
from ..weights import Weight
from .few import WIDE, streamed_products
from .matrix import Projection, dense_matrix
from .stream import MOST_ROWS, can_stream

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

ROWS_A_PROGRAM = 32  # of several rows; one size for all, so that no batch size compiles another kernel
NARROW, REREAD_BYTES = 1024, 2**21  # the most outputs and bytes that each of a few rows reads by itself


class Tile(NamedTuple):
    """The weights that a program loads at a time: `outputs` rows of `depth` values."""

    outputs: int
    depth: int
    warps: int
    stages: int = 1


def tile_for(rows: int, outputs: int, depth: int, like: Tensor, least: int = 1) -> Tile | None:
    """By measurements on an H200, with at least `least` outputs. None leaves the product to cuBLAS."""
    if like.is_cpu:
        return Tile(64, 32, 4)  # the interpreter runs programs one by one
    if rows > 1:
        return Tile(64, 128, 4, 4) if like.itemsize == 2 and outputs >= WIDE else None
    span = power_of_two(depth)
    if outputs <= NARROW:  # too few rows to hide latency, so a program loads its row at once
        return Tile(least, min(span, 8192), 4)
    if outputs <= 2816 and depth >= 4096:
        return Tile(least, 2048, 2)
    if 1 < outputs / (32 * processors(like.device)) < 2 and depth >= 8192:  # 4 rows would leave a thin second wave
        return Tile(2, 2048, 4)
    return Tile(4096 // min(span, 1024), min(span, 1024), 4)


@triton.jit
def sum_by_eight(x: tl.tensor) -> tl.tensor:
    """A thread holds 8 neighbouring values, so this shrinks an accumulator without any exchange."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), 2)


@triton.jit
def row_products(
    X: tl.tensor, weight_rows: tl.tensor, depth: int, DEPTH: tl.constexpr, OVERLAP: tl.constexpr
) -> tl.tensor:
    """The float32 products of one vector with the rows that begin at `weight_rows`. Awaits the inputs.

    The first tile is requested before that, and each further one before the last is used.
    """
    lane = tl.arange(0, DEPTH)[None, :]
    weights = weight_rows[:, None] + lane
    tile = tl.load(weights, lane < depth, 0.0, eviction_policy="evict_first")
    pdl_wait(OVERLAP)
    total = tl.zeros((weight_rows.shape[0], DEPTH // 8), tl.float32)
    for start in range(0, depth, DEPTH):
        x = tl.load(X + start + lane, lane < depth - start, 0.0)
        ahead = tl.load(weights + start + DEPTH, lane < depth - start - DEPTH, 0.0, eviction_policy="evict_first")
        total += sum_by_eight(tile.to(tl.float32) * x.to(tl.float32))
        tile = ahead
    return tl.sum(total, 1)


@triton.jit
def _products(
    X: tl.tensor, weight_rows: tl.tensor, x_stride: int, rows: int, depth: int, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(ROWS, outputs) float32."""
    if ROWS == 1:
        total = row_products(X, weight_rows, depth, DEPTH, OVERLAP)[None, :]
    else:
        pdl_wait(OVERLAP)
        row, lane = tl.arange(0, ROWS), tl.arange(0, DEPTH)
        turned = tl.zeros((weight_rows.shape[0], ROWS), tl.float32)
        for start in range(0, depth, DEPTH):
            inside = lane < depth - start
            tile = tl.load(weight_rows[:, None] + start + lane[None, :], inside[None, :], 0.0)
            x = tl.load(
                X + row[None, :] * x_stride + start + lane[:, None], inside[:, None] & (row < rows)[None, :], 0.0
            )
            turned = tl.dot(tile, x, turned, input_precision="ieee")
        total = tl.trans(turned)
    return total


@triton.jit
def _place(rows: int, ROWS: tl.constexpr) -> tuple:
    """This program's block of weights and first row. Neighbours share their weights, which so leave memory once."""
    groups = 1 if ROWS == 1 else tl.cdiv(rows, ROWS)
    return tl.program_id(0) // groups, tl.program_id(0) % groups * ROWS


@triton.jit(do_not_specialize=["rows"])
def _linear_step(
    X: tl.tensor, WEIGHTS: tl.tuple, BIASES: tl.tuple, Y: tl.tensor, sizes: tl.tuple, x_stride: int, rows: int,
    depth: int, width: int, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    ROW_BY_ROW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """ROW_BY_ROW is a constant, since its registers would push one row's programs into a second wave."""
    pdl_launch(OVERLAP)
    block, first = _place(rows, ROWS)
    if ROW_BY_ROW:
        first += tl.program_id(1)
    X, Y, rows = X + first * x_stride, Y + first * width, rows - first
    column, size = 0, sizes[0] + 0 * width
    weight = WEIGHTS[0]
    if BIASES is not None:
        bias = BIASES[0]
    for i in tl.static_range(1, len(WEIGHTS)):  # find this program's projection
        if block >= tl.cdiv(size, OUTPUTS):
            block, column, size, weight = (
                block - tl.cdiv(size, OUTPUTS),
                column + size,
                sizes[i] + 0 * width,
                WEIGHTS[i],
            )
            if BIASES is not None:
                bias = BIASES[i]
    output, row = block * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, ROWS)[:, None]
    safe = tl.minimum(output, size - 1)
    shift = tl.zeros((OUTPUTS,), tl.float32)
    if BIASES is not None:
        shift = tl.load(bias + safe).to(tl.float32)
    y = _products(X, weight + safe.to(tl.int64) * depth, x_stride, rows, depth, ROWS, DEPTH, OVERLAP)
    tl.store(Y + row * width + column + output[None, :], y + shift[None, :], (row < rows) & (output < size)[None, :])


@triton.jit
def paired_rows(
    GATE: tl.tensor, UP: tl.tensor, block: int, width: int, depth: int, GATED: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Where this program's weight rows begin. With a gate, each gate row is followed by its up row."""
    index = block * OUTPUTS + tl.arange(0, OUTPUTS)
    if GATED:
        offset = tl.minimum(index // 2, width - 1).to(tl.int64) * depth
        starts = tl.where(index % 2 == 0, GATE + offset, UP + offset)
    else:
        starts = GATE + tl.minimum(index, width - 1).to(tl.int64) * depth
    return starts


@triton.jit
def store_activated(
    Y: tl.tensor, y: tl.tensor, block: int, rows: int, width: int, beta: float, linear_beta: float, NAME: tl.constexpr,
    GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the products (rows, outputs) of `paired_rows`."""
    gate, up = y, y
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    row, column = tl.arange(0, y.shape[0])[:, None], block * up.shape[1] + tl.arange(0, up.shape[1])[None, :]
    tl.store(
        Y + row * width + column, activated(gate, up, NAME, GATED, beta, linear_beta), (row < rows) & (column < width)
    )


@triton.jit(do_not_specialize=["rows"])
def _activated_step(
    X: tl.tensor, GATE: tl.tensor, UP: tl.tensor, Y: tl.tensor, x_stride: int, rows: int, depth: int, width: int,
    beta: float, linear_beta: float, NAME: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    block, first = _place(rows, ROWS)
    weight_rows = paired_rows(GATE, UP, block, width, depth, GATED, OUTPUTS)
    y = _products(X + first * x_stride, weight_rows, x_stride, rows - first, depth, ROWS, DEPTH, OVERLAP)
    store_activated(Y + first * width, y, block, rows - first, width, beta, linear_beta, NAME, GATED)


def _options(tile: Tile, rows: int) -> dict[str, int]:
    return {
        "ROWS": 1 if rows == 1 else ROWS_A_PROGRAM,
        "OUTPUTS": tile.outputs,
        "DEPTH": max(16, tile.depth),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def goes_row_by_row(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether each row has programs of its own. A narrow matrix has too few programs otherwise, and stays in cache."""
    rows = x.numel() // x.shape[-1]
    if not 1 < rows <= MOST_ROWS:
        return rows == 1
    return sum(map(len, weights)) <= NARROW and sum(weight.nbytes for weight in weights) <= REREAD_BYTES


def _to_stream(x: Tensor, weights: Sequence[Weight]) -> list[Projection] | None:
    """One row is faster without tensor cores."""
    if not 1 < x.numel() // x.shape[-1] <= MOST_ROWS:
        return None
    projections = [Projection(dense_matrix(weight.data), weight.bias, None) for weight in weights]
    return projections if all(can_stream(x, projection.matrix) for projection in projections) else None


def linear_step(x: Tensor, weights: Sequence[Weight], dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    """x times each contiguous weight. There is a bias for all of them or for none."""
    matrices, biases = zip(*weights)
    sizes, depth = tuple(len(matrix) for matrix in matrices), x.shape[-1]
    rows, width = x.numel() // depth, sum(sizes)
    together = 1 if goes_row_by_row(x, matrices) else ROWS_A_PROGRAM
    if together > 1 and (projections := _to_stream(x, weights)):
        return streamed_products(x, projections).split(sizes, dim=-1)
    tile = tile_for(together, width, depth, x)
    if tile is None:
        return tuple(F.linear(x, *weight) for weight in weights)
    y, x = x.new_empty(*x.shape[:-1], width, dtype=dtype), as_rows(x)
    blocks = sum(ceil_div(size, tile.outputs) for size in sizes)
    grid = (blocks, rows) if together == 1 else (blocks * ceil_div(rows, together),)
    launch(
        _linear_step, grid, x, matrices, None if biases[0] is None else biases, y, sizes, x.stride(0), rows, depth,
        width, **_options(tile, together), ROW_BY_ROW=rows > 1 and together == 1, overlap=True,
    )  # fmt: skip
    return y.split(sizes, dim=-1) if len(sizes) > 1 else (y,)


def activated_step(x: Tensor, weights: Sequence[Tensor], activation: Activation) -> Tensor:
    """activation(x gate^T) * (x up^T) for the weights (gate, up), or the activation of one product."""
    (width, depth), gated = weights[0].shape, len(weights) == 2
    if projections := _to_stream(x, [Weight(weight, None) for weight in weights]):
        return streamed_products(x, projections, activation, gated)
    rows = x.numel() // depth
    tile = tile_for(rows, len(weights) * width, depth, x, least=2)
    if tile is None:
        return activate(F.linear(x, weights[0]), F.linear(x, weights[1]) if gated else None, activation)
    y, x = x.new_empty(*x.shape[:-1], width), as_rows(x)
    blocks = ceil_div(len(weights) * width, tile.outputs) * ceil_div(rows, ROWS_A_PROGRAM)
    launch(
        _activated_step, (blocks,), x, weights[0], weights[-1], y, x.stride(0), rows, depth, width,
        **activation.kernel_arguments, GATED=gated, **_options(tile, rows), overlap=True,
    )  # fmt: skip
    return y
