"""The jobs `loaded/MODEL@nvfp4/decode`: `from_pretrained` on a random checkpoint of a model too large for bf16."""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from hub_upload.export import write_json
from hub_upload.quantize import declare
from modeling.loading.files import INDEX
from modeling.loading.quantised.tensors import TYPES
from modeling.ops.linear.formats import FLOAT4_MAGNITUDES, FLOAT8, NVFP4

from . import work
from .batching import Figures
from .models import outline
from .quantised import left_out, projections

_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
_RANDOM_SCALES = (0x70, 0x7F)  # the FP8 codes of 128 to 448, where a rounded matrix has most of its block scales


def _random_nvfp4(shapes: dict[str, torch.Size], std: float) -> Iterator[tuple[str, Tensor]]:
    """Each matrix is a piece of one pool, since drawing every byte anew would take minutes."""
    most = max(map(math.prod, shapes.values()))
    codes = torch.randint(256, (most,), dtype=torch.uint8)
    blocks = torch.randint(*_RANDOM_SCALES, (most // 8,), dtype=torch.uint8).view(FLOAT8)
    spread = torch.tensor(FLOAT4_MAGNITUDES).square().mean().sqrt() * blocks.float().square().mean().sqrt()

    def piece(pool: Tensor, rows: int, columns: int) -> Tensor:
        start = int(torch.randint(len(pool) - rows * columns, ()))
        return pool[start : start + rows * columns].view(rows, columns)

    for path, (rows, columns) in shapes.items():
        parts = piece(codes, rows, columns // 2), piece(blocks, rows, columns // NVFP4.block[1]), std / spread
        yield from ((f"{path}.{part}", tensor) for part, tensor in zip(NVFP4.parts, parts))


def _write_shard(tensors: dict[str, Tensor], descriptor: int) -> None:
    """The safetensors library would refuse pieces of one pool, and would copy each byte twice more."""
    header, end = dict[str, object](__metadata__={"format": "pt"}), 0
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so that each is aligned
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(tensor.flatten().view(torch.uint8).numpy())


def _write_shards(shards: list[dict[str, Tensor]], folder: Path, files: ExitStack) -> int:
    """The folder gets links to files in memory, which need no disk and vanish even if the job is killed."""
    homes, descriptors = dict[str, str](), list[int]()
    for number, shard in enumerate(shards):
        descriptors.append(os.memfd_create(name := f"model-{number:05}.safetensors"))
        files.callback(os.close, descriptors[-1])
        (folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{descriptors[-1]}")
        homes.update(dict.fromkeys(shard, name))
    with ThreadPoolExecutor() as pool:
        list(pool.map(_write_shard, shards, descriptors))
    size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": homes})
    return size


@contextmanager
def random_checkpoint(name: str) -> Iterator[tuple[Path, int]]:
    """The shape `name` in the NVFP4 layout of `hybridlm quantize`: its folder, and the bytes of its tensors."""
    torch.manual_seed(0)
    model = outline(name)
    shapes = {path: model.get_submodule(path).weight.shape for path in projections(model, "nvfp4")}
    left = left_out(model, "nvfp4")
    for path in shapes:
        model.get_submodule(path).weight = nn.Parameter(torch.empty(1, 1, dtype=torch.bfloat16, device="meta"))
    model.to_empty(device="cpu")
    with torch.no_grad():
        for module in reversed(list(model.modules())):  # a layer's rule overrides those of its parts
            model.initialise_module(module)
    absent = {*model.all_tied_weights_keys, *(f"{path}.weight" for path in shapes)}
    plain = {key: tensor for key, tensor in model.state_dict().items() if key not in absent}
    by_layer = groupby(_random_nvfp4(shapes, model.config.initializer_range), lambda item: item[0].split(".")[:3])
    with ExitStack() as files:
        folder = Path(files.enter_context(tempfile.TemporaryDirectory()))
        size = _write_shards([plain, *(dict(tensors) for _, tensors in by_layer)], folder, files)
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        declare(folder, NVFP4, left, model)
        yield folder, size


class Loaded(NamedTuple):
    model: PreTrainedModel
    packed_bytes: int
    seconds: float


def build(name: str, device: str) -> Loaded:
    with random_checkpoint(name) as (folder, size):
        start = time.perf_counter()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
        seconds = time.perf_counter() - start
    model.generation_config.eos_token_id = None
    return Loaded(model, size, seconds)


def decode(loaded: Loaded, warming: bool) -> Figures:
    """The peak is all that torch has reserved on the card at any time, so loading and the graphs count."""
    figures = work.decode(loaded.model, warming)
    figures.pop("cache_bytes", None)  # there is no share of the limit to work out from it
    sizes = {"packed_gib": loaded.packed_bytes / work.GIB, "peak_gib": torch.cuda.max_memory_reserved() / work.GIB}
    return {**figures, "load_seconds": loaded.seconds, **sizes}


WORK = {"decode": decode}
