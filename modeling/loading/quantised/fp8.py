"""Carries out a `FineGrainedFP8Config` with our quantised layers, so it needs no particular GPU."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import FineGrainedFP8Config, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from ...compat.loader import LoadConfig, mark_loaded
from ...compat.quantisers import RoundingQuantiser, is_left_out
from ...layers.quantised import QuantisedLinear
from ...ops.linear.formats import FLOAT8_BLOCK, FP8, FP8_IN_BLOCKS
from ...ops.numerics import ceil_div
from ..files import CheckpointError, Shapes, listed
from .modules import dequantise_model, locator, place_quantised, quantised_layers
from .rounding import to_fp8, to_fp8_in_blocks
from .settings import UNQUANTISED, stored_settings

_HONOURED = ("quant_method", "weight_block_size", "dequantize", "modules_to_not_convert")


def requested_fp8(settings: object) -> FineGrainedFP8Config | None:
    """from_pretrained's `quantization_config`, if it asks for FP8. Raises for an option that we cannot carry out."""
    if isinstance(settings, dict) and settings.get("quant_method") == "fp8":
        settings = FineGrainedFP8Config.from_dict(dict(settings))
    if not isinstance(settings, FineGrainedFP8Config):
        return None
    defaults = vars(FineGrainedFP8Config())
    for key, value in vars(settings).items():
        if key not in _HONOURED and value and value != defaults.get(key):
            raise ValueError(f"FineGrainedFP8Config's {key}={value!r} is not supported. Leave that argument out.")
    if tuple(block := settings.weight_block_size or FLOAT8_BLOCK) != FLOAT8_BLOCK:
        raise ValueError(
            f"FineGrainedFP8Config's weight_block_size={block!r} is not supported. "
            f"Pass {FLOAT8_BLOCK}, or None for one scale for each matrix."
        )
    return settings


def prepare_fp8(
    model: PreTrainedModel, request: FineGrainedFP8Config, stored: Shapes, load_config: LoadConfig, where: str
) -> LoadConfig:
    """Puts quantised layers in place of the projections, and returns the load that rounds their weights."""
    held = quantised_layers(model)
    quantised = hasattr(model, "_modelopt_settings")
    if load_config.hf_quantizer is not None or any(layer.form.per_code != 1 for layer in held.values()):
        raise CheckpointError(f"{where} is quantised already, and not in FP8. Load it without `quantization_config`.")
    if quantised and not held and not request.dequantize:
        raise CheckpointError(
            f"{where} is quantised already, in an unused part. Load it without `quantization_config`."
        )
    if named := [path for path in held if is_left_out(path, request.modules_to_not_convert or [])]:
        raise CheckpointError(
            f"{where} holds {listed(named)} in FP8, which `modules_to_not_convert` names. Leave that argument out."
        )
    if not quantised and not request.dequantize:
        if load_config.device_mesh is not None or is_deepspeed_zero3_enabled():
            raise ValueError("FP8 weights cannot be sharded over processes. Divide the model by pp_size or device_map.")
        load_config = _convert(model, request, stored, load_config)
    if quantised == request.dequantize and "disk" in (load_config.device_map or {}).values():
        raise ValueError(
            "FineGrainedFP8Config cannot change weights that are offloaded to disk. Offload to the CPU, or load a "
            "checkpoint that is stored as you want it: `hybridlm quantize` writes FP8."
        )
    return load_config


def _hides_short_block(shape: torch.Size) -> bool:
    """Whether transformers would misread such a matrix. It takes blocks to be of one size wherever they could be."""
    counts = [ceil_div(size, side) for size, side in zip(shape, FLOAT8_BLOCK)]
    even = all(size % count == 0 for size, count in zip(shape, counts))
    return even and any(size > side and size % side for size, side in zip(shape, FLOAT8_BLOCK))


def _convert(
    model: PreTrainedModel, request: FineGrainedFP8Config, stored: Shapes, load_config: LoadConfig
) -> LoadConfig:
    form = FP8 if request.weight_block_size is None else FP8_IN_BLOCKS
    patterns = UNQUANTISED if request.modules_to_not_convert is None else request.modules_to_not_convert
    locate, inner, chosen, left = locator(model, load_config), set(model.base_model.modules()), set(), set()
    shapes = {locate(name.removesuffix(".weight")): shape for name, shape in stored.items() if name.endswith(".weight")}
    for path, module in list(model.named_modules()):
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None or weight.ndim != 2:
            continue
        # A head in FP8 would be dequantised again, and a weight that the checkpoint lacks is initialised afresh.
        fits = type(module) is nn.Linear and module in inner and shapes.get(path) == weight.shape
        if not fits or is_left_out(path, patterns):
            left.add(path)
            continue
        scales = [ceil_div(size, side) for size, side in zip(weight.shape, FLOAT8_BLOCK)] if form.blocks else []
        tensors = {
            form.codes: torch.empty(weight.shape, dtype=form.code_type, device="meta"),
            str(form.blocks or form.scale): torch.empty(scales, dtype=torch.float32, device="meta"),
        }
        model.set_submodule(path, QuantisedLinear(module, form, tensors, rounds_inputs=True))
        chosen.add(f"{path}.weight")
    model._modelopt_settings = None
    declared: dict[str, object] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FLOAT8_BLOCK) if form.blocks else None,
        "modules_to_not_convert": sorted(left),
    }
    if form.blocks and any(_hides_short_block(model.get_parameter(name).shape) for name in chosen):
        declared["scale_fmt"] = "short_last_block"  # transformers refuses a value that it does not know
    model.config.quantization_config = declared
    place_quantised(model, load_config)
    for name in chosen:  # transformers 5.17 casts a weight to its parameter's type before it is rounded
        codes = model.get_parameter(name)
        codes.data = torch.empty_like(codes, dtype=load_config.dtype)

    def rounded(weight: Tensor) -> dict[str, Tensor]:
        values = weight.float()
        result = to_fp8_in_blocks(values) if form.blocks else to_fp8(values, float(values.abs().max()))
        return result.named_tensors()

    return replace(load_config, hf_quantizer=RoundingQuantiser(request, chosen, rounded))


def finish_fp8(model: PreTrainedModel, request: FineGrainedFP8Config, where: str) -> None:
    """Call it once the weights are read, and before accelerate hooks the modules."""
    layers = quantised_layers(model)
    for path, layer in layers.items():
        if not all(part.is_meta or part.isfinite().all() for part in layer.stored().scales):
            raise CheckpointError(f"In {where}, {path}.weight holds NaN or infinity. Use an earlier checkpoint.")
    if isinstance(declared := stored_settings(model.config), dict) and "modules_to_not_convert" in declared:
        plain = (name for name, tensor in model.unused.items() if tensor.ndim == 2 and tensor.itemsize > 1)
        left = {name.removesuffix(".weight") for name in plain if name.endswith(".weight")}
        declared["modules_to_not_convert"] = sorted(left.union(declared["modules_to_not_convert"] or ())) or None
    if request.dequantize:
        dequantise_model(model)
        for path in layers:
            mark_loaded(model.get_submodule(path).weight)
