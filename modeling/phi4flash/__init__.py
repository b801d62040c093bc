"""Phi-4-mini-flash."""

from .configuration_phi4flash import Phi4FlashConfig
from .modeling_phi4flash import (
    Phi4FlashForCausalLM,
    Phi4FlashForSequenceClassification,
    Phi4FlashForTokenClassification,
    Phi4FlashModel,
)

__all__ = [
    "Phi4FlashConfig",
    "Phi4FlashForCausalLM",
    "Phi4FlashForSequenceClassification",
    "Phi4FlashForTokenClassification",
    "Phi4FlashModel",
]
