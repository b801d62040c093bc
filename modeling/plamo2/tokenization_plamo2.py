"""PLaMo 2's tokenizer: the best-scoring split of the text into the pieces of `tokenizer.jsonl`."""

import json
from pathlib import Path

from tokenizers import AddedToken
from tokenizers.models import Unigram
from transformers import PreTrainedTokenizer

from ..compat.gguf import Repo
from ..loading.files import CheckpointError, read_json, read_text
from ..loading.gguf.file import open_gguf
from ..loading.gguf.tokenizer import BYTE, CONTROL, UNKNOWN, tokenizer_settings, unknown_tokenizer, vocabulary

VOCABULARY = "tokenizer.jsonl"
FALLBACK_SCORE = -10_000_000
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
BYTE_OF = {piece: bytes([byte]) for byte, piece in enumerate(BYTE_PIECES)}


def parse_vocabulary(text: str, path: str) -> tuple[list[str], dict[str, int]]:
    """The pieces by id, and the integer score of each that can match text."""
    pieces, scores = [], {}
    for number, line in enumerate(text.rstrip().split("\n"), 1):
        try:
            piece, score, kind, *_ = json.loads(line)
            if kind != "BYTE":
                scores[piece] = round(float(score) * 10000)
            pieces.append(piece)
        except (ValueError, TypeError, OverflowError):
            raise CheckpointError(f"Line {number} of {path} is not [piece, score, type]. Download it again.") from None
    if absent := set(BYTE_PIECES) - set(pieces):
        raise CheckpointError(f"{path} lacks the byte piece {min(absent)}. Download it again.")
    return pieces, scores


class Plamo2Tokenizer(PreTrainedTokenizer):
    """Runs Unigram on reversed text, since PLaMo breaks ties by the first piece's length and Unigram by the last's."""

    vocab_files_names = {"vocab_file": VOCABULARY}
    model_input_names = ["input_ids", "attention_mask"]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Repo, *args: object, **kwargs: object) -> "Plamo2Tokenizer":
        if (file := open_gguf(pretrained_model_name_or_path, kwargs)) is None:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if file.metadata.get("tokenizer.ggml.model") != "plamo2":
            raise unknown_tokenizer(file, "tokenizer.ggml.model")
        rows, names = vocabulary(file), {UNKNOWN: "UNKNOWN", CONTROL: "CONTROL", BYTE: "BYTE"}
        lines = ([piece, score, names.get(kind, "NORMAL")] for piece, kind, score in rows)
        markers = {index: row[0] for index, row in enumerate(rows) if row[1] in (UNKNOWN, CONTROL)}
        return cls(
            vocabulary_text="".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines),
            added_tokens_decoder={index: AddedToken(text, special=True) for index, text in markers.items()},
            **tokenizer_settings(file, pretrained_model_name_or_path, kwargs),  # type: ignore[arg-type]
        )

    def __init__(
        self,
        vocab_file: str | None = None,
        add_bos_token: bool = False,
        add_eos_token: bool = False,
        vocabulary_text: str = "",
        **kwargs: object,
    ) -> None:
        """`vocabulary_text` stands in for the content of `vocab_file`."""
        if vocab_file is None and not vocabulary_text:
            raise ValueError(f"{kwargs.get('name_or_path')} has no {VOCABULARY}. Copy it from the base model.")
        self.vocabulary_text = vocabulary_text if vocab_file is None else read_text(Path(vocab_file))
        self.pieces, scores = parse_vocabulary(self.vocabulary_text, vocab_file or str(kwargs.get("name_or_path")))
        self.ids = {piece: index for index, piece in enumerate(self.pieces)}
        # Unigram scores an unknown character by its own rule. So each character that a piece could cover gets an entry
        # with PLaMo's score; the rest have no alternative. Entries up to `last_fallback` are spelt in bytes.
        fallbacks = sorted(c for c in set("".join(scores)) if scores.get(c, FALLBACK_SCORE - 1) < FALLBACK_SCORE)
        self.last_fallback = len(fallbacks)
        for character in fallbacks:
            scores.pop(character, None)
        entries = [(piece, FALLBACK_SCORE) for piece in ["", *fallbacks]]
        self.backwards = Unigram(entries + [(piece[::-1], score) for piece, score in scores.items()], unk_id=0)
        self.add_bos_token, self.add_eos_token = add_bos_token, add_eos_token
        kwargs.pop("auto_map", None)  # it names the files of the repo that we were loaded from
        markers = {f"{name}_token": f"<|plamo:{name}|>" for name in ("unk", "bos", "eos", "pad")}
        super().__init__(**{**markers, **kwargs})

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    def get_vocab(self) -> dict[str, int]:
        return {**self.ids, **self.added_tokens_encoder}

    def _tokenize(self, text: str, **kwargs: object) -> list[str]:
        tokens = []
        for token in reversed(self.backwards.tokenize(text[::-1])):
            piece = token.value[::-1]
            tokens += [piece] if token.id > self.last_fallback else [BYTE_PIECES[byte] for byte in piece.encode()]
        return tokens

    def _convert_token_to_id(self, token: str) -> int:
        return self.ids.get(token, 0)

    def _convert_id_to_token(self, index: int) -> str:
        """The embedding may have more rows than there are pieces."""
        return self.pieces[index] if 0 <= index < len(self.pieces) else self.unk_token

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return b"".join(BYTE_OF.get(token) or token.encode() for token in tokens).decode(errors="replace")

    def _framed(self, texts: tuple[list[int] | None, ...], bos: int, eos: int) -> list[int]:
        start, end = [bos] * self.add_bos_token, [eos] * self.add_eos_token
        return [item for text in texts if text is not None for item in start + text + end]

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        return self._framed((token_ids_0, token_ids_1), self.bos_token_id, self.eos_token_id)

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if already_has_special_tokens:
            return super().get_special_tokens_mask(token_ids_0, token_ids_1, True)
        return self._framed(tuple(ids and [0] * len(ids) for ids in (token_ids_0, token_ids_1)), 1, 1)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-{VOCABULARY}" if filename_prefix else VOCABULARY)
        path.unlink(missing_ok=True)  # never write through a link into the hub cache
        path.write_bytes(self.vocabulary_text.encode())
        return (str(path),)

    def _save_pretrained(self, save_directory: str, file_names: tuple[str, ...], **kwargs: object) -> tuple[str, ...]:
        """transformers leaves these two flags out of tokenizer_config.json, and we have no other place for them."""
        path = Path(file_names[0])
        settings = {**read_json(path), "add_bos_token": self.add_bos_token, "add_eos_token": self.add_eos_token}
        path.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
        return super()._save_pretrained(save_directory, file_names, **kwargs)
