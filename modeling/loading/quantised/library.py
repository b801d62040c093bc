"""Finds the compressed-tensors and GPTQ checkpoints whose tensors, though not their config, are beyond our layers."""

from collections.abc import Collection

import torch
from torch import Tensor

from ...ops.linear.formats import INT4_WITH_ZEROS
from ..files import stored_where
from .schemes import WHOLE_ROW, is_plain_mxfp4, schemes_of

LIBRARIES = ("compressed-tensors", "gptq")  # as `quant_method` names them


class NeedsLibrary(Exception):
    """Raised before any weight is read. from_pretrained then starts again, with transformers' quantiser."""


def has_library(settings: object) -> bool:
    """Whether transformers' quantiser takes over what our layers cannot do with such a checkpoint."""
    return isinstance(settings, dict) and settings.get("quant_method") in LIBRARIES and not is_plain_mxfp4(settings)


def check_readable(
    settings: object, state_dict: dict[str, Tensor] | None, files: list[str], names: Collection[str]
) -> None:
    """`settings` are a `quantization_config` that suits our layers, and `names` those of the used tensors."""
    if not isinstance(settings, dict) or not has_library(settings):
        return
    schemes = schemes_of(settings)
    # Some versions of compressed-tensors write these.
    with_zeros = any(scheme.form is INT4_WITH_ZEROS for scheme in schemes)
    foreign = (".weight_g_idx",) if with_zeros else (".weight_g_idx", ".weight_zero_point")
    if name := next((name for name in names if name.endswith(foreign)), None):
        raise NeedsLibrary(f"it holds {name}")
    group = schemes[0].group or WHOLE_ROW
    indices = {name for name in names if name.endswith((".g_idx", ".weight_shape"))}
    for name, tensor in stored_where(state_dict, files, indices.__contains__):
        if name.endswith(".weight_shape"):
            if (tensor.flatten()[-1:] % INT4_WITH_ZEROS.per_code).any():
                raise NeedsLibrary(f"the input width in {name} is no multiple of {INT4_WITH_ZEROS.per_code}")
        elif not _in_order(tensor.flatten(), group):
            raise NeedsLibrary(f"{name} is not in order")
    if settings.get("desc_act") and not any(name.endswith(".g_idx") for name in names):
        raise NeedsLibrary("its config has `desc_act`, and it holds no `g_idx`")


def _in_order(groups: Tensor, size: int) -> bool:
    inputs = torch.arange(len(groups), device=groups.device)
    return bool((groups == (0 if size == WHOLE_ROW else inputs // size)).all())
