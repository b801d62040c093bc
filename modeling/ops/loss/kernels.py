"""The Triton kernel that turns a chunk of logits into losses and, in place, into their gradient."""

from torch import Tensor

from ..launch import launch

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
