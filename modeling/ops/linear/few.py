"""Up to eight rows times projections without an adapter, in one kernel."""

from collections.abc import Sequence

from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import launch, pdl_launch
from ..numerics import as_rows, ceil_div
from .matrix import Matrix, Projection
from .product import chosen, locate
from .stream import ROWS, Stream, aligned, piece_columns, stream_product, streamed_layout

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

WIDE = 8000  # outputs that occupy the GPU without a division of the depth


def stream_for(matrix: Matrix, outputs: int, like: Tensor) -> Stream:
    """By measurements on an H200."""
    pieces = 32 // piece_columns(matrix)
    if like.is_cpu:  # the interpreter runs programs one by one
        return Stream(32, 2, min(pieces, 2), pieces == 1)
    if matrix.format != "dense" and outputs >= WIDE:
        return Stream(32, 4, 1, True)
    return Stream(16, 16, 1, False) if pieces == 2 and matrix.depth >= 8192 else Stream(16, 8, pieces, pieces == 1)


@triton.jit(do_not_specialize=["rows"])
def _streamed(
    X: tl.tensor, MATRICES: tl.tuple, BIASES: tl.tuple, Y: tl.tensor, x_stride: int, rows: int, beta: float,
    linear_beta: float, width: tl.constexpr, SIZES: tl.constexpr, LAYOUT: tl.constexpr, NAME: tl.constexpr,
    GATED: tl.constexpr, OUTPUTS: tl.constexpr, WARPS: tl.constexpr, PIECES: tl.constexpr, AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each bias is a tuple of one. Triton would take `chosen` of plain tensors for `chosen` of dense matrices."""
    pdl_launch(OVERLAP)
    COLUMNS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    merged: tl.constexpr = width if GATED and len(SIZES) == 1 else 0  # up is the second half of the only projection
    index, first, column, size = locate(tl.program_id(0), SIZES, COLUMNS)
    y, up = stream_product(
        X, None, x_stride, 0, rows, chosen(MATRICES, index), MATRICES[len(SIZES) - 1] if GATED else None, first,
        first + merged, size, 0, LAYOUT[1], LAYOUT, OUTPUTS, WARPS, PIECES, AHEAD, OVERLAP,
    )  # fmt: skip
    output, row = first + tl.arange(0, COLUMNS)[:, None], tl.arange(0, ROWS)[None, :]
    inside = output < size - merged
    if BIASES is not None:
        y += tl.load(chosen(BIASES, index)[0] + output, inside, 0.0).to(tl.float32)
        if GATED:
            up += tl.load(BIASES[len(SIZES) - 1][0] + merged + output, inside, 0.0).to(tl.float32)
    if NAME is not None:
        y = activated(y, up, NAME, GATED, beta, linear_beta)
    tl.store(Y + row * width + column + output, y, inside & (row < rows))


def streamed_products(
    x: Tensor, projections: Sequence[Projection], activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """As `split_products`."""
    matrices, biases, _ = zip(*projections)
    sizes = tuple(matrix.outputs for matrix in matrices)
    width, stream = sum(sizes) // (1 + gated), stream_for(matrices[0], sum(sizes), x)
    y, x = x.new_empty(*x.shape[:-1], width), aligned(as_rows(x))
    programs = sum(ceil_div(size, stream.OUTPUTS) for size in ((2 * width,) if gated else sizes))
    launch(
        _streamed, (programs,), x, tuple(matrix.arguments for matrix in matrices),
        None if biases[0] is None else tuple(zip(biases)), y, x.stride(0), len(x),
        **(NO_ACTIVATION if activation is None else activation.kernel_arguments), width=width, SIZES=sizes,
        LAYOUT=streamed_layout(matrices[0]), GATED=gated, **stream._asdict(), num_warps=stream.WARPS, overlap=True,
    )  # fmt: skip
    return y
