"""Dequantises a weight in torch. It is the specification of what unpack.py reads."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..numerics import ceil_div
from .formats import stored_shape
from .weight import Weight

_AT_ONCE = 2**25  # values are dequantised this many at a time, to bound the float32 memory


@functools.cache
def _powers(device: torch.device) -> Tensor:
    """Returns the power of two that each byte stands for as an MXFP4 or MXFP8 scale."""
    return torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan], dtype=torch.float32, device=device)


def scale_values(scales: Tensor) -> Tensor:
    """Returns scales in float32. A scale that is stored as a byte is an exponent."""
    return _powers(scales.device)[scales.int()] if scales.dtype == torch.uint8 else scales.float()


def dequantise(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Returns the matrix (N, K), which is computed in float32 and then rounded to `dtype`."""
    form, codes, named = weight.format, weight.data, weight.named_tensors()
    blocks, scale, zeros = [named[name] if name else None for name in form.parts[1:]]
    (rows, columns), height, width = stored_shape(form, codes.shape), 1, 1
    if blocks is not None:
        blocks = blocks.reshape(len(blocks), -1)
        height, width = form.block[0] or rows // len(blocks), form.block[1] or columns // blocks.shape[1]
    points = None if zeros is None or form.zero_values is None else form.zero_values(zeros)
    in_a_code, matrix = rows // len(codes), codes.new_empty(rows, columns, dtype=dtype)
    unit = math.lcm(height, in_a_code)
    step = ceil_div(_AT_ONCE, columns * unit) * unit
    for start in range(0, rows, step):
        values = form.values(codes[start // in_a_code : (start + step) // in_a_code])
        groups = slice(start // height, (start + step) // height)
        if points is not None:
            _by_block(Tensor.sub_, values, points[groups], height, width)
        if blocks is not None:
            _by_block(Tensor.mul_, values, scale_values(blocks[groups]), height, width)
        if scale is not None:
            values = values.div_(scale) if form.divides else values.mul_(scale)
        matrix[start : start + step] = values
    return matrix.T if form.transposed else matrix


def _by_block(
    change: Callable[[Tensor, Tensor], Tensor], values: Tensor, operands: Tensor, height: int, width: int
) -> None:
    """Changes `values` in place, with one operand for each block. The last blocks may be cut short."""
    rows, columns = values.shape
    operands = (operands if height == 1 else operands.repeat_interleave(height, dim=0))[:rows]
    if columns % width:
        change(values, operands.repeat_interleave(width, dim=1)[:, :columns])
    else:
        change(values.unflatten(1, (-1, width)), operands[..., None])
