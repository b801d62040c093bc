"""From text to token ids, where a marker that a client wrote must stay text, and no length stalls the server."""

import re
import secrets
from collections.abc import Callable

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from ..chat_formats import ChatFormat
from .limits import Json, RequestError

_CHUNK = 2**15  # characters
_CHUNK_SLACK = 16  # tokens that a cut through the text may add
_FIRST_STAND_IN = 0xDB80  # of the lone surrogates, which no request can hold


def too_long(tokens: str, limit: int, field: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {limit} tokens, and the prompt is too long: `{field}` has {tokens} "
        "tokens. Shorten it.",
        field,
        code="context_length_exceeded",
    )


def _any_of(strings: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(strings, key=len, reverse=True))) or '(?!)'})")


class Encoder:
    """A marker is an added token that is special, stands in the template, or is spelt `<|...|>`.

    `disguise` swaps the characters that begin markers for stand-ins. So after rendering, the markers that are still
    whole are the template's, even if the template has joined or cut the client's strings.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, format: ChatFormat) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        special, known = set(tokenizer.all_special_ids), template + "".join(format.markers)
        self._ids = {
            token.content: index
            for index, token in added.items()
            if (token.special or index in special) and re.search(r"[^\w\s]", token.content)
            or re.fullmatch(r"<\|\S+\|>", token.content)
            or (re.fullmatch(r"[<\[]\S+[>\]]", token.content) and token.content in known)
        }  # fmt: skip
        self._texts = {index: text for text, index in self._ids.items()}
        self._markers, self._own = _any_of(list(self._ids)), _any_of(list(format.markers))
        starts = sorted({"<", "|", *(re.findall(r"[^\w\s]", marker)[0] for marker in self._ids)})
        self._stand_ins = {letter: chr(_FIRST_STAND_IN + place) for place, letter in enumerate(starts)}
        if tokenizer.is_fast:
            self._build_aliased(added)

    def _build_aliased(self, added: dict[int, AddedToken]) -> None:
        """The same tokenizer, but each marker has a secret name. It then reads the marker's usual name as text."""
        backend, secret = self._tokenizer.backend_tokenizer, secrets.token_hex(8)
        self._aliased = Tokenizer(backend.model)
        self._aliased.normalizer, self._aliased.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self._aliases = {text: f"<{secret}{index}>" for text, index in self._ids.items()}
        names = {index: self._aliases.get(token.content, token.content) for index, token in added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self._aliased.add_tokens(
            [AddedToken(names[i], **{flag: getattr(token, flag) for flag in flags}) for i, token in added.items()]
        )
        self._original = {self._aliased.token_to_id(name): index for index, name in names.items()}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def check_length(self, text: str, limit: int, field: str) -> None:
        """Refuses a text that is far too long, at the cost of tokenising little more than `limit` tokens."""
        count = 0
        if len(text) > max(limit, _CHUNK):
            stride = _CHUNK * min(8, limit // _CHUNK + 1)  # a fast tokenizer takes the chunks in parallel
            for start in range(0, len(text), stride):
                chunks = [text[at : at + _CHUNK] for at in range(start, min(len(text), start + stride), _CHUNK)]
                rows = self._tokenizer(chunks, add_special_tokens=False, verbose=False)["input_ids"]
                count += sum(len(row) - _CHUNK_SLACK for row in rows)
                if count > limit:
                    raise too_long(f"more than {count}", limit, field)

    def disguise(self, value: Json, keeps_own: bool = False) -> Json:
        """`keeps_own` leaves the markers of reasoning and of calls, which an assistant's text may hold."""
        if isinstance(value, list):
            return [self.disguise(item) for item in value]
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if keeps_own:
            return "".join(part if i % 2 else self.disguise(part) for i, part in enumerate(self._own.split(value)))
        for letter, stand_in in self._stand_ins.items():
            value = value.replace(letter, stand_in)
        return value

    def reveal(self, text: str) -> str:
        for letter, stand_in in self._stand_ins.items():
            # A template that prints a list or a dict gets Python's escape for a stand-in.
            text = text.replace(stand_in, letter).replace(ascii(stand_in)[1:-1], letter)
        return text

    def encode_chat(self, disguised: str, render_plainly: Callable[[], str]) -> list[int]:
        """A chat in which no client wrote a marker gets exactly the ids that `apply_chat_template` gives it."""
        parts = self._markers.split(disguised)  # text, marker, text, ...
        parts[::2] = map(self.reveal, parts[::2])
        if not any(map(self._markers.search, parts[::2])):
            return self.encode(disguised if "".join(parts) == disguised else render_plainly())
        if self._tokenizer.is_fast:
            parts[1::2] = map(self._aliases.__getitem__, parts[1::2])
            return self._encode_aliased("".join(parts))
        rows = [[self._ids[part]] if i % 2 else self.encode_as_text(part) for i, part in enumerate(parts)]
        return [token for row in rows for token in row]

    def encode_as_text(self, text: str) -> list[int]:
        if self._tokenizer.is_fast:
            return self._encode_aliased(text)
        names = self._tokenizer.tokenize(text, split_special_tokens=True)
        return [part for token in self._tokenizer.convert_tokens_to_ids(names) for part in self._spelt(token)]

    def _encode_aliased(self, text: str) -> list[int]:
        ids = []
        for token in self._aliased.encode_batch_fast([text], add_special_tokens=False)[0].ids:  # it releases the GIL
            ids += [self._original[token]] if token in self._original else self._spelt(token)
        return ids

    def _spelt(self, token: int) -> list[int]:
        """A vocabulary such as PLaMo's also has its markers as ordinary pieces. They become single characters."""
        if token not in self._texts:
            return [token]
        if self._tokenizer.is_fast:
            return [piece.id for letter in self._texts[token] for piece in self._aliased.model.tokenize(letter)]
        return [part for letter in self._texts[token] for part in self.encode(letter)]
