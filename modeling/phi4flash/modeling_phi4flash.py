"""Phi-4-mini-flash (SambaY): a decoder of Mamba and windowed attention, then a cross-decoder that reads its middle.

Layers share the middle Mamba layer's output (the memory), then also the keys and values of the layer after it.
"""

import math

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..compat.layer_names import also_named
from ..core.heads import HybridForCausalLM, HybridForSequenceClassification, HybridForTokenClassification
from ..core.model import HybridModel
from ..layers.attention import Attention
from ..layers.division import Division
from ..layers.layer import Layer
from ..layers.mamba1 import Mamba1
from ..layers.mlp import MLP
from ..layers.norm import Norm, StreamNorm
from ..layers.time_step import KeepsFloat32, float32
from ..ops.activation.entry import Activation
from ..ops.attention.entry import differential_attention, visible
from ..ops.linear.entry import project, project_activated
from ..ops.numerics import at_least_float32
from ..state.batch import Batch, Tail
from ..state.specs import KeyValueSpec
from .configuration_phi4flash import Phi4FlashConfig

_SILU = Activation("silu")
_SUBLN_EPS = 1e-5  # whatever the config's eps is


class MemoryMamba(Mamba1):
    """Also returns its output before the gate."""

    def forward(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, z = project(hidden, self.in_proj).chunk(2, dim=-1)
        memory = self.scan(x, None, batch)
        return project_activated(z, memory, _SILU, self.out_proj), memory


class GatedMemoryUnit(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(hidden, inner, bias=False)
        self.out_proj = nn.Linear(inner, hidden, bias=False)

    def division(self) -> Division:
        return Division(self.in_proj.out_features, "out_proj", ("in_proj",))

    def forward(self, hidden: Tensor, memory: Tensor) -> Tensor:
        return project_activated(project(hidden, self.in_proj), memory, _SILU, self.out_proj)


class Difference(KeepsFloat32):
    """subln(first - lambda * second) * (1 - lambda_init) for each pair of neighbouring heads."""

    in_float32 = ("lambda_q1", "lambda_k1", "lambda_q2", "lambda_k2")

    def __init__(self, index: int, head_dim: int) -> None:
        super().__init__()
        self.lambda_init = 0.8 - 0.6 * math.exp(-0.3 * index)
        self.lambda_q1, self.lambda_k1, self.lambda_q2, self.lambda_k2 = (float32(head_dim) for _ in range(4))
        self.subln = Norm(2 * head_dim, _SUBLN_EPS)

    @property
    def lambdas(self) -> tuple[Tensor, ...]:
        return self.lambda_q1, self.lambda_k1, self.lambda_q2, self.lambda_k2

    def initialise(self, std: float) -> None:
        for vector in self.lambdas:
            init.normal_(vector, std=0.1)

    def forward(self, heads: Tensor) -> Tensor:
        q1, k1, q2, k2 = map(at_least_float32, self.lambdas)
        weight = (q1 * k1).sum().exp() - (q2 * k2).sum().exp() + self.lambda_init
        first, second = heads.unflatten(2, (-1, 2)).unbind(3)
        difference = torch.addcmul(first, second, weight[None], value=-1)  # with an axis, weight makes it float32
        return (self.subln(difference) * (1 - self.lambda_init)).to(heads.dtype)


class DifferentialAttention(Attention):
    """After the middle of the model it is cross attention, on the keys and values of the layer after the middle."""

    read_by_kernels = ("inner_cross_attn.subln",)
    fused_by_kernels = ("inner_cross_attn",)

    def __init__(self, config: Phi4FlashConfig, index: int) -> None:
        hidden, head_dim = config.hidden_size, config.hidden_size // config.num_attention_heads
        cross, kv = index > config.middle + 1, config.num_key_value_heads * head_dim
        spec = KeyValueSpec(2 * kv, config.window(index), config.middle + 1 if cross else None)
        super().__init__(index, config, spec, 2 * head_dim, head_dim**-0.5)
        self.head_dim, self.pairs = head_dim, config.num_key_value_heads // 2
        self.sizes = (hidden,) if cross else (hidden, kv, kv)
        self.Wqkv = nn.Linear(hidden, sum(self.sizes))
        self.inner_cross_attn = Difference(index, head_dim)
        self.out_proj = nn.Linear(hidden, hidden)

    def division(self) -> Division:
        return Division(self.pairs, "out_proj", fused={"Wqkv": self.sizes}, counts=("pairs", "sizes"))

    def forward(self, hidden: Tensor, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        """Returns the output, and the keys and values that it attended on. A cross layer is given them."""
        q, *kv = project(hidden, self.Wqkv).split(self.sizes, dim=-1)
        state = self.state(batch)
        kv = [x.unflatten(-1, (self.pairs, -1)) for x in kv]
        k, v = visible(kv[0], kv[1], state, self.spec.scales) if kv else shared
        o = differential_attention(
            q.unflatten(-1, (-1, self.head_dim)), k, v, self.inner_cross_attn, state, self.settings
        )
        return project(o.flatten(2), self.out_proj), k, v


@also_named("SambaYDecoderLayer")
class Phi4FlashLayer(Layer):
    def __init__(self, config: Phi4FlashConfig, index: int) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.mamba_expand * config.hidden_size
        self.after_middle, self.attends = index - config.middle, index % 2 == 1
        self.shares = 0 if index < config.middle else 1 if index == config.middle else 3
        self.input_layernorm = StreamNorm(hidden, config.layer_norm_eps, center=True)
        self.attn: nn.Module
        if self.attends:
            self.attn = DifferentialAttention(config, index)
        elif index > config.middle:
            self.attn = GatedMemoryUnit(hidden, inner)
        else:
            mamba = MemoryMamba if index == config.middle else Mamba1
            self.attn = mamba(index, hidden, inner, config.mamba_d_state, math.ceil(hidden / 16), config.mamba_d_conv)
        self.post_attention_layernorm = StreamNorm(hidden, config.layer_norm_eps, center=True)
        self.mlp = MLP(hidden, config.intermediate_size, Activation(config.hidden_act), ("fc1", "fc2"), merged=True)
        self.dropout = nn.Dropout(config.resid_pdrop)

    @property
    def shared_width(self) -> int:  # type: ignore[override]
        """The memory's, which tensor parallelism divides."""
        return self.attn.spec.conv_channels if isinstance(self.attn, MemoryMamba) else 0

    def run_mixer(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        x, residual = self.input_layernorm(residual, hidden, batch.dtype)
        if self.attends:
            y, *keys_and_values = self.attn(x, batch, *shared[1:])
            shared = (*shared, *keys_and_values) if self.after_middle == 1 else shared
        elif self.after_middle > 0:
            y = self.attn(x, shared[0])
        elif self.after_middle == 0:
            y, memory = self.attn(x, batch)
            shared = (memory,)
        else:
            y = self.attn(x, batch)
        return residual, self.dropout(y), *shared

    def run_mlp(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        x, residual = self.post_attention_layernorm(residual, hidden, batch.dtype)
        return residual, self.dropout(self.mlp(x)), *shared


class HybridPhi4FlashModel(HybridModel):
    config_class = Phi4FlashConfig
    norm_name = "final_layernorm"

    def __init__(self, config: Phi4FlashConfig) -> None:
        super().__init__(config)
        self.positionwise_from = config.middle + 2
        self.embed_tokens = self.new_embedding()
        self.layers = nn.ModuleList(Phi4FlashLayer(config, index) for index in range(config.num_hidden_layers))
        self.final_layernorm = StreamNorm(config.hidden_size, config.layer_norm_eps, center=True)
        self.post_init()

    def begin(self, embeddings: Tensor) -> Tensor:
        return at_least_float32(embeddings)

    def cut_shared(self, shared: list[Tensor], tail: Tail) -> list[Tensor]:
        memory, *keys_and_values = shared
        return [tail.take(memory), *map(tail.keys, keys_and_values)]


class Phi4FlashForCausalLM(HybridForCausalLM):
    config_class, inner_class = Phi4FlashConfig, HybridPhi4FlashModel


class Phi4FlashForSequenceClassification(HybridForSequenceClassification):
    config_class, inner_class = Phi4FlashConfig, HybridPhi4FlashModel


class Phi4FlashForTokenClassification(HybridForTokenClassification):
    config_class, inner_class = Phi4FlashConfig, HybridPhi4FlashModel


Phi4FlashModel = HybridPhi4FlashModel
