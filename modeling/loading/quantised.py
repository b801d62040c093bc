"""Fits a model's modules to quantised weights before they are read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.integrations.accelerate import _get_device_map
from transformers.utils import cached_file

from ..compat.bitsandbytes import is_quantised_layer
from ..layers.experts import Experts
from ..layers.quantised import QuantisedLinear
from .files import CheckpointError, Shapes, Types, read_json
from .names import renamer
from .quant_settings import check_modelopt
from .quant_tensors import QuantisedWeight, find_quantised, is_spare, quantised_parts

MODELOPT_FILE = "hf_quant_config.json"


def unstack_experts(model: nn.Module) -> None:
    """Quantised formats go by Linear, so each expert gets its own. For a model whose weights are yet to be set."""
    for path, module in list(model.named_modules()):
        if isinstance(module, Experts):
            model.set_submodule(path, module.separate())


def dequantise_model(model: Any) -> None:
    for path in [path for path, module in model.named_modules() if isinstance(module, QuantisedLinear)]:
        model.set_submodule(path, model.get_submodule(path).unpacked(model.dtype))
    for module in model.modules():
        for name in list(filter(is_spare, module._buffers)):
            delattr(module, name)
    vars(model.config).pop("quantization_config", None)
    vars(model).pop("_modelopt_settings", None)


def fit_to_checkpoint(model: Any, shapes: Shapes, types: Types, load_config: Any, where: str) -> None:
    """Raises unless every quantised weight that the model will read lands in a module that knows its format."""
    quantiser = load_config.hf_quantizer
    _spare_tied_head(model, load_config)
    if getattr(quantiser, "pre_quantized", False):
        _correct_quantiser(model, shapes, types, load_config, where)
        return
    if quantiser is not None and any(name.endswith(".experts.down_proj") for name in shapes):
        raise CheckpointError(
            f"{where} holds its experts stacked, and they can only be quantised one by one. Load it without "
            "`quantization_config`, call save_pretrained, and quantise that copy."
        )
    if not quantised_parts(types) and not any(map(is_spare, shapes)):
        return
    settings = _modelopt_settings(load_config)
    weights = find_quantised(shapes, types, where)
    if quantiser is not None or load_config.device_mesh is not None:
        raise CheckpointError(
            f"{where} is quantised already, and can be neither quantised again nor sharded over processes. "
            "Load it without `quantization_config` and `distributed_config`."
        )
    locate = _locator(model, load_config)
    if any(".experts." in name and locate(name.partition(".experts.")[0]) for name in weights):
        unstack_experts(model)
        locate = _locator(model, load_config)
    for name, weight in weights.items():
        if path := locate(name):
            model.set_submodule(path, _quantised(model, path, weight, where))
    for name in filter(is_spare, shapes):
        module, _, part = name.rpartition(".")
        if path := locate(module):
            spare = torch.empty(shapes[name], dtype=torch.float32, device="meta")
            model.get_submodule(path).register_buffer(part, spare)
    model._modelopt_settings = settings
    placement = model.config._loading.get()
    if placement is not None and placement.device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        # transformers placed the layers by their dequantised sizes, and dispatches by this same dict afterwards.
        placed = _get_device_map(model, placement.device_map, placement.max_memory, None)
        load_config.device_map.clear()
        load_config.device_map.update(placed)


def _spare_tied_head(model: Any, load_config: Any) -> None:
    """A user's list of modules to skip replaces transformers' own, but a head that is the embedding has no codes."""
    for path in (name.removesuffix(".weight") for name in model.all_tied_weights_keys):
        if is_quantised_layer(head := model.get_submodule(path)):
            sizes = head.in_features, head.out_features
            model.set_submodule(path, nn.Linear(*sizes, bias=False, device="meta", dtype=load_config.dtype))
            for settings in (load_config.hf_quantizer.quantization_config, model.config.quantization_config):
                settings.llm_int8_skip_modules = sorted({*settings.llm_int8_skip_modules, path})


def _modelopt_settings(load_config: Any) -> dict[str, Any] | None:
    source, options = load_config.pretrained_model_name_or_path, load_config.download_kwargs or {}
    path = source and cached_file(source, MODELOPT_FILE, _raise_exceptions_for_missing_entries=False, **options)
    settings = read_json(Path(path)) if path else None
    check_modelopt(settings)
    return settings


def _locator(model: Any, load_config: Any) -> Callable[[str], str | None]:
    """From a module's name in the checkpoint to its path in the model, if it is there."""
    prefix = f"{model.base_model_prefix}."
    paths = {path.removeprefix(prefix): path for path, _ in model.named_modules()}
    rename = renamer(load_config.weight_mapping or ())
    return lambda name: paths.get(rename(f"{name}.weight").removesuffix(".weight").removeprefix(prefix))


def _quantised(model: Any, path: str, weight: QuantisedWeight, where: str) -> QuantisedLinear:
    linear, form = model.get_submodule(path), weight.form
    if type(linear) is not nn.Linear or f"{path}.weight" in model.all_tied_weights_keys:
        raise CheckpointError(
            f"In {where}, {path} is in {form.name}, but only an untied projection can be. Quantise again without it."
        )
    if weight.shape != linear.weight.shape:
        raise CheckpointError(
            f"In {where}, the {form.name} weight of {path} dequantises to {weight.shape}, but the config gives "
            f"{tuple(linear.weight.shape)}. Check that config.json belongs to these weights."
        )
    types = dict(zip(form.parts, (form.code_type, form.block_type, torch.float32)))
    tensors = {part: torch.empty(shape, dtype=types[part], device="meta") for part, shape in weight.parts.items()}
    return QuantisedLinear(linear, form, tensors)


def _correct_quantiser(model: Any, shapes: Shapes, types: Types, load_config: Any, where: str) -> None:
    """A quantiser picks modules by its config, and would drop scales or read floats as codes. The tensors decide."""
    settings, locate = load_config.hf_quantizer.quantization_config, _locator(model, load_config)
    stored = set(map(locate, quantised_parts(types)))
    plain = {locate(name.removesuffix(".weight")): shape for name, shape in shapes.items() if name.endswith(".weight")}
    for path in sorted(filter(None, stored.union(plain))):
        module = model.get_submodule(path)
        converted = type(module).__module__.startswith(("bitsandbytes.", "gptqmodel.", "transformers.integrations."))
        converted = converted or getattr(getattr(module, "quantization_scheme", None), "weights", None) is not None
        if getattr(settings, "dequantize", False) and path in stored:
            converted = isinstance(module, nn.Linear)
        shape = tuple(getattr(module, size, None) for size in ("out_features", "in_features"))
        if converted and path not in stored and plain[path] == shape:
            (rows, columns), bias = plain[path], getattr(module, "bias", None) is not None
            model.set_submodule(path, nn.Linear(columns, rows, bias, device="meta", dtype=load_config.dtype))
        elif converted != (path in stored):
            state = "not quantised, but is" if converted else "quantised, but is not"
            raise CheckpointError(
                f"In {where}, {path} is {state} among the projections that its `quantization_config` converts. "
                "Mend that entry, or quantise again. Routers, convolutions and embeddings cannot be quantised."
            )
