"""transformers' entry points for continuous batching, on our manager."""

import logging
import queue
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

import torch
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput

from ..compat.generation import with_defaults
from ..compat.peft import check_batchable
from ..runtime.batching.defaults import Defaults
from ..runtime.batching.manager import Manager
from ..runtime.batching.request import SETTINGS
from .drafting import batching_method

_KEPT = "_hybridlm_manager"


class Hints(Protocol):
    """transformers' WorkloadHints."""

    @property
    def num_requests(self) -> int: ...


class _Job(NamedTuple):
    num_requests: int


class _Kept(NamedTuple):
    """A manager, and all that it was made for."""

    manager: Manager
    purpose: tuple[object, ...]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the model has none."""
        return type(None), ()


class BatchingMixin(GenerationMixin):
    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: Hints | None = None,
        assistant_model: PreTrainedModel | None = None,
    ) -> Manager:
        """An unstarted manager, or the one that an earlier call kept if its settings and the model still fit."""
        check_batchable(self)
        given = generation_config or self.generation_config
        config, _ = with_defaults(self, generation_config)
        batching = continuous_batching_config or getattr(given, "continuous_batching_config", None)
        batching = batching or ContinuousBatchingConfig()
        kept: _Kept | None = vars(self).get(_KEPT)
        purpose = (config, batching, self.device, self.dtype, self.config.vocab_size, assistant_model)
        self.eval()
        if kept is not None and kept.purpose == purpose:
            return kept.manager
        self.destroy_cached_continuous_batching_manager()
        max_length = self.generation_config.max_length if given.max_length is None else given.max_length
        defaults = Defaults(config, max_length, batching, self.config.vocab_size)
        requests = None if workload_hints is None else workload_hints.num_requests or None
        method = batching_method(self, config, assistant_model)
        return Manager(
            self, config, batching, defaults, requests, lambda new: setattr(self, _KEPT, _Kept(new, purpose)), method
        )

    def destroy_cached_continuous_batching_manager(self) -> None:
        if (kept := self.__dict__.pop(_KEPT, None)) is not None:
            kept.manager.destroy()

    @contextmanager
    def continuous_batching_context_manager(
        self,
        generation_config: GenerationConfig | None = None,
        block: bool = True,
        timeout: float | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        persistent_manager: bool = False,
        warmup: bool = True,
        workload_hints: Hints | None = None,
        assistant_model: PreTrainedModel | None = None,
    ) -> Iterator[Manager]:
        """As in transformers, but an exception or an interrupt does not wait for the open requests."""
        hints = None if persistent_manager else workload_hints  # a later job may be larger
        manager = self.init_continuous_batching(generation_config, continuous_batching_config, hints, assistant_model)
        if warmup and not manager.warmed_up:
            manager.warmup()
        manager.start()
        failed = True
        try:
            yield manager
            failed = False
        finally:
            manager.stop(block or failed, timeout, persistent_manager, hard_stop=failed)
            if not persistent_manager:
                self.__dict__.pop(_KEPT, None)
                manager.destroy()

    def generate_batch(
        self,
        inputs: Sequence[Sequence[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        assistant_model: PreTrainedModel | None = None,
        **kwargs: object,
    ) -> dict[str, GenerationOutput]:
        """The outputs in the order of the inputs. The keywords are settings of generate(), or of a request.

        An invalid request has an `error` and is reported. If the loop dies, its exception is raised.
        """
        if kwargs.pop("cache_implementation", None) == "paged":
            return self._generate_paged(inputs, generation_config, continuous_batching_config, kwargs)
        sampling = {
            name: kwargs.pop(name) for name in SETTINGS if name in kwargs and not hasattr(GenerationConfig(), name)
        }
        adapters = kwargs.pop("adapter", None)
        adapters = list(adapters) if isinstance(adapters, list | tuple) else [adapters] * len(inputs)
        if len(adapters) != len(inputs):
            raise ValueError(
                f"`adapter` has {len(adapters)} names for {len(inputs)} prompts. Pass one, or one for each."
            )
        if kwargs:
            max_length = kwargs.get("max_length") or (generation_config or self.generation_config).max_length
            generation_config, unknown = with_defaults(self, generation_config, **kwargs)
            generation_config.max_length = max_length
            if unknown:
                raise ValueError(f"generate_batch() does not know {', '.join(unknown)}. Pass settings of generate().")
        if not len(inputs):
            return {}
        job = _Job(len(inputs) * ((generation_config or self.generation_config).num_return_sequences or 1))
        running = self.continuous_batching_context_manager(
            generation_config, True, None, continuous_batching_config, persistent_manager, warmup, job, assistant_model
        )
        unsent, outputs = deque(enumerate(inputs)), dict[str, GenerationOutput]()
        with running as manager, tqdm(total=job.num_requests, unit="request", disable=not progress_bar) as progress:
            while manager.get_result(timeout=0) is not None:  # what a kept manager's last job left unread
                pass
            names = [name for index in range(len(inputs)) for name in manager.names(f"req_{index}")]
            while len(outputs) < len(names):
                with suppress(queue.Full), manager.together():
                    while unsent:
                        index, ids = unsent[0]
                        own = {**sampling, "adapter": adapters[index]}
                        manager.add_request(ids, f"req_{index}", record_timestamps=record_timestamps, **own)  # type: ignore[arg-type]
                        unsent.popleft()
                output = manager.get_result()
                if manager.fatal_error is not None:
                    raise manager.fatal_error
                if output is not None and output.is_finished():
                    outputs[output.request_id] = output
                    progress.update()
        for output in outputs.values():
            if output.error is not None:
                logging.getLogger("hybridlm").error("hybridlm: %s failed: %s", output.request_id, output.error)
        return {name: outputs[name] for name in names}

    def _generate_paged(
        self,
        inputs: Sequence[Sequence[int]],
        config: GenerationConfig | None,
        batching: ContinuousBatchingConfig | None,
        arguments: dict[str, object],
    ) -> dict[str, GenerationOutput]:
        """For generate(cache_implementation="paged"), which passes padded rows and stacks what comes back."""
        assert config is not None
        check_batchable(getattr(self.prepare_inputs_for_generation, "__self__", None))  # PEFT's wrapper sets its own
        mask = arguments.get("attention_mask")
        unused = [
            name for name in arguments if not hasattr(config, name) and name not in ("input_ids", "attention_mask")
        ]
        if unused:
            raise ValueError(f'generate(cache_implementation="paged") does not support {", ".join(unused)}.')
        real = mask.tolist() if isinstance(mask, torch.Tensor) else [[1] * len(row) for row in inputs]
        prompts = [[token for token, kept in zip(row, marks) if kept] for row, marks in zip(inputs, real)]
        if config.max_new_tokens is None:
            config.max_new_tokens = config.max_length - len(inputs[0]) * ("max_length" in arguments)
        config.cache_implementation = None
        outputs = list(self.generate_batch(prompts, config, batching).values())
        longest = max(len(output.generated_tokens) for output in outputs)
        for index, output in enumerate(outputs):
            if output.error is not None:
                raise ValueError(output.error)
            fill = output.generated_tokens[-1] if config.pad_token_id is None else config.pad_token_id
            output.prompt_ids = list(inputs[index * len(inputs) // len(outputs)])
            output.generated_tokens += [fill] * (longest - len(output.generated_tokens))
        return {f"req_{index}": output for index, output in enumerate(outputs)}
