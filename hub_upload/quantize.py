"""`hybridlm quantize`: an export whose projections and experts are in FP8 or NVFP4, in layouts that vLLM reads too."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from modeling.loading.files import CheckpointError, Shapes, listed, read_json
from modeling.loading.quantised.modules import MODELOPT_FILE, unstack_experts
from modeling.loading.quantised.rounding import to_fp8, to_nvfp4
from modeling.loading.spellings import Spellings
from modeling.loading.tensors import quantised_module
from modeling.ops.linear.dequantise import dequantise
from modeling.ops.linear.formats import FP8, NVFP4, Format

from . import documents
from .checkpoint import CONFIG, Checkpoint, Settings
from .export import fetched, hub_id, write_card, write_code, write_json, write_settings
from .shards import write_shards
from .staging import staged

FORMATS = {"fp8": FP8, "nvfp4": NVFP4}
_ROUNDINGS = {FP8: to_fp8, NVFP4: to_nvfp4}
_AT_ONCE = 2**20  # values that are rounded together
# These yield time steps and decays, whose errors compound over every later token. Decoding reads kv_b_proj itself.
_SENSITIVE = ("dt_proj", "x_proj", "bcdt_proj", "f_a_proj", "f_b_proj", "b_proj", "kv_b_proj")
_JAMBA_MAMBA = ".mamba."  # vLLM reads those projections only unquantised
# An engine joins such neighbours into one matrix, which has one scale.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"))


@dataclass
class Report:
    """errors: each quantised weight's sums of squares, of its error and of itself."""

    destination: Path
    form: Format
    too_narrow: list[str]
    bytes_before: int = 0
    bytes_after: int = 0
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __str__(self) -> str:
        def relative(error: float, size: float) -> float:
            return math.sqrt(error / size) if size else 0.0

        overall = relative(*map(sum, zip(*self.errors.values())))
        worst = max(self.errors, key=lambda name: relative(*self.errors[name]))
        before, after = (tqdm.format_sizeof(size, "B") for size in (self.bytes_before, self.bytes_after))
        lines = [
            f"wrote {self.destination}, with {len(self.errors):,} weights in {self.form.name}",
            f"size: {after}, which is {self.bytes_after / self.bytes_before:.0%} of {before}",
            f"relative error: {overall:.2%} over those weights, at most {relative(*self.errors[worst]):.2%} in {worst}",
        ]
        if self.too_narrow:
            lines.append(f"left, as an input width is no multiple of {self.form.block[1]}: {listed(self.too_narrow)}")
        return "\n".join(lines)


class Weights:
    """A checkpoint's tensors under the hub's names, each read from its file when it is asked for."""

    def __init__(self, model: PreTrainedModel, files: list[safe_open], shapes: Shapes) -> None:
        self._homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self._sources = Spellings(model).sources(shapes, in_memory=True)
        self.shapes = {name: source.shape(shapes) for name, source in self._sources.items()}

    def __getitem__(self, name: str) -> Tensor:
        source = self._sources[name]
        return source.read(self._homes[source.name]).contiguous()


def choose(model: PreTrainedModel, form: Format) -> tuple[list[str], list[str]]:
    """The weights to quantise, and those that the format does not divide. A layer's experts are all in one list."""
    inner, layers = set(model.base_model.modules()), defaultdict(list)
    for path, module in model.named_modules():
        kept = module not in inner or path.rpartition(".")[2] in _SENSITIVE or _JAMBA_MAMBA in path
        if isinstance(module, nn.Linear) and not kept:
            layers[re.sub(r"(?<=\.experts)\.\d+\..*", "", path)].append((f"{path}.weight", module.in_features))
    chosen, too_narrow = list[str](), list[str]()
    for weights in layers.values():
        fits = all(width % form.block[1] == 0 for _, width in weights)
        (chosen if fits else too_narrow).extend(name for name, _ in weights)
    return chosen, too_narrow


def unquantised(shapes: Shapes, chosen: list[str]) -> list[str]:
    """The paths of the head and of the other matrices that are not chosen, which a `quantization_config` lists."""
    matrices = {name for name, shape in shapes.items() if len(shape) == 2 and name.endswith(".weight")}
    return sorted({"lm_head", *(name.removesuffix(".weight") for name in matrices - set(chosen))})


def _neighbours(name: str, chosen: set[str]) -> list[str]:
    """The weights that share their scale with this one, itself included."""
    parent, projection, _ = name.rsplit(".", 2)
    joined = next((group for group in _JOINED if projection in group), (projection,))
    return [other for member in joined if (other := f"{parent}.{member}.weight") in chosen]


def _largest(name: str, weight: Tensor) -> float:
    low, high = map(float, torch.aminmax(weight))
    if not math.isfinite(low + high):
        raise CheckpointError(f"{name} holds NaN or infinity, so it cannot be quantised. Use an earlier checkpoint.")
    return max(-low, high)


def _quantised(name: str, weight: Tensor, largest: float, report: Report) -> dict[str, Tensor]:
    pieces, error, size = [], 0.0, 0.0
    for rows in weight.split(max(1, _AT_ONCE // weight.shape[1])):
        values = rows.float()
        pieces.append(_ROUNDINGS[report.form](values, largest))
        error += float(dequantise(pieces[-1], torch.float32).sub_(values).square_().sum())
        size += float(values.square().sum())
    report.errors[name] = error, size
    module, named = name.removesuffix("weight"), [piece.named_tensors() for piece in pieces]
    parts = {part: [tensors[part] for tensors in named] for part in named[0]}
    return {module + part: torch.cat(each) if each[0].ndim else each[0] for part, each in parts.items()}


def _converted(weights: Weights, chosen: set[str], report: Report) -> Iterator[dict[str, Tensor]]:
    largest: dict[str, float] = {}
    total = sum(map(math.prod, weights.shapes.values()))
    with tqdm(total=total, unit=" weights", unit_scale=True, desc="quantize") as progress:
        for name in weights.shapes:
            tensor = weights[name]
            report.bytes_before += tensor.nbytes
            if name in chosen and name not in largest:
                group = _neighbours(name, chosen)
                most = max(_largest(other, tensor if other == name else weights[other]) for other in group)
                largest.update(dict.fromkeys(group, most))
            yield _quantised(name, tensor, largest[name], report) if name in chosen else {name: tensor}
            progress.update(tensor.numel())


def declare(target: Path, form: Format, left: list[str]) -> None:
    """Neither layout has scales for activations, which would take calibration data."""
    declared: Settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": left}
    if form is NVFP4:
        shared = {"quant_algo": "W4A16_NVFP4", "group_size": form.block[1]}
        declared = {"quant_method": "modelopt", **shared, "ignore": left}
        beside = {**shared, "kv_cache_quant_algo": None, "exclude_modules": left}
        write_json(target / MODELOPT_FILE, {"quantization": beside})
    settings = read_json(target / CONFIG)
    nested = settings.get("text_config")
    (nested if isinstance(nested, dict) else settings)["quantization_config"] = declared
    write_json(target / CONFIG, settings)


def _refuse_quantised(checkpoint: Checkpoint, shapes: Shapes) -> None:
    declared = getattr(checkpoint.config, "quantization_config", None) or (checkpoint.folder / MODELOPT_FILE).exists()
    if declared or any(map(quantised_module, shapes)):
        raise CheckpointError(
            f"{checkpoint.folder} is quantised already. Start from the full weights, or save `model.dequantize()`."
        )


def quantize(
    source: str, destination: Path, format_name: str, *, revision: str | None = None, force: bool = False
) -> Report:
    origin, checkpoint = hub_id(source), fetched(source, destination, revision, False, force)
    files, shapes = checkpoint.checked_weights()
    _refuse_quantised(checkpoint, shapes)
    form, model = FORMATS[format_name], checkpoint.empty_model()
    unstack_experts(model)
    chosen, too_narrow = choose(model, form)
    if not chosen:
        raise CheckpointError(f"No input width in {source} is a multiple of {form.block[1]}. Use --format fp8.")
    report = Report(destination, form, too_narrow)
    with staged(destination, force) as target, ExitStack() as opened:
        write_settings(checkpoint, target, None)
        documents.copy_documents(checkpoint.folder, target)
        write_code(checkpoint.code(), target)
        # Pages that were read through a memory map would stay resident.
        readers = [opened.enter_context(safe_open(path, "pt", backend="pread")) for path in files]  # type: ignore[call-arg]
        weights = Weights(model, readers, shapes)
        report.bytes_after = write_shards(_converted(weights, set(chosen), report), target)
        declare(target, form, unquantised(weights.shapes, chosen))
        write_card(checkpoint.folder, target, destination, origin, None)
    return report
