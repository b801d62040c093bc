"""Importing this package makes transformers load five hybrid families with our models. `hybridlm` is its other name."""

from .core.cache import HybridCache
from .registration import register as _register

__all__ = ["HybridCache"]

_register()
