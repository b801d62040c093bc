"""Kimi-Linear and Kimi-K3's text model."""

from .configuration_kimi_linear import KimiK3Config, KimiLinearConfig
from .modeling_kimi_linear import (
    KimiK3ForConditionalGeneration,
    KimiK3ForSequenceClassification,
    KimiK3ForTokenClassification,
    KimiLinearForCausalLM,
    KimiLinearForSequenceClassification,
    KimiLinearForTokenClassification,
    KimiLinearModel,
)

__all__ = [
    "KimiK3Config",
    "KimiK3ForConditionalGeneration",
    "KimiK3ForSequenceClassification",
    "KimiK3ForTokenClassification",
    "KimiLinearConfig",
    "KimiLinearForCausalLM",
    "KimiLinearForSequenceClassification",
    "KimiLinearForTokenClassification",
    "KimiLinearModel",
]
