"""OpenAI's /v1/completions, and the envelope that its chat API shares."""

from abc import abstractmethod

from pydantic_core import to_json

from ..choice import Choice, Delta, Scored
from ..limits import MAX_CHOICES, MAX_N, MAX_TOP_LOGPROBS, Json, RequestError
from ..service import Service
from .fields import Fields, read_settings, read_token_ids
from .writer import Writer, data, finite, new_id, openai_error

_DONE = b"data: [DONE]\n\n"


def read_stream_options(body: Fields) -> bool:
    """Returns whether a stream ends with its usage."""
    options = body.object("stream_options")
    options.one_of("include_obfuscation", False)
    options.one_of("continuous_usage_stats", False)
    return options.get("include_usage", bool, default=False)


def read_completion(body: Fields, service: Service) -> Writer:
    settings = read_settings(body, service.size, "max_tokens", least=0)
    settings.n, settings.echo = body.whole("n", 1, MAX_N, default=1), body.get("echo", bool, default=False)
    settings.logprobs = body.whole("logprobs", 0, MAX_TOP_LOGPROBS)
    given = body.get("prompt", str, list, required=True)
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) * settings.n > MAX_CHOICES:
        raise body.refuse("prompt", f"times `n` makes more than {MAX_CHOICES:,} choices. Send several requests")
    for prompt in prompts:
        if not isinstance(prompt, str):
            read_token_ids(body, "prompt", prompt if isinstance(prompt, list) else [None], service.size)
    body.one_of("best_of", settings.n)
    body.one_of("suffix", "")
    body.labels("user")
    special, with_usage = body.get("add_special_tokens", bool, default=True), read_stream_options(body)
    body.close()
    return _TextWriter(service, service.completion(prompts, settings, special), with_usage, prompts)


class ChoicesWriter(Writer):
    prefix: str
    kinds: tuple[str, str]  # the `object` of a whole answer, and that of a chunk

    def __init__(self, service: Service, choices: list[Choice], with_usage: bool) -> None:
        super().__init__(service, choices)
        self._head = {"id": new_id(self.prefix), "object": self.kinds[1], "created": self.created, "model": self.model}
        self._with_usage = with_usage
        self._chunk = data({**self._head, **({"usage": None} if with_usage else {}), "choices": []})[: -len("]}\n\n")]

    @abstractmethod
    def whole_choice(self, answer: Delta) -> Json: ...

    def chunk(self, choice: Json) -> bytes:
        return b"%b%b]}\n\n" % (self._chunk, to_json(choice))

    def whole(self, answers: list[Delta]) -> Json:
        choices = list(map(self.whole_choice, answers))
        return {**self._head, "object": self.kinds[0], "choices": choices, "usage": self._usage()}

    def last_events(self) -> bytes:
        return data({**self._head, "choices": [], "usage": self._usage()}) * self._with_usage + _DONE

    def error_events(self, error: RequestError) -> bytes:
        return data(openai_error(error)) + _DONE

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class _TextWriter(ChoicesWriter):
    prefix, kinds = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, service: Service, choices: list[Choice], with_usage: bool, prompts: list[Json]) -> None:
        super().__init__(service, choices, with_usage)
        texts = [p if isinstance(p, str) else service.decode(p) for p in prompts] if self.settings.echo else []
        self._echoes = dict(enumerate(text for text in texts for _ in range(self.settings.n)))
        self._offsets = [0] * len(choices)

    def events(self, delta: Delta) -> bytes:
        choice = self.whole_choice(delta)
        return self.chunk(choice) if choice["text"] or choice["logprobs"] or choice["finish_reason"] else b""

    def whole_choice(self, answer: Delta) -> Json:
        choice, text, logprobs = answer.choice, "".join([part[1] for part in answer.parts]), None
        echo, scores = self._echoes.pop(choice.index, None), answer.scores
        if self.settings.logprobs is not None:
            offsets = []
            if echo is not None:
                offsets, self._offsets[choice.index] = self._echo_offsets(choice.prompt, echo), len(echo)
            for score in scores:
                offsets.append(self._offsets[choice.index])
                self._offsets[choice.index] += self.vocabulary.characters(score.token)
            logprobs = self._logprobs(scores if echo is None else choice.prompt_scores + scores, offsets)
        text = (echo or "") + text
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _echo_offsets(self, prompt: list[int], echo: str) -> list[int]:
        """Counts from the end, since a tokenizer may have put a token or a space before the text."""
        offsets, position = [], len(echo)
        for token in reversed(prompt):
            position -= self.vocabulary.characters(token)
            offsets.append(max(0, position))
        return offsets[::-1]

    def _logprobs(self, scores: list[Scored], offsets: list[int]) -> Json:
        return {
            "tokens": [self.vocabulary.name(score.token) for score in scores],
            "token_logprobs": [None if score.logprob is None else finite(score.logprob) for score in scores],
            "top_logprobs": list(map(self._top, scores)),
            "text_offset": offsets,
        }

    def _top(self, score: Scored) -> dict[str, float] | None:
        """It always has the chosen token. Of two tokens with one text, the likelier counts."""
        if score.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*(score.top or {}).items(), (score.token, score.logprob)):
            top.setdefault(self.vocabulary.name(token), finite(logprob))
        return top
