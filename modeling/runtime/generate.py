"""generate() on the engine: turns a call's rows into requests, and their tokens into its output and its stream."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, EosTokenCriteria

from ..compat.generation import pad_token
from ..ops.backends import has_triton_steps
from ..ops.numerics import power_of_two
from ..ops.transfer import upload
from ..state.flat_batch import BatchShape
from .buckets import padded
from .callbacks import Callbacks
from .drafting.speculator import Speculator
from .ends import LanguageModel, home_device
from .engine import Engine
from .fixed_batch import FixedBatch, ForwardRunner, LentCache
from .processors import absorb_first, absorb_last, split_criteria
from .request import Request, SamplingParams
from .runner import ForwardOutput, ModelRunner
from .sampler import Sampler

_FEWEST_ROWS = 16  # a graph for each smaller number of rows would cost more to capture than it saves


class GenerateCall(NamedTuple):
    """The arguments that transformers prepares for its loop. `mask` has the shape of `ids`, or is None."""

    ids: Tensor
    mask: Tensor | None
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: BaseStreamer | None


def padded_rows(rows: int, shape: BatchShape) -> BatchShape | None:
    """Pads a pass of a call with this many rows, of which some may have ended."""
    return padded(shape, min(rows, max(_FEWEST_ROWS, power_of_two(shape.decodes))) if shape.decodes < rows else 0)


class GenerateEngine(Engine):
    """callbacks: those of the call, unless the sampler needs none. hidden_states: each step's, if they are wanted."""

    def __init__(
        self, model: LanguageModel, cache: LentCache, call: GenerateCall, speculator: Speculator | None
    ) -> None:
        self._cache, self._call, self._streamed, self.hidden_states = cache, call, 0, list[tuple[Tensor, ...]]()
        self._requests, device = (
            self._make_requests(model.config.vocab_size, speculator is not None),
            home_device(model),
        )
        sampler = Sampler(len(call.ids), model.config.vocab_size, device, _throw, torch_noise=True)
        runs_ahead = has_triton_steps(torch.empty(0, dtype=model.dtype, device=device))
        super().__init__(FixedBatch(cache, self._requests), sampler, speculator, runs_ahead)
        self.verifies_in_turn = self.callbacks is not None
        if call.config.return_dict_in_generate and call.config.output_hidden_states:
            self.hidden_layers = tuple(range(len(model.get_decoder().blocks)))
        for request in self._requests:
            sampler.add(request)

    def _make_requests(self, vocabulary: int, drafts: bool) -> list[Request]:
        ids, mask, processors, criteria, config, _ = self._call
        (rows, length), params = ids.shape, SamplingParams(temperature=float(bool(config.do_sample)))
        scores, logits = (
            () if config.return_dict_in_generate and on else None for on in (config.output_scores, config.output_logits)
        )
        if scores is None:
            processors, params = absorb_last(processors, params)
            if logits is None and mask is None:
                processors, params = absorb_first(processors, params, length, vocabulary)
        max_length, stops, others = split_criteria(criteria)
        has_ends = rows > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        fill, self.callbacks = pad_token(config, ids.device) if has_ends else None, None
        self._fill = 0 if fill is None else int(fill)
        # A cache that is seen again has read the same number of positions in every row.
        uneven = rows > 1 and not self._cache.private and bool(stops or drafts)
        if processors or others or uneven or scores is not None or logits is not None:
            others += [criterion for criterion in criteria if stops and type(criterion) is EosTokenCriteria]
            together, stops = fill is None or not self._cache.private, frozenset()
            self.callbacks = Callbacks(ids, processors, others, fill, together, scores, logits)
        prompts: list[list[int]] = ids.tolist() if drafts or params.penalises else [[]] * rows
        if drafts and mask is not None:
            prompts = [[token for token, real in zip(*pair) if real] for pair in zip(prompts, mask.tolist())]
        return [
            Request("", prompt, max(1, max_length - length), stops, params, callbacks=self.callbacks)
            for prompt in prompts
        ]

    def run(self, logits: Tensor) -> Tensor:
        """Goes on from the logits (rows, 1, vocabulary) after the prompts, and returns the whole texts."""
        (ids, *_, streamer), requests = self._call, self._requests
        self.sample(requests, logits)
        while self.scheduler.running:
            self.step()
        if streamer is not None:
            streamer.end()
        longest = max(len(request.generated) for request in requests)
        new = [request.generated + [self._fill] * (longest - len(request.generated)) for request in requests]
        return torch.cat([ids, upload(new, ids.device)], dim=1)

    def runner(self, adapter: str | None) -> ModelRunner:
        runner = self._cache.runner()
        self._cache.rows.interrupted = not isinstance(runner, ForwardRunner)
        return runner

    def pad(self, shape: BatchShape, kept: int = 1) -> BatchShape | None:
        return padded_rows(len(self._requests), shape)

    def adjust(self, drafts: Tensor) -> Tensor:
        """A row that has ended reads its fill, so it never holds the others back."""
        return self.callbacks.filled(drafts) if self.callbacks is not None and self.callbacks.together else drafts

    def observe(self, output: ForwardOutput) -> None:
        self._cache.rows.interrupted = output.batch.verifies
        if self.hidden_layers:
            self.hidden_states.append(tuple(states[:, None] for states in (*output.inner, output.hidden)))

    def report(self, requests: list[Request]) -> None:
        """A streamer gets a column of tokens once every row has it, or has ended."""
        for request in requests:
            if request.error is not None:
                raise RuntimeError(request.error)
        if self._call.streamer is not None and requests:
            lengths = [len(request.generated) for request in self.scheduler.running.values()]
            ready = min(lengths) if lengths else max(len(request.generated) for request in self._requests)
            while (place := self._streamed) < ready:
                self._streamed += 1
                column = [r.generated[place] if place < len(r.generated) else self._fill for r in self._requests]
                self._call.streamer.put(torch.tensor(column, device="cpu"))


def _throw(_: Request, error: Exception) -> None:
    raise error
