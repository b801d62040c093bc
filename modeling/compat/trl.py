"""TRL has training templates only for the chat templates that it knows by their text. This supplies the others'."""

import functools
import sys
from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from .imports import once_imported

_MODULE, _FUNCTION = "trl.chat_template_utils", "get_training_chat_template"


def supply_training_templates(make: Callable[[PreTrainedTokenizerBase], str | None]) -> None:
    """Where TRL would refuse a tokenizer, it gets the template that `make` returns, unless that is None."""
    once_imported(_MODULE, functools.partial(_patch, make))


def _patch(make: Callable[[PreTrainedTokenizerBase], str | None]) -> None:
    if (original := getattr(sys.modules[_MODULE], _FUNCTION, None)) is None:
        return

    @functools.wraps(original)
    def training_template(processing_class: PreTrainedTokenizerBase = None, *args: object, **kwargs: object) -> object:
        try:
            return original(processing_class, *args, **kwargs)
        except ValueError:
            if (template := make(processing_class)) is None:
                raise
            return template

    for name, module in list(sys.modules.items()):  # a trainer that is imported already holds the function itself
        if name.startswith("trl.") and vars(module).get(_FUNCTION) is original:
            setattr(module, _FUNCTION, training_template)
