"""`hybridlm quantize`: an export whose projections and experts are in FP8 or NVFP4, in layouts that vLLM reads too."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from modeling.loading.files import CheckpointError, Shapes, listed, read_json
from modeling.loading.quantised.rounding import to_fp8_by_row, to_nvfp4
from modeling.loading.writing import MODELOPT_FILE
from modeling.ops.linear.dequantise import dequantise
from modeling.ops.linear.formats import FP8_BY_CHANNEL, NVFP4, Format
from modeling.ops.linear.weight import Weight

from .checkpoint import CONFIG, Settings
from .export import write_code, write_documents, write_settings
from .fetch import fetched
from .shards import write_shards
from .staging import staged
from .weights import StoredWeights, Weights
from .writing import write_json

FORMATS = {"fp8": FP8_BY_CHANNEL, "nvfp4": NVFP4}
_AT_ONCE = 2**20  # values that are rounded together
# These yield time steps and decays, whose errors compound over every later token. Decoding reads kv_b_proj itself.
_SENSITIVE = ("dt_proj", "x_proj", "bcdt_proj", "f_a_proj", "f_b_proj", "b_proj", "kv_b_proj")
_JAMBA_MAMBA = ".mamba."  # vLLM reads those projections only unquantised
# An engine joins such neighbours into one matrix, which in NVFP4 has one global scale.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"))
_RUINED = 1 / 3  # rounding leaves no ordinary row with such an error


@dataclass
class Report:
    """error, size: the sums of squares of the quantised weights' changes, and of those weights.

    worst: the largest error of a row, and where that is. ruined: how many rows of each weight are beyond `_RUINED`.
    """

    destination: Path
    form: Format
    too_narrow: list[str]
    bytes_before: int = 0
    bytes_after: int = 0
    weights: int = 0
    error: float = 0.0
    size: float = 0.0
    worst: tuple[float, str] = (-1.0, "")
    ruined: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, first_row: int, values: Tensor, restored: Tensor) -> None:
        """A row's own error leaves out its largest value, since an outlier would hide what happened to the rest."""
        errors, sizes = (restored - values).double().square_(), values.double().square_()
        self.error, self.size = self.error + float(errors.sum()), self.size + float(sizes.sum())
        largest = sizes.argmax(1, keepdim=True)
        errors, sizes = (squares.scatter_(1, largest, 0).sum(1) for squares in (errors, sizes))
        rows = (errors / sizes).nan_to_num_(0).sqrt_()
        self.worst = max(self.worst, (float(rows.max()), f"row {first_row + int(rows.argmax())} of {name}"))
        self.ruined += Counter({name: int((rows > _RUINED).sum())})

    def __str__(self) -> str:
        overall = math.sqrt(self.error / self.size) if self.size else 0.0
        before, after = (tqdm.format_sizeof(size, "B") for size in (self.bytes_before, self.bytes_after))
        lines = [
            f"wrote {self.destination}, with {self.weights:,} weights in {self.form.name}",
            f"size: {after}, which is {self.bytes_after / self.bytes_before:.0%} of {before}",
            f"relative error: {overall:.2%} over those weights, at most {self.worst[0]:.2%} in {self.worst[1]}",
        ]
        if self.ruined:
            lines.append(
                f"warning: {self.ruined.total():,} row(s) are off by over {_RUINED:.0%}, in {listed(self.ruined)}. "
                "Such a matrix has outliers. Compare the losses of `hybridlm verify` before you use this copy."
            )
        if self.too_narrow:
            lines.append(f"left, as an input width is no multiple of {self.form.block[1]}: {listed(self.too_narrow)}")
        return "\n".join(lines)


def choose(model: PreTrainedModel, form: Format) -> tuple[list[str], list[str]]:
    """The weights to quantise, and those that the format does not divide. A layer's experts are all in one list."""
    inner, layers = set(model.base_model.modules()), defaultdict(list)
    for path, module in model.named_modules():
        kept = module not in inner or path.rpartition(".")[2] in _SENSITIVE or _JAMBA_MAMBA in path
        if isinstance(module, nn.Linear) and not kept:
            layers[re.sub(r"(?<=\.experts)\.\d+\..*", "", path)].append((f"{path}.weight", module.in_features))
    chosen, too_narrow = list[str](), list[str]()
    for weights in layers.values():
        fits = all(width % (form.block[1] or 1) == 0 for _, width in weights)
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


def _checked(name: str, tensor: Tensor) -> Tensor:
    """Raises for NaN or infinity, and for a value that float32 cannot hold."""
    pieces = tensor.flatten().split(_AT_ONCE) if tensor.is_floating_point() else ()
    if not all(piece.float().isfinite().all() for piece in pieces):
        raise CheckpointError(
            f"{name} holds NaN or infinity, so the model is not quantised. Use an earlier checkpoint."
        )
    return tensor


def _quantised(name: str, weight: Tensor, rounded: Callable[[Tensor], Weight], report: Report) -> dict[str, Tensor]:
    pieces, step = [], max(1, _AT_ONCE // weight.shape[1])
    for first in range(0, len(weight), step):
        values = weight[first : first + step].float()
        piece = rounded(values)
        report.add(name, first, values, dequantise(piece, torch.float32))
        pieces.append(piece.named_tensors())
    report.weights += 1
    parts = {name.removesuffix("weight") + part: [piece[part] for piece in pieces] for part in pieces[0]}
    return {part: torch.cat(each) if each[0].ndim else each[0] for part, each in parts.items()}


def _converted(weights: Weights, chosen: set[str], report: Report) -> Iterator[dict[str, Tensor]]:
    largest: dict[str, float] = {}

    def rounding(name: str, weight: Tensor) -> Callable[[Tensor], Weight]:
        if report.form is not NVFP4:  # transformers 5.17 computes in the scales' type, so bfloat16 keeps its own
            return partial(
                to_fp8_by_row, scale_type=torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
            )
        if name not in largest:
            group = _neighbours(name, chosen)
            members = (weight if other == name else _checked(other, weights[other]) for other in group)
            largest.update(dict.fromkeys(group, max(abs(float(end)) for each in members for end in each.aminmax())))
        return partial(to_nvfp4, largest=largest[name])

    total = sum(map(math.prod, weights.shapes.values()))
    with tqdm(total=total, unit=" weights", unit_scale=True, desc="quantize") as progress:
        for name in weights.shapes:
            tensor = _checked(name, weights[name])
            report.bytes_before += tensor.nbytes
            yield _quantised(name, tensor, rounding(name, tensor), report) if name in chosen else {name: tensor}
            progress.update(tensor.numel())


def _in_compressed_tensors(left: list[str], model: PreTrainedModel) -> Settings:
    """FP8 with a scale for each row. Activations get one for each token, which needs no calibration data.

    The patterns cover the paths that other code gives the modules that are left. It would expect scales for them.
    """
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": "channel", "dynamic": False},
        "input_activations": {**fp8, "strategy": "token", "dynamic": True},
    }
    modules, listed_as_left = dict(model.named_modules()), set(left)
    quantised = (
        path for path, module in modules.items() if isinstance(module, nn.Linear) and path not in listed_as_left
    )
    endings = {path.rpartition(".")[2] for path in left if path in modules}
    endings.difference_update(path.rpartition(".")[2] for path in quantised)
    patterns = [f"{ending}$" for ending in sorted(endings)]
    patterns += [rf"{re.escape(part)}(\.|$)" for part in model.config.unused_parts()]
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [*left, *(rf"re:(.*\.)?{pattern}" for pattern in patterns)],
    }


def declare(target: Path, form: Format, left: list[str], model: PreTrainedModel) -> None:
    """`model` may be on the meta device. `left` are the paths of the matrices that are not quantised."""
    if form is NVFP4:
        shared = {"quant_algo": "W4A16_NVFP4", "group_size": form.block[1]}
        declared: Settings = {"quant_method": "modelopt", **shared, "ignore": left}
        beside = {**shared, "kv_cache_quant_algo": None, "exclude_modules": left}
        write_json(target / MODELOPT_FILE, {"quantization": beside})
    else:
        declared = _in_compressed_tensors(left, model)
    settings = read_json(target / CONFIG)
    nested = None if "quantization_config" in getattr(model.config, "on_top", ()) else settings.get("text_config")
    (nested if isinstance(nested, dict) else settings)["quantization_config"] = declared
    write_json(target / CONFIG, settings)


def quantize(
    source: str,
    destination: Path,
    format_name: str,
    *,
    revision: str | None = None,
    force: bool = False,
    base: str | None = None,
) -> Report:
    checkpoint, _, merge = found = fetched(source, destination, revision, False, force, base)
    weights = merge or StoredWeights(checkpoint, "Start from the full weights, or save `model.dequantize()`.")
    form, model = FORMATS[format_name], checkpoint.empty_model(stack_experts=False)
    chosen, too_narrow = choose(model, form)
    if not chosen:
        raise CheckpointError(f"No input width in {source} is a multiple of {form.block[1]}. Use --format fp8.")
    report = Report(destination, form, too_narrow)
    with staged(destination, force) as target:
        write_settings(checkpoint, target, None)
        write_code(checkpoint.code(), target)
        report.bytes_after = write_shards(_converted(weights, set(chosen), report), target)
        declare(target, form, unquantised(weights.shapes, chosen), model)
        write_documents(found, target, destination, None)
    return report
