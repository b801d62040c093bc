"""Loads a GGUF file's weights into a model. On a CPU, the types that have a `Format` stay packed."""

import copy
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import EllipsisType

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from ...compat.gguf import Keys
from ...compat.loader import LoadConfig, LoadResult
from ...layers.quantised import QuantisedEmbedding, QuantisedLinear
from ...ops.linear.formats import GGUF_FORMATS
from ..checked_load import without_new_head
from ..files import CheckpointError, listed
from ..names import without_foreign_rules
from ..quantised.modules import locator, place_quantised, unstack_experts
from ..quantised.settings import Loading, stored_settings
from ..reading import read_on_demand
from ..tensors import compare
from ..unused import unused_test
from .config import check_model_type, config_keys
from .file import GgufFile
from .names import hub_tensors, no_place_for
from .tensors import FLOATS, HubTensor

_NOT_WITH_GGUF = (
    *("quantization_config", "distributed_config", "tp_plan", "tp_size", "device_mesh"),
    *("state_dict", "variant", "use_safetensors", "key_mapping"),
)


@dataclass
class _Unread:
    read: Callable[[], Tensor]

    def __getitem__(self, index: EllipsisType) -> Tensor:
        return self.read()


def gguf_arguments(
    file: GgufFile, config_class: type[PreTrainedConfig], config: object, options: Keys
) -> tuple[PreTrainedConfig, Keys]:
    """Returns the config and the options with which transformers builds the model, and opens no file itself."""
    check_model_type(file, config_class.model_type)
    refused = [f"`{key}`" for key in _NOT_WITH_GGUF if options.get(key) is not None]
    if refused := refused + ["ZeRO-3"] * is_deepspeed_zero3_enabled():
        raise ValueError(
            f"{file.path} cannot be loaded with {refused[0]}. Load it without that, call save_pretrained, and load "
            "the result."
        )
    options = {key: value for key, value in options.items() if key not in ("gguf_file", *_NOT_WITH_GGUF)}
    dtype = next(filter(None, [options.pop(key, None) for key in ("dtype", "torch_dtype")]), "auto")
    if config is None:
        config, options = config_class.from_dict(config_keys(file, options), return_unused_kwargs=True, **options)
    elif not isinstance(config, PreTrainedConfig):
        hub = {key: value for key, value in file.hub.items() if key not in ("revision", "subfolder")}
        config = config_class.from_pretrained(config, **hub)
        config, options = config_class.from_dict(config.to_dict(), return_unused_kwargs=True, **options)
    assert isinstance(config, PreTrainedConfig)
    if stored_settings(config) is not None:  # it describes another checkpoint's tensors
        config = copy.deepcopy(config)
        delattr(config, "quantization_config")
    dtype = (getattr(config, "dtype", None) or torch.bfloat16) if dtype == "auto" else dtype
    return config, {**options, "state_dict": {}, "dtype": dtype}


def load_gguf(model: PreTrainedModel, file: GgufFile, loading: Loading, load_config: LoadConfig) -> LoadResult:
    load_config = without_foreign_rules(model.config.model_type, load_config)
    tensors, is_unused = (
        hub_tensors(file, model.base_model_prefix),
        unused_test(model, load_config.weight_mapping or ()),
    )
    check_fit(model, file, tensors, load_config.ignore_mismatched_sizes, loading.allow_missing_weights)
    unused = {name: tensors.pop(name) for name in list(tensors) if is_unused(name)}
    if loading.keep_unused_tensors:
        model.unused.update({name: tensor.values(load_config.dtype) for name, tensor in unused.items()})
    on_cpu = all(str(device) in ("cpu", "disk") for device in (load_config.device_map or {}).values())
    packed = _pack(model, tensors, load_config) if on_cpu else {}
    _report_unpacked(file, tensors, on_cpu, load_config.dtype)
    model._modelopt_settings = None
    model.stored_prefix = f"{model.base_model_prefix}." if model.base_model is model else None
    if packed:
        place_quantised(model, load_config)
    unread = {name: _Unread(packed.get(name) or partial(t.values, load_config.dtype)) for name, t in tensors.items()}
    return read_on_demand(model, unread, {name: tensor.shape for name, tensor in tensors.items()}, [], load_config)


def check_fit(
    model: PreTrainedModel,
    file: GgufFile,
    tensors: Mapping[str, HubTensor],
    allow_misshapen: bool = False,
    allow_missing: bool = False,
) -> None:
    """Raises unless the file has every tensor of this model, and no others."""
    found = compare(model, {name: tensor.shape for name, tensor in tensors.items()}, ())
    if found.unknown:
        raise no_place_for(file, [tensors[name].name for name in found.unknown])
    for name, (stored, wanted) in () if allow_misshapen else found.misshapen.items():
        raise CheckpointError(
            f"In {file.path}, {tensors[name].name} has shape {stored}, but the config gives {wanted}. "
            "Leave out any `config` that is another model's, or convert the model again."
        )
    if not allow_missing and (missing := without_new_head(model, found.missing)):
        raise file.lacks(f"the tensor for {listed(missing)}")


def _pack(
    model: PreTrainedModel, tensors: Mapping[str, HubTensor], load_config: LoadConfig
) -> dict[str, Callable[[], Tensor]]:
    """Puts in the modules that hold packed rows. Returns the functions that read those, by the tensors' names."""
    readers = {name: t.codes for name, t in tensors.items() if t.codes is not None and t.kind in GGUF_FORMATS}
    if any(".experts." in name for name in readers):
        unstack_experts(model)
    locate, heads = locator(model, load_config), {source: head for head, source in model.all_tied_weights_keys.items()}
    for name in list(readers):
        path, tensor = locate(name.removesuffix(".weight")) or "", tensors[name]
        module, form = model.get_submodule(path), GGUF_FORMATS[tensor.kind]
        tied = name in heads or name in heads.values()
        twice = tied and tensors.keys() & heads.values()  # transformers compares their values
        if type(module) not in (nn.Linear, nn.Embedding) or module.weight.shape != tensor.shape or twice:
            del readers[name]
            continue
        rows, columns = tensor.shape
        codes = torch.empty(rows, columns // form.block[1] * form.block_bytes, dtype=torch.uint8, device="meta")
        if isinstance(module, nn.Linear):
            model.set_submodule(path, QuantisedLinear(module, form, {"weight": codes}))
            continue
        model.set_submodule(path, embedding := QuantisedEmbedding(module, form, codes))
        if tied:
            model.set_output_embeddings(head := QuantisedLinear(model.get_output_embeddings(), form, {}))
            head.weight = embedding.weight
    return readers


def _report_unpacked(file: GgufFile, tensors: Mapping[str, HubTensor], on_cpu: bool, dtype: torch.dtype) -> None:
    kept = {*FLOATS, *(GGUF_FORMATS if on_cpu else ())}
    if unpacked := [tensor for tensor in tensors.values() if tensor.kind not in kept]:
        logging.getLogger("hybridlm").warning(
            "hybridlm: the %s weights of %s are unpacked to %s, and take %s MB. %s",
            ", ".join(sorted({tensor.kind for tensor in unpacked})),
            file.path,
            str(dtype).removeprefix("torch."),
            f"{sum(math.prod(tensor.shape) for tensor in unpacked) * dtype.itemsize / 1e6:,.1f}",
            f"These types stay packed: {', '.join(GGUF_FORMATS)}."
            if on_cpu
            else "They stay packed only on a CPU; `hybridlm quantize` writes formats for GPUs.",
        )
