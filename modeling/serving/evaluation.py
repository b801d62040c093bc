"""The model `hybridlm` of lm-eval. It loads and tokenises as `hf` does, and runs on the batching engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig

from ..runtime.batching.manager import Manager
from ..runtime.batching.outbox import RequestOutput
from .text import Needles, TextStream, Vocabulary

Scoring = tuple[tuple[str, str] | None, list[int], list[int]]  # lm-eval's key, the context and the continuation
_WINDOWS = 4096  # of perplexity tasks, that HFLM hands over at a time


@register_model("hybridlm")
class HybridLM(HFLM):
    """It takes HFLM's arguments. The engine fills its own batches, so a `batch_size` above 1 only bounds them."""

    def __init__(
        self,
        pretrained: Any,
        batch_size: int | str | None = None,
        max_batch_tokens: int | None = None,
        max_memory_percent: float | None = None,
        **options: Any,
    ) -> None:
        for name in ("softmax_dtype", "mixed_precision_dtype"):
            if options.get(name) is not None:
                raise ValueError(f"The model `hybridlm` does not take `{name}`. Leave it out, or use the model `hf`.")
        device = options.pop("device", None) or ("cuda" if torch.cuda.is_available() else "cpu")
        super().__init__(pretrained, batch_size=_WINDOWS, device=device, **options)
        if not hasattr(self.model, "drafting_head"):
            raise ValueError(f"{type(self.model).__name__} is not one of hybridlm's models. Use the model `hf`.")
        most = int(str(batch_size)) if str(batch_size).isdigit() and int(str(batch_size)) > 1 else None
        self._batching = ContinuousBatchingConfig(
            max_requests_per_batch=most,
            max_batch_tokens=max_batch_tokens,
            max_memory_percent=max_memory_percent,
            max_queue_size=2**31,
        )

    @contextmanager
    def _engine(self) -> Iterator[Manager]:
        with self.model.continuous_batching_context_manager(continuous_batching_config=self._batching) as manager:
            manager.engine.compares_values = False  # nothing changes the weights during a call
            yield manager

    def _outputs(self, manager: Manager) -> Iterator[tuple[int, RequestOutput]]:
        for output in manager:
            if output.error is not None:
                raise ValueError(output.error)
            yield int(output.request_id), output

    def _loglikelihood_tokens(
        self, requests: Sequence[Scoring], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        """The last token of a text is forced and never read. So choices that differ only there share all the rest."""
        texts = [(context + continuation)[-self.max_length - 1 :] for _, context, continuation in requests]
        groups: dict[tuple[int, ...], list[int]] = {}
        for index, text in enumerate(texts):
            if not 0 < (count := len(requests[index][2])) < len(text):
                raise ValueError(f"A continuation has {count} tokens, but must have 1 to {self.max_length}.")
            groups.setdefault(tuple(text[:-1]), []).append(index)
        leaders = {}  # of each request, the one whose prompt is scored for its whole group
        with self._engine() as manager:
            with manager.together():
                for prompt in sorted(groups):  # shared prefixes become neighbours
                    members = sorted(groups[prompt], key=lambda index: -len(requests[index][2]))
                    leaders.update(dict.fromkeys(members, members[0]))
                    for index in members:
                        scored = len(requests[index][2]) if index == members[0] else 1
                        self._add_scoring(manager, str(index), texts[index], scored)
            arriving = islice(self._outputs(manager), len(texts))
            outputs = dict(tqdm(arriving, "Scoring", len(texts), disable=disable_tqdm))
        results = []
        for index, (key, _, continuation) in enumerate(requests):
            leader, own, last = outputs[leaders[index]], outputs[index], slice(-len(continuation), None)
            logprobs: list[Any] = [*(leader.prompt_logprobs or ()), *own.logprobs][last]
            tops = [*(leader.prompt_top_logprobs or ()), *own.top_logprobs][last]
            results.append((sum(logprobs), all(token in (top or ()) for token, top in zip(continuation, tops))))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def _add_scoring(self, manager: Manager, name: str, text: list[int], scored: int) -> None:
        """Asks for the log-probabilities of the last `scored` tokens."""
        prompt = {"prompt_logprobs": 1, "prompt_logprobs_from": len(text) - scored} if scored > 1 else {}
        size, plain = self.model.config.vocab_size, {"n": 1, "do_sample": False, "min_new_tokens": 0}
        forced = {"token_mask": lambda _: np.arange(size) == text[-1], "logprobs": 1, "raw_logprobs": True}
        manager.add_request(text[:-1], name, 1, False, False, -1, **plain, **forced, **prompt)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        vocabulary, eos = Vocabulary(self.tokenizer, self.model.config.vocab_size), self.tokenizer.eos_token
        stops, streams, tokens, results = [], [], [list[int]() for _ in requests], dict[int, str]()
        with self._engine() as manager, tqdm(total=len(requests), disable=disable_tqdm, desc="Generating") as progress:
            with manager.together():
                for index, (context, given) in enumerate(request.args for request in requests):
                    settings = dict(normalize_gen_kwargs(given, self.max_gen_toks))
                    stops.append(handle_stop_sequences(settings.pop("until"), eos=eos))
                    ending = [eos] if self.think_end_token is not None else stops[-1]  # the others follow the reasoning
                    streams.append(TextStream(vocabulary, Needles(filter(None, ending)), ()))
                    self._add_generation(manager, str(index), context, settings)
            outputs = self._outputs(manager)
            while len(results) < len(requests):
                index, output = next(outputs)
                for token in output.generated_tokens:
                    if streams[index].stop is None:
                        tokens[index].append(token)
                        streams[index].add([token])
                if output.is_finished() or streams[index].stop is not None:
                    manager.cancel_request(output.request_id)
                    results[index] = self._answer(tokens[index], stops[index])
                    self.cache_hook.add_partial("generate_until", requests[index].args, results[index])
                    progress.update()
        return [results[index] for index in range(len(requests))]

    def _add_generation(self, manager: Manager, name: str, context: str, settings: dict[str, Any]) -> None:
        if (most := settings.pop("max_gen_toks")) >= self.max_length:
            raise ValueError(f"`max_gen_toks` is {most}, but must be less than `max_length`, {self.max_length}.")
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        prompt = self.tok_encode(context, left_truncate_len=self.max_length - most) or [self.prefix_token_id]
        manager.add_request(prompt, name, None if "max_length" in settings else most, True, deltas=True, **settings)

    def _answer(self, tokens: list[int], stops: list[str]) -> str:
        end = self.think_end_token
        if not isinstance(end, int):
            return postprocess_generated_text(self.tok_decode(tokens), stops, end)
        start = len(tokens) - tokens[::-1].index(end) if end in tokens else 0
        return postprocess_generated_text(self.tok_decode(tokens[start:]).lstrip(), stops, None)
