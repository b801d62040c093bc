"""What generate() needs from us: our cache, only the unread tokens, and a loop that keeps the GPU busy."""

import copy
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerationMode

from ..ops.backends import say_once
from ..ops.graphs import TURNSTILE, Readback
from ..ops.step import has_step_kernels
from ..runtime.sampling import token_chooser
from .cache import CACHE_KEY, HybridCache, as_hybrid

_OUR_CACHES = (None, "dynamic", "dynamic_full", "static", "hybrid", "sliding_window")
_PROMPT_ARGUMENTS = {CACHE_KEY, "attention_mask", "inputs_embeds", "logits_to_keep", "use_cache"}


class HybridGenerationMixin(GenerationMixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        for name in ("cache", "past_key_values"):
            if name in kwargs and (cache := kwargs.pop(name)) is not None:
                kwargs[CACHE_KEY] = as_hybrid(cache)
        # A checkpoint's use_cache=false is left over from training. Only the caller turns the cache off.
        if self.generation_config.use_cache is False and "use_cache" not in kwargs:
            if kwargs.get("generation_config") is None:
                kwargs["use_cache"] = True
            else:  # a pipeline passes a copy of the model's, and transformers warns of a setting beside one
                kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
                kwargs["generation_config"].use_cache = True
        with TURNSTILE.generating():
            return super().generate(*args, **kwargs)

    def generate_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            'Continuous batching (generate_batch, cache_implementation="paged") is not supported: its paged cache '
            "has no place for recurrent states. Call generate() on a padded batch."
        )

    init_continuous_batching = generate_batch

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], generation_mode: Any, batch_size: int, *_: Any
    ) -> None:
        if generation_config.cache_implementation not in _OUR_CACHES:
            raise ValueError(
                f"cache_implementation={generation_config.cache_implementation!r} is not supported. Leave it out: "
                "the model's own cache already holds the least that its architecture allows."
            )
        model_kwargs.pop("position_ids", None)  # the model counts real tokens itself
        cache = model_kwargs.get(CACHE_KEY)
        if generation_config.use_cache is False:
            if cache is not None:
                raise ValueError("generate() got both a cache and use_cache=False. Pass one of them.")
            return
        if cache is None:
            cache = model_kwargs[CACHE_KEY] = HybridCache()
        else:
            cache._is_user_defined = True
        if cache._seen:
            copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
            if cache.batch_size == batch_size and copies > 1:
                cache.batch_repeat_interleave(copies)
            if model_kwargs.get("attention_mask") is None and hasattr(generation_config, "_mask_length"):
                # generate() drops a mask without padding, but its length says whether the input repeats the past.
                shape = (batch_size * copies, generation_config._mask_length)
                model_kwargs["attention_mask"] = torch.ones(shape, dtype=torch.long, device=self.device)
        if generation_config.is_assistant or generation_mode == GenerationMode.ASSISTED_GENERATION:
            cache._recording_for_drafts = cache._journal is None or getattr(cache, "_recording_for_drafts", False)
            cache.activate_past_recording()
        elif cache._journal is not None and cache.__dict__.pop("_recording_for_drafts", False):
            cache._journal.closing = True

    def _prefill(self, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any], **options: Any) -> Any:
        if generation_config.prefill_chunk_size is not None:  # the inner model cuts the prompt itself
            model_kwargs = {**model_kwargs, "piece_length": generation_config.prefill_chunk_size}
            generation_config = copy.copy(generation_config)
            generation_config.prefill_chunk_size = None
        # Only a step compiles whole, so a forward that the caller compiled reads the prompt uncompiled.
        compiled = hasattr(self.forward, "_torchdynamo_orig_callable") or self._compiled_call_impl is not None
        with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            return super()._prefill(input_ids, generation_config, model_kwargs, **options)

    def _beam_search(self, *args: Any, **model_kwargs: Any) -> Any:
        output = super()._beam_search(*args, **model_kwargs)
        if (cache := model_kwargs.get(CACHE_KEY)) is not None:
            cache._holds_beams = True
        return output

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        is_first_iteration: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache = kwargs.get(CACHE_KEY)
        if getattr(cache, "is_hybrid_cache", False) and cache._seen:  # type: ignore[union-attr]
            length = (inputs_embeds if is_first_iteration and inputs_embeds is not None else input_ids).shape[1]
            if is_first_iteration and attention_mask is not None and attention_mask.shape[1] == length:
                next_sequence_length = _unread(cache, attention_mask)  # type: ignore[arg-type]
            elif is_first_iteration and getattr(cache, "_holds_beams", False):
                raise ValueError(
                    "This cache holds a beam search's unfinished beams, not the text that it returned. Pass the whole "
                    "conversation."
                )
            elif not is_first_iteration and next_sequence_length == 1:
                if not kwargs.get("output_attentions"):  # their columns follow the mask
                    attention_mask = None  # a generated token is real, and looking would wait for the device
                kwargs["in_generate"] = getattr(cache, "_stepping_in_generate", False)
            cache._stepping_in_generate = not is_first_iteration and next_sequence_length == 1  # type: ignore[union-attr]
        return super().prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=next_sequence_length,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            is_first_iteration=is_first_iteration,
            **kwargs,
        )

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """Starts each step before it knows whether the last token ended the text, so the GPU never waits.

        That may read one token too many, so it serves only calls whose cache nobody sees again.
        """
        cache, weight = model_kwargs.get(CACHE_KEY), next(self.parameters())
        private = cache is not None and not getattr(cache, "_is_user_defined", False)
        ordinary = {name for name, value in model_kwargs.items() if value is not None} <= _PROMPT_ARGUMENTS
        simple = private and ordinary and not (synced_gpus or generation_config.return_dict_in_generate)
        if not (simple and input_ids.device == weight.device and has_step_kernels(weight)):
            return super()._sample(
                input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **model_kwargs
            )
        fills = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        finished, chosen = Readback(done), Readback(input_ids.new_empty(len(done)))
        choose = token_chooser(logits_processor, generation_config.do_sample)
        last_length, steps = stopping_criteria.max_length, 0
        outputs = self._prefill(input_ids, generation_config, model_kwargs, is_first_iteration=True)
        while True:
            logits = outputs.logits[:, -1].to(input_ids.device, torch.float32, copy=True)
            tokens = choose(input_ids, logits)
            if fills and len(tokens) > 1:
                tokens = torch.where(done, generation_config._pad_token_tensor, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            done = done | stopping_criteria(input_ids, None)
            finished.request(done)
            if streamer is not None:
                chosen.request(tokens)
            if last_length is None or input_ids.shape[1] < last_length:
                options = {CACHE_KEY: cache, "in_generate": steps > 0}
                outputs = self(input_ids=tokens[:, None], logits_to_keep=1, return_dict=True, **options)
                steps += 1
            if streamer is not None:
                streamer.put(chosen.result())
            if finished.result().all():
                break
        if streamer is not None:
            streamer.end()
        return input_ids


def _unread(cache: HybridCache, mask: Tensor) -> int:
    """How many tokens of a whole conversation to read onto a filled cache."""
    length = mask.shape[1]
    if length < cache._seen:
        raise ValueError(
            f"The cache holds {cache._seen} positions and the input only {length}. Pass the whole conversation, or "
            "the new tokens with an attention_mask that also covers the cached ones."
        )
    why = "it holds a search's unfinished beams" if cache._holds_beams else None
    if not why and cache.batch_size == len(mask) and (length == cache._seen or not cache._agrees_with(mask)):
        why = "it holds the last token too" if length == cache._seen else "it read tokens that the mask now pads"
    if why:
        say_once(f"generate() reads the whole input again in place of the cache, because {why}.")
        cache.reset()
    return length - cache._seen
