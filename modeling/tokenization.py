"""Which class reads a checkpoint's tokenizer. The files decide, since a declared class may split text its own way."""

from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from .chat_formats import add_response_template
from .chat_training import training_template
from .compat.tokenizers import (
    Options,
    Repo,
    TokenizerClass,
    find_file,
    keep_text_pipelines_from_video,
    redirect,
    register_by_name,
)
from .compat.trl import supply_training_templates
from .families import FAMILIES
from .kimi_linear.tokenization_kimi_linear import TikTokenTokenizer
from .loading.files import read_json
from .loading.gguf.config import model_type as gguf_model_type
from .loading.gguf.file import ARCHITECTURES, open_gguf
from .loading.gguf.tokenizer import GgufTokenizer
from .plamo2.tokenization_plamo2 import Plamo2Tokenizer

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# The families that have a file format of their own. The others ship a tokenizer.json.
TOKENIZERS: dict[str, TokenizerClass] = {
    "kimi_linear": TikTokenTokenizer,
    "kimi_k3": TikTokenTokenizer,
    "plamo2": Plamo2Tokenizer,
}
# The first PLaMo has a class of this name too, with other files. So it cannot be registered.
OLDER_PLAMO_NAME = "PlamoTokenizer"


def tokenizer_class(model_type: str, declared: object, has_file: Callable[[str], bool]) -> TokenizerClass | None:
    """The class for a checkpoint of ours, or None if it has only files that the declared class must convert."""
    own = TOKENIZERS.get(model_type)
    if own and has_file(own.vocab_files_names["vocab_file"]):
        return own
    declares_own = own and (Plamo2Tokenizer.__name__ if declared == OLDER_PLAMO_NAME else declared) == own.__name__
    if own and declares_own and TOKENIZER_FILE in own.vocab_files_names.values():
        return own
    if has_file(TOKENIZER_FILE):
        return TokenizersBackend
    return own if declares_own else None  # our class then raises an error that names the missing file


def _settings(repo: Repo, name: str, options: Options) -> Options:
    try:
        path = find_file(repo, name, options)
        return read_json(Path(path)) if path else {}
    except (OSError, ValueError):  # it may be anybody's repo, so transformers says what is wrong with it
        return {}


def _model_type(repo: Repo, options: Options) -> object:
    """An adapter's folder has a tokenizer and no config, so its base model's config is read."""
    if given := getattr(options.get("config"), "model_type", None):
        return given
    if config := _settings(repo, "config.json", options):
        return config.get("model_type")
    base = _settings(repo, "adapter_config.json", options).get("base_model_name_or_path")
    elsewhere = {**options, "revision": None, "subfolder": ""}
    return _settings(base, "config.json", elsewhere).get("model_type") if isinstance(base, str) else None


def _choose(repo: Repo, options: Options) -> TokenizerClass | None:
    if any(options.get(key) for key in ("tokenizer_type", "mistral_format")):
        return None
    if file := open_gguf(repo, options):
        return TOKENIZERS.get(gguf_model_type(file), GgufTokenizer) if file.architecture in ARCHITECTURES else None

    def has_file(name: str) -> bool:
        return find_file(repo, name, options) is not None

    model_type = _model_type(repo, options)
    if model_type is None:
        older = _settings(repo, TOKENIZER_CONFIG, options).get("tokenizer_class") == OLDER_PLAMO_NAME
        return Plamo2Tokenizer if older and has_file(Plamo2Tokenizer.vocab_files_names["vocab_file"]) else None
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        return None
    settings = _settings(repo, TOKENIZER_CONFIG, options)
    chosen = tokenizer_class(model_type, settings.get("tokenizer_class"), has_file)
    asks_for_own_code = options.get("trust_remote_code") and settings.get("auto_map")
    return None if chosen is TokenizersBackend and asks_for_own_code else chosen


def _adopt(tokenizer: PreTrainedTokenizerBase) -> None:
    add_response_template(tokenizer)
    tokenizer.of_hybrid_model = True  # most are of transformers' generic class


def _training_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    ours = getattr(tokenizer, "of_hybrid_model", False) or type(tokenizer) in TOKENIZERS.values()
    return training_template(tokenizer) if ours and tokenizer.chat_template else None


def register_tokenizers() -> None:
    for tokenizer in TOKENIZERS.values():
        register_by_name(tokenizer)
    for auto_name in ("AutoTokenizer", "AutoProcessor"):  # our models read only text, and trainers call the second
        redirect(auto_name, _choose, _adopt)
    supply_training_templates(_training_template)
    keep_text_pipelines_from_video()
