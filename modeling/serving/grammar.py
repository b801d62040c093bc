"""Writes and compiles the llguidance grammar of a constrained answer: its reasoning, then JSON or tool calls."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import llguidance

from ..chat_formats import KIMI_ARGUMENTS, ChatFormat
from .calls import K3_ARGUMENT_END, is_unquoted, parameters_of
from .limits import MAX_PROPERTIES, MAX_SCHEMA_BYTES, Json, RequestError
from .parser import State
from .request import Chat, Tool
from .schemas import ANNOTATIONS, alternatives, closed, is_plain, listed_values, rewritten, standalone, types_of
from .text import Vocabulary

# Without forcing, the model splits fixed text into tokens as it was trained to, and the tokenizer is never called.
_HEADER = '%llguidance {"no_forcing": true}\nANY: /(?s:.*)/\nGAP: /\\n{1,2}| /\nPAD: /[ \\n]{1,5}/\n'
# One space after a comma or a colon is all the white space, so that a model cannot write it for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PARAMETER_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}
_ARGUMENT_ENDS = {"xml": "\n</parameter>\n", "k3": K3_ARGUMENT_END}
_TYPES = ("string", "number", "boolean", "null", "object", "array")
_STACK_BYTES = 1024 * MAX_SCHEMA_BYTES  # it is only reserved, and is freed with its thread
_SIZING = threading.Lock()
_KEPT_GRAMMARS = 16  # an agent sends the same tools and schema in every turn


class _Tokens:
    """The vocabulary as llguidance's TokenizerWrapper reads it. A token that the answer's text hides is special."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], end_tokens: Sequence[int]) -> None:
        self.eos_token_id, self.special_token_ids = end_tokens[0], sorted(hidden.union(end_tokens))
        self.tokens = list(vocabulary.pieces)
        for token in self.special_token_ids:
            self.tokens[token] = b"\xff" + (self.tokens[token] or b"<end>")
        self._of_byte = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


class Grammars:
    """Compiles the grammars of one model. Several threads may use it, and compiling releases the GIL."""

    def __init__(
        self, vocabulary: Vocabulary, format: ChatFormat, hidden: frozenset[int], end_tokens: Sequence[int]
    ) -> None:
        self._format = format
        self._marker_ids = vocabulary.marker_ids(format.markers)
        self._tokenizer, self._compiled = None, lru_cache(_KEPT_GRAMMARS)(self._new_matcher)
        if end_tokens:
            tokens = llguidance.TokenizerWrapper(_Tokens(vocabulary, hidden, end_tokens))
            self._tokenizer = llguidance.LLTokenizer(tokens, eos_token=list(end_tokens))

    def matcher(self, chat: Chat, state: State) -> llguidance.LLMatcher | None:
        """None if anything goes. `state` is where the prompt leaves the answer. Requests share it, so use a copy."""
        strict = any(tool.strict for tool in chat.callable_tools)
        narrowed = len(chat.callable_tools) < len(chat.tools)
        if chat.schema is None and not (strict or narrowed or chat.tool_choice == "required"):
            return None
        field = chat.schema_field if chat.schema is not None else "tools"
        if self._tokenizer is None:
            raise RequestError(f"`{field}` needs a model with an end token. Give its config an eos_token_id.", field)
        try:
            return self._compile(chat, state, guides_all=chat.tool_choice == "required")
        except RequestError:
            if chat.tool_choice != "required" or all(tool.strict for tool in chat.callable_tools):
                raise
            return self._compile(chat, state, guides_all=False)  # a tool that is not strict is promised no schema

    def _compile(self, chat: Chat, state: State, guides_all: bool) -> llguidance.LLMatcher:
        writer = _Writer(self._format, self._marker_ids, chat, guides_all)
        matcher = self._compiled(writer.grammar(state))
        if matcher.is_error():
            error = matcher.get_error().splitlines()[0]
            line = re.match(r"at (\d+)\(\d+\): ", error)
            field = writer.fields.get(int(line[1]) if line else 0) or " or ".join(dict.fromkeys(writer.fields.values()))
            reason = error[line.end() if line else 0 :][:400]
            raise RequestError(f"The schema of `{field or 'tools'}` cannot be enforced: {reason}", field or "tools")
        return matcher

    def _new_matcher(self, grammar: str) -> llguidance.LLMatcher:
        assert self._tokenizer is not None
        return _on_deep_stack(partial(_first_masked, self._tokenizer, grammar))


def _first_masked(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    limits = llguidance.LLParserLimits(max_items_in_row=5 * MAX_PROPERTIES, verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # a schema that nothing matches shows only now
    return matcher


def _on_deep_stack(build: Callable[[], llguidance.LLMatcher]) -> llguidance.LLMatcher:
    """llguidance follows references by recursion. On a usual stack, a long chain of them would kill the process."""
    with ThreadPoolExecutor(1) as thread:
        with _SIZING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                built = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return built.result()


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _without(marker: str) -> str:
    return f"(ANY & ~(ANY {_quoted(marker)} ANY))"


class _Writer:
    """Writes one grammar in Lark's syntax. `fields` has the request's field for each line that holds a schema."""

    def __init__(self, format: ChatFormat, marker_ids: dict[str, int], chat: Chat, guides_all: bool) -> None:
        self.fields: dict[int, str] = {}
        self._format, self._marker_ids, self._chat, self._guides_all = format, marker_ids, chat, guides_all
        self._lines = _HEADER.splitlines()
        self._lexemes: dict[str, str] = {}
        self._places = {tool.name: index for index, tool in enumerate(chat.tools)}
        self._field, self._size = "tools", 0

    def grammar(self, state: State) -> str:
        is_free = self._chat.schema is None and self._chat.tool_choice != "required"
        start = self._free_answer(state) if is_free else self._bound_answer(state)
        return "\n".join([*self._lines, f"start: {start}"])

    def _rule(self, body: str, lazy: bool = False) -> str:
        self._lines.append(f"r{len(self._lines)}{'[lazy]' * lazy}: {body}")
        return f"r{len(self._lines) - 1}"

    def _lexeme(self, body: str) -> str:
        if body not in self._lexemes:
            self._lexemes[body] = f"L{len(self._lines)}"
            self._lines.append(f"{self._lexemes[body]}: {body}")
        return self._lexemes[body]

    def _until(self, marker: str) -> str:
        return self._rule(f"ANY {_quoted(marker)}", lazy=True)

    def _fixed(self, text: str) -> str:
        """A marker that has a token of its own must be that token, even where the model had something else in mind."""
        parts = re.split(r"(<[^<>]+>)", text)
        for index in range(len(parts) - 2, 0, -2):
            if parts[index] not in self._marker_ids:
                parts[index - 1 : index + 2] = ["".join(parts[index - 1 : index + 2])]
        return " ".join(f"<[{self._marker_ids[part]}]>" if i % 2 else _quoted(part) for i, part in enumerate(parts))

    def _spend(self, size: int) -> None:
        """A part that several references point at counts each time, since it is written out each time."""
        self._size += size
        if self._size > MAX_SCHEMA_BYTES:
            raise RequestError(
                f"With `{self._field}`, the schemas to enforce have more than {MAX_SCHEMA_BYTES:,} bytes. "
                "Shorten them, or make fewer tools strict.",
                self._field,
            )

    def _check_width(self, schema: dict[str, Json]) -> dict[str, Json]:
        """The time to compile an object grows with the square of its optional properties."""
        if isinstance(properties := schema.get("properties"), dict) and len(properties) > MAX_PROPERTIES:
            message = f"An object in `{self._field}` has more than {MAX_PROPERTIES:,} properties. Split it."
            raise RequestError(message, self._field)
        return schema

    def _json(self, schema: Json, lenient: bool = False) -> str:
        schema = {} if schema is True else schema if isinstance(schema, dict) else {"allOf": [schema]}
        self._spend(len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False)))
        rewritten(schema, self._check_width)
        text = json.dumps({**closed(schema), "x-guidance": {**_JSON_OPTIONS, "lenient": lenient}})
        self.fields[len(self._lines) + 1] = self._field
        return self._rule(f"%json {text}")

    def _free_answer(self, state: State) -> str:
        """Any text, in which a call follows the tools' schemas."""
        format = self._format
        assert format.calls is not None
        if not self._chat.callable_tools:
            return self._lexeme(_without(format.calls.begin))
        reasoning = self._until(format.think_end) if state == "reasoning" and not format.call_ends_reasoning else ""
        return f"{reasoning} ({self._until(format.calls.begin)} {self._call()})* ANY"

    def _bound_answer(self, state: State) -> str:
        """Reasoning, then nothing but the JSON value or the calls."""
        format, chat, answers, early = self._format, self._chat, [], ""
        if chat.schema is not None and chat.tool_choice != "required":
            self._field = chat.schema_field
            answers.append(self._json(chat.schema))
        if format.calls and chat.callable_tools:
            calls, call = format.calls, self._call()
            begin = self._fixed(calls.begin)
            several = chat.parallel_calls and calls.body != "list"
            more = f"({'GAP?' * format.padded} {begin} {call})*" if several else ""
            rest = self._rule(f"{call} {more} {self._fixed(''.join(calls.after))} {'GAP?' * format.padded}")
            answers.append(f"{self._fixed(''.join(calls.before))} {begin} {rest}")
            early = f"| {self._until(calls.begin)} {rest}" if format.call_ends_reasoning else ""
        answer = self._rule(f"{'GAP?' * format.padded} ({' | '.join(answers)})")
        if state != "reasoning" and not (state == "start" and format.reasons):
            return answer
        reasoned = self._rule(f"{self._until(format.think_end)} {self._fixed(format.answer_begin)} {answer} {early}")
        return reasoned if state == "reasoning" else f"{self._fixed(format.think_begin)} {reasoned} | {answer}"

    def _call(self) -> str:
        """What follows a call's first marker, up to and including its last."""
        calls = self._format.calls
        assert calls is not None
        one = self._rule(" | ".join(self._call_of(calls.body, tool) for tool in self._chat.callable_tools))
        if calls.body == "list":
            more = f'("," PAD? {one})*' if self._chat.parallel_calls else ""
            one = f'"[" PAD? {one} {more} PAD? "]"'
        elif calls.body == "json":
            one = f"GAP? {one} GAP?"
        return self._rule(f"{one} {self._fixed(calls.end)}")

    def _call_of(self, style: str, tool: Tool) -> str:
        self._field = f"tools[{self._places[tool.name]}]"
        guided = tool.strict or self._guides_all
        if style == "xml":
            head = _quoted(f"\n<function={tool.name}>\n")
            return self._rule(" ".join([head, self._arguments(style, tool, guided), _quoted("</function>\n")]))
        if style == "k3":
            head = _quoted(f' tool="{tool.name}" index=') + ' /"[0-9]{1,4}"/ ' + self._fixed("<|sep|>")
            return self._rule(f"{head} {self._arguments(style, tool, guided)}")
        arguments = self._json({"type": "object", **(tool.parameters if guided else {})}, lenient=not tool.strict)
        if style == "kimi":
            head = f"{_quoted(f'functions.{tool.name}:')} /[0-9]{{1,4}}/ {self._fixed(KIMI_ARGUMENTS)}"
            return self._rule(f"{head} {arguments}")
        head = self._lexeme(' " "? '.join(map(_quoted, ['{"name":', f'"{tool.name}",', '"arguments":', ""])))
        return self._rule(f'{head} {arguments} "}}"')

    def _arguments(self, style: str, tool: Tool, guided: bool) -> str:
        """The arguments of a format that writes each between markers of its own, in the order of the schema."""
        schema = self._check_width(parameters_of(tool))
        properties, required = schema.get("properties", {}), schema.get("required", [])
        unknown = sorted(schema.keys() - ANNOTATIONS - _PARAMETER_KEYWORDS)
        sound = isinstance(properties, dict) and isinstance(required, list)
        names: list[Json] = [*properties, *required] if sound else [None]
        if not all(isinstance(name, str) and re.fullmatch(r"[^<>\n]+", name) for name in names):
            unknown.append("properties")
        if not names and isinstance(schema.get("additionalProperties"), dict):
            unknown.append("additionalProperties")
        if unknown and tool.strict:
            raise RequestError(
                f"This model writes each argument apart, so `{unknown[0]}` cannot be enforced as it stands at the top "
                f"of `{self._field}`. List plain properties there, or turn `strict` off.",
                self._field,
            )
        if not guided or unknown or not (names or tool.strict or "properties" in schema):
            return f"{self._any_argument(style)}*"
        others, needed = schema.get("additionalProperties", True), set(required)
        return " ".join(
            self._argument(style, name, properties.get(name, others), tool) + "?" * (name not in needed)
            for name in dict.fromkeys(names)
        )

    def _any_argument(self, style: str) -> str:
        if style == "xml":
            return self._rule(r"/<parameter=[^<>\n]+>\n/ " + self._text(style))
        head = f'{self._fixed("<|open|>")} /argument key="[^"<]+" type="[a-z]{{4,7}}"/ {self._fixed("<|sep|>")}'
        return self._rule(f"{head} {self._text(style)}")

    def _text(self, style: str) -> str:
        """An argument's bare text, and its end."""
        return self._lexeme(f"{_without(_ARGUMENT_ENDS[style].strip())} {_quoted(_ARGUMENT_ENDS[style])}")

    def _argument(self, style: str, name: str, schema: Json, tool: Tool) -> str:
        """Each value is a pair: the types that Kimi-K3 may declare for it, and the rule for its text and its end."""
        root, is_xml, end = tool.parameters, style == "xml", _ARGUMENT_ENDS[style]
        options, types = alternatives(schema, root, exact=True), types_of(schema, root)
        values, unquoted = list[tuple[Sequence[str], str]](), is_unquoted(schema, tool)
        self._spend(len(name) + len(str(alternatives(schema, root))) * unquoted)
        if unquoted and not any(is_plain(option, "string") for option in options):
            words = [word for option in options for word in listed_values(option) or ()]
            values.append((["string"], " | ".join(_quoted(word + end) for word in words)))
        elif unquoted or schema is True or (not tool.strict and (not types or "string" in types)):
            values.append((["string"] if types <= {"string", "null"} and types else _TYPES, self._text(style)))
        else:
            declared = sorted({"number" if kind == "integer" else kind for kind in types} & set(_TYPES)) or _TYPES
            values.append((declared, f"{self._json(standalone(schema, root), not tool.strict)} {self._fixed(end)}"))
            if is_xml and any(is_plain(option, "boolean") for option in options):
                values.append(([], f'("True" | "False") {_quoted(end)}'))
        if any(is_plain(option, "null") for option in options):
            values.append((["null"], _quoted(("None" if is_xml else "null") + end)))
        if is_xml:
            head = _quoted(f"<parameter={name}>\n")
            return self._rule(f"{head} ({' | '.join(rule for _, rule in values)})")
        key = name.replace("&", "&amp;").replace('"', "&quot;")
        typed = [
            f"({' | '.join(_quoted(json.dumps(kind)) for kind in kinds)}) {self._fixed('<|sep|>')} ({rule})"
            for kinds, rule in values
        ]
        head = self._fixed(f'<|open|>argument key="{key}" type=')
        return self._rule(f"{head} ({' | '.join(typed)})")
