"""Rounds a weight to the nearest values of FP8 or NVFP4. It needs no calibration data."""

from itertools import pairwise

import torch
from torch import Tensor

from modeling.ops.linear.formats import FLOAT4_MAGNITUDES, FLOAT8, FP8, NVFP4, Quantised

_LARGEST_FLOAT8, _LARGEST_FLOAT4 = torch.finfo(FLOAT8).max, FLOAT4_MAGNITUDES[-1]
_MIDPOINTS = [(low + high) / 2 for low, high in pairwise(FLOAT4_MAGNITUDES)]


def _scale(largest: float, largest_code: float) -> Tensor:
    """A matrix of zeros gets a scale that can be divided by."""
    return torch.tensor(largest / largest_code or 1.0, dtype=torch.float32).clamp(min=torch.finfo(torch.float32).tiny)


def _float8(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST_FLOAT8, _LARGEST_FLOAT8).to(FLOAT8)


def to_fp8(rows: Tensor, largest: float) -> Quantised:
    """`rows` are float32 rows of a matrix, and `largest` is the greatest magnitude that its scale has to cover."""
    scale = _scale(largest, _LARGEST_FLOAT8)
    return Quantised(FP8, _float8(rows / scale), scale=scale)


def to_nvfp4(rows: Tensor, largest: float) -> Quantised:
    """As `to_fp8`."""
    scale = _scale(largest, _LARGEST_FLOAT8 * _LARGEST_FLOAT4)
    values = rows.unflatten(1, (-1, NVFP4.block[1])) / scale
    magnitudes = values.abs()
    blocks = _float8(magnitudes.amax(-1) / _LARGEST_FLOAT4)
    magnitudes /= blocks.float()[..., None]  # a block whose scale is 0 may get any codes
    codes = (values < 0).to(torch.uint8) << 3
    for midpoint in _MIDPOINTS:
        codes += magnitudes > midpoint
    low, high = codes.view(len(rows), -1, 2).unbind(2)
    return Quantised(NVFP4, low | high << 4, blocks, scale)
