"""Makes transformers, and the tools that go by an architecture's name, take our classes."""

import transformers

from .compat.architectures import publish
from .compat.gguf import Keys, Repo, redirect_configs
from .families import FAMILIES, public_name
from .loading.gguf.config import config_keys
from .loading.gguf.file import ARCHITECTURES, open_gguf
from .tokenization import register_tokenizers


def _gguf_config(repo: Repo, options: Keys) -> Keys | None:
    """transformers reads the files of other architectures."""
    file = open_gguf(repo, options)
    return config_keys(file, options) if file and file.architecture in ARCHITECTURES else None


def register() -> None:
    classes: list[type] = []
    for model_type, family in FAMILIES.items():
        transformers.AutoConfig.register(model_type, family.config, exist_ok=True)
        for auto, model in family.models.items():
            getattr(transformers, auto).register(family.config, model, exist_ok=True)
        classes += [family.config, *family.models.values()]
    publish({name: cls for cls in classes for name in (cls.__name__, public_name(cls))})
    redirect_configs(_gguf_config)
    register_tokenizers()
