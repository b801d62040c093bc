"""Makes requests from a generation config and a caller's keywords. Each setting is honoured, or refused by name."""

import math
import random
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from ...compat.generation import build_callbacks
from ...ops.backends import say_once
from ...ops.transfer import upload
from ..callbacks import Callbacks
from ..ends import home_device
from ..processors import absorb_first, absorb_last, split_criteria
from ..request import Request, SamplingParams

MAX_LOGPROBS, MAX_COPIES = 64, 4096
_LARGEST = 1e30  # of a setting, since the sampler computes in float32
_DEFAULT_LENGTH = 20  # generate()'s, here only for a model that states no context length
_WHOLE = (Integral, lambda x: x >= 0, "a whole number, and not negative")
_SHARE = (Real, lambda x: 0 <= x <= 1, "from 0 to 1")
_FINITE = (Real, lambda x: abs(x) < math.inf, "a number")
_SWITCH = (bool, lambda _: True, "True or False")
_TOP = (
    Integral,
    lambda x: 0 <= x <= MAX_LOGPROBS and type(x) is not bool,
    f"a number of tokens from 0 to {MAX_LOGPROBS}",
)
_COPIES = (Integral, lambda x: 1 <= x <= MAX_COPIES, f"a whole number from 1 to {MAX_COPIES}")
# The settings that the sampler and the manager read themselves.
_RULES: dict[str, tuple[type, Callable[..., bool], str]] = {
    **dict.fromkeys(("top_k", "min_new_tokens", "min_length", "max_length", "prompt_logprobs_from"), _WHOLE),
    **dict.fromkeys(("do_sample", "raw_logprobs", "deltas"), _SWITCH),
    **{"top_p": _SHARE, "min_p": _SHARE, "frequency_penalty": _FINITE, "presence_penalty": _FINITE},
    **{"logprobs": _TOP, "prompt_logprobs": _TOP, "n": _COPIES, "num_return_sequences": _COPIES},
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number, and not negative"),
    "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "a number above 0"),
    "seed": (Integral, lambda _: True, "a whole number"),
    "adapter": (str, lambda _: True, "the name of one adapter"),
    "logit_bias": (
        Mapping,
        lambda x: all(isinstance(v, Real) and v < math.inf for v in x.values()),
        "ids with numbers",
    ),
    "token_mask": (object, callable, "a function of the generated tokens"),
}
# The settings for which transformers builds a processor or a criterion, each with the value that turns it off.
_BUILT: dict[str, object] = {
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("remove_invalid_values", "renormalize_logits"), False),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "top_h")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("watermarking_config", "stop_strings", "max_time")),
    **dict.fromkeys(("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")),
}
_HELPERS = ("tokenizer", "negative_prompt_ids", "negative_prompt_attention_mask")
SETTINGS = (*_RULES, *_BUILT, *_HELPERS)
_DRAWING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_ONLY_IN_GENERATE = (
    *("token_healing", "penalty_alpha", "dola_layers", "constraints", "force_words_ids", "output_scores"),
    *("output_logits", "output_attentions", "output_hidden_states"),
)
_HONOURED = {
    *("page_size", "block_size", "num_blocks", "max_batch_tokens", "max_memory_percent", "max_requests_per_batch"),
    *("allow_block_sharing", "use_async_batching", "use_cuda_graph", "return_logprobs", "seed", "max_queue_size"),
    *("per_request_processors", "drop_unsupported_processors", "disable_nccl_graph_mixing"),
}


class RequestFactory:
    """`config` holds the caller's and the model's settings, but none of generate()'s own defaults, such as top-k."""

    def __init__(self, model: PreTrainedModel, config: GenerationConfig, batching: ContinuousBatchingConfig) -> None:
        _refuse_unusable(config, batching)
        self._model, self._config = model, config
        self.context_length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        defaults = _checked({name: getattr(config, name, None) for name in SETTINGS})
        self._defaults = {"logprobs": 0, **defaults} if batching.return_logprobs else defaults
        # Without a seed of its own, the manager follows torch.manual_seed.
        self._seeds = random.Random(
            int(torch.randint(2**62, (), device="cpu")) if batching.seed is None else batching.seed
        )

    def copies(self, settings: Mapping[str, object]) -> int:
        given = (own.get(name) for own in (settings, self._defaults) for name in ("n", "num_return_sequences"))
        return _checked({"n": next((count for count in given if count is not None), 1)})["n"]

    def request(
        self, name: str, copy: int, ids: object, most: object, ends: object, given: Mapping[str, object]
    ) -> Request:
        """Raises a ValueError that names what is invalid. Each `copy` of a seeded request draws other tokens."""
        own = _checked(given)
        if own.keys() & _DRAWING:
            own.setdefault("do_sample", True)
        if isinstance(ids, Integral):
            raise ValueError(f"`input_ids` is the number {ids}. Pass a list of token ids for each prompt.")
        if not (prompt := self._token_ids("input_ids", ids)):
            raise ValueError("`input_ids` is empty. A prompt needs at least one token.")
        self._model.config.refuse_placeholders(prompt)
        settings, ends = {**self._defaults, **own}, self._config.eos_token_id if ends is None else ends
        stops = frozenset(self._token_ids("eos_token_id", () if ends is None else ends, lowest=-1)) - {-1}
        most = self._config.max_new_tokens if most is None and "max_length" not in own else most
        seeds = random.Random(f"{settings['seed']} {copy}") if "seed" in settings else self._seeds
        request = Request(
            name, prompt, self._max_tokens(most, settings.get("max_length"), len(prompt)), stops,
            self._params(settings, len(prompt), stops), seeds.getrandbits(64),
            settings.get("adapter"), token_mask=settings.get("token_mask"), deltas=settings.get("deltas", False),
            prompt_logprobs=settings.get("prompt_logprobs"), scored=max(1, settings.get("prompt_logprobs_from", 1)),
        )  # fmt: skip
        request.has_length = most is not None or "max_length" in settings
        if any(name in settings and settings[name] not in (off, []) for name, off in _BUILT.items()):
            self._add_callbacks(request, settings)
        return request

    def _max_tokens(self, most: object, max_length: int | None, prompt_length: int) -> float:
        if most is None and max_length is None and self.context_length is not None:
            if prompt_length >= self.context_length:
                raise ValueError(
                    f"The prompt's {prompt_length} tokens fill the model's context of {self.context_length}. Shorten "
                    "it, or pass `max_new_tokens` to go beyond the context."
                )
            return self.context_length - prompt_length
        if most is None:
            most = _DEFAULT_LENGTH if max_length is None else max_length - prompt_length
        if not isinstance(most, Integral) or int(most) < 1:
            raise ValueError(f"`max_new_tokens`, or `max_length` less the prompt, is {most!r}. It must be at least 1.")
        return min(int(most), 2**62)

    def _params(self, settings: dict[str, Any], prompt_length: int, stops: frozenset[int]) -> SamplingParams:
        values = {field.name: settings[field.name] for field in fields(SamplingParams) if field.name in settings}
        bias = settings.get("logit_bias", {})
        values["logit_bias"] = dict(zip(self._token_ids("logit_bias", bias), map(float, bias.values())))
        values["temperature"] = settings.get("temperature", 1.0) if settings.get("do_sample") else 0.0
        least = settings.get("min_new_tokens", settings.get("min_length", 0) - prompt_length)
        return SamplingParams(**values, min_tokens=max(0, least), banned_early=stops)

    def _add_callbacks(self, request: Request, settings: dict[str, Any]) -> None:
        """transformers builds the processors in generate()'s order, and the sampler takes over those that it can."""
        params, length, vocabulary = request.params, len(request.prompt), self._model.config.vocab_size
        if request.adapter is not None and settings.get("guidance_scale", 1) != 1:
            raise ValueError(
                "`guidance_scale` reads the active adapters, so the request cannot name one. Leave one out."
            )
        for name in ("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"):
            self._token_ids(name, settings.get(name, ()))
        numbers = {
            name: float(value) for name, value in settings.items() if name in ("temperature", "repetition_penalty")
        }
        lengths = {
            "max_length": length + request.max_tokens,
            "min_length": params.min_tokens and length + params.min_tokens,
        }
        ids = upload([request.prompt], home_device(self._model))
        try:
            own = {**settings, **numbers, **lengths, "min_new_tokens": None, "do_sample": params.temperature > 0}
            processors, criteria = build_callbacks(self._model, own, ids, sorted(request.stop_token_ids))
        except Exception as error:  # transformers checks only some settings before it uses them
            names = ", ".join(f"`{name}`" for name in _BUILT if name in settings)
            raise ValueError(f"One of {names} is invalid: {error}") from error
        params = replace(params, temperature=float(params.temperature > 0), top_k=0, top_p=1.0, min_p=0.0)
        params = replace(params, repetition_penalty=1.0, min_tokens=0)
        processors, request.params = absorb_first(*absorb_last(processors, params), length, vocabulary)
        max_length, request.stop_token_ids, others = split_criteria(criteria)
        request.max_tokens = max(1, max_length - length)
        request.callbacks = Callbacks(ids, processors, others) if processors or others else None

    def _token_ids(self, name: str, values: object, lowest: int = 0) -> list[int]:
        """Checks them as an array, since a running manager has to wait while Python goes over a long prompt."""
        try:
            given = list(values) if isinstance(values, Iterable) else [values]
            ids = np.frombuffer(struct.pack(f"{len(given)}q", *given), np.int64)
        except (TypeError, struct.error):
            raise ValueError(f"`{name}` must be a flat list of token ids. Tokenize the text first.") from None
        if len(wrong := ids[(ids < lowest) | (ids > (last := self._model.config.vocab_size - 1))]):
            raise ValueError(f"`{name}` holds the token id {wrong[0]}, but the vocabulary's ids are 0 to {last}.")
        # New ints would take four times the list's own memory.
        return cast(list[int], given) if set(map(type, given)) == {int} else ids.tolist()


def _checked(settings: Mapping[str, object]) -> dict[str, Any]:
    """Returns the settings that are not None. Raises a ValueError that names an invalid one."""
    given: dict[str, Any] = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in settings.items()
        if value is not None
    }
    for name, value in given.items():
        if name not in SETTINGS:
            raise ValueError(f"`{name}` is not a setting of a request. They are {', '.join(SETTINGS)}.")
        kind, holds, wanted = _RULES.get(name, (object, lambda _: True, ""))
        if not isinstance(value, kind) or not holds(value):
            raise ValueError(f"`{name}` is {value!r}. It must be {wanted}.")
        if kind in (Real, Integral) and name != "seed" and abs(value) > _LARGEST:
            raise ValueError(f"`{name}` is too large. It must be at most {_LARGEST:g} in size.")
    return given


def _refuse_unusable(config: GenerationConfig, batching: ContinuousBatchingConfig) -> None:
    if (config.num_beams or 1) > 1:
        raise ValueError("Continuous batching has no beam search. Set num_beams=1, or call generate().")
    for name in _ONLY_IN_GENERATE:
        if getattr(config, name, None):
            raise ValueError(f"Continuous batching does not support `{name}`. Leave it out, or call generate().")
    for setting in fields(batching):
        if setting.name not in _HONOURED and getattr(batching, setting.name) != setting.default:
            say_once(f"`{setting.name}` tunes transformers' own batching engine, and has no effect on this model.")
