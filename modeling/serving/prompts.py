"""From a chat to its prompt, by the tokenizer's chat template."""

import inspect
import re
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from ..chat_formats import chat_format, template_text
from ..kimi_linear.chat_kimi_linear import PLACEHOLDER
from .encoding import Encoder
from .limits import Json, RequestError
from .parser import State
from .request import Chat, Message

# The tokens of reasoning that an effort allows, where the template has no switch for it.
EFFORT_BUDGETS = {"minimal": 256, "low": 2048, "medium": 8192}
_K3_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}
_K3_ARGUMENTS = "thinking thinking_effort tool_choice response_format"
_SWITCHES = ("enable_thinking", "thinking")
_NO_THINK = "/no_think"
# They are arguments of the tokenizer's method, and would replace the template or the chat, or change what is returned.
_RESERVED = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *("messages", "conversations", "raise_exception", "sanitize_control_tokens"),
} - {"documents"}


@dataclass(frozen=True)
class Prompt:
    """state: where the prompt leaves the answer. budget: the most tokens of reasoning, if there is a limit."""

    ids: list[int]
    state: State
    budget: int | None


class Prompts:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self.template = tokenizer, template_text(tokenizer)
        self.format = chat_format(self.template)
        self.encoder = Encoder(tokenizer, self.template, self.format)
        self._is_native = self.template == PLACEHOLDER  # Kimi-K3 renders and encodes in Python
        self._words = set(re.findall(r"\w+", _K3_ARGUMENTS if self._is_native else self.template))

    def build(self, chat: Chat, limit: int) -> Prompt:
        """`limit` is the context's length."""
        self._check(chat, field := chat.field)
        messages, prefill = self._merge_system_messages(chat.messages), ""
        if chat.continues:
            messages, prefill = messages[:-1], messages[-1]["content"]
        arguments, thinking, budget = self._arguments(chat)
        if thinking is False and _NO_THINK in self.template:
            last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
            messages = [{**m, "content": m["content"] + _NO_THINK} if i == last else m for i, m in enumerate(messages)]
        arguments["tools"] = [tool.definition for tool in chat.tools] or None
        arguments["add_generation_prompt"] = chat.add_generation_prompt

        if self._is_native:
            text = self._render(messages, arguments, field)
        else:
            text = self._render(list(map(self._disguise, messages)), self.encoder.disguise(arguments), field)
        state = self._state(text, messages[-1])
        closing = self.format.think_end if chat.continues and state == "reasoning" else ""
        self.encoder.check_length(self.encoder.reveal(text) + prefill, limit, field)
        if self._is_native:
            ids = self._render(messages, {**arguments, "tokenize": True, "return_dict": False}, field)
            ids += self.encoder.encode_as_text(prefill)
        else:
            text += closing + self.encoder.disguise(prefill)
            ids = self.encoder.encode_chat(text, lambda: self._render(messages, arguments, field) + closing + prefill)
        return Prompt(ids, "content" if chat.continues else state, 0 if thinking is False else budget)

    def _check(self, chat: Chat, field: str) -> None:
        if not self.template:
            raise RequestError(
                f"This model has no chat template for `{field}`. Use /v1/completions, or pass --chat-template.", field
            )
        if chat.tools and self.format.calls is None:
            raise RequestError(
                "This model's chat template has no known format for `tools`. Leave them out, or start the server "
                "with a --chat-template that has one.",
                "tools",
            )
        uses_tools = any(message["role"] == "tool" or message.get("tool_calls") for message in chat.messages)
        if uses_tools and self.format.calls is None and "tool_calls" not in self._words:
            raise RequestError(f"`{field}` holds tool calls or results, which this model's template lacks.", field)
        if len(chat.messages) <= chat.continues:
            raise RequestError(f"`{field}` has nothing to answer. Send at least one message of a user.", field)
        if chat.continues and (chat.messages[-1]["role"] != "assistant" or "tool_calls" in chat.messages[-1]):
            raise RequestError(f"To be continued, `{field}` must end with an assistant's text, without calls.", field)
        for name in chat.template_arguments:
            if name in _RESERVED or name not in {*self._words, *_SWITCHES, "force_nonempty_content"}:
                reason = "is the server's to set" if name in _RESERVED else "is not read by this model's chat template"
                raise RequestError(f"`chat_template_kwargs.{name}` {reason}. Leave it out.", "chat_template_kwargs")

    def _arguments(self, chat: Chat) -> tuple[dict[str, Json], bool | None, int | None]:
        """The template's arguments, whether the model is to reason, and the budget that stands in for an effort."""
        arguments, budget = dict(chat.template_arguments), chat.thinking_budget
        arguments.pop("force_nonempty_content", None)
        switches = [arguments.pop(name) for name in _SWITCHES if arguments.get(name) is not None]
        if not all(isinstance(switch, bool) for switch in switches):
            message = "`enable_thinking` and `thinking` in `chat_template_kwargs` must be true or false."
            raise RequestError(message, "chat_template_kwargs")
        switches += [False] * (chat.effort == "none" or chat.continues) + [chat.thinking] * (chat.thinking is not None)
        thinking = all(switches) if switches else None
        if thinking is not None:
            arguments.update({name: thinking for name in _SWITCHES if name in self._words})
        if (effort := chat.effort) in _K3_EFFORTS:
            if "thinking_effort" in self._words:
                arguments.setdefault("thinking_effort", _K3_EFFORTS[effort])
            elif "reasoning_effort" in self._words:
                arguments.setdefault("reasoning_effort", effort)
            elif f"{effort}_effort" in self._words:
                arguments.setdefault(f"{effort}_effort", True)
            elif budget is None:
                budget = EFFORT_BUDGETS.get(effort)
        if self._is_native:
            if chat.tools and chat.tool_choice != "auto":
                arguments["tool_choice"] = chat.tool_choice
            if chat.schema is not None:
                schema = {"type": "json_schema", "json_schema": {"schema": chat.schema}}
                arguments["response_format"] = {"type": "json_object"} if chat.schema == {"type": "object"} else schema
        return arguments, thinking, budget

    def _render(self, messages: list[Message], arguments: dict[str, Json], field: str) -> Json:
        try:
            return self._tokenizer.apply_chat_template(messages, **{"tokenize": False, **arguments})
        except Exception as error:  # a template is a program, which may raise anything on input that it does not expect
            reason = self.encoder.reveal(str(error))[:400]
            raise RequestError(f"The chat template refused `{field}` or its arguments: {reason}", field) from None

    def _disguise(self, message: Message) -> Message:
        own = message["role"] == "assistant"
        return {key: self.encoder.disguise(value, own and key == "content") for key, value in message.items()}

    def _state(self, text: str, last: Message) -> State:
        format, tail = self.format, text.rstrip()
        if tail.endswith(format.think_begin):
            return "reasoning"
        if last["role"] == "assistant" and (said := self._disguise(last)["content"].strip()):
            if tail.removesuffix(said).rstrip().endswith(format.think_begin):  # Nano v2 goes on with a last message
                return "reasoning"
        return "content" if tail.endswith(format.answer_begin or format.think_end) else "start"

    def _merge_system_messages(self, messages: list[Message]) -> list[Message]:
        """For a template that would drop or refuse every system message but a first one."""
        if not any(message["role"] == "system" for message in messages[1:]) or self._takes_later_system_messages:
            return messages
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        return [{"role": "system", "content": system}, *(m for m in messages if m["role"] != "system")]

    @cached_property
    def _takes_later_system_messages(self) -> bool:
        roles = ("system", "user", "system", "user")
        try:
            return "#2#" in self._render([{"role": r, "content": f"#{i}#"} for i, r in enumerate(roles)], {}, "")
        except RequestError:
            return False
