"""Fits an adapter and the routed experts to each other, since each may be stacked or have parts for every expert."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat.peft import AdapterConfig, Tensors, adapt_quantised_experts, targets_module
from ..layers.experts import ExpertList, stacked_projections
from ..layers.quantised_experts import QuantisedExperts
from ..ops.backends import say_once
from ..ops.experts.stacks import stacked_lora
from .stacking import STACKED, paths_of, separate, stack, stack_quantised

_OF_AN_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.(.+)")
_FACTORS = ("lora_A.weight", "lora_B.weight")
_VARIANTS = ("rank_pattern", "alpha_pattern", "alora_invocation_tokens", "use_qalora", "velora_config", "kasa_config")


def _bare(path: str) -> str:
    return path.replace(".base_layer", "")


def _names(model: nn.Module, path: str) -> tuple[str, ...]:
    return model.get_submodule(path).names  # type: ignore[return-value]


def _is_targeted(config: AdapterConfig, parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in getattr(config, "target_parameters", None) or ())


def fit_experts(model: PreTrainedModel, config: AdapterConfig, stored: Tensors | None) -> None:
    """Call it before the adapter is injected. `stored` are its tensors under our names, unless it is new."""
    stack_quantised(model)
    if config.peft_type == "LORA":
        adapt_quantised_experts(QuantisedExperts, config)
    layers = paths_of(model, (*STACKED, ExpertList))
    stacks = {path: [f"{_bare(path)}.{name}" for name in stacked_projections(_names(model, path))] for path in layers}
    adapted = {match[1] for match in map(_OF_AN_EXPERT.fullmatch, stored or ()) if match}
    if adapted and getattr(config, "target_parameters", None) and not vars(config).get("_retargeted"):
        # Those that name stacks matched nothing when the adapter was made.
        idle = [f".{name}" for names in stacks.values() for name in names]
        targets = vars(config)["target_parameters"]
        vars(config)["target_parameters"] = [t for t in targets if not any(n.endswith(f".{t}") for n in idle)] or None
    targeted = [path for path in layers if any(_is_targeted(config, name) for name in stacks[path])]
    for path in targeted:
        if isinstance(model.get_submodule(path), ExpertList) and not stack(model, path):
            raise ValueError(
                f"The adapter is for stacked experts, but those of {path} are separate modules. Load the model without "
                "stack_experts=False. Experts also stay separate if they are offloaded, have hooks, biases or another "
                "adapter, differ in format, or are in GGUF's, torchao's or bitsandbytes' 8-bit formats. For those, "
                "name their projections in target_modules, or merge the adapter with `hybridlm export`."
            )
    if stored is None:
        for path in paths_of(model, QuantisedExperts):
            if path not in targeted and _targets_an_expert(model, config, path) and separate(model, path):
                say_once(
                    "target_modules reaches the routed experts, so each becomes a module with an adapter of its own. "
                    f"Training is much faster with target_parameters={_targets(_names(model, path))}."
                )
        return
    if adapted and not targeted and not _retarget(model, config, stored, layers):
        for path in (path for path in layers if _bare(path) in adapted):
            if not isinstance(model.get_submodule(path), ExpertList) and not separate(model, path):
                raise ValueError(
                    f"The adapter needs the experts of {_bare(path)} as separate modules, but they are stacked and "
                    "have another adapter or a hook, or are sharded. Load the model with stack_experts=False."
                )


def _targets(names: tuple[str, ...]) -> list[str]:
    return [f"experts.{name}" for name in stacked_projections(names)]


def _targets_an_expert(model: nn.Module, config: AdapterConfig, path: str) -> bool:
    experts: Any = model.get_submodule(path)
    return any(targets_module(config, f"{path}.{i}.{name}") for i in range(experts.count) for name in experts.names)


def _retarget(model: PreTrainedModel, config: Any, stored: Tensors, layers: list[str]) -> bool:
    """Rewrites the config of a frozen, plain LoRA on every expert for the stacks. Returns whether it was one."""
    plain = config.peft_type == "LORA" and not any(getattr(config, field, None) for field in _VARIANTS)
    if not (plain and config.inference_mode and layers) or config.target_parameters or paths_of(model, ExpertList):
        return False
    found = [match for match in map(_OF_AN_EXPERT.fullmatch, stored) if match]
    names, used = _names(model, layers[0]), {match[3] for match in found}
    complete = {
        f"{_bare(path)}.{expert}.{name}.{factor}"
        for path in layers
        for expert in range(model.get_submodule(path).count)
        for name in used.intersection(names)
        for factor in _FACTORS
    }
    if {match[0] for match in found} != complete or config.init_lora_weights not in (True, False, "gaussian"):
        return False
    widths = {f"experts.{stack}": len(used.intersection(held)) for stack, held in stacked_projections(names).items()}
    widths = {target: width for target, width in widths.items() if width}
    # PEFT wants the same `target_parameters` of all adapters. Those that this one lacks get zeros.
    others = getattr(model, "peft_config", {}).values()
    earlier = {name for other in others for name in getattr(other, "target_parameters", None) or ()}
    if earlier and not widths.keys() <= earlier <= set(_targets(names)):
        return False
    config.target_parameters, config.lora_dropout, config._retargeted = sorted(earlier or widths), 0.0, True
    for target in (target for target, width in widths.items() if width == 2):
        config.rank_pattern = {target: 2 * config.r}
        config.alpha_pattern = {target: config.lora_alpha * (2**0.5 if config.use_rslora else 2)}
    paths = [_bare(path) for path, _ in model.named_modules()]
    if isinstance(config.target_modules, str):
        config.target_modules = config.target_modules if any(targets_module(config, p) for p in paths) else set()
    else:
        config.target_modules = {
            end for end in config.target_modules if any(f".{p}".endswith(f".{end}") for p in paths)
        }
    return True


def stack_factors(model: PreTrainedModel, tensors: Tensors, expected: Tensors) -> Tensors:
    """Joins the factors of each expert into those of its stack, wherever the adapter has a place for the latter."""
    given: dict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(_OF_AN_EXPERT.fullmatch, tensors)):
        given[match[1]].add(match[3])
    tensors = dict(tensors)
    for path, wrapper in model.named_modules() if given else ():
        keys = [f"{path}.{factor}" for factor in _FACTORS]
        if _bare(path) not in given or keys[0] not in expected or keys[0] in tensors:
            continue
        experts = wrapper.get_base_layer()
        held = stacked_projections(experts.names)[wrapper.parameter_name]
        sources = {
            part: [
                [f"{_bare(path)}.{expert}.{name}.{factor}" for expert in range(experts.count)] for factor in _FACTORS
            ]
            for part, name in enumerate(held)
            if name in given[_bare(path)]
        }
        A, B = (torch.zeros(expected[key].shape, device="cpu") for key in keys)
        if _fill(A, B, experts.count, len(held), sources, tensors):
            tensors.update(zip(keys, (A, B)))
    return tensors


def _fill(A: Tensor, B: Tensor, count: int, parts: int, sources: dict[int, list[list[str]]], tensors: Tensors) -> bool:
    """Moves the `sources` out of `tensors`, if all fit. A gate and an up projection each take half of the rank."""
    views = stacked_lora([(A, B, 1.0)], count)
    As = views.A.data.chunk(len(sources) or 1, 1)  # each is (experts, rank, K)
    Bs = views.B.data.chunk(len(sources) or 1, 2)  # each is (experts, N, rank)
    places: dict[str, Tensor] = {}
    for (part, (of_A, of_B)), own_A, own_B in zip(sources.items(), As, Bs):
        places.update(zip((*of_A, *of_B), (*own_A, *own_B.chunk(parts, 1)[part])))
    if len(As) < len(sources) or any(key not in tensors or tensors[key].shape != t.shape for key, t in places.items()):
        return False
    for key, place in places.items():
        place.copy_(tensors.pop(key))
    return True
