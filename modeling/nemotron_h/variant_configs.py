"""The configs of Puzzle, whose layers each have their own sizes, and of the multimodal models around a Nemotron-H."""

import copy

from ..core.nested_config import NestedConfig
from .configuration_nemotron_h import KEYS_OF, LETTERS, NemotronHConfig

_LAYOUTS = {"block_configs": "layers_block_type", "mtp_block_configs": "mtp_layers_block_type"}
# No tensor's shape shows a wrong top-k, so none of these may fall back on its default.
_EXPERT_SIZES = ("n_routed_experts", "moe_intermediate_size", "num_experts_per_tok")
_PER_LAYER = {
    *(KEYS_OF["M"] | KEYS_OF["-"] | KEYS_OF["E"]) - {"output_router_logits"},
    *("moe_latent_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
}


class NemotronHPuzzleConfig(NemotronHConfig):
    """`block_configs` has an entry for each layer: its `block_type`, and values that replace the top level's.

    `mtp_block_configs` does the same for the drafting head.
    """

    model_type = "nemotron_h_puzzle"

    block_configs: list[dict[str, object]] | None = None
    mtp_block_configs: list[dict[str, object]] | None = None

    def __init__(self, **keys: object) -> None:
        for key, layout in _LAYOUTS.items():
            blocks, pattern = keys.get(key), key.replace("block_configs", "hybrid_override_pattern")
            if isinstance(blocks, list) and keys.get(layout) is None and keys.get(pattern) is None:
                keys[layout] = [block["block_type"] for block in self._checked_blocks(key, blocks)]
        super().__init__(**keys)

    def get_nemotron_h_config_for_layer(self, index: int) -> NemotronHConfig:
        return self._with_block(self.block_configs, index)

    def head_layer_config(self, index: int) -> NemotronHConfig:
        return self._with_block(self.mtp_block_configs, index)

    def _with_block(self, blocks: list[dict[str, object]] | None, index: int) -> NemotronHConfig:
        if not blocks:
            return self
        layer = copy.copy(self)
        layer.__dict__.update(self._own_values(blocks[index]))
        return layer

    def _own_values(self, block: dict[str, object]) -> dict[str, object]:
        given = (key for key, value in block.items() if key != "block_type" and value is not None)
        return {self.spellings.get(key, key): block[key] for key in given}

    def unused_keys(self) -> set[str]:
        return super().unused_keys() | (set(_EXPERT_SIZES) if self.block_configs else set())

    def undeclare_unused(self) -> None:
        if self.mtp_block_configs and not self.mtp_loss_coef:
            self.mtp_block_configs = []
        super().undeclare_unused()

    def fixed_keys(self) -> dict[str, object]:
        return {key: value for key, value in super().fixed_keys().items() if key not in _LAYOUTS}

    def check_layers(self) -> None:
        if self.block_configs is None:
            return super().check_layers()
        self._check_blocks("block_configs", self.pattern, 1)

    def check_head_layers(self) -> None:
        if self.mtp_block_configs:
            return self._check_blocks("mtp_block_configs", self.head_pattern, self.num_nextn_predict_layers)
        if self.block_configs and "E" in self.head_pattern:
            self._need_expert_sizes("mtp_block_configs", {})
        super().check_head_layers()

    def _checked_blocks(self, key: str, blocks: object) -> list[dict[str, object]]:
        kinds = [block.get("block_type") if isinstance(block, dict) else None for block in blocks or ()]  # type: ignore[attr-defined]
        wanted = f"a list with a `block_type` in each entry: {', '.join(LETTERS)}"
        self.need(all(isinstance(kind, str) and kind in LETTERS for kind in kinds), key, wanted, blocks)
        return blocks  # type: ignore[return-value]

    def _check_blocks(self, key: str, pattern: str, repeats: int) -> None:
        self.need(isinstance(getattr(self, key), list), key, "a list")
        blocks = self._checked_blocks(key, getattr(self, key))
        letters = "".join(LETTERS[str(block["block_type"])] for block in blocks)
        self.need(letters in (pattern, pattern * repeats), key, f"an entry for each layer of {pattern}", letters)
        for index, letter in enumerate(pattern):
            own, place = self._own_values(blocks[index]), f"{key}[{index}]"
            for name in own.keys() - _PER_LAYER:
                same = own[name] == getattr(self, name, None)
                self.need(same, f"{place}.{name}", "left out, since no layer can have its own", own[name])
            if letter == "E":
                self._need_expert_sizes(place, own)
            try:
                self._with_block(blocks, index).check_sizes(letter, [index] if letter == "-" else [])
            except ValueError as error:
                raise ValueError(f"{error} That is the value for `{place}`.") from None

    def _need_expert_sizes(self, place: str, own: dict[str, object]) -> None:
        for name in _EXPERT_SIZES:
            self.need(name in own or name in self._given, f"{place}.{name}", "given there or at the top level", None)


class HybridNemotronHOmniConfig(NestedConfig, NemotronHPuzzleConfig):
    """Bolt and Super-VL. The text model is a Puzzle or a plain Nemotron-H."""

    model_type = "nemotron_h_omni"
    text_keys = ("llm_config", "text_config")
    text_type = NemotronHConfig.model_type
    on_top = (*NestedConfig.on_top, "quantization_config")
    towers = (
        *("vision_model", "mlp1", "vision_projector", "sound_encoder", "sound_projection"),
        *("multi_modal_projector", "vision_final_layernorm", "audio_tower", "embed_audio"),  # transformers' names
    )

    def __init__(self, **keys: object) -> None:
        super().__init__(**keys)
        inner, known = self._nesting["inner"], (NemotronHConfig.model_type, NemotronHPuzzleConfig.model_type)
        text_type = inner.setdefault("model_type", known[bool(self.block_configs)])
        self.need(text_type in known, f"{self._nesting['key']}.model_type", " or ".join(known), text_type)

    def end_tokens(self, given: int | list[int] | None) -> int | list[int] | None:
        """Bolt's text config lacks the token that ends a turn, and one export's generation config lacks the other."""
        outer: int | list[int] | None = self.outer_keys().get("eos_token_id")  # type: ignore[assignment]
        named = (given, self.eos_token_id, outer)
        lists = (ends if isinstance(ends, list | tuple) else [ends] for ends in named if ends is not None)
        return list(dict.fromkeys(token for ends in lists for token in ends)) or None


class NemotronHNanoOmniConfig(HybridNemotronHOmniConfig):
    model_type = "NemotronH_Nano_Omni_Reasoning_V3"


class NemotronHNanoVLConfig(HybridNemotronHOmniConfig):
    model_type = "NemotronH_Nano_VL_V2"


NemotronHOmniConfig = HybridNemotronHOmniConfig
