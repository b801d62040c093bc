"""Makes transformers, and the tools that go by an architecture's name, take our classes."""

import transformers

from .compat.architectures import publish
from .families import FAMILIES, public_name
from .tokenization import register_tokenizers


def register() -> None:
    classes: list[type] = []
    for model_type, family in FAMILIES.items():
        transformers.AutoConfig.register(model_type, family.config, exist_ok=True)
        for auto, model in family.models.items():
            getattr(transformers, auto).register(family.config, model, exist_ok=True)
        classes += [family.config, *family.models.values()]
    publish({name: cls for cls in classes for name in (cls.__name__, public_name(cls))})
    register_tokenizers()
