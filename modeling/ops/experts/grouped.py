"""Grouped GEMMs over rows that are sorted by expert, with no host sync. `ends` holds each expert's end, in int32."""

import functools
from collections.abc import Mapping
from math import inf
from typing import TypeVar

import torch
from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..launch import launch, pdl_launch, pdl_wait, shared_memory
from ..linear.grid import GemmConfig
from ..linear.step import store_activated
from ..numerics import ceil_div, power_of_two
from ..precompiler import PRECOMPILER

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_Choice = TypeVar("_Choice")

# A key is the most rows that an expert may have on average. With few rows, reading the weights bounds a product.
CONFIGS = {
    12: GemmConfig(16, 64, 128, 4, 3), 56: GemmConfig(64, 64, 128, 4, 3), 128: GemmConfig(128, 128, 64, 8, 3),
    inf: GemmConfig(128, 256, 64, 8, 4),
}  # fmt: skip
OUTER_CONFIG, FLOAT32_CONFIG = GemmConfig(128, 128, 64, 8, 3), GemmConfig(32, 64, 32, 4, 2)
TORCH_FROM = 129  # from this many rows for each expert on, torch's grouped_mm is faster


@triton.jit
def find_tile(
    ENDS: tl.tensor, experts: int, columns: int, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple:
    """Returns this program's expert, its first row, the expert's end, and its block of columns.

    The programs take the experts in turn, and a spare program gets an expert beyond the last. Rows vary fastest, so
    that a block of weights is read from memory once.
    """
    e = tl.arange(0, EXPERTS)
    ends, starts = tl.load(ENDS + e, e < experts, 0), tl.load(ENDS + e - 1, (e > 0) & (e < experts), 0)
    tiles = tl.cdiv(ends - starts, BLOCK_M) * tl.cdiv(columns, BLOCK_N)
    done = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert, tile = tl.sum(done.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(done, tiles, 0))
    start = tl.load(ENDS + expert - 1, (expert > 0) & (expert < experts), 0)
    end = tl.load(ENDS + expert, expert < experts, 1)
    row_tiles = tl.cdiv(end - start, BLOCK_M)
    return expert, (start + tile % row_tiles * BLOCK_M).to(tl.int64), end, tile // row_tiles


@triton.jit
def _grouped_gemm(
    X: tl.tensor, TOKENS: tl.tensor, W: tl.tensor, OUT: tl.tensor, ENDS: tl.tensor, experts: int, columns: int, K: int,
    beta: float, linear_beta: float, NAME: tl.constexpr, GATED: tl.constexpr, TRANSPOSED: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    expert, start, end, block = find_tile(ENDS, experts, columns, EXPERTS, BLOCK_M, BLOCK_N)
    if expert < experts:
        row, column = start + tl.arange(0, BLOCK_M)[:, None], block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        term = tl.arange(0, BLOCK_K)
        x = X + (row if TOKENS is None else tl.load(TOKENS + row, row < end, 0).to(tl.int64)) * K + term[None, :]
        place = column % 2 * (columns // 2) + column // 2 if GATED else column  # puts each gate beside its up column
        w = W + expert.to(tl.int64) * K * columns
        w += place.to(tl.int64) * K + term[:, None] if TRANSPOSED else term[:, None] * columns + place
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            a = tl.load(x, (row < end) & (term[None, :] < K - first), 0.0)
            b = tl.load(w, (column < columns) & (term[:, None] < K - first), 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
            x += BLOCK_K
            w += BLOCK_K if TRANSPOSED else BLOCK_K * columns
        if NAME is None:
            tl.store(OUT + row * columns + column, total, (row < end) & (column < columns))
        else:
            width = columns // 2 if GATED else columns
            store_activated(OUT + start * width, total, block, end - start, width, beta, linear_beta, NAME, GATED)


@triton.jit
def _grouped_outer(
    A: tl.tensor, B: tl.tensor, OUT: tl.tensor, ENDS: tl.tensor, height: int, width: int, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start, end = tl.load(ENDS + expert - 1, expert > 0, 0), tl.load(ENDS + expert)
    i = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    j = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_K):
        row = first + tl.arange(0, BLOCK_K)
        a = tl.load(A + row[None, :].to(tl.int64) * height + i, (row[None, :] < end) & (i < height), 0.0)
        b = tl.load(B + row[:, None].to(tl.int64) * width + j, (row[:, None] < end) & (j < width), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(OUT + (expert.to(tl.int64) * height + i) * width + j, total, (i < height) & (j < width))


@functools.cache
def _has_grouped_mm(device: torch.device) -> bool:
    """Whether torch's grouped_mm is native here. On other GPUs it reads the offsets on the host."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) in ((9, 0), (10, 0))
    return native and hasattr(torch.nn.functional, "grouped_mm")


def _torch_serves(a: Tensor, b: Tensor, experts: int) -> bool:
    if not (a.dtype == torch.bfloat16 and experts < 1024 and _has_grouped_mm(a.device)):
        return False
    return all(size % 8 == 0 for size in (a.shape[1], *b.shape[1:])) and a.data_ptr() % 16 == b.data_ptr() % 16 == 0


def grouped_gemm(x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each row of a contiguous x (rows, K) by its expert's matrix in w (experts, K, columns).

    w is contiguous or the transpose of a contiguous tensor.
    """
    if len(x) >= TORCH_FROM * len(w) and _torch_serves(x, w, len(w)) and PRECOMPILER.get() is None:
        return torch.nn.functional.grouped_mm(x, w, offs=ends)
    return _product(x, None, w, ends, NO_ACTIVATION, gated=False)


def grouped_activated(
    x: Tensor, tokens: Tensor, w: Tensor, ends: Tensor, activation: Activation, gated: bool
) -> Tensor:
    """Returns the activation of grouped_gemm(x[tokens], w, ends), in one kernel. A gate's columns come first."""
    return _product(x, tokens, w, ends, activation.kernel_arguments, gated)


def fitting(choices: Mapping[float, _Choice], rows: int, experts: int) -> list[_Choice]:
    """Returns the first choice whose key covers an expert's average rows, if any. Precompilation gets all choices."""
    if PRECOMPILER.get():
        return list(choices.values())
    return [choice for most, choice in choices.items() if rows <= most * experts][:1]


def launches(
    like: Tensor, rows: int, experts: int, columns: int, configs: Mapping[float, GemmConfig]
) -> list[tuple[GemmConfig, tuple[int]]]:
    """Returns the `fitting` configs, each with a grid that is large enough however the rows fall to the experts."""
    *smaller, (_, largest) = configs.items()
    staged = largest.num_stages * (largest.BLOCK_M + largest.BLOCK_N) * largest.BLOCK_K * like.itemsize
    if largest.BLOCK_M * largest.BLOCK_N > 128 * 128 and staged > shared_memory(like.device):
        configs = {**dict(smaller[:-1]), inf: smaller[-1][1]}
    chosen = [FLOAT32_CONFIG] if like.dtype == torch.float32 else fitting(configs, rows, experts)
    return [(each, (min(rows, rows // each.BLOCK_M + experts) * ceil_div(columns, each.BLOCK_N),)) for each in chosen]


def _product(
    x: Tensor, tokens: Tensor | None, w: Tensor, ends: Tensor, activation: Mapping[str, object], gated: bool
) -> Tensor:
    rows, (experts, K, columns) = len(x if tokens is None else tokens), w.shape
    out = x.new_empty(rows, columns // (1 + gated))
    for config, grid in launches(x, rows, experts, columns, CONFIGS):
        launch(
            _grouped_gemm, grid, x, tokens, w, out, ends, experts, columns, K, **activation, GATED=gated,
            TRANSPOSED=w.mT.is_contiguous(), EXPERTS=power_of_two(experts), **config._asdict(), overlap=True,
        )  # fmt: skip
    return out


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Returns a.T @ b over each expert's rows, as (experts, a's columns, b's columns). a and b are contiguous."""
    experts, height, width = len(ends), a.shape[1], b.shape[1]
    if _torch_serves(a, b, experts):
        return torch.nn.functional.grouped_mm(a.T, b, offs=ends)
    config, out = FLOAT32_CONFIG if a.dtype == torch.float32 else OUTER_CONFIG, a.new_empty(experts, height, width)
    grid = (ceil_div(width, config.BLOCK_N), ceil_div(height, config.BLOCK_M), experts)
    launch(_grouped_outer, grid, a, b, out, ends, height, width, **config._asdict())
    return out
