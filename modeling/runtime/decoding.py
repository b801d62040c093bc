"""generate()'s loop for greedy search and sampling, a step ahead of the GPU so that the GPU never waits for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, MaxLengthCriteria

from ..ops.numerics import power_of_two
from ..ops.transfer import Readback, upload
from ..state.rows import Rows
from .runner import Runner
from .sampling import token_chooser

_FEWEST_ROWS = 16


@dataclass
class Decoded:
    sequences: Tensor
    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None


@dataclass
class Loop:
    """step: from the next tokens (rows, 1) and the forward's private arguments to the next logits.

    ahead: each step starts before the host knows whether the last token ended the text. If it did, the device skips it.
    private: nobody sees the rows again, so those that have ended are dropped.
    """

    step: Callable[[Tensor, dict[str, Tensor | int]], Tensor]
    rows: Rows
    ahead: bool
    private: bool
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    pad: Tensor | None
    streamer: BaseStreamer | None
    _live: list[int] = field(default_factory=list, init=False)
    _live_on_device: Tensor | None = field(default=None, init=False)

    def run(self, ids: Tensor, logits: Tensor) -> Decoded:
        """`logits` (rows, vocabulary) follow `ids`."""
        config, criteria, streamer = self.config, self.criteria, self.streamer
        detailed = config.return_dict_in_generate
        out = Decoded(ids, *(() if detailed and on else None for on in (config.output_scores, config.output_logits)))
        fill = self.pad if len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria) else None
        may_end_early = any(type(criterion) is not MaxLengthCriteria for criterion in criteria)
        choose = token_chooser(self.processors, config.do_sample, keep_scores=out.scores is not None)
        done = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        ended, chosen, last_length = Readback(done), Readback(ids.new_empty(len(ids))), criteria.max_length
        self._live = list(range(len(ids)))
        while True:
            logits = logits.to(ids.device, torch.float32, copy=True)
            tokens, scores = choose(out.sequences, logits)
            if out.scores is not None:
                out.scores += (scores,)
            if out.logits is not None:
                out.logits += (logits,)
            if fill is not None:
                tokens = torch.where(done, fill, tokens)
            out.sequences = torch.cat([out.sequences, tokens[:, None]], dim=1)
            full = last_length is not None and out.sequences.shape[1] >= last_length
            if may_end_early:
                done = done | criteria(out.sequences, out.scores)
            ended.request(done)
            if streamer is not None:
                chosen.request(tokens)
            before = [sequence.progress for sequence in self.rows.sequences]
            if self.ahead and not full:
                logits = self._step(tokens, done.all() if may_end_early else None, logits)
            flags = ended.result().tolist()
            if self.ahead and not full and all(flags):
                Runner.retract(self.rows.sequences, before)
                self.rows.retract()
            if streamer is not None:
                streamer.put(chosen.result())
            if full or all(flags):
                break
            if fill is not None and self.private:
                self._drop(flags, ids.device)
            if not self.ahead:
                logits = self._step(tokens, None, logits)
        if streamer is not None:
            streamer.end()
        return out

    def _step(self, tokens: Tensor, skip: Tensor | None, like: Tensor) -> Tensor:
        options: dict[str, Tensor | int] = {} if skip is None else {"skip_step": skip}
        if (live := self._live_on_device) is None:
            return self.step(tokens[:, None], options)
        # A graph for each number of rows would cost more to capture than it saves.
        options["least_rows"] = min(len(tokens), max(_FEWEST_ROWS, power_of_two(len(live))))
        return torch.zeros_like(like).index_copy_(0, live, self.step(tokens[live, None], options).to(like))

    def _drop(self, ended: list[bool], device: torch.device) -> None:
        places = [place for place, row in enumerate(self._live) if not ended[row]]
        if len(places) < len(self._live):
            self.rows.select(places)
            self._live = [self._live[place] for place in places]
            self._live_on_device = upload(self._live, device)
