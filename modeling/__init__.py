"""Importing this package makes transformers load five hybrid families with our models. `hybridlm` is its other name."""

from .core.block_drafter import BlockDrafter
from .core.cache import HybridCache
from .registration import register as _register

__all__ = ["BlockDrafter", "HybridCache"]

_register()
