"""Fits PEFT's adapters to our names, wherever they were trained, and refuses one that would not load whole."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import torch
from torch import nn
from transformers import PreTrainedModel

from ..compat.peft import AdapterConfig, Tensors, adapt_weight_of, is_adapted, lora_tensors
from ..layers.experts import ExpertList
from ..layers.router import Router
from ..ops.backends import say_once
from .expert_adapters import fit_experts, stack_factors
from .files import CheckpointError, listed
from .spellings import Spellings, cuts
from .stacking import STACKED, paths_of

# Fields of a config that name modules: by the ends of their paths, or by one regular expression for the whole path.
_MODULE_FIELDS = ("target_modules", "exclude_modules", "feedforward_modules", "modules_to_save")
_PATTERN_FIELDS = ("rank_pattern", "alpha_pattern")  # their keys are regular expressions for the ends of paths
_LORA_FACTOR = re.compile(r"(.+?)(?:\.base_layer)*\.lora_[AB]\.weight")


def _ends(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[start:]) for start in range(len(parts)))


def _ends_like(pattern: str, path: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", path) is not None


def _alternative(path: str) -> str:
    return f"|(?:{re.escape(path)})"


class AdapterFitter:
    """The model's `peft_config` holds the configs of its adapters."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.spellings = model, Spellings(model)

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        """The model's modules, under the paths that they had before any adapter wrapped them."""
        return {path.replace(".base_layer", ""): module for path, module in self.model.named_modules()}

    @cached_property
    def adapted(self) -> set[str]:
        return {path for path, module in self.model.named_modules() if is_adapted(module)}

    @cached_property
    def parameters(self) -> list[str]:
        return [name.replace(".base_layer", "") for name, _ in self.model.named_parameters()]

    def fit_config(self, config: AdapterConfig, read: Callable[[], Tensors] | None) -> None:
        """Where the config names a module as other code spells it, adds our name for that module, in place."""
        copies = any(getattr(config, field, None) for field in ("modules_to_save", "trainable_token_indices"))
        if copies or not config.inference_mode:  # TRL multiplies by the head's `weight` itself
            self.model.unpack_ends()
        for field in (*_MODULE_FIELDS, "target_parameters"):
            entries = getattr(config, field, None)
            if isinstance(entries, str) and entries != "all-linear":
                setattr(config, field, entries + self._alternatives(entries, stored=config.inference_mode))
            elif isinstance(entries, list | set) and entries:
                found = self._found_elsewhere(entries, self.parameters if "parameters" in field else self.modules)
                setattr(config, field, type(entries)([*entries, *(end for ends in found.values() for end in ends)]))
        for field in _PATTERN_FIELDS:
            if patterns := getattr(config, field, None):
                setattr(config, field, {new: value for key, value in patterns.items() for new in self._patterns(key)})
        if isinstance(tokens := getattr(config, "trainable_token_indices", None), dict):
            found = self._found_elsewhere(tokens, self.modules)
            vars(config)["trainable_token_indices"] = {
                new: tokens[key] for key in tokens for new in found.get(key, [key])
            }
        if config.peft_type == "LORA":
            adapt_weight_of(Router, config)  # a Linear in the publisher's Jamba, and in transformers 5.17's
        if paths_of(self.model, (*STACKED, ExpertList)):
            fit_experts(self.model, config, read and self.spellings.respelled(read(), in_memory=True))
            vars(self).pop("modules", None)
        self._mention_stacked_experts(getattr(config, "target_modules", None))

    def _found_elsewhere(self, entries: Collection[str], paths: Collection[str]) -> dict[str, list[str]]:
        """Maps each entry that matches only another spelling of some paths to our spelling of those paths."""
        unmatched = set(entries).difference(end for path in paths for end in _ends(path))
        found: dict[str, list[str]] = {}
        for path in paths if unmatched else ():
            for entry in unmatched.intersection(end for other in self.spellings.others(path) for end in _ends(other)):
                # Not the whole path, since PEFT would then pass over `layers_to_transform`.
                found.setdefault(entry, []).append(path.removeprefix(self.spellings.prefix))
        return found

    def _matched_elsewhere(self, matches: Callable[[str], object], paths: Collection[str]) -> list[str]:
        return [path for path in paths if not matches(path) and any(map(matches, self.spellings.others(path)))]

    def _alternatives(self, expression: str, stored: bool) -> str:
        """Alternatives to append to a regular expression, for the modules that it matches only in another spelling.

        A new adapter gets them only if the expression matches nothing here. A `stored` one always gets them, and
        `fit_tensors` later fills with zeros those for which it has no tensors.
        """
        matches = re.compile(expression).fullmatch
        if not stored and any(map(matches, self.modules)):
            return ""
        paths = [path for path, module in self.modules.items() if isinstance(module, (nn.Linear, nn.Embedding))]
        return "".join(map(_alternative, self._matched_elsewhere(matches, paths)))

    def _patterns(self, pattern: str) -> list[str]:
        paths = [*self.modules, *self.parameters]
        if any(_ends_like(pattern, path) for path in paths):
            return [pattern]
        return list(map(re.escape, self._matched_elsewhere(lambda path: _ends_like(pattern, path), paths))) or [pattern]

    def _mention_stacked_experts(self, targets: object) -> None:
        experts = next((module for module in self.modules.values() if isinstance(module, STACKED)), None)
        if experts is not None and isinstance(targets, list | set):
            present = {path.rpartition(".")[2] for path in self.modules}
            if idle := sorted(set(experts.names).intersection(targets) - present):
                say_once(
                    f"target_modules names {', '.join(idle)}, but the experts are stacked and get no adapter from "
                    "that. Use target_parameters, or load the model with stack_experts=False."
                )

    def fit_tensors(self, tensors: Tensors, name: str) -> Tensors:
        """The tensors under our names, once the adapter `name` is injected. Raises if one has no place."""
        config, fitted = self.model.peft_config[name], self.spellings.respelled(tensors, in_memory=True)
        is_lora = config.peft_type == "LORA"
        expected = lora_tensors(self.model, name) if is_lora else {}
        renamings, fitted = tensors.keys() - fitted.keys(), stack_factors(self.model, fitted, expected)
        places = expected.keys() | (self.model.state_dict().keys() if fitted.keys() - expected.keys() else set())
        if homeless := [key for key in fitted if key not in places and (is_lora or not self._in_adapted_module(key))]:
            raise CheckpointError(
                f"This model has no place for the adapter's {listed(homeless)}. {self._advice(homeless)}"
            )
        for renamed in filter(None, map(_LORA_FACTOR.fullmatch, renamings)):
            self._check_patterns(config, renamed[1])
        targets = getattr(config, "target_modules", None)
        for key in expected.keys() - fitted.keys() if isinstance(targets, str) else ():
            if (match := _LORA_FACTOR.fullmatch(key)) and _alternative(match[1]) in str(targets):
                fitted[key] = torch.zeros(expected[key].shape)  # _alternatives guessed it, and it was not trained
        return fitted

    def _in_adapted_module(self, key: str) -> bool:
        """Methods other than LoRA each name their tensors differently, so only the module's path is checked."""
        return any(path in self.adapted for path, _ in cuts(key))

    def _check_patterns(self, config: AdapterConfig, stored_path: str) -> None:
        path = self.spellings.ours(stored_path, in_memory=True)[0]
        for field in _PATTERN_FIELDS:
            patterns = getattr(config, field, None) or {}
            there, here = (
                next((v for k, v in patterns.items() if _ends_like(k, p)), None) for p in (stored_path, path)
            )
            if there is not None and there != here:
                raise CheckpointError(
                    f"The adapter's `{field}` gives {there} to {stored_path}, but not to {path}, its name here. "
                    "Add that name to the pattern in adapter_config.json."
                )

    def _advice(self, homeless: list[str]) -> str:
        for key in homeless:
            path, experts, tail = key.partition(".experts.")
            module = self.modules.get(f"{path}.experts") if experts else None
            if isinstance(module, STACKED) and tail[0].isdigit():
                return "It is for separate experts. Load the model with stack_experts=False."
            if isinstance(module, ExpertList) and not tail[0].isdigit():
                return "It is for stacked experts. Load the model without stack_experts=False."
        return "Check that it is for this model and head, and that the targets in its config name that module."
