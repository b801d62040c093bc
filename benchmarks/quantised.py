"""Quantises a built model in place, or gives it an adapter."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hub_upload.quantize import choose, unquantised
from modeling.compat.bitsandbytes import keep_exact_on_cpus
from modeling.layers.experts import Experts
from modeling.layers.quantised import QuantisedLinear
from modeling.layers.quantised_experts import QuantisedExperts
from modeling.loading.quantised.modules import unstack_experts
from modeling.loading.quantised.rounding import to_fp8_by_row, to_nvfp4
from modeling.loading.stacking import stack_quantised
from modeling.ops.linear.formats import FP8_BY_CHANNEL, INT4, NVFP4
from modeling.ops.linear.weight import Weight, quantised_weight

RANK = 16


def projections(model: PreTrainedModel, format: str) -> list[str]:
    """The paths of those that `hybridlm quantize` would round. Every 4-bit format takes those of NVFP4."""
    return [name.removesuffix(".weight") for name in choose(model, FP8_BY_CHANNEL if format == "fp8" else NVFP4)[0]]


def left_out(model: PreTrainedModel, format: str) -> list[str]:
    """The other matrices, which a `quantization_config` lists."""
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    return unquantised(shapes, [f"{path}.weight" for path in projections(model, format)])


def int4_group(width: int) -> int:
    return next(size for size in (128, 64, 32, 16) if width % size == 0)


def _to_int4(values: Tensor, dtype: torch.dtype) -> Weight:
    groups = values.unflatten(1, (-1, int4_group(values.shape[1])))
    scales = (groups.abs().amax(-1) / 7.5).to(dtype).clamp(min=torch.finfo(dtype).tiny)
    codes = (groups / scales[..., None]).round_().add_(8).clamp_(0, 15).to(torch.uint8)
    low, high = codes.view(len(values), -1, 2).unbind(2)
    return quantised_weight(INT4, (low | high << 4).view(torch.int32), scales)


def _rounded(name: str, linear: nn.Linear) -> nn.Module:
    values = linear.weight.float()
    if name == "int4":
        weight = _to_int4(values, linear.weight.dtype)
    else:
        weight = (
            to_fp8_by_row(values, linear.weight.dtype) if name == "fp8" else to_nvfp4(values, float(values.abs().max()))
        )
    return QuantisedLinear(linear, weight.format, weight.named_tensors(), rounds_inputs=name == "fp8")


def _in_nf4(linear: nn.Linear) -> nn.Module:
    """With double quantisation, as QLoRA has it."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    options = {"compress_statistics": True, "quant_type": "nf4"}
    layer = Linear4bit(linear.in_features, linear.out_features, False, linear.weight.dtype, device="meta", **options)
    layer.weight = Params4bit(linear.weight.data, requires_grad=False, module=layer, **options).to(linear.weight.device)
    layer.bias = linear.bias
    return layer


CONVERTERS = {**{name: partial(_rounded, name) for name in ("fp8", "nvfp4", "int4")}, "nf4": _in_nf4}


@torch.no_grad()
def quantise(
    model: PreTrainedModel, format: str, device: str | None = None, stack_experts: bool = True
) -> PreTrainedModel:
    """Replaces the projections that `hybridlm quantize` would, one at a time. Call it before the model's first use.

    With `device`, the model is on the meta device. Its weights are drawn one by one, so its bf16 form need not fit.
    """
    if format not in CONVERTERS:
        raise ValueError(f"{format!r} is not one of {', '.join(CONVERTERS)}.")
    unstack_experts(model, for_good=not stack_experts)
    chosen = set(projections(model, format))
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)
        if device is not None:
            model.initialise_module(module.to_empty(device=device, recurse=False))
        if path in chosen:
            model.set_submodule(path, CONVERTERS[format](module).train(model.training))
    if device is not None:
        model.tie_weights()
    if format == "nf4":
        model.is_loaded_in_4bit = True  # PEFT chooses its layers by this
        keep_exact_on_cpus(model)
    stack_quantised(model)
    return model


def adapt(model: PreTrainedModel, experts: bool = True) -> PreTrainedModel:
    """Adds LoRA to every projection but the head, in place. B is random and small, as after some training."""
    from peft import LoraConfig

    inner, stacks, names = set(model.base_model.modules()), set(), set()
    for path, module in model.named_modules():
        routed = ".experts." in f"{path}."
        if isinstance(module, (Experts, QuantisedExperts)) and experts:
            stacks.update(f"experts.{name}" for name, _ in module.named_parameters())
        elif isinstance(module, nn.Linear) and module in inner and (experts or not routed):
            names.add(path.rpartition(".")[2])
    pattern = rf"{'' if experts else r'(?!.*[.]experts[.])'}.*\.({'|'.join(sorted(names))})"
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=pattern, target_parameters=sorted(stacks) or None)
    model.add_adapter(config)
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            nn.init.normal_(weight, std=0.01)
    return model.train(model.training)
