"""Mends what other libraries would get wrong about quantised weights without an error."""

from functools import partial
from typing import Any

import torch

from ..layers.quantised import QuantisedLinear


def dequantise_for_inner_model(model: Any) -> None:
    """compressed-tensors applies its scales when the outer model is first called, and TRL calls only the inner one."""
    if hasattr(model, "ct_decompress_hook") and model.base_model is not model:
        model.base_model.register_forward_pre_hook(partial(_decompress, model))


def _decompress(model: Any, *_: Any) -> None:
    if hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)


def dequantise_float8_head(model: Any) -> None:
    """TRL multiplies by the head's `weight` itself. In FP8 that has the right shape, but lacks its scale."""
    head = model.get_output_embeddings()
    if isinstance(head, QuantisedLinear) and head.form.per_byte == 1 and not hasattr(head, "_hf_hook"):
        model.set_output_embeddings(head.unpacked(model.dtype))


def prepare_gptq_for_saving(model: Any) -> None:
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
