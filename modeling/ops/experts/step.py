"""Experts for a few tokens: each token reads its own experts' weights, and nothing waits for the host."""

from torch import Tensor

from ..activation.entry import Activation
from ..launch import launch, pdl_launch, pdl_wait
from ..linear.step import gemv_config, paired_rows, row_products, store_activated, sum_by_eight
from ..numerics import as_rows, ceil_div, power_of_two

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

DOWN_TILE = 4096  # weights that a program of the down projection loads at a time


@triton.jit
def _experts_up(
    X: tl.tensor, CHOSEN: tl.tensor, UP: tl.tensor, Y: tl.tensor, x_stride: int, K: int, width: int, beta: float,
    linear_beta: float, NAME: tl.constexpr, GATED: tl.constexpr, TOP_K: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    pick = tl.program_id(1)
    gate = UP + tl.load(CHOSEN + pick) * width * K * (2 if GATED else 1)
    weight_rows = paired_rows(gate, gate + width * K, tl.program_id(0), width, K, GATED, BLOCK_N)
    y = row_products(X + pick // TOP_K * x_stride, weight_rows, K, BLOCK_K, False)
    store_activated(Y + pick * width, y[None, :], tl.program_id(0), 1, width, beta, linear_beta, NAME, GATED)


@triton.jit
def _experts_down(
    X: tl.tensor, CHOSEN: tl.tensor, WEIGHTS: tl.tensor, DOWN: tl.tensor, Y: tl.tensor, K: int, width: int,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Also sums over a token's experts. A tile has one row for each pair of an output and a chosen expert."""
    pdl_launch(OVERLAP)
    pdl_wait(OVERLAP)
    row, first = tl.program_id(1), tl.program_id(0) * BLOCK_N
    index, lane = tl.arange(0, BLOCK_N * SLOTS)[:, None], tl.arange(0, BLOCK_K)[None, :]
    pick = row * TOP_K + tl.minimum(index % SLOTS, TOP_K - 1)
    weights = DOWN + (tl.load(CHOSEN + pick) * width + tl.minimum(first + index // SLOTS, width - 1)) * K + lane
    share = tl.load(WEIGHTS + pick)
    total = tl.zeros((BLOCK_N * SLOTS, BLOCK_K // 8), tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = (index % SLOTS < TOP_K) & (lane < K - start)
        tile = tl.load(weights + start, inside, 0.0, eviction_policy="evict_first")
        x = tl.load(X + pick * K + start + lane, inside, 0.0)
        total += sum_by_eight(tile.to(tl.float32) * x.to(tl.float32))
    y, output = tl.reshape(tl.sum(total, 1)[:, None] * share, (BLOCK_N, SLOTS)), first + tl.arange(0, BLOCK_N)
    tl.store(Y + row * width + output, tl.sum(y, 1), output < width)


def experts_step(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, activation: Activation, gated: bool
) -> Tensor:
    """Computes what `experts` does, in two kernels."""
    (rows, top_k), (_, hidden, inner) = chosen.shape, down.shape
    chosen, weights, up, down = (tensor.contiguous() for tensor in (chosen, weights, up, down))
    middle, y, x = x.new_empty(rows, top_k, inner), x.new_empty(x.shape), as_rows(x)
    config = gemv_config(top_k * up.shape[1], hidden, x, min_block_n=2)
    launch(
        _experts_up, (ceil_div(up.shape[1], config.BLOCK_N), rows * top_k), x, chosen, up, middle, x.stride(0), hidden,
        inner, **activation.kernel_arguments, GATED=gated, TOP_K=top_k, BLOCK_N=config.BLOCK_N, BLOCK_K=config.BLOCK_K,
        num_warps=config.num_warps, num_stages=1, overlap=True,
    )  # fmt: skip
    slots, block_n = power_of_two(top_k), 64 if x.is_cpu else 1  # the interpreter runs programs one by one
    launch(
        _experts_down, (ceil_div(hidden, block_n), rows), middle, chosen, weights, down, y, inner, hidden, TOP_K=top_k,
        SLOTS=slots, BLOCK_N=block_n, BLOCK_K=max(8, DOWN_TILE // block_n // slots), num_stages=1, overlap=True,
    )  # fmt: skip
    return y
