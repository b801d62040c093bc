"""The configs of Kimi-Linear and of Kimi-K3's text model."""

from typing import TypedDict

from ..core.config import MAX_CONV_WIDTH, MAX_HEADS, MAX_LAYERS, MAX_STATE, MAX_WIDTH, HybridConfig
from ..core.nested_config import NestedConfig

# linear_attn_config's sizes, with the keys under which transformers' own class holds them, and its defaults.
_KDA_SIZES = {
    "num_heads": ("linear_num_heads", 32, MAX_HEADS),
    "head_dim": ("linear_head_dim", 128, MAX_STATE),
    "short_conv_kernel_size": ("linear_conv_kernel_dim", 4, MAX_CONV_WIDTH),
}
_EXPERT_KEYS = {
    *("num_shared_experts", "first_k_dense_replace", "moe_layer_freq", "moe_router_activation_func"),
    *("moe_renormalize", "routed_scaling_factor", "num_expert_group", "topk_group", "output_router_logits"),
}
# Their defaults leave out something that only Kimi-K3 has, or that only our training adds.
_OPTIONS = {
    *("mla_use_output_gate", "latent_moe_use_norm", "num_nextn_predict_layers", "logit_scale"),
    *("router_aux_loss_coef", "router_bias_update_rate"),
}


class LinearAttention(TypedDict, total=False):
    kda_layers: list[int]
    full_attn_layers: list[int]
    num_heads: int
    head_dim: int
    short_conv_kernel_size: int
    use_full_rank_gate: bool
    gate_lower_bound: float | None


class HybridKimiLinearConfig(HybridConfig):
    """The layer lists in `linear_attn_config` count from 1; every other key counts layers from 0."""

    model_type = "kimi_linear"
    spellings = {
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "num_experts_per_token",
        "n_shared_experts": "num_shared_experts",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "scoring_func": "moe_router_activation_func",
        "model_max_length": "max_position_embeddings",
    }

    vocab_size: int = 163840
    intermediate_size: int = 11008
    hidden_act: str = "silu"
    activation_situ_beta: float | None = None
    activation_situ_linear_beta: float | None = None
    rms_norm_eps: float = 1e-6
    linear_attn_config: LinearAttention | None = None
    num_attention_heads: int = 32
    q_lora_rank: int | None = None
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    mla_use_nope: bool = True
    mla_use_output_gate: bool = False
    num_experts: int | None = None
    num_experts_per_token: int | None = None
    moe_intermediate_size: int | None = None
    num_shared_experts: int | None = 0
    first_k_dense_replace: int = 0
    moe_layer_freq: int = 1
    moe_router_activation_func: str = "sigmoid"
    moe_renormalize: bool = True
    routed_scaling_factor: float = 1.0
    num_expert_group: int = 1
    topk_group: int = 1
    routed_expert_hidden_size: int | None = None
    latent_moe_use_norm: bool = False
    attn_res_block_size: int | None = None
    num_nextn_predict_layers: int = 0
    logit_scale: float = 1.0
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.0
    router_bias_update_rate: float = 0.0

    def complete(self) -> None:
        if self.logit_scale is None:
            self.logit_scale = 1.0

    def kda_size(self, key: str) -> int:
        other, default, _ = _KDA_SIZES[key]
        return (self.linear_attn_config or {}).get(key, getattr(self, other, default))  # type: ignore[return-value]

    def is_kda(self, layer: int) -> bool:
        if self.linear_attn_config is not None:
            return layer + 1 in self.linear_attn_config["kda_layers"]
        kinds = vars(self).get("layer_types")
        return kinds is not None and kinds[layer] == "linear_attention"

    def has_experts(self, layer: int) -> bool:
        if (kinds := getattr(self, "mlp_layer_types", None)) is not None:
            return kinds[layer] == "sparse"
        return self.num_experts is not None and layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0

    def standard_layer_types(self) -> list[str]:
        return ["linear_attention" if self.is_kda(i) else "full_attention" for i in range(self.num_hidden_layers)]

    def unused_keys(self) -> set[str]:
        if not any(map(self.has_experts, range(self.num_hidden_layers))):
            return _OPTIONS | _EXPERT_KEYS
        listed = getattr(self, "mlp_layer_types", None) is not None
        return _OPTIONS | ({"first_k_dense_replace", "moe_layer_freq"} if listed else set())

    def unused_parts(self) -> list[str]:
        """Layers for drafting follow the last one."""
        return [f"layers.{self.num_hidden_layers + index}" for index in range(self.num_nextn_predict_layers or 0)]

    def undeclare_unused(self) -> None:
        self.num_nextn_predict_layers = 0

    def fixed_keys(self) -> dict[str, object]:
        off = {"dsa_config": None, "sliding_window": None, "attention_bias": False, "mlp_bias": False}
        fixed = {**super().fixed_keys(), **off, "num_key_value_heads": self.num_attention_heads}
        grouping = {"use_grouped_topk": True} if self.num_expert_group != self.topk_group else {}
        return {**fixed, **grouping, "topk_method": "noaux_tc"}

    def check(self) -> None:
        super().check()
        self._check_layout()
        self.check_layer_types()
        for key, (_, _, limit) in _KDA_SIZES.items():
            self.need_size(limit, f"linear_attn_config.{key}", self.kda_size(key))
        self.need_sizes(MAX_WIDTH, "intermediate_size", "kv_lora_rank")
        self.need_sizes(MAX_WIDTH, "q_lora_rank", "routed_expert_hidden_size", optional=True)
        self.need_sizes(MAX_HEADS, "num_attention_heads")
        self.need_sizes(MAX_STATE, "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        self.need_sizes(MAX_LAYERS, "attn_res_block_size", optional=True)
        self.need_size(MAX_LAYERS, "num_nextn_predict_layers", self.num_nextn_predict_layers or 0, least=0)
        self.need(self.mla_use_nope, "mla_use_nope", "true: no published model rotates its keys")
        self.need_positive("rms_norm_eps", "logit_scale")
        self.need_activations("hidden_act", also=("situ",))
        self.need_positive(*filter(vars(self).get, ("activation_situ_beta", "activation_situ_linear_beta")))
        if any(map(self.has_experts, range(self.num_hidden_layers))):
            self.need_routing("num_experts", "num_experts_per_token", "num_expert_group", "topk_group")
            self.need_sizes(MAX_WIDTH, "moe_intermediate_size")
            self.need_size(MAX_CONV_WIDTH, "num_shared_experts", self.num_shared_experts or 0, least=0)
            known = self.moe_router_activation_func in ("sigmoid", "softmax")
            self.need(known, "moe_router_activation_func", "sigmoid or softmax")

    def _check_layout(self) -> None:
        count, lists = self.num_hidden_layers, self.linear_attn_config
        self.need_sizes(MAX_LAYERS, "moe_layer_freq")
        self.need_size(MAX_LAYERS, "first_k_dense_replace", self.first_k_dense_replace, least=0)
        for key, known in (
            ("layer_types", ("linear_attention", "full_attention")),
            ("mlp_layer_types", ("dense", "sparse")),
        ):
            if (kinds := vars(self).get(key)) is not None:
                fits = isinstance(kinds, list) and len(kinds) == count and all(kind in known for kind in kinds)
                self.need(fits, key, f"{' or '.join(known)} for each of the {count} layers", kinds)
        if lists is None:
            return
        self.need(isinstance(lists, dict), "linear_attn_config", "a mapping or null")
        unknown = {f"linear_attn_config.{k}": v for k, v in lists.items() if k not in LinearAttention.__annotations__}
        self.need_fixed(unknown, dict.fromkeys(unknown))
        for key in ("kda_layers", "full_attn_layers"):
            layers = lists.get(key)
            fits = isinstance(layers, list) and all(type(layer) is int and 1 <= layer <= count for layer in layers)
            self.need(fits, f"linear_attn_config.{key}", f"a list of layers, counted from 1 to {count}", layers)
        kda, full = set(lists["kda_layers"]), set(lists["full_attn_layers"])
        key, absent = "linear_attn_config.kda_layers", sorted(set(range(1, count + 1)) - kda - full)
        self.need(not kda & full, key, f"without {sorted(kda & full)}, which `full_attn_layers` has", sorted(kda))
        self.need(
            not absent, key, f"with `full_attn_layers` all {count} layers, but {absent[:8]} are in neither", sorted(kda)
        )
        bound = lists.get("gate_lower_bound")
        negative = bound is None or (type(bound) in (int, float) and bound < 0)
        self.need(negative, "linear_attn_config.gate_lower_bound", "below 0, or null", bound)


# The Auto classes look a config up by its class's name. For this one they would import transformers' own model
# before ours, and with it fla, which is slow to import and warns where there is no GPU.
KimiLinearConfig = HybridKimiLinearConfig


class KimiK3Config(NestedConfig, KimiLinearConfig):
    model_type = "kimi_k3"
    text_type = KimiLinearConfig.model_type
    towers = ("vision_tower", "mm_projector")
