"""Reads a request's JSON so that each field is honoured, or refused by name."""

import json
import re
from collections.abc import Collection

from ..limits import MAX_STOP_LENGTH, MAX_STOPS, MAX_TOOLS, Json, RequestError, read_json
from ..request import Chat, Message, Settings, Tool

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_KINDS = {str: "a string", bool: "true or false", int: "a whole number", float: "a number", list: "an array"}
_LARGEST = 2**63 - 1
_LEAST_TEMPERATURE = 1e-5  # below it, logits would overflow, and sampling is greedy anyway
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


class Fields:
    """One JSON object. Null counts as absent. `close` refuses all that nobody took from it or from its children."""

    def __init__(self, value: Json, path: str = "", family: list["Fields"] | None = None) -> None:
        if not isinstance(value, dict):
            raise RequestError(f"{f'`{path}`' if path else 'The body'} must be a JSON object.", path or None)
        self.value, self._path, self._family = value, path, [] if family is None else family
        self._taken: set[str] = set()
        self._family.append(self)

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def refuse(self, name: str, reason: str) -> RequestError:
        return RequestError(f"`{self.path(name)}` {reason}.", self.path(name))

    def get(self, name: str, *kinds: type, default: Json = None, required: bool = False) -> Json:
        self._taken.add(name)
        if (value := self.value.get(name)) is None:
            if required:
                raise self.refuse(name, "is missing")
            return default
        if type(value) not in kinds:
            raise self.refuse(name, f"must be {' or '.join(_KINDS.get(kind, 'an object') for kind in kinds)}")
        return value

    def text(self, name: str) -> str:
        return self.get(name, str, required=True)

    def number(self, name: str, low: float, high: float) -> Json:
        return self._within(name, self.get(name, float, int), low, high)

    def whole(self, name: str, low: int, high: int = _LARGEST, default: int | None = None) -> Json:
        return self._within(name, self.get(name, int, default=default), low, high)

    def _within(self, name: str, value: Json, low: float, high: float) -> Json:
        if value is not None and not low <= value <= high:
            raise self.refuse(name, f"is {str(value)[:40]}, but must be from {low} to {high}")
        return value

    def one_of(self, name: str, *options: Json, required: bool = False) -> Json:
        """The options are all that this server can honour."""
        value = self.get(name, str, bool, int, float, list, dict, required=required)
        if value is not None and not any(type(value) is type(option) and value == option for option in options):
            given, known = json.dumps(value)[:80], " or ".join(map(json.dumps, options))
            raise self.refuse(name, f"is {given}, but this server takes only {known}")
        return value

    def object(self, name: str, required: bool = False) -> "Fields":
        return Fields(self.get(name, dict, default={}, required=required), self.path(name), self._family)

    def array(self, name: str, most: int = _LARGEST, required: bool = False) -> list[Json]:
        if len(items := self.get(name, list, default=[], required=required)) > most:
            raise self.refuse(name, f"has {len(items):,} items, and the limit is {most:,}")
        return items

    def objects(self, name: str, most: int = _LARGEST, required: bool = False) -> list["Fields"]:
        items, path = self.array(name, most, required), self.path(name)
        return [Fields(item, f"{path}[{index}]", self._family) for index, item in enumerate(items)]

    def labels(self, *names: str) -> None:
        """Takes fields that only label something, and by their spec change nothing in the answer."""
        self._taken.update(names)

    def close(self) -> None:
        for member in self._family:
            for name, value in member.value.items():
                if value is not None and name not in member._taken:
                    raise member.refuse(name[:80], "is not supported by this server. Leave it out")
        self._family.clear()  # the circle of references would keep the body until the next full collection


def read_text(owner: Fields, name: str, kinds: Collection[str] = ("text",), required: bool = True) -> str:
    """Reads content that is a string, or an array of parts."""
    value = owner.get(name, str, list, default="", required=required)
    return value if isinstance(value, str) else "\n".join(read_part(part, kinds) for part in owner.objects(name))


def read_part(part: Fields, kinds: Collection[str]) -> str:
    if (kind := part.text("type")) not in kinds:
        raise part.refuse("type", f"is {kind[:40]!r}, but this server reads only text, and no media or files")
    part.labels("cache_control", "annotations", "logprobs", "citations", "parsed", "parsed_output")
    return part.text("refusal" if kind == "refusal" else "text")


def read_token_ids(owner: Fields, name: str, values: list[Json], vocabulary: int) -> list[int]:
    if not set(map(type, values)) <= {int} or min(values, default=0) < 0 or max(values, default=0) >= vocabulary:
        raise owner.refuse(name, f"must hold token ids from 0 to {vocabulary - 1}")
    return values


def read_settings(body: Fields, vocabulary: int, length: str, stop: str = "stop", least: int = 1) -> Settings:
    """Reads what all protocols share, with vLLM's additions. `length` and `stop` are this protocol's names."""
    sampling = {name: value for name, limits in _RANGES.items() if (value := body.number(name, *limits)) is not None}
    if sampling.get("temperature", 1) < _LEAST_TEMPERATURE:
        sampling["temperature"] = 0
    if (top_k := body.whole("top_k", -1)) is not None:
        sampling["top_k"] = top_k if 0 < top_k < vocabulary else 0
    bias = body.object("logit_bias")
    ids = [int(key) if re.fullmatch("[0-9]{1,9}", key) else key for key in bias.value]
    values = zip(read_token_ids(body, "logit_bias", ids, vocabulary), (bias.number(k, -100, 100) for k in bias.value))
    sampling["logit_bias"] = {token: value for token, value in values if value}
    stops = body.get(stop, str, list, default=[])
    stops = [stops] if isinstance(stops, str) else body.array(stop, MAX_STOPS)
    if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stops):
        raise body.refuse(stop, f"must hold strings of 1 to {MAX_STOP_LENGTH} characters")
    settings = Settings(
        sampling,
        max_tokens=body.whole(length, least),
        min_tokens=body.whole("min_tokens", 0, default=0),
        stops=stops,
        stop_token_ids=read_token_ids(body, "stop_token_ids", body.array("stop_token_ids", MAX_STOPS), vocabulary),
        ignore_eos=body.get("ignore_eos", bool, default=False),
        seed=body.whole("seed", -(2**63), 2**64),
        stream=body.get("stream", bool, default=False),
    )
    if settings.max_tokens is not None and settings.min_tokens > settings.max_tokens:
        raise body.refuse("min_tokens", f"must not be more than `{length}`")
    return settings


def read_template_settings(body: Fields, chat: Chat) -> None:
    chat.template_arguments = body.get("chat_template_kwargs", dict, default={})
    if (budget := body.whole("thinking_token_budget", -1, default=-1)) >= 0:
        chat.thinking_budget = budget if chat.thinking_budget is None else min(budget, chat.thinking_budget)


def read_tool(function: Fields, schema_name: str = "parameters", definition: Json = None) -> Tool:
    """`definition` is the client's own, if that has the shape that chat templates take."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name := function.text("name")):
        raise function.refuse("name", "must be 1 to 128 letters, digits, dots, dashes or underscores")
    schema = function.get(schema_name, dict)
    if schema and schema.get("type", "object") != "object":
        raise function.refuse(schema_name, "must be the JSON schema of an object")
    given = {"name": name, "description": function.get("description", str), "parameters": schema}
    definition = definition or {"type": "function", "function": given}
    definition = {**definition, "function": {k: v for k, v in definition["function"].items() if v is not None}}
    parameters = schema or {"type": "object", "properties": {}, "additionalProperties": False}
    return Tool(name, parameters, function.get("strict", bool, default=False), definition)


def tools_of(body: Fields) -> list[Fields]:
    return body.objects("tools", MAX_TOOLS)


def check_tools(chat: Chat) -> None:
    names = {tool.name for tool in chat.tools}
    if len(names) < len(chat.tools):
        raise RequestError("Two of the `tools` have the same name. Give each a name of its own.", "tools")
    if unknown := [name for name in chat.allowed or () if name not in names]:
        raise RequestError(f"`tool_choice` names {unknown[0][:128]!r}, which is not among the `tools`.", "tool_choice")
    if chat.tool_choice == "required" and not chat.callable_tools:
        raise RequestError("`tool_choice` asks for a call, but there are no `tools` to call.", "tool_choice")


def read_arguments(call: Fields) -> dict[str, Json]:
    """Clients send a call's arguments as JSON text, and chat templates take an object."""
    value = call.get("arguments", str, dict, required=True)
    if isinstance(value, str):
        try:
            value = read_json(value.encode().strip() or b"{}", f"`{call.path('arguments')}`")
        except RequestError as error:
            raise RequestError(str(error), call.path("arguments")) from None
    if not isinstance(value, dict):
        raise call.refuse("arguments", "must be a JSON object")
    return value


def earlier_call(identifier: str | None, name: str, arguments: dict[str, Json]) -> Message:
    return {"id": identifier or "", "type": "function", "function": {"name": name, "arguments": arguments}}


class Turns:
    """Gathers a chat from the pieces in which some protocols send it. Neighbouring pieces of one role are one turn."""

    def __init__(self) -> None:
        self._turns: list[Message] = []

    def begin(self, role: str, content: str, **fields: str) -> None:
        self._turns.append({"role": role, "content": [content], **fields})

    def extend(self, role: str, key: str, piece: str | Message) -> None:
        if not self._turns or self._turns[-1]["role"] != role:
            self.begin(role, "")
        self._turns[-1].setdefault(key, []).append(piece)

    def messages(self) -> list[Message]:
        texts = ("content", "reasoning_content")
        return [
            {key: "\n".join(filter(None, value)) if key in texts else value for key, value in turn.items()}
            for turn in self._turns
        ]
