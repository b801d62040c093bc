"""The private attributes that generate() leaves on its config and its cache."""

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.cache_utils import Cache


def dropped_mask_length(config: GenerationConfig, default: int) -> int:
    """generate() drops a mask without padding, but its length says whether the input repeats the cached text."""
    return getattr(config, "_mask_length", default)


def pad_token(config: GenerationConfig, device: torch.device) -> Tensor | None:
    """What fills a row after its end: the pad token, or else the first end token."""
    return None if config._pad_token_tensor is None else config._pad_token_tensor.to(device)


def end_and_pad_tokens(config: GenerationConfig) -> tuple[list[int], int | None]:
    ends, pad = config._eos_token_tensor, config._pad_token_tensor
    return [] if ends is None else ends.tolist(), None if pad is None else int(pad)


def generation_keys() -> set[str]:
    """The settings that generate() refuses to find in a model's config."""
    return set(GenerationConfig._get_default_generation_params()) - {"use_cache"}


def mark_as_callers(cache: Cache) -> None:
    cache._is_user_defined = True


def is_callers(cache: Cache) -> bool:
    return getattr(cache, "_is_user_defined", False)


def with_defaults(
    model: GenerationMixin, config: GenerationConfig | None, **settings: object
) -> tuple[GenerationConfig, list[str]]:
    """A copy with the model's and generate()'s defaults filled in, and the names that are no settings."""
    config, rest = model._prepare_generation_config(config, **settings)
    return config, [name for name in rest if name in settings and not hasattr(config, name)]
