"""The config of a multimodal checkpoint, of which we build the text model alone."""

from collections.abc import Iterable
from typing import ClassVar

from .config import HybridConfig

Keys = dict[str, object]
_RUN_TIME = ("attn_implementation", "experts_implementation", "name_or_path", "num_labels", "output_attentions")
_TOWER_CONFIGS = ("vision_config", "sound_config", "audio_config")
_PLACEHOLDERS = {
    **dict.fromkeys(("img_context_token_id", "image_token_id", "media_placeholder_token_id"), "an image"),
    **dict.fromkeys(("video_context_token_id", "video_token_id"), "a video"),
    **dict.fromkeys(("sound_context_token_id", "audio_token_id"), "audio"),
}


class NestedConfig(HybridConfig):
    """Flat in memory. In the file the text model's keys stand under one of `text_keys`, beside the towers' configs.

    `_nesting` remembers the file's form: the text model's `key`, the `outer` keys, the `inner` ones that describe only
    the text model, and the text model's values of keys that are `different` on the two levels.
    """

    text_keys: ClassVar[tuple[str, ...]] = ("text_config",)
    text_type: ClassVar[str]
    towers: ClassVar[tuple[str, ...]]  # the modules that are no part of the text model
    # Keys that transformers itself reads or writes, and looks for at the top level.
    on_top: ClassVar[tuple[str, ...]] = (
        *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "id2label", "label2id"),
    )

    def __init__(self, **keys: object) -> None:
        key = next((key for key in self.text_keys if keys.get(key) is not None), None)
        nesting = keys.pop("_nesting", None) or {"key": self.text_keys[0], "outer": {}, "inner": {}, "different": {}}
        if key is None:
            text, outer = {name: value for name, value in keys.items() if name not in self.text_keys}, {}
            text.pop("model_type", None)
        else:
            text, outer = self._nested(key, keys.pop(key)), keys
            inner = {name: text.pop(name) for name in ("architectures", "model_type") if name in text}
            text.pop("auto_map", None)  # it names the publisher's files
            if "num_labels" in outer:
                text.pop("id2label", None)
            lifted = (*self.on_top, *_RUN_TIME, "quantization_config")
            text.update({name: outer.pop(name) for name in lifted if name in outer})
            text.update({name: outer[name] for name, _, _ in self._declared() if name in outer and name not in text})
            different = {name: text[name] for name in outer if name in text and text[name] != outer[name]}
            nesting = {"key": key, "outer": outer, "inner": inner, "different": different}
        super().__init__(**text)
        self.need_fixed(outer, self.fixed_keys())
        self._nesting: dict[str, Keys] = nesting  # type: ignore[assignment]

    def _nested(self, key: str, text: object) -> Keys:
        self.need(isinstance(text, dict), key, "a mapping", text)
        return dict(text)  # type: ignore[call-overload]

    def outer_keys(self) -> Keys:
        """The file's top level. A key that both levels have follows the text model's, once that has been changed."""
        outer, different = self._nesting["outer"], self._nesting["different"]
        own = {name: value for name, value in vars(self).items() if name in outer}
        return {**outer, **{name: value for name, value in own.items() if different.get(name, ...) != value}}

    def unused_parts(self) -> list[str]:
        return [*super().unused_parts(), *self.towers]

    def undeclare_unused(self) -> None:
        super().undeclare_unused()
        outer = {name: value for name, value in self._nesting["outer"].items() if name not in _TOWER_CONFIGS}
        self._nesting = {**self._nesting, "outer": outer}

    def placeholders(self) -> dict[int, str]:
        keys = {**self._nesting["outer"], **vars(self)}
        return {keys[key]: key for key in _PLACEHOLDERS if isinstance(keys.get(key), int)}

    def refuse_placeholders(self, ids: Iterable[int]) -> None:
        known = self.placeholders()
        for token in sorted(known.keys() & ids):
            raise ValueError(
                f"The input holds token {token}, the placeholder for {_PLACEHOLDERS[known[token]]} (`{known[token]}`). "
                f"hybridlm runs only the text model of a {self.model_type} checkpoint. Leave the media and their "
                "placeholders out, or use the publisher's code."
            )

    def to_diff_dict(self) -> Keys:
        """Returns the nested keys for a save. `to_dict` stays flat, since transformers reads settings from it."""
        text = super().to_diff_dict()
        text.pop("_nesting", None)
        outer = {name: value for name, value in self.outer_keys().items() if not name.startswith("_")}
        outer.update({name: text.pop(name) for name in self.on_top if name in text}, model_type=self.model_type)
        if "dtype" in outer:  # other engines build the text model from its own config
            text["dtype"] = outer["dtype"]
        return {**outer, str(self._nesting["key"]): {**text, "model_type": self.text_type, **self._nesting["inner"]}}
