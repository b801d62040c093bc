"""Kimi's tokenizer: the ranks of `tiktoken.model` as a `tokenizers` BPE, with Kimi's own split pattern."""

import base64
from pathlib import Path
from typing import cast

from tokenizers import AddedToken, Tokenizer, decoders
from tokenizers.models import BPE
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..compat.gguf import Repo
from ..loading.files import CheckpointError, read_text
from ..loading.gguf.file import open_gguf
from ..loading.gguf.tokenizer import bpe_tokenizer, byte_level_split, tokenizer_settings
from .chat_kimi_linear import MARKERS, PLACEHOLDER, Chat, Rendered, apply_k3_chat, with_call_ids

RESERVED_IDS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
# Kimi first cuts text every 400,000 characters, and then every 25,000 within a run of spaces or of anything else.
CUTS = [
    r"\G(?:[\s\S]{100000}){4}",
    "|".join(rf"(?:\G|(?<!{run})){run}{{25000}}(?={run})" for run in (r"[\s\x1c-\x1f]", r"[^\s\x1c-\x1f]")),
]


def read_ranks(path: Path) -> dict[str, int]:
    """Each token's rank. A token is spelt with one printable character a byte, as ByteLevel spells it."""
    spelling, ranks = bytes_to_unicode(), {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(spelling)] = int(rank)
            except ValueError:
                raise CheckpointError(f"Line {number} of {path} is not base64 and a rank. Download it again.") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(spelling.values()):
        raise CheckpointError(f"{path} must rank all 256 bytes, and count from 0 without a gap. Download it again.")
    return ranks


def merges_of(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """The one merge that can make each token: the last when tiktoken's rule runs on that token alone.

    Listing every split of a token, as transformers' converter does, breaks ties in another order than tiktoken.
    """
    merges, never = [], len(ranks)
    for token in sorted(ranks, key=ranks.__getitem__):
        parts = list(token)
        while len(parts) > 2:
            joined = [ranks.get(left + right, never) for left, right in zip(parts, parts[1:])]
            if (best := min(joined)) == never:
                break
            at = joined.index(best)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            merges.append((parts[0], parts[1]))
    return merges


def build_backend(ranks: dict[str, int], named: dict[int, AddedToken]) -> Tokenizer:
    backend = Tokenizer(BPE(ranks, merges_of(ranks), ignore_merges=True))
    backend.pre_tokenizer = byte_level_split(PATTERN, CUTS)
    backend.decoder = decoders.ByteLevel()
    ids = range(len(ranks), max(len(ranks) + RESERVED_IDS, max(named, default=0) + 1))
    if len(ids) > len(named) + RESERVED_IDS or min(named, default=len(ranks)) < len(ranks):
        raise CheckpointError(
            f"tiktoken.model has {len(ranks)} ranks, but tokenizer_config.json names the ids {min(named)} to "
            f"{max(named)}, which must follow them. Download both files again."
        )
    backend.add_tokens([named.get(i) or AddedToken(f"<|reserved_token_{i}|>", special=True) for i in ids])
    return backend


class TikTokenTokenizer(TokenizersBackend):
    vocab_files_names = {"vocab_file": "tiktoken.model", "tokenizer_file": "tokenizer.json"}
    chat_template: str | dict[str, str] | None
    model_input_names = ["input_ids", "attention_mask"]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Repo, *args: object, **kwargs: object) -> TokenizersBackend:
        if (file := open_gguf(pretrained_model_name_or_path, kwargs)) is None:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        settings = tokenizer_settings(file, pretrained_model_name_or_path, kwargs)
        return bpe_tokenizer(file, settings, {"kimi-k2": byte_level_split(PATTERN, CUTS)})

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: object) -> dict[str, object]:
        return kwargs  # the inherited conversion of tiktoken.model splits text by GPT-4's pattern

    def __init__(self, vocab_file: str | None = None, **kwargs: object) -> None:
        kwargs.pop("auto_map", None)  # it names the files of the repo that we were loaded from
        if vocab_file is not None:
            named = cast(dict[int, AddedToken], kwargs.get("added_tokens_decoder", {}))
            backend = build_backend(read_ranks(Path(vocab_file)), named)
            self._tokenizer, kwargs["tokenizer_file"] = backend, None
        elif not kwargs.get("tokenizer_file"):
            raise ValueError(f"{kwargs.get('name_or_path')} has no tiktoken.model. Copy it from the base model.")
        super().__init__(**kwargs)
        if not self.chat_template and self.added_tokens_encoder.keys() >= set(MARKERS):
            self.chat_template = PLACEHOLDER

    def apply_chat_template(self, conversation: Chat | list[Chat], *args: object, **kwargs: object) -> Rendered:
        """As in transformers. Kimi-K3 has no Jinja template, and its format is known by its markers."""
        template = kwargs.get("chat_template") or self.chat_template
        if template == PLACEHOLDER:
            return apply_k3_chat(self, conversation, *args, **{**kwargs, "chat_template": None})  # type: ignore[arg-type]
        if "<|tool_call_begin|>" in str(template) and isinstance(conversation, list):
            chats = [with_call_ids(chat) if isinstance(chat, list) else chat for chat in conversation]
            conversation = with_call_ids(cast(Chat, chats))  # it leaves the chats of a batch as they are
        return super().apply_chat_template(conversation, *args, **kwargs)

    def save_pretrained(self, *args: object, **kwargs: object) -> tuple[str, ...]:
        """The placeholder is not saved, since other engines would take it for the template."""
        template = self.chat_template
        try:
            self.chat_template = None if template == PLACEHOLDER else template
            return super().save_pretrained(*args, **kwargs)
        finally:
            self.chat_template = template
