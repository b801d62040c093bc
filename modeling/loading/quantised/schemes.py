"""Reads from a compressed-tensors or GPTQ `quantization_config` which of our formats its weights are in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...ops.linear.formats import (
    COMPRESSED_FP8_IN_BLOCKS,
    COMPRESSED_NVFP4,
    FLOAT8_BLOCK,
    FP8,
    FP8_BY_CHANNEL,
    GPTQ,
    GPTQ_V2,
    INT4,
    INT4_WITH_ZEROS,
    MXFP4,
    SELF_EVIDENT,
    Format,
)

Keys = Mapping[str, object]
WHOLE_ROW = -1  # as a group size, in both libraries
_FULL_SCALES = (None, "torch.float16", "torch.bfloat16", "torch.float32")
_WITH_FP8_ACTIVATIONS, _WITH_WIDE_ACTIVATIONS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"}, {"W8A16_FP8", "FP8_PB_WO"}
_IN_ORDER = (None, False, "weight", "static")  # the values of `actorder` that leave the stored columns as they were


@dataclass(frozen=True)
class Scheme:
    """group: how many inputs share a scale. None allows whatever the format does."""

    form: Format
    group: int | None = None


# ModelOpt's FP8_PB_WO is compressed-tensors' FP8 in blocks, but for two more axes of its scales.
EVIDENT_SCHEMES = tuple(map(Scheme, (*SELF_EVIDENT, replace(COMPRESSED_FP8_IN_BLOCKS, name="FP8_PB_WO"))))
_PER_TENSOR_IN_TRANSFORMERS = Scheme(replace(FP8, scale="weight_scale_inv"))


def is_plain_mxfp4(keys: Keys) -> bool:
    return keys.get("format") == "mxfp4-pack-quantized" and not keys.get("transform_config")


def _groups(keys: Keys) -> list[object]:
    groups = keys.get("config_groups")
    return list(groups.values()) if isinstance(groups, dict) else []


def _compressed_scheme(layout: object, weights: Keys) -> Scheme | None:
    group, symmetric = weights.get("group_size"), weights.get("symmetric", True)
    strategy = weights.get("strategy") or ("tensor" if group is None else "channel" if group == WHOLE_ROW else "group")
    group = WHOLE_ROW if strategy == "channel" else group
    kind = weights.get("type", "int"), weights.get("num_bits", 8)
    if weights.get("dynamic") or weights.get("actorder") not in _IN_ORDER:
        return None
    if kind == ("float", 4) and symmetric:
        forms = {"nvfp4-pack-quantized": COMPRESSED_NVFP4, "mxfp4-pack-quantized": MXFP4}
        form = forms.get(str(layout))
        return Scheme(form) if form and group == form.block[1] else None
    if weights.get("scale_dtype") not in _FULL_SCALES:
        return None
    along_rows = group if strategy in ("channel", "group") and isinstance(group, int) else None
    if kind == ("int", 4) and layout == "pack-quantized" and along_rows:
        return Scheme(INT4 if symmetric else INT4_WITH_ZEROS, along_rows)
    if kind == ("float", 8) and layout in ("float-quantized", "naive-quantized") and symmetric:
        if along_rows:
            return Scheme(FP8_BY_CHANNEL, along_rows)
        if strategy == "block" and weights.get("block_structure") == list(FLOAT8_BLOCK):
            return Scheme(COMPRESSED_FP8_IN_BLOCKS)
        if strategy == "tensor":
            return Scheme(FP8)
    return None


def compressed_schemes(keys: Keys) -> tuple[Scheme, ...]:
    """One for each group of layers. There are none unless our layers read all the groups."""
    if is_plain_mxfp4(keys):
        return EVIDENT_SCHEMES
    asks_for_library = keys.get("dequantize") or keys.get("run_compressed") is False
    if asks_for_library or keys.get("transform_config") or keys.get("sparsity_config"):
        return ()
    if keys.get("quantization_status") != "compressed":
        return ()
    schemes = []
    for group in _groups(keys):
        if not isinstance(group, dict):
            return ()
        if isinstance(weights := group.get("weights"), dict):
            if (scheme := _compressed_scheme(group.get("format") or keys.get("format"), weights)) is None:
                return ()
            schemes.append(scheme)
    return tuple(schemes)


def gptq_schemes(keys: Keys) -> tuple[Scheme, ...]:
    """As `compressed_schemes`. Only the tensors tell whether `desc_act` has reordered the groups."""
    layout = str(keys.get("checkpoint_format") or keys.get("format") or "gptq").lower()
    form, group = {"gptq": GPTQ, "gptq_v2": GPTQ_V2}.get(layout), keys.get("group_size", 128)
    extended = any(keys.get(key) for key in ("dynamic", "adapter", "rotation", "is_marlin_format"))
    plain = keys.get("bits") == 4 and keys.get("pack_dtype", "int32") == "int32" and not extended
    return (Scheme(form, group),) if plain and form and isinstance(group, int) and group else ()


def schemes_of(settings: object) -> tuple[Scheme, ...]:
    """The formats that a checkpoint with this `quantization_config` may hold, if our layers read it."""
    keys = settings if isinstance(settings, dict) else {}
    read = {"compressed-tensors": compressed_schemes, "gptq": gptq_schemes}.get(keys.get("quant_method", ""))
    if read is not None:
        return read(keys)
    return EVIDENT_SCHEMES if keys.get("weight_block_size") else (*EVIDENT_SCHEMES, _PER_TENSOR_IN_TRANSFORMERS)


def _is_fp8(side: object) -> bool:
    return isinstance(side, dict) and (side.get("type"), side.get("num_bits")) == ("float", 8)


def quantises_activations(keys: Keys) -> bool:
    """Whether compressed-tensors would round a layer's inputs or outputs, or the cache, to anything but FP8."""
    groups = [group for group in _groups(keys) if isinstance(group, dict)]
    sides = [keys.get("kv_cache_scheme"), *(group.get("input_activations") for group in groups)]
    return any(side and not _is_fp8(side) for side in sides) or any(g.get("output_activations") for g in groups)


def declares_fp8_activations(settings: object) -> bool:
    """Whether a `quantization_config` or hf_quant_config.json gives all of its FP8 weights FP8 activations."""
    keys = settings.get("quantization", settings) if isinstance(settings, dict) else None
    if not isinstance(keys, dict):
        return False
    if keys.get("quant_method") == "fp8":
        return keys.get("activation_scheme", "dynamic") in ("dynamic", "static")
    groups = [group for group in _groups(keys) if isinstance(group, dict) and _is_fp8(group.get("weights"))]
    if groups:
        return all(_is_fp8(group.get("input_activations")) for group in groups)
    layers = keys.get("quantized_layers")
    declared = [keys, *(layers.values() if isinstance(layers, dict) else ())]
    names = {str(each.get("quant_algo")).upper() for each in declared if isinstance(each, dict)}
    return bool(names & _WITH_FP8_ACTIVATIONS) and not names & _WITH_WIDE_ACTIVATIONS
