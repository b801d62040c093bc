"""PLaMo 2's config."""

import re

from ..core.config import (
    MAX_CONV_WIDTH,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_STATE,
    MAX_WIDTH,
    MAX_WINDOW,
    HybridConfig,
    rotary_options,
)

# Keys of the publisher's class that switch on other models than the published text ones.
_MUST_BE_OFF = (
    *("eval_attention_n_bit", "eval_mlp_n_bit", "image_token_id", "image_feature_size"),
    *("n_expert", "k_expert", "sparse_step", "use_predefined_initial_state"),
)


class Plamo2Config(HybridConfig):
    """One layer in `mamba_step` is attention, with a window unless `full_attention_idx` names it."""

    model_type = "plamo2"
    spellings = {"sliding_window": "attention_window_size"}

    intermediate_size: int = 13312
    num_attention_heads: int = 32
    num_key_value_heads: int = 4
    hidden_size_per_head: int = 128
    attention_window_size: int = 2048
    full_attention_idx: list[int] | None = None
    rope_theta: float = 10000
    rope_local_theta: float = 10000
    mamba_num_heads: int = 64
    mamba_d_state: int = 64
    mamba_d_conv: int = 4
    mamba_step: int = 2
    mamba_enabled: bool = True
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None

    def complete(self) -> None:
        respelled = getattr(self, "rope_parameters", None)  # where transformers 5 moves it in the publisher's class
        if "rope_theta" not in self._given and isinstance(respelled, dict):
            self.rope_theta = respelled.get("rope_theta", self.rope_theta)
        if names := vars(self).get("architectures"):  # tools look them up, and the first PLaMo has the older one too
            self.architectures = [re.sub(r"^(Plamo|PLaMo2)(?=For|Model)", "Plamo2", name) for name in names]

    def to_dict(self) -> dict[str, object]:
        """Other engines read the window under one name, and the publisher's code under the other."""
        window = dict.fromkeys(("attention_window_size", "sliding_window"), self.attention_window_size)
        return {**super().to_dict(), **window}

    def unused_keys(self) -> set[str]:
        return set() if self.mamba_enabled else {"mamba_num_heads", "mamba_d_state", "mamba_d_conv", "mamba_step"}

    def fixed_keys(self) -> dict[str, object]:
        biases = dict.fromkeys(("attention_bias", "mlp_bias", "mamba_conv_bias", "mamba_proj_bias"), False)
        plain = {"hidden_act": "silu", "partial_rotary_factor": 1.0}
        return {**super().fixed_keys(), **dict.fromkeys(_MUST_BE_OFF), **biases, **plain}

    def check_positions(self) -> None:
        for key in ("rope_scaling", "rope_parameters"):
            settings = vars(self).get(key)
            self.need(not rotary_options(settings), key, "null or left out: only plain RoPE is implemented", settings)
            base = (settings or {}).get("rope_theta", self.rope_theta)
            self.need(base == self.rope_theta, f"{key}.rope_theta", f"as `rope_theta` ({self.rope_theta})", base)

    def is_attention(self, layer: int) -> bool:
        if not self.mamba_enabled:
            return True
        if self.num_hidden_layers <= self.mamba_step // 2:
            return layer == self.num_hidden_layers - 1
        return layer % self.mamba_step == self.mamba_step // 2

    def window(self, layer: int) -> int | None:
        """The keys that a query sees: `attention_window_size` earlier ones, and itself."""
        return None if layer in (self.full_attention_idx or ()) else self.attention_window_size + 1

    def standard_layer_types(self) -> list[str]:
        attention = ["sliding_attention" if self.window(i) else "full_attention" for i in range(self.num_hidden_layers)]
        return [kind if self.is_attention(layer) else "linear_attention" for layer, kind in enumerate(attention)]

    def check(self) -> None:
        super().check()
        self.need_sizes(MAX_WIDTH, "intermediate_size")
        self.need_sizes(MAX_HEADS, "num_attention_heads", "num_key_value_heads", "mamba_num_heads")
        self.need_divisor("num_key_value_heads", "num_attention_heads")
        self.need_sizes(MAX_STATE, "hidden_size_per_head", "mamba_d_state")
        self.need(self.hidden_size_per_head % 2 == 0, "hidden_size_per_head", "even, as RoPE turns pairs")
        self.need_sizes(MAX_CONV_WIDTH, "mamba_d_conv")
        self.need_sizes(MAX_WINDOW - 1, "attention_window_size")
        if self.mamba_enabled:
            self.need_size(MAX_LAYERS, "mamba_step", self.mamba_step, least=2)
        full = self.full_attention_idx or []
        listed = isinstance(full, list) and all(type(i) is int and 0 <= i < self.num_hidden_layers for i in full)
        self.need(listed, "full_attention_idx", f"a list of layers from 0 to {self.num_hidden_layers - 1}")
        self.need_positive("rms_norm_eps", "rope_theta", "rope_local_theta")
        self.check_layer_types()
