"""Turns logits into tokens for many requests at once, each by its own settings, without waiting for the device.

A draft is accepted where the model chooses that very token, so every token has the model's own distribution.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.numerics import power_of_two
from ..ops.sampling.entry import sample
from ..ops.sampling.settings import COLUMNS, NO_TOKEN, POSITION, Choice, Needs, pack_settings
from ..ops.transfer import Readback, arrived, staged, upload
from .callbacks import Callbacks
from .edits import Edits, OnError
from .graphs import Graphs
from .request import Request

# These columns follow the sampling operation's own. The host alone reads those from _NEEDS to _SPECIAL.
_ROOM, _NEEDS, _SPECIAL, _STOPS = COLUMNS, COLUMNS + 1, COLUMNS + 5, COLUMNS + 6
_GREEDY = (*pack_settings(0.0, 0, 1.0, 0.0, 0), 0)
_GRAPHS = Graphs(most=64)  # for all models together
# A graph copies its scores. With more rows than this, only a full batch of limited size recurs often enough to get one.
_MAX_GRAPH_ROWS, _MAX_GRAPH_SCORES = 16, 2**24


class PendingOutput(NamedTuple):
    """The tokens of a pass that has been queued. Row i emits the first counts[i] of tokens[i], or without drafts one.

    following: each row's last token, or NO_TOKEN if that ends its text.
    results: `tokens`, `following` and any `counts` side by side, on their way to the host.
    logprobs: likewise, the log-probabilities and top tokens of each position.
    """

    requests: list[Request]
    tokens: Tensor
    following: Tensor
    counts: Tensor | None
    results: Readback
    logprobs: tuple[Readback, Readback] | None


class Sampler:
    """on_error: gets an exception from a request's own code. It has to end the request, or to raise.

    torch_noise: the noise comes from torch's generator, for all request indices, just as in transformers' own loop.
    """

    def __init__(
        self, requests: int, vocabulary: int, device: torch.device, on_error: OnError, torch_noise: bool = False,
        graphs: bool = True,
    ) -> None:  # fmt: skip
        self._requests, self.device, self._on_error, self._torch_noise = requests, device, on_error, torch_noise
        self._graphs = graphs and device.type == "cuda"
        self._edits = Edits(requests, vocabulary, device, on_error)
        # A row for each request index. Stop tokens are padded with NO_TOKEN, which also ends a text.
        self._settings = np.full((requests, _STOPS + 4), NO_TOKEN, dtype=np.int32)

    def add(self, request: Request) -> None:
        """Call it whenever a request gets an index."""
        params, stops, draws = request.params, list(request.stop_token_ids), request.params.temperature > 0
        if (missing := _STOPS + power_of_two(len(stops) + 1) - self._settings.shape[1]) > 0:
            self._settings = np.pad(self._settings, ((0, 0), (0, missing)), constant_values=NO_TOKEN)
        own = pack_settings(params.temperature, params.top_k, params.top_p, params.min_p, request.seed)
        top = -1 if params.logprobs is None else params.logprobs
        needs = (draws, draws and params.top_k > 0, draws and params.top_p < 1, top)
        edited = params.logit_bias or params.penalises or params.min_tokens or request.token_mask
        row = (*own, 0, 0, *needs, bool(edited or request.callbacks), *stops)
        self._settings[request.index, : len(row)], self._settings[request.index, len(row) :] = row, NO_TOKEN
        self._edits.add(request)

    def __call__(
        self, requests: list[Request], logits: Tensor, drafts: Tensor | None = None, host_drafts: Readback | None = None
    ) -> PendingOutput:
        """Samples from logits (requests, drafts + 1, vocabulary). The host has all of each request's earlier tokens.

        A request that has ended emits nothing, and one with callbacks accepts no draft.
        """
        logits, (rows, width, _) = arrived(logits, self.device), logits.shape
        table = self._table(requests, width)
        draws, top_k, top_p, top, any_special = table[:, _NEEDS:_STOPS].max(axis=0).tolist()
        needs = Needs(bool(draws), bool(top_k), bool(top_p), None if top < 0 else top)
        rows_special = np.flatnonzero(table[::width, _SPECIAL]).tolist() if any_special else ()
        special = {row: requests[row] for row in rows_special if not requests[row].ended}
        read_drafts = cache(lambda: host_drafts.result().tolist() if host_drafts else []) if special else list
        scores = self._edits.apply(logits, special, drafts, read_drafts) if special else logits
        groups: dict[Callbacks, list[int]] = {}
        for row, request in special.items():
            if request.callbacks is not None:
                groups.setdefault(request.callbacks, []).append(row)
        if groups:
            scores = scores.to(torch.float32, copy=scores is logits)
            self._call(groups, requests, partial(_process, scores[:, 0], requests))
        arguments = [scores.flatten(0, 1), staged(table, self.device, np.int32)]
        arguments += [] if drafts is None else [drafts]
        arguments += [self._noise(requests, scores)] if needs.draws and self._torch_noise else []
        key = (needs, width, scores.dtype, self.device, *(tensor.shape for tensor in arguments))
        recurs = rows * width <= _MAX_GRAPH_ROWS or (rows == self._requests and scores.numel() <= _MAX_GRAPH_SCORES)
        choose = partial(_choose, needs, width)
        results, *logprobs = _GRAPHS.run(key if self._graphs and recurs else None, choose, *arguments)
        if groups:
            self._call(groups, requests, partial(_accept, results, width))
        for row in special if width > 1 else ():
            if requests[row].ended:  # its own code has just failed and its pages are free, so it must commit nothing
                results[row, -1] = 0
        tokens, counts = results[:, :width], None if drafts is None else results[:, -1].contiguous()
        changed = logprobs and (needs.draws or scores is not logits)
        if changed and any(raw := [request.params.raw_logprobs for request in requests]):
            own = self.logprobs(logits.flatten(0, 1), tokens.flatten().clamp(min=0), needs.logprobs or 0)
            rows_raw = upload(np.repeat(raw, width), self.device, np.bool_)[:, None]
            logprobs = [torch.where(rows_raw, new, old) for new, old in zip(own, logprobs)]
        self._edits.count(special, tokens, counts)
        readbacks = (Readback.of(logprobs[0]), Readback.of(logprobs[1])) if logprobs else None
        return PendingOutput(requests, tokens, results[:, width], counts, Readback.of(results), readbacks)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
        """Returns the model's own log-probabilities of the tokens and of the `top` likeliest, and those tokens."""
        settings = upload([_GREEDY], logits.device, np.int32).expand(len(logits), -1)
        return _reported(sample(logits, settings, Needs(logprobs=top), targets=arrived(tokens, logits.device)))

    def _table(self, requests: list[Request], width: int) -> np.ndarray:
        """Returns a row of settings for each position."""
        table = self._settings[[request.index for request in requests]]
        table[:, POSITION] = [len(request.generated) for request in requests]
        if width > 1:
            table[:, _ROOM] = [0 if r.ended else min(r.room, 1 if r.callbacks else width) for r in requests]
            table = table.repeat(width, axis=0)
            table[:, POSITION] += np.tile(np.arange(width, dtype=np.int32), len(requests))
        return table

    def _noise(self, requests: list[Request], scores: Tensor) -> Tensor:
        noise = torch.empty(self._requests, *scores.shape[1:], dtype=torch.float32, device=self.device).exponential_()
        if len(requests) < self._requests:
            noise = noise[upload([request.index for request in requests], self.device)]
        return noise.flatten(0, 1)

    def _call(
        self, groups: dict[Callbacks, list[int]], requests: list[Request], call: Callable[[Callbacks, list[int]], None]
    ) -> None:
        for callbacks, rows in groups.items():
            try:
                if not requests[rows[0]].ended:
                    call(callbacks, rows)
            except Exception as error:
                self._on_error(requests[rows[0]], error)


def _index(rows: list[int], device: torch.device) -> slice | Tensor:
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else upload(rows, device)


def _process(scores: Tensor, requests: list[Request], callbacks: Callbacks, rows: list[int]) -> None:
    index, texts = _index(rows, scores.device), [requests[row].index for row in rows] if len(callbacks.ids) > 1 else [0]
    scores[index] = callbacks.process(scores[index], texts)


def _accept(results: Tensor, width: int, callbacks: Callbacks, rows: list[int]) -> None:
    index = _index(rows, results.device)
    tokens, following = callbacks.accept(results[index, 0])
    if callbacks.fill is None:  # a request's stop tokens are the sampler's, but those of filled rows are criteria
        following = following.masked_fill(results[index, width] < 0, NO_TOKEN)
    results[index, 0], results[index, width] = tokens, following


def _choose(needs: Needs, width: int, scores: Tensor, settings: Tensor, *others: Tensor) -> list[Tensor]:
    """`others` are the drafts if the width is above 1, and then any noise. Returns `results` and `logprobs`."""
    choice = sample(scores, settings, needs, *others[width > 1 :])
    stops = (choice.tokens[:, None] == settings[:, _STOPS:]).any(dim=1)
    columns = [x.view(-1, width) for x in (choice.tokens, torch.where(stops, NO_TOKEN, choice.tokens))]
    if width > 1:
        accepted = agreeing(columns[1], others[0]).cumprod(dim=1).sum(dim=1, keepdim=True)
        counts = torch.minimum(accepted + 1, settings[::width, _ROOM, None])
        columns[1:] = columns[1].gather(1, counts.clamp(min=1) - 1), counts
    return [torch.cat(columns, dim=1), *_reported(choice)]


def agreeing(tokens: Tensor, drafts: Tensor) -> Tensor:
    """Marks the drafts (rows, drafts) that are the token which the model chose in their place."""
    return tokens[:, :-1] == drafts


def _reported(choice: Choice) -> list[Tensor]:
    return [part for part in choice[1:] if part is not None]


def top_logprobs(values: list[float], tokens: list[int], count: int) -> dict[int, float]:
    """Maps the likeliest tokens of one position to their log-probabilities, without those that cannot be chosen."""
    if values[-1] > -np.inf:
        return dict(zip(tokens[:count], values[1:]))
    return {token: value for token, value in zip(tokens[:count], values[1:]) if value > -np.inf}
