"""Rotary position embeddings in which value j of a head pairs with value j + size / 2."""

import torch
from torch import Tensor

_FREQUENCIES: dict[tuple[float, int, torch.device], Tensor] = {}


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


def rotation(positions: Tensor, base: float, size: int) -> tuple[Tensor, Tensor]:
    """The factors (rows, time, 1, size) of a value and of its partner."""
    angles = positions[..., None, None] * frequencies(base, size, positions.device)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, own: Tensor, partner: Tensor) -> Tensor:
    """x is (rows, time, heads, size). The arithmetic is float32."""
    swapped = x.roll(x.shape[-1] // 2, dims=-1)
    return torch.addcmul(x * own.to(x.device), swapped, partner.to(x.device)).to(x.dtype)
