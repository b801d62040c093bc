"""The product of up to eight rows with a `Matrix`, whose weights go through registers into the tensor cores.

Each thread loads pieces of 16 bytes. The order of a sum's terms is free, so a piece's columns take whichever places of
the product its thread holds, and no weight passes through shared memory. The warps of a program divide the depth among
themselves, so that even a narrow matrix occupies the GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import pdl_wait
from .matrix import Matrix
from .unpack import halves_of, load_stored, row_scales, transposed, unpacked

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

MOST_ROWS = 8
ROWS = tl.constexpr(MOST_ROWS)


class Stream(NamedTuple):
    """A program's rows of weights, its warps, and the pieces of one row that a thread loads in a turn.

    AHEAD: the next turn is loaded before this one's arithmetic. That takes registers, and pays where there is much.
    """

    OUTPUTS: int
    WARPS: int
    PIECES: int
    AHEAD: bool

    def turn(self, matrix: Matrix) -> int:
        """The columns of a turn."""
        return self.WARPS * self.PIECES * 4 * piece_columns(matrix)


def piece_columns(matrix: Matrix) -> int:
    return 8 if matrix.format == "dense" else 16 if matrix.shuffled == 4 else 32


def can_stream(x: Tensor, matrix: Matrix) -> bool:
    """Dense weights are read as words of x's dtype. AWQ has no pieces, since its words run along the outputs."""
    if matrix.format == "dense" and (matrix.tensors[0].dtype != x.dtype or matrix.tensors[0].storage_offset() % 8):
        return False
    return x.itemsize == 2 and matrix.format != "awq" and matrix.depth % piece_columns(matrix) == 0


def streamed_layout(matrix: Matrix) -> tuple[str, int, int, int]:
    return "pairs" if matrix.format == "dense" else matrix.format, matrix.depth, matrix.group, matrix.shuffled


def aligned(x: Tensor) -> Tensor:
    """With each row at a multiple of 16 bytes."""
    return x if x.stride(0) % 8 == x.storage_offset() % 8 == 0 else x.clone(memory_format=torch.contiguous_format)


@triton.jit
def _pieces(REPEATS: tl.constexpr, WARPS: tl.constexpr, PIECES: tl.constexpr) -> tuple:
    """For each piece of a turn, as columns: its repeat, its row among eight, and its place along that row.

    The pieces are numbered as Triton deals them out, which is to the 32 threads of each warp in turn.
    """
    index = tl.arange(0, REPEATS * PIECES * WARPS * 32)[:, None]
    return index // (PIECES * WARPS * 32), index // 4 % 8, index // 32 % (PIECES * WARPS) * 4 + index % 4


@triton.jit
def _by_warp(pieces: tl.tensor, WARPS: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """(warps, rows, a warp's columns). Tensor cores deal a row out to four threads, four columns at a time."""
    blocks: tl.constexpr = pieces.shape[0] // (PIECES * WARPS * 32)
    split = tl.reshape(pieces, (blocks, PIECES, WARPS, 8, 4, pieces.shape[1] // 4, 4))
    return tl.reshape(tl.permute(split, (2, 0, 3, 1, 5, 4, 6)), (WARPS, blocks * 8, PIECES * 4 * pieces.shape[1]))


@triton.jit
def _add_turn(
    total: tl.tensor, weights: tl.tensor, words: tl.tensor, SHUFFLED: tl.constexpr, PIECES: tl.constexpr
) -> tl.tensor:
    """`words` holds the activations for a piece of weights as repeats of eight."""
    x = halves_of(words, weights.dtype)
    if SHUFFLED > 1:
        x = transposed(x, 2, SHUFFLED // 2, 1)
    PIECE: tl.constexpr = weights.shape[1]
    x = tl.reshape(tl.permute(tl.reshape(x, (PIECE // 8, x.numel // PIECE, 8)), (1, 0, 2)), (x.numel // PIECE, PIECE))
    x = tl.permute(_by_warp(x, total.shape[0], PIECES), (0, 2, 1))
    return tl.dot(_by_warp(weights, total.shape[0], PIECES), x, total)


@triton.jit
def _sum_of_warps(total: tl.tensor) -> tl.tensor:
    """`tl.sum` would make each warp work out all of the result, with conflicts in shared memory."""
    y = tl.trans(tl.reshape(total, (total.shape[0], total.shape[1] * ROWS)))
    for _ in tl.static_range(5):
        if y.shape[1] > 1:
            first, second = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
            y = first + second
    return tl.reshape(y, (total.shape[1], ROWS))


@triton.jit
def stream_product(
    X: tl.tensor, TOKENS: tl.tensor, x_stride: int, top: int, bottom: int, GATE: tl.tuple, UP: tl.tuple, first: int,
    up_first: int, outputs: int, begin: int, end: int, LAYOUT: tl.constexpr, OUTPUTS: tl.constexpr,
    WARPS: tl.constexpr, PIECES: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> tuple:  # fmt: skip
    """Two float32 products (outputs, ROWS) over the columns from `begin` to `end`. Awaits the inputs.

    They are those of X's rows from `top` to `bottom`, or of the rows that those TOKENS name, with GATE's rows from
    `first` on and with UP's from `up_first` on. Each of the two has half of OUTPUTS. Without UP, both are GATE's.
    """
    PIECE: tl.constexpr = 8 if LAYOUT[0] == "pairs" else 16 if LAYOUT[3] == 4 else 32
    BLOCKS: tl.constexpr = OUTPUTS // 8
    TURN: tl.constexpr = WARPS * PIECES * 4 * PIECE
    dtype: tl.constexpr = X.dtype.element_ty
    block, row, place = _pieces(BLOCKS, WARPS, PIECES)
    if UP is None:
        T, row = GATE, first + block * 8 + row
    else:
        is_up, T = block >= BLOCKS // 2, ()
        for i in tl.static_range(len(GATE)):
            T += (tl.where(is_up, UP[i], GATE[i]),)
        row += tl.where(is_up, up_first, first) + block % (BLOCKS // 2) * 8
    row, column = tl.minimum(row, outputs - 1), begin + place * PIECE
    stored = load_stored(T, row, outputs, column, LAYOUT, PIECE, column < end)
    pdl_wait(OVERLAP)
    eighth, x_row, x_place = _pieces(PIECE // 8, WARPS, PIECES)
    x_row, x_column = tl.minimum(top + x_row, bottom - 1), begin + x_place * PIECE
    x_start = (x_row if TOKENS is None else tl.load(TOKENS + x_row)).to(tl.int64) * (x_stride // 8) * 4
    WORDS = X.to(tl.pointer_type(tl.uint32)) + x_start + ((x_column // 8 + eighth) * 4 + tl.arange(0, 4)[None, :])
    x, total = tl.load(WORDS, x_column < end, 0), tl.zeros((WARPS, OUTPUTS, ROWS), tl.float32)
    for start in tl.range(TURN, end - begin + TURN, TURN, num_stages=1):
        if not AHEAD:
            total = _add_turn(total, unpacked(stored, T, row, LAYOUT, dtype), x, LAYOUT[3], PIECES)
        next_stored = load_stored(T, row, outputs, column + start, LAYOUT, PIECE, column < end - start)
        next_x = tl.load(WORDS + tl.multiple_of(start // 2, 4), x_column < end - start, 0)
        if AHEAD:
            if start + bottom > TURN:  # always true; without a branch, ptxas moves the loads to just before their use
                total = _add_turn(total, unpacked(stored, T, row, LAYOUT, dtype), x, LAYOUT[3], PIECES)
        stored, x = next_stored, next_x
    y = _sum_of_warps(total)
    if UP is None:
        gate = y * row_scales(GATE, first, outputs, LAYOUT, OUTPUTS)
        up = gate
    else:
        gate, up = tl.split(tl.permute(tl.reshape(y, (2, OUTPUTS // 2, ROWS)), (1, 2, 0)))
        gate *= row_scales(GATE, first, outputs, LAYOUT, OUTPUTS // 2)
        up *= row_scales(UP, up_first, outputs, LAYOUT, OUTPUTS // 2)
    return gate, up
