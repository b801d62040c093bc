"""Mends what compressed-tensors and GPTQModel would get wrong without an error."""

from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel


def is_converted(module: nn.Module) -> bool:
    """Whether one of transformers' quantisers has prepared the module for quantised weights."""
    replaced = type(module).__module__.startswith(("bitsandbytes.", "gptqmodel.", "transformers.integrations."))
    return replaced or getattr(getattr(module, "quantization_scheme", None), "weights", None) is not None


def decompress_for_inner_model(model: PreTrainedModel) -> None:
    """compressed-tensors applies its scales when the outer model is first called, and TRL calls only the inner one."""
    if hasattr(model, "ct_decompress_hook") and model.base_model is not model:
        model.base_model.register_forward_pre_hook(partial(_decompress, model))


def _decompress(model: PreTrainedModel, *_: object) -> None:
    if hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)


def prepare_gptq_for_saving(model: PreTrainedModel) -> None:
    """GPTQModel shifts the zero points as it loads, and its faster kernels also rearrange the weights in place."""
    layers = [module for module in model.modules() if hasattr(module, "qzero_format")]
    for layer in layers:
        stored_form = (torch.int32, (layer.in_features * layer.bits // 32, layer.out_features))
        keeps_order = type(layer).__name__.startswith(("Torch", "Triton"))
        if not keeps_order or (layer.qweight.dtype, layer.qweight.shape) != stored_form:
            raise ValueError(
                f"{type(layer).__name__} has rearranged the GPTQ weights, so they would not load again. "
                "Copy the source checkpoint, or use `hybridlm export`. Adapters can still be saved."
            )
    if any(layer.qzero_format() == 2 for layer in layers):
        model.config.quantization_config.format = "gptq_v2"
