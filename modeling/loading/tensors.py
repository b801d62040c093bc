"""Compares a checkpoint's names and shapes with a model's, so that no weight stays random unnoticed."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightTransform

from ..compat.loader import may_be_skipped
from ..layers.experts import Experts
from .files import CheckpointError, Shapes, listed
from .names import adopt_shapes, checkpoint_shapes, renamer
from .spellings import Spellings

_QUANTISED_PART = re.compile(r"(.+)\.(?:weight[._].+|_weight_.+|\w+_scale\w*|qweight|qzeros|scales|g_idx|SCB)")


def quantised_module(name: str) -> str | None:
    """The module that a tensor of a quantised format belongs to. A new format's tensor names are added here."""
    match = _QUANTISED_PART.fullmatch(name)
    return match[1] if match else None


@dataclass
class Comparison:
    """Tensors go by the hub's names, with the inner model's prefix if the checkpoint has one."""

    missing: Shapes
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # as stored, and as the config has it
    unknown: list[str]
    quantised: list[str]  # parts of quantised weights for which the model has no place. Those weights are not judged.


def compare(model: PreTrainedModel, stored: Shapes, conversions: Iterable[WeightTransform]) -> Comparison:
    """Matches names as from_pretrained does: renamed, with or without the inner model's prefix, stacked or not."""
    prefix = f"{model.base_model_prefix}."
    rename = renamer(conversions)
    names = {rename(name).removeprefix(prefix): name for name in stored}  # without the prefix -> as stored
    adopt_shapes(model, {short: stored[name] for short, name in names.items()})
    wanted = checkpoint_shapes(model)
    for path, module in model.named_modules():
        if isinstance(module, Experts) and f"{path}.down_proj".removeprefix(prefix) in names:  # saved stacked
            for name, stacked, _ in module.slices():
                del wanted[f"{path}.{name}"]
                wanted[f"{path}.{stacked}"] = tuple(getattr(module, stacked).shape)
    for head, embedding in model.all_tied_weights_keys.items():  # either may be stored, or both
        if head.removeprefix(prefix) in names:
            wanted[head] = tuple(model.get_parameter(head).shape)
            if embedding.removeprefix(prefix) not in names:
                del wanted[embedding]

    inner_only = model.base_model is model
    stored_prefix = prefix if any(name.startswith(prefix) for name in stored) else ""
    found = Comparison({}, {}, [], [])
    wanted_short = {name.removeprefix(prefix) for name in wanted}
    quantised_weights = set()
    for short, name in names.items():
        if short in wanted_short:
            continue
        if (module := quantised_module(short)) and f"{module}.weight" in wanted_short:
            quantised_weights.add(f"{module}.weight")
            found.quantised.append(name)
        elif not may_be_skipped(model, name):
            found.unknown.append(name)
    for name, shape in wanted.items():
        short = name.removeprefix(prefix)
        if short in quantised_weights:
            continue
        if short not in names:
            found.missing[stored_prefix + short if inner_only or name != short else name] = shape
        elif stored[names[short]] != shape:
            found.misshapen[names[short]] = (stored[names[short]], shape)
    return found


def refuse_missing(names: Collection[str], where: str) -> None:
    if names:
        raise CheckpointError(
            f"{where} lacks {listed(names)}. Check that config.json and all the shards come from one checkpoint. "
            "To initialise what is missing afresh, pass allow_missing_weights=True to from_pretrained."
        )


def refuse_misshapen(found: Comparison, where: str) -> None:
    for name, (stored, wanted) in found.misshapen.items():
        raise CheckpointError(
            f"In {where}, {name} has shape {stored}, but the config gives {wanted} ({len(found.misshapen):,} "
            "misshapen in all). Check that config.json belongs to these weights. "
            "To initialise such tensors afresh, pass ignore_mismatched_sizes=True to from_pretrained."
        )


def refuse_quantised(found: Comparison, where: str) -> None:
    if found.quantised:
        raise CheckpointError(
            f"{where} holds quantised weights ({listed(found.quantised)}), but config.json has no "
            "`quantization_config` that can be loaded here. Restore that entry, or use the checkpoint that is not "
            "quantised."
        )


def check_tensors(model: PreTrainedModel, stored: Shapes, where: str) -> None:
    """Raises unless the checkpoint has every tensor of this model, and no others."""
    respelled = {name: source.shape(stored) for name, source in Spellings(model).sources(stored).items()}
    found = compare(model, respelled, get_model_conversion_mapping(model))
    if not hasattr(model.config, "quantization_config"):
        refuse_quantised(found, where)
    refuse_misshapen(found, where)
    refuse_missing(found.missing, where)
    if found.unknown:
        raise CheckpointError(
            f"{where} holds {listed(found.unknown)}, for which {type(model).__name__} has no place. "
            "Check `architectures` and the layers in config.json. If they are right, load it and save it with "
            "keep_unused_tensors=False."
        )
