"""Puts our classes where tools look an architecture's name up."""

import gc
import importlib
from collections.abc import Mapping

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def publish(classes: Mapping[str, type]) -> None:
    """Sets the classes on `transformers`. Its own stay in their modules, such as `transformers.models.jamba`."""
    # This import replaces sys.modules["transformers"] with a second module object. Whatever imported transformers
    # before it holds the first, so both must get the names.
    importlib.import_module("transformers.processing_utils")
    kind = type(importlib.import_module("transformers"))
    for module in gc.get_referrers(kind):
        if type(module) is kind and module.__name__ == "transformers":
            vars(module).update(classes)


def list_as_causal(name: str) -> None:
    """Trainer's label smoothing shifts the labels only for the class names in this table."""
    if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[f"hybridlm_{name}"] = name
