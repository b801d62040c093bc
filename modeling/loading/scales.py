"""Checks the values of a quantised checkpoint's scales. One NaN among them would spoil every output."""

from collections.abc import Iterator

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from .files import CheckpointError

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


def _stored_scales(files: list[str]) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        if str(path).endswith(".safetensors"):
            with safe_open(path, framework="pt") as file:
                yield from ((name, file.get_tensor(name)) for name in filter(_is_scale, file.keys()))
        else:
            yield from load_state_dict(path).items()


def check_scales(state_dict: dict[str, Tensor] | None, files: list[str], names: list[str], where: str) -> None:
    """`names` are those of all the stored tensors."""
    if not any(map(_is_scale, names)):
        return
    for name, scales in _stored_scales(files) if state_dict is None else state_dict.items():
        if _is_scale(name) and not scales.is_meta and not _is_finite(name, scales):
            raise CheckpointError(
                f"In {where}, the scale {name} holds NaN or infinity. Download the checkpoint again, or quantise again."
            )
