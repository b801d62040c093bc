"""Quantises a built model in place, gives it an adapter, or writes a random NVFP4 checkpoint of a published shape.

python -m benchmarks.quantised Nemotron-3-Super-120B-A12B /dev/shm/super
"""

import argparse
import math
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from hub_upload.quantize import choose, declare
from hub_upload.shards import write_shards
from modeling.compat.bitsandbytes import keep_exact_on_cpus
from modeling.layers.experts import ExpertList, Experts
from modeling.layers.quantised import QuantisedLinear
from modeling.loading.quant_rounding import to_fp8, to_nvfp4
from modeling.loading.quantised import unstack_experts
from modeling.ops.linear.formats import FLOAT4_MAGNITUDES, FLOAT8, FP8, INT4, NVFP4, Quantised

from .models import config_keys

RANK = 16
_INT4_GROUPS = (128, 64, 32, 16)  # a matrix gets the largest that divides its inputs
_RANDOM_SCALES = (0x70, 0x7F)  # the FP8 codes of 128 to 448, where a rounded matrix has most of its block scales


def _to_int4(values: Tensor, dtype: torch.dtype) -> Quantised:
    groups = values.unflatten(1, (-1, next(size for size in _INT4_GROUPS if values.shape[1] % size == 0)))
    scales = (groups.abs().amax(-1) / 7.5).to(dtype).clamp(min=torch.finfo(dtype).tiny)
    codes = (groups / scales[..., None]).round_().add_(8).clamp_(0, 15).to(torch.uint8)
    low, high = codes.view(len(values), -1, 2).unbind(2)
    return Quantised(INT4, (low | high << 4).view(torch.int32), scales)


def _rounded(name: str, linear: nn.Linear) -> nn.Module:
    values = linear.weight.float()
    if name == "int4":
        weight = _to_int4(values, linear.weight.dtype)
    else:
        weight = {"fp8": to_fp8, "nvfp4": to_nvfp4}[name](values, float(values.abs().max()))
    return QuantisedLinear(linear, weight.form, weight.named_tensors())


def _in_nf4(linear: nn.Linear) -> nn.Module:
    """With double quantisation, as QLoRA has it."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    options = {"compress_statistics": True, "quant_type": "nf4"}
    layer = Linear4bit(linear.in_features, linear.out_features, False, linear.weight.dtype, device="meta", **options)
    layer.weight = Params4bit(linear.weight.data, requires_grad=False, module=layer, **options).to(linear.weight.device)
    layer.bias = linear.bias
    return layer


CONVERTERS = {**{name: partial(_rounded, name) for name in ("fp8", "nvfp4", "int4")}, "nf4": _in_nf4}


def _separate(stack: Experts) -> ExpertList:
    """The weights are views of the stack, which is freed with the last of them."""
    experts = stack.separate()
    for name, stacked, where in stack.slices():
        experts.get_submodule(name.removesuffix(".weight")).weight = nn.Parameter(getattr(stack, stacked).data[where])
    return experts.train(stack.training)


@torch.no_grad()
def quantise(model: PreTrainedModel, format: str) -> PreTrainedModel:
    """Replaces the projections that `hybridlm quantize` would, one at a time. Call it before the model's first use."""
    if format not in CONVERTERS:
        raise ValueError(f"{format!r} is not one of {', '.join(CONVERTERS)}.")
    for path in [path for path, module in model.named_modules() if isinstance(module, Experts)]:
        model.set_submodule(path, _separate(model.get_submodule(path)))
    for name in choose(model, FP8 if format == "fp8" else NVFP4)[0]:
        path = name.removesuffix(".weight")
        model.set_submodule(path, CONVERTERS[format](model.get_submodule(path)).train(model.training))
    if format == "nf4":
        model.is_loaded_in_4bit = True  # PEFT chooses its layers by this
        keep_exact_on_cpus(model)
    return model


def adapt(model: PreTrainedModel, experts: bool = True) -> PreTrainedModel:
    """Adds LoRA to every projection but the head, in place. B is random and small, as after some training."""
    from peft import LoraConfig

    inner, stacks, projections = set(model.base_model.modules()), set(), set()
    for path, module in model.named_modules():
        routed = ".experts." in f"{path}."
        if isinstance(module, Experts) and experts:
            stacks.update(f"experts.{name}" for name, _ in module.named_parameters())
        elif isinstance(module, nn.Linear) and module in inner and (experts or not routed):
            projections.add(path.rpartition(".")[2])
    pattern = rf"{'' if experts else r'(?!.*[.]experts[.])'}.*\.({'|'.join(sorted(projections))})"
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=pattern, target_parameters=sorted(stacks) or None)
    model.add_adapter(config)
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            nn.init.normal_(weight, std=0.01)
    return model.train(model.training)


def _random_nvfp4(shapes: dict[str, torch.Size], std: float) -> Iterator[dict[str, Tensor]]:
    """Each matrix is a piece of one pool, since drawing every byte anew would take minutes."""
    most = max(map(math.prod, shapes.values()))
    codes = torch.randint(256, (most,), dtype=torch.uint8)
    blocks = torch.randint(*_RANDOM_SCALES, (most // 8,), dtype=torch.uint8).view(FLOAT8)
    spread = torch.tensor(FLOAT4_MAGNITUDES).square().mean().sqrt() * blocks.float().square().mean().sqrt()

    def piece(pool: Tensor, rows: int, columns: int) -> Tensor:
        start = int(torch.randint(len(pool) - rows * columns, ()))
        return pool[start : start + rows * columns].view(rows, columns).clone()

    for path, (rows, columns) in shapes.items():
        parts = piece(codes, rows, columns // 2), piece(blocks, rows, columns // NVFP4.block[1]), std / spread
        yield {f"{path}.{part}": tensor for part, tensor in zip(NVFP4.parts, parts)}


def write_nvfp4(name: str, folder: Path) -> int:
    """Writes the shape `name` as `hybridlm quantize` would, with random codes. Returns the bytes of its tensors.

    It holds the weights that stay unquantised, and one shard.
    """
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_keys(name)), dtype=torch.bfloat16)
    unstack_experts(model)
    shapes = {key.removesuffix(".weight"): model.get_parameter(key).shape for key in choose(model, NVFP4)[0]}
    for path in shapes:
        model.get_submodule(path).weight = nn.Parameter(torch.empty(1, 1, dtype=torch.bfloat16, device="meta"))
    size = sum(tensor.nbytes for tensor in model.state_dict().values()) + sum(map(math.prod, shapes.values())) * 9 // 16
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Name a new folder.")
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(f"{name} needs {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free. Try /dev/shm.")
    model.to_empty(device="cpu")
    with torch.no_grad():
        for module in reversed(list(model.modules())):  # a layer's rule overrides those of its parts
            model.initialise_module(module)
    absent = {*model.all_tied_weights_keys, *(f"{path}.weight" for path in shapes)}
    plain = {key: tensor for key, tensor in model.state_dict().items() if key not in absent}
    rounded = _random_nvfp4(shapes, model.config.initializer_range)
    written = write_shards(chain(({key: tensor} for key, tensor in plain.items()), rounded), folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.eos_token_id = None
    model.generation_config.save_pretrained(folder)
    matrices = (key for key, tensor in plain.items() if tensor.ndim == 2 and key.endswith(".weight"))
    declare(folder, NVFP4, sorted({"lm_head", *(key.removesuffix(".weight") for key in matrices)}))
    return written


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes a published shape in NVFP4, with random codes.")
    parser.add_argument("name", help="a key of shapes.json; NAME:12 keeps its first 12 layers")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print(f"wrote {write_nvfp4(arguments.name, arguments.folder) / 1e9:.1f} GB")
