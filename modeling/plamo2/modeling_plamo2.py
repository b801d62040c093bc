"""PLaMo 2: its own Mamba and windowed attention with RoPE, with a norm before and after every block."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..compat.layer_names import also_named
from ..core.heads import HybridForCausalLM, HybridForSequenceClassification, HybridForTokenClassification
from ..core.model import HybridModel
from ..layers.attention import Attention
from ..layers.conv import CausalConv
from ..layers.division import Division
from ..layers.layer import Layer, RecurrentMixer
from ..layers.mlp import MLP
from ..layers.norm import Norm, StreamNorm
from ..layers.time_step import KeepsFloat32, count_decay_rates, draw_time_steps, float32
from ..ops.activation.entry import Activation
from ..ops.attention.entry import attention, visible
from ..ops.linear.entry import project
from ..ops.rotary.entry import normed_rotary
from ..ops.selection import Selection
from ..ops.ssd.entry import ssd
from ..state.batch import Batch
from ..state.specs import KeyValueSpec, RecurrentSpec
from .configuration_plamo2 import Plamo2Config

_QK_EPS = 1e-6  # whatever the config's eps is


class Plamo2Mamba(RecurrentMixer, KeepsFloat32):
    """One decay a head as in Mamba-2, but B, C and dt are projected after the convolution as in Mamba-1."""

    read_by_kernels = ("conv1d",)
    in_float32 = ("dt_bias", "A_log", "D")

    def __init__(self, config: Plamo2Config, index: int) -> None:
        heads, head_dim, state = config.mamba_num_heads, config.hidden_size_per_head, config.mamba_d_state
        super().__init__(
            index, RecurrentSpec((heads, head_dim, state), heads * head_dim, config.mamba_d_conv, groups=1)
        )
        inner, rank = heads * head_dim, max(64, config.hidden_size // 16)
        self.heads, self.sizes, self.eps = heads, (state, state, rank), config.rms_norm_eps
        self.in_proj = nn.Linear(config.hidden_size, 2 * inner, bias=False)
        self.conv1d = CausalConv(inner, config.mamba_d_conv, bias=False)
        self.bcdt_proj = nn.Linear(inner, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(rank, heads, bias=False)
        self.dt_bias, self.A_log, self.D = float32(heads), float32(heads), float32(heads)
        self.B_norm_weight, self.C_norm_weight, self.dt_norm_weight = (nn.Parameter(torch.empty(n)) for n in self.sizes)
        self.out_proj = nn.Linear(inner, config.hidden_size, bias=False)

    @property
    def norm_weights(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.B_norm_weight, self.C_norm_weight, self.dt_norm_weight

    def initialise(self, std: float) -> None:
        draw_time_steps(self.dt_bias)
        count_decay_rates(self.A_log)
        for weight in (self.D, *self.norm_weights):
            init.ones_(weight)

    def division(self) -> Division:
        small = dict.fromkeys(("conv1d.weight", "dt_bias", "A_log", "D"), ())
        columns = ("in_proj", "dt_proj")
        return Division(self.heads, "out_proj", columns, inner=("bcdt_proj",), small=small, counts=("heads",))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        z, x = project(hidden, self.in_proj).unflatten(-1, (self.heads, 2, -1)).unbind(3)  # they alternate by head
        state = self.state(batch)
        x = self.conv1d(x, state)
        selection = Selection(
            project(x, self.bcdt_proj), self.sizes, self.dt_proj, self.norm_weights, self.eps, rank_last=True
        )
        y = ssd(x.view(z.shape), selection, self.A_log, self.D, self.dt_bias, state, z=z)
        return project(y.flatten(2), self.out_proj)


class Plamo2Attention(Attention):
    """Queries and keys are normed with a weight for each head, then rotated. The cache holds rotated keys."""

    def __init__(self, config: Plamo2Config, index: int) -> None:
        heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.hidden_size_per_head
        super().__init__(
            index, config, KeyValueSpec(2 * kv_heads * head_dim, config.window(index)), head_dim, head_dim**-0.5
        )
        self.head_dim, self.sizes = head_dim, (heads, kv_heads, kv_heads)
        self.base = float(config.rope_theta if self.spec.window is None else config.rope_local_theta)
        self.qkv_proj = nn.Linear(config.hidden_size, sum(self.sizes) * head_dim, bias=False)
        self.q_weight = nn.Parameter(torch.empty(heads, head_dim))
        self.k_weight = nn.Parameter(torch.empty(kv_heads, head_dim))
        self.o_proj = nn.Linear(heads * head_dim, config.hidden_size, bias=False)

    def initialise(self, std: float) -> None:
        init.ones_(self.q_weight)
        init.ones_(self.k_weight)

    def division(self) -> Division:
        fused = {"qkv_proj": tuple(heads * self.head_dim for heads in self.sizes)}
        return Division(self.sizes[1], "o_proj", fused=fused, small={"q_weight": (), "k_weight": ()}, counts=("sizes",))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        qkv = project(hidden, self.qkv_proj).unflatten(-1, (-1, self.head_dim))
        qk, v = qkv.split((sum(self.sizes[:2]), self.sizes[2]), dim=2)
        q, k = normed_rotary(qk, self.q_weight, self.k_weight, _QK_EPS, self.base, batch.positions)
        state = self.state(batch)
        return project(
            attention(q, *visible(k, v, state, self.spec.scales), state, self.settings).flatten(2), self.o_proj
        )


@also_named("Plamo2DecoderLayer", "PlamoDecoderLayer")
class Plamo2Layer(Layer):
    def __init__(self, config: Plamo2Config, index: int) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.pre_mixer_norm = StreamNorm(hidden, eps, offset=1.0)
        self.mixer = (Plamo2Attention if config.is_attention(index) else Plamo2Mamba)(config, index)
        self.post_mixer_norm = Norm(hidden, eps, offset=1 / 5)
        self.pre_mlp_norm = StreamNorm(hidden, eps, offset=1.0)
        self.mlp = MLP(hidden, config.intermediate_size, Activation("silu"), ("gate_up_proj", "down_proj"), merged=True)
        self.post_mlp_norm = Norm(hidden, eps, offset=5**-1.5)

    def run_mixer(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        x, residual = self.pre_mixer_norm(residual, hidden)
        return residual, self.post_mixer_norm(self.mixer(x, batch))

    def run_mlp(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        x, residual = self.pre_mlp_norm(residual, hidden)
        return residual, self.post_mlp_norm(self.mlp(x))


class HybridPlamo2Model(HybridModel):
    config_class = Plamo2Config

    def __init__(self, config: Plamo2Config) -> None:
        super().__init__(config)
        self.embed_tokens = self.new_embedding()
        layers = nn.ModuleList(Plamo2Layer(config, index) for index in range(config.num_hidden_layers))
        self.layers = nn.ModuleDict({"layers": layers})  # the hub's names say `layers` twice
        self.norm = StreamNorm(config.hidden_size, config.rms_norm_eps, offset=1.0)
        self.post_init()

    @property
    def blocks(self) -> Sequence[Layer]:
        return cast(Sequence[Layer], self.layers["layers"])


class Plamo2ForCausalLM(HybridForCausalLM):
    config_class, inner_class = Plamo2Config, HybridPlamo2Model

    def head_rows(self) -> int:
        """An untied head is stored with its rows rounded up to 16."""
        size = self.config.vocab_size
        return size if self.config.tie_word_embeddings else 16 * math.ceil(size / 16)


class Plamo2ForSequenceClassification(HybridForSequenceClassification):
    config_class, inner_class = Plamo2Config, HybridPlamo2Model


class Plamo2ForTokenClassification(HybridForTokenClassification):
    config_class, inner_class = Plamo2Config, HybridPlamo2Model


Plamo2Model = HybridPlamo2Model
