"""Nemotron-H, Puzzle, and the text models of the multimodal Nemotrons."""

from .configuration_nemotron_h import NemotronHConfig
from .modeling_nemotron_h import (
    NemotronHForCausalLM,
    NemotronHForSequenceClassification,
    NemotronHForTokenClassification,
    NemotronHModel,
)
from .variant_configs import NemotronHNanoOmniConfig, NemotronHNanoVLConfig, NemotronHOmniConfig, NemotronHPuzzleConfig
from .variants import (
    NemotronH_Nano_Omni_Reasoning_V3,
    NemotronH_Nano_VL_V2,
    NemotronH_Omni_Reasoning_V3,
    NemotronHNanoOmniForSequenceClassification,
    NemotronHNanoOmniForTokenClassification,
    NemotronHNanoVLForSequenceClassification,
    NemotronHNanoVLForTokenClassification,
    NemotronHOmniForSequenceClassification,
    NemotronHOmniForTokenClassification,
    NemotronHPuzzleForCausalLM,
    NemotronHPuzzleForSequenceClassification,
    NemotronHPuzzleForTokenClassification,
)

__all__ = [
    "NemotronHConfig",
    "NemotronHForCausalLM",
    "NemotronHForSequenceClassification",
    "NemotronHForTokenClassification",
    "NemotronHModel",
    "NemotronHNanoOmniConfig",
    "NemotronHNanoOmniForSequenceClassification",
    "NemotronHNanoOmniForTokenClassification",
    "NemotronHNanoVLConfig",
    "NemotronHNanoVLForSequenceClassification",
    "NemotronHNanoVLForTokenClassification",
    "NemotronHOmniConfig",
    "NemotronHOmniForSequenceClassification",
    "NemotronHOmniForTokenClassification",
    "NemotronHPuzzleConfig",
    "NemotronHPuzzleForCausalLM",
    "NemotronHPuzzleForSequenceClassification",
    "NemotronHPuzzleForTokenClassification",
    "NemotronH_Nano_Omni_Reasoning_V3",
    "NemotronH_Nano_VL_V2",
    "NemotronH_Omni_Reasoning_V3",
]
