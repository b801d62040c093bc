"""Reads a checkpoint so that loading holds little more than the weights."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_utils import load_state_dict

from ..compat.loader import LoadConfig, LoadResult, read_with_transformers
from ..layers.experts import ExpertList, Experts
from .files import Shapes, Types
from .names import unstack_on_save, without_idle_rules
from .quantised.tensors import FULL_TYPES
from .spellings import Source

_FIRST_EXPERT = re.compile(r"(.+\.experts)\.0\.")


class Unread(Protocol):
    """A tensor that is read when transformers asks for it."""

    def __getitem__(self, index: EllipsisType) -> Tensor: ...


@dataclass
class _Stored:
    file: safe_open
    source: Source

    def __getitem__(self, index: EllipsisType) -> Tensor:
        return self.source.read(self.file)[index]


@dataclass
class _Stack:
    """Stands for a stacked parameter in a state dict, and fills it an expert at a time when transformers reads it."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: list[tuple[tuple[int, slice], Unread]]

    def __getitem__(self, index: EllipsisType) -> Tensor:
        stack = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for where, piece in self.pieces:
            stack[where] = piece[...]
        return stack[index]


def mapped_tensors(files: Iterable[str], load_config: LoadConfig) -> dict[str, Tensor]:
    options = {"weights_only": load_config.weights_only, "disable_mmap": load_config.disable_mmap}
    return {name: tensor for file in files for name, tensor in load_state_dict(file, **options).items()}


def read_weights(
    model: PreTrainedModel,
    state_dict: dict[str, Tensor] | None,
    files: list[str],
    sources: dict[str, Source],
    shapes: Shapes,
    types: Types,
    load_config: LoadConfig,
) -> LoadResult:
    """Reads the weights into the model, without holding a second copy of them.

    transformers memory-maps the files, which costs nothing for tensors that are used as stored. If it stacks, casts or
    quantises them, the mapped pages stay resident beside the result, so then we read each tensor with `pread`.
    """
    kinds = (module for module in model.modules() if isinstance(module, (Experts, ExpertList)))
    experts = any(not getattr(module, "stays_separate", False) for module in kinds)  # quantised ones are stacked later
    on_disk = state_dict is None and all(str(file).endswith(".safetensors") for file in files)
    whole = load_config.device_mesh is None and not is_deepspeed_zero3_enabled()
    largest = max(shapes, key=lambda name: math.prod(shapes[name]), default="")
    cast = types.get(largest) in FULL_TYPES and FULL_TYPES[types[largest]] != load_config.dtype
    quantiser = load_config.hf_quantizer
    changed = (experts or cast) if quantiser is None else not quantiser.pre_quantized
    if changed and on_disk and whole:
        homes: dict[str, safe_open] = {}
        for path in files:
            # The file closes with its last reference. Closing it while a thread reads would raise, hiding an interrupt.
            file = safe_open(path, framework="pt", backend="pread")  # type: ignore[call-arg]
            homes.update(dict.fromkeys(file.keys(), file))
        unread = {name: _Stored(homes[source.name], source) for name, source in sources.items()}
        return read_on_demand(model, unread, shapes, files, load_config)
    if any(source != Source(name) for name, source in sources.items()):
        stored = mapped_tensors(files, load_config) if state_dict is None else state_dict
        state_dict = {name: source.take(stored) for name, source in sources.items()}
    return _read(model, state_dict, files, load_config)


def read_on_demand(
    model: PreTrainedModel, tensors: Mapping[str, Unread], shapes: Shapes, files: list[str], load_config: LoadConfig
) -> LoadResult:
    """Reads each tensor when transformers asks for it, and each expert straight into its stack."""
    prefix, unread = f"{model.base_model_prefix}.", dict(tensors)
    experts = {
        path.removeprefix(prefix): module for path, module in model.named_modules() if isinstance(module, Experts)
    }
    stacks = _take_stacks(unread, experts, prefix, shapes)
    return _read(model, {**unread, **stacks}, files, load_config)


def _read(
    model: PreTrainedModel, tensors: Mapping[str, object] | None, files: list[str], load_config: LoadConfig
) -> LoadResult:
    load_config = without_idle_rules(model, load_config)
    result = read_with_transformers(model, tensors, files, load_config)
    if any(isinstance(module, Experts) for module in model.modules()):
        unstack_on_save(model, load_config)
    return result


def _take_stacks(
    tensors: dict[str, Unread], layers: dict[str, Experts], prefix: str, shapes: Shapes
) -> dict[str, _Stack]:
    """`layers` go by their paths without `prefix`. One with a gap or a misshapen expert is left for transformers."""
    stacks: dict[str, _Stack] = {}
    for path in {match[1] for match in map(_FIRST_EXPERT.match, tensors) if match}:
        if (experts := layers.get(path.removeprefix(prefix))) is None:
            continue
        parameters, slices = dict(experts.named_parameters()), list(experts.slices())
        first_expert = slices[: len(experts.names)]
        sizes = {(stacked, rows.start): parameters[stacked][0, rows].shape for _, stacked, (_, rows) in first_expert}
        if all(shapes.get(f"{path}.{name}") == sizes[stacked, rows.start] for name, stacked, (_, rows) in slices):
            for name, stacked, where in slices:
                like = parameters[stacked]
                stack = stacks.setdefault(f"{path}.{stacked}", _Stack(like.shape, like.dtype, []))
                stack.pieces.append((where, tensors.pop(f"{path}.{name}")))
    return stacks
