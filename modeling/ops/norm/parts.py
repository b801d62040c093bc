"""RMS norms of the consecutive parts of one projection's output: dt, B and C."""

from collections.abc import Sequence

from torch import Tensor

from ..backends import choose
from .entry import norm

_WIDEST_KERNEL_ROW = 4096


def norm_parts(x: Tensor, weights: Sequence[Tensor], eps: float) -> tuple[Tensor, ...]:
    """Cuts the last axis into parts of the weights' sizes and norms each. They are so small that launches dominate."""
    sizes = [weight.numel() for weight in weights]
    if sum(sizes) != x.shape[-1]:
        raise ValueError(f"Norms of the sizes {sizes} do not cover {x.shape[-1]} values.")
    if choose("norm", x, triton=x.numel() > 0 and x.shape[-1] <= _WIDEST_KERNEL_ROW) == "triton":
        from .parts_kernels import NormParts

        return NormParts.apply(x, float(eps), *(weight.contiguous() for weight in weights)).split_with_sizes(sizes, -1)
    return tuple(norm(part, weight, eps) for part, weight in zip(x.split(sizes, dim=-1), weights))
