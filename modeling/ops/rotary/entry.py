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
    """Calls `rotate` on the queries and keys side by side, with the frequencies of a base."""
    q, k = rotate(qk, (q_weight, k_weight), eps, frequencies(base, qk.shape[-1], qk.device), positions)
    return q, k


def rotate(x: Tensor, weights: tuple[Tensor, ...], eps: float, turns: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    """x is (rows, time, heads, size). Its heads form one or two parts, each of which has weights (its heads, size).

    turns: (size / 2,) float32 frequencies. positions: (rows or 1, time). Returns the parts, rotated in float32.
    """
    size, heads, positions = x.shape[-1], [len(weight) for weight in weights], positions.to(x.device)
    if choose("rotary", x, triton=not needs_grad(x, *weights)) == "triton":
        from .kernels import rotate_triton

        return rotate_triton(x, weights, eps, turns, positions).split(heads, dim=2)
    angles = positions[..., None, None] * turns
    cos, sin = angles.cos(), angles.sin()
    own, partner = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def rotated(x: Tensor, weight: Tensor) -> Tensor:
        x = norm(x.flatten(2), weight.flatten(), eps, group=size).view(x.shape)
        return torch.addcmul(x * own, x.roll(size // 2, dims=-1), partner).to(x.dtype)

    return tuple(rotated(part, weight) for part, weight in zip(x.split(heads, dim=2), weights))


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
