"""transformers' entry points for continuous batching, on our manager."""

import copy
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig, GenerationMixin, PreTrainedModel

from ..compat.generation import default_settings, without_defaults
from ..compat.peft import check_batchable
from ..compat.torch_modules import any_observed, is_compiled
from ..ops.backends import say_once
from ..parallel.batching import SharedManager
from ..runtime.batching.evaluating import evaluating
from ..runtime.batching.manager import Manager
from ..runtime.batching.outbox import RequestOutput
from ..runtime.batching.settings import SETTINGS
from .drafting import batching_method

_KEPT = "_hybridlm_manager"
_WHEN_PAGED = ("assistant_model", *(name for name in SETTINGS if "logprobs" not in name))  # it returns only ids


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
        """Returns an unstarted manager: the one that this thread kept, if it fits and is not running."""
        check_batchable(self)
        if getattr(getattr(assistant_model, "base_model", None), "peers", None) is not None:
            raise ValueError(
                "In continuous batching, `assistant_model` cannot be divided by tp_size, pp_size or ep_size. Load it "
                "whole in every process."
            )
        if not self._may_skip_forward():
            say_once(
                "continuous batching does not call the forward of the model or of its inner model, so what hooks, "
                "wraps or replaces those has no effect. Hook the embedding, a layer, the final norm or the head."
            )
        config = without_defaults(self, generation_config)
        batching = continuous_batching_config or getattr(config, "continuous_batching_config", None)
        batching = copy.copy(batching) or ContinuousBatchingConfig(disable_nccl_graph_mixing=False)
        caller = threading.current_thread()  # another may still be reading its outputs
        purpose = (config, batching, self.device, self.dtype, self.config.vocab_size, assistant_model, caller)
        kept: _Kept | None = self.__dict__.pop(_KEPT, None)  # it has one caller, until that one keeps it again
        if kept is not None and kept.manager.is_idle:
            if kept.purpose == purpose:
                kept.manager.reset()
                return kept.manager
            kept.manager.destroy()
        requests = None if workload_hints is None else workload_hints.num_requests or None
        method = batching_method(self, config, assistant_model)
        kind = Manager if self.base_model.peers is None else SharedManager
        return kind(self, config, batching, requests, lambda new: setattr(self, _KEPT, _Kept(new, purpose)), method)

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
        with evaluating(self):
            manager = self.init_continuous_batching(
                generation_config, continuous_batching_config, hints, assistant_model
            )
            with _session(manager, block, timeout, persistent_manager, warmup):
                yield manager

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
    ) -> dict[str, RequestOutput]:
        """Returns the outputs in the order of the inputs. The keywords are settings of generate(), or of a request.

        An invalid request has an `error` and is reported. If the loop dies, its exception is raised.
        """
        adapters = kwargs.pop("adapter", None)
        adapters = list(adapters) if isinstance(adapters, list | tuple) else [adapters] * len(inputs)
        if len(adapters) != len(inputs):
            raise ValueError(
                f"`adapter` has {len(adapters)} names for {len(inputs)} prompts. Pass one, or one for each."
            )
        own = {name: kwargs.pop(name) for name in (*SETTINGS, "max_new_tokens", "eos_token_id") if name in kwargs}
        config = without_defaults(self, generation_config)
        if unknown := [name for name in kwargs if name not in vars(config)]:
            raise ValueError(f"generate_batch() does not know {', '.join(unknown)}. Pass settings of generate().")
        vars(config).update(kwargs)
        if not len(inputs):
            return {}
        copies = own.get("n") or own.get("num_return_sequences") or config.num_return_sequences
        job = (
            None
            if persistent_manager
            else _Job(len(inputs) * (copies if isinstance(copies, int) and copies > 0 else 1))
        )
        with evaluating(self):
            manager = self.init_continuous_batching(config, continuous_batching_config, job, assistant_model)
            manager.compares_values = (
                False  # no prefix outlives the call, and the caller cannot edit a weight meanwhile
            )
            manager.check_inputs(inputs)
            with _session(manager, True, None, persistent_manager, warmup):
                manager.validate([0], **{"max_new_tokens": 1, **own})
                requests = [(ids, {**own, "adapter": adapter}) for ids, adapter in zip(inputs, adapters)]
                outputs = manager.run_job(partial(_run_job, manager, requests, record_timestamps, progress_bar))
        for output in outputs.values():
            if output.error is not None:
                logging.getLogger("hybridlm").error("hybridlm: %s failed: %s", output.request_id, output.error)
        return outputs

    def _may_skip_forward(self) -> bool:
        """Whether the model runner, which calls the layers itself, computes what `forward` would."""
        outer = (self, self.get_decoder())
        return self._has_our_forward() and not (any_observed(outer) or any(map(is_compiled, outer)))

    def _generate_paged(
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, **kwargs: object
    ) -> Tensor:
        """Serves generate(cache_implementation="paged"), whose settings and defaults mean what they mean without it."""
        check_batchable(getattr(self.prepare_inputs_for_generation, "__self__", None))  # PEFT's wrapper sets its own
        kwargs = {name: value for name, value in kwargs.items() if value is not None and name != "cache_implementation"}
        ids, mask = kwargs.pop("input_ids", inputs), kwargs.pop("attention_mask", None)
        config = without_defaults(self, generation_config)
        vars(config).update({name: kwargs.pop(name) for name in list(kwargs) if hasattr(config, name)})
        known = {name: kwargs.pop(name) for name in _WHEN_PAGED if name in kwargs}
        unused = [name for name, value in kwargs.items() if value is not False]
        if unused := unused + ["return_dict_in_generate"] * bool(config.return_dict_in_generate):
            raise ValueError(f'generate(cache_implementation="paged") does not support {", ".join(unused)}.')
        if not isinstance(ids, Tensor) or ids.ndim not in (1, 2):
            raise ValueError('generate(cache_implementation="paged") needs input_ids of (batch, length).')
        rows, defaults = torch.atleast_2d(ids).tolist(), default_settings()
        real = torch.atleast_2d(mask).tolist() if isinstance(mask, Tensor) else [[1] * len(row) for row in rows]
        config.top_k = defaults["top_k"] if config.top_k is None else config.top_k
        if config.max_new_tokens is None:  # generate()'s lengths count the padding
            config.max_new_tokens = (
                defaults["max_length"] if config.max_length is None else config.max_length - ids.shape[-1]
            )
        if config.min_new_tokens is None and config.min_length:
            config.min_new_tokens = max(0, config.min_length - ids.shape[-1])
        prompts = [[token for token, kept in zip(row, marks) if kept] for row, marks in zip(rows, real)]
        outputs, texts = list(self.generate_batch(prompts, config, **known).values()), []  # type: ignore[arg-type]
        longest, ends = max(len(output.generated_tokens) for output in outputs), config.eos_token_id
        pad = config.pad_token_id if config.pad_token_id is not None else ends[0] if isinstance(ends, list) else ends
        for index, output in enumerate(outputs):
            if output.error is not None:
                raise ValueError(output.error)
            new = output.generated_tokens
            texts.append(
                rows[index * len(rows) // len(outputs)] + new + [new[-1] if pad is None else pad] * (longest - len(new))
            )
        return torch.tensor([texts], device=ids.device)


@contextmanager
def _session(manager: Manager, block: bool, timeout: float | None, persistent: bool, warmup: bool) -> Iterator[None]:
    failed = True
    try:
        if warmup and not manager.warmed_up:
            manager.warmup()
        manager.start()
        yield
        failed = False
    finally:
        manager.stop(block or failed, timeout, persistent, hard_stop=failed)
        if not persistent:
            manager.destroy()


def _run_job(
    manager: Manager, requests: list[tuple[Sequence[int], dict[str, object]]], timestamps: bool, progress_bar: bool
) -> dict[str, RequestOutput]:
    names = [name for index, (_, own) in enumerate(requests) for name in manager.names(f"req_{index}", own)]
    unsent, outputs = deque(enumerate(requests)), dict[str, RequestOutput]()
    with tqdm(total=len(names), unit="request") if progress_bar else nullcontext() as progress:  # it starts a thread
        while len(outputs) < len(names):
            with suppress(queue.Full), manager.together():
                while unsent:
                    index, (ids, own) = unsent[0]
                    if callable(allowed := own.get("prefix_allowed_tokens_fn")):
                        own = {**own, "prefix_allowed_tokens_fn": partial(_for_prompt, allowed, index)}
                    manager.add_request(ids, f"req_{index}", record_timestamps=timestamps, **own)  # type: ignore[arg-type]
                    unsent.popleft()
            output = manager.get_result()
            if manager.fatal_error is not None:
                raise manager.fatal_error
            if output is None:
                raise RuntimeError("The manager was stopped before the job was done.")
            if output.is_finished():
                outputs[output.request_id] = output
                if progress is not None:
                    progress.update()
    return {name: outputs[name] for name in names}


def _for_prompt(allowed: Callable[[int, Tensor], list[int]], index: int, _: int, ids: Tensor) -> list[int]:
    """Tells a `prefix_allowed_tokens_fn` the prompt's place in the job, as generate() tells it the row."""
    return allowed(index, ids)
