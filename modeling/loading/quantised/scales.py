"""Checks the values of a quantised checkpoint's scales. One NaN among them would spoil every output."""

from collections.abc import Callable, Iterator

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from ..files import CheckpointError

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


def stored_where(
    state_dict: dict[str, Tensor] | None, files: list[str], wanted: Callable[[str], bool]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors with a wanted name, one at a time. Those without values are left out."""
    if state_dict is not None:
        yield from ((name, tensor) for name, tensor in state_dict.items() if wanted(name) and not tensor.is_meta)
        return
    for path in files:
        if str(path).endswith(".safetensors"):
            with safe_open(path, framework="pt") as file:
                yield from ((name, file.get_tensor(name)) for name in filter(wanted, file.keys()))
        else:
            yield from stored_where(load_state_dict(path), [], wanted)


def check_scales(state_dict: dict[str, Tensor] | None, files: list[str], names: list[str], where: str) -> None:
    """`names` are those of all the stored tensors."""
    if not any(map(_is_scale, names)):
        return
    way_out = "Download the checkpoint again, or quantise again."
    for name, scales in stored_where(state_dict, files, _is_scale):
        if not _is_finite(name, scales):
            raise CheckpointError(f"In {where}, the scale {name} holds NaN or infinity. {way_out}")
        if name.endswith(".weight_global_scale") and not scales.all():
            raise CheckpointError(f"In {where}, the scale {name} is 0, and the weight is divided by it. {way_out}")
