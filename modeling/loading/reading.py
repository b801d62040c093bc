"""Reads a checkpoint so that loading holds little more than the weights."""

import math
import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from ..layers.experts import Experts
from .files import Shapes, Types
from .names import stacks_experts, without_idle_rules
from .quant_tensors import FULL_TYPES

_FIRST_EXPERT = re.compile(r"(.+\.experts)\.0\.")


@dataclass
class _Whole:
    """A tensor that is read when transformers asks for it."""

    file: Any
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.file.get_tensor(self.name)[index]


@dataclass
class _Stack:
    """Stands for a stacked parameter in a state dict, and fills it an expert at a time when transformers reads it."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: list[tuple[tuple[int, slice], Any]]

    def __getitem__(self, index: Any) -> Tensor:
        stack = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for where, piece in self.pieces:
            stack[where] = piece[...]
        return stack[index]


def read_weights(model: Any, state_dict: Any, files: list[str], shapes: Shapes, types: Types, load_config: Any) -> Any:
    """transformers maps the files, which is free for tensors that are used as stored and is left to it then.

    Where it stacks, casts or quantises them, the mapped pages would stay resident beside the result.
    """
    load_config = without_idle_rules(model, load_config)
    experts = next((module for module in model.modules() if isinstance(module, Experts)), None)
    on_disk = state_dict is None and all(str(file).endswith(".safetensors") for file in files)
    whole = load_config.device_mesh is None and not is_deepspeed_zero3_enabled()
    largest = max(shapes, key=lambda name: math.prod(shapes[name]), default="")
    cast = types.get(largest) in FULL_TYPES and FULL_TYPES[types[largest]] != load_config.dtype
    quantiser = load_config.hf_quantizer
    changed = (experts is not None or cast) if quantiser is None else not quantiser.pre_quantized
    with ExitStack() as opened:
        if changed and on_disk and whole:
            state_dict = {}
            for path in files:
                file = opened.enter_context(safe_open(path, framework="pt", backend="pread"))  # type: ignore[call-arg]
                state_dict.update({name: _Whole(file, name) for name in file.keys()})  # noqa: SIM118
            if experts is not None:
                _stack(state_dict, experts, shapes)
        result = PreTrainedModel._load_pretrained_model(model, state_dict, files or None, load_config)
    if experts is not None:  # save_pretrained reverses the rules that are listed here
        model._weight_conversions = [r for r in load_config.weight_mapping if r.was_used() or stacks_experts(r)]
    return result


def _stack(tensors: dict[str, Any], experts: Experts, shapes: Shapes) -> None:
    """All layers' experts are alike. A layer with a gap or a misshapen expert is left for transformers to report."""
    parameters = dict(experts.named_parameters())
    slices = [(name, stacked, where, parameters[stacked][where].shape) for name, stacked, where in experts.slices()]
    for path in {match[1] for match in map(_FIRST_EXPERT.match, tensors) if match}:
        if all(shapes.get(f"{path}.{name}") == shape for name, _, _, shape in slices):
            for name, stacked, where, _ in slices:
                like = parameters[stacked]
                stack = tensors.setdefault(f"{path}.{stacked}", _Stack(like.shape, like.dtype, []))
                stack.pieces.append((where, tensors.pop(f"{path}.{name}")))
