"""Chooses the next token of many requests at once, each by its own settings, without waiting for the device.

A token is drawn by one uniform number from its request's own generator. So it depends on no other request.
"""

import numpy as np
import torch
from torch import Tensor

from ...ops.transfer import upload
from ..drafting.judges import agreeing, emitted
from .request import Request

NO_TOKEN = -1  # stands for the choice from logits that hold NaN


class Sampler:
    def __init__(self, seats: int, vocabulary: int, device: torch.device, logprobs: bool) -> None:
        self.logprobs, self._device, self._shape = logprobs, device, (seats, vocabulary)
        self._tokens = torch.arange(-seats, vocabulary, device=device)  # each seat's last token, then every token
        self._seen: Tensor | None = None  # for each seat and token: 1 if the prompt has it, plus 2 for each generation

    def seat(self, request: Request) -> None:
        """Before a request's first step in its seat."""
        if request.sampling.penalises:
            if self._seen is None:
                self._seen = torch.zeros(self._shape, dtype=torch.int32, device=self._device)
            seen = 2 * np.bincount(np.array(request.tokens[len(request.prompt) :], dtype=int), minlength=self._shape[1])
            seen[request.prompt] += 1
            self._seen[request.seat] = upload(seen, self._device, np.int32)

    def inputs(self, steps: list[Request], prompts: list[int]) -> tuple[Tensor, Tensor]:
        """The steps' seats, and their last tokens, even those still on their way to the host, before the prompts'."""
        seats, first = [request.seat for request in steps], self._shape[0]
        places = [request.seat if request.in_flight else first + request.tokens[-1] for request in steps]
        numbers = np.array(seats + places + prompts)
        numbers[2 * len(steps) :] += first
        on_device, sources = upload(numbers, self._device).tensor_split([len(steps)])
        return on_device, self._tokens.index_select(0, sources)

    def choose(self, logits: Tensor, requests: list[Request], seats: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens, and their log-probabilities after the settings if those are wanted."""
        tokens, failed, logprobs = self._choose(logits, requests, seats, None)
        self._tokens.index_copy_(0, seats, tokens)
        if self._seen is not None and any(request.sampling.penalises for request in requests):
            self._seen[seats, tokens] += 2
        for request in requests:
            del request.uniforms[:1]
        return tokens.masked_fill_(failed, NO_TOKEN), logprobs

    def choose_after_drafts(
        self, logits: Tensor, drafts: Tensor, requests: list[Request], longest: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """From logits (requests, drafts + 1, vocabulary): the tokens, how many each emits, and log-probabilities.

        A request's run stops at its end, so that its sequence can be kept as a snapshot.
        """
        (rows, width, _), most_ends = logits.shape, max(len(request.stop_token_ids) for request in requests)
        facts = [
            [r.seat, min(width, r.max_tokens - r.generated, longest + 1 - len(r.tokens)), *r.stop_token_ids]
            + [NO_TOKEN] * (most_ends - len(r.stop_token_ids))
            for r in requests
        ]
        seats, room, ends = upload(facts, self._device).tensor_split([1, 2], dim=1)
        repeated = [request for request in requests for _ in range(width)]
        chosen, failed, logprobs = self._choose(
            logits.flatten(0, 1), repeated, seats.expand(-1, width).flatten(), drafts
        )
        tokens, chosen = chosen.masked_fill(failed, NO_TOKEN).view(rows, width), chosen.view(rows, width)
        going_on = agreeing(tokens, drafts) & (drafts[..., None] != ends[:, None]).all(dim=2)
        counts = torch.minimum(emitted(going_on), room[:, 0])
        self._tokens.index_copy_(0, seats[:, 0], chosen.gather(1, counts[:, None] - 1)[:, 0])
        if self._seen is not None and any(request.sampling.penalises for request in requests):
            kept = torch.arange(width, device=self._device) < counts[:, None]
            self._seen.view(-1).index_add_(0, (seats * self._shape[1] + chosen).flatten(), 2 * kept.flatten().int())
        return tokens, counts, None if logprobs is None else logprobs.view(rows, width)

    def _choose(
        self, logits: Tensor, requests: list[Request], seats: Tensor, drafts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each row's token, whether its logits hold NaN, and its log-probability.

        With drafts a request has a run of rows, each of which follows one more of them.
        """
        width = 1 if drafts is None else drafts.shape[1] + 1
        settings, scores = [request.sampling for request in requests], logits.to(self._device)
        penalised = [row for row, sampling in enumerate(settings) if sampling.penalises]
        drawing = [row for row, sampling in enumerate(settings) if sampling.draws]
        barred = [
            (row, token)
            for row, request in enumerate(requests)
            if request.sampling.min_new_tokens and request.generated + row % width < request.sampling.min_new_tokens
            for token in request.stop_token_ids
        ]
        if penalised or drawing or self.logprobs:
            scores = scores.float()
        if penalised:
            assert self._seen is not None
            rows = upload(penalised, self._device)
            seen = self._seen[seats[rows]]
            if drafts is not None:
                earlier = torch.arange(width - 1, device=self._device) < (rows % width)[:, None]
                seen.scatter_add_(1, drafts[rows // width], 2 * earlier.int())
            scores[rows] = self._penalised(scores[rows], [requests[row] for row in penalised], seen)
        if barred:
            scores[tuple(upload(barred, self._device).T)] = scores.new_full((), -torch.inf)
        best, tokens = scores.max(dim=-1)
        if drawing:
            rows, drawn = upload(drawing, self._device), [requests[row] for row in drawing]
            scores[rows] = warped = self._warped(scores[rows] - best[rows, None], drawn)
            tokens[rows] = self._drawn(warped, [requests[row].uniform(row % width) for row in drawing])
        logprobs = scores.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0] if self.logprobs else None
        return tokens, (0 * best).isnan(), logprobs

    def _columns(self, requests: list[Request], *names: str) -> Tensor:
        values = [[getattr(request.sampling, name) for request in requests] for name in names]
        return upload(values, self._device, np.float32)[..., None]

    def _penalised(self, scores: Tensor, requests: list[Request], seen: Tensor) -> Tensor:
        repetition, frequency, presence = self._columns(
            requests, "repetition_penalty", "frequency_penalty", "presence_penalty"
        )
        scores = torch.where(seen > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
        return scores - frequency * (seen // 2) - presence * (seen > 1)

    def _warped(self, scores: Tensor, requests: list[Request]) -> Tensor:
        """Temperature, top-k, top-p and min-p, in generate()'s order, on scores whose highest is 0."""
        temperature, top_k, top_p, min_p = self._columns(requests, "temperature", "top_k", "top_p", "min_p")
        scores, floor, size = scores / temperature.clamp(min=1e-30), min_p.log(), scores.shape[1]
        cut = [
            request.sampling.top_k or size
            for request in requests
            if request.sampling.top_k or request.sampling.top_p < 1
        ]
        if cut:
            ranked = scores.topk(min(max(cut), size)).values
            within = (torch.arange(ranked.shape[1], device=self._device) < top_k) | (top_k == 0)
            shares = ranked.masked_fill(~within, -torch.inf).softmax(dim=-1)
            within &= (shares.cumsum(dim=-1) - shares < top_p) | (top_p == 1)
            lowest = ranked.gather(1, (within.sum(dim=-1, keepdim=True) - 1).clamp(min=0))
            floor = torch.where((top_k > 0) | (top_p < 1), torch.maximum(floor, lowest), floor)
        return scores.masked_fill(scores < floor, -torch.inf)

    def _drawn(self, scores: Tensor, uniforms: list[float]) -> Tensor:
        # In float32, the sum's rounding would give excluded tokens a share. Apple's GPUs have no float64.
        device = torch.device("cpu") if self._device.type == "mps" else self._device
        totals = scores.exp().to(device).cumsum(dim=-1, dtype=torch.float64)
        uniform = upload(uniforms, device, np.float64)[:, None]
        tokens = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)[:, 0]
        return tokens.clamp(max=scores.shape[1] - 1).to(self._device)
