"""Patches of the way in which transformers picks a tokenizer. Its tables go by class names, and we go by files."""

import functools
import os
from collections.abc import Callable, Mapping

import transformers
from transformers import PreTrainedTokenizerBase
from transformers.models.auto import tokenization_auto
from transformers.utils import cached_file

Repo = str | os.PathLike[str]
Options = Mapping[str, object]
TokenizerClass = type[PreTrainedTokenizerBase]

HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# The Auto classes use these up. A tokenizer would save them as settings of its own.
AUTO_OPTIONS = ("code_revision", "config", "mistral_format", "tokenizer_type", "trust_remote_code", "use_fast")
TEXT_PIPELINES = (
    "FeatureExtractionPipeline",
    "TextClassificationPipeline",
    "TextGenerationPipeline",
    "TokenClassificationPipeline",
)


def find_file(repo: Repo, name: str, options: Options) -> str | None:
    """The local path of a file in a folder or a hub repo, or None."""
    return cached_file(
        repo,
        name,
        **{key: options[key] for key in HUB_OPTIONS if key in options},
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def register_by_name(tokenizer: TokenizerClass) -> None:
    """AutoTokenizer.register also ties a class to a config, and the publisher's code then wins if it is trusted."""
    tokenization_auto.REGISTERED_TOKENIZER_CLASSES[tokenizer.__name__] = tokenizer


def redirect(
    auto_name: str,
    choose: Callable[[Repo, Options], TokenizerClass | None],
    complete: Callable[[PreTrainedTokenizerBase], None],
) -> None:
    """Makes an Auto class load the tokenizer that `choose` names, if it names one, and `complete` it."""
    auto = getattr(transformers, auto_name)
    original = auto.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Repo, *inputs: object, **options: object) -> object:
        chosen = choose(pretrained_model_name_or_path, options)
        if chosen is None:
            return original(cls, pretrained_model_name_or_path, *inputs, **options)
        options = {key: value for key, value in options.items() if key not in AUTO_OPTIONS}
        tokenizer = chosen.from_pretrained(pretrained_model_name_or_path, *inputs, **options)
        tokenizer.init_kwargs.pop("auto_map", None)  # a save would name code that it does not copy
        complete(tokenizer)
        return tokenizer

    from_pretrained.without_hybridlm = getattr(original, "without_hybridlm", original)  # type: ignore[attr-defined]
    auto.from_pretrained = classmethod(from_pretrained)


def load_without_hybridlm(repo: Repo, **options: object) -> PreTrainedTokenizerBase:
    """The tokenizer that AutoTokenizer gives to a user who has not imported us."""
    auto = transformers.AutoTokenizer
    return auto.from_pretrained.without_hybridlm(auto, repo, **options)


def keep_text_pipelines_from_video() -> None:
    """Text pipelines load a video processor and never use it. Kimi-K3's is custom code, so they would stop to ask."""
    for name in TEXT_PIPELINES:
        getattr(transformers, name)._load_video_processor = False
