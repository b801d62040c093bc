"""Sampling in plain torch, which finds the cuts by sorting. It defines the operation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .settings import MIXERS, NO_TOKEN, POSITION, TOP_K, Choice, Needs

_WORD = 2**32 - 1
_SORTED_WHOLE = 2048  # tokens


def sample_in_torch(
    scores: Tensor, settings: Tensor, needs: Needs, noise: Tensor | None, targets: Tensor | None
) -> Choice:
    best, tokens = scores.max(dim=1, keepdim=True)
    failed = ~(best > -torch.inf)
    if needs.draws:
        temperature, top_p, log_min_p = settings[:, :TOP_K].view(torch.float32).split(1, dim=1)
        top_k, seed_low, seed_high, position = settings[:, TOP_K : POSITION + 1].long().split(1, dim=1)
        draws = temperature > 0
        scaled = (scores - best) / torch.where(draws, temperature, 1)
        removed = scaled < log_min_p
        if needs.top_k or needs.top_p:
            removed |= (_cut_few if scores.is_cpu and scores.shape[1] > _SORTED_WHOLE else _cut)(
                scores, scaled, top_k, top_p
            )
        scores = torch.where(draws, scaled.masked_fill(removed, -torch.inf), scores)
        noise = _seeded_noise(seed_low, seed_high, position, scores.shape[1]) if noise is None else noise
        tokens = torch.where(draws, (scores - noise.log()).argmax(dim=1, keepdim=True), tokens)
        failed |= draws & best.isinf()
    chosen = tokens.masked_fill(failed, NO_TOKEN)[:, 0]
    if needs.logprobs is None:
        return Choice(chosen)
    logprobs = scores.log_softmax(dim=1)
    top = logprobs.topk(needs.logprobs)
    own = logprobs.gather(1, tokens if targets is None else targets[:, None])
    return Choice(chosen, torch.cat([own, top.values], dim=1), top.indices)


def _cut(scores: Tensor, scaled: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Marks the tokens that top-k and then top-p remove."""
    ranked, order = (part.flip(1) for part in scores.sort(dim=1, stable=True))
    size = scores.shape[1]
    removed = ranked < ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=size), size) - 1)
    shares = scaled.gather(1, order).masked_fill(removed, -torch.inf).softmax(dim=1)
    # Summing from the least likely token keeps float32 from losing the small shares.
    removed[:, 1:] |= (shares.flip(1).cumsum(dim=1).flip(1)[:, 1:] <= 1 - top_p) & (top_p < 1)
    return torch.empty_like(removed).scatter_(1, order, removed)


def _cut_few(scores: Tensor, scaled: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """As `_cut`, but sorts only the tokens that may stay. Counting them would make a GPU wait."""
    size, cuts = scores.shape[1], (top_k > 0) | (top_p < 1)
    lowest = scores.topk(int(top_k.clamp(1, size).max())).values.gather(1, top_k.clamp(1, size) - 1)
    may_stay = torch.where(top_k > 0, scores >= lowest, scaled.softmax(dim=1) >= (1 - top_p) / size) & cuts
    ids = scores.topk(max(1, int(may_stay.sum(dim=1).max())), sorted=False).indices.sort().values
    # One more token, which ranks last, stands for all others.
    others = scaled.scatter(1, ids, -torch.inf).logsumexp(dim=1, keepdim=True)
    ranks, shares = (
        F.pad(scores.gather(1, ids), (1, 0), value=-torch.inf),
        torch.cat([others, scaled.gather(1, ids)], 1),
    )
    return torch.ones_like(may_stay).scatter_(1, ids, _cut(ranks, shares, top_k, top_p)[:, 1:]) & cuts


def _mixed(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * MIXERS[0] & _WORD
    x = (x ^ x >> 15) * MIXERS[1] & _WORD
    return x ^ x >> 16


def _seeded_noise(seed_low: Tensor, seed_high: Tensor, position: Tensor, size: int) -> Tensor:
    first = _mixed(seed_low + _mixed(position))
    bits = _mixed(_mixed(torch.arange(size, device=first.device) ^ first) + _mixed(seed_high ^ first))
    return -torch.log1p(-((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24))
