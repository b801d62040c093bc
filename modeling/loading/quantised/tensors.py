"""Tells from a checkpoint's headers which weights are quantised, and how. One file can mix formats."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from ...ops.linear.formats import FLOAT8, Format, stored_shape
from ..files import CheckpointError, Shapes, Types
from ..tensors import quantised_module
from .schemes import WHOLE_ROW, Scheme
from .settings import for_transformers, unsupported

_ACTIVATIONS = ("input", "output", "q", "k", "v")
# These tensors are no part of a weight, and are kept to be saved again. An input's scale declares FP8 activations, a
# narrow cache reads those of k and v, and `weight_shape` and `g_idx` repeat what the shapes and config say.
SPARE = frozenset(f"{owner}_{kind}" for owner in _ACTIVATIONS for kind in ("scale", "global_scale", "zero_point"))
SPARE |= {"activation_scale", "weight_shape", "g_idx"}
FULL_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TYPES = {"F8_E4M3": FLOAT8, "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64, **FULL_TYPES}
_SPELLING = {dtype: name for name, dtype in TYPES.items()}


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


def check_declared(settings: object, used: Types, unused: Types) -> bool:
    """As `for_transformers`, but a format that occurs among the unused tensors alone needs no reader."""
    only_in_unused = quantised_parts(unused) and not quantised_parts(used)
    return not only_in_unused and for_transformers(settings)


def find_quantised(shapes: Shapes, types: Types, schemes: tuple[Scheme, ...], where: str) -> dict[str, QuantisedWeight]:
    """The quantised weight of each module. Raises for an unknown format, and for missing or misshapen scales."""
    weights = {}
    for module, kinds in quantised_parts(types).items():
        parts = {part: shapes[f"{module}.{part}"] for part in kinds}
        likely = [s for s in schemes if kinds.get(s.form.codes) == _SPELLING[s.form.code_type]]
        likely.sort(key=lambda s: len(parts.keys() ^ set(filter(None, s.form.parts))))
        if scheme := next((scheme for scheme in likely if not _fault(scheme, parts, kinds)), None):
            weights[module] = _weight(scheme, parts, kinds)
            continue
        listed = ", ".join(f"{part} ({kinds[part]} {list(shape)})" for part, shape in parts.items())
        fault = f" For {likely[0].form.name}, {module}.{_fault(likely[0], parts, kinds)}." if likely else ""
        raise CheckpointError(
            f"{where} holds quantised weights that cannot be read: {module} has {listed}.{fault} If it has lost a "
            f"scale or the `quantization_config` of its config.json, restore that. {_guess(module, kinds, types)}"
        )
    return weights


def _block(scheme: Scheme, matrix: tuple[int, int]) -> tuple[int, int]:
    """As `Format.block`, with the scheme's group size."""
    if scheme.group is None:
        return scheme.form.block
    inputs = matrix[0 if scheme.form.transposed else 1]
    group = inputs if scheme.group == WHOLE_ROW else min(scheme.group, inputs)
    return (group, 1) if scheme.form.transposed else (1, group)


def _fault(scheme: Scheme, parts: Shapes, kinds: Types) -> str | None:
    """Why a module's tensors are not in this scheme, beginning with the name of the tensor at fault."""
    form = scheme.form
    for part in sorted(parts.keys() ^ set(filter(None, form.parts))):
        return f"{part} has no place" if part in parts else f"{part} is missing"
    if len(parts[form.codes]) != 2:
        return f"{form.codes} must be a matrix"
    matrix = stored_shape(form, parts[form.codes])
    if form.blocks:
        allowed = [_SPELLING[form.block_type]] if form.block_type else list(FULL_TYPES)
        if kinds[form.blocks] not in allowed:
            return f"{form.blocks} must be {' or '.join(allowed)}"
        block, stored = _block(scheme, matrix), parts[form.blocks]
        counts = (*stored, 1) if len(stored) == 1 else stored[::2] if stored[1::2] == (1, 1) else stored
        if not _blocks_fit(matrix, block, counts):
            sizes = (
                str(math.ceil(size / side)) if side else f"a divisor of {size}" for size, side in zip(matrix, block)
            )
            return f"{form.blocks} must have the shape [{', '.join(sizes)}]"
        if form.zeros:
            rows, columns = counts
            packed = (rows, math.ceil(columns / 8)) if form.transposed else (math.ceil(rows / 8), columns)
            if (kinds[form.zeros], parts[form.zeros]) != (kinds[form.codes], packed):
                return f"{form.zeros} must be {kinds[form.codes]} {list(packed)}"
    if form.scale and (kinds[form.scale] not in FULL_TYPES or parts[form.scale] not in ((), (1,), (1, 1))):
        return f"{form.scale} must be one number of at least 16 bits"
    return None


def _blocks_fit(matrix: tuple[int, int], block: tuple[int, int], counts: tuple[int, ...]) -> bool:
    return len(counts) == 2 and all(
        count == math.ceil(size / side) if side else count > 0 and size % count == 0
        for size, side, count in zip(matrix, block, counts)
    )


def _weight(scheme: Scheme, parts: Shapes, kinds: Types) -> QuantisedWeight:
    form, matrix = scheme.form, stored_shape(scheme.form, parts[scheme.form.codes])
    block = _block(scheme, matrix)
    if any(side and size % side for size, side in zip(matrix, block)):
        form = replace(form, block=block)  # the last group is cut short, so the shapes do not tell the group size
    types = {part: TYPES[kind] for part, kind in kinds.items()}
    return QuantisedWeight(form, matrix[::-1] if form.transposed else matrix, parts, types)


def _guess(module: str, kinds: Types, types: Types) -> CheckpointError:
    marks = {"g_idx": "GPTQ without a config that fits it", "biases": "MLX"}
    return unsupported(next((name for part, name in marks.items() if f"{module}.{part}" in types), " + ".join(kinds)))


def dequantised_shapes(shapes: Shapes, weights: dict[str, QuantisedWeight]) -> Shapes:
    """The names and shapes that the checkpoint had before it was quantised."""
    quantised = {f"{module}.{part}" for module, weight in weights.items() for part in weight.parts}
    plain = {name: shape for name, shape in shapes.items() if name not in quantised and not is_spare(name)}
    return {**plain, **{f"{module}.weight": weight.shape for module, weight in weights.items()}}
