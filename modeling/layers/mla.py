"""Multi-head latent attention without positions."""

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..ops.attention.entry import latent_attention
from ..ops.linear.entry import project, project_all
from ..state.batch import Batch
from ..state.specs import KeyValueSpec
from .attention import Attention
from .division import Division
from .norm import Norm

_INNER_EPS = 1e-6  # the publisher's, whatever the config's eps is


class MLA(Attention):
    """Keys and values are projections of one latent a token. The cache holds it and the key part that heads share."""

    fused_by_kernels = ("kv_b_proj",)

    def __init__(
        self,
        index: int,
        config: PreTrainedConfig,
        heads: int,
        *,
        q_rank: int | None,
        rank: int,
        nope: int,
        rope: int,
        value: int,
        gated: bool,
    ) -> None:
        """A key has `nope` values from the latent and `rope` ones that all heads share. Nothing is rotated."""
        super().__init__(index, config, KeyValueSpec(rank + rope), max(nope, value), (nope + rope) ** -0.5)
        self.rank, self.nope, self.rope, self.value = rank, nope, rope, value
        self.low_rank_query, self.gated = q_rank is not None, gated
        hidden = config.hidden_size
        if q_rank is None:
            self.q_proj = nn.Linear(hidden, heads * (nope + rope), bias=False)
        else:
            self.q_a_proj = nn.Linear(hidden, q_rank, bias=False)
            self.q_a_layernorm = Norm(q_rank, _INNER_EPS)
            self.q_b_proj = nn.Linear(q_rank, heads * (nope + rope), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, rank + rope, bias=False)
        self.kv_a_layernorm = Norm(rank, _INNER_EPS)
        self.kv_b_proj = nn.Linear(rank, heads * (nope + value), bias=False)
        if gated:
            self.g_proj = nn.Linear(hidden, heads * value, bias=False)
        self.o_proj = nn.Linear(heads * value, hidden, bias=False)

    def division(self) -> Division:
        columns = ("q_b_proj" if self.low_rank_query else "q_proj", "kv_b_proj", *["g_proj"] * self.gated)
        return Division(self.o_proj.in_features // self.value, "o_proj", columns, state=False)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        q, kv = project_all(hidden, self.q_a_proj if self.low_rank_query else self.q_proj, self.kv_a_proj_with_mqa)
        if self.low_rank_query:
            q = project(self.q_a_layernorm(q), self.q_b_proj)
        q = q.unflatten(-1, (-1, self.nope + self.rope))
        latent, rope = kv.split((self.rank, self.rope), dim=-1)
        o = latent_attention(q, self.kv_a_layernorm(latent), rope, self.kv_b_proj, self.state(batch), self.settings)
        o = o.flatten(2)
        return project(o * project(hidden, self.g_proj).sigmoid() if self.gated else o, self.o_proj)
