"""PLaMo 2."""

from .configuration_plamo2 import Plamo2Config
from .modeling_plamo2 import (
    Plamo2ForCausalLM,
    Plamo2ForSequenceClassification,
    Plamo2ForTokenClassification,
    Plamo2Model,
)

__all__ = [
    "Plamo2Config",
    "Plamo2ForCausalLM",
    "Plamo2ForSequenceClassification",
    "Plamo2ForTokenClassification",
    "Plamo2Model",
]
