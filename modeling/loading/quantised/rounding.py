"""Rounds a weight to the nearest values of FP8 or NVFP4. It needs no calibration data."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.linear.formats import FLOAT4_MAGNITUDES, FLOAT8, FLOAT8_BLOCK, FP8, FP8_BY_CHANNEL, FP8_IN_BLOCKS, NVFP4
from ...ops.linear.weight import Weight, quantised_weight

_LARGEST_FLOAT8, _LARGEST_FLOAT4 = torch.finfo(FLOAT8).max, FLOAT4_MAGNITUDES[-1]
_TINY = torch.finfo(torch.float32).tiny
_MIDPOINTS = [(low + high) / 2 for low, high in pairwise(FLOAT4_MAGNITUDES)]


def _scale(largest: float, largest_code: float, device: torch.device) -> Tensor:
    """A matrix of zeros gets a scale that can be divided by."""
    return torch.full((), largest / largest_code or 1.0, dtype=torch.float32, device=device).clamp(min=_TINY)


def _float8(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST_FLOAT8, _LARGEST_FLOAT8).to(FLOAT8)


def to_fp8(rows: Tensor, largest: float) -> Weight:
    """`rows` are float32 rows of a matrix, and `largest` is the greatest magnitude that its scale has to cover."""
    scale = _scale(largest, _LARGEST_FLOAT8, rows.device)
    return quantised_weight(FP8, _float8(rows / scale), scale)


def to_fp8_by_row(rows: Tensor, scale_type: torch.dtype = torch.float32) -> Weight:
    """Each float32 row has its own scale, so an outlier costs the other rows nothing."""
    scales = (rows.abs().amax(1, keepdim=True) / _LARGEST_FLOAT8).clamp(min=_TINY).to(scale_type)
    return quantised_weight(FP8_BY_CHANNEL, _float8(rows / scales), scales)


def to_fp8_in_blocks(matrix: Tensor) -> Weight:
    """The blocks at the right and lower edges of the float32 matrix may be cut short."""
    (rows, columns), (height, width) = matrix.shape, FLOAT8_BLOCK
    padded = F.pad(matrix, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = (blocks.abs().amax((1, 3)) / _LARGEST_FLOAT8).clamp(min=_TINY)
    codes = _float8(blocks / scales[:, None, :, None]).reshape(padded.shape)
    return quantised_weight(FP8_IN_BLOCKS, codes[:rows, :columns].contiguous(), scales)


def to_nvfp4(rows: Tensor, largest: float) -> Weight:
    """As `to_fp8`."""
    scale = _scale(largest, _LARGEST_FLOAT8 * _LARGEST_FLOAT4, rows.device)
    values = rows.unflatten(1, (-1, NVFP4.block[1])) / scale
    magnitudes = values.abs()
    blocks = _float8(magnitudes.amax(-1) / _LARGEST_FLOAT4)
    magnitudes /= blocks.float()[..., None]  # a block whose scale is 0 may get any codes
    codes = (values < 0).to(torch.uint8) << 3
    for midpoint in _MIDPOINTS:
        codes += magnitudes > midpoint
    low, high = codes.view(len(rows), -1, 2).unbind(2)
    return quantised_weight(NVFP4, low | high << 4, blocks, scale)
