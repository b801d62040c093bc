"""The Triton kernels that turn a chunk of logits into losses and their gradient, and scale the head's gradients."""

import torch
from torch import Tensor

from ..launch import launch
from ..numerics import ceil_div

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

BLOCK, WARPS = 4096, 16


@triton.jit(do_not_specialize_on_alignment=["LABELS", "LOSSES"])
def _cross_entropy(
    LOGITS: tl.tensor, LABELS: tl.tensor, LOSSES: tl.tensor, vocabulary: int, scale: float, boost: float,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    LOGITS += row * vocabulary
    label = tl.load(LABELS + row).to(tl.int32)
    # Each lane keeps its own maximum and sum, so that the loop needs no reduction.
    peaks = tl.full((BLOCK,), -1e30, tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    picked = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = tl.load(LOGITS + column, column < vocabulary, 0.0).to(tl.float32) * scale
        picked = tl.where(column == label, z, picked)
        z = tl.where(column < vocabulary, z, -float("inf"))
        e = tl.exp(-tl.abs(z - peaks))
        sums = tl.where(z > peaks, sums * e + 1, sums + e)
        peaks = tl.maximum(peaks, z)
    peak = tl.max(peaks)
    log_sum = tl.log(tl.sum(sums * tl.exp(peaks - peak)))
    tl.store(LOSSES + row, tl.where(label >= 0, peak - tl.sum(picked) + log_sum, 0.0))
    if boost != 0:
        for start in range(0, vocabulary, BLOCK):
            column = start + tl.arange(0, BLOCK)
            z = tl.load(LOGITS + column, column < vocabulary, 0.0).to(tl.float32) * scale
            grad = tl.exp(z - peak - log_sum) - tl.where(column == label, 1.0, 0.0)
            tl.store(LOGITS + column, tl.where(label >= 0, grad * boost, 0.0), column < vocabulary)


def cross_entropy_triton(logits: Tensor, labels: Tensor, losses: Tensor, scale: float, boost: float) -> None:
    rows, vocabulary = logits.shape
    launch(_cross_entropy, (rows,), logits, labels, losses, vocabulary, scale, boost, BLOCK=BLOCK, num_warps=WARPS)


@triton.jit
def _scale(X: tl.tensor, FACTOR: tl.tensor, OUT: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(OUT + at, tl.load(X + at, at < count).to(tl.float32) * tl.load(FACTOR), at < count)


def scale_triton(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous x times a scalar on its device. torch would round that to x's dtype, and not vectorise the loads."""
    out = torch.empty_like(x, dtype=dtype)
    launch(_scale, (ceil_div(x.numel(), BLOCK),), x, factor, out, x.numel(), BLOCK=BLOCK, num_warps=8)
    return out
