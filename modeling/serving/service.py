"""A model with its tokenizer: it turns what a request asks for into choices that the engine can run."""

import copy
from collections.abc import Callable, Mapping, Sequence

from transformers import PreTrainedTokenizerBase

from ..chat_formats import ChatFormat, end_of_turn
from ..runtime.batching.manager import Manager
from .choice import Choice, random_call_id
from .encoding import too_long
from .grammar import Grammars
from .limits import MAX_TOTAL_PROMPT_TOKENS, RequestError
from .masks import Budget, TokenMask
from .parser import AnswerParser
from .prompts import Prompts
from .request import Chat, Settings
from .text import Needles, TextStream, Vocabulary


class Service:
    """Any thread may call it. `context_length` is the most tokens of a prompt and its answer together.

    adapters: maps the names of its models to the adapters that make them.
    """

    def __init__(
        self,
        manager: Manager,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        max_model_len: int | None = None,
        adapters: Mapping[str, str] | None = None,
    ) -> None:
        self.adapters = adapters or {}
        self.models = list(dict.fromkeys([name, *self.adapters]))
        self.manager, self.name, self.size = manager, name, manager.model.config.vocab_size
        if max_model_len is not None and not 1 < max_model_len <= manager.max_request_tokens:
            raise ValueError(
                f"--max-model-len is {max_model_len}, but must be from 2 to the {manager.max_request_tokens:.0f} "
                "tokens that the cache holds for one request. Change it, or raise --max-memory-percent."
            )
        longest = max_model_len or manager.context_length or MAX_TOTAL_PROMPT_TOKENS
        self.context_length = int(min(longest, manager.max_request_tokens, MAX_TOTAL_PROMPT_TOKENS))
        self.prompts, self.vocabulary = Prompts(tokenizer), Vocabulary(tokenizer, self.size)
        ends, format = manager.generation_config.eos_token_id, self.prompts.format
        self._ends = [token for token in (ends if isinstance(ends, list) else [ends]) if token in range(self.size)]
        turn_end = self.vocabulary.added.get(end_of_turn(self.prompts.template))
        self._turn_ends = self._ends if turn_end is None or turn_end in self._ends else [*self._ends, turn_end]
        # A chat's parser has to see the special tokens that its markers are made of.
        self._hidden = self.vocabulary.special - set(self.vocabulary.marker_ids(format.markers).values())
        angled = (token for token, piece in enumerate(self.vocabulary.pieces) if b"<" in piece or b">" in piece)
        self._eventful = self.vocabulary.special.union(angled, self._turn_ends)
        self._grammars = Grammars(self.vocabulary, format, self._hidden, self._turn_ends)
        self._closing = self.prompts.encoder.encode(format.think_end + format.answer_begin)

    def named(self, name: str) -> "Service":
        """Returns the same service under another of its models' names, which its answers then give."""
        twin = copy.copy(self)
        twin.name = name
        return twin

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        limit = limit or MAX_TOTAL_PROMPT_TOKENS
        if isinstance(prompt, Chat):
            return self.prompts.build(prompt, limit).ids
        self.prompts.encoder.check_length(prompt, limit, "prompt")
        return self.prompts.encoder.encode(prompt, add_special_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        text = b"".join([self.vocabulary.pieces[token] for token in ids]).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.drops_first_space else text

    def completion(self, prompts: list[str | list[int]], settings: Settings, add_special_tokens: bool) -> list[Choice]:
        choices, total, stops = list[Choice](), 0, _needles(settings)
        ends, eventful = self._end_tokens(settings, self._ends)
        for prompt in prompts:
            ids = self.tokenize(prompt, add_special_tokens, self.context_length) if isinstance(prompt, str) else prompt
            total += len(ids)
            room = self._room(ids, total, settings, "prompt")
            for _ in range(settings.n):
                text = TextStream(self.vocabulary, stops, self.vocabulary.special)
                parser = AnswerParser(ChatFormat(), "verbatim", {})
                choices.append(Choice(len(choices), ids, room, settings, ends, eventful, text, parser))
        return choices

    def chat(self, chat: Chat, settings: Settings) -> list[Choice]:
        is_bound = chat.schema is not None or chat.tool_choice == "required"
        if is_bound and settings.min_tokens:
            message = (
                "`min_tokens` cannot be kept under a schema or a required call, which decide the end. Leave it out."
            )
            raise RequestError(message, "min_tokens")
        if is_bound and chat.continues:
            message = f"`{chat.field}` ends with a text to continue, which a schema or a required call cannot follow."
            raise RequestError(message, chat.field)
        prompt, format, stops = self.prompts.build(chat, self.context_length), self.prompts.format, _needles(settings)
        room = self._room(prompt.ids, len(prompt.ids), settings, chat.field)
        matcher, budget = self._grammars.matcher(chat, prompt.state), None
        tools = {tool.name: tool for tool in chat.callable_tools}
        if prompt.budget is not None and prompt.state != "content":
            budget = Budget(prompt.budget, self._closing, format, prompt.state == "reasoning", bool(tools))
        ends, eventful = self._end_tokens(settings, self._turn_ends)
        return [
            Choice(
                index, prompt.ids, room, settings, ends, eventful,
                TextStream(self.vocabulary, stops, self._hidden, starts_text=not chat.continues),
                AnswerParser(format, prompt.state, tools, chat.schema is not None, chat.continues),
                mask=TokenMask(self.vocabulary, self._turn_ends, matcher, budget) if matcher or budget else None,
                call_id=self._call_ids(chat),
                one_call=bool(tools) and not chat.parallel_calls,
                repeats_reasoning=bool(chat.template_arguments.get("force_nonempty_content")),
            )
            for index in range(settings.n)
        ]  # fmt: skip

    def _end_tokens(self, settings: Settings, own: list[int]) -> tuple[frozenset[int], frozenset[int]]:
        """Returns the tokens that end an answer, and all that have to be read one at a time."""
        ends = frozenset([*settings.stop_token_ids, *own * (not settings.ignore_eos)])
        return ends, self._eventful if ends <= self._eventful else self._eventful | ends

    def _room(self, ids: list[int], total: int, settings: Settings, field: str) -> int:
        """Returns the most tokens that an answer may have. `total` counts those of the request's prompts so far."""
        room = self.context_length - len(ids)
        if not ids:
            raise RequestError(f"`{field}` is empty. A prompt needs at least one token.", field)
        if room < (settings.max_tokens != 0):
            raise too_long(str(len(ids)), self.context_length, field)
        if room < settings.min_tokens:
            raise RequestError(f"`min_tokens` is more than the {room} tokens that the context has left.", "min_tokens")
        scored = settings.logprobs + 1 if settings.echo and settings.logprobs is not None else 1
        if total * settings.n * scored > MAX_TOTAL_PROMPT_TOKENS:
            raise RequestError(
                f"`{field}` has more than {MAX_TOTAL_PROMPT_TOKENS:,} tokens, counting each of the `n` copies and "
                "each echoed log-probability. Send several requests.",
                field,
            )
        return room if settings.max_tokens is None else min(room, settings.max_tokens)

    def _call_ids(self, chat: Chat) -> Callable[[str, int], str]:
        """Kimi's template writes a call's id where the model expects the tool's name and a running number."""
        if (calls := self.prompts.format.calls) is None or calls.body != "kimi":
            return random_call_id
        earlier = sum(len(message.get("tool_calls", ())) for message in chat.messages)
        return lambda name, index: f"functions.{name}:{earlier + index}"


def _needles(settings: Settings) -> Needles | None:
    return Needles(settings.stops) if settings.stops else None
