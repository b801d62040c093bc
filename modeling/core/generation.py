"""What generate() needs from us: our cache, only the unread tokens, and a loop that keeps the GPU busy.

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
    SynthIDTextWatermarkLogitsProcessor,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)
from transformers.utils import ModelOutput

from ..compat.generation import dropped_mask_length, end_and_pad_tokens, is_callers, mark_as_callers, pad_token
from ..compat.torch_modules import any_observed, is_compiled
from ..ops.backends import say_once
from ..ops.graphs import CAPTURE_LOCK
from ..runtime.beams import beam_search
from ..runtime.decoding import Decoded, Loop, Steps
from ..runtime.drafting.judges import judge_for
from ..runtime.drafting.rounds import Prompt, Rounds
from ..runtime.prefill import is_long
from ..runtime.runner import fixed, resolve_model
from ..runtime.stepper import Stepper
from .batching import BatchingMixin
from .cache import CACHE_KEY, HybridCache, as_hybrid, given_cache, is_hybrid, rows_of
from .drafting import DRAFT_SETTINGS, drafting_method
from .turn import Turn, begin_turn

_OUR_CACHES = (None, "dynamic", "dynamic_full", "static", "hybrid", "sliding_window")
_PROMPT_ARGUMENTS = {CACHE_KEY, "attention_mask", "inputs_embeds", "logits_to_keep", "use_cache"}
# A call's turn is kept here and not among the model's arguments, since transformers hands those to a draft model too.
_TURNS: weakref.WeakKeyDictionary[HybridCache, Turn] = weakref.WeakKeyDictionary()
_ON_ANY_DEVICE = (MaxLengthCriteria, MaxTimeCriteria, EosTokenCriteria, StopStringCriteria)
_WITH_MEMORY = (SynthIDTextWatermarkLogitsProcessor, UnbatchedClassifierFreeGuidanceLogitsProcessor)
_NO_EMBEDDINGS = "A draft model cannot read the main model's inputs_embeds. Pass input_ids."
_DRAFTS_NEED = (
    "no hidden states or attentions, no synced_gpus, and a model whose forward is not hooked, compiled or replaced"
)
_NO_DRAFTS = f"generate() decodes without drafts, which with use_mtp or in a batch need {_DRAFTS_NEED}."
_SLOW_DRAFTS = (
    "generate() drafts by transformers' own loop, which is much slower and takes one row. The fast one needs prompt "
    f"lookup, use_mtp or a hybridlm model with the same vocabulary, and {_DRAFTS_NEED}."
)


class HybridGenerationMixin(BatchingMixin):
    def generate(self, *args: object, **kwargs: object) -> ModelOutput | Tensor:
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
            with CAPTURE_LOCK.generating():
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
        generation_config._hybridlm_lengths = length, input_ids_length, inputs_tensor.shape[1]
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
            length, ids, given = lengths  # token healing may have changed the length that was given
            mask_length = (
                dropped_mask_length(generation_config, given) + length - given if mask is None else mask.shape[1]
            )
            _TURNS[cache] = begin_turn(cache, length, ids, mask, mask_length)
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
        **model_kwargs: object,
    ) -> ModelOutput | Tensor:
        cache = _cache_for_our_loops(generation_config, synced_gpus, model_kwargs)
        if cache is None:
            return super()._sample(
                input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **model_kwargs
            )
        first, turn = not generation_config.is_assistant, _TURNS.get(cache)

        def prefill() -> Tensor:
            return self._prefill(input_ids, generation_config, model_kwargs, is_first_iteration=first).logits[:, -1]

        # `_steps` looks for changes to the model, which costs no time while the device reads a long prompt.
        early = prefill() if turn is not None and is_long(len(input_ids), turn.unread) else None
        with self._steps(cache, input_ids, generation_config, logits_processor, stopping_criteria, streamer) as steps:
            logits = prefill() if early is None else early
            pad = pad_token(generation_config, input_ids.device)
            loop = Loop(steps, logits_processor, stopping_criteria, generation_config, pad, streamer)
            decoded = loop.run(input_ids, logits)
        return _output(decoded, generation_config, cache)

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
        if method is None or cache is None or not self._may_skip_forward():
            if method is not None and (config.use_mtp or len(input_ids) > 1):
                say_once(_NO_DRAFTS)
                return without_drafts(**model_kwargs)
            say_once(_SLOW_DRAFTS)
            helpers = (inputs_tensor, assistant_model, assistant_tokenizer, tokenizer)
            return super()._assisted_decoding(*arguments, *helpers, **model_kwargs)
        if assistant_model is not None and model_kwargs.get("inputs_embeds") is not None:
            raise ValueError(_NO_EMBEDDINGS)
        pace, callbacks = method.pace(self), (logits_processor, stopping_criteria)
        if not pace.can_gain(len(input_ids)):
            return without_drafts(**model_kwargs)
        drafter = method.drafter(input_ids.device)
        with self._steps(cache, input_ids, config, *callbacks, streamer) as steps:
            loop = Loop(steps, *callbacks, config, pad_token(config, input_ids.device), streamer)
            judge = judge_for(loop, input_ids, self.config.vocab_size, any(map(_may_remember, callbacks)))
            rounds = Rounds(self, steps, judge, drafter, pace)
            decoded = rounds.run(self._read_prompt(input_ids, config, model_kwargs, drafter.reads_hidden))
        return _output(decoded, config, cache)

    def _read_prompt(
        self, ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, object], with_hidden: bool
    ) -> Prompt:
        hidden: list[Tensor] = []
        arguments = {**model_kwargs, "keep_hidden": hidden.append} if with_hidden else model_kwargs
        logits, mask = self._prefill(ids, config, arguments).logits[:, -1], model_kwargs.get("attention_mask")
        mask = mask if isinstance(mask, Tensor) and mask.shape == ids.shape else None
        return Prompt(ids, mask, logits, hidden.pop() if with_hidden else None)

    def _may_skip_forward(self) -> bool:
        """Whether a pass over drafts, which calls the layers itself, computes what `forward` would."""
        return self._has_our_forward(or_dispatched=True) and not any_observed((self, self.get_decoder()))

    def _beam_search(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        **model_kwargs: object,
    ) -> ModelOutput | Tensor:
        config, arguments = generation_config, (logits_processor, stopping_criteria, generation_config)
        cache = _cache_for_our_loops(config, synced_gpus, model_kwargs)
        unusual = config.do_sample or config.low_memory or any(type(c) not in _ON_ANY_DEVICE for c in stopping_criteria)
        if cache is None or unusual:
            output = super()._beam_search(input_ids, *arguments, synced_gpus, **model_kwargs)
        else:
            with self._steps(cache, input_ids, config, logits_processor) as steps:
                prompt = self._prefill(input_ids, config, model_kwargs, is_first_iteration=not config.is_assistant)
                output = beam_search(steps, input_ids, prompt.logits[:, -1], *arguments, *end_and_pad_tokens(config))
            setattr(output, CACHE_KEY, cache)
            output = output if config.return_dict_in_generate else output.sequences
        if (cache := given_cache(model_kwargs)) is not None:
            rows_of(cache).holds_beams = True
        return output

    @contextmanager
    def _steps(self, cache: HybridCache, ids: Tensor, config: GenerationConfig, *callbacks: object) -> Iterator[Steps]:
        """The decode steps. A hook or a compiled forward sees the very calls that transformers' loops make."""
        decoder, device = self.get_decoder(), ids.device if (own := self.device).type == "meta" else own
        outer, stage = (
            (self, decoder, self.get_input_embeddings(), self.get_output_embeddings()),
            resolve_model(decoder),
        )

        def is_unseen() -> bool:
            return not (any_observed(outer) or any(map(is_compiled, outer)) or stage.observed)

        def forward(tokens: Tensor) -> Tensor:
            options = {CACHE_KEY: cache, "use_cache": True, "logits_to_keep": 1, "return_dict": True}
            return self(input_ids=tokens[:, None].to(device), **options).logits[:, -1]

        def stepper() -> Stepper | None:
            return Stepper.of(self) if ids.device == device and is_unseen() and self._has_our_forward() else None

        unseen = is_unseen()
        private = unseen and not (is_callers(cache) or config.return_dict_in_generate)
        if unseen and not any(map(_is_callers_code, callbacks)):  # then nothing can change the model meanwhile
            with fixed(decoder, stage):
                yield Steps(rows_of(cache), private, forward, functools.cache(stepper))
        else:
            yield Steps(rows_of(cache), private, forward, stepper)


def _output(decoded: Decoded, config: GenerationConfig, cache: HybridCache) -> ModelOutput | Tensor:
    if not config.return_dict_in_generate:
        return decoded.sequences
    return GenerateDecoderOnlyOutput(**vars(decoded), **{CACHE_KEY: cache})


def _cache_for_our_loops(
    config: GenerationConfig, synced_gpus: bool, model_kwargs: dict[str, object]
) -> HybridCache | None:
    """Returns the call's cache, or None if the call needs transformers' own loop."""
    cache = model_kwargs.get(CACHE_KEY)
    ordinary = {name for name, value in model_kwargs.items() if value is not None} <= _PROMPT_ARGUMENTS
    inner = config.output_attentions or config.output_hidden_states
    return cache if is_hybrid(cache) and ordinary and not (synced_gpus or inner) else None


def _may_remember(callbacks: LogitsProcessorList | StoppingCriteriaList) -> bool:
    return _is_callers_code(callbacks) or any(isinstance(callback, _WITH_MEMORY) for callback in callbacks)


def _is_callers_code(callback: object) -> bool:
    if type(callback) in (LogitsProcessorList, StoppingCriteriaList):
        return any(map(_is_callers_code, callback))  # type: ignore[call-overload]
    stock = type(callback).__module__.startswith("transformers.generation.")
    return callback is not None and (not stock or isinstance(callback, PrefixConstrainedLogitsProcessor))
