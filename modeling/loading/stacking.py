"""Changes a loaded model's experts between the stacked form and separate modules."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from ..compat.loader import also_reverse_on_save
from ..compat.torch_modules import hooked
from ..layers.experts import ExpertList, Experts
from ..layers.quantised_experts import QuantisedExperts
from .names import stacks_experts

STACKED = (Experts, QuantisedExperts)


def paths_of(model: nn.Module, kinds: type | tuple[type, ...]) -> list[str]:
    """Returns paths and no modules, so that each module is freed once it is replaced."""
    return [path for path, module in model.named_modules() if isinstance(module, kinds)]


def stack_quantised(model: nn.Module) -> None:
    """Stacks the quantised experts of every layer that allows it. It holds a second copy of one layer at a time."""
    for path in paths_of(model, ExpertList):
        if _stack_as(QuantisedExperts, model, path):
            _release_free_memory()


def _release_free_memory() -> None:
    """No stack fits into the blocks that small tensors leave, so the allocators would keep a second model's worth."""
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _stack_as(kind: type[Experts | QuantisedExperts], model: nn.Module, path: str) -> bool:
    experts = model.get_submodule(path)
    if not isinstance(experts, ExpertList) or experts.stays_separate or not (stacked := kind.of(experts)):
        return False
    model.set_submodule(path, stacked)
    return True


def stack(model: PreTrainedModel, path: str) -> bool:
    """Stacks one layer's separate experts, quantised or not. Returns whether that is possible."""
    if _stack_as(QuantisedExperts, model, path):
        return True
    if not _stack_as(Experts, model, path):
        return False
    also_reverse_on_save(model, filter(stacks_experts, get_model_conversion_mapping(model)))
    return True


def separate(model: nn.Module, path: str) -> bool:
    """Makes each of a layer's stacked experts a module. Returns False if they are adapted, hooked or sharded."""
    experts = model.get_submodule(path)
    if type(experts) not in STACKED or hooked(experts) or path.endswith(".base_layer"):
        return False
    if not all(type(weight) is nn.Parameter for weight in experts.parameters()):
        return False
    model.set_submodule(path, experts.separate())  # type: ignore[operator]
    return True


@contextmanager
def separately(model: PreTrainedModel) -> Iterator[None]:
    """Makes quantised experts separate modules, to be dequantised. Those under an adapter are stacked again after."""
    paths = paths_of(model, QuantisedExperts)
    for path in paths:
        model.set_submodule(path, model.get_submodule(path).separate())
    try:
        yield
    finally:
        for path in paths:
            if path.endswith(".base_layer"):
                stack(model, path)
