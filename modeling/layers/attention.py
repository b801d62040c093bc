"""The base of the attention mixers, and plain grouped-query attention."""

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..compat.config import attention_implementation
from ..ops.access import KeyValue
from ..ops.attention.entry import LARGEST_PROMPT_HEAD, Settings, attention, visible
from ..ops.linear.entry import project, project_all
from ..state.batch import Batch
from ..state.specs import KeyValueSpec
from .division import Division
from .layer import Mixer


class Attention(Mixer):
    """The base of every attention mixer. `size` is that of a head's keys or values, whichever is larger."""

    spec: KeyValueSpec

    def __init__(self, index: int, config: PreTrainedConfig, spec: KeyValueSpec, size: int, scale: float) -> None:
        super().__init__(index, spec)
        self.config, self.size, self.scale = config, size, scale
        self.dropout: float = getattr(config, "attention_dropout", 0.0)

    @property
    def settings(self) -> Settings:
        dropout = self.dropout if self.training else 0.0
        return Settings(self.scale, dropout, attention_implementation(self.config) or "sdpa", self.spec.scales)

    @property
    def has_prefill_kernels(self) -> bool:
        return self.size <= LARGEST_PROMPT_HEAD and self.settings.implementation == "sdpa"

    def state(self, batch: Batch) -> KeyValue:
        return batch.key_value(self.index, self.spec)


class GroupedAttention(Attention):
    """Grouped-query attention without positions, as Jamba and Nemotron-H have it."""

    def __init__(
        self, index: int, config: PreTrainedConfig, heads: int, kv_heads: int, head_dim: int, bias: bool = False
    ) -> None:
        super().__init__(index, config, KeyValueSpec(2 * kv_heads * head_dim), head_dim, head_dim**-0.5)
        self.head_dim = head_dim
        self.q_proj = nn.Linear(config.hidden_size, heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_heads * head_dim, bias=bias)
        self.o_proj = nn.Linear(heads * head_dim, config.hidden_size, bias=bias)

    def division(self) -> Division:
        heads, kv_heads = (m.out_features // self.head_dim for m in (self.q_proj, self.k_proj))
        if kv_heads == 1:  # every process computes the single key head
            return Division(heads, "o_proj", ("q_proj",), state=False)
        return Division(kv_heads, "o_proj", ("q_proj", "k_proj", "v_proj"))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        qkv = project_all(hidden, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in qkv)
        state = self.state(batch)
        o = attention(q, *visible(k, v, state, self.spec.scales), state, self.settings)
        return project(o.flatten(2), self.o_proj)
