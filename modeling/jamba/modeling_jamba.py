"""Jamba: Mamba-1 or attention, then a dense or expert feed-forward block, in every layer."""

from torch import Tensor, nn

from ..compat.layer_names import also_named
from ..core.heads import HybridForCausalLM, HybridForSequenceClassification, HybridForTokenClassification
from ..core.model import HybridModel
from ..layers.attention import GroupedAttention
from ..layers.experts import Experts, call_experts
from ..layers.layer import Layer
from ..layers.mamba1 import Mamba1
from ..layers.mlp import GATED, MLP
from ..layers.norm import StreamNorm
from ..layers.router import Router
from ..loading.names import stack_experts_on_load
from ..ops.activation.entry import Activation
from ..state.batch import Batch
from .configuration_jamba import JambaConfig


class JambaMoE(nn.Module):
    """The chosen experts' softmax weights are not renormalised."""

    def __init__(self, config: JambaConfig) -> None:
        super().__init__()
        activation = Activation(config.hidden_act)
        self.router = Router(config.hidden_size, config.num_experts, config.num_experts_per_tok)
        self.experts = Experts(config.num_experts, config.hidden_size, config.intermediate_size, activation, GATED)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return call_experts(self.experts, x, *self.router(x, batch))


@also_named("JambaAttentionDecoderLayer", "JambaMambaDecoderLayer")
class JambaLayer(Layer):
    def __init__(self, config: JambaConfig, index: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.attends, self.routed = config.is_attention(index), config.has_experts(index)
        self.input_layernorm = StreamNorm(hidden, config.rms_norm_eps)
        if self.attends:
            self.self_attn = GroupedAttention(index, config, heads, config.num_key_value_heads, hidden // heads)
        else:
            self.mamba = Mamba1(
                index,
                hidden,
                config.mamba_expand * hidden,
                config.mamba_d_state,
                config.dt_rank,
                config.mamba_d_conv,
                conv_bias=config.mamba_conv_bias,
                bias=config.mamba_proj_bias,
                activation=config.hidden_act,
                norm_eps=config.rms_norm_eps,
            )
        self.pre_ff_layernorm = StreamNorm(hidden, config.rms_norm_eps)
        self.feed_forward = (
            JambaMoE(config) if self.routed else MLP(hidden, config.intermediate_size, Activation(config.hidden_act))
        )

    @property
    def older_names(self) -> dict[str, str]:
        """Jamba-v0.1's first layout, in which a dense block is a lone expert."""
        return {
            "mamba.B_layernorm": "mamba.b_layernorm",
            "mamba.C_layernorm": "mamba.c_layernorm",
            "pre_moe_layernorm": "pre_ff_layernorm",
            "moe" if self.routed else "moe.experts.0": "feed_forward",
        }

    def run_mixer(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        x, residual = self.input_layernorm(residual, hidden)
        return residual, (self.self_attn if self.attends else self.mamba)(x, batch)

    def run_mlp(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        x, residual = self.pre_ff_layernorm(residual, hidden)
        return residual, self.feed_forward(x, batch) if self.routed else self.feed_forward(x)


class HybridJambaModel(HybridModel):
    config_class = JambaConfig
    norm_name = "final_layernorm"

    def __init__(self, config: JambaConfig) -> None:
        super().__init__(config)
        self.embed_tokens = self.new_embedding()
        self.layers = nn.ModuleList(JambaLayer(config, index) for index in range(config.num_hidden_layers))
        self.final_layernorm = StreamNorm(config.hidden_size, config.rms_norm_eps)
        self.post_init()


class JambaForCausalLM(HybridForCausalLM):
    config_class, inner_class = JambaConfig, HybridJambaModel


class JambaForSequenceClassification(HybridForSequenceClassification):
    config_class, inner_class = JambaConfig, HybridJambaModel


class JambaForTokenClassification(HybridForTokenClassification):
    config_class, inner_class = JambaConfig, HybridJambaModel


JambaModel = HybridJambaModel
stack_experts_on_load(HybridJambaModel, "feed_forward.experts", GATED)
