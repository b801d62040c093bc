"""Phi-4-mini-flash's config."""

import math

from ..core.config import MAX_CONV_WIDTH, MAX_HEADS, MAX_STATE, MAX_WIDTH, MAX_WINDOW, HybridConfig
from ..ops.backends import say_once


def _numbers(value: object) -> set[object]:
    if isinstance(value, list):
        return set().union(*map(_numbers, value))
    return set() if value is None else {value if isinstance(value, int) else repr(value)}


class Phi4FlashConfig(HybridConfig):
    """Mamba and attention alternate up to the middle; after it, gated memory units and cross attention do."""

    model_type = "phi4flash"

    vocab_size: int = 51200
    hidden_size: int = 2560
    intermediate_size: int = 9216
    num_attention_heads: int = 40
    num_key_value_heads: int = 4
    sliding_window: int | None = 2047
    mb_per_layer: int = 2
    layer_norm_eps: float = 1e-5
    hidden_act: str = "silu"
    mamba_d_state: int = 16
    mamba_d_conv: int = 4
    mamba_expand: int = 2
    resid_pdrop: float = 0.0
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None

    def complete(self) -> None:
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        # The publisher's class saves a list with an entry for each layer, and nests it again on every load.
        if isinstance(self.sliding_window, list) and len(windows := _numbers(self.sliding_window)) <= 1:
            vars(self)["sliding_window"] = next(iter(windows), None)

    @property
    def middle(self) -> int:
        """The Mamba layer whose output the memory units read. The next layer's keys and values are shared."""
        return self.num_hidden_layers // 2

    def window(self, layer: int) -> int | None:
        return self.sliding_window if layer < self.middle else None

    def standard_layer_types(self) -> list[str]:
        attention = ["sliding_attention" if self.window(i) else "full_attention" for i in range(self.num_hidden_layers)]
        return [kind if layer % 2 else "linear_attention" for layer, kind in enumerate(attention)]

    def fixed_keys(self) -> dict[str, object]:
        biases = {"mamba_conv_bias": True, "attention_bias": True, "mamba_proj_bias": False, "mlp_bias": False}
        return {**super().fixed_keys(), **biases, "lm_head_bias": False}

    def check(self) -> None:
        super().check()
        self.need(self.num_hidden_layers % 4 == 0, "num_hidden_layers", "a multiple of 4")
        self.need(self.mb_per_layer == 2, "mb_per_layer", "2: Mamba and attention layers alternate")
        self.need_sizes(MAX_WIDTH, "intermediate_size")
        self.need_sizes(MAX_HEADS, "num_attention_heads", "num_key_value_heads")
        self.need(self.num_key_value_heads % 2 == 0, "num_key_value_heads", "even, as heads work in pairs")
        self.need_divisor("num_attention_heads", "hidden_size")
        self.need_divisor("num_key_value_heads", "num_attention_heads")
        self.need_sizes(MAX_WINDOW, "sliding_window", optional=True)
        self.need_sizes(MAX_CONV_WIDTH, "mamba_d_conv", "mamba_expand")
        self.need_sizes(MAX_STATE, "mamba_d_state")
        self.need_positive("layer_norm_eps")
        self.need_activations("hidden_act")
        self.check_layer_types()
        if vars(self).get("mamba_dt_rank") != "auto":
            self.need_fixed(vars(self), {"mamba_dt_rank": math.ceil(self.hidden_size / 16)})
        if vars(self).get("embd_pdrop"):
            say_once("`embd_pdrop` has no effect: as in the publisher's code, the embeddings have no dropout.")
