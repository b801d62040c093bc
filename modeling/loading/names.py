"""Converts between a checkpoint's tensors, one for each expert, and the model's stacked ones."""

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import Tensor, nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
)

from ..compat.loader import LoadConfig, reverse_on_save
from ..layers.experts import Experts, stacked_up_name
from .files import Shapes


class _Part(Chunk):
    """Splits a stack into views. transformers' Chunk would copy all the gate and up weights before saving."""

    def convert(
        self,
        tensors: dict[str, Tensor | list[Tensor]],
        source_patterns: list[str],
        target_patterns: list[str],
        **_: object,
    ) -> dict[str, Tensor]:
        (stack,) = tensors.values()
        stack = stack[0] if isinstance(stack, list) else stack
        return dict(zip(target_patterns, stack.chunk(len(target_patterns), self.dim)))


class _Join(Concatenate):
    @property
    def reverse_op(self) -> Chunk:
        return _Part(self.dim)


def without_idle_rules(model: nn.Module, load_config: LoadConfig) -> LoadConfig:
    """`load_config` without the stacking rules if the model's experts are separate."""
    if any(isinstance(module, Experts) for module in model.modules()):
        return load_config
    return replace(load_config, weight_mapping=[r for r in load_config.weight_mapping or () if not stacks_experts(r)])


def without_foreign_rules(model_type: str, load_config: LoadConfig) -> LoadConfig:
    """`load_config` without the renamings that are meant for transformers' own class of this model type.

    They reach our classes too once a tool has registered them again, as llmcompressor does for Nemotron-H.
    """
    rules = get_checkpoint_conversion_mapping(model_type) or ()
    foreign = [(rule.source_patterns, rule.target_patterns) for rule in rules if isinstance(rule, WeightRenaming)]
    kept = [r for r in load_config.weight_mapping or () if (r.source_patterns, r.target_patterns) not in foreign]
    return replace(load_config, weight_mapping=kept)


def stacks_experts(rule: WeightTransform) -> bool:
    return isinstance(rule, WeightConverter) and ".experts." in rule.target_patterns[0]


def unstack_on_save(model: nn.Module, load_config: LoadConfig) -> None:
    """Has a save reverse the rules that the load used, and those that stack experts even if it did not use them."""
    reverse_on_save(model, (rule for rule in load_config.weight_mapping if rule.was_used() or stacks_experts(rule)))


def stack_experts_on_load(model_class: type, path: str, names: tuple[str, ...]) -> None:
    """Has from_pretrained stack the experts at `path` in each layer, and save_pretrained take them apart again.

    The rules are filed under the inner model's class name, which is ours alone: under a name or model type that
    transformers also has, they would break its own class.
    """
    *ups, down = (f"{path}.*.{name}.weight" for name in names)
    joining = [_Join(dim=1)] if len(ups) > 1 else []
    rules = [
        WeightConverter(ups, f"{path}.{stacked_up_name(names)}", operations=[MergeModulelist(dim=0), *joining]),
        WeightConverter(down, f"{path}.down_proj", operations=[MergeModulelist(dim=0)]),
    ]
    register_checkpoint_conversion_mapping(model_class.__name__, rules, overwrite=True)


def renamer(rules: Iterable[WeightTransform]) -> Callable[[str], str]:
    """Applies the renamings among a load's rules. It works on copies, since a rule remembers that it was used."""
    renamings = [copy.deepcopy(rule) for rule in rules if isinstance(rule, WeightRenaming)]

    def rename(name: str) -> str:
        for rule in renamings:
            name = rule.rename_source_key(name)[0]
        return name

    return rename


def checkpoint_shapes(model: nn.Module) -> Shapes:
    """The name and shape of each tensor in the model's checkpoint. A tied head is left out."""
    tied = getattr(model, "all_tied_weights_keys", {})
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            stacks = {name: shapes.pop(f"{path}.{name}") for name in (module.up_name, "down_proj")}
            for name, stacked, (_, rows) in module.slices():
                _, height, width = stacks[stacked]
                shapes[f"{path}.{name}"] = (len(range(height)[rows]), width)
    return shapes


def adopt_shapes(model: nn.Module, shapes: Shapes) -> None:
    """Lets modules whose tensors are published in several shapes take on a checkpoint's."""
    by_layer = {name.partition("layers.")[2]: shape for name, shape in shapes.items()}  # whatever the prefix
    for path, module in model.named_modules():
        if callable(adopt_shape := getattr(module, "adopt_shape", None)):
            for name, _ in list(module.named_parameters(recurse=False)):
                if shape := by_layer.get(f"{path}.{name}".partition("layers.")[2]):
                    adopt_shape(name, shape)


def auto_classes_of(architectures: object) -> set[str]:
    """The Auto classes for a config's `architectures`, by the ends of those names. Causal models have many endings."""
    names = architectures if isinstance(architectures, list | tuple) else [architectures] if architectures else []
    endings = (re.search(r"(For(?:Sequence|Token)Classification)$|Model$", str(name)) for name in names)
    return {"AutoModelForCausalLM" if ending is None else f"AutoModel{ending[1] or ''}" for ending in endings}
