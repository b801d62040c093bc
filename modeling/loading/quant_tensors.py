"""Tells from a checkpoint's headers which weights are quantised, and how. One file can mix formats."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from ..ops.linear.formats import FLOAT8, FORMATS, Format
from .files import CheckpointError, Shapes, Types
from .quant_settings import unsupported
from .tensors import quantised_module

# These are for activations and the cache, which we do not quantise.
SPARE = ("input_scale", "activation_scale", "k_scale", "v_scale")
FULL_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPES = {"F8_E4M3": FLOAT8, "U8": torch.uint8, "I32": torch.int32, **FULL_TYPES}
_SPELLING = {dtype: name for name, dtype in _TYPES.items()}


@dataclass
class QuantisedWeight:
    form: Format
    shape: tuple[int, int]  # of the weight that it stands for
    parts: Shapes
    types: dict[str, torch.dtype]


def spelling(dtype: torch.dtype) -> str:
    return _SPELLING.get(dtype, str(dtype))


def is_spare(name: str) -> bool:
    return name.rpartition(".")[2] in SPARE


def quantised_parts(types: Types) -> dict[str, Types]:
    """For each module whose weight is not stored plainly, the tensors that stand for it."""
    modules: dict[str, Types] = defaultdict(dict)
    for name, kind in types.items():
        narrow = name.endswith(".weight") and kind not in FULL_TYPES
        module = name.removesuffix(".weight") if narrow else quantised_module(name)
        if module and not is_spare(name):
            modules[module][name[len(module) + 1 :]] = kind
    for module, parts in modules.items():
        if f"{module}.weight" in types:
            parts["weight"] = types[f"{module}.weight"]
    return modules


def find_quantised(shapes: Shapes, types: Types, where: str) -> dict[str, QuantisedWeight]:
    """The quantised weight of each module. Raises for an unknown format, and for missing or misshapen scales."""
    weights = {}
    for module, kinds in quantised_parts(types).items():
        parts = {part: shapes[f"{module}.{part}"] for part in kinds}
        weight = next(filter(None, (_as_format(form, parts, kinds) for form in FORMATS)), None)
        if weight is None:
            listed = ", ".join(f"{part} ({kinds[part]} {list(shape)})" for part, shape in parts.items())
            raise CheckpointError(
                f"{where} holds quantised weights that cannot be read: {module} has {listed}. If it has lost a "
                f"scale or the `quantization_config` of its config.json, restore that. {unsupported(_guess(kinds))}"
            )
        weights[module] = weight
    return weights


def _as_format(form: Format, parts: Shapes, kinds: Types) -> QuantisedWeight | None:
    if set(parts) != set(filter(None, form.parts)) or kinds[form.codes] != _SPELLING[form.code_type]:
        return None
    if len(parts[form.codes]) != 2:
        return None
    shape = parts[form.codes][0], parts[form.codes][1] * form.per_code
    if form.blocks:
        allowed = [_SPELLING[form.block_type]] if form.block_type else FULL_TYPES
        if kinds[form.blocks] not in allowed or not _blocks_fit(form, shape, parts[form.blocks]):
            return None
        if form.zeros:
            rows, columns = parts[form.blocks][0], parts[form.codes][1]
            if (kinds[form.zeros], parts[form.zeros]) != (kinds[form.codes], (rows, columns)):
                return None
    if form.scale and (kinds[form.scale] not in FULL_TYPES or math.prod(parts[form.scale]) != 1):
        return None
    types = {part: _TYPES[kind] for part, kind in kinds.items()}
    return QuantisedWeight(form, shape[::-1] if form.transposed else shape, parts, types)


def _blocks_fit(form: Format, matrix: tuple[int, int], stored: tuple[int, ...]) -> bool:
    counts = (*stored, 1) if len(stored) == 1 else stored
    return len(counts) == 2 and all(
        count == math.ceil(size / block) if block else count > 0 and size % count == 0
        for size, block, count in zip(matrix, form.block, counts)
    )


def _guess(kinds: Types) -> str:
    marks = {"g_idx": "GPTQ without its config", "biases": "MLX"}
    return next((name for part, name in marks.items() if part in kinds), " + ".join(kinds))


def dequantised_shapes(shapes: Shapes, weights: dict[str, QuantisedWeight]) -> Shapes:
    """The names and shapes that the checkpoint had before it was quantised."""
    quantised = {f"{module}.{part}" for module, weight in weights.items() for part in weight.parts}
    plain = {name: shape for name, shape in shapes.items() if name not in quantised and not is_spare(name)}
    return {**plain, **{f"{module}.weight": weight.shape for module, weight in weights.items()}}
