"""Puzzle, and the text models of the multimodal Nemotrons: Nemotron-H's layers under each checkpoint's own names.

The Auto classes need classes of their own for each model type. A causal class is named as in `architectures`.
"""

from ..core.heads import HybridForSequenceClassification, HybridForTokenClassification
from ..core.text_only import TextOnly, TextOnlyGeneration, TextOnlyModel
from ..layers.mlp import UNGATED
from ..loading.names import stack_experts_on_load
from .modeling_nemotron_h import HybridNemotronHModel, NemotronHGeneration
from .variant_configs import NemotronHNanoOmniConfig, NemotronHNanoVLConfig, NemotronHOmniConfig, NemotronHPuzzleConfig


class _Puzzle:
    config_class = NemotronHPuzzleConfig
    base_model_prefix = "model"


class HybridNemotronHPuzzleModel(_Puzzle, HybridNemotronHModel):
    equal_prefixes = ("model.", "backbone.")


class NemotronHPuzzleForCausalLM(_Puzzle, NemotronHGeneration):
    inner_class = HybridNemotronHPuzzleModel


class NemotronHPuzzleForSequenceClassification(_Puzzle, HybridForSequenceClassification):
    inner_class = HybridNemotronHPuzzleModel


class NemotronHPuzzleForTokenClassification(_Puzzle, HybridForTokenClassification):
    inner_class = HybridNemotronHPuzzleModel


class _Omni(TextOnly):
    config_class = NemotronHOmniConfig
    base_model_prefix = "language_model.backbone"


class _WrappedGeneration(_Omni, TextOnlyGeneration, NemotronHGeneration):
    head_path, drafting_path = "language_model.lm_head", "language_model.mtp"


class HybridNemotronHOmniModel(_Omni, TextOnlyModel, HybridNemotronHModel):
    equal_prefixes = ("language_model.backbone.", "language_model.model.")

    def unused_tensors(self) -> list[str]:
        """Exports name the towers in many ways, so whatever lies outside the text model counts."""
        text = "|".join(("language_model", "backbone", "model", *(name for name, _ in self.named_children())))
        return [*super().unused_tensors(), rf"^(?!({text})\.)"]


class NemotronH_Omni_Reasoning_V3(_WrappedGeneration):
    inner_class = HybridNemotronHOmniModel


class NemotronHOmniForSequenceClassification(_Omni, HybridForSequenceClassification):
    inner_class = HybridNemotronHOmniModel


class NemotronHOmniForTokenClassification(_Omni, HybridForTokenClassification):
    inner_class = HybridNemotronHOmniModel


class HybridNemotronHNanoOmniModel(HybridNemotronHOmniModel):
    config_class = NemotronHNanoOmniConfig


class NemotronH_Nano_Omni_Reasoning_V3(_WrappedGeneration):
    config_class, inner_class = NemotronHNanoOmniConfig, HybridNemotronHNanoOmniModel


class NemotronHNanoOmniForSequenceClassification(_Omni, HybridForSequenceClassification):
    config_class, inner_class = NemotronHNanoOmniConfig, HybridNemotronHNanoOmniModel


class NemotronHNanoOmniForTokenClassification(_Omni, HybridForTokenClassification):
    config_class, inner_class = NemotronHNanoOmniConfig, HybridNemotronHNanoOmniModel


class HybridNemotronHNanoVLModel(HybridNemotronHOmniModel):
    config_class = NemotronHNanoVLConfig


class NemotronH_Nano_VL_V2(_WrappedGeneration):
    config_class, inner_class = NemotronHNanoVLConfig, HybridNemotronHNanoVLModel


class NemotronHNanoVLForSequenceClassification(_Omni, HybridForSequenceClassification):
    config_class, inner_class = NemotronHNanoVLConfig, HybridNemotronHNanoVLModel


class NemotronHNanoVLForTokenClassification(_Omni, HybridForTokenClassification):
    config_class, inner_class = NemotronHNanoVLConfig, HybridNemotronHNanoVLModel


for _inner in (
    HybridNemotronHPuzzleModel,
    HybridNemotronHOmniModel,
    HybridNemotronHNanoOmniModel,
    HybridNemotronHNanoVLModel,
):
    stack_experts_on_load(_inner, "mixer.experts", UNGATED)
