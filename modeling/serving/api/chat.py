"""OpenAI's /v1/chat/completions."""

from ..calls import Call
from ..choice import Choice, Delta
from ..limits import MAX_MESSAGES, MAX_N, MAX_TOP_LOGPROBS, Json
from ..request import Chat, Message
from ..service import Service
from .completions import ChoicesWriter, read_stream_options
from .fields import (
    EFFORTS,
    Fields,
    check_tools,
    earlier_call,
    read_arguments,
    read_settings,
    read_template_settings,
    read_text,
    read_tool,
    tools_of,
)
from .writer import Writer

_KEYS = {"reasoning": "reasoning_content", "content": "content"}


def read_chat_completion(body: Fields, service: Service) -> Writer:
    length = "max_tokens" if body.value.get("max_completion_tokens") is None else "max_completion_tokens"
    settings = read_settings(body, service.size, length)
    body.one_of("max_tokens", settings.max_tokens)
    settings.n, top = body.whole("n", 1, MAX_N, default=1), body.whole("top_logprobs", 0, MAX_TOP_LOGPROBS, default=0)
    if body.get("logprobs", bool):
        settings.logprobs = top
    elif top:
        raise body.refuse("top_logprobs", "needs `logprobs` to be true")
    chat = read_chat(body)
    read_tool_choice(body, chat, nested=True)
    chat.schema = read_format(body.object("response_format"), nested=True)
    chat.effort = body.one_of("reasoning_effort", *EFFORTS)
    read_service_fields(body)
    body.one_of("modalities", ["text"])
    body.one_of("verbosity", "medium")
    with_usage = read_stream_options(body)
    body.close()
    return _ChatWriter(service, service.chat(chat, settings), with_usage)


def read_chat(body: Fields) -> Chat:
    """Reads all that decides the prompt."""
    chat = Chat([_read_message(message) for message in body.objects("messages", MAX_MESSAGES, required=True)])
    for tool in tools_of(body):
        tool.one_of("type", "function", required=True)
        chat.tools.append(read_tool(tool.object("function", required=True), definition=tool.value))
    chat.continues = body.get("continue_final_message", bool, default=False)
    chat.add_generation_prompt = body.get("add_generation_prompt", bool, default=True) or chat.continues
    read_template_settings(body, chat)
    return chat


def read_service_fields(body: Fields) -> None:
    body.labels("user", "metadata", "safety_identifier", "prompt_cache_key")
    body.one_of("store", False)
    body.one_of("service_tier", "auto", "default")
    body.one_of("prompt_cache_retention", "in_memory", "in-memory")


def read_tool_choice(body: Fields, chat: Chat, nested: bool) -> None:
    """The chat API has its objects `nested` under a key that repeats their type, and the responses API has not."""

    def name_of(tool: Fields) -> str:
        tool.one_of("type", "function", required=True)
        return (tool.object("function", required=True) if nested else tool).text("name")

    chat.parallel_calls = body.get("parallel_tool_calls", bool, default=True)
    if not isinstance(body.value.get("tool_choice"), dict):
        chat.tool_choice = body.one_of("tool_choice", "auto", "none", "required") or "auto"
    elif (choice := body.object("tool_choice")).one_of("type", "function", "allowed_tools") == "allowed_tools":
        choice = choice.object("allowed_tools", required=True) if nested else choice
        chat.tool_choice = choice.one_of("mode", "auto", "required", required=True)
        chat.allowed = list(map(name_of, choice.objects("tools", required=True)))
    else:
        chat.tool_choice, chat.allowed, chat.parallel_calls = "required", [name_of(choice)], False
    check_tools(chat)


def read_format(format: Fields, nested: bool) -> Json:
    """Returns the answer's schema, or None. It is enforced whether or not it is strict."""
    kind = format.one_of("type", "text", "json_object", "json_schema", required=bool(format.value))
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    format = format.object("json_schema", required=True) if nested else format
    format.labels("name", "description")
    format.get("strict", bool)
    return format.get("schema", dict, required=True)


def _read_message(given: Fields) -> Message:
    role = given.one_of("role", "system", "developer", "user", "assistant", "tool", required=True)
    content = read_text(given, "content", ("text", "refusal"), required=role != "assistant")
    message: Message = {"role": "system" if role == "developer" else role, "content": content}
    if name := given.get("name", str):
        message["name"] = name
    if role == "tool":
        message["tool_call_id"] = given.text("tool_call_id")
    if role == "assistant":
        given.labels("annotations", "parsed")
        refusal, reasoning = given.get("refusal", str, default=""), given.get("reasoning", str)
        message["content"] = content or refusal
        if reasoning := given.get("reasoning_content", str) or reasoning:
            message["reasoning_content"] = reasoning
        if calls := list(map(_read_call, given.objects("tool_calls"))):
            message["tool_calls"] = calls
    return message


def _read_call(call: Fields) -> Message:
    function = call.object("function", required=True)
    call.one_of("type", "function")
    call.labels("index")
    function.labels("parsed_arguments")
    return earlier_call(call.get("id", str), function.text("name"), read_arguments(function))


def _call(call: Call) -> dict[str, Json]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class _ChatWriter(ChoicesWriter):
    prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, choices: list[Choice], with_usage: bool) -> None:
        super().__init__(service, choices, with_usage)
        self._calls: dict[int, int] = {}  # how many calls each choice has sent, once it has begun

    def whole_choice(self, answer: Delta) -> Json:
        calls = [_call(part) for part in answer.parts if isinstance(part, Call)]
        message = {"role": "assistant", "content": answer.text("content") or (None if calls else ""), "refusal": None}
        extras = {"reasoning_content": answer.text("reasoning"), "tool_calls": calls}
        return {
            "index": answer.choice.index,
            "message": {**message, **{key: value for key, value in extras.items() if value}},
            "logprobs": None if self.settings.logprobs is None else self._logprobs(answer),
            "finish_reason": answer.choice.finish_reason,
        }

    def events(self, delta: Delta) -> bytes:
        index, changes = delta.choice.index, list[Json]()
        if index not in self._calls:
            self._calls[index] = 0
            changes.append({"role": "assistant", "content": ""})
        for part in delta.parts:
            if isinstance(part, Call):
                changes.append({"tool_calls": [{"index": self._calls[index], **_call(part)}]})
                self._calls[index] += 1
            else:
                changes.append({_KEYS[part[0]]: part[1]})
        chunks = [{"index": index, "delta": change, "logprobs": None, "finish_reason": None} for change in changes]
        if delta.scores and (logprobs := self._logprobs(delta))["content"]:
            if not delta.parts:
                chunks.append({"index": index, "delta": {}, "finish_reason": None})
            chunks[-1]["logprobs"] = logprobs
        if reason := delta.choice.finish_reason:
            chunks.append({"index": index, "delta": {}, "logprobs": None, "finish_reason": reason})
        return b"".join(map(self.chunk, chunks))

    def _logprobs(self, delta: Delta) -> Json:
        """As in vLLM, it also lists the tokens of the reasoning and of the calls."""
        scores = [score for score in delta.scores if score.token not in delta.choice.end_tokens]
        return {"content": self.logprobs(scores), "refusal": None}
