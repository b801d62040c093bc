"""What generate() needs from us: our cache, only the unread tokens, and our engine.

Most methods whose names begin with an underscore override private ones of transformers (see compat/).
"""

import copy
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PrefixConstrainedLogitsProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)
from transformers.generation import (
    BaseStreamer,
    EosTokenCriteria,
    GenerateDecoderOnlyOutput,
    GenerationMode,
    MaxLengthCriteria,
    MaxTimeCriteria,
    StopStringCriteria,
)
from transformers.utils import ModelOutput

from ..compat.generation import (
    crop_by_own_tokens,
    dropped_mask_length,
    end_and_pad_tokens,
    is_callers,
    mark_as_callers,
    with_signature,
)
from ..compat.torch_modules import any_observed, is_compiled
from ..ops.backends import say_once
from ..ops.devices import on_device
from ..ops.graphs import CAPTURE_LOCK
from ..runtime.beams import beam_search
from ..runtime.drafting.costs import Load
from ..runtime.drafting.method import Method
from ..runtime.ends import Ends, home_device
from ..runtime.fixed_batch import ForwardRunner, LentCache
from ..runtime.generate import GenerateCall, GenerateEngine, padded_rows
from ..runtime.prefill import is_long
from ..runtime.resolved import fixed, resolve_model
from ..runtime.runner import ModelRunner
from .batching import BatchingMixin
from .cache import CACHE_KEY, HybridCache, as_hybrid, given_cache, is_hybrid, rows_of
from .drafting import DRAFT_SETTINGS, drafting_method
from .turn import Turn, begin_turn

_OUR_CACHES = (None, "dynamic", "dynamic_full", "static", "hybrid", "sliding_window")
_PROMPT_ARGUMENTS = {
    CACHE_KEY,
    "attention_mask",
    "inputs_embeds",
    "logits_to_keep",
    "use_cache",
    "output_hidden_states",
}
# A call's turn is kept here and not among the model's arguments, since transformers hands those to a draft model too.
_TURNS: weakref.WeakKeyDictionary[HybridCache, Turn] = weakref.WeakKeyDictionary()
_ON_ANY_DEVICE = (MaxLengthCriteria, MaxTimeCriteria, EosTokenCriteria, StopStringCriteria)
_NO_EMBEDDINGS = "A draft model cannot read the main model's inputs_embeds. Pass input_ids."
_DRAFTS_NEED = (
    "no hidden states or attentions, no synced_gpus, and a model whose forward is not hooked, compiled or replaced"
)
_NO_DRAFTS = f"generate() decodes without drafts, which with use_mtp, a block drafter or a batch need {_DRAFTS_NEED}."
_SLOW_DRAFTS = (
    "generate() drafts by transformers' own loop, which is much slower and takes one row. The fast one needs prompt "
    f"lookup, use_mtp, a block drafter or a hybridlm model with the same vocabulary, and {_DRAFTS_NEED}."
)


class HybridGenerationMixin(BatchingMixin):
    def generate(self, *args: object, **kwargs: object) -> ModelOutput | Tensor:
        if kwargs.get("cache_implementation") == "paged":
            return self._generate_paged(*args, **kwargs)  # type: ignore[arg-type]
        cache = given_cache(kwargs)
        if cache is not None:
            cache = kwargs[CACHE_KEY] = as_hybrid(cache)
        # A checkpoint's use_cache=false is left over from training. Only the caller turns the cache off.
        if self.generation_config.use_cache is False and "use_cache" not in kwargs:
            if kwargs.get("generation_config") is None:
                kwargs["use_cache"] = True
            else:  # a pipeline passes a copy of the model's, and transformers warns of a setting beside one
                settings: GenerationConfig = copy.copy(kwargs["generation_config"])
                settings.use_cache, kwargs["generation_config"] = True, settings
        recording = cache is not None and cache.is_recording_past()
        output = None
        try:
            with CAPTURE_LOCK.generating(), on_device(home_device(self)):
                output = super().generate(*args, **kwargs)
            return output
        finally:
            cache = getattr(output, CACHE_KEY, None) if cache is None else cache
            # A draft model's calls have no turn, and their recording has to outlast them.
            if cache is not None and _TURNS.pop(cache, None) is not None and not recording:
                rows_of(cache).stop_recording()

    def _prepare_generation_config(
        self, generation_config: GenerationConfig | None, **kwargs: object
    ) -> tuple[GenerationConfig, dict[str, object]]:
        config, rest = super()._prepare_generation_config(generation_config, **kwargs)
        for name in DRAFT_SETTINGS:  # transformers' defaults would pass for the caller's choice
            given = (getattr(source, name, None) for source in (generation_config, self.generation_config))
            if name not in kwargs and all(value is None for value in given):
                setattr(config, name, None)
        return config, rest

    def _validate_generation_mode(
        self, generation_mode: GenerationMode, generation_config: GenerationConfig, options: dict[str, object]
    ) -> None:
        if generation_mode == GenerationMode.ASSISTED_GENERATION:
            drafting_method(self, generation_config, options.get("assistant_model"))  # refuses before anything streams
            generation_config = copy.copy(generation_config)
            generation_config.num_return_sequences = 1  # our loop drafts for any number of rows
        super()._validate_generation_mode(generation_mode, generation_config, options)

    def _prepare_generated_length(
        self, generation_config: GenerationConfig, input_ids_length: int, inputs_tensor: Tensor, **options: object
    ) -> GenerationConfig:
        """Notes the input's lengths for `_prepare_cache_for_generation`, which is not given the input."""
        generation_config = super()._prepare_generated_length(
            generation_config=generation_config,
            input_ids_length=input_ids_length,
            inputs_tensor=inputs_tensor,
            **options,
        )
        length = inputs_tensor.shape[1] if inputs_tensor.ndim == 3 else input_ids_length
        generation_config._hybridlm_lengths = length, input_ids_length, inputs_tensor
        return generation_config

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Tensor | HybridCache | None],
        generation_mode: GenerationMode,
        batch_size: int,
        *_: object,
    ) -> None:
        if generation_config.cache_implementation not in _OUR_CACHES:
            raise ValueError(
                f"cache_implementation={generation_config.cache_implementation!r} is not supported here. Leave it "
                "out: the model's own cache already holds the least that its architecture allows. For continuous "
                'batching, pass cache_implementation="paged" to generate() itself, or call generate_batch().'
            )
        if generation_config.is_assistant and model_kwargs.get("inputs_embeds") is not None:
            raise ValueError(_NO_EMBEDDINGS)
        lengths = vars(generation_config).pop("_hybridlm_lengths", None)
        model_kwargs.pop("position_ids", None)  # the model counts real tokens itself
        cache, mask = model_kwargs.get(CACHE_KEY), model_kwargs.get("attention_mask")
        if generation_config.use_cache is False:
            if cache is not None:
                raise ValueError("generate() got both a cache and use_cache=False. Pass one of them.")
            return
        if isinstance(cache, Tensor | None):
            cache = model_kwargs[CACHE_KEY] = HybridCache()
        else:
            mark_as_callers(cache)
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        if cache.batch_size == batch_size and copies > 1:
            cache.batch_repeat_interleave(copies)
        if lengths is not None and not generation_config.is_assistant:
            length, ids, tokens = lengths
            given = tokens.shape[1]  # token healing may have changed the length that was given
            mask_length = (
                dropped_mask_length(generation_config, given) + length - given if mask is None else mask.shape[1]
            )
            tokens = None if generation_config.token_healing else tokens
            _TURNS[cache] = begin_turn(cache, length, ids, mask, mask_length, tokens, self.get_input_embeddings())
            if mask is not None:  # drafting takes the mask to be as long as the input
                model_kwargs["attention_mask"] = mask[:, mask_length - length :]
        if generation_config.is_assistant:
            cache.activate_past_recording()

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, object], **options: bool
    ) -> ModelOutput:
        if generation_config.prefill_chunk_size is not None:  # the inner model cuts the prompt itself
            model_kwargs = {**model_kwargs, "chunk_length": generation_config.prefill_chunk_size}
            generation_config = copy.copy(generation_config)
            generation_config.prefill_chunk_size = None
        # Only a step compiles whole, so a forward that the caller compiled reads the prompt uncompiled.
        with torch.compiler.set_stance("force_eager") if is_compiled(self) else nullcontext():
            return super()._prefill(input_ids, generation_config, model_kwargs, **options)

    @with_signature
    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        is_first_iteration: bool = False,
        **kwargs: object,
    ) -> dict[str, object]:
        cache: HybridCache | None = kwargs.get(CACHE_KEY)  # type: ignore[assignment]
        if cache is not None and (turn := _TURNS.get(cache)) is not None:
            if is_first_iteration:
                drafts = input_ids[:, turn.ids :]
                next_sequence_length = turn.unread + drafts.shape[1]
                if inputs_embeds is not None and drafts.numel():
                    inputs_embeds = torch.cat([inputs_embeds, self.get_input_embeddings()(drafts).to(inputs_embeds)], 1)
            # Later tokens are all real, and looking at a mask waits for the device. Attention's columns follow it.
            needed = is_first_iteration or kwargs.get("output_attentions")
            attention_mask = turn.mask_over(cache.get_seq_length() + (next_sequence_length or 0)) if needed else None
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
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,  # it is for stop strings, and no argument of the model
        **model_kwargs: object,
    ) -> ModelOutput | Tensor:
        arguments = (input_ids, logits_processor, stopping_criteria, generation_config)
        cache = _cache_for_our_loops(generation_config, synced_gpus, model_kwargs)
        if cache is None:
            return super()._sample(*arguments, synced_gpus, streamer, **model_kwargs)
        return self._decode(cache, *arguments, streamer, None, model_kwargs)

    def _decode(
        self,
        cache: HybridCache,
        ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: BaseStreamer | None,
        method: Method | None,
        model_kwargs: dict[str, object],
    ) -> ModelOutput | Tensor:
        """Reads the prompts by the model's forward, and leaves the rest to the engine."""
        turn, mask = _TURNS.get(cache), model_kwargs.get("attention_mask")
        mask = mask if isinstance(mask, Tensor) and mask.shape == ids.shape else None
        speculator = method and method.speculator(self, functools.partial(padded_rows, len(ids)))

        def prefill() -> ModelOutput:
            with speculator.listening(self.get_decoder()) if speculator else nullcontext():
                return self._prefill(ids, config, model_kwargs, is_first_iteration=not config.is_assistant)

        # Lending the cache looks for changes to the model, which costs no time while the device reads a long prompt.
        early = prefill() if turn is not None and is_long(len(ids), turn.unread) else None
        with self._lend(cache, config, processors, criteria, streamer) as lent:
            prompt = prefill() if early is None else early
            call = GenerateCall(ids, mask, processors, criteria, config, streamer)
            engine = GenerateEngine(self, lent, call, speculator)
            sequences, callbacks = engine.run(prompt.logits[:, -1:]), engine.callbacks
        if not config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(
            sequences=sequences,
            scores=None if callbacks is None else callbacks.scores,
            logits=None if callbacks is None else callbacks.logits,
            hidden_states=(prompt.hidden_states, *engine.hidden_states) if config.output_hidden_states else None,
            **{CACHE_KEY: cache},
        )

    def _assisted_decoding(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        inputs_tensor: Tensor | None = None,
        assistant_model: PreTrainedModel | None = None,
        assistant_tokenizer: PreTrainedTokenizerBase | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **model_kwargs: object,
    ) -> ModelOutput | Tensor:
        config, cache = generation_config, _cache_for_our_loops(generation_config, synced_gpus, model_kwargs)
        arguments = (input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer)
        without_drafts = functools.partial(self._sample, *arguments)
        method = drafting_method(self, config, assistant_model)
        if config.use_cache is False:
            raise ValueError("Drafting needs the cache. Leave out use_cache=False, or the drafter.")
        if method is None or cache is None or config.output_hidden_states or not self._may_skip_forward():
            if method is not None and (method.layers is not None or len(input_ids) > 1):
                say_once(_NO_DRAFTS)
                return without_drafts(**model_kwargs)
            say_once(_SLOW_DRAFTS)
            helpers = (inputs_tensor, assistant_model, assistant_tokenizer, tokenizer)
            return super()._assisted_decoding(*arguments, *helpers, **model_kwargs)
        if assistant_model is not None and method.layers is None and model_kwargs.get("inputs_embeds") is not None:
            raise ValueError(_NO_EMBEDDINGS)
        if not method.policy(self).can_gain(Load(len(input_ids), input_ids.numel())):
            return without_drafts(**model_kwargs)
        return self._decode(cache, *arguments[:4], streamer, method, model_kwargs)

    def _get_candidate_generator(self, generation_config: GenerationConfig, **options: object) -> object:
        """transformers' rule for sampling beside a drafter with another vocabulary is biased.

        A greedy drafter's tokens are accepted where the model draws them too, which is exact.
        """
        if options.get("assistant_tokenizer") is not None:
            generation_config = copy.copy(generation_config)
            generation_config.do_sample, options["logits_processor"] = False, LogitsProcessorList()
        generator = super()._get_candidate_generator(generation_config=generation_config, **options)
        crop_by_own_tokens(generator)
        return generator

    def _beam_search(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **model_kwargs: object,
    ) -> ModelOutput | Tensor:
        config, arguments = generation_config, (logits_processor, stopping_criteria, generation_config)
        cache = _cache_for_our_loops(config, synced_gpus, model_kwargs)
        unusual = config.do_sample or config.low_memory or config.output_hidden_states
        unusual = unusual or any(type(c) not in _ON_ANY_DEVICE for c in stopping_criteria)
        if cache is None or unusual:
            output = super()._beam_search(input_ids, *arguments, synced_gpus, **model_kwargs)
        else:
            with self._lend(cache, config, logits_processor) as lent:
                prompt = self._prefill(input_ids, config, model_kwargs, is_first_iteration=not config.is_assistant)
                output = beam_search(lent, input_ids, prompt.logits[:, -1], *arguments, *end_and_pad_tokens(config))
            setattr(output, CACHE_KEY, cache)
            output = output if config.return_dict_in_generate else output.sequences
        if (cache := given_cache(model_kwargs)) is not None:
            rows_of(cache).holds_beams = True
        return output

    @contextmanager
    def _lend(self, cache: HybridCache, config: GenerationConfig, *callbacks: object) -> Iterator[LentCache]:
        """A hooked, compiled or replaced forward sees the very calls that transformers' loops make."""
        decoder, device = self.get_decoder(), home_device(self)
        resolved = resolve_model(decoder)
        outer = (self, decoder, self.get_input_embeddings(), self.get_output_embeddings())
        unseen = not (any_observed(outer) or any(map(is_compiled, outer)) or resolved.observed)
        private = unseen and not (is_callers(cache) or config.return_dict_in_generate)

        def forward(ids: Tensor) -> tuple[Tensor, list[Tensor]]:
            options = {CACHE_KEY: cache, "use_cache": True, "logits_to_keep": 1, "return_dict": True}
            options |= {"output_hidden_states": True} if config.output_hidden_states else {}
            output = self(input_ids=ids.to(device), **options)
            return output.logits[:, -1:], [states[:, -1] for states in output.hidden_states or ()]

        def runner() -> ModelRunner:
            if not self._may_skip_forward():
                return ForwardRunner(forward, private)
            with fixed(decoder, resolve_model(decoder, mid_call=True)):
                return ModelRunner(decoder, Ends.of(self))

        if unseen and not any(map(_is_callers_code, callbacks)):  # then nothing can change the model meanwhile
            with fixed(decoder, resolved):
                yield LentCache(rows_of(cache), private, functools.cache(runner))
        else:
            yield LentCache(rows_of(cache), private, runner)


def _cache_for_our_loops(
    config: GenerationConfig, synced_gpus: bool, model_kwargs: dict[str, object]
) -> HybridCache | None:
    """Returns the call's cache, or None if the call needs transformers' own loop."""
    cache = model_kwargs.get(CACHE_KEY)
    ordinary = {name for name, value in model_kwargs.items() if value is not None} <= _PROMPT_ARGUMENTS
    return cache if is_hybrid(cache) and ordinary and not (synced_gpus or config.output_attentions) else None


def _is_callers_code(callback: object) -> bool:
    if type(callback) in (LogitsProcessorList, StoppingCriteriaList):
        return any(map(_is_callers_code, callback))  # type: ignore[call-overload]
    stock = type(callback).__module__.startswith("transformers.generation.")
    return callback is not None and (not stock or isinstance(callback, PrefixConstrainedLogitsProcessor))
