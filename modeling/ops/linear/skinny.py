"""Up to eight rows times projections without an adapter, in one kernel."""

from collections.abc import Sequence

from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import launch, pdl_launch
from ..numerics import as_rows, ceil_div
from .matrix import Matrix, Projection
from .skinny_dot import SKINNY_ROWS, SkinnyConfig, aligned, skinny_dot, skinny_layout, vector_columns
from .tiled import item_at, locate

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

WIDE = 8000  # outputs that occupy the GPU without a division of the depth


def skinny_config(matrix: Matrix, N: int, like: Tensor) -> SkinnyConfig:
    """By measurements on an H200."""
    vectors = 32 // vector_columns(matrix)
    if like.is_cpu:  # the interpreter runs programs one by one
        return SkinnyConfig(32, 2, min(vectors, 2), vectors == 1)
    if matrix.format != "dense" and N >= WIDE:
        return SkinnyConfig(32, 4, 1, True)
    return (
        SkinnyConfig(16, 16, 1, False)
        if vectors == 2 and matrix.K >= 8192
        else SkinnyConfig(16, 8, vectors, vectors == 1)
    )


@triton.jit(do_not_specialize=["rows"])
def _skinny_gemm(
    X: tl.tensor, MATRICES: tl.tuple, BIASES: tl.tuple, Y: tl.tensor, x_stride: int, rows: int, beta: float,
    linear_beta: float, width: tl.constexpr, SIZES: tl.constexpr, LAYOUT: tl.constexpr, NAME: tl.constexpr,
    GATED: tl.constexpr, BLOCK_N: tl.constexpr, WARPS: tl.constexpr, VECTORS: tl.constexpr, PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each bias is a tuple of one. Triton would take `item_at` of plain tensors for `item_at` of dense matrices."""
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
    x: Tensor, projections: Sequence[Projection], activation: Activation | None = None, gated: bool = False
) -> Tensor:
    """As `split_k_gemm`."""
    matrices, biases, _ = zip(*projections)
    sizes = tuple(matrix.N for matrix in matrices)
    width, config = sum(sizes) // (1 + gated), skinny_config(matrices[0], sum(sizes), x)
    y, x = x.new_empty(*x.shape[:-1], width), aligned(as_rows(x))
    programs = sum(ceil_div(size, config.BLOCK_N) for size in ((2 * width,) if gated else sizes))
    launch(
        _skinny_gemm, (programs,), x, tuple(matrix.arguments for matrix in matrices),
        None if biases[0] is None else tuple(zip(biases)), y, x.stride(0), len(x),
        **(NO_ACTIVATION if activation is None else activation.kernel_arguments), width=width, SIZES=sizes,
        LAYOUT=skinny_layout(matrices[0]), GATED=gated, **config._asdict(), num_warps=config.WARPS, overlap=True,
    )  # fmt: skip
    return y
