"""A checkpoint's tensors for which the model has no place, such as a vision tower. Every save writes them again."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightTransform

from ..compat.loader import may_be_skipped
from .files import Shapes, stored_where
from .names import checkpoint_shapes, renamer
from .quantised.tensors import is_spare
from .spellings import Spellings
from .tensors import quantised_module

_EXPERTS = re.compile(r"(.+\.experts)\.(\d)?")


class UnusedTensors(dict[str, Tensor]):
    """Tensors in host memory, by their stored names. None is changed in place, so copies of a model share them."""

    def __deepcopy__(self, memo: object) -> "UnusedTensors":
        return UnusedTensors(self)

    def read(
        self, state_dict: dict[str, Tensor] | None, files: list[str], wanted: Callable[[str], bool], copy: bool = True
    ) -> None:
        """Without `copy` the tensors stay memory-mapped, which outlasts a file's removal but not a write into it."""
        with torch.device("cpu"), torch.inference_mode(False):
            found = {name: t.detach().to("cpu", copy=copy) for name, t in stored_where(state_dict, files, wanted)}
        layouts = set(filter(None, map(_expert_layout, found)))
        for name in list(self):
            if (layout := _expert_layout(name)) and (layout[0], not layout[1]) in layouts:
                del self[name]
        self.update(found)


def _expert_layout(name: str) -> tuple[str, bool] | None:
    """The path of an expert tensor's layer, and whether it is stacked. One layout replaces the other."""
    match = _EXPERTS.match(name)
    return (match[1], match[2] is None) if match else None


def unused_test(model: PreTrainedModel, rules: Iterable[WeightTransform]) -> Callable[[str], bool]:
    """Tells by our spelling of a stored name whether no process has a place for that tensor."""
    prefix, rename, declared = f"{model.base_model_prefix}.", renamer(rules), model.base_model.unused_tensors()
    places = {name.removeprefix(prefix) for name in (*checkpoint_shapes(model), *model.state_dict())}
    modules = {name.rpartition(".")[0] for name in places}
    modules.update(path.removeprefix(prefix) for path, _ in model.named_modules() if path)

    def is_unused(stored: str) -> bool:
        short = (name := rename(stored)).removeprefix(prefix)
        if short in places or (short.rpartition(".")[0] if is_spare(short) else quantised_module(short)) in modules:
            return False
        if model.config.tie_word_embeddings and f".{name}".endswith(".lm_head.weight"):
            return False  # it repeats the embedding, and would be stale after training
        return any(re.search(pattern, name) for pattern in declared) or not may_be_skipped(model, name)

    return is_unused


def used_names(model: PreTrainedModel, shapes: Shapes) -> set[str]:
    """The stored tensors that the model reads."""
    is_unused = unused_test(model, get_model_conversion_mapping(model))
    return {source.name for name, source in Spellings(model).sources(shapes).items() if not is_unused(name)}


@contextmanager
def as_buffers(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Puts the tensors into the model's state dict, for a writer that follows each name to a module."""
    with ExitStack() as undo:
        for name, tensor in tensors.items():
            (*parents, leaf), owner = name.split("."), model
            for parent in parents:
                if parent not in dict(owner.named_children()):
                    owner.add_module(parent, nn.Module())
                    undo.callback(delattr, owner, parent)
                owner = owner.get_submodule(parent)
            if not hasattr(owner, leaf):
                owner.register_buffer(leaf, tensor)
                undo.callback(delattr, owner, leaf)
        yield
