"""Splits an answer's text into reasoning, content and tool calls, while it arrives.

transformers' own parser cannot serve here: it reports a call that was cut off, types no value behind a `$ref`, and
scans its whole buffer with several patterns for each token.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Literal

from ..chat_formats import ChatFormat
from .calls import LEADS, Call, Unfinished, read_calls
from .request import Tool
from .text import Needles

Kind = Literal["reasoning", "content"]
Part = tuple[Kind, str] | Call
# "start" is before the first text, where the model may open its reasoning. "verbatim" is content without markers.
State = Literal["start", "reasoning", "content", "verbatim"]

_PADDING = re.compile(r"\A(?:\s*\n| (?! ))")  # the indentation of a first line is text
_WHOLE_TOKEN = re.compile(r"<\|\w+\|>")


@cache
def _needles(*markers: str) -> Needles:
    return Needles(markers)


class AnswerParser:
    """However the text is cut into pieces, the parts add up to the same. The caller takes them from `parts`.

    A call is reported once it is complete. Without `tools`, the markers of calls are text.
    is_json: the content is held to a schema, so a marker in one of its strings is text.
    continues: the content has begun in the prompt, so its first white space is text.
    """

    def __init__(
        self,
        format: ChatFormat,
        state: State,
        tools: Mapping[str, Tool],
        is_json: bool = False,
        continues: bool = False,
    ) -> None:
        self.parts: list[Part] = []
        self._format, self._tools, self._is_json = format, tools, is_json
        self._calls = format.calls if tools else None
        self._held = ""
        self._call: str | None = None  # the text since a call's marker
        self._searched = 0  # how much of that text holds no end marker
        self._gap = ""  # white space that is padding if a marker follows
        self._between = ""  # the gap before a call, which returns if more content follows
        self._padded = format.padded and bool(self._calls or format.reasons)
        self._at_start = self._padded and not continues
        self._drops_think_end = format.reasons
        self._enter(state)

    @property
    def is_reasoning(self) -> bool:
        return self._state == "reasoning" and self._call is None

    @property
    def is_in_call(self) -> bool:
        return self._call is not None

    @property
    def is_undecided(self) -> bool:
        """Whether the last text may be the beginning of a marker."""
        return bool(self._held)

    def feed(self, text: str) -> None:
        while text:
            text = self._read_text(text) if self._call is None else self._read_call(text)

    def finish(self, cut_off: bool) -> None:
        """A call without its end is dropped if the length has cut it off. Else the model wrote it so, as text."""
        if self._call is not None and self._calls is not None:
            if not cut_off:
                self._write(self._calls.begin + self._call)
        elif not _WHOLE_TOKEN.match(self._held):
            self._write(self._held)
        if self._gap and not self._at_start:
            self._emit(self._gap)

    def _enter(self, state: State) -> None:
        format, begin = self._format, (self._calls.begin,) if self._calls else ()
        self._state = state
        if state == "reasoning":
            self._markers = _needles(format.think_end, *begin * format.call_ends_reasoning)
        elif state == "verbatim":
            self._markers = _needles()
        else:  # a `</think>` that is left in the content has hung agents
            self._markers = _needles(*begin, *format.framing, *[format.think_end] * self._drops_think_end)

    def _read_text(self, text: str) -> str:
        """Reads up to the next marker, and returns what follows it."""
        text, self._held, format = self._held + text, "", self._format
        if self._state == "start":
            if (first := text.lstrip()).startswith(format.think_begin):
                self._padded = self._at_start = format.padded
                self._drops_think_end = True
                self._enter("reasoning")
                return first[len(format.think_begin) :]
            if format.think_begin.startswith(first):
                self._held = text
                return ""
            self._enter("content")
        if self._is_json and self._state == "content" and text.lstrip()[:1] not in ("", "<"):
            self._enter("verbatim")
        if not (found := self._markers.search(text)):
            certain = self._markers.undecided(text)
            self._write(text[:certain])
            self._held = text[certain:]
            return ""
        self._write(text[: found.start()])
        if self._calls and found[0] == self._calls.begin:
            self._call, self._searched = "", 0
        elif self._state == "reasoning":
            self._end_reasoning()
        return text[found.end() :]

    def _end_reasoning(self) -> None:
        self._gap, self._at_start = "", self._padded
        self._enter("content")

    def _read_call(self, text: str) -> str:
        assert self._calls is not None and self._call is not None
        calls, lead = self._calls, LEADS[self._calls.body]
        self._call = body = self._call + text
        if not lead.startswith(body.lstrip()[: len(lead)]):
            self._call = None
            self._write(calls.begin)
            return body
        while (end := body.find(calls.end, self._searched)) >= 0:
            self._searched = end + len(calls.end)
            try:
                found = read_calls(calls.body, body[:end], self._tools)
            except Unfinished:
                continue
            except ValueError:
                self._write(calls.begin + body[: self._searched])
            else:
                if self._state == "reasoning":
                    self._end_reasoning()
                if not self._at_start:
                    self._between, self._gap, self._at_start = self._gap, "", self._padded
                self.parts += found
            self._call = None
            return body[self._searched :]
        self._searched = max(self._searched, len(body) - len(calls.end) + 1)
        return ""

    def _write(self, text: str) -> None:
        if not self._padded:
            return self._emit(text)
        if not (kept := text.rstrip()):
            self._gap += text
            return
        kept, self._gap = self._gap + kept, text[len(kept) :]
        if self._at_start:
            kept, self._between, self._at_start = self._between + _PADDING.sub("", kept), "", False
        self._emit(kept)

    def _emit(self, text: str) -> None:
        if text:
            self.parts.append(("reasoning" if self._state == "reasoning" else "content", text))
