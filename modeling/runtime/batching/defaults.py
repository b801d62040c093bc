"""From transformers' two configs to a request. What they ask for is honoured, refused or reported."""

import math
import random
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from ...ops.backends import say_once
from .request import LARGEST, SETTINGS, Request, SamplingParams, token_ids

_HONOURED = {
    *("page_size", "block_size", "num_blocks", "max_batch_tokens", "max_memory_percent", "max_requests_per_batch"),
    *("allow_block_sharing", "use_async_batching", "use_cuda_graph", "return_logprobs", "seed", "max_queue_size"),
    *("per_request_processors", "drop_unsupported_processors"),
}
# Each setting of generate() that changes the tokens and that a request cannot have, with the value that turns it off.
_PROCESSORS = {
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "top_h")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("watermarking_config", "stop_strings", "max_time")),
}
_DEFAULT_LENGTH = 20  # generate()'s, here only for a request that nothing else would end


class Defaults:
    """`config` has generate()'s defaults filled in. `max_length` is the caller's own, or None."""

    def __init__(
        self, config: GenerationConfig, max_length: int | None, batching: ContinuousBatchingConfig, vocabulary: int
    ) -> None:
        _report_unused(config, batching)
        given = {name: getattr(config, name, None) for name in SETTINGS}
        self.sampling = SamplingParams().changed({**given, "do_sample": bool(config.do_sample)})
        self.copies: int = config.num_return_sequences or 1
        self._config, self._max_length, self._vocabulary = config, max_length, vocabulary
        # Without a seed of its own, the manager follows torch.manual_seed.
        self._seeds = random.Random(
            int(torch.randint(2**62, (), device="cpu")) if batching.seed is None else batching.seed
        )

    def request(
        self, name: str, copy: int, ids: object, most: object, ends: object, settings: Mapping[str, object]
    ) -> Request:
        """Raises a ValueError that names what is invalid. Each `copy` of a seeded request draws other tokens."""
        settings = dict(settings)
        if not isinstance(adapter := settings.pop("adapter", None), str | None):
            raise ValueError(f"`adapter` is {adapter!r}. It must be the name of one adapter.")
        if isinstance(ids, Integral):
            raise ValueError(f"`input_ids` is the number {ids}. Pass a list of token ids for each prompt.")
        prompt, sampling = token_ids("input_ids", ids, 0, self._vocabulary), self.sampling.changed(settings)
        if not prompt:
            raise ValueError("`input_ids` is empty. A prompt needs at least one token.")
        ends = self._config.eos_token_id if ends is None else ends
        end_tokens = frozenset(token_ids("eos_token_id", () if ends is None else ends, -1, self._vocabulary)) - {-1}
        if most is None:
            most = self._config.max_new_tokens
        if most is None and self._max_length is not None:
            most = self._max_length - len(prompt)
        if most is not None and (not isinstance(most, Integral) or int(most) < 1):
            raise ValueError(f"`max_new_tokens`, or `max_length` less the prompt, is {most!r}. It must be at least 1.")
        limit = min(int(most), LARGEST) if most is not None else math.inf if end_tokens else _DEFAULT_LENGTH
        seed = self._seeds.getrandbits(64) if sampling.seed is None else f"{sampling.seed} {copy}"
        return Request(name, prompt, limit, end_tokens, sampling, random.Random(seed), adapter)


def _report_unused(config: GenerationConfig, batching: ContinuousBatchingConfig) -> None:
    if (config.num_beams or 1) > 1:
        raise ValueError("Continuous batching has no beam search. Set num_beams=1, or call generate().")
    for name, off in _PROCESSORS.items():
        if getattr(config, name, None) not in (None, off, []):
            if not batching.drop_unsupported_processors:
                raise ValueError(f"Continuous batching does not support `{name}`. Leave it out, or call generate().")
            say_once(f"continuous batching does not support `{name}`, and leaves it out.")
    for setting in fields(batching):
        if setting.name not in _HONOURED and getattr(batching, setting.name) != setting.default:
            say_once(f"`{setting.name}` tunes transformers' own batching engine, and has no effect on this model.")
