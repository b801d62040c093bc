"""RMS norms on each head of the queries and keys, then rotary embeddings that pair value j with j + size / 2."""

import torch
from torch import Tensor

from ..backends import choose
from ..norm.entry import norm
from ..numerics import needs_grad

_FREQUENCIES: dict[tuple[float, int, torch.device], Tensor] = {}


def normed_rotary(
    qk: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, base: float, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """qk is (rows, time, query heads + key heads, size), and the weights (heads, size). The rotation is in float32.

    positions: (rows or 1, time). Returns the queries and the keys.
    """
    size, heads = qk.shape[-1], (len(q_weight), len(k_weight))
    turns, positions = frequencies(base, size, qk.device), positions.to(qk.device)
    if choose("rotary", qk, triton=not needs_grad(qk, q_weight, k_weight)) == "triton":
        from .kernels import normed_rotary_triton

        q, k = normed_rotary_triton(qk, q_weight, k_weight, eps, turns, positions).split(heads, dim=2)
        return q, k
    angles = positions[..., None, None] * turns
    cos, sin = angles.cos(), angles.sin()
    own, partner = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def rotated(x: Tensor, weight: Tensor) -> Tensor:
        x = norm(x.flatten(2), weight.flatten(), eps, group=size).view(x.shape)
        return torch.addcmul(x * own, x.roll(size // 2, dims=-1), partner).to(x.dtype)

    q, k = qk.split(heads, dim=2)
    return rotated(q, q_weight), rotated(k, k_weight)


def _frequencies(base: float, size: int, device: torch.device) -> Tensor:
    """Computed on the CPU: at long positions, a last digit that differed by device would show in the angle."""
    return (1 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)).to(device)


def frequencies(base: float, size: int, device: torch.device) -> Tensor:
    """(size / 2,) float32, kept for good because captured graphs read it."""
    if torch.compiler.is_compiling():
        return _frequencies(base, size, device)
    if (base, size, device) not in _FREQUENCIES:
        _FREQUENCIES[base, size, device] = _frequencies(base, size, device)
    return _FREQUENCIES[base, size, device]
