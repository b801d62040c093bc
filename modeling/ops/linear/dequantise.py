"""The matrix that a weight in 8 or 4 bits stands for, in torch."""

import functools

import torch
from torch import Tensor

from ..numerics import ceil_div
from .formats import Quantised

_AT_ONCE = 2**25  # float32 values in flight


@functools.cache
def _powers(device: torch.device) -> Tensor:
    """The power of two that each byte means as a scale."""
    return torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan], dtype=torch.float32, device=device)


def scale_values(scales: Tensor) -> Tensor:
    """In float32. Bytes are exponents."""
    return _powers(scales.device)[scales.int()] if scales.dtype == torch.uint8 else scales.float()


def dequantise(weight: Quantised, dtype: torch.dtype) -> Tensor:
    """The matrix (outputs, inputs), worked out in float32."""
    form, codes, blocks, scale, zeros = weight
    columns, height = codes.shape[1] * form.per_code, 1
    if blocks is not None:
        blocks, height = blocks.reshape(len(blocks), -1), form.block[0] or len(codes) // len(blocks)
    rows, parts = ceil_div(_AT_ONCE, columns * height) * height, []
    for start in range(0, len(codes), rows):
        values, groups = form.values(codes[start : start + rows]), slice(start // height, (start + rows) // height)
        if zeros is not None:
            values.sub_(_for_each_row(form.values(zeros[groups]), height, len(values)))
        if blocks is not None:
            factors = _for_each_row(scale_values(blocks[groups]), height, len(values))
            width = form.block[1] or columns // factors.shape[1]
            if columns % width:
                values.mul_(factors.repeat_interleave(width, dim=1)[:, :columns])
            else:
                values.unflatten(1, (-1, width)).mul_(factors[..., None])
        parts.append((values if scale is None else values.mul_(scale)).to(dtype))
    matrix = parts[0] if len(parts) == 1 else torch.cat(parts)
    return matrix.T if form.transposed else matrix


def _for_each_row(groups: Tensor, height: int, rows: int) -> Tensor:
    return groups if height == 1 else groups.repeat_interleave(height, dim=0)[:rows]
