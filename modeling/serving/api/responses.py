"""OpenAI's /v1/responses. Nothing is stored, so a client sends the whole conversation each time."""

import base64
from itertools import count

from ..calls import Call
from ..choice import Choice, Delta
from ..limits import MAX_MESSAGES, MAX_TOP_LOGPROBS, Json, RequestError
from ..request import Chat, Message
from ..service import Service
from .chat import read_format, read_service_fields, read_tool_choice
from .fields import (
    EFFORTS,
    Fields,
    Turns,
    earlier_call,
    read_arguments,
    read_settings,
    read_template_settings,
    read_text,
    read_tool,
    tools_of,
)
from .writer import Writer, event, new_id

_TEXTS = ("input_text", "output_text", "text", "refusal")
_LOGPROBS, _OPAQUE_REASONING = "message.output_text.logprobs", "reasoning.encrypted_content"
# The request's fields that a response repeats, with their defaults.
_REPEATED: dict[str, Json] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "user")),
    **{"metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "truncation": "disabled"},
    **{"text": {"format": {"type": "text"}}, "store": False, "previous_response_id": None},
}


def read_response(body: Fields, service: Service) -> Writer:
    for name in ("previous_response_id", "conversation"):
        if body.value.get(name) is not None:
            raise body.refuse(name, "is not supported, since nothing is stored. Send the earlier items in `input`")
    settings, chat = read_settings(body, service.size, "max_output_tokens"), Chat(_read_input(body), field="input")
    for tool in tools_of(body):
        tool.one_of("type", "function", required=True)
        tool.one_of("defer_loading", False)
        chat.tools.append(read_tool(tool))
    read_tool_choice(body, chat, nested=False)
    text, reasoning, included = body.object("text"), body.object("reasoning"), body.array("include")
    chat.schema, chat.schema_field = read_format(text.object("format"), nested=False), "text.format"
    chat.effort = reasoning.one_of("effort", *EFFORTS)
    if not all(name in (_LOGPROBS, _OPAQUE_REASONING) for name in included):
        raise body.refuse("include", f"may hold only {_LOGPROBS} and {_OPAQUE_REASONING}")
    if (top := body.whole("top_logprobs", 0, MAX_TOP_LOGPROBS, default=0)) or _LOGPROBS in included:
        settings.logprobs = top
    read_template_settings(body, chat)
    read_service_fields(body)
    body.labels("client_metadata")
    text.one_of("verbosity", "medium")
    reasoning.one_of("summary", "auto")
    body.one_of("truncation", "disabled")
    body.one_of("background", False)
    body.whole("max_tool_calls", 0)  # it limits only built-in tools, and there are none
    body.object("stream_options").one_of("include_obfuscation", False)
    body.close()
    repeated = {name: own if (own := body.value.get(name)) is not None else other for name, other in _REPEATED.items()}
    return _ResponseWriter(service, service.chat(chat, settings), repeated, _OPAQUE_REASONING in included)


def _read_input(body: Fields) -> list[Message]:
    turns, given = Turns(), body.get("input", str, list, required=True)
    if instructions := body.get("instructions", str):
        turns.begin("system", instructions)
    if isinstance(given, str):
        turns.begin("user", given)
    for item in () if isinstance(given, str) else body.objects("input", MAX_MESSAGES):
        kind = item.one_of("type", "message", "reasoning", "function_call", "function_call_output")
        item.labels("id", "status", "phase", "parsed_arguments")
        if kind == "reasoning":
            turns.extend("assistant", "reasoning_content", _read_reasoning(item))
        elif kind == "function_call":
            call = earlier_call(item.text("call_id"), item.text("name"), read_arguments(item))
            turns.extend("assistant", "tool_calls", call)
        elif kind == "function_call_output":
            turns.begin("tool", read_text(item, "output", _TEXTS), tool_call_id=item.text("call_id"))
        elif (role := item.one_of("role", "system", "developer", "user", "assistant", required=True)) == "assistant":
            turns.extend(role, "content", read_text(item, "content", _TEXTS))
        else:
            turns.begin(role.replace("developer", "system"), read_text(item, "content", _TEXTS))
    return turns.messages()


def _read_reasoning(item: Fields) -> str:
    text = read_text(item, "content", ["reasoning_text"], required=False)
    summary, opaque = read_text(item, "summary", ["summary_text"], required=False), item.get("encrypted_content", str)
    try:
        return text or base64.b64decode(opaque or "", validate=True).decode() or summary
    except ValueError:
        raise item.refuse("encrypted_content", "was not written by this server. Leave it out") from None


class _ResponseWriter(Writer):
    """`opaque`: reasoning also comes as `encrypted_content`, for clients that send only that back. It is base64."""

    def __init__(self, service: Service, choices: list[Choice], repeated: dict[str, Json], opaque: bool) -> None:
        super().__init__(service, choices)
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": self.created, "model": self.model}
        self._head.update(repeated, error=None, incomplete_details=None, usage=None)
        self._opaque, self._numbers, self._out, self._began = opaque, count(), list[bytes](), False
        self._items: list[dict[str, Json]] = []
        self._kind: str | None = None  # of the text that the last item still takes
        self._texts, self._logprobs, self._unsent = list[str](), list[Json](), list[Json]()

    def whole(self, answers: list[Delta]) -> Json:
        self.events(answers[0])
        return self._finish()

    def events(self, delta: Delta) -> bytes:
        self._begin()
        self._unsent += self.logprobs([score for score in delta.scores if score.is_content])
        for part in delta.parts:
            if isinstance(part, Call):
                self._add_call(part)
            else:
                self._add_text(*part)
        return self._flush()

    def last_events(self) -> bytes:
        response = self._finish()
        self._send(response["status"], response=response)
        return self._flush()

    def error_events(self, error: RequestError) -> bytes:
        self._begin()
        self._close_text("incomplete")
        reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        self._send("failed", response={**self._head, "status": "failed", "error": reason, "output": self._items})
        return self._flush()

    def _send(self, kind: str, **payload: Json) -> None:
        if self.settings.stream:
            self._out.append(event(f"response.{kind}", sequence_number=next(self._numbers), **payload))

    def _flush(self) -> bytes:
        out, self._out = self._out, []
        return b"".join(out)

    def _begin(self) -> None:
        for kind in () if self._began else ("created", "in_progress"):
            self._send(kind, response={**self._head, "status": "in_progress", "output": []})
        self._began = True

    def _open(self, prefix: str, **item: Json) -> None:
        self._close_text("completed")
        self._items.append({"id": new_id(prefix), "status": "in_progress", **item})
        self._place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        self._send("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self, **changes: Json) -> None:
        self._items[-1].update(changes)
        self._send("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _add_call(self, call: Call) -> None:
        self._open("fc_", type="function_call", call_id=call.id, name=call.name, arguments="")
        self._send("function_call_arguments.delta", **self._place, delta=call.arguments)
        self._send("function_call_arguments.done", **self._place, name=call.name, arguments=call.arguments)
        self._close(status="completed", arguments=call.arguments)

    def _part(self) -> dict[str, Json]:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self._texts)}
        return {"type": "output_text", "text": "".join(self._texts), "annotations": [], "logprobs": self._logprobs}

    def _add_text(self, kind: str, text: str) -> None:
        if kind != self._kind:
            if kind == "reasoning":
                self._open("rs_", type="reasoning", summary=[], content=[])
            else:
                self._open("msg_", type="message", role="assistant", content=[])
            self._kind, self._texts, self._logprobs = kind, [], []
            self._send("content_part.added", **self._place, content_index=0, part=self._part())
        self._texts.append(text)
        if kind == "reasoning":
            self._send("reasoning_text.delta", **self._place, content_index=0, delta=text)
        else:
            self._send("output_text.delta", **self._place, content_index=0, delta=text, logprobs=self._unsent)
            self._logprobs += self._unsent
            self._unsent = []

    def _close_text(self, status: str) -> None:
        if self._kind is None:
            return
        if self._kind == "content":
            self._logprobs += self._unsent
            self._unsent = []
        part, self._kind = self._part(), None
        done = {key: part[key] for key in ("text", "logprobs") if key in part}
        self._send(f"{part['type']}.done", **self._place, content_index=0, **done)
        self._send("content_part.done", **self._place, content_index=0, part=part)
        if self._opaque and part["type"] == "reasoning_text":
            self._items[-1]["encrypted_content"] = base64.b64encode(part["text"].encode()).decode()
        self._close(status=status, content=[part])

    def _finish(self) -> Json:
        usage, status = self.usage(), "incomplete" if self.choices[0].finish_reason == "length" else "completed"
        self._close_text(status)
        return {
            **self._head,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._items,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
