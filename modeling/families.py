"""The classes of each model type."""

from dataclasses import dataclass

from .core.config import HybridConfig
from .core.heads import WithHead
from .core.pretrained import HybridPreTrainedModel
from .jamba.modeling_jamba import JambaForCausalLM, JambaForSequenceClassification, JambaForTokenClassification
from .kimi_linear.modeling_kimi_linear import (
    KimiK3ForConditionalGeneration,
    KimiK3ForSequenceClassification,
    KimiK3ForTokenClassification,
    KimiLinearForCausalLM,
    KimiLinearForSequenceClassification,
    KimiLinearForTokenClassification,
)
from .nemotron_h.modeling_nemotron_h import (
    NemotronHForCausalLM,
    NemotronHForSequenceClassification,
    NemotronHForTokenClassification,
)
from .nemotron_h.variants import (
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
from .phi4flash.modeling_phi4flash import (
    Phi4FlashForCausalLM,
    Phi4FlashForSequenceClassification,
    Phi4FlashForTokenClassification,
)
from .plamo2.modeling_plamo2 import Plamo2ForCausalLM, Plamo2ForSequenceClassification, Plamo2ForTokenClassification


@dataclass(frozen=True)
class Family:
    """`models` maps the name of an Auto class to ours."""

    config: type[HybridConfig]
    models: dict[str, type[HybridPreTrainedModel]]


def public_name(cls: type) -> str:
    """Some classes have "Hybrid" before the name that transformers and the publishers use. Saves have either name."""
    return cls.__name__.removeprefix("Hybrid")


def _family(causal: type[WithHead], sequence: type[WithHead], token: type[WithHead]) -> Family:
    models: dict[str, type[HybridPreTrainedModel]] = {
        "AutoModel": causal.inner_class,
        "AutoModelForCausalLM": causal,
        "AutoModelForSequenceClassification": sequence,
        "AutoModelForTokenClassification": token,
    }
    return Family(causal.config_class, models)


_HEADS = (
    (Phi4FlashForCausalLM, Phi4FlashForSequenceClassification, Phi4FlashForTokenClassification),
    (JambaForCausalLM, JambaForSequenceClassification, JambaForTokenClassification),
    (NemotronHForCausalLM, NemotronHForSequenceClassification, NemotronHForTokenClassification),
    (KimiLinearForCausalLM, KimiLinearForSequenceClassification, KimiLinearForTokenClassification),
    (Plamo2ForCausalLM, Plamo2ForSequenceClassification, Plamo2ForTokenClassification),
    (KimiK3ForConditionalGeneration, KimiK3ForSequenceClassification, KimiK3ForTokenClassification),
    (NemotronHPuzzleForCausalLM, NemotronHPuzzleForSequenceClassification, NemotronHPuzzleForTokenClassification),
    (NemotronH_Omni_Reasoning_V3, NemotronHOmniForSequenceClassification, NemotronHOmniForTokenClassification),
    (
        NemotronH_Nano_Omni_Reasoning_V3,
        NemotronHNanoOmniForSequenceClassification,
        NemotronHNanoOmniForTokenClassification,
    ),
    (NemotronH_Nano_VL_V2, NemotronHNanoVLForSequenceClassification, NemotronHNanoVLForTokenClassification),
)
FAMILIES = {heads[0].config_class.model_type: _family(*heads) for heads in _HEADS}
