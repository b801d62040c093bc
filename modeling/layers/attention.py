"""Causal softmax attention on a cache: the base of every attention mixer, and the plain grouped-query one."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.attention.dense import attention, attention_weights
from ..ops.linear.entry import project, project_all
from ..ops.step import Stored, attend_stored
from .context import Context
from .division import Division
from .layer import Mixer


class Attention(Mixer):
    """Subclasses project; this class stores keys and values and attends. A window counts the query itself."""

    def __init__(self, index: int, config: Any, width: int, scale: float, window: int | None = None) -> None:
        """`width` is the number of values that a token adds to the cache."""
        super().__init__(index, (width, window))
        self.config, self.scale, self.window = config, scale, window
        self.dropout: float = getattr(config, "attention_dropout", 0.0)

    def remember(self, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """From this call's keys and values (rows, time, heads, size) to all that its queries see."""
        if not context.caching:
            return k, v
        entries = context.remember(self.index, self.window, torch.cat([k, v], dim=2).flatten(2))
        return entries.unflatten(2, (2, *k.shape[2:])).unbind(2)  # type: ignore[return-value]

    def stored(self, context: Context, layer: int | None = None) -> Stored:
        """Where a fused step finds this layer's entries, or another's."""
        assert context.table is not None and context.lengths is not None
        return Stored(context.table[self.index if layer is None else layer], context.lengths, self.window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if context.stepping:
            assert context.lengths is not None
            return attend_stored(q, k, v, context.lengths + 1, self.scale)
        past = context.past
        if past is not None and self.window is not None:
            past = tuple(min(count, self.window - 1) for count in past)
        options: dict[str, Any] = {"scale": self.scale, "past": past, "window": self.window}
        if context.attentions is not None:
            context.attentions.append((attention_weights(q, k, context.segments, **options), self.window))
        dropout = self.dropout if self.training else 0.0
        implementation = self.config._attn_implementation or "sdpa"
        return attention(q, k, v, context.segments, dropout=dropout, implementation=implementation, **options)


class GroupedAttention(Attention):
    """Grouped-query attention without positions, as Jamba and Nemotron-H have it."""

    def __init__(self, index: int, config: Any, heads: int, kv_heads: int, head_dim: int, bias: bool = False) -> None:
        super().__init__(index, config, 2 * kv_heads * head_dim, head_dim**-0.5)
        self.head_dim = head_dim
        self.q_proj = nn.Linear(config.hidden_size, heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_heads * head_dim, bias=bias)
        self.o_proj = nn.Linear(heads * head_dim, config.hidden_size, bias=bias)

    def division(self) -> Division:
        heads, kv_heads = (m.out_features // self.head_dim for m in (self.q_proj, self.k_proj))
        if kv_heads == 1:  # every process computes it
            return Division(heads, "o_proj", ("q_proj",))
        return Division(kv_heads, "o_proj", ("q_proj", "k_proj", "v_proj"))

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        qkv = project_all(hidden, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in qkv)
        if context.table is None:
            o = self.attend(q, *self.remember(k, v, context), context)
        else:
            from ..ops.attention.step import attention_step, store_step

            stored = self.stored(context)
            store_step(k.flatten(2), v.flatten(2), stored)
            o = attention_step(q, k.shape[2], stored, self.scale)
        return project(o.flatten(2), self.o_proj)
