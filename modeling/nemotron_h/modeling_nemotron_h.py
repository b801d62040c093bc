"""Nemotron-H: each layer is one block, of Mamba-2, attention, an MLP or experts."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..compat.layer_names import also_named
from ..core.heads import HybridForSequenceClassification, HybridForTokenClassification
from ..core.mtp import BeforeDraftingHead, DraftingHead, HeadLoader, WithDraftingHead
from ..layers.attention import GroupedAttention
from ..layers.experts import add_shared, call_experts, routed_experts
from ..layers.layer import Layer
from ..layers.mamba2 import Mamba2
from ..layers.mlp import MLP, UNGATED
from ..layers.norm import Norm, StreamNorm
from ..layers.router import Router
from ..loading.names import stack_experts_on_load
from ..ops.activation.entry import Activation
from ..ops.linear.entry import project
from ..ops.numerics import at_least_float32
from ..state.batch import Batch
from .configuration_nemotron_h import NemotronHConfig


class NemotronHMoE(nn.Module):
    """Routed experts, in a narrower latent width if there is one, plus a shared MLP at full width."""

    def __init__(self, config: NemotronHConfig, sizes: NemotronHConfig) -> None:
        super().__init__()
        hidden, latent, bias = config.hidden_size, sizes.moe_latent_size, config.mlp_bias
        count, activation = sizes.n_routed_experts, Activation(sizes.mlp_hidden_act)
        self.gate = Router(
            hidden,
            count,
            sizes.num_experts_per_tok,
            sigmoid=True,
            corrected=True,
            groups=sizes.n_group,
            kept_groups=sizes.topk_group,
            renormalise=sizes.norm_topk_prob,
            scale=sizes.routed_scaling_factor,
            dtype=torch.float32,  # as some checkpoints store it
            config=config,
        )
        self.experts = routed_experts(count, latent or hidden, sizes.moe_intermediate_size, activation, UNGATED, bias)
        self.shared_experts = MLP(hidden, sizes.moe_shared_expert_intermediate_size, activation, UNGATED, bias=bias)
        self.latent = latent is not None
        if latent is not None:
            self.fc1_latent_proj = nn.Linear(hidden, latent, bias=bias)
            self.fc2_latent_proj = nn.Linear(latent, hidden, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return add_shared(partial(self._routed, x, batch), self.shared_experts, x)

    def _routed(self, x: Tensor, batch: Batch) -> Tensor:
        routed = project(x, self.fc1_latent_proj) if self.latent else x
        y = call_experts(self.experts, routed, *self.gate(x, batch))
        return project(y, self.fc2_latent_proj) if self.latent else y


def _initialise_rescaled(linear: nn.Linear, layers: int) -> None:
    bound = (linear.in_features * layers) ** -0.5
    init.uniform_(linear.weight, -bound, bound)
    if linear.bias is not None:
        init.zeros_(linear.bias)


def _mixer(config: NemotronHConfig, sizes: NemotronHConfig, index: int, letter: str) -> nn.Module:
    """`sizes` is the layer's own config. Modules keep `config`, whose settings may change after they are built."""
    hidden = config.hidden_size
    if letter == "E":
        return NemotronHMoE(config, sizes)
    if letter == "-":
        return MLP(hidden, sizes.mlp_width(index), Activation(sizes.mlp_hidden_act), UNGATED, bias=config.mlp_bias)
    if letter == "*":
        heads = (sizes.num_attention_heads, sizes.num_key_value_heads, sizes.head_dim)
        return GroupedAttention(index, config, *heads, bias=config.attention_bias)
    mamba = Mamba2(
        index,
        hidden,
        sizes.mamba_num_heads,
        sizes.mamba_head_dim,
        sizes.n_groups,
        sizes.ssm_state_size,
        sizes.conv_kernel,
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
        activation=sizes.mamba_hidden_act,
        eps=config.layer_norm_epsilon,
        dt_limit=config.dt_limit,
        dt_init=(config.time_step_min, config.time_step_max, config.time_step_floor),
    )
    if config.rescale_prenorm_residual:
        mamba.out_proj.initialiser = partial(_initialise_rescaled, layers=config.num_hidden_layers)  # type: ignore[assignment]
    return mamba


@also_named("NemotronHBlock")
class NemotronHLayer(Layer):
    def __init__(self, config: NemotronHConfig, index: int, letter: str, sizes: NemotronHConfig | None = None) -> None:
        super().__init__()
        self.dense = letter == "-"
        self.norm = StreamNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = _mixer(config, sizes or config.get_nemotron_h_config_for_layer(index), index, letter)

    def run(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        x, residual = self.norm(residual, hidden, batch.dtype)
        return residual, self.mixer(x) if self.dense else self.mixer(x, batch)


class NemotronHDraftingLayer(NemotronHLayer):
    """A layer of the drafting head. The first also joins the head's two inputs, and the last norms its output."""

    def __init__(self, config: NemotronHConfig, index: int, letter: str) -> None:
        super().__init__(config, index, letter, config.head_layer_config(index))
        hidden, eps = config.hidden_size, config.layer_norm_epsilon
        self.first, self.last = index == 0, index == len(config.head_pattern) - 1
        if self.first:
            self.enorm, self.hnorm = Norm(hidden, eps), Norm(hidden, eps)
            self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        if self.last:
            self.final_layernorm = StreamNorm(hidden, eps)

    def run(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> tuple[Tensor, ...]:
        if self.first:
            embedding, before = residual.chunk(2, dim=-1)
            residual = project(torch.cat([self.enorm(embedding), self.hnorm(before)], dim=-1), self.eh_proj)
        residual, hidden = super().run(residual, hidden, batch)
        if self.last:
            return self.final_layernorm(residual, hidden, batch.dtype)[0], torch.zeros_like(hidden)
        return residual, hidden


def _drafting_head(config: NemotronHConfig) -> DraftingHead:
    config.check_head()
    return DraftingHead(NemotronHDraftingLayer(config, *place) for place in enumerate(config.head_pattern))


class _NemotronH:
    config_class = NemotronHConfig
    base_model_prefix = "backbone"


class HybridNemotronHModel(_NemotronH, BeforeDraftingHead):
    embedding_name, norm_name = "embeddings", "norm_f"
    older_names = {"embedding": "embeddings"}
    other_prefixes = ("backbone.", "language_model.backbone.", "language_model.model.")

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)  # the pad id is also <unk>, and trains
        self.layers = nn.ModuleList(NemotronHLayer(config, *place) for place in enumerate(config.pattern))
        self.norm_f = StreamNorm(config.hidden_size, config.layer_norm_epsilon)
        self.post_init()

    def layer_class_names(self) -> list[str]:
        head = [NemotronHDraftingLayer.__qualname__] if self.config.mtp_loss_coef else []
        return [*super().layer_class_names(), *head]

    def begin(self, embeddings: Tensor) -> Tensor:
        return at_least_float32(embeddings) if self.config.residual_in_fp32 else embeddings


class HybridNemotronHHeadLoader(_NemotronH, HeadLoader):
    new_head = staticmethod(_drafting_head)


class NemotronHGeneration(WithDraftingHead):
    """The base of the causal classes of every Nemotron model type."""

    loader_class = HybridNemotronHHeadLoader


class NemotronHForCausalLM(_NemotronH, NemotronHGeneration):
    inner_class = HybridNemotronHModel


class NemotronHForSequenceClassification(_NemotronH, HybridForSequenceClassification):
    inner_class = HybridNemotronHModel


class NemotronHForTokenClassification(_NemotronH, HybridForTokenClassification):
    inner_class = HybridNemotronHModel


NemotronHModel = HybridNemotronHModel
stack_experts_on_load(HybridNemotronHModel, "mixer.experts", UNGATED)
stack_experts_on_load(HybridNemotronHHeadLoader, "mixer.experts", UNGATED)
