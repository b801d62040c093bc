"""A few rows times projections that are quantised or have a LoRA adapter, in two kernels.

The first cuts the depth into parts, so that even a narrow matrix occupies the GPU, and takes each adapter's A as some
more outputs. The second sums the parts, and applies the bias, the adapter's B and the activation. Where
the parts gain nothing, few.py does the work in one kernel.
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
from ..rehearsal import REHEARSAL
from .few import WIDE, streamed_products
from .matrix import Projection, dense_matrix
from .product import chosen, locate, multiply, reordered
from .step import Tile, row_products, tile_for
from .stream import MOST_ROWS, Stream, aligned, can_stream, stream_product, streamed_layout

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# By the rows that a program takes.
TILES = {16: Tile(64, 128, 4, 4), 32: Tile(64, 128, 4, 4), 64: Tile(64, 128, 4, 3)}
FLOAT32_TILE = Tile(64, 32, 4, 2)
STREAM = Stream(32, 2, 1, True)  # for quantised weights and up to MOST_ROWS
# That the parts should bring to each multiprocessor at least. Dense weights are bound by memory, and need few.
WARPS, DENSE_WARPS = {MOST_ROWS: 12, 16: 14, 32: 14, 64: 8}, 4
DIVIDED_FROM = 24_000_000  # 4-bit weights of a narrow matrix, from which its parts save more than their sum costs
ONE_WAVE_REGISTERS = 48  # with more, the programs of one row and 2,560 outputs are not all resident at once
MOST_PARTS, FINISHED_ROWS, FINISHED_COLUMNS = 16, 16, 64


@triton.jit
def _store_part(
    OUT: tl.tensor, X: tl.tensor, T: tl.tuple, first: int, outputs: int, row: tl.tensor, rows: int, x_stride: int,
    width: tl.constexpr, LAYOUT: tl.constexpr, RUN: tl.constexpr, SPAN: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, WARPS: tl.constexpr, PIECES: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    output, begin = first + tl.arange(0, OUTPUTS), tl.program_id(1) * SPAN
    end = tl.minimum(begin + SPAN, LAYOUT[1])
    if row.shape[0] == 1:  # dense weights, whole
        total = row_products(X, T[0] + tl.minimum(output, outputs - 1) * LAYOUT[1], LAYOUT[1], DEPTH, OVERLAP)[:, None]
    elif PIECES is not None:
        total, _ = stream_product(
            X, None, x_stride, 0, rows, T, None, first, 0, outputs, begin, end, LAYOUT, OUTPUTS, WARPS, PIECES, AHEAD,
            OVERLAP,
        )  # fmt: skip
    else:
        pdl_wait(OVERLAP)
        total = multiply(X + row * x_stride, row < rows, T, first, outputs, begin, end, LAYOUT, RUN, OUTPUTS, DEPTH)
    tl.store(OUT + row[None, :] * width + output[:, None], total, (row < rows)[None, :] & (output < outputs)[:, None])


@triton.jit(do_not_specialize=["rows"])
def _parts(
    X: tl.tensor, REORDERED: tl.tensor, MATRICES: tl.tuple, AS: tl.tuple, PARTS: tl.tensor, x_stride: int,
    reordered_stride: int, rows: int, width: tl.constexpr, SIZES: tl.constexpr, rank: tl.constexpr,
    LAYOUT: tl.constexpr, A_LAYOUT: tl.constexpr, RUN: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr, A_OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
    WARPS: tl.constexpr = None, PIECES: tl.constexpr = None, AHEAD: tl.constexpr = None,
) -> None:  # fmt: skip
    """A row of a part holds `width` sums: each projection's outputs, then each adapter's."""
    pdl_launch(OVERLAP)
    groups = tl.cdiv(rows, ROWS)
    block, row = tl.program_id(0) // groups, tl.program_id(0) % groups * ROWS + tl.arange(0, ROWS)
    PARTS += tl.program_id(1) * rows * width
    if AS is not None:
        each: tl.constexpr = (rank + A_OUTPUTS - 1) // A_OUTPUTS
        if block < len(AS) * each:
            _store_part(
                PARTS + width - (len(AS) - block // each) * rank, X, chosen(AS, block // each),
                block % each * A_OUTPUTS, rank, row, rows, x_stride, width, A_LAYOUT, 1, SPAN, A_OUTPUTS, DEPTH,
                None, None, None, OVERLAP,
            )  # fmt: skip
            return
        block -= len(AS) * each
    index, first, column, size = locate(block, SIZES, OUTPUTS)
    _store_part(
        PARTS + column, REORDERED, chosen(MATRICES, index), first, size, row, rows, reordered_stride, width, LAYOUT,
        RUN, SPAN, OUTPUTS, DEPTH, WARPS, PIECES, AHEAD, OVERLAP,
    )  # fmt: skip


@triton.jit
def _summed(at: tl.tensor, inside: tl.tensor, stride: int, COUNT: tl.constexpr) -> tl.tensor:
    total = tl.load(at, inside, 0.0)
    for part in tl.static_range(1, COUNT):
        total += tl.load(at + part * stride, inside, 0.0)
    return total


@triton.jit
def _whole(
    PARTS: tl.tensor, BIASES: tl.tuple, BS: tl.tuple, scales: tl.tuple, index: int, column: int, output: tl.tensor,
    inside: tl.tensor, row: tl.tensor, rows: int, width: tl.constexpr, rank: tl.constexpr, RANK: tl.constexpr,
    COUNT: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """These outputs of projection `index`, whose sums begin at `column`."""
    r = tl.arange(0, RANK)
    if BS is not None:
        B = tl.load(chosen(BS, index) + output * rank + r[:, None], inside & (r < rank)[:, None], 0.0).to(tl.float32)
    pdl_wait(OVERLAP)
    PARTS += row * width
    y = _summed(PARTS + column + output, inside & (row < rows), rows * width, COUNT)
    if BIASES is not None:
        y += tl.load(chosen(BIASES, index) + output, inside, 0.0).to(tl.float32)
    if BS is not None:
        low = PARTS + width - (len(BS) - index) * rank + r[None, :]
        low = _summed(low, (r < rank)[None, :] & (row < rows), rows * width, COUNT)
        y = tl.dot(low * chosen(scales, index), B, y, input_precision=PRECISION)
    return y


@triton.jit(do_not_specialize=["rows"])
def _finish(
    PARTS: tl.tensor, BIASES: tl.tuple, BS: tl.tuple, scales: tl.tuple, Y: tl.tensor, rows: int, beta: float,
    linear_beta: float, width: tl.constexpr, out_width: tl.constexpr, SIZES: tl.constexpr, rank: tl.constexpr,
    RANK: tl.constexpr, COUNT: tl.constexpr, NAME: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    PRECISION: tl.constexpr = "ieee" if Y.dtype.element_ty == tl.float32 else "tf32"
    index, first, column, size = locate(tl.program_id(0), SIZES, COLUMNS)
    row, output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    inside = output < tl.minimum(size, out_width)
    y = _whole(
        PARTS, BIASES, BS, scales, index, column, output, inside, row, rows, width, rank, RANK, COUNT, PRECISION,
        OVERLAP,
    )  # fmt: skip
    up = y
    if GATED:  # the up projection is the second one, or the second half of the only one
        merged: tl.constexpr = out_width if len(SIZES) == 1 else 0
        up = _whole(
            PARTS, BIASES, BS, scales, len(SIZES) - 1, out_width - merged, output + merged, inside, row, rows, width,
            rank, RANK, COUNT, PRECISION, False,
        )  # fmt: skip
    if NAME is not None:
        y = activated(y, up, NAME, GATED, beta, linear_beta)
    tl.store(Y + row * out_width + column + output, y, inside & (row < rows))


def split_products(
    x: Tensor, projections: Sequence[Projection], activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """The outputs of projections of one kind, side by side, or their activation as `feed_forward` takes it."""
    (matrix, _, lora), outputs = projections[0], sum(projection.matrix.outputs for projection in projections)
    rows, dense = x.numel() // x.shape[-1], matrix.format == "dense"
    if rows <= MOST_ROWS and not dense and can_stream(x, matrix):
        if lora is None and (matrix.shuffled == 4 or outputs >= WIDE or outputs * matrix.depth < DIVIDED_FROM):
            return streamed_products(x, projections, activation, gated)
        blocks = [MOST_ROWS]
    else:
        blocks = [1] if rows == 1 and dense else list(TILES) if REHEARSAL.get() else [block_for(rows)]
    y, x = x.new_empty(*x.shape[:-1], outputs // (1 + gated)), as_rows(x)
    for block in blocks:
        _launch(x, y, projections, block, activation, gated)
    return y


def block_for(rows: int) -> int:
    """The rows that a program takes."""
    return next((block for block in TILES if rows <= block), max(TILES))


@functools.cache
def _span(tiles: int, programs: float, at_least: float) -> int:
    """The tiles of a part's depth with which the busiest multiprocessor finishes first.

    Each part brings `programs` to a multiprocessor, which is no faster with fewer than `at_least`. Starting a program
    costs about as much as a tile.
    """
    spans = (ceil_div(tiles, count) for count in range(1, MOST_PARTS + 1))
    return min(spans, key=lambda span: max(math.ceil(programs * ceil_div(tiles, span)), at_least) * (span + 1))


def _launch(
    x: Tensor, y: Tensor, projections: Sequence[Projection], block: int, activation: Activation | None, gated: bool
) -> None:
    matrices, biases, found = zip(*projections)
    loras, sizes, (rows, depth) = tuple(filter(None, found)), tuple(matrix.outputs for matrix in matrices), x.shape
    rank = len(loras[0].A) if loras else 0
    width = sum(sizes) + rank * len(loras)
    matrix, options = matrices[0], {}
    tile: Tile | None
    if block == MOST_ROWS:  # the tile is for the adapters' programs
        tile, step = Tile(STREAM.OUTPUTS, 128, STREAM.WARPS, 3), STREAM.turn(matrix)
        in_order, run, layout, options = aligned(x), 1, streamed_layout(matrix), STREAM._asdict()
    else:
        tile = tile_for(1, sum(sizes), depth, x) if block == 1 else FLOAT32_TILE if x.itemsize == 4 else TILES[block]
        assert tile is not None
        (in_order, run), layout, step = reordered(x, matrix, tile.depth), matrix.layout, tile.depth
    if block == 1 and tile.warps == 2 and all(lora.A.itemsize == 2 for lora in loras):
        options["maxnreg"] = ONE_WAVE_REGISTERS
    a_outputs, steps = min(tile.outputs, 16), ceil_div(depth, step)
    programs = sum(ceil_div(size, tile.outputs) for size in sizes) + len(loras) * ceil_div(rank, a_outputs)
    if block > 1:
        at_least = (DENSE_WARPS if matrix.format == "dense" else WARPS[block]) / tile.warps
        steps = _span(steps, programs / processors(x.device), at_least)
    parts = x.new_empty(ceil_div(depth, step * steps), rows, width, dtype=torch.float32)
    launch(
        _parts, (programs * ceil_div(rows, block), len(parts)), x, in_order,
        tuple(matrix.arguments for matrix in matrices), tuple((lora.A,) for lora in loras) or None, parts, x.stride(0),
        in_order.stride(0), rows, width=width, SIZES=sizes, rank=rank, LAYOUT=layout, A_LAYOUT=dense_matrix(x).layout,
        RUN=run, SPAN=step * steps, ROWS=block, **{**options, "OUTPUTS": tile.outputs}, A_OUTPUTS=a_outputs,
        DEPTH=max(16, tile.depth), num_warps=tile.warps, num_stages=tile.stages, overlap=True,
    )  # fmt: skip
    columns = sum(ceil_div(size, FINISHED_COLUMNS) for size in (sizes if activation is None else y.shape[-1:]))
    launch(
        _finish, (columns, ceil_div(rows, FINISHED_ROWS)), parts, None if biases[0] is None else biases,
        tuple(lora.B for lora in loras) or None, tuple(lora.scale for lora in loras) or None, y, rows,
        **(NO_ACTIVATION if activation is None else activation.kernel_arguments), width=width, out_width=y.shape[-1],
        SIZES=sizes, rank=rank, RANK=max(16, power_of_two(rank)), COUNT=len(parts), GATED=gated, ROWS=FINISHED_ROWS,
        COLUMNS=FINISHED_COLUMNS, overlap=True,
    )  # fmt: skip
