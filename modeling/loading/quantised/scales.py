"""Checks the values of a quantised checkpoint's scales. One NaN among them would spoil every output."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..files import CheckpointError, stored_where

_SCALES = ("weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale", "_weight_scale", "scales")
_BITSANDBYTES_SCALES = ("absmax", "nested_absmax", "SCB")  # a byte among these is an index, and never NaN


def _is_scale(name: str) -> bool:
    return name.rpartition(".")[2] in (*_SCALES, *_BITSANDBYTES_SCALES)


def _is_finite(name: str, scales: Tensor) -> bool:
    if scales.is_floating_point() and scales.itemsize > 1:
        return bool(scales.isfinite().all())
    if scales.dtype == torch.float8_e4m3fn:  # 0x7F and 0xFF are its NaNs, and it has no infinity
        return bool((scales.view(torch.uint8) & 0x7F != 0x7F).all())
    return name.rpartition(".")[2] in _BITSANDBYTES_SCALES or bool((scales.view(torch.uint8) != 0xFF).all())


def check_scales(state_dict: dict[str, Tensor] | None, files: list[str], names: Collection[str], where: str) -> None:
    """`names` are those of the stored tensors that the model uses."""
    if not any(map(_is_scale, names)):
        return
    way_out = "Download the checkpoint again, or quantise again."
    for name, scales in stored_where(state_dict, files, lambda name: name in names and _is_scale(name)):
        if not _is_finite(name, scales):
            raise CheckpointError(f"In {where}, the scale {name} holds NaN or infinity. {way_out}")
        if name.endswith(".weight_global_scale") and not scales.all():
            raise CheckpointError(f"In {where}, the scale {name} is 0, and the weight is divided by it. {way_out}")
