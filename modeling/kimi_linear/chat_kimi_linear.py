"""The ids of Kimi-Linear's tool calls, and Kimi-K3's chat format.

In K3's, each piece is encoded alone and text never becomes a marker, which Jinja cannot express.
"""

import json
import re
from collections.abc import Callable
from itertools import groupby
from typing import Any, TypeAlias, TypedDict, cast

from torch import Tensor
from transformers import BatchEncoding, TokenizersBackend
from transformers.utils import get_json_schema

MARKERS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
OPEN, CLOSE, SEP, END = range(len(MARKERS))
GENERATED, GIVEN = -1, -2  # pieces without text. The model writes what follows the first, up to the second.
# It stands in for a template, because tools such as TRL take a tokenizer without one for that of a base model.
# The empty block tells them that assistant masks are served.
PLACEHOLDER = (
    '{{ raise_exception("Only the tokenizer\'s own class renders a chat with <|open|> and <|sep|>.") }}'
    "{% generation %}{% endgeneration %}"
)
EFFORTS = ("low", "high", "max")
EFFORT_PROMPT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
TOOLS_PROMPT = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
CHOICE_PROMPTS = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
JSON_PROMPT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
SCHEMA_PROMPT = "\nThe JSON data must match the following schema:\n```json\n{}\n```"
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", type(None): "null"}
Json = dict[str, Any]
Pieces = list[str | int]  # text, an index into MARKERS, GENERATED or GIVEN


class Message(TypedDict, total=False):
    role: str
    name: str
    content: str | list[dict[str, str]] | None
    reasoning: str | None
    reasoning_content: str | None
    tools: list[object]
    tool_calls: list[Json]
    tool_call_id: str


Chat = list[Message]
Rendered: TypeAlias = str | list[str] | list[int] | list[list[int]] | Tensor | BatchEncoding


def with_call_ids(chat: Chat) -> Chat:
    """Gives each call and its result an id `functions.NAME:INDEX`, since Kimi-Linear's format has no other name."""
    named, waiting, count = Chat(), list[tuple[str | None, str]](), 0
    for message in chat:
        if isinstance(message, dict) and (calls := message.get("tool_calls")):
            ids = [_call_id(call, index) for index, call in enumerate(calls, count)]
            waiting, count = [(call.get("id"), new) for call, new in zip(calls, ids)], count + len(calls)
            message = {**message, "tool_calls": [{**call, "id": new} for call, new in zip(calls, ids)]}
        elif isinstance(message, dict) and message.get("role") == "tool":
            given = message.get("tool_call_id")
            if answered := next((call for call in waiting if given in (None, call[0])), None):
                waiting.remove(answered)
                message = {**message, "tool_call_id": answered[1]}
        named.append(message)
    return named


def _call_id(call: Json, index: int) -> str:
    is_kimis = re.fullmatch(r"functions\..+:\d+", call.get("id") or "")
    return call["id"] if is_kimis else f"functions.{call.get('function', call)['name']}:{index}"


def opening(tag: str, **attributes: str | None) -> Pieces:
    pieces: Pieces = [OPEN, tag]
    for name, value in attributes.items():
        if value:
            pieces += [f" {name}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [*pieces, SEP]


def element(tag: str, inside: Pieces, **attributes: str | None) -> Pieces:
    return [*opening(tag, **attributes), *inside, CLOSE, tag, SEP]


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def notice(kind: str, text: str) -> Pieces:
    return [*element("message", [text], role="system", type=kind), END]


def texts_of(message: Message) -> Pieces:
    role, content = message["role"], message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    has_media = any(part["type"] != "text" for part in parts)
    if role not in ("system", "user", "assistant", "tool") or message.get("tools") or has_media:
        raise ValueError(
            f"Our Kimi-K3 chat format has text turns of system, user, assistant and tool, and this {role} turn is not "
            "one. For media, or tools that a turn declares, pass a chat_template."
        )
    return [part["text"] for part in parts]


def call_of(call: Json, index: int) -> Pieces:
    function, inside = call.get("function", call), Pieces()
    arguments = function.get("arguments") or {}
    for key, value in (json.loads(arguments) if isinstance(arguments, str) else arguments).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        inside += element("argument", [text], key=key, type=TYPES.get(type(value), "array"))
    return element("call", inside, tool=function["name"], index=str(index))


def turn(message: Message, thinking: bool) -> Pieces:
    inside = texts_of(message)
    if is_assistant := message["role"] == "assistant":
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        thought = element("think", [reasoning] if reasoning.strip() else [])  # as the publisher's code does
        calls = [piece for at, call in enumerate(message.get("tool_calls") or (), 1) for piece in call_of(call, at)]
        inside = thought * thinking + element("response", inside) + element("tools", calls) * bool(calls)
        inside.insert(inside.index(SEP) + 1, GENERATED)  # a generation prompt opens the first channel
    return [*element("message", inside, role=message["role"], name=message.get("name")), END, *[GIVEN] * is_assistant]


def results(messages: Chat, calls: list[Json]) -> Pieces:
    """The results stand in the order of their calls, if all have a call's id. The model knows them by their index."""
    places, pieces = {call["id"]: place for place, call in enumerate(calls) if call.get("id")}, Pieces()
    if by_id := all(message.get("tool_call_id") in places for message in messages):
        messages = sorted(messages, key=lambda message: places[message["tool_call_id"]])
    for index, message in enumerate(messages):
        place = places[message["tool_call_id"]] if by_id else index
        name = message.get("name") or (calls[place].get("function", calls[place])["name"] if calls[place:] else None)
        if not name:
            raise ValueError("A tool turn follows no call. Put the assistant's call before it, or give it a `name`.")
        pieces += [*element("message", texts_of(message), role="tool", tool=name, index=str(index + 1)), END]
    return pieces


def turns(chat: Chat, thinking: bool) -> Pieces:
    pieces, calls = Pieces(), list[Json]()
    for is_result, group in groupby(chat, lambda message: message["role"] == "tool"):
        messages = list(group)
        pieces += results(messages, calls) if is_result else [p for one in messages for p in turn(one, thinking)]
        calls = next((m.get("tool_calls") or [] for m in reversed(messages) if m["role"] == "assistant"), calls)
    return pieces


def demands(tool_choice: str | None, response_format: Json | None) -> Pieces:
    """The notices that follow the chat."""
    kind = response_format.get("type") if response_format else "text"
    if tool_choice not in (None, "auto", *CHOICE_PROMPTS) or kind not in ("text", "json_object", "json_schema"):
        raise ValueError(
            "`tool_choice` must be auto, required or none, and `response_format` must have the type text, json_object "
            "or json_schema."
        )
    pieces = notice("tool-choice", CHOICE_PROMPTS[tool_choice]) if tool_choice in CHOICE_PROMPTS else []
    if response_format and kind != "text":
        schema = SCHEMA_PROMPT.format(compact(response_format["json_schema"]["schema"])) if "schema" in kind else ""
        pieces += notice("response-format", JSON_PROMPT.format(kind) + schema)
    return pieces


def encode(tokenizer: TokenizersBackend, pieces: Pieces) -> tuple[list[int], list[int]]:
    """Returns the token ids, and for each whether the model writes it."""
    marker_ids = tokenizer.convert_tokens_to_ids(list(MARKERS))
    # `split_special_tokens` would still match the added tokens that are not flagged special, as K3's markers may be.
    backend, ids, mask, generated = tokenizer.backend_tokenizer, list[int](), list[int](), False
    for piece in pieces:
        if piece in (GENERATED, GIVEN):
            generated = piece == GENERATED
        elif isinstance(piece, int):
            ids.append(marker_ids[piece])
        else:
            words = backend.pre_tokenizer.pre_tokenize_str(piece)
            ids += [token.id for word, _ in words for token in backend.model.tokenize(word)]
        mask += [int(generated)] * (len(ids) - len(mask))
    return ids, mask


def apply_k3_chat(
    tokenizer: TokenizersBackend,
    conversation: Chat | list[Chat],
    tools: list[Json | Callable[..., object]] | None = None,
    *,
    tool_choice: str | None = None,
    response_format: Json | None = None,
    add_generation_prompt: bool = False,
    thinking: bool = True,
    enable_thinking: bool | None = None,
    thinking_effort: str | None = "max",
    tokenize: bool = True,
    padding: bool | str = False,
    truncation: bool = False,
    max_length: int | None = None,
    return_tensors: str | None = None,
    return_dict: bool = True,
    return_assistant_tokens_mask: bool = False,
    **others: object,
) -> Rendered:
    # TRL passes `processor_kwargs={"padding": False}`, which asks for nothing.
    asked = {name: any(value.values()) if isinstance(value, dict) else value for name, value in others.items()}
    if unserved := [name for name, value in asked.items() if value]:
        raise ValueError(f"Our Kimi-K3 chat format does not take `{unserved[0]}`. Drop it, or pass a chat_template.")
    if thinking_effort not in (*EFFORTS, None):
        raise ValueError(f"thinking_effort is {thinking_effort!r}. Choose one of {', '.join(EFFORTS)}.")
    if return_assistant_tokens_mask and not (tokenize and return_dict):
        raise ValueError("`return_assistant_tokens_mask=True` needs `tokenize=True` and `return_dict=True`.")
    if not conversation:
        raise ValueError("The conversation is empty. Give it at least one message.")
    if enable_thinking is not None:  # the name that tools know from other models' templates
        thinking = thinking and enable_thinking
    declared = [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]
    start = notice("tool-declare", TOOLS_PROMPT.format(compact(declared))) if declared else []
    if thinking and thinking_effort:
        start += notice("thinking-effort", EFFORT_PROMPT.format(thinking_effort))
    prompt = opening("message", role="assistant") + opening("think" if thinking else "response")
    end, batched = demands(tool_choice, response_format), not isinstance(conversation[0], dict)
    chats = [
        start + turns(chat, thinking) + end + prompt * add_generation_prompt
        for chat in cast(list[Chat], conversation if batched else [conversation])
    ]
    if not tokenize:
        spelt: dict[str | int, str] = {GENERATED: "", GIVEN: "", **dict(enumerate(MARKERS))}
        texts = ["".join(spelt[piece] if isinstance(piece, int) else piece for piece in chat) for chat in chats]
        return texts if batched else texts[0]

    limit = max_length or tokenizer.model_max_length
    kept = (
        slice(None) if not truncation else slice(limit) if tokenizer.truncation_side == "right" else slice(-limit, None)
    )
    ids, masks = ([row[kept] for row in rows] for rows in zip(*(encode(tokenizer, chat) for chat in chats)))

    def padded(**columns: list[list[int]]) -> BatchEncoding:
        return tokenizer.pad(
            {name: rows if batched or return_tensors else rows[0] for name, rows in columns.items()},
            padding=padding,
            max_length=max_length if padding == "max_length" else None,
            return_tensors=return_tensors,
            verbose=False,
        )

    encoded = padded(input_ids=ids)
    if return_assistant_tokens_mask:  # `pad` fills only the columns that it knows
        encoded["assistant_masks"] = padded(input_ids=ids, attention_mask=masks)["attention_mask"]
    return encoded if return_dict else encoded["input_ids"]
