"""Multi-head latent attention without positions."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.linear.entry import hooked, plain, project, project_all
from .attention import Attention
from .context import Context
from .division import Division
from .norm import Norm

_INNER_EPS = 1e-6  # the publisher's, whatever the config's eps is


class MLA(Attention):
    """Keys and values are projections of one latent a token. The cache holds it and the key part that heads share."""

    def __init__(
        self,
        index: int,
        config: Any,
        heads: int,
        *,
        q_rank: int | None,
        rank: int,
        own: int,
        common: int,
        value: int,
        gated: bool,
    ) -> None:
        """A key has `own` values from the latent and `common` ones that all heads share."""
        super().__init__(index, config, rank + common, (own + common) ** -0.5)
        self.rank, self.own, self.common, self.value = rank, own, common, value
        self.low_rank_query, self.gated = q_rank is not None, gated
        hidden = config.hidden_size
        if q_rank is None:
            self.q_proj = nn.Linear(hidden, heads * (own + common), bias=False)
        else:
            self.q_a_proj = nn.Linear(hidden, q_rank, bias=False)
            self.q_a_layernorm = Norm(q_rank, _INNER_EPS)
            self.q_b_proj = nn.Linear(q_rank, heads * (own + common), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, rank + common, bias=False)
        self.kv_a_layernorm = Norm(rank, _INNER_EPS)
        self.kv_b_proj = nn.Linear(rank, heads * (own + value), bias=False)
        if gated:
            self.g_proj = nn.Linear(hidden, heads * value, bias=False)
        self.o_proj = nn.Linear(heads * value, hidden, bias=False)

    def division(self) -> Division:
        columns = ("q_b_proj" if self.low_rank_query else "q_proj", "kv_b_proj", *["g_proj"] * self.gated)
        return Division(self.o_proj.in_features // self.value, "o_proj", columns)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        q, kv = project_all(hidden, self.q_a_proj if self.low_rank_query else self.q_proj, self.kv_a_proj_with_mqa)
        if self.low_rank_query:
            q = project(self.q_a_layernorm(q), self.q_b_proj)
        q = q.unflatten(-1, (-1, self.own + self.common))
        latent, common = kv.split((self.rank, self.common), dim=-1)
        latent = self.kv_a_layernorm(latent)
        if context.stepping and not hooked(self.kv_b_proj):
            o = self._attend_on_latent(q, latent, common, context)
        else:
            o = self._attend_on_heads(q, latent, common, context)
        o = o.flatten(2)
        return project(o * project(hidden, self.g_proj).sigmoid() if self.gated else o, self.o_proj)

    def _attend_on_heads(self, q: Tensor, latent: Tensor, common: Tensor, context: Context) -> Tensor:
        if context.caching:
            entries = context.remember(self.index, None, torch.cat([latent, common], dim=-1))
            latent, common = entries.split((self.rank, self.common), dim=-1)
        k, v = self.kv_b_proj(latent).unflatten(-1, (q.shape[2], -1)).split((self.own, self.value), dim=-1)
        k = torch.cat([k, common[:, :, None].expand(-1, -1, q.shape[2], -1)], dim=-1)
        return self.attend(q, k, v, context)

    def _attend_on_latent(self, q: Tensor, latent: Tensor, common: Tensor, context: Context) -> Tensor:
        """Folds kv_b_proj into the query and the output, so that a step reads the latents alone."""
        if plain(self.kv_b_proj):
            weight = self.kv_b_proj.weight
        else:  # adapted or quantised: the module's answer to the identity is its weight
            weight = self.kv_b_proj(torch.eye(self.rank, dtype=q.dtype, device=q.device)).T
        to_key, to_value = weight.unflatten(0, (q.shape[2], -1)).split((self.own, self.value), dim=1)
        q_own, q_common = q.split((self.own, self.common), dim=-1)
        q_latent = _by_head(q_own, to_key)
        if context.table is None:
            entries = context.remember(self.index, None, torch.cat([latent, common], dim=-1))[:, :, None]
            o = self.attend(torch.cat([q_latent, q_common], dim=-1), entries, entries[..., : self.rank], context)
        else:
            from ..ops.attention.step import latent_step, store_step

            stored = self.stored(context)
            store_step(latent, common, stored)
            o = latent_step(q_latent, q_common, stored, self.scale)
        return _by_head(o, to_value.mT)


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """(rows, 1, heads, in) times (heads, in, out)."""
    return torch.bmm(x[:, 0].transpose(0, 1), weight).transpose(0, 1)[:, None]
