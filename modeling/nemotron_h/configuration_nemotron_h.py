"""Nemotron-H's config, in every published spelling."""

import copy
import math
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from ..core.config import MAX_CONV_WIDTH, MAX_HEADS, MAX_LAYERS, MAX_STATE, MAX_WIDTH, HybridConfig

Spelling = TypeVar("Spelling")
Other = TypeVar("Other")
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_PATTERN_OF_8B = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
_KINDS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
KEYS_OF = {
    "M": {"mamba_hidden_act", "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"},
    "-": {"intermediate_size"},
    "E": {
        *("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "moe_shared_expert_intermediate_size"),
        *("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", "output_router_logits"),
    },
}


def _as_letters(kinds: list[str]) -> str:
    return "".join(LETTERS[kind] for kind in kinds)


def _as_kinds(letters: str) -> list[str]:
    return [_KINDS[letter] for letter in letters]


class _Layout(Generic[Spelling, Other]):
    """One of a layout's two spellings. It can be read whichever the file has, and a save has only the file's."""

    def __init__(self, other: str, convert: Callable[[Other], Spelling]) -> None:
        self.other, self.convert = other, convert

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, config: object, owner: type | None = None) -> Spelling | None:
        keys = {} if config is None else vars(config)
        if keys.get(self.name) is None and keys.get(self.other) is not None:
            return self.convert(keys[self.other])
        return keys.get(self.name)

    def __set__(self, config: object, layout: Spelling | None) -> None:
        if layout is not None:
            config.__dict__.pop(self.other, None)
        vars(config)[self.name] = layout


class NemotronHConfig(HybridConfig):
    """A layer is one of Mamba-2 (M), attention (*), an MLP (-) and experts (E)."""

    model_type = "nemotron_h"
    spellings = {
        "attention_head_dim": "head_dim",
        "rms_norm_eps": "layer_norm_epsilon",
        "norm_eps": "layer_norm_epsilon",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_min": "time_step_min",
        "mamba_dt_max": "time_step_max",
        "mamba_dt_limit": "time_step_limit",
        "mamba_dt_init_floor": "time_step_floor",
        "mamba_conv_bias": "use_conv_bias",
        "num_local_experts": "n_routed_experts",
    }
    hybrid_override_pattern = _Layout("layers_block_type", _as_letters)
    layers_block_type = _Layout("hybrid_override_pattern", _as_kinds)
    mtp_hybrid_override_pattern = _Layout("mtp_layers_block_type", _as_letters)
    mtp_layers_block_type = _Layout("mtp_hybrid_override_pattern", _as_kinds)

    vocab_size: int = 131072
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    intermediate_size: int | list[int] = 21504
    mlp_hidden_act: str = "relu2"
    mamba_hidden_act: str = "silu"
    mamba_num_heads: int = 128
    mamba_head_dim: int = 64
    n_groups: int = 8
    ssm_state_size: int = 128
    conv_kernel: int = 4
    time_step_limit: list[float] | None = None
    time_step_min: float = 0.001
    time_step_max: float = 0.1
    time_step_floor: float = 0.0001
    use_conv_bias: bool = True
    use_bias: bool = False
    mlp_bias: bool = False
    attention_bias: bool = False
    attention_dropout: float = 0.0
    layer_norm_epsilon: float = 1e-5
    residual_in_fp32: bool = False
    rescale_prenorm_residual: bool = True
    n_routed_experts: int = 8
    num_experts_per_tok: int = 2
    moe_intermediate_size: int = 7688
    moe_shared_expert_intermediate_size: int = 7688
    moe_latent_size: int | None = None
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.0
    router_bias_update_rate: float = 0.0
    num_nextn_predict_layers: int = 0
    mtp_loss_coef: float = 0.0

    def __init__(self, **keys: object) -> None:
        layouts = [name for name, member in vars(NemotronHConfig).items() if isinstance(member, _Layout)]
        self.__dict__.update({name: copy.copy(keys[name]) for name in layouts if name in keys})
        if keys.get("hybrid_override_pattern") is None and keys.get("layers_block_type") is None:
            if keys.get("layer_types") is None:
                self.hybrid_override_pattern = _PATTERN_OF_8B
            else:  # transformers' own class has this third name
                self.__dict__["layers_block_type"] = keys.pop("layer_types")
        super().__init__(**keys)

    def complete(self) -> None:
        layout = vars(self).get("hybrid_override_pattern") or vars(self).get("layers_block_type")
        uncounted = "num_hidden_layers" not in self._given or self.num_hidden_layers is None
        if uncounted and isinstance(layout, str | list):
            self.num_hidden_layers = len(layout)
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.head_dim is None:
            self.head_dim = 128

    def unused_keys(self) -> set[str]:
        absent = (keys for letter, keys in KEYS_OF.items() if letter not in self.pattern + self.head_pattern)
        optional = {"router_aux_loss_coef", "router_bias_update_rate", "num_nextn_predict_layers", "mtp_loss_coef"}
        return optional.union(*absent)

    def unused_parts(self) -> list[str]:
        return ["mtp"] if self.head_pattern and not self.mtp_loss_coef else []

    def undeclare_unused(self) -> None:
        if not self.mtp_loss_coef:
            self.num_nextn_predict_layers = 0
            for key in ("mtp_hybrid_override_pattern", "mtp_layers_block_type"):
                self.__dict__.pop(key, None)

    def to_diff_dict(self) -> dict[str, object]:
        """What a save writes. With `mtp_loss_coef`, everyone who loads the result would get the head in memory."""
        return {key: value for key, value in super().to_diff_dict().items() if key != "mtp_loss_coef"}

    def fixed_keys(self) -> dict[str, object]:
        shared = {"n_shared_experts": 1, "scoring_func": "sigmoid"} if "E" in self.pattern else {}
        biases = {} if self.use_bias else {"mamba_proj_bias": False}
        off = {"sliding_window": None, "mtp_block_configs": None, "use_qk_norm": False}
        return {**super().fixed_keys(), **off, **shared, **biases}

    @property
    def pattern(self) -> str:
        return self.hybrid_override_pattern or ""

    @property
    def head_pattern(self) -> str:
        """The drafting head's layers, if there is one. An unknown kind of layer is a question mark.

        `num_nextn_predict_layers` may count how often training applied the one head, and the layout may repeat so.
        """
        letters, kinds = map(vars(self).get, ("mtp_hybrid_override_pattern", "mtp_layers_block_type"))
        count = self.num_nextn_predict_layers
        if not count or (kinds == [] and not letters):
            return ""
        pattern = str(letters or "".join(LETTERS.get(str(kind), "?") for kind in kinds or ()) or "*E")
        first = pattern[: len(pattern) // count]
        return first if first * count == pattern else pattern

    def get_nemotron_h_config_for_layer(self, index: int) -> "NemotronHConfig":
        """The config that holds a layer's sizes. vLLM asks a Puzzle's config for it by this name."""
        return self

    def head_layer_config(self, index: int) -> "NemotronHConfig":
        return self

    @property
    def dt_limit(self) -> tuple[float, float]:
        """One published file says 1e308 for "no limit", which float32 cannot hold."""
        low, high = (float(x["__float__"] if isinstance(x, dict) else x) for x in self.time_step_limit or (0, math.inf))
        return low, high if high < torch.finfo(torch.float32).max else math.inf

    def mlp_width(self, layer: int) -> int:
        """A list holds one width, one for each MLP layer, or one for each layer."""
        widths = self.intermediate_size
        if isinstance(widths, int):
            return widths
        if len(widths) == self.pattern.count("-"):
            return widths[self.pattern[:layer].count("-")]
        return widths[0 if len(widths) == 1 else layer]

    def standard_layer_types(self) -> list[str]:
        """transformers has one name for a layer that keeps no state, "moe", so MLP layers take it too."""
        return [{"M": "linear_attention", "*": "full_attention"}.get(letter, "moe") for letter in self.pattern]

    def check(self) -> None:
        self._check_layout()
        self.need_size(MAX_LAYERS, "num_nextn_predict_layers", self.num_nextn_predict_layers or 0, least=0)
        super().check()
        self.need_positive("layer_norm_epsilon", "time_step_min", "time_step_max")
        try:
            low, high = self.dt_limit
        except (TypeError, ValueError, KeyError):
            low = high = math.nan
        self.need(0 <= low <= high, "time_step_limit", "a lower and an upper bound, such as [0.0, Infinity]")
        self.check_layers()
        self.check_layer_types()

    def check_layers(self) -> None:
        self.check_sizes(self.pattern, [layer for layer, letter in enumerate(self.pattern) if letter == "-"])

    def check_head(self) -> None:
        """Only when the head is built, so that a model opens whatever head it has."""
        self.need(bool(self.num_nextn_predict_layers), "num_nextn_predict_layers", "1 or more for a drafting head")
        known = set(self.head_pattern) <= set("*E") and 0 < len(self.head_pattern) <= MAX_LAYERS
        self.need(known, "mtp_hybrid_override_pattern", "made of * and E", self.head_pattern)
        self.check_head_layers()

    def check_head_layers(self) -> None:
        self.check_sizes(self.head_pattern, [])

    def check_sizes(self, letters: str, mlps: list[int]) -> None:
        """Checks the keys that layers of these kinds read. `mlps` are the indices of the MLPs among them."""
        self.need_sizes(MAX_HEADS, "num_attention_heads", "num_key_value_heads", "mamba_num_heads", "n_groups")
        self.need_sizes(MAX_STATE, "head_dim", "mamba_head_dim", "ssm_state_size")
        self.need_sizes(MAX_CONV_WIDTH, "conv_kernel")
        self.need_divisor("num_key_value_heads", "num_attention_heads")
        self.need_divisor("n_groups", "mamba_num_heads")
        self.need_activations("mlp_hidden_act", "mamba_hidden_act")
        if mlps and not isinstance(self.intermediate_size, int):
            count = self.pattern.count("-")
            fits = isinstance(self.intermediate_size, list) and len(self.intermediate_size) in (
                1,
                count,
                len(self.pattern),
            )
            self.need(fits, "intermediate_size", f"a number, or a list with one for each of the {count} MLP layers")
        for layer in mlps:
            self.need_size(MAX_WIDTH, "intermediate_size", self.mlp_width(layer))
        if "E" in letters:
            self.need_routing("n_routed_experts", "num_experts_per_tok", "n_group", "topk_group")
            self.need_sizes(MAX_WIDTH, "moe_intermediate_size", "moe_shared_expert_intermediate_size")
            self.need_sizes(MAX_WIDTH, "moe_latent_size", optional=True)

    def _check_layout(self) -> None:
        letters, kinds = map(vars(self).get, ("hybrid_override_pattern", "layers_block_type"))
        if kinds is not None:
            known = isinstance(kinds, list) and all(isinstance(kind, str) and kind in LETTERS for kind in kinds)
            self.need(known, "layers_block_type", f"a list of {', '.join(LETTERS)}")
            same = letters is None or letters == _as_letters(kinds)
            self.need(same, "hybrid_override_pattern", "the layers of `layers_block_type`, or one of them left out")
        if letters is not None:
            self.need(isinstance(letters, str), "hybrid_override_pattern", "a string")
            strange = "".join(sorted(set(letters) - set("M*-E")))
            self.need(not strange, "hybrid_override_pattern", f"made of M, *, - and E, without {strange!r}")
        key = "layers_block_type" if letters is None else "hybrid_override_pattern"
        self.need(0 < len(self.pattern) <= MAX_LAYERS, key, f"1 to {MAX_LAYERS} layers long")
        self.need(
            self.num_hidden_layers == len(self.pattern), "num_hidden_layers", f"{len(self.pattern)}, as in `{key}`"
        )
