"""Decides from a `quantization_config` who loads the weights: our quantised layers, transformers, or nobody."""

import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from transformers import FineGrainedFP8Config, PreTrainedConfig
from transformers.quantizers.auto import AutoQuantizationConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...compat.loader import DeviceMap, MaxMemory
from ...ops.linear.formats import FLOAT8_BLOCK
from ..files import CheckpointError
from ..gguf.file import GgufFile
from .library import LIBRARIES
from .schemes import schemes_of

_SUPPORTED = (
    "FP8, ModelOpt's NVFP4 and MXFP8, compressed-tensors (MXFP4 too), GPTQ, AWQ in 4 bits, bitsandbytes and torchao"
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"),
)
# An error in a time step or a decay compounds over every later token, and these projections are small.
UNQUANTISED = ["lm_head", "score", "classifier", "dt_proj", "f_b_proj"]


@dataclass(frozen=True)
class Loading:
    """The arguments of a running from_pretrained, as the caller gave them.

    by_library: transformers' quantiser reads a compressed-tensors or GPTQ checkpoint, even if our layers could.
    fp8: a `quantization_config` that we carry out ourselves.
    gguf: the file that holds the weights, in place of a checkpoint.
    """

    device_map: DeviceMap
    max_memory: MaxMemory
    stack_experts: bool
    allow_missing_weights: bool
    keep_unused_tensors: bool
    by_library: bool = False
    fp8: FineGrainedFP8Config | None = None
    gguf: GgufFile | None = None


def unsupported(name: object) -> CheckpointError:
    return CheckpointError(
        f"The quantisation format {name!r} is not supported. These are: {_SUPPORTED}. "
        "Load the checkpoint that is not quantised, with a BitsAndBytesConfig if it must be smaller."
    )


def check_modelopt(settings: object) -> None:
    """`settings` is hf_quant_config.json, or its copy in config.json."""
    if isinstance(settings, dict):
        if (name := settings.get("quant_algo")) is not None and str(name).upper() not in _MODELOPT_ALGORITHMS:
            raise unsupported(f"ModelOpt {name}")
        layers = settings.get("quantized_layers")
        for inner in (settings.get("quantization"), *(layers.values() if isinstance(layers, dict) else ())):
            check_modelopt(inner)


def for_transformers(settings: object, by_library: bool = False) -> bool:
    """Whether a quantiser of transformers loads such weights. Raises if neither it nor our layers can."""
    if settings is None:
        return False
    keys = settings.to_dict() if hasattr(settings, "to_dict") else settings
    if not isinstance(keys, dict):
        raise CheckpointError(f"`quantization_config` is {settings!r}. It must be a mapping.")
    method = keys.get("quant_method")
    method = getattr(method, "value", method)
    if method in ("bitsandbytes", "torchao") or keys.get("load_in_4bit") or keys.get("load_in_8bit"):
        return True
    if method in LIBRARIES:
        return by_library or keys is not settings or not schemes_of(keys)
    if method in ("modelopt", "modelopt_fp4", "modelopt_mixed") or (method is None and "quant_algo" in keys):
        check_modelopt(keys)
        return False
    if method == "fp8":
        if keys.get("weight_block_size") not in (None, FLOAT8_BLOCK, list(FLOAT8_BLOCK)):
            raise unsupported(f"FP8 in blocks of {keys['weight_block_size']}")
        return False
    if method == "awq":
        layout = str(keys.get("version") or keys.get("format") or "gemm").lower()
        bits = keys.get("bits", keys.get("w_bit", 4))
        if (layout, bits) != ("gemm", 4):
            raise unsupported(f"AWQ {layout} in {bits} bits")
        return False
    raise unsupported(method or keys)


def requested(settings: QuantizationConfigMixin | dict[str, object]) -> QuantizationConfigMixin:
    """from_pretrained's `quantization_config`, with our choice of what to leave out if it names nothing."""
    if not for_transformers(settings, by_library=True):
        raise ValueError(
            f"Quantising with {type(settings).__name__} while loading is not supported. A checkpoint that is stored in "
            "that format needs no `quantization_config` argument, and `hybridlm quantize` writes FP8 and NVFP4."
        )
    settings = AutoQuantizationConfig.from_dict(dict(settings)) if isinstance(settings, dict) else settings
    if hasattr(settings, "llm_int8_skip_modules"):
        settings, skipped = copy.copy(settings), settings.llm_int8_skip_modules
        settings.llm_int8_skip_modules = list(UNQUANTISED if skipped is None else skipped)
    elif settings.quant_method == "torchao" and settings.modules_to_not_convert is None:
        settings = copy.copy(settings)
        names = [name for name in UNQUANTISED if name != "lm_head" or not settings.include_input_output_embeddings]
        settings.modules_to_not_convert = [f"{name}.weight" for name in names]  # it matches the ends of tensors' names
    return settings


def stored_settings(config: PreTrainedConfig) -> object:
    """The config's `quantization_config`, even while it is hidden."""
    return vars(config).get("quantization_config")


def without_parts(settings: object, parts: Sequence[str]) -> object:
    """`settings` without ModelOpt's layers and compressed-tensors' groups that lie wholly in these parts of a model."""
    if not isinstance(settings, dict) or not parts:
        return settings
    inside = re.compile(rf"\b({'|'.join(map(re.escape, parts))})\b").search

    def is_inside(target: object) -> bool:
        """A target may be a regular expression, whose outermost alternatives must each name such a part."""
        text = re.sub(r"\(\?<?![^()]*\)|\\", "", str(target))
        return all(map(inside, re.split(r"\|(?![^(]*\))", text)))

    kept = dict(settings)
    if "quantization" in kept:
        kept["quantization"] = without_parts(kept["quantization"], parts)
    if isinstance(layers := kept.get("quantized_layers"), dict):
        kept["quantized_layers"] = {name: layer for name, layer in layers.items() if not is_inside(name)}
    if isinstance(groups := kept.get("config_groups"), dict):
        targets = {name: group.get("targets") if isinstance(group, dict) else None for name, group in groups.items()}
        used = [name for name, named in targets.items() if not (named and all(map(is_inside, named)))]
        kept["config_groups"] = {name: groups[name] for name in used}
        if groups and not used:
            return None
    return kept


def settings_in_use(config: PreTrainedConfig) -> object:
    """What the config's `quantization_config` says about the tensors that the model uses."""
    return without_parts(stored_settings(config), config.unused_parts())


def unmistakable(settings: object, names: Collection[str]) -> object:
    """The `quantization_config` to write beside tensors of these names, so that transformers does not misread them.

    vLLM calls the one scale of an FP8 matrix `weight_scale`. transformers knows only `weight_scale_inv`, and would load
    the codes without their scales. It refuses a `scale_fmt` that it does not know, and vLLM does not read that key.
    """
    if isinstance(settings, dict) and settings.get("quant_method") == "fp8" and not settings.get("weight_block_size"):
        if any(name.endswith(".weight_scale") for name in names):
            return {**settings, "scale_fmt": "weight_scale"}
    return settings


def _is_hidden(config: PreTrainedConfig, by_library: bool) -> bool:
    """Only the tensors tell whether a format that nobody reads lies in an unused part alone. `check_declared` does."""
    try:
        return not for_transformers(settings_in_use(config), by_library)
    except CheckpointError:
        if config.unused_parts():
            return True
        raise


class QuantizationEntry:
    """A config's `quantization_config`, hidden from from_pretrained unless a quantiser of transformers loads it.

    Otherwise transformers would ask for a library that our quantised layers do not need, or skip an unknown format.
    """

    def __get__(self, config: PreTrainedConfig, owner: type | None = None) -> object:
        keys = {} if config is None else vars(config)
        settings = keys.get("quantization_config", self)
        if settings is self:
            raise AttributeError("quantization_config")
        loading = config._loading.get()
        if loading and isinstance(settings, dict) and _is_hidden(config, loading.by_library):
            raise AttributeError("quantization_config")
        return settings

    def __set__(self, config: PreTrainedConfig, settings: object) -> None:
        vars(config)["quantization_config"] = settings

    def __delete__(self, config: PreTrainedConfig) -> None:
        if vars(config).pop("quantization_config", self) is self:
            raise AttributeError("quantization_config")
