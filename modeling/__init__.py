"""Importing this package makes transformers' Auto classes load five hybrid families with our models."""

import transformers

from .core.cache import HybridCache
from .families import FAMILIES
from .tokenization import register_tokenizers

__all__ = ["HybridCache"]

for _model_type, _family in FAMILIES.items():
    transformers.AutoConfig.register(_model_type, _family.config, exist_ok=True)
    for _auto, _model in _family.models.items():
        getattr(transformers, _auto).register(_family.config, _model, exist_ok=True)
register_tokenizers()
