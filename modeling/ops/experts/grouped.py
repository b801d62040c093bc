"""Matrix products over rows that are sorted by expert, with no host sync. `ends` holds each expert's end, in int32."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..launch import launch, pdl_launch, pdl_wait
from ..linear.step import store_activated
from ..numerics import ceil_div, power_of_two
from ..rehearsal import REHEARSAL

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_Choice = TypeVar("_Choice")


class Tile(NamedTuple):
    """The blocks of rows, columns and summed terms."""

    M: int
    N: int
    K: int
    num_warps: int
    num_stages: int


# By the most rows that an expert has on average. With few rows a product is bound by reading the weights.
TILES = {12: Tile(16, 64, 128, 4, 3), 56: Tile(64, 64, 128, 4, 3), math.inf: Tile(128, 128, 64, 8, 3)}
OUTER_TILE, FLOAT32_TILE = Tile(128, 128, 64, 8, 3), Tile(32, 64, 32, 4, 2)
TORCH_FROM = 129  # rows an expert from which torch's product is the faster


@triton.jit
def find_tile(
    ENDS: tl.tensor, experts: int, columns: int, EXPERTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr
) -> tuple:
    """This program's expert, its first row, the expert's end, and its block of columns. A spare one has no expert.

    The programs take the experts in turn. Rows vary fastest, so that a block of weights leaves memory once.
    """
    e = tl.arange(0, EXPERTS)
    ends, starts = tl.load(ENDS + e, e < experts, 0), tl.load(ENDS + e - 1, (e > 0) & (e < experts), 0)
    tiles = tl.cdiv(ends - starts, M) * tl.cdiv(columns, N)
    done = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert, tile = tl.sum(done.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(done, tiles, 0))
    start = tl.load(ENDS + expert - 1, (expert > 0) & (expert < experts), 0)
    end = tl.load(ENDS + expert, expert < experts, 1)
    row_tiles = tl.cdiv(end - start, M)
    return expert, (start + tile % row_tiles * M).to(tl.int64), end, tile // row_tiles


@triton.jit
def _grouped_product(
    X: tl.tensor, TOKENS: tl.tensor, W: tl.tensor, OUT: tl.tensor, ENDS: tl.tensor, experts: int, columns: int,
    depth: int, beta: float, linear_beta: float, NAME: tl.constexpr, GATED: tl.constexpr, TRANSPOSED: tl.constexpr,
    EXPERTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    expert, start, end, block = find_tile(ENDS, experts, columns, EXPERTS, M, N)
    if expert < experts:
        row, column = start + tl.arange(0, M)[:, None], block * N + tl.arange(0, N)[None, :]
        term = tl.arange(0, K)
        x = X + (row if TOKENS is None else tl.load(TOKENS + row, row < end, 0).to(tl.int64)) * depth + term[None, :]
        place = column % 2 * (columns // 2) + column // 2 if GATED else column  # each gate beside its up projection
        w = W + expert.to(tl.int64) * depth * columns
        w += place.to(tl.int64) * depth + term[:, None] if TRANSPOSED else term[:, None] * columns + place
        total = tl.zeros((M, N), tl.float32)
        for first in range(0, depth, K):
            a = tl.load(x, (row < end) & (term[None, :] < depth - first), 0.0)
            b = tl.load(w, (column < columns) & (term[:, None] < depth - first), 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
            x += K
            w += K if TRANSPOSED else K * columns
        if NAME is None:
            tl.store(OUT + row * columns + column, total, (row < end) & (column < columns))
        else:
            width = columns // 2 if GATED else columns
            store_activated(OUT + start * width, total, block, end - start, width, beta, linear_beta, NAME, GATED)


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
    if not (a.dtype == torch.bfloat16 and experts < 1024 and _has_grouped_mm(a.device)):
        return False
    return all(size % 8 == 0 for size in (a.shape[1], *b.shape[1:])) and a.data_ptr() % 16 == b.data_ptr() % 16 == 0


def grouped_product(x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
    """Each row of a contiguous x (rows, depth) times its expert's matrix in w (experts, depth, columns).

    w is contiguous or the transpose of a contiguous tensor.
    """
    if len(x) >= TORCH_FROM * len(w) and _torch_serves(x, w, len(w)) and REHEARSAL.get() is None:
        return torch.nn.functional.grouped_mm(x, w, offs=ends)
    return _product(x, None, w, ends, NO_ACTIVATION, gated=False)


def grouped_activated(
    x: Tensor, tokens: Tensor, w: Tensor, ends: Tensor, activation: Activation, gated: bool
) -> Tensor:
    """The activation of grouped_product(x[tokens], w, ends), in one kernel. A gate's columns come first."""
    return _product(x, tokens, w, ends, activation.kernel_arguments, gated)


def fitting(choices: Mapping[float, _Choice], rows: int, experts: int) -> list[_Choice]:
    """The first choice whose key is at least an expert's average rows, if there is one. A rehearsal gets them all."""
    if REHEARSAL.get():
        return list(choices.values())
    return [choice for most, choice in choices.items() if rows <= most * experts][:1]


def launches(
    like: Tensor, rows: int, experts: int, columns: int, tiles: Mapping[float, Tile]
) -> list[tuple[Tile, tuple[int]]]:
    """The tile for so many rows, with a grid for every way to divide them. A rehearsal gets every tile."""
    chosen = [FLOAT32_TILE] if like.dtype == torch.float32 else fitting(tiles, rows, experts)
    return [(tile, (min(rows, rows // tile.M + experts) * ceil_div(columns, tile.N),)) for tile in chosen]


def _product(
    x: Tensor, tokens: Tensor | None, w: Tensor, ends: Tensor, activation: Mapping[str, object], gated: bool
) -> Tensor:
    rows, (experts, depth, columns) = len(x if tokens is None else tokens), w.shape
    out = x.new_empty(rows, columns // (1 + gated))
    for tile, grid in launches(x, rows, experts, columns, TILES):
        launch(
            _grouped_product, grid, x, tokens, w, out, ends, experts, columns, depth, **activation,
            GATED=gated, TRANSPOSED=w.mT.is_contiguous(), EXPERTS=power_of_two(experts), **tile._asdict(), overlap=True,
        )  # fmt: skip
    return out


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """a.T @ b over each expert's rows: (experts, a's columns, b's columns). a and b are contiguous."""
    experts, height, width = len(ends), a.shape[1], b.shape[1]
    if _torch_serves(a, b, experts):
        return torch.nn.functional.grouped_mm(a.T, b, offs=ends)
    M, N, K, warps, stages = FLOAT32_TILE if a.dtype == torch.float32 else OUTER_TILE
    out = a.new_empty(experts, height, width)
    launch(
        _grouped_outer, (ceil_div(width, N), ceil_div(height, M), experts), a, b, out, ends, height, width, M=M, N=N,
        K=K, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
