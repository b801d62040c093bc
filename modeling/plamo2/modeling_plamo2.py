"""PLaMo 2: its own Mamba and windowed attention with RoPE, with a norm before and after every block."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..core.heads import HybridForCausalLM, HybridForSequenceClassification, HybridForTokenClassification
from ..core.model import HybridModel
from ..layers.attention import Attention
from ..layers.context import Context
from ..layers.conv import CausalConv
from ..layers.division import Division
from ..layers.layer import Layer, Mixer
from ..layers.mlp import MLP
from ..layers.norm import Norm, StreamNorm
from ..layers.time_step import count_decay_rates, draw_time_steps, float32
from ..ops.activation.entry import Activation
from ..ops.linear.entry import plain, project
from ..ops.norm.entry import norm
from ..ops.norm.parts import norm_parts
from ..ops.rotary.entry import frequencies, rotate, rotation
from ..ops.ssd.dense import ssd
from .configuration_plamo2 import Plamo2Config

_QK_EPS = 1e-6  # whatever the config's eps is


class Plamo2Mamba(Mixer):
    """One decay a head as in Mamba-2, but B, C and dt are projected after the convolution as in Mamba-1."""

    read_by_step = ("conv1d",)

    def __init__(self, config: Plamo2Config, index: int) -> None:
        heads, head_dim, state = config.mamba_num_heads, config.hidden_size_per_head, config.mamba_d_state
        super().__init__(index, (heads, head_dim, state, config.mamba_d_conv))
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

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        z, x = project(hidden, self.in_proj).unflatten(-1, (self.heads, 2, -1)).unbind(3)  # they alternate by head
        y = self._scan(x, z, context) if context.table is None else self._step(x, z, context.table[self.index])
        return project(y.flatten(2), self.out_proj)

    def _scan(self, x: Tensor, z: Tensor, context: Context) -> Tensor:
        cached = context.recurrent(self.index)
        x, cached.conv = self.conv1d(x.flatten(2), cached.conv, context)
        B, C, r = norm_parts(self.bcdt_proj(x), self.norm_weights, self.eps)
        y, cached.state = ssd(
            x.view(z.shape), self.dt_proj(r), self.A_log, B[:, :, None], C[:, :, None], self.D, self.dt_bias,
            context.segments, cached.state, z=z, keep_state=context.caching,
        )  # fmt: skip
        return y

    def _step(self, x: Tensor, z: Tensor, table: Tensor) -> Tensor:
        from ..ops.step_recurrent import conv_step, ssd_step

        x = conv_step(x, self.conv1d.weight, None, table)
        B, C, dt = project(x, self.bcdt_proj).split(self.sizes, dim=-1)
        dt_weight = self.dt_proj.weight if plain(self.dt_proj) else None
        if dt_weight is None:
            dt = self.dt_proj(norm(dt, self.dt_norm_weight, self.eps))
        return ssd_step(
            x.view(z.shape), dt, self.A_log, B[:, :, None], C[:, :, None], self.D, self.dt_bias, table,
            z=z, norms=self.norm_weights, eps=self.eps, dt_weight=dt_weight,
        )  # fmt: skip


class Plamo2Attention(Attention):
    """Queries and keys are normed with a weight for each head, then rotated. The cache holds rotated keys."""

    def __init__(self, config: Plamo2Config, index: int) -> None:
        heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.hidden_size_per_head
        super().__init__(index, config, 2 * kv_heads * head_dim, head_dim**-0.5, config.window(index))
        self.head_dim, self.sizes = head_dim, (heads, kv_heads, kv_heads)
        self.base = float(config.rope_theta if self.window is None else config.rope_local_theta)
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

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        qkv = project(hidden, self.qkv_proj).unflatten(-1, (-1, self.head_dim))
        if context.table is None:
            q, k, v = qkv.split(self.sizes, dim=2)
            q, k = self._place(q, self.q_weight, context), self._place(k, self.k_weight, context)
            o = self.attend(q, *self.remember(k, v, context), context)
        else:
            from ..ops.attention.step import attention_step, rotary_store_step

            stored, turns = self.stored(context), frequencies(self.base, self.head_dim, qkv.device)
            q = rotary_store_step(qkv, self.q_weight, self.k_weight, _QK_EPS, turns, stored)
            o = attention_step(q, self.sizes[1], stored, self.scale)
        return project(o.flatten(2), self.o_proj)

    def _place(self, x: Tensor, weight: Tensor, context: Context) -> Tensor:
        if self.base not in context.rotations:
            context.rotations[self.base] = rotation(context.positions(x.device), self.base, self.head_dim)
        normed = norm(x.flatten(2), weight.flatten(), _QK_EPS, group=self.head_dim)
        return rotate(normed.view(x.shape), *context.rotations[self.base])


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

    def run(self, hidden: Tensor, branch: Tensor | None, context: Context, *shared: Tensor) -> tuple[Tensor, ...]:
        x, hidden = self.pre_mixer_norm(hidden, branch)
        x, hidden = self.pre_mlp_norm(hidden, self.post_mixer_norm(self.mixer(x, context)))
        return hidden, self.post_mlp_norm(self.mlp(x))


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
    def blocks(self) -> Any:
        return self.layers["layers"]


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
