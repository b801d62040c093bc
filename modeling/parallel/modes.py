"""Which of the modes of transformers' DistributedConfig we implement, and the plan for its FSDP2."""

import re
from collections.abc import Mapping

from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

_IMPLEMENTED = ("tp_size", "tp_plan", "dp_replicate_size")  # and every option of FSDP2


def refuse_other_modes(settings: DistributedConfig | Mapping[str, object]) -> None:
    """An option that we do not implement must have its default, so a mode from a later release is refused too."""
    defaults = vars(DistributedConfig(tp_size=1))
    options = settings if isinstance(settings, Mapping) else vars(settings)
    asked = [
        f"{name}={value!r}"
        for name, value in options.items()
        if name not in _IMPLEMENTED and not name.startswith("fsdp_") and value not in (None, defaults.get(name))
    ]
    if asked:
        raise ValueError(
            f"DistributedConfig({', '.join(asked)}) is not supported by these models. Use tp_size for tensor "
            'parallelism or fsdp_size for FSDP2, or spread the layers in one process with device_map="auto".'
        )


def sharding_plan(model: PreTrainedModel) -> dict[str, str]:
    """transformers' default plan has Llama's names, so it would leave some families' layers in one unit."""
    inner = model.base_model
    styles = {
        inner.get_input_embeddings(): "free_full_weight",
        inner.blocks[0]: "free_full_weight",
        inner.final_norm: "keep_full_weight",
    }
    return {re.sub(r"\d+$", "*", path): styles[module] for path, module in model.named_modules() if module in styles}
