"""Matrix products over rows that are sorted by expert, with no host sync. `ends` holds each expert's end, in int32."""

import functools

import torch
from torch import Tensor

from ..launch import launch
from ..numerics import ceil_div, power_of_two

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

USE_TORCH_GROUPED_MM = True
FEW_ROWS_AN_EXPERT = 16
# Blocks of rows, columns and summed terms, then warps and stages.
TILES = {"few": (16, 64, 128, 4, 4), "many": (128, 128, 64, 8, 3), "float32": (32, 64, 32, 4, 2)}


@triton.jit
def _grouped_product(
    X: tl.tensor, W: tl.tensor, OUT: tl.tensor, ENDS: tl.tensor, experts: int, columns: int, depth: int,
    TRANSPOSED: tl.constexpr, EXPERTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    # The programs take the experts in turn. Rows vary fastest, so that a block of weights leaves memory once.
    e = tl.arange(0, EXPERTS)
    counts = tl.load(ENDS + e, e < experts, 0) - tl.load(ENDS + e - 1, (e > 0) & (e < experts), 0)
    tiles = tl.cdiv(counts, M) * tl.cdiv(columns, N)
    done = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(done.to(tl.int32))
    if expert < experts:
        tile = tl.program_id(0) - tl.sum(tl.where(done, tiles, 0))
        start, end = tl.load(ENDS + expert - 1, expert > 0, 0), tl.load(ENDS + expert)
        row_tiles = tl.cdiv(end - start, M)
        row = (start + tile % row_tiles * M + tl.arange(0, M)[:, None]).to(tl.int64)
        column = tile // row_tiles * N + tl.arange(0, N)[None, :]
        term = tl.arange(0, K)
        x = X + row * depth + term[None, :]
        w = W + expert.to(tl.int64) * depth * columns
        w += column.to(tl.int64) * depth + term[:, None] if TRANSPOSED else term[:, None] * columns + column
        total = tl.zeros((M, N), tl.float32)
        for first in range(0, depth, K):
            a = tl.load(x, (row < end) & (term[None, :] < depth - first), 0.0)
            b = tl.load(w, (column < columns) & (term[:, None] < depth - first), 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
            x += K
            w += K if TRANSPOSED else K * columns
        tl.store(OUT + row * columns + column, total, (row < end) & (column < columns))


@triton.jit
def _grouped_outer(
    A: tl.tensor, B: tl.tensor, OUT: tl.tensor, ENDS: tl.tensor, height: int, width: int, M: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start, end = tl.load(ENDS + expert - 1, expert > 0, 0), tl.load(ENDS + expert)
    i = tl.program_id(1) * M + tl.arange(0, M)[:, None]
    j = tl.program_id(0) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for first in range(start, end, K):
        row = first + tl.arange(0, K)
        a = tl.load(A + row[None, :].to(tl.int64) * height + i, (row[None, :] < end) & (i < height), 0.0)
        b = tl.load(B + row[:, None].to(tl.int64) * width + j, (row[:, None] < end) & (j < width), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(OUT + (expert.to(tl.int64) * height + i) * width + j, total, (i < height) & (j < width))


@functools.cache
def _has_grouped_mm(device: torch.device) -> bool:
    """On other GPUs, torch's grouped_mm reads the offsets on the host."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) in ((9, 0), (10, 0))
    return native and hasattr(torch.nn.functional, "grouped_mm")


def _torch_serves(a: Tensor, b: Tensor, experts: int) -> bool:
    if not (USE_TORCH_GROUPED_MM and a.dtype == torch.bfloat16 and experts < 1024 and _has_grouped_mm(a.device)):
        return False
    return all(size % 8 == 0 for size in (a.shape[1], *b.shape[1:])) and a.data_ptr() % 16 == b.data_ptr() % 16 == 0


def grouped_product(x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
    """Each row of a contiguous x (rows, depth) times its expert's matrix in w (experts, depth, columns).

    w is contiguous or the transpose of a contiguous tensor.
    """
    rows, (experts, depth, columns) = len(x), w.shape
    if _torch_serves(x, w, experts):
        return torch.nn.functional.grouped_mm(x, w, offs=ends)
    kind = "float32" if x.dtype == torch.float32 else "few" if rows <= FEW_ROWS_AN_EXPERT * experts else "many"
    M, N, K, warps, stages = TILES[kind]
    out = x.new_empty(rows, columns)
    most_tiles = min(rows, rows // M + experts) * ceil_div(columns, N)
    launch(
        _grouped_product, (most_tiles,), x, w, out, ends, experts, columns, depth, TRANSPOSED=w.mT.is_contiguous(),
        EXPERTS=power_of_two(experts), M=M, N=N, K=K, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """a.T @ b over each expert's rows: (experts, a's columns, b's columns). a and b are contiguous."""
    experts, height, width = len(ends), a.shape[1], b.shape[1]
    if _torch_serves(a, b, experts):
        return torch.nn.functional.grouped_mm(a.T, b, offs=ends)
    M, N, K, warps, stages = TILES["float32" if a.dtype == torch.float32 else "many"]
    out = a.new_empty(experts, height, width)
    launch(
        _grouped_outer, (ceil_div(width, N), ceil_div(height, M), experts), a, b, out, ends, height, width, M=M, N=N,
        K=K, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
