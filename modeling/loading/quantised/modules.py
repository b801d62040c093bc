"""Fits a model's modules to quantised weights before they are read."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from ...compat.loader import LoadConfig, file_beside_weights, place_again
from ...compat.quantisers import is_converted
from ...compat.torch_modules import is_offloaded
from ...layers.experts import Experts
from ...layers.quantised import QuantisedEmbedding, QuantisedLinear
from ...layers.quantised_experts import QuantisedExperts
from ...ops.linear.dequantise import dequantise
from ...ops.linear.formats import FLOAT8
from ..files import CheckpointError, Shapes, Types, listed, read_json
from ..names import renamer
from ..stacking import paths_of, separately
from ..writing import MODELOPT_FILE
from .library import LIBRARIES, NeedsLibrary, has_library
from .schemes import declares_fp8_activations, quantises_activations, schemes_of
from .settings import check_modelopt, settings_in_use, stored_settings, without_parts
from .tensors import FULL_TYPES, SPARE, TYPES, QuantisedWeight, find_quantised, is_spare, quantised_parts, spelling


def unstack_experts(model: nn.Module, for_good: bool = False) -> None:
    """Gives each expert its own Linear modules, as quantisers need. Without `for_good` they may be stacked again."""
    for path in paths_of(model, Experts):
        model.set_submodule(path, separate := cast(Experts, model.get_submodule(path)).separate())
        separate.stays_separate = for_good


def quantised_layers(model: nn.Module) -> dict[str, QuantisedLinear | QuantisedEmbedding]:
    kinds = (QuantisedLinear, QuantisedEmbedding)
    return {path: module for path, module in model.named_modules() if isinstance(module, kinds)}


def has_quantised_layers(model: nn.Module) -> bool:
    """Whether it holds weights in one of the formats that need no library."""
    stacked = (module for module in model.modules() if isinstance(module, QuantisedExperts))
    return bool(quantised_layers(model)) or not all(experts.in_four_bits for experts in stacked)


def keep_activations_wide(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, (QuantisedLinear, QuantisedExperts)):
            layer.rounds_inputs = False


def gguf_layers(model: nn.Module) -> list[str]:
    """Returns the paths of the layers that hold one of GGUF's types."""
    return [path for path, layer in quantised_layers(model).items() if layer.form.block_bytes]


def refuse_offloaded(model: nn.Module, paths: Collection[str]) -> None:
    if offloaded := [path for path in paths if model.get_submodule(path).weight.is_meta]:
        raise ValueError(f"{listed(offloaded)} cannot be dequantised while offloaded. Load without offloading.")


def dequantise_layers(
    model: PreTrainedModel, paths: Collection[str], trainable: bool = True, device: torch.device | None = None
) -> None:
    """Takes paths, so that each layer is freed once it is replaced. A head that is tied to the embedding stays so."""
    refuse_offloaded(model, paths)
    dtype, codes, embedding = model.dtype, None, None
    for path in paths:
        layer = model.get_submodule(path)
        unpacked = layer.unpacked(dtype).to(device).train(layer.training)
        unpacked.weight.requires_grad_(trainable)
        if isinstance(layer, QuantisedEmbedding):
            codes, embedding = layer.weight, unpacked.weight
        elif layer.weight is codes:
            unpacked.weight = embedding
        model.set_submodule(path, unpacked)


def with_gguf_unpacked(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a state dict to save, since the hub's layout has no place for GGUF's types. Tied weights stay one."""
    tensors, done = dict(tensors), {}
    for path in gguf_layers(model):
        if (codes := tensors.get(name := f"{path}.weight")) is not None and codes.dtype == torch.uint8:
            if codes.data_ptr() not in done:
                weight = model.get_submodule(path).stored()._replace(data=codes)
                done[codes.data_ptr()] = codes, dequantise(weight, model.dtype)
            tensors[name] = done[codes.data_ptr()][1]
    return tensors


def dequantise_model(model: PreTrainedModel, trainable: bool = True) -> None:
    with separately(model):
        dequantise_layers(model, list(quantised_layers(model)), trainable)
    for module in model.modules():
        for name in [name for name, _ in module.named_buffers(recurse=False) if is_spare(name)]:
            delattr(module, name)
    dequantise_unused(model, stored_settings(model.config))
    vars(model.config).pop("quantization_config", None)
    vars(model).pop("_modelopt_settings", None)


def dequantise_unused(model: PreTrainedModel, settings: object) -> None:
    """The config is about to lose `settings`, without which other engines would take these codes for weights."""
    tensors, unknown = model.unused, []
    types = {name: spelling(tensor.dtype) for name, tensor in tensors.items()}
    for module, kinds in quantised_parts(types).items():
        if all(kind in FULL_TYPES for kind in kinds.values()) or list(kinds) == ["weight"]:
            continue  # a tower has scales and integers of its own
        names = [f"{module}.{part}" for part in kinds]
        shapes = {name: tuple(tensors[name].shape) for name in names}
        try:
            (weight,) = find_quantised(shapes, {name: types[name] for name in names}, schemes_of(settings), "").values()
        except CheckpointError:
            unknown.append(module)
            continue
        like = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer = QuantisedLinear(like, weight.form, {part: tensors.pop(f"{module}.{part}") for part in kinds})
        tensors[f"{module}.weight"] = layer.unpacked(model.dtype).weight.detach()
        for part in SPARE:
            tensors.pop(f"{module}.{part}", None)
    if unknown:
        logging.getLogger("hybridlm").warning(
            "hybridlm: %s, which the model does not use, cannot be dequantised, and will be saved as it was stored.",
            listed(unknown),
        )


def dequantise_for_merge(model: PreTrainedModel) -> None:
    """An adapter cannot be added to codes. The new weights are frozen, like the others under an adapter."""
    if has_quantised_layers(model):
        logging.getLogger("hybridlm").warning("hybridlm: merging an adapter dequantises the whole model.")
        dequantise_model(model, trainable=False)


def dequantise_float8_head(model: PreTrainedModel) -> None:
    """TRL multiplies by the head's `weight` itself. In FP8 that has the right shape, but lacks its scale."""
    head = model.get_output_embeddings()
    if isinstance(head, QuantisedLinear) and head.form.per_code == 1 and not is_offloaded(head):
        path = next(path for path, module in model.named_modules() if module is head)
        model.set_output_embeddings(head.unpacked(model.dtype))
        if isinstance(settings := stored_settings(model.config), dict) and "config_groups" in settings:
            settings["ignore"] = [*(settings.get("ignore") or ()), path]  # so that other engines read a saved copy


def fit_to_checkpoint(
    model: PreTrainedModel, shapes: Shapes, types: Types, unused: Types, load_config: LoadConfig, where: str
) -> None:
    """Raises unless every quantised weight that the model will read lands in a module that knows its format."""
    quantiser = load_config.hf_quantizer
    _spare_tied_head(model, load_config)
    if getattr(quantiser, "pre_quantized", False):
        _correct_quantiser(model, shapes, types, load_config, where)
        loading, method = model.config._loading.get(), quantiser.quantization_config.quant_method
        if method in LIBRARIES and not (loading and loading.by_library):
            report_library(where, "its `quantization_config` names a layout that they lack")
        return
    if not quantised_parts(types) and not any(map(is_spare, shapes)):
        if quantised_parts(unused) and quantiser is None:
            if (settings := _modelopt_settings(load_config)) or stored_settings(model.config):
                model._modelopt_settings = settings
        return
    settings, declared = _modelopt_settings(load_config), settings_in_use(model.config)
    check_modelopt(without_parts(settings, model.config.unused_parts()))
    if has_library(declared) and is_deepspeed_zero3_enabled():
        raise NeedsLibrary("ZeRO-3 cannot shard them")
    weights = find_quantised(shapes, types, schemes_of(declared), where)
    if quantiser is not None or load_config.device_mesh is not None:
        raise CheckpointError(
            f"{where} is quantised already, and can be neither quantised again nor sharded over processes. "
            "Load it without `quantization_config`, and divide it by pp_size or device_map."
        )
    locate = locator(model, load_config)
    if any(".experts." in name and locate(name.partition(".experts.")[0]) for name in weights):
        unstack_experts(model)
        locate = locator(model, load_config)
    everywhere = declares_fp8_activations(declared) or declares_fp8_activations(settings)
    for name, weight in weights.items():
        if path := locate(name):
            layer = _quantised(model, path, weight, where)
            calibrated = f"{name}.input_scale" in shapes or f"{name}.activation_scale" in shapes
            layer.rounds_inputs = weight.form.code_type == FLOAT8 and (calibrated or everywhere)
            model.set_submodule(path, layer)
    for name in filter(is_spare, shapes):
        module, _, part = name.rpartition(".")
        if path := locate(module):
            spare = torch.empty(shapes[name], dtype=TYPES.get(types[name], torch.float32), device="meta")
            model.get_submodule(path).register_buffer(part, spare)
    model._modelopt_settings = settings
    place_quantised(model, load_config)
    if isinstance(declared, dict) and quantises_activations(declared):
        logging.getLogger("hybridlm").warning(
            "hybridlm: %s asks for quantised activations or a quantised cache of a kind that stays wide here. To have "
            "compressed-tensors simulate it, pass quantization_config=CompressedTensorsConfig().",
            where,
        )


def report_library(where: object, reason: object) -> None:
    logging.getLogger("hybridlm").warning(
        "hybridlm: our quantised layers do not read %s, since %s. transformers' quantiser does, which is slower.",
        where,
        reason,
    )


def place_quantised(model: PreTrainedModel, load_config: LoadConfig) -> None:
    """Places the layers again, since transformers placed them by their dequantised sizes."""
    placement = model.config._loading.get()
    if placement is None or (placement.fp8 and placement.fp8.dequantize):
        return
    if placement.device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        place_again(model, load_config, placement.device_map, placement.max_memory)


def _spare_tied_head(model: PreTrainedModel, load_config: LoadConfig) -> None:
    """Keeps a tied head unquantised. A user's list of modules to skip replaces the default, which names the head."""
    for path in (name.removesuffix(".weight") for name in model.all_tied_weights_keys):
        head = model.get_submodule(path)
        if is_converted(head) and hasattr(model.config.quantization_config, "llm_int8_skip_modules"):
            sizes = head.in_features, head.out_features
            model.set_submodule(path, nn.Linear(*sizes, bias=False, device="meta", dtype=load_config.dtype))
            for settings in (load_config.hf_quantizer.quantization_config, model.config.quantization_config):
                settings.llm_int8_skip_modules = sorted({*settings.llm_int8_skip_modules, path})


def _modelopt_settings(load_config: LoadConfig) -> dict[str, object] | None:
    path = file_beside_weights(MODELOPT_FILE, load_config)
    return read_json(Path(path)) if path else None


def locator(model: PreTrainedModel, load_config: LoadConfig) -> Callable[[str], str | None]:
    """Returns a function from a module's name in the checkpoint to its path in the model, if it has one."""
    prefix = f"{model.base_model_prefix}."
    paths = {path.removeprefix(prefix): path for path, _ in model.named_modules()}
    rename = renamer(load_config.weight_mapping or ())
    return lambda name: paths.get(rename(f"{name}.weight").removesuffix(".weight").removeprefix(prefix))


def _quantised(model: PreTrainedModel, path: str, weight: QuantisedWeight, where: str) -> QuantisedLinear:
    linear, form = model.get_submodule(path), weight.form
    tied = f"{path}.weight" in model.all_tied_weights_keys
    if (tied or isinstance(linear, nn.Embedding)) and has_library(stored_settings(model.config)):
        raise NeedsLibrary(f"{path} is quantised, and is an embedding or tied to one")
    if type(linear) is not nn.Linear or tied:
        raise CheckpointError(
            f"In {where}, {path} is in {form.name}, but only an untied projection can be. Quantise again without it."
        )
    if weight.shape != linear.weight.shape:
        raise CheckpointError(
            f"In {where}, the {form.name} weight of {path} dequantises to {weight.shape}, but the config gives "
            f"{tuple(linear.weight.shape)}. Check that config.json belongs to these weights."
        )
    tensors = {part: torch.empty(size, dtype=weight.types[part], device="meta") for part, size in weight.parts.items()}
    return QuantisedLinear(linear, form, tensors)


def _correct_quantiser(
    model: PreTrainedModel, shapes: Shapes, types: Types, load_config: LoadConfig, where: str
) -> None:
    """Checks the modules that a quantiser converted, which it picks by its config, against the stored tensors.

    Where they differ, it would drop scales or read floats as codes.
    """
    settings, locate = load_config.hf_quantizer.quantization_config, locator(model, load_config)
    if settings.quant_method == "torchao":  # it converts no module, and goes by the stored tensors
        return
    stored = set(map(locate, quantised_parts(types)))
    plain = {locate(name.removesuffix(".weight")): shape for name, shape in shapes.items() if name.endswith(".weight")}
    for path in sorted(filter(None, stored.union(plain))):
        module = model.get_submodule(path)
        converted = is_converted(module)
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
