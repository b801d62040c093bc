"""Products with weights that are stored in 8 or 4 bits. The activations are never quantised."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..autograd import Context
from ..numerics import matmul_dtype

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of a 4-bit float, whose top bit is the sign
_AT_ONCE = 2**24  # stored bytes; bounds the float32 values in flight


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """For each byte, its two 4-bit floats (the low one first), and the power of two that it means as a scale."""
    values = [*_MAGNITUDES, *(-value for value in _MAGNITUDES)]
    pairs = [(values[byte % 16], values[byte // 16]) for byte in range(256)]
    powers = [2.0 ** (byte - 127) for byte in range(255)] + [torch.nan]
    return torch.tensor(pairs, dtype=torch.float32, device=device), torch.tensor(
        powers, dtype=torch.float32, device=device
    )


def dequantise(codes: Tensor, blocks: Tensor | None, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The matrix value(codes) * blocks * scale, worked out in float32.

    codes: (out, in) float8, or (out, in / 2) uint8. blocks: (out, in / block) float8, or uint8 exponents.
    scale: one number.
    """
    pairs, powers = _tables(codes.device)
    rows, parts = max(_AT_ONCE // codes.shape[1], 1), []
    for start in range(0, len(codes), rows):
        part = codes[start : start + rows]
        values = F.embedding(part.int(), pairs).flatten(1) if part.dtype == torch.uint8 else part.float()
        if blocks is not None:
            factors = blocks[start : start + rows]
            factors = powers[factors.int()] if factors.dtype == torch.uint8 else factors.float()
            values.unflatten(1, (factors.shape[1], -1)).mul_(factors[..., None])
        parts.append((values if scale is None else values.mul_(scale)).to(dtype))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _QuantisedProduct(torch.autograd.Function):
    """Dequantises again in the backward pass, so that no full-size weight is kept."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, codes: Tensor, blocks: Tensor | None, scale: Tensor | None) -> Tensor:
        ctx.save_for_backward(codes, blocks, scale)
        return F.linear(x, dequantise(codes, blocks, scale, x.dtype))

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        codes, blocks, scale = ctx.saved_tensors
        return grad @ dequantise(codes, blocks, scale, grad.dtype), None, None, None


def quantised_linear(x: Tensor, codes: Tensor, blocks: Tensor | None, scale: Tensor | None) -> Tensor:
    """x times the transpose of `dequantise`'s matrix."""
    return _QuantisedProduct.apply(x.to(matmul_dtype(x)), codes, blocks, scale)
