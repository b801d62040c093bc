"""Puts our classes where tools look an architecture's name up: in the top level of the `transformers` module."""

import gc
import importlib
from collections.abc import Mapping


def publish(classes: Mapping[str, type]) -> None:
    """transformers' own classes stay in their modules, such as `transformers.models.jamba`."""
    # This import replaces sys.modules["transformers"] with a second module object. Whatever imported transformers
    # before it holds the first, so both must get the names.
    importlib.import_module("transformers.processing_utils")
    kind = type(importlib.import_module("transformers"))
    for module in gc.get_referrers(kind):
        if type(module) is kind and module.__name__ == "transformers":
            vars(module).update(classes)
