"""What a request asks for, in terms that belong to no protocol."""

from dataclasses import dataclass, field
from typing import Literal

from .limits import Json

Message = dict[str, Json]  # as chat templates take it


@dataclass(frozen=True)
class Tool:
    """`definition` is what the chat template gets, in the shape of OpenAI's chat API."""

    name: str
    parameters: Json
    strict: bool
    definition: dict[str, Json]


@dataclass
class Chat:
    """allowed: the names of the tools that may be called, or None for all. The prompt lists all of them.

    field: names the messages in errors.
    schema: the JSON schema of the answer's text. `schema_field` names it in errors.
    thinking: whether the model is to reason, or None for its template's default.
    continues: the last message is the assistant's, and the answer goes on with it.
    """

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed: list[str] | None = None
    parallel_calls: bool = True
    schema: Json = None
    schema_field: str = "response_format"
    thinking: bool | None = None
    effort: str | None = None
    thinking_budget: int | None = None
    template_arguments: dict[str, Json] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continues: bool = False
    field: str = "messages"

    @property
    def callable_tools(self) -> list[Tool]:
        allowed = None if self.allowed is None else set(self.allowed)
        return [tool for tool in self.tools if self.tool_choice != "none" and (allowed is None or tool.name in allowed)]


@dataclass
class Settings:
    """sampling: settings of the batching manager, under its names.

    logprobs: how many alternatives each token lists, or None for no log-probabilities. With `echo`, the prompt's too.
    """

    sampling: dict[str, Json] = field(default_factory=dict)
    max_tokens: int | None = None
    min_tokens: int = 0
    stops: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    n: int = 1
    seed: int | None = None
    logprobs: int | None = None
    echo: bool = False
    stream: bool = False
