"""Builds a tokenizer from the vocabulary, special tokens and chat template in a GGUF file."""

import re
from collections.abc import Mapping, Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import TokenizersBackend

from ...compat.gguf import Keys, Repo, config_options
from ..files import CheckpointError
from .file import GgufFile, open_gguf

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the values of `token_type`
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = "|".join(
    [
        *(f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"),
        *(r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}  # as the files spell it
_MARKER, _SPACE = re.compile(r"<[^\s<>]+>"), "▁"


def vocabulary(file: GgufFile) -> list[tuple[str, int, float]]:
    """Returns each token's text, type and score, without the converter's padding at the end."""
    tokens: list[str] = file.setting("tokenizer.ggml.tokens")
    kinds = file.setting("tokenizer.ggml.token_type", [NORMAL] * len(tokens))
    scores = file.setting("tokenizer.ggml.scores", [0.0] * len(tokens))
    if not len(tokens) == len(kinds) == len(scores):
        raise file.lacks("a type and a score for each token")
    rows = list(zip(tokens, kinds, scores))
    while rows and rows[-1][1] == UNUSED:
        rows.pop()
    return rows


def unknown_tokenizer(file: GgufFile, key: str) -> CheckpointError:
    return CheckpointError(
        f"In {file.path}, `{key}` is {file.metadata.get(key)!r}, a tokenizer that this class cannot build. "
        "Load the tokenizer from the original checkpoint."
    )


def tokenizer_settings(file: GgufFile, repo: Repo, options: Mapping[str, object]) -> Keys:
    """Returns a tokenizer's arguments: what the file says, and over that from_pretrained's `options`."""
    tokens: list[str] = file.setting("tokenizer.ggml.tokens")
    settings: Keys = {"name_or_path": str(repo), "clean_up_tokenization_spaces": False}
    for role, key in _ROLES.items():
        if 0 <= (index := file.setting(f"tokenizer.ggml.{key}_token_id", -1)) < len(tokens):
            settings[f"{role}_token"] = tokens[index]
    for role in ("bos", "eos"):
        usual = role == "bos" and file.setting("tokenizer.ggml.model") == "llama"
        added = file.setting(f"tokenizer.ggml.add_{role}_token", usual)
        settings[f"add_{role}_token"] = added and f"{role}_token" in settings
    names: list[str] = file.setting("tokenizer.chat_templates", [])
    templates: dict[str, str] = {name: file.setting(f"tokenizer.chat_template.{name}") for name in names}
    if default := file.setting("tokenizer.chat_template", ""):
        templates["default"] = default
    settings["chat_template"] = templates if names else default or None
    return settings | {key: value for key, value in config_options(options).items() if key != "gguf_file"}


def byte_level_split(pattern: str, cuts: Sequence[str] = ()) -> pre_tokenizers.PreTokenizer:
    """Cuts text after each match of `cuts`, then splits it by `pattern`, and spells it in bytes."""
    return pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(cut), "merged_with_previous") for cut in cuts),
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def bpe_tokenizer(
    file: GgufFile, settings: Keys, splits: Mapping[str, pre_tokenizers.PreTokenizer]
) -> TokenizersBackend:
    """`splits` go by the names in `tokenizer.ggml.pre`, since a file does not hold its pattern."""
    rows, model = vocabulary(file), file.metadata.get("tokenizer.ggml.model")
    ids = {text: index for index, (text, _, _) in reversed(list(enumerate(rows)))}
    added = {text: kind != USER_DEFINED for text, kind, _ in rows if kind in (UNKNOWN, CONTROL, USER_DEFINED)}
    if model == "llama":
        backend, markers = _sentencepiece(file, rows, ids, settings.get("unk_token"))
        added |= {text: text.startswith("<|") for text in markers}
    elif model != "gpt2":
        raise unknown_tokenizer(file, "tokenizer.ggml.model")
    elif (split := splits.get(file.setting("tokenizer.ggml.pre", "default"))) is None:
        raise unknown_tokenizer(file, "tokenizer.ggml.pre")
    else:
        merges: list[str] = file.setting("tokenizer.ggml.merges")
        backend = Tokenizer(BPE(ids, [merge.partition(" ")[::2] for merge in merges], ignore_merges=True))
        backend.pre_tokenizer, backend.decoder = split, decoders.ByteLevel()
    backend.add_tokens([AddedToken(text, special=special, normalized=False) for text, special in added.items()])
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer = TokenizersBackend(
        tokenizer_object=backend, **{"model_input_names": ["input_ids", "attention_mask"], **settings}
    )
    tokenizer.update_post_processor()
    return tokenizer


def _sentencepiece(
    file: GgufFile, rows: list[tuple[str, int, float]], ids: dict[str, int], unknown: object
) -> tuple[Tokenizer, list[str]]:
    """Also returns the markers that the converter calls normal tokens, although no merge makes them.

    The file has no merges. A merge's rank follows its result's score, and among equal scores its result's id.
    """
    pieces = [text for text, kind, _ in sorted(rows, key=lambda row: -row[2]) if kind == NORMAL]
    normal = set(pieces)
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in normal and right in normal]
    backend = Tokenizer(BPE(ids, merges, unk_token=unknown and str(unknown), fuse_unk=True, byte_fallback=True))
    prefix = file.setting("tokenizer.ggml.add_space_prefix", True)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefix + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefix)
    made = set(map("".join, merges))
    return backend, [piece for piece in pieces if piece not in made and _MARKER.fullmatch(piece)]


class GgufTokenizer(TokenizersBackend):
    """Reads Jamba's and Nemotron's files. The result is a plain TokenizersBackend, whose saves need no code of ours."""

    @classmethod
    def from_pretrained(cls, repo: Repo, **options: object) -> TokenizersBackend:
        assert (file := open_gguf(repo, options)) is not None
        splits = dict.fromkeys(("tekken", "pixtral"), byte_level_split(_TEKKEN))
        return bpe_tokenizer(file, tokenizer_settings(file, repo, options), splits)
