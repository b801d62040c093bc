"""Kimi-Linear and Kimi-K3's text model: KDA or latent attention, then a dense or expert block, in every layer."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..compat.layer_names import also_named
from ..core.heads import HybridForCausalLM, HybridForSequenceClassification, HybridForTokenClassification
from ..core.model import HybridModel
from ..core.text_only import TextOnly, TextOnlyGeneration, TextOnlyModel
from ..layers.experts import Experts, add_shared, call_experts
from ..layers.kda import KDA
from ..layers.layer import Layer
from ..layers.mla import MLA
from ..layers.mlp import MLP
from ..layers.norm import Norm, StreamNorm
from ..layers.router import Router
from ..loading.names import stack_experts_on_load
from ..ops.activation.entry import Activation
from ..ops.linear.entry import project
from ..ops.numerics import at_least_float32
from ..state.batch import Batch
from .configuration_kimi_linear import KimiK3Config, KimiLinearConfig

_EXPERT_NAMES = ("w1", "w3", "w2")  # gate, up, down
torch.fx.wrap("at_least_float32")  # it branches on a dtype, and llmcompressor traces `finish`


def _activation(config: KimiLinearConfig) -> Activation:
    if config.hidden_act != "situ":
        return Activation(config.hidden_act)
    return Activation("situ", config.activation_situ_beta or 1.0, config.activation_situ_linear_beta)


class KimiMoE(nn.Module):
    """Routed experts, in a narrower latent width if there is one, plus a shared MLP at full width."""

    def __init__(self, config: KimiLinearConfig) -> None:
        super().__init__()
        hidden, latent, inner = config.hidden_size, config.routed_expert_hidden_size, config.moe_intermediate_size
        assert config.num_experts and config.num_experts_per_token and inner  # the config has checked them
        self.gate = Router(
            hidden,
            config.num_experts,
            config.num_experts_per_token,
            sigmoid=config.moe_router_activation_func == "sigmoid",
            corrected=True,
            groups=config.num_expert_group,
            kept_groups=config.topk_group,
            renormalise=config.moe_renormalize and config.num_experts_per_token > 1,
            scale=config.routed_scaling_factor,
            config=config,
        )
        self.experts = Experts(config.num_experts, latent or hidden, inner, _activation(config), _EXPERT_NAMES)
        shared = inner * (config.num_shared_experts or 0)
        self.shared_experts = MLP(hidden, shared, _activation(config)) if shared else None
        self.latent = latent is not None
        if latent is not None:
            self.routed_expert_down_proj = nn.Linear(hidden, latent, bias=False)
            self.routed_expert_norm = Norm(latent, config.rms_norm_eps) if config.latent_moe_use_norm else nn.Identity()
            self.routed_expert_up_proj = nn.Linear(latent, hidden, bias=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        routed = partial(self._routed, x, batch)
        return routed() if self.shared_experts is None else add_shared(routed, self.shared_experts, x)

    def _routed(self, x: Tensor, batch: Batch) -> Tensor:
        routed = project(x, self.routed_expert_down_proj) if self.latent else x
        y = call_experts(self.experts, routed, *self.gate(x, batch))
        return project(self.routed_expert_norm(y), self.routed_expert_up_proj) if self.latent else y


class DepthQuery(nn.Module):
    """The score of each normed row of an attention residual, in float32."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, hidden))

    def initialise(self, std: float) -> None:
        init.normal_(self.weight, std=std)

    def forward(self, normed: Tensor) -> Tensor:
        return (normed * self.weight).sum(-1, keepdim=True)


def _mix_depths(bank: tuple[Tensor, ...], hidden: Tensor, norm: nn.Module, query: nn.Module) -> Tensor:
    """An attention residual: each token's softmax mixture of the finished blocks' outputs and the open block's."""
    rows = at_least_float32(torch.stack([*bank, hidden]))
    return (query(norm(rows)).to(rows.device).softmax(0) * rows).sum(0).to(hidden.dtype)


def _mixer(config: KimiLinearConfig, index: int) -> nn.Module:
    if config.is_kda(index):
        options = config.linear_attn_config or {}
        return KDA(
            index,
            config.hidden_size,
            config.kda_size("num_heads"),
            config.kda_size("head_dim"),
            config.kda_size("short_conv_kernel_size"),
            eps=config.rms_norm_eps,
            full_rank_gate=bool(options.get("use_full_rank_gate")),
            lower_bound=options.get("gate_lower_bound"),
        )
    return MLA(
        index,
        config,
        config.num_attention_heads,
        q_rank=config.q_lora_rank,
        rank=config.kv_lora_rank,
        nope=config.qk_nope_head_dim,
        rope=config.qk_rope_head_dim,
        value=config.v_head_dim,
        gated=config.mla_use_output_gate,
    )


@also_named("KimiLinearDecoderLayer", "KimiDecoderLayer")
class KimiLayer(Layer):
    """With attention residuals, the layers share the bank of finished blocks."""

    def __init__(self, config: KimiLinearConfig, index: int) -> None:
        super().__init__()
        hidden, eps, block = config.hidden_size, config.rms_norm_eps, config.attn_res_block_size
        self.routed, self.banked = config.has_experts(index), block is not None
        self.input_layernorm = StreamNorm(hidden, eps)
        self.self_attn = _mixer(config, index)
        self.post_attention_layernorm = StreamNorm(hidden, eps)
        if self.routed:
            self.block_sparse_moe = KimiMoE(config)
        else:
            self.mlp = MLP(hidden, config.intermediate_size, _activation(config))
        if block is not None:
            self.opens_block, self.shares, self.shared_width = index % block == 0, index // block + 1, hidden
            self.self_attention_res_norm, self.self_attention_res_proj = Norm(hidden, eps), DepthQuery(hidden)
            self.mlp_res_norm, self.mlp_res_proj = Norm(hidden, eps), DepthQuery(hidden)

    @property
    def older_names(self) -> dict[str, str]:
        """transformers' own class calls both kinds of block `mlp`, and saves both as `block_sparse_moe`."""
        gate = {f"self_attn.forget_gate.{x}": f"self_attn.{x}" for x in ("f_a_proj", "f_b_proj", "dt_bias", "A_log")}
        return {**gate, **({"mlp": "block_sparse_moe"} if self.routed else {"block_sparse_moe": "mlp"})}

    @property
    def joined_names(self) -> dict[str, tuple[str, ...]]:
        """transformers' own class holds the rows of the three convolutions in one."""
        return {"self_attn.conv1d": tuple(f"self_attn.{x}_conv1d" for x in "qkv")}

    def run_mixer(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *bank: Tensor) -> tuple[Tensor, ...]:
        if not self.banked:
            x, residual = self.input_layernorm(residual, hidden)
            return residual, self.self_attn(x, batch)
        residual = residual if hidden is None else residual + hidden
        # An empty bank still goes through the mixture, so that distributed training sees every weight used.
        x = _mix_depths(bank, residual, self.self_attention_res_norm, self.self_attention_res_proj)
        y = self.self_attn(self.input_layernorm(x)[0], batch)
        return (torch.zeros_like(residual), y, *bank, residual) if self.opens_block else (residual, y, *bank)

    def run_mlp(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *bank: Tensor) -> tuple[Tensor, ...]:
        if self.banked:
            residual = residual if hidden is None else residual + hidden
            x, _ = self.post_attention_layernorm(_mix_depths(bank, residual, self.mlp_res_norm, self.mlp_res_proj))
        else:
            x, residual = self.post_attention_layernorm(residual, hidden)
        return residual, self.block_sparse_moe(x, batch) if self.routed else self.mlp(x), *bank


class HybridKimiLinearModel(HybridModel):
    config_class = KimiLinearConfig

    def __init__(self, config: KimiLinearConfig) -> None:
        super().__init__(config)
        hidden, count = config.hidden_size, config.num_hidden_layers
        self.embed_tokens = self.new_embedding()
        self.layers = nn.ModuleList(KimiLayer(config, index) for index in range(count))
        if config.attn_res_block_size is not None:
            self.output_attn_res_norm, self.output_attn_res_proj = Norm(hidden, config.rms_norm_eps), DepthQuery(hidden)
        self.norm = StreamNorm(hidden, config.rms_norm_eps)
        self.post_init()

    def unused_tensors(self) -> list[str]:
        """K3's text model is also published with its text config alone."""
        return [*super().unused_tensors(), *(rf"^{tower}\." for tower in KimiK3Config.towers)]

    def final_modules(self) -> list[nn.Module]:
        banked = self.config.attn_res_block_size is not None
        return [self.norm, self.output_attn_res_norm, self.output_attn_res_proj] if banked else [self.norm]

    def finish(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *bank: Tensor) -> Tensor:
        if bank:
            total = residual if hidden is None else residual + hidden
            bank = tuple(block.to(total.device) for block in bank)
            residual, hidden = _mix_depths(bank, total, self.output_attn_res_norm, self.output_attn_res_proj), None
        return super().finish(residual, hidden, batch)


class KimiLinearForCausalLM(HybridForCausalLM):
    config_class, inner_class = KimiLinearConfig, HybridKimiLinearModel


class KimiLinearForSequenceClassification(HybridForSequenceClassification):
    config_class, inner_class = KimiLinearConfig, HybridKimiLinearModel


class KimiLinearForTokenClassification(HybridForTokenClassification):
    config_class, inner_class = KimiLinearConfig, HybridKimiLinearModel


class _KimiK3(TextOnly):
    """Kimi-K3's text model, under the names that it has beside the vision tower."""

    config_class = KimiK3Config
    base_model_prefix = "language_model.model"


class HybridKimiK3Model(_KimiK3, TextOnlyModel, HybridKimiLinearModel):
    pass


class KimiK3ForConditionalGeneration(_KimiK3, TextOnlyGeneration, HybridForCausalLM):
    inner_class, head_path = HybridKimiK3Model, "language_model.lm_head"


class KimiK3ForSequenceClassification(_KimiK3, HybridForSequenceClassification):
    inner_class = HybridKimiK3Model


class KimiK3ForTokenClassification(_KimiK3, HybridForTokenClassification):
    inner_class = HybridKimiK3Model


KimiLinearModel = HybridKimiLinearModel
for _model_class in (HybridKimiLinearModel, HybridKimiK3Model):
    stack_experts_on_load(_model_class, "block_sparse_moe.experts", _EXPERT_NAMES)
