"""Chooses the next token of many requests at once, each by its own settings, without waiting for the device.

A token is drawn by one uniform number from its request's own generator. So it depends on no other request.
"""

import numpy as np
import torch
from torch import Tensor

from ...ops.transfer import upload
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
        settings, scores = [request.sampling for request in requests], logits.to(self._device)
        penalised = [row for row, sampling in enumerate(settings) if sampling.penalises]
        drawing = [row for row, sampling in enumerate(settings) if sampling.draws]
        barred = [
            (row, token)
            for row, request in enumerate(requests)
            if request.sampling.min_new_tokens and request.generated < request.sampling.min_new_tokens
            for token in request.end_tokens
        ]
        if penalised or drawing or self.logprobs:
            scores = scores.float()
        if penalised:
            rows = upload(penalised, self._device)
            scores[rows] = self._penalised(scores[rows], [requests[row] for row in penalised], seats[rows])
        if barred:
            scores[tuple(upload(barred, self._device).T)] = scores.new_full((), -torch.inf)
        best, tokens = scores.max(dim=-1)
        if drawing:
            rows, drawn = upload(drawing, self._device), [requests[row] for row in drawing]
            scores[rows] = warped = self._warped(scores[rows] - best[rows, None], drawn)
            tokens[rows] = self._drawn(warped, drawn)
        self._tokens.index_copy_(0, seats, tokens)
        if penalised and self._seen is not None:
            self._seen[seats, tokens] += 2
        logprobs = scores.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0] if self.logprobs else None
        return tokens.masked_fill_((0 * best).isnan(), NO_TOKEN), logprobs

    def _columns(self, requests: list[Request], *names: str) -> Tensor:
        values = [[getattr(request.sampling, name) for request in requests] for name in names]
        return upload(values, self._device, np.float32)[..., None]

    def _penalised(self, scores: Tensor, requests: list[Request], seats: Tensor) -> Tensor:
        assert self._seen is not None
        repetition, frequency, presence = self._columns(
            requests, "repetition_penalty", "frequency_penalty", "presence_penalty"
        )
        seen = self._seen[seats]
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

    def _drawn(self, scores: Tensor, requests: list[Request]) -> Tensor:
        # In float32, the sum's rounding would give excluded tokens a share. Apple's GPUs have no float64.
        device = torch.device("cpu") if self._device.type == "mps" else self._device
        totals = scores.exp().to(device).cumsum(dim=-1, dtype=torch.float64)
        uniform = upload([[request.draws.random()] for request in requests], device, np.float64)
        tokens = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)[:, 0]
        return tokens.clamp(max=scores.shape[1] - 1).to(self._device)
