"""Reads the text between a tool call's markers, in each format."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from ..chat_formats import KIMI_ARGUMENTS
from .limits import Json, read_json
from .request import Tool
from .schemas import ANNOTATIONS, alternatives, is_plain, json_type, listed_values, resolve, types_of

# What a call's text begins with. Before anything else, the marker was only mentioned.
LEADS = {"xml": "<function=", "json": "{", "list": "[", "kimi": "", "k3": 'tool="'}
K3_ARGUMENT_END = "<|close|>argument<|sep|>"

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_XML_CALL = re.compile(r"<function=([^>\n]+)>\s*(.*)", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_KIMI_HEAD = re.compile(r"(?:functions\.)?(\S+?)(?::\d+)?")
_K3_CALL = re.compile(r'tool="([^"]+)"[^<]*<\|sep\|>(.*)', re.DOTALL)
_K3_ARGUMENT = re.compile(
    rf'\s*<\|open\|>argument key="([^"]*)" type="(\w+)"<\|sep\|>(.*?){re.escape(K3_ARGUMENT_END)}', re.DOTALL
)
_K3_JSON = re.compile(r"<\|open\|>json[^<]*<\|sep\|>(.*)<\|close\|>json<\|sep\|>", re.DOTALL)


class Call(NamedTuple):
    """`arguments` is a JSON object's text."""

    name: str
    arguments: str
    id: str = ""


class Unfinished(Exception):
    """The end marker stands within a value, so the call goes on."""


def read_calls(style: str, body: str, tools: Mapping[str, Tool]) -> list[Call]:
    """Raises a ValueError if the text is no call, and Unfinished if more text may still make it one."""
    body = body.strip()
    try:
        if style == "xml":
            calls = [_read_xml(body, tools)]
        elif style == "k3":
            calls = [_read_k3(body, tools)]
        elif style == "kimi":
            head, _, arguments = body.partition(KIMI_ARGUMENTS)
            calls = [(_match(_KIMI_HEAD, head.strip())[1], _loads(arguments or "{}"))]
        else:
            items = _loads(body) if style == "list" else [_loads(body)]
            calls = [(item["name"], item.get("arguments") or {}) for item in items]
        return [_call(name, arguments) for name, arguments in calls]
    except (TypeError, KeyError, RecursionError) as error:
        raise ValueError("The text has not the shape of a call.") from error


def parameters_of(tool: Tool) -> dict[str, Json]:
    """The schema of its arguments, behind a `$ref` if that is all there is."""
    schema = tool.parameters
    target = None if "properties" in schema else resolve(schema.get("$ref"), schema)
    return target if isinstance(target, dict) else schema


def is_unquoted(schema: Json, tool: Tool) -> bool:
    """Whether a strict tool's grammar has this parameter as bare text, which is how the formats write a string.

    Any other is held to its schema as JSON. That includes a string with a pattern, a format or a length, in quotes.
    """
    options = [option for option in alternatives(schema, tool.parameters, exact=True) if not is_plain(option, "null")]
    return bool(options) and all(is_plain(option, "string") or _lists_strings(option) for option in options)


def _is_quoted(schema: Json, tool: Tool | None) -> bool:
    return tool is not None and tool.strict and isinstance(schema, dict) and not is_unquoted(schema, tool)


def _lists_strings(schema: dict[str, Json]) -> bool:
    values = listed_values(schema)
    plain = len(schema.keys() - ANNOTATIONS - {"type"}) == 1 and schema.get("type", "string") == "string"
    return plain and bool(values) and all(isinstance(value, str) for value in values or ())


def _call(name: Json, arguments: Json) -> Call:
    arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("A call needs a name and an object of arguments.")
    text = json.dumps(arguments, ensure_ascii=False)
    name.encode(), read_json(text.encode())  # both come back in a later request, which must not be refused
    return Call(name, text)


def _loads(text: str) -> Json:
    try:
        return json.loads(text, strict=False)  # models write line breaks into strings as they are
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise Unfinished from None
        raise


def _match(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if not (found := pattern.fullmatch(text)):
        raise ValueError("The text has not the shape of a call.")
    return found


def _all_matches(pattern: re.Pattern[str], text: str, opening: str) -> list[re.Match[str]]:
    """The matches that make up the whole text. Each begins with `opening`."""
    found, position = [], 0
    while position < len(text):
        if not (match := pattern.match(text, position)):
            raise Unfinished() if text.startswith(opening, position) else ValueError("Text stands between arguments.")
        found.append(match)
        position = match.end()
    return found


def _parameter_schema(tool: Tool | None, key: str) -> Json:
    if tool is None:
        return None
    schema = parameters_of(tool)
    properties = schema.get("properties")
    return properties[key] if isinstance(properties, dict) and key in properties else schema.get("additionalProperties")


def _read_xml(body: str, tools: Mapping[str, Tool]) -> tuple[str, Json]:
    name, rest = _match(_XML_CALL, body).groups()
    tool, matches = tools.get(name), _all_matches(_XML_PARAMETER, rest.removesuffix("</function>"), "<parameter=")
    return name, {match[1]: _typed(match[2], _parameter_schema(tool, match[1]), tool) for match in matches}


def _typed(text: str, schema: Json, tool: Tool | None) -> Json:
    """Nemotron writes the string "3" like the number, and booleans and None as Python does. The schema decides."""
    root = tool.parameters if tool else None
    types, quoted = types_of(schema, root), _is_quoted(schema, tool)
    if not quoted and any(text in (listed_values(option) or ()) for option in alternatives(schema, root)):
        return text
    try:
        value = _PYTHON_WORDS[word] if (word := text.strip()) in _PYTHON_WORDS else read_json(text.encode())
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    kind = json_type(value)
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return value if quoted or (fits and kind != "string") else text


def _read_k3(body: str, tools: Mapping[str, Tool]) -> tuple[str, Json]:
    name, rest = _match(_K3_CALL, body).groups()
    if whole := _K3_JSON.fullmatch(rest):
        return _unescaped(name), _loads(whole[1])
    tool, arguments = tools.get(_unescaped(name)), {}
    for match in _all_matches(_K3_ARGUMENT, rest, "<|open|>argument"):
        key, kind, text = _unescaped(match[1]), match[2], match[3]
        is_bare = kind == "string" and not _is_quoted(_parameter_schema(tool, key), tool)
        try:
            arguments[key] = text if is_bare else read_json(text.encode())
        except ValueError:
            arguments[key] = text
    return _unescaped(name), arguments


def _unescaped(attribute: str) -> str:
    return attribute.replace("&quot;", '"').replace("&amp;", "&")
