"""The Triton kernel of `rotate`, for inference. A program takes some heads of one token."""

from torch import Tensor

from ..access_triton import load_float
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import as_rows, ceil_div, power_of_two

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

HEADS_A_PROGRAM = 8


@triton.jit(do_not_specialize_on_alignment=["POSITIONS"])
def _normed_rotary(
    QK: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor, FREQUENCIES: tl.tensor, POSITIONS: tl.tensor,
    OUT: tl.tensor, stride: int, eps: float, q_heads: tl.constexpr, heads: tl.constexpr, half: tl.constexpr,
    SHARED: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With SHARED, all heads of a part have the same weights."""
    pdl_launch(OVERLAP)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    d = tl.arange(0, HALF)[None, :]
    at, inside = head * 2 * half + d, (head < heads) & (d < half)
    step: tl.constexpr = 0 if SHARED else 2 * half
    weight = tl.where(head < q_heads, Q_WEIGHT + (head * step + d), K_WEIGHT + ((head - q_heads) * step + d))
    low_weight, high_weight = load_float(weight, inside), load_float(weight + half, inside)
    angle = tl.load(POSITIONS + token).to(tl.float32) * tl.load(FREQUENCIES + d, d < half, 0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    pdl_wait(OVERLAP)
    low, high = load_float(QK + token * stride + at, inside), load_float(QK + token * stride + at + half, inside)
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * half) + eps)[:, None]
    low, high = low * scale * low_weight, high * scale * high_weight
    tl.store(OUT + token * heads * 2 * half + at, low * cos - high * sin, inside)
    tl.store(OUT + token * heads * 2 * half + at + half, high * cos + low * sin, inside)


def rotate_triton(x: Tensor, weights: tuple[Tensor, ...], eps: float, frequencies: Tensor, positions: Tensor) -> Tensor:
    out, (rows, time, heads, size), x = x.new_empty(x.shape), x.shape, as_rows(x.flatten(2))
    shared = all(len(weight) == 1 or not weight.stride(0) for weight in weights)
    first, last = ((weight[0] if shared else weight).contiguous() for weight in (weights[0], weights[-1]))
    launch(
        _normed_rotary, (rows * time, ceil_div(heads, HEADS_A_PROGRAM)), x, first, last, frequencies,
        positions.long().expand(rows, time).contiguous(), out, x.stride(0), eps, q_heads=len(weights[0]), heads=heads,
        half=size // 2, SHARED=shared, HALF=power_of_two(size // 2), HEADS=HEADS_A_PROGRAM, num_warps=2, overlap=True,
    )  # fmt: skip
    return out
