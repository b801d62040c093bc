"""Jamba."""

from .configuration_jamba import JambaConfig
from .modeling_jamba import JambaForCausalLM, JambaForSequenceClassification, JambaForTokenClassification, JambaModel

__all__ = [
    "JambaConfig",
    "JambaForCausalLM",
    "JambaForSequenceClassification",
    "JambaForTokenClassification",
    "JambaModel",
]
