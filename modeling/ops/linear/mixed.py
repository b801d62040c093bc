"""Adds to the outputs of some projections the LoRA that each token names, in two kernels.

Both work on tiles of tokens with one adapter (tiles.py), so their cost hardly depends on the number of adapters. The
first multiplies by A, in splits of K. The second sums those, multiplies by B, and applies any activation.
Both follow the bases' products, so that the second can load its B while the first runs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import as_rows, ceil_div, power_of_two
from ..precompiler import PRECOMPILER
from .factors import Factors
from .grid import item_at, locate
from .split_k import sum_of_splits
from .tiles import CONFIGS, TILES

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

BLOCK_R = 16  # of the rank
EXPERT_SPLITS = 2  # experts bring many tiles


@triton.jit
def _tile(TILES: tl.tensor, tile: int, rows: int, BLOCK_M: tl.constexpr, EXPERTS: tl.constexpr) -> tuple:
    """Returns whether a tile is empty, its adapter and expert, its tokens, and which of those are rows here."""
    token = tl.load(TILES + tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None] & 0xFFFFFFFF
    key = (tl.load(TILES + tile * BLOCK_M) >> 32).to(tl.int32)
    adapter, expert = tl.maximum(key, 0) // EXPERTS, 0 if EXPERTS == 1 else tl.maximum(key, 0) % EXPERTS
    return key < 0, adapter, expert, token, token < rows


@triton.jit
def _factor(TABLE: tl.tensor, adapter: int, which: tl.constexpr, LIKE: tl.tensor, RANK_UNIT: tl.constexpr) -> tuple:
    """Returns the address of an adapter's A or B, and its rank."""
    rank = tl.load(TABLE + 4 * adapter + 2).to(tl.int32) // RANK_UNIT * RANK_UNIT  # the compiler then knows the divisor
    return tl.multiple_of(tl.load(TABLE + 4 * adapter + which).to(LIKE.dtype), 16), rank


@triton.jit(do_not_specialize=["rows"])
def _lora_shrink(
    X: tl.tensor, TILES: tl.tensor, TABLES: tl.tuple, LIKE: tl.tensor, LOW: tl.tensor, x_stride: int, rows: int,
    K: tl.constexpr, RANK: tl.constexpr, RANK_UNIT: tl.constexpr, EXPERTS: tl.constexpr, SPLITS: tl.constexpr,
    SPLIT_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_R: tl.constexpr,
    PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """LOW is (rows, projections, SPLITS, RANK). Only the blocks within the token's own rank are written."""
    pdl_launch(OVERLAP)
    blocks: tl.constexpr = RANK // BLOCK_R
    first, rest = tl.program_id(0) % blocks * BLOCK_R, tl.program_id(0) // blocks
    index, rest = rest % len(TABLES), rest // len(TABLES)
    split, TABLE = rest % SPLITS, item_at(TABLES, index)
    _, adapter, expert, token, present = _tile(TILES, rest // SPLITS, rows, BLOCK_M, EXPERTS)
    A, rank = _factor(TABLE, adapter, 0, LIKE, RANK_UNIT)
    scale = tl.load(TABLE + 4 * adapter + 3).to(tl.int32).to(tl.float32, bitcast=True)
    pdl_wait(OVERLAP)
    if first < rank:
        r = first + tl.arange(0, BLOCK_R)[None, :]
        low = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for start in range(0, SPLIT_SIZE, BLOCK_K):
            k = split * SPLIT_SIZE + start + tl.arange(0, BLOCK_K)
            a = tl.load(A + (expert * rank + r) * K + k[:, None], (r < rank) & (k < K)[:, None], 0.0)
            x = tl.load(X + token * x_stride + k[None, :], present & (k < K)[None, :], 0.0)
            low = tl.dot(x.to(a.dtype), a, low, input_precision=PRECISION)
        tl.store(LOW + ((token * len(TABLES) + index) * SPLITS + split) * RANK + r, low * scale, present)


@triton.jit
def _block_of_b(
    B: tl.tensor, rank: int, first: int, output: tl.tensor, inside: tl.tensor, EXPERTS: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    r = first + tl.arange(0, BLOCK_R)[:, None]
    return tl.load(B + (output * rank + r) * EXPERTS, inside & (r < rank), 0.0)


@triton.jit
def _adapted(
    Y: tl.tensor, LOW: tl.tensor, B: tl.tensor, b: tl.tensor, rank: int, output: tl.tensor, inside: tl.tensor,
    present: tl.tensor, RANK: tl.constexpr, EXPERTS: tl.constexpr, SPLITS: tl.constexpr, BLOCK_R: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Y and LOW point to each token's row. `b` is B's first block."""
    y = tl.load(Y + output, present & inside, 0.0)
    r = tl.arange(0, BLOCK_R)[None, :]
    low = sum_of_splits(LOW + r, present & (rank > 0), RANK, SPLITS)
    y = tl.dot(low.to(b.dtype), b, y.to(tl.float32), input_precision=PRECISION)
    if RANK > BLOCK_R:
        for first in range(BLOCK_R, rank, BLOCK_R):
            more = sum_of_splits(LOW + first + r, present, RANK, SPLITS).to(b.dtype)
            block = _block_of_b(B, rank, first, output, inside, EXPERTS, BLOCK_R)
            y = tl.dot(more, block, y, input_precision=PRECISION)
    return y


@triton.jit(do_not_specialize=["rows"])
def _lora_expand(
    LOW: tl.tensor, TILES: tl.tensor, TABLES: tl.tuple, LIKE: tl.tensor, YS: tl.tuple, OUT: tl.tensor, rows: int,
    beta: float, linear_beta: float, SIZES: tl.constexpr, STRIDES: tl.constexpr, BLOCKS: tl.constexpr,
    RANK: tl.constexpr, RANK_UNIT: tl.constexpr, EXPERTS: tl.constexpr, SPLITS: tl.constexpr, NAME: tl.constexpr,
    GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Changes YS in place, or writes their activation to OUT, whose width is then all that SIZES holds."""
    pdl_launch(OVERLAP)
    index, first, _, size = locate(tl.program_id(0) % BLOCKS, SIZES, BLOCK_N)
    empty, adapter, expert, token, present = _tile(TILES, tl.program_id(0) // BLOCKS, rows, BLOCK_M, EXPERTS)
    B, rank = _factor(item_at(TABLES, index), adapter, 1, LIKE, RANK_UNIT)
    if empty if OUT is not None else rank == 0:
        pdl_wait(OVERLAP)
        return
    output = first + tl.arange(0, BLOCK_N)[None, :]
    inside, stride = output < size, index * 0 + STRIDES[0]
    for i in tl.static_range(1, len(SIZES)):
        stride = tl.where(index == i, STRIDES[i], stride)
    b = _block_of_b(B + expert, rank, 0, output, inside, EXPERTS, BLOCK_R)
    last: tl.constexpr = len(YS) - 1
    if GATED:  # the up projection is the second one, or the second half of the only one
        up_output = output + (SIZES[0] if last == 0 else 0)
        UP_B, up_rank = _factor(TABLES[last], adapter, 1, LIKE, RANK_UNIT)
        up_b = _block_of_b(UP_B + expert, up_rank, 0, up_output, inside, EXPERTS, BLOCK_R)
    pdl_wait(OVERLAP)
    Y, LOW = item_at(YS, index) + token * stride, LOW + token * (len(YS) * SPLITS * RANK)
    y = _adapted(
        Y, LOW + index * SPLITS * RANK, B + expert, b, rank, output, inside, present, RANK, EXPERTS, SPLITS, BLOCK_R,
        PRECISION,
    )  # fmt: skip
    if OUT is None:
        tl.store(Y + output, y, present & inside)
    else:
        up = y
        if GATED:
            up = _adapted(
                YS[last] + token * STRIDES[last], LOW + last * SPLITS * RANK, UP_B + expert, up_b, up_rank, up_output,
                inside, present, RANK, EXPERTS, SPLITS, BLOCK_R, PRECISION,
            )  # fmt: skip
        tl.store(OUT + token * SIZES[0] + output, activated(y, up, NAME, GATED, beta, linear_beta), present & inside)


def add_adapters(
    x: Tensor, factors: Sequence[Factors | None], products: Sequence[Tensor],
    activation: Activation | None = None, gated: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Returns the bases' `products` of x with their adapters added, or their activation as `feed_forward` takes it.

    x holds the tokens of the tiles that are in use, or the first of them. An activation needs all the `factors`.
    """
    (entries, own, _), adapted, inputs = TILES.get(), [each for each in factors if each is not None], as_rows(x)
    (rows, K), like, tables = inputs.shape, adapted[0].like, tuple([each.table for each in adapted])
    rank = ceil_div(max(each.rank for each in adapted), BLOCK_R) * BLOCK_R
    shared: dict[str, object] = {"RANK": rank, "RANK_UNIT": min(each.rank_unit for each in adapted)}
    shared |= {"BLOCK_R": BLOCK_R, "overlap": True}
    shared |= {"EXPERTS": (experts := adapted[0].experts), "PRECISION": "ieee" if x.itemsize == 4 else "tf32"}
    lows, outputs = [], tuple(products)
    for config in CONFIGS if PRECOMPILER.get() else [own]:
        block_k = min(config.BLOCK_K * 2 // max(x.itemsize, like.itemsize), max(16, power_of_two(K)))
        split_size = ceil_div(K, block_k * (config.splits if experts == 1 else EXPERT_SPLITS)) * block_k
        splits = ceil_div(K, split_size)
        lows.append((config, low := x.new_empty(rows, len(tables), splits, rank, dtype=torch.float32)))
        launch(
            _lora_shrink, (len(entries) // config.rows * splits * len(tables) * rank // BLOCK_R,), inputs, entries,
            tables, like, low, inputs.stride(0), rows, K=K, SPLITS=splits, SPLIT_SIZE=split_size,
            BLOCK_M=config.rows, BLOCK_K=block_k, num_stages=4, **shared,
        )  # fmt: skip
    ys = tuple([y.view(rows, -1) for y, each in zip(outputs, factors) if each is not None])
    sizes, out = tuple([y.shape[1] for y in ys]), None
    if activation is not None:
        sizes = (sum(sizes) // (1 + gated),)
        outputs = (out := x.new_empty(*x.shape[:-1], *sizes),)
    for config, low in lows:
        block_n = config.BLOCK_N // (1 + gated)
        blocks = sum(ceil_div(size, block_n) for size in sizes)
        launch(
            _lora_expand, (len(entries) // config.rows * blocks,), low, entries, tables, like, ys, out, rows,
            **(NO_ACTIVATION if activation is None else activation.kernel_arguments), SIZES=sizes, BLOCKS=blocks,
            STRIDES=tuple([y.stride(0) for y in ys]), SPLITS=low.shape[2], GATED=gated,
            BLOCK_M=config.rows, BLOCK_N=block_n, num_stages=1, **shared,
        )  # fmt: skip
    return outputs
