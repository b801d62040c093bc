"""Attention of a block of drafts on a cached context and on itself. The block's own keys are never stored."""

import torch
from torch import Tensor

from ..access import KeyValue, Slots
from ..numerics import at_least_float32
from .entry import visible


def store_context(k: Tensor, v: Tensor, slots: Slots) -> None:
    """Stores keys and values (1, tokens, size) as the entries of the prefills, with no query on them."""
    from .prefill import store_prefills

    store_prefills(k, v, slots)


def block_attention(
    q: Tensor, k: Tensor, v: Tensor, state: KeyValue, scale: float, sinks: Tensor | None, causal: bool
) -> Tensor:
    """Each is (rows, time, heads, size), in a pass over drafts that is not committed.

    sinks: (heads,), one more logit in each softmax, which has no value.
    causal: a token sees the block only up to itself.
    """
    if isinstance(state, Slots):
        from .step import attention_in_place

        return attention_in_place(q, k, v, state._replace(writes=False), scale, sinks=sinks, causal=causal)
    keys, values = map(at_least_float32, visible(k, v, state))
    time, steps = q.shape[1], torch.arange(keys.shape[1], device=q.device)
    first = 0 if state.past is None else state.past_on_device[:, None, None]
    behind = first + steps[None, :time, None] - steps  # (rows or 1, queries, keys)
    seen = behind >= 0 if causal else steps < first + time
    seen = seen if state.window is None else seen & (behind < state.window)
    grouped = at_least_float32(q).unflatten(2, (k.shape[2], -1))
    scores = torch.einsum("rthgd,rshd->hgrts", grouped * scale, keys).masked_fill(~seen, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.to(total).view(*scores.shape[:2], 1, 1, 1))
    return torch.einsum("hgrts,rshd->rthgd", (scores - total).exp(), values).flatten(2, 3).to(q.dtype)
