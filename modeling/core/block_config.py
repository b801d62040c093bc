"""The config of a block drafter. Its publishers spell a key in several ways, at the top or in `dflash_config`."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from transformers import PreTrainedConfig, Qwen3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..ops.access import MAX_VERIFIED
from ..ops.rotary.entry import frequencies
from .config import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, MAX_WINDOW, HybridConfig, rotary_options

_DSPARK, _DFLASH = ("Qwen3DSparkModel", "DSparkDraftModel"), ("DFlashDraftModel",)
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ONE_HIGHER = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids")
_OPPOSITE = "dspark_bonus_anchor"
_SPELLINGS: dict[str, tuple[str, ...]] = {
    "target_layer_ids": _ONE_HIGHER,
    "mask_token_id": ("pard_token",),
    "sample_from_anchor": (_OPPOSITE,),
    "causal": ("is_causal", "dflash_query_causal"),
    "markov_rank": ("dspark_markov_rank",),
    **dict.fromkeys(("block_size", "use_swa", "swa_window_size", "attention_sink_bias", "dspark_draft_topk"), ()),
    **dict.fromkeys(("markov_head_type", "num_target_layers", "has_embed_tokens", "has_lm_head"), ()),
}
_CONFIDENCE = ("enable_confidence_head", "use_confidence_head", "confidence_head_with_markov")
_SWITCHES = ("sample_from_anchor", "causal", "use_swa", "attention_sink_bias", "has_embed_tokens", "has_lm_head")
_YARN = (
    *("rope_type", "type", "factor", "original_max_position_embeddings", "attention_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
)
_BLOCK = 8


def _translated(spelling: str, value: object) -> object:
    if spelling in _ONE_HIGHER and isinstance(value, list):
        return [layer - 1 if type(layer) is int else layer for layer in value]
    return not value if spelling == _OPPOSITE and isinstance(value, bool) else value


class BlockDrafterConfig(HybridConfig):
    """DSpark and DFlash, whose layers are Qwen3's.

    target_layer_ids: the layers of the target after which the drafter reads the residual stream.
    sample_from_anchor: each row of a block predicts the token after it, and not its own.
    has_embed_tokens, has_lm_head: without them the target's serve. If they are null, the checkpoint's tensors decide.
    """

    model_type = "qwen3"
    has_no_defaults_at_init = True

    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int = 128
    intermediate_size: int = 22016
    hidden_act: str = "silu"
    attention_bias: bool = False
    rms_norm_eps: float = 1e-6
    rope_theta: float | None = None
    max_position_embeddings: int = 32768
    sliding_window: int | None = None
    draft_vocab_size: int | None = None
    dflash_config: dict[str, object] | None = None
    target_layer_ids: list[int] = None  # type: ignore[assignment]
    num_target_layers: int | None = None
    mask_token_id: int = None  # type: ignore[assignment]
    block_size: int | None = None
    sample_from_anchor: bool | None = None
    causal: bool | None = None
    use_swa: bool | None = None
    swa_window_size: int | None = None
    attention_sink_bias: bool | None = None
    markov_rank: int | None = None
    markov_head_type: str | None = None
    dspark_draft_topk: int | None = None
    has_embed_tokens: bool | None = None
    has_lm_head: bool | None = None

    def __init__(self, **keys: object) -> None:
        # The base class checks a config before it has the keys that are not declared.
        others = ("architectures", "layer_types", "rope_parameters", *self.fixed_keys())
        early = (*others, *(name for names in _SPELLINGS.values() for name in names))
        self.__dict__.update({name: keys[name] for name in early if keys.get(name) is not None})
        super().__init__(**keys)
        self.architectures = keys.get("architectures")  # type: ignore[assignment]

    def _stated(self, key: str) -> Iterator[tuple[str, object, object]]:
        """Yields each place that states a key, the value there, and what that means for the key."""
        nested = self.dflash_config if isinstance(self.dflash_config, dict) else {}
        for name in (key, *_SPELLINGS[key]):
            for prefix, keys in (("", vars(self)), ("dflash_config.", nested)):
                if (value := keys.get(name)) is not None:
                    yield prefix + name, value, _translated(name, value)

    def complete(self) -> None:
        for key in _SPELLINGS:
            self.__dict__[key] = next((meaning for _, _, meaning in self._stated(key)), None)
        if self.sample_from_anchor is None:
            names = vars(self).get("architectures")
            self.sample_from_anchor = (
                names[0] in _DSPARK if isinstance(names, list) and names else bool(self.markov_rank)
            )

    @property
    def most_drafts(self) -> int:
        """The drafts of the block that it was trained on."""
        return min((self.block_size or _BLOCK) - (not self.sample_from_anchor), MAX_VERIFIED - 1)

    def standard_layer_types(self) -> list[str]:
        given = vars(self).get("layer_types") or [_FULL] * self.num_hidden_layers
        return [_SLIDING] * self.num_hidden_layers if self.use_swa and _SLIDING not in given else given

    def window(self, layer: int) -> int | None:
        return self.swa_window_size or self.sliding_window if self.layer_types[layer] == _SLIDING else None

    def is_causal_in(self, layer: int) -> bool:
        return self.layer_types[layer] == _SLIDING if self.causal is None else self.causal

    def _rope(self) -> tuple[str, dict[str, object]]:
        """Returns the key that holds the rotation's settings, and those settings with their base."""
        key = "rope_scaling" if vars(self).get("rope_scaling") else "rope_parameters"
        settings = vars(self).get(key) or {}
        self.need(isinstance(settings, dict), key, "a mapping or null", settings)
        return key, {"rope_theta": self.rope_theta or 10000.0, **settings}

    def rotation(self) -> tuple[Tensor, float]:
        """Returns the rotary frequencies, and the factor on both cosine and sine."""
        settings, cpu = self._rope()[1], torch.device("cpu")
        if not rotary_options(settings):
            return frequencies(float(settings["rope_theta"]), self.head_dim, cpu), 1.0  # type: ignore[arg-type]
        longest = self.max_position_embeddings
        settings = {"original_max_position_embeddings": longest, **settings, "rope_type": "yarn"}
        longest = int(settings["factor"] * settings["original_max_position_embeddings"])  # type: ignore[operator]
        with cpu:
            plain = Qwen3Config(head_dim=self.head_dim, max_position_embeddings=longest, rope_parameters=settings)
            return ROPE_INIT_FUNCTIONS["yarn"](plain)

    def unused_parts(self) -> list[str]:
        return ["confidence_head"]

    def fixed_keys(self) -> dict[str, object]:
        others = (
            "transformer_layer_config",
            "kv_lora_rank",
            "num_experts",
            "use_sliding_window",
            "tie_word_embeddings",
        )
        fixed = {key: value for key, value in super().fixed_keys().items() if key != "is_causal"}
        return {**fixed, **dict.fromkeys(others), "dspark_fixup_head_type": "markov", "partial_rotary_factor": 1}

    def check(self) -> None:
        names, known = vars(self).get("architectures") or [], (*_DSPARK, *_DFLASH, "BlockDrafter")
        wanted = f"one of {', '.join(known[:-1])}: no other kind of block drafter is implemented"
        self.need(isinstance(names, list) and all(name in known for name in names), "architectures", wanted, names)
        super().check()
        self._check_spellings()
        self.need_fixed(vars(self), {"markov_head_type": "vanilla"})
        self.need_sizes(MAX_HEADS, "num_attention_heads", "head_dim")
        self.need_sizes(MAX_WIDTH, "intermediate_size")
        self.need_sizes(MAX_WINDOW, "max_position_embeddings")
        self.need_sizes(MAX_WINDOW, "sliding_window", "swa_window_size", optional=True)
        self.need_sizes(self.vocab_size, "draft_vocab_size", optional=True)
        self.need_sizes(self.draft_vocab_size or self.vocab_size, "dspark_draft_topk", optional=True)
        self.need_size(MAX_WIDTH, "markov_rank", self.markov_rank or 0, least=0)
        self.need_size(MAX_WINDOW, "block_size", _BLOCK if self.block_size is None else self.block_size, least=2)
        self.need(self.head_dim % 2 == 0, "head_dim", "even")
        if self.num_key_value_heads is not None:
            self.need_sizes(MAX_HEADS, "num_key_value_heads")
            self.need_divisor("num_key_value_heads", "num_attention_heads")
        self.need_activations("hidden_act")
        self._check_layers()
        self.need_size(self.vocab_size - 1, "mask_token_id", self.mask_token_id, least=0)
        whole = self.draft_vocab_size in (None, self.vocab_size)
        self.need(whole or self.has_lm_head is not False, "draft_vocab_size", "null without an `lm_head` of its own")

    def _check_spellings(self) -> None:
        self.need(isinstance(self.dflash_config, dict | None), "dflash_config", "a mapping or null")
        known = {*_SPELLINGS, *_CONFIDENCE, *(name for names in _SPELLINGS.values() for name in names)}
        nested = {
            f"dflash_config.{key}": value for key, value in (self.dflash_config or {}).items() if key not in known
        }
        self.need_fixed(nested, dict.fromkeys(nested))
        for key in _SPELLINGS:
            for (first, stated, meaning), (name, value, other) in pairwise(self._stated(key)):
                self.need(other == meaning, name, f"in agreement with `{first}` ({stated!r})", value)
        for key in _SWITCHES:
            self.need(getattr(self, key) in (True, False, None), key, "true or false, without quotes")

    def _check_layers(self) -> None:
        kinds, layers = vars(self).get("layer_types"), self.num_hidden_layers
        fits = isinstance(kinds, list) and len(kinds) == layers and all(kind in (_SLIDING, _FULL) for kind in kinds)
        self.need(kinds is None or fits, "layer_types", f"{_SLIDING} or {_FULL} for each of {layers} layers", kinds)
        windowed = _SLIDING not in self.layer_types or bool(self.swa_window_size or self.sliding_window)
        self.need(windowed, "swa_window_size", "a whole number, since a layer has a window")
        ids = self.target_layer_ids
        whole = isinstance(ids, list) and bool(ids) and all(type(i) is int and 0 <= i < MAX_LAYERS for i in ids)
        self.need(
            whole and ids == sorted(set(ids)), "target_layer_ids", "a list of the target's layers in rising order"
        )
        for key, only in (("num_aux_layers", len(ids)), ("target_hidden_size", self.hidden_size)):
            self.need_fixed(vars(self), {key: only})

    def check_positions(self) -> None:
        key, settings = self._rope()
        if options := rotary_options(settings):
            assert isinstance(options, dict)
            is_yarn = options.get("rope_type", options.get("type")) == "yarn" and options.keys() <= set(_YARN)
            self.need(is_yarn and "factor" in options, key, "plain rotation, or YaRN with a `factor`", vars(self)[key])
        for name in ("rope_theta", "factor", "original_max_position_embeddings"):
            value = settings.get(name, 1)
            self.need(isinstance(value, int | float) and 0 < value < math.inf, name, "a number above 0", value)
        for name in ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
            value = settings.get(name) or 0
            self.need(isinstance(value, int | float) and 0 <= value < math.inf, name, "a number, not negative", value)
        value = settings.get("truncate")
        self.need(value in (True, False, None), "truncate", "true or false, without quotes", value)

    def check_target(self, target: PreTrainedConfig, layers: int) -> None:
        """Raises a ValueError unless the drafter can have been made for a model of this config and depth."""
        sizes = {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size, "num_target_layers": layers}
        misfits = {key: f"has {size}" for key, size in sizes.items() if getattr(self, key) not in (None, size)}
        if self.target_layer_ids[-1] >= layers:
            misfits["target_layer_ids"] = f"has only layers 0 to {layers - 1}"
        for key, has in misfits.items():
            raise ValueError(
                f"The block drafter's `{key}` is {getattr(self, key)}, but this {target.model_type} model {has}. Pass "
                "the drafter that was trained for this model."
            )
