"""transformers' logits processors and stopping criteria, where the sampler has no faster form of them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteria

from ..ops.sampling.settings import NO_TOKEN
from ..ops.transfer import upload


@dataclass(eq=False)
class Callbacks:
    """Runs logits processors and stopping criteria on the texts `ids`: all rows of generate(), or one request's.

    fill: follows the end of a row. together: no row ends before all have, so each goes on reading its fill.
    scores, logits: those of every step so far, if they are kept.
    """

    ids: Tensor
    processors: LogitsProcessorList
    criteria: Iterable[StoppingCriteria]
    fill: Tensor | None = None
    together: bool = False
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None

    def __post_init__(self) -> None:
        self._done = torch.zeros(len(self.ids), dtype=torch.bool, device=self.ids.device)
        self._live: Tensor | None = None

    def process(self, logits: Tensor, rows: list[int]) -> Tensor:
        """`logits` are float32, and belong to these rows of the texts. The rows that have left are shown zeros."""
        scores = logits.to(self.ids.device, copy=True)
        self._live = None if len(rows) == len(self.ids) else upload(rows, self.ids.device)
        if self._live is not None:
            scores = scores.new_zeros(len(self.ids), scores.shape[1]).index_copy_(0, self._live, scores)
        if self.logits is not None:
            self.logits += (scores.clone(),)
        scores = self.processors(self.ids, scores)
        if self.scores is not None:
            self.scores += (scores,)
        return (scores if self._live is None else scores[self._live]).to(logits)

    def accept(self, chosen: Tensor) -> Tensor:
        """Appends the tokens chosen after `process`. Returns them, and below them the same with NO_TOKEN at an end."""
        tokens = chosen.to(self.ids.device)
        if self._live is not None:
            tokens = tokens.new_zeros(len(self.ids)).index_copy_(0, self._live, tokens)
        self.ids = torch.cat([self.ids, self.filled(tokens.clamp(min=0)[:, None])], dim=1)
        tokens = self.ids[:, -1].masked_fill((tokens < 0) & ~self._done, NO_TOKEN)
        for criterion in self.criteria:
            self._done = self._done | criterion(self.ids, self.scores)
        both = torch.stack([tokens, tokens.masked_fill(self._done.all() if self.together else self._done, NO_TOKEN)])
        return (both if self._live is None else both[:, self._live]).to(chosen.device)

    def filled(self, tokens: Tensor) -> Tensor:
        """Puts the fill in the place of tokens (rows, time) in the rows that have ended."""
        return tokens if self.fill is None else torch.where(self._done[:, None], self.fill, tokens.to(self.fill.device))
