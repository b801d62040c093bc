"""Jamba's config."""

import math

from ..core.config import MAX_CONV_WIDTH, MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_STATE, MAX_WIDTH, HybridConfig


class JambaConfig(HybridConfig):
    """Layer i is attention, and has experts, when i % period == offset for the respective pair of keys."""

    model_type = "jamba"
    spellings = {"n_ctx": "max_position_embeddings", "num_local_experts": "num_experts"}

    vocab_size: int = 65536
    intermediate_size: int = 14336
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    attn_layer_period: int = 8
    attn_layer_offset: int = 4
    expert_layer_period: int = 2
    expert_layer_offset: int = 1
    num_experts: int = 16
    num_experts_per_tok: int = 2
    mamba_expand: int = 2
    mamba_d_state: int = 16
    mamba_d_conv: int = 4
    mamba_dt_rank: int | str = "auto"
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_dropout: float = 0.0
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001
    max_position_embeddings: int = 262144
    use_mamba_kernels: bool = True  # without effect, but the publisher's examples pass it to from_pretrained

    def complete(self) -> None:
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads

    @property
    def dt_rank(self) -> int:
        return math.ceil(self.hidden_size / 16) if self.mamba_dt_rank == "auto" else int(self.mamba_dt_rank)

    def is_attention(self, layer: int) -> bool:
        return layer % self.attn_layer_period == self.attn_layer_offset

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 1 and layer % self.expert_layer_period == self.expert_layer_offset

    def standard_layer_types(self) -> list[str]:
        return ["full_attention" if self.is_attention(i) else "linear_attention" for i in range(self.num_hidden_layers)]

    def _layer_lists(self) -> dict[str, object]:
        layers = range(self.num_hidden_layers)
        return {
            "layers_block_type": ["attention" if self.is_attention(i) else "mamba" for i in layers],
            "layers_num_experts": [self.num_experts if self.has_experts(i) else 1 for i in layers],
        }

    def __getattr__(self, name: str) -> object:
        """Tools read these two lists from transformers' own class."""
        if name in ("layers_block_type", "layers_num_experts"):
            return self._layer_lists()[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def unused_keys(self) -> set[str]:
        routing = {"num_experts_per_tok", "expert_layer_period", "expert_layer_offset", "router_aux_loss_coef"}
        return set() if self.num_experts > 1 else routing

    def fixed_keys(self) -> dict[str, object]:
        off = {"sliding_window": None, "attention_bias": False, "mlp_bias": False}
        return {**super().fixed_keys(), **off, "mamba_inner_layernorms": True}

    def check(self) -> None:
        super().check()
        self.need_sizes(MAX_WIDTH, "intermediate_size")
        self.need_sizes(MAX_HEADS, "num_attention_heads", "num_key_value_heads")
        self.need_divisor("num_attention_heads", "hidden_size")
        self.need_divisor("num_key_value_heads", "num_attention_heads")
        self.need_sizes(MAX_LAYERS, "attn_layer_period", "expert_layer_period")
        self.need_size(self.attn_layer_period - 1, "attn_layer_offset", self.attn_layer_offset, least=0)
        self.need_size(self.expert_layer_period - 1, "expert_layer_offset", self.expert_layer_offset, least=0)
        self.need_sizes(MAX_EXPERTS, "num_experts")
        if self.num_experts > 1:
            self.need_routing("num_experts", "num_experts_per_tok")
        self.need_sizes(MAX_CONV_WIDTH, "mamba_d_conv", "mamba_expand")
        self.need_sizes(MAX_STATE, "mamba_d_state")
        if self.mamba_dt_rank != "auto":
            self.need_sizes(MAX_WIDTH, "mamba_dt_rank")
        self.need_positive("rms_norm_eps")
        self.need_activations("hidden_act")
        self.check_layer_types()
        derived = {"head_dim": self.hidden_size // self.num_attention_heads, **self._layer_lists()}
        self.need_fixed(vars(self), derived)
