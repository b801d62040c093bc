"""Kimi-K3's chat format. Each piece is encoded alone and text never becomes a marker, which Jinja cannot express."""

from typing import TypeAlias, TypedDict, cast

from torch import Tensor
from transformers import BatchEncoding, TokenizersBackend

MARKERS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
OPEN, CLOSE, SEP, END = range(len(MARKERS))
EFFORTS = ("low", "high", "max")
EFFORT_PROMPT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
Pieces = list[str | int]  # text, or an index into MARKERS


class Message(TypedDict, total=False):
    role: str
    name: str
    content: str | list[dict[str, str]] | None
    reasoning: str | None
    reasoning_content: str | None
    tools: list[object]
    tool_calls: list[object]


Chat = list[Message]
Rendered: TypeAlias = str | list[str] | list[int] | list[list[int]] | Tensor | BatchEncoding


def opening(tag: str, **attributes: str | None) -> Pieces:
    pieces: Pieces = [OPEN, tag]
    for name, value in attributes.items():
        if value:
            pieces += [f" {name}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [*pieces, SEP]


def element(tag: str, inside: Pieces, **attributes: str | None) -> Pieces:
    return [*opening(tag, **attributes), *inside, CLOSE, tag, SEP]


def turn(message: Message, thinking: bool) -> Pieces:
    role, content = message["role"], message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    uses_tools = message.get("tool_calls") or message.get("tools")
    if role not in ("system", "user", "assistant") or uses_tools or any(part["type"] != "text" for part in parts):
        raise ValueError(
            f"Our Kimi-K3 chat format has text turns of system, user and assistant, and this {role} turn is not one. "
            "For tools or media, pass a chat_template."
        )
    inside: Pieces = [part["text"] for part in parts]
    if role == "assistant":
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        thought = element("think", [reasoning] if reasoning.strip() else [])  # as the publisher's code does
        inside = (thought if thinking else []) + element("response", inside)
    return [*element("message", inside, role=role, name=message.get("name")), END]


def apply_k3_chat(
    tokenizer: TokenizersBackend,
    conversation: Chat | list[Chat],
    tools: list[object] | None = None,
    *,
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
    **others: object,
) -> Rendered:
    if unserved := [name for name, value in {"tools": tools, **others}.items() if value]:
        raise ValueError(f"Our Kimi-K3 chat format does not take `{unserved[0]}`. Drop it, or pass a chat_template.")
    if thinking_effort not in (*EFFORTS, None):
        raise ValueError(f"thinking_effort is {thinking_effort!r}. Choose one of {', '.join(EFFORTS)}.")
    if not conversation:
        raise ValueError("The conversation is empty. Give it at least one message.")
    if enable_thinking is not None:  # the name that tools know from other models' templates
        thinking = thinking and enable_thinking
    start: Pieces = []
    if thinking and thinking_effort:
        prompt = EFFORT_PROMPT.format(thinking_effort)
        start = [*element("message", [prompt], role="system", type="thinking-effort"), END]
    end = opening("message", role="assistant") + opening("think" if thinking else "response")
    batched = not isinstance(conversation[0], dict)
    chats = [
        start + [piece for message in chat for piece in turn(message, thinking)] + end * add_generation_prompt
        for chat in cast(list[Chat], conversation if batched else [conversation])
    ]
    if not tokenize:
        texts = ["".join(MARKERS[piece] if isinstance(piece, int) else piece for piece in chat) for chat in chats]
        return texts if batched else texts[0]

    marker_ids = tokenizer.convert_tokens_to_ids(list(MARKERS))
    # `split_special_tokens` would still match the added tokens that are not flagged special, as K3's markers may be.
    backend = tokenizer.backend_tokenizer
    rows = []
    for chat in chats:
        ids = []
        for piece in chat:
            if isinstance(piece, int):
                ids.append(marker_ids[piece])
            else:
                words = backend.pre_tokenizer.pre_tokenize_str(piece)
                ids += [token.id for word, _ in words for token in backend.model.tokenize(word)]
        if truncation:
            limit = max_length or tokenizer.model_max_length
            ids = ids[:limit] if tokenizer.truncation_side == "right" else ids[-limit:]
        rows.append(ids)
    encoded = tokenizer.pad(
        {"input_ids": rows if batched or return_tensors else rows[0]},
        padding=padding,
        max_length=max_length if padding == "max_length" else None,
        return_tensors=return_tensors,
        verbose=False,
    )
    return encoded if return_dict else encoded["input_ids"]
