"""From tokens to text, as they arrive: each token's bytes, whole characters, and stop strings."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """pieces: the bytes of each of the model's `size` tokens. An id that the tokenizer lacks has none.

    added: the id of each token that the tokenizer matches before it splits the text.
    drops_first_space: whether the tokenizer decodes a text without its first space, as SentencePiece does.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if index < size}
        self.added = {token.content: index for index, token in added.items()}
        special = {index for index, token in added.items() if token.special}.union(tokenizer.all_special_ids)
        self.special = frozenset(index for index in special if index < size)
        names = tokenizer.convert_ids_to_tokens(list(range(min(size, max(tokenizer.get_vocab().values()) + 1))))
        join = tokenizer.convert_tokens_to_string
        # After another token, a token is decoded as it is within a text.
        self.pieces = [b"" if name is None else _bytes_of(name, join(["a", name])[1:]) for name in names]
        self.pieces += [b""] * (size - len(names))
        spaced = (name for name, piece in zip(names, self.pieces) if piece[:1] == b" " and name != "<0x20>")
        self.drops_first_space = not join([next(spaced, " ")]).startswith(" ")
        for text, index in self.added.items():
            self.pieces[index] = text.encode()

    def marker_ids(self, markers: Iterable[str]) -> dict[str, int]:
        """The added tokens that these markers are made of."""
        parts = {part for marker in markers for part in re.findall(r"<[^<>]+>", marker)}
        return {part: self.added[part] for part in parts if part in self.added}

    def characters(self, token: int) -> int:
        """How many characters of the text begin in this token."""
        return 0 if token in self.special else sum(byte & 0xC0 != 0x80 for byte in self.pieces[token])

    def name(self, token: int) -> str:
        """A token that is no whole character is named by its bytes, as OpenAI names it."""
        try:
            return self.pieces[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.pieces[token])


def _bytes_of(name: str, decoded: str) -> bytes:
    """Decoding loses the bytes of part of a character. The token's name has them, in one of two spellings."""
    if "\ufffd" in decoded:
        if byte := _BYTE_PIECE.fullmatch(name):
            return bytes.fromhex(byte[1])
        if all(letter in _BYTE_OF for letter in name):
            return bytes(_BYTE_OF[letter] for letter in name)
    return decoded.encode()


class Needles:
    """Finds any of some strings in a text that is still growing."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(set(strings))
        self._longest = max(map(len, self._strings), default=0)
        self.search = re.compile("|".join(map(re.escape, reversed(self._strings))) or "(?!)").search
        self._starts = re.compile("|".join({re.escape(string[0]) for string in self._strings}) or "(?!)").finditer

    def undecided(self, text: str) -> int:
        """Where the end of the text begins that may still become one of the strings."""
        for start in self._starts(text, max(0, len(text) - self._longest + 1)):
            tail = text[start.start() :]
            following = bisect_right(self._strings, tail)
            if following < len(self._strings) and self._strings[following].startswith(tail):
                return start.start()
        return len(text)


class TextStream:
    """The text of one answer. What may still become a stop string is held back, so nothing sent is ever wrong.

    Stop strings see the `hidden` tokens too, which the text leaves out. `stop` is the one that has ended the text.
    """

    def __init__(
        self, vocabulary: Vocabulary, stops: Needles | None, hidden: Collection[int], starts_text: bool = False
    ) -> None:
        self.stop: str | None = None
        self._pieces, self._stops, self._hidden = vocabulary.pieces, stops, hidden
        self._drops_space = starts_text and vocabulary.drops_first_space
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""
        self._shown = b""  # one byte for each held character: whether it belongs to the text

    def add(self, tokens: Sequence[int], may_stop: bool = True) -> str:
        """Returns the text that is now certain. A hidden token must come alone."""
        data, shown = b"".join([self._pieces[token] for token in tokens]), tokens[0] not in self._hidden
        if self._drops_space and shown:
            data, self._drops_space = data.removeprefix(b" "), False
        if self._stops is None:
            return self._decode(data) if shown else ""
        text = self._decode(data) if shown else data.decode(errors="replace")
        self._held += text
        self._shown += bytes([shown]) * len(text)
        if may_stop and (found := self._stops.search(self._held)):
            self.stop = found[0]
            return self._release(found.start())
        return self._release(self._stops.undecided(self._held))

    def finish(self) -> str:
        return "" if self.stop is not None else self._release(len(self._held)) + self._decode(b"", True)

    def _release(self, count: int) -> str:
        text, shown = self._held[:count], self._shown[:count]
        self._held, self._shown = self._held[count:], self._shown[count:]
        return "".join(letter for letter, kept in zip(text, shown) if kept) if 0 in shown else text
