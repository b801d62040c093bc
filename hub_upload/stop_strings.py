"""Ends an answer before the first of some strings, as OpenAI's API does, on a stream of tokens."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_CONTEXT = 4  # tokens that are decoded before new ones, since a token's text can depend on those before it


class StopStrings:
    """`tokens` may be sent. A token whose text could still turn out to begin a stop string is held back."""

    def __init__(self, strings: str | Sequence[str], tokenizer: PreTrainedTokenizerBase) -> None:
        self._strings, self._tokenizer = [strings] if isinstance(strings, str) else strings, tokenizer
        if not isinstance(self._strings, list | tuple) or not all(isinstance(s, str) and s for s in self._strings):
            raise ValueError(f"`stop` is {strings!r}. It must be a string or a list of strings, none of them empty.")
        self.tokens: list[int] = []
        self.stopped = False

    def take(self, generated: list[int], last: bool) -> None:
        """`generated` is all tokens so far."""
        held = generated[len(self.tokens) :]
        text = self._text(held)
        found = [text.index(string) for string in self._strings if string in text]
        if found:
            self.stopped, end = True, min(found)
        elif last:
            self.tokens += held
            return
        else:
            whole = text.rstrip("\ufffd")  # a character may be split over several tokens
            end = next(i for i in range(len(whole) + 1) if any(s.startswith(whole[i:]) for s in self._strings))
        count = next(n for n in range(len(held), -1, -1) if text[:end].startswith(self._text(held[:n])))
        rest = text[len(self._text(held[:count])) : end] if found else ""
        self.tokens += held[:count] + (self._tokenizer.encode(rest, add_special_tokens=False) if rest else [])

    def _text(self, tokens: list[int]) -> str:
        before = self.tokens[-_CONTEXT:]
        start = len(self._tokenizer.decode(before, skip_special_tokens=True))
        return self._tokenizer.decode(before + tokens, skip_special_tokens=True)[start:]
