"""The private attributes that generate() leaves on its config and its cache, and its builders of callbacks."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.cache_utils import Cache
from transformers.generation.candidate_generator import (
    AssistedCandidateGeneratorDifferentTokenizers,
    CandidateGenerator,
)

Function = TypeVar("Function", bound=Callable[..., object])


def with_signature(function: Function) -> Function:
    """Stores the function's signature, which generate() would otherwise work out several times in every call."""
    function.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return function


def dropped_mask_length(config: GenerationConfig, default: int) -> int:
    """generate() drops a mask without padding, but its length says whether the input repeats the cached text."""
    return getattr(config, "_mask_length", default)


def pad_token(config: GenerationConfig, device: torch.device) -> Tensor | None:
    """Returns the token that fills a row after its end: the pad token, or else the first end token."""
    return None if config._pad_token_tensor is None else config._pad_token_tensor.to(device)


def end_and_pad_tokens(config: GenerationConfig) -> tuple[list[int], int | None]:
    ends, pad = config._eos_token_tensor, config._pad_token_tensor
    return [] if ends is None else ends.tolist(), None if pad is None else int(pad)


def generation_keys() -> set[str]:
    """The settings that generate() refuses to find in a model's config."""
    return set(default_settings()) - {"use_cache"}


def mark_as_callers(cache: Cache) -> None:
    cache._is_user_defined = True


def is_callers(cache: Cache) -> bool:
    return getattr(cache, "_is_user_defined", False)


def without_defaults(model: GenerationMixin, config: GenerationConfig | None) -> GenerationConfig:
    """Returns a copy with the model's settings filled in, but not generate()'s own defaults."""
    merged = copy.deepcopy(model.generation_config)
    vars(merged).update({name: value for name, value in vars(config or merged).items() if value is not None})
    return merged


def default_settings() -> dict[str, object]:
    return GenerationConfig._get_default_generation_params()


def build_callbacks(
    model: GenerationMixin, settings: Mapping[str, object], ids: Tensor, ends: list[int]
) -> tuple[LogitsProcessorList, StoppingCriteriaList]:
    """Returns what generate() would build for one prompt. `settings` holds its config's values and its arguments."""
    config = GenerationConfig()
    vars(config).update({name: value for name, value in settings.items() if hasattr(config, name)})
    vars(config).update(num_beams=1, num_return_sequences=1, use_cache=True)
    config._eos_token_tensor = torch.tensor(ends, device=ids.device) if ends else None
    names = ("prefix_allowed_tokens_fn", "logits_processor", "negative_prompt_ids", "negative_prompt_attention_mask")
    processors = model._get_logits_processor(
        config, ids.shape[1], ids, device=ids.device, model_kwargs={}, **{name: settings.get(name) for name in names}
    )
    criteria = settings.get("stopping_criteria") or StoppingCriteriaList()
    return processors, model._get_stopping_criteria(config, criteria, settings.get("tokenizer"))


def crop_by_own_tokens(generator: CandidateGenerator) -> None:
    """transformers 5.27 crops a drafter's cache by a count of the model's tokens, and fails where the counts differ."""
    if type(generator) is not AssistedCandidateGeneratorDifferentTokenizers:
        return
    get_candidates = generator.get_candidates

    def noting_length(*arguments: object, **options: object) -> object:
        candidates = get_candidates(*arguments, **options)
        if generator.prev_assistant_ids is not None:
            generator._last_ids_length = generator.prev_assistant_ids.shape[1]
        return candidates

    generator.get_candidates = noting_length
