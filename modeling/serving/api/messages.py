"""Anthropic's /v1/messages."""

import json

from ..calls import Call
from ..choice import Choice, Delta
from ..limits import MAX_MESSAGES, Json, RequestError
from ..request import Chat
from ..service import Service
from .fields import (
    EFFORTS,
    Fields,
    Turns,
    check_tools,
    earlier_call,
    read_part,
    read_settings,
    read_template_settings,
    read_text,
    read_tool,
    tools_of,
)
from .writer import Writer, event, new_id

_SIGNATURE = "unsigned"  # clients need one, and the reasoning that comes back is the client's to edit anyway
_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}  # an edit that edits nothing
_ERROR_TYPES = {
    **{401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"},
    **{500: "api_error", 503: "overloaded_error"},
}


def anthropic_error(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def read_messages(body: Fields, service: Service) -> Writer:
    settings, chat = read_settings(body, service.size, "max_tokens", "stop_sequences"), _read_chat(body)
    body.labels("metadata")
    body.one_of("service_tier", "auto", "standard_only")
    body.close()
    return _MessageWriter(service, service.chat(chat, settings))


def count_tokens(body: Fields, service: Service) -> Json:
    chat = _read_chat(body)
    body.close()
    return {"input_tokens": len(service.tokenize(chat))}


def _read_chat(body: Fields) -> Chat:
    turns = Turns()
    if system := read_text(body, "system", required=False):
        turns.begin("system", system)
    for message in body.objects("messages", MAX_MESSAGES, required=True):
        _read_turn(message, turns)
    chat = Chat(turns.messages(), schema_field="output_config.format")
    chat.continues = bool(chat.messages) and chat.messages[-1]["role"] == "assistant"
    for tool in tools_of(body):
        tool.one_of("type", "custom")
        tool.one_of("defer_loading", False)
        tool.one_of("eager_input_streaming", False)
        tool.labels("cache_control")
        chat.tools.append(read_tool(tool, "input_schema"))
    choice, thinking, output = body.object("tool_choice"), body.object("thinking"), body.object("output_config")
    kind = choice.one_of("type", "auto", "any", "tool", "none", required=bool(choice.value))
    chat.tool_choice = "required" if kind in ("any", "tool") else kind or "auto"
    chat.allowed = [choice.text("name")] if kind == "tool" else None
    chat.parallel_calls = not choice.get("disable_parallel_tool_use", bool)
    check_tools(chat)
    if mode := thinking.one_of("type", "enabled", "disabled", "adaptive", required=bool(thinking.value)):
        chat.thinking, chat.thinking_budget = mode != "disabled", thinking.whole("budget_tokens", 0)
        thinking.one_of("display", "summarized")
    chat.effort, format = output.one_of("effort", *EFFORTS), output.object("format")
    if format.one_of("type", "json_schema", required=bool(format.value)):
        chat.schema = format.get("schema", dict, required=True)
    body.one_of("context_management", {"edits": []}, {"edits": [_KEEP_THINKING]})
    body.labels("cache_control")  # every prefix is cached
    read_template_settings(body, chat)
    return chat


def _read_turn(given: Fields, turns: Turns) -> None:
    role = given.one_of("role", "user", "assistant", "system", required=True)
    if isinstance(content := given.get("content", str, list, required=True), str):
        return turns.extend(role, "content", content)
    for block in given.objects("content"):
        kind = (role, block.text("type"))
        block.labels("cache_control", "signature", "caller")
        if kind == ("assistant", "thinking"):
            turns.extend(role, "reasoning_content", block.text("thinking"))
        elif kind == ("assistant", "tool_use"):
            call = earlier_call(block.text("id"), block.text("name"), block.get("input", dict, required=True))
            turns.extend(role, "tool_calls", call)
        elif kind == ("user", "tool_result"):
            text = "Error: " * block.get("is_error", bool, default=False) + read_text(block, "content", required=False)
            turns.begin("tool", text, tool_call_id=block.text("tool_use_id"))
        else:
            turns.extend(role, "content", read_part(block, ["text"]))


class _MessageWriter(Writer):
    def __init__(self, service: Service, choices: list[Choice]) -> None:
        super().__init__(service, choices)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        self._began, self._index, self._kind = False, -1, ""  # the last block's index, and its kind while it is open

    def whole(self, answers: list[Delta]) -> Json:
        blocks: list[Json] = []
        for part in answers[0].parts:
            if isinstance(part, Call):
                blocks.append({"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part[1])})
            elif part[0] == "reasoning":
                blocks.append({"type": "thinking", "thinking": part[1], "signature": _SIGNATURE})
            else:
                blocks.append({"type": "text", "text": part[1]})
        return {**self._head, "content": blocks, **self._stop(), "usage": self._usage()}

    def events(self, delta: Delta) -> bytes:
        out = b""
        if not self._began:
            message = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
            out, self._began = event("message_start", message=message), True
        for part in delta.parts:
            if isinstance(part, Call):
                out += self._open("call", type="tool_use", id=part.id, name=part.name, input={})
                out += self._delta(type="input_json_delta", partial_json=part.arguments) + self._close()
            elif part[0] == "reasoning":
                out += self._open(part[0], type="thinking", thinking="", signature="")
                out += self._delta(type="thinking_delta", thinking=part[1])
            else:
                out += self._open(part[0], type="text", text="") + self._delta(type="text_delta", text=part[1])
        return out

    def last_events(self) -> bytes:
        return self._close() + event("message_delta", delta=self._stop(), usage=self._usage()) + event("message_stop")

    def error_events(self, error: RequestError) -> bytes:
        return event("error", error=anthropic_error(error)["error"])

    def _open(self, kind: str, **block: Json) -> bytes:
        if kind == self._kind:
            return b""
        closing = self._close()
        self._index, self._kind = self._index + 1, kind
        return closing + event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> bytes:
        return event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> bytes:
        kind, self._kind = self._kind, ""
        signature = self._delta(type="signature_delta", signature=_SIGNATURE) if kind == "reasoning" else b""
        return signature + event("content_block_stop", index=self._index) if kind else b""

    def _stop(self) -> Json:
        choice = self.choices[0]
        if choice.finish_reason == "length":
            reason = "max_tokens" if choice.tokens == self.settings.max_tokens else "model_context_window_exceeded"
        else:
            reason = "tool_use" if choice.calls else "end_turn" if choice.text.stop is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": choice.text.stop if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }
