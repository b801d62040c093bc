"""The base of the families' configs: other spellings of keys, and checks that name the key."""

import copy
import inspect
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from numbers import Real
from typing import ClassVar

from transformers import PreTrainedConfig

from ..compat.config import ATTENTION_KEY
from ..compat.generation import generation_keys
from ..compat.gguf import Keys, Repo, config_options
from ..loading.gguf.config import check_model_type, config_keys
from ..loading.gguf.file import open_gguf
from ..loading.quantised.settings import Loading, QuantizationEntry
from ..ops.backends import say_once

# Far above any published model, and low enough that a mistyped size fails at once.
MAX_LAYERS, MAX_HEADS, MAX_EXPERTS, MAX_WIDTH, MAX_VOCABULARY, MAX_WINDOW = 2**10, 2**12, 2**14, 2**20, 2**23, 2**31 - 1
MAX_CONV_WIDTH, MAX_STATE = 2**6, 2**12
# Keys by which other families' code, or transformers itself, builds a model that is none of ours.
_ALWAYS_OFF = (
    *("add_cross_attention", "is_encoder_decoder", "pruned_heads", "per_layer_config", "block_configs"),
    *("attn_logit_softcapping", "final_logit_softcapping", "attention_chunk_size"),
)
_STANDARD_KINDS = {"mamba": "linear_attention", "attention": "full_attention", "mlp": "moe"}


def rotary_options(settings: object) -> object:
    """Returns the options in `rope_scaling` or `rope_parameters` that go beyond plain rotation with one base."""
    if not isinstance(settings, dict):
        return settings
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    return {key: value for key, value in settings.items() if key != "rope_theta" and value != plain.get(key)}


class HybridConfig(PreTrainedConfig):
    """A family's config declares its keys as annotated class attributes, and derives everything else on demand.

    Keys that it does not know are kept, and a key is saved under the spelling that it came by. A key that was not
    given is saved only if it says something about this model.
    """

    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache", "aux_loss", "router_logits"]
    spellings: ClassVar[dict[str, str]] = {}  # another spelling of a key -> the key
    quantization_config = QuantizationEntry()
    # It is kept on the class, since remote code can load a config and its model from two copies of these files.
    # An annotation would make it a dataclass field of each subclass, and dill copies those.
    _loading = ContextVar[Loading | None]("loading", default=None)
    rope_scaling = None  # a key like any other, in place of transformers' deprecated alias of `rope_parameters`

    vocab_size: int = 32000
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    use_cache: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    def __init_subclass__(cls, **options: object) -> None:
        if "__init__" not in vars(cls):  # transformers would generate one
            cls.__init__ = cls.__init__  # type: ignore[method-assign]
        cls.attribute_map = dict(cls.spellings)
        super().__init_subclass__(**options)

    def __init__(self, **keys: object) -> None:
        # A file's own choice of attention must not stop it from loading where that is not installed.
        keys.pop(ATTENTION_KEY, None)
        spelled = {other: key in keys for other, key in self.spellings.items() if other in keys}
        for other in spelled:
            value = keys.pop(other)
            if (first := keys.get(key := self.spellings[other])) is None and value is not None:
                keys[key] = value
            elif value not in (None, first):
                say_once(
                    f"this {self.model_type} config has `{key}` {first!r}, so its `{other}` {value!r} is not used."
                )
        self._spelled = spelled  # whether the key itself stood beside its other spelling
        self._given = sorted(keys)
        for name, _, default in self._declared():
            self.__dict__[name] = copy.deepcopy(keys.get(name, default))
        # transformers would act on these two before we could check them.
        self.__dict__.update({name: keys[name] for name in ("rope_scaling", "per_layer_config") if keys.get(name)})
        self.complete()  # transformers compares the layer count with layer_types; again below, with all keys set
        self.check()  # before transformers builds layer_types, which has an entry for each of any number of layers
        super().__init__(**{name: value for name, value in keys.items() if name not in vars(self)})
        self.complete()
        self.check()

    @classmethod
    def get_config_dict(cls, pretrained_model_name_or_path: Repo, **kwargs: object) -> tuple[Keys, Keys]:
        if (file := open_gguf(pretrained_model_name_or_path, kwargs)) is None:
            return super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        check_model_type(file, cls.model_type)
        return config_keys(file, kwargs), config_options(kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, object], **kwargs: object) -> object:
        """A model's from_pretrained(quantization_config=None) asks for nothing, so it must not erase the file's."""
        if kwargs.get("return_unused_kwargs") and kwargs.get("quantization_config", ...) is None:
            del kwargs["quantization_config"]
        return super().from_dict(config_dict, **kwargs)

    @classmethod
    def _declared(cls) -> Iterator[tuple[str, object, object]]:
        """Each key's name, annotation and default, the base class's first."""
        for owner in reversed(cls.__mro__):
            if issubclass(owner, HybridConfig):
                for name, annotation in inspect.get_annotations(owner).items():
                    if "ClassVar" not in str(annotation):
                        yield name, annotation, vars(owner)[name]

    def __dir__(self) -> list[str]:
        """Trainers read every name that is listed."""
        return [name for name in super().__dir__() if name != "quantization_config" or hasattr(self, name)]

    def __iter__(self) -> Iterator[str]:
        """transformers reads every name that it yields, also while `quantization_config` is hidden."""
        return (name for name in super().__iter__() if name != "quantization_config" or hasattr(self, name))

    def _get_generation_parameters(self) -> dict[str, object]:
        """Every generate() calls this, and transformers 5.17's version builds a whole default config each time."""
        return super()._get_generation_parameters() if generation_keys().intersection(vars(self)) else {}

    def complete(self) -> None:
        """Fills in the keys that follow from others."""

    @property
    def layer_types(self) -> list[str]:
        """transformers' names for the kinds of layer, which TRL reads to see that samples cannot share a mask."""
        return self.standard_layer_types()

    @layer_types.setter
    def layer_types(self, value: list[str]) -> None:
        self.__dict__["layer_types"] = value

    def standard_layer_types(self) -> list[str]:
        raise NotImplementedError

    def unused_keys(self) -> set[str]:
        """Declared keys for parts that this model lacks. Converters take their presence to mean that it has them."""
        return set()

    def unused_parts(self) -> list[str]:
        """The modules that this config declares and the model does not build, as they occur in tensors' names."""
        return []

    def undeclare_unused(self) -> None:
        """Removes the keys that declare `unused_parts`."""

    def end_tokens(self, given: int | list[int] | None) -> int | list[int] | None:
        """The tokens that end a text, where the generation config has `given`."""
        return self.eos_token_id if given is None else given

    def placeholders(self) -> dict[int, str]:
        """Maps each token that stands for media to the key that names it."""
        return {}

    def refuse_placeholders(self, ids: Iterable[int]) -> None:
        """Raises a ValueError if a prompt has a token that stands for an image or a sound."""

    def fixed_keys(self) -> dict[str, object]:
        """Keys that would change the model, each with the only value that we implement. Null always passes."""
        return {**dict.fromkeys(_ALWAYS_OFF), "is_causal": True}

    def to_dict(self) -> dict[str, object]:
        keys, unused = super().to_dict(), self.unused_keys()
        given = keys.pop("_given")
        for name, default in {name: default for name, _, default in self._declared()}.items():
            says_nothing = name in unused or (default is None and not name.endswith("_token_id"))
            if says_nothing and name not in given and keys.get(name) == default:
                keys.pop(name, None)
        spelled = keys.pop("_spelled")
        keys.update({other: getattr(self, other, None) for other in spelled})
        for other, beside in spelled.items():
            if not beside:
                keys.pop(self.spellings[other], None)
        return keys

    def check(self) -> None:
        """Raises a ValueError for a config that describes no model. It runs again when a model is built."""
        self.need(not getattr(self, "per_layer_attributes", None), "per_layer_config", "left out", "set")
        self.need_sizes(MAX_VOCABULARY, "vocab_size")
        self.need_sizes(MAX_WIDTH, "hidden_size")
        self.need_sizes(MAX_LAYERS, "num_hidden_layers")
        for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
            value = getattr(self, key)
            ids = value if key == "eos_token_id" and isinstance(value, list | tuple) else [value]
            self.need(all(i is None or type(i) is int for i in ids), key, "a whole number or null")
        for key, annotation, _ in self._declared():
            value = getattr(self, key)
            if annotation is bool:  # the text "false" would count as true
                self.need(value in (True, False, None), key, "true or false, without quotes")
            elif annotation is float:
                self.need(isinstance(value, Real) and 0 <= float(value) < math.inf, key, "a number, and not negative")
        self.need_fixed(vars(self), self.fixed_keys())
        self.check_positions()

    def check_positions(self) -> None:
        """For the families without position encoding, whose publishers' code does not read these keys either."""
        for key in ("rope_scaling", "rope_parameters"):
            if rotary_options(vars(self).get(key)):
                say_once(f"`{key}` has no effect, since a {self.model_type} model has no position encoding.")

    def check_layer_types(self) -> None:
        """A `layer_types` that the config was given must be the layout that its own keys describe."""
        given, ours = vars(self).get("layer_types"), self.standard_layer_types()
        if given is None:
            return
        kinds = [_STANDARD_KINDS.get(str(kind), kind) for kind in given] if isinstance(given, list | tuple) else []
        if "sliding_attention" in kinds:  # some files only mark the windows, and call every other layer full
            ours = ours if "linear_attention" in kinds else [k.replace("linear", "full") for k in ours]
        self.need(kinds == ours, "layer_types", "left out, or the layout that the other keys give", given)

    def need_fixed(self, keys: Mapping[str, object], fixed: Mapping[str, object]) -> None:
        for key, only in fixed.items():
            value, shown = keys.get(key), json.dumps(only)
            holds = value is None or value == only or not (value or only)
            self.need(holds, key, f"{shown} or left out: what it would change is not implemented", value)

    def need(self, holds: bool, key: str, wanted: str, value: object = ...) -> None:
        if not holds:
            shown = repr(getattr(self, key) if value is ... else value)
            shown = shown if len(shown) <= 120 else shown[:117] + "..."
            raise ValueError(f"In this {self.model_type} config.json, `{key}` is {shown}. It must be {wanted}.")

    def need_size(self, limit: int, key: str, value: object, least: int = 1) -> None:
        self.need(type(value) is int and least <= value <= limit, key, f"a whole number from {least} to {limit}", value)

    def need_sizes(self, limit: int, *keys: str, optional: bool = False) -> None:
        for key in keys:
            if not (optional and getattr(self, key) is None):
                self.need_size(limit, key, getattr(self, key))

    def need_positive(self, *keys: str) -> None:
        for key in keys:
            value = getattr(self, key)
            self.need(type(value) in (int, float) and 0 < value < math.inf, key, "a number above 0")

    def need_divisor(self, key: str, whole: str) -> None:
        self.need(
            getattr(self, whole) % getattr(self, key) == 0, key, f"a divisor of `{whole}` ({getattr(self, whole)})"
        )

    def need_activations(self, *keys: str, also: tuple[str, ...] = ()) -> None:
        from transformers.activations import ACT2CLS

        for key in keys:
            known = [*ACT2CLS, *also]
            self.need(getattr(self, key) in known, key, f"one of {', '.join(known)}")

    def need_routing(self, experts: str, top_k: str, groups: str | None = None, kept_groups: str | None = None) -> None:
        self.need_sizes(MAX_EXPERTS, experts, top_k)
        eligible = getattr(self, experts)
        self.need(getattr(self, top_k) <= eligible, top_k, f"at most `{experts}` ({eligible})")
        if groups is not None and kept_groups is not None:
            self.need_sizes(MAX_EXPERTS, groups, kept_groups)
            self.need_divisor(groups, experts)
            eligible = eligible // getattr(self, groups) * getattr(self, kept_groups)
            self.need(
                getattr(self, top_k) <= eligible, top_k, f"at most the {eligible} experts in `{kept_groups}` groups"
            )
