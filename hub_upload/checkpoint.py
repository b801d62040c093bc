"""What a checkpoint folder holds, and the remote code that it needs."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from modeling.compat.loader import config_from_json
from modeling.compat.tokenizers import TokenizerClass
from modeling.families import FAMILIES, public_name
from modeling.loading.adapter_folder import ADAPTER_CONFIG
from modeling.loading.files import (
    GENERATION_CONFIG,
    CheckpointError,
    Shapes,
    describe,
    read_headers,
    read_json,
    weight_files,
)
from modeling.loading.quantised.library import NeedsLibrary, check_readable
from modeling.loading.quantised.modules import unstack_experts
from modeling.loading.quantised.schemes import schemes_of
from modeling.loading.quantised.settings import check_modelopt, settings_in_use, without_parts
from modeling.loading.quantised.tensors import check_declared, dequantised_shapes, find_quantised, quantised_parts
from modeling.loading.tensors import check_tensors
from modeling.loading.unused import used_names
from modeling.loading.writing import CONFIG, MODELOPT_FILE
from modeling.tokenization import TOKENIZER_CONFIG, TOKENIZER_FILE, TOKENIZERS, tokenizer_class

from .flatten import flatten, reference

_TOKENIZER_FILES = [
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
    "tokenizer.jsonl",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
# Written again as UTF-8 without a byte-order mark, which is all that transformers reads.
TEXT_FILES = [GENERATION_CONFIG, *_TOKENIZER_FILES, "*quant*_config.json"]
COPIED_FILES = ["tokenizer.model"]
Settings = dict[str, object]


def family_name(model_type: str) -> str:
    """The folder in modeling/, which several model types may share."""
    return FAMILIES[model_type].config.__module__.split(".")[1]


FAMILY_NAMES = tuple(dict.fromkeys(map(family_name, FAMILIES)))


def holds_model(folder: Path) -> bool:
    return (folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists() or any(folder.glob("modeling_*.py"))


def files_matching(folder: Path, patterns: list[str]) -> list[str]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()]
    return sorted({path.relative_to(folder).as_posix() for path in paths})


def auto_classes(model_type: str) -> dict[str, type]:
    return {"AutoConfig": FAMILIES[model_type].config, **FAMILIES[model_type].models}


def family_code(name: str) -> dict[str, str]:
    """All the flat files of a family, as its code repo holds them."""
    model_types = [model_type for model_type in FAMILIES if family_name(model_type) == name]
    classes = [cls for model_type in model_types for cls in auto_classes(model_type).values()]
    return flatten(classes + [TOKENIZERS[model_type] for model_type in model_types if model_type in TOKENIZERS])


@dataclass
class Checkpoint:
    folder: Path
    settings: Settings  # config.json as it stands, or as an adapter changes it
    config: PreTrainedConfig
    tokenizer_settings: Settings
    adapter: Path | None = None  # the folder of one that is merged in

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        if not folder.is_dir():
            raise CheckpointError(f"{folder} is not a folder. Name the folder that holds {CONFIG}.")
        if (folder / ADAPTER_CONFIG).exists() and not (folder / CONFIG).exists():
            raise CheckpointError(f"{folder} holds an adapter, not a model. `hybridlm export` merges it into one.")
        settings = read_json(folder / CONFIG)
        model_type = settings.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise CheckpointError(f"{folder / CONFIG} has model_type {model_type!r}. Ours are {', '.join(FAMILIES)}.")
        try:
            config = config_from_json(FAMILIES[model_type].config, copy.deepcopy(settings))
        except Exception as error:  # transformers' own validators raise many kinds
            raise CheckpointError(f"{folder / CONFIG}: {error}") from error
        has_tokenizer = (folder / TOKENIZER_CONFIG).exists()
        return cls(folder, settings, config, read_json(folder / TOKENIZER_CONFIG) if has_tokenizer else {})

    def with_adapter(self, folder: Path) -> "Checkpoint":
        own = read_json(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).exists() else self.tokenizer_settings
        return replace(self, adapter=folder, tokenizer_settings=own)

    def changed(self, **keys: object) -> "Checkpoint":
        """Returns it with other values in its config. A multimodal config has most of them in its text model's part."""
        settings = copy.deepcopy(self.settings)
        parts = (settings.get(key) for key in getattr(self.config, "text_keys", ()))
        text = next((part for part in parts if isinstance(part, dict)), settings)
        for key, value in keys.items():
            (settings if key in settings or key in getattr(self.config, "on_top", ()) else text)[key] = value
            if key in text and key != "architectures":  # the text model's names another class
                text[key] = value
        return replace(self, settings=settings, config=config_from_json(type(self.config), copy.deepcopy(settings)))

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter's own tokenizer takes the place of the base's, since training may have changed it."""
        return self.adapter if self.adapter and (self.adapter / TOKENIZER_CONFIG).exists() else self.folder

    def files(self, patterns: list[str]) -> dict[str, Path]:
        """The path of each file that matches, by its name. An adapter's files hide the base's."""
        hidden = [] if self.tokenizer_folder == self.folder else [*_TOKENIZER_FILES, *COPIED_FILES]
        names = files_matching(self.folder, [pattern for pattern in patterns if pattern not in hidden])
        found = {name: self.folder / name for name in names}
        if self.adapter:
            own = files_matching(self.adapter, [pattern for pattern in patterns if "quant" not in pattern])
            found.update({name: self.adapter / name for name in own})
        return found

    @property
    def model_type(self) -> str:
        return str(self.settings["model_type"])

    @property
    def architectures(self) -> list[object]:
        names = self.settings.get("architectures")
        return names if isinstance(names, list) else [names] if names else []

    @property
    def auto_class(self) -> str:
        """The Auto class whose model wrote the weights."""
        models, saved_as = FAMILIES[self.model_type].models, self.architectures
        for auto, cls in models.items():
            if any(name in saved_as for name in (auto, cls.__name__, public_name(cls))):
                return auto
        return "AutoModelForCausalLM"

    @property
    def model_class(self) -> type[PreTrainedModel]:
        return FAMILIES[self.model_type].models[self.auto_class]

    @property
    def tokenizer_class(self) -> TokenizerClass | None:
        declared = self.tokenizer_settings.get("tokenizer_class")
        return tokenizer_class(self.model_type, declared, lambda name: bool(self.files([name])))

    @property
    def own_tokenizer(self) -> TokenizerClass | None:
        """Our tokenizer class, unless the family has none or the checkpoint was trained with another."""
        return cls if (cls := self.tokenizer_class) in TOKENIZERS.values() else None

    def auto_map(self, code_repo: str | None = None) -> dict[str, str]:
        return {auto: reference(cls, code_repo) for auto, cls in auto_classes(self.model_type).items()}

    def tokenizer_auto_map(self, code_repo: str | None = None) -> dict[str, list[str | None]] | None:
        return {"AutoTokenizer": [reference(cls, code_repo), None]} if (cls := self.own_tokenizer) else None

    def code(self) -> dict[str, str]:
        return flatten(filter(None, [*auto_classes(self.model_type).values(), self.own_tokenizer]))

    def empty_model(self, stack_experts: bool = True) -> PreTrainedModel:
        with torch.device("meta"):
            model = self.model_class(copy.deepcopy(self.config))
        if not stack_experts:
            unstack_experts(model)
        return model

    def checked_weights(self) -> tuple[list[Path], Shapes]:
        """The weight files and their tensors, once every name and shape is known to fit the config."""
        files = weight_files(self.folder)
        if not files:
            pickled = any(self.folder.glob("pytorch_model*.bin"))
            absent = "Add them, or pass --code-only to export, verify or upload"
            way_out = "Load its .bin files with from_pretrained and save again" if pickled else absent
            raise CheckpointError(f"{self.folder} has no model.safetensors and no index of shards. {way_out}.")
        shapes, types = read_headers(files)
        where, model, declared = describe(self.folder, files), self.empty_model(), settings_in_use(self.config)
        used = used_names(model, shapes)
        used_types, unused_types = (
            {n: t for n, t in types.items() if (n in used) == is_used} for is_used in (True, False)
        )
        unpacked = shapes
        if not check_declared(declared, used_types, unused_types) and quantised_parts(used_types):
            if (self.folder / MODELOPT_FILE).exists():
                check_modelopt(without_parts(read_json(self.folder / MODELOPT_FILE), self.config.unused_parts()))
            with suppress(NeedsLibrary):
                check_readable(declared, None, list(map(str, files)), used)
                unpacked = dequantised_shapes(shapes, find_quantised(shapes, used_types, schemes_of(declared), where))
        check_tensors(model, unpacked, where)
        return files, shapes
