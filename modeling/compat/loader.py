"""The private parts of transformers' loading and saving."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightRenaming, WeightTransform
from transformers.integrations.accelerate import _get_device_map
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import cached_file
from transformers.utils.loading_report import LoadStateDictInfo

LoadConfig: TypeAlias = LoadStateDictConfig
LoadResult = tuple[LoadStateDictInfo, dict[str, object] | None]  # the report, and the index of offloaded weights
DeviceMap = str | int | torch.device | Mapping[str, str | int | torch.device] | None
MaxMemory = Mapping[int | str, int | str] | None


def read_with_transformers(
    model: PreTrainedModel, tensors: Mapping[str, object] | None, files: list[str], config: LoadConfig
) -> LoadResult:
    """`tensors` stand in for the files if they are given. A value may be any object that indexing reads."""
    return PreTrainedModel._load_pretrained_model(model, tensors, files or None, config)


def load_result(missing: Iterable[str]) -> LoadResult:
    """The result of a load that we did ourselves."""
    info = LoadStateDictInfo(
        missing_keys=set(missing),
        unexpected_keys=set(),
        mismatched_keys=set(),
        error_msgs=[],
        conversion_errors={},
        skipped_pp_keys=set(),
    )
    return info, None


def reverse_on_save(model: PreTrainedModel, rules: Iterable[WeightTransform]) -> None:
    model._weight_conversions = list(rules)


def also_reverse_on_save(model: PreTrainedModel, rules: Iterable[WeightTransform]) -> None:
    known = getattr(model, "_weight_conversions", None) or []
    targets = [rule.target_patterns for rule in known]
    reverse_on_save(model, [*known, *(rule for rule in rules if rule.target_patterns not in targets)])


class _Forwards(WeightRenaming):
    """A save applies each rule's reverse. This one is its own, since reversing a pattern would lose its anchor."""

    def reverse_transform(self) -> WeightRenaming:
        return self


@contextmanager
def renamed_on_save(model: PreTrainedModel, beginnings: Mapping[str, str]) -> Iterator[None]:
    """Within it, a save of a loaded model replaces these beginnings of names, those of offloaded tensors too."""
    rules = getattr(model, "_weight_conversions", None)
    if beginnings:
        added = [_Forwards(f"^{re.escape(old)}", new) for old, new in beginnings.items()]
        model._weight_conversions = [*added, *(rules or ())]
    try:
        yield
    finally:
        model._weight_conversions = rules


def may_be_skipped(model: PreTrainedModel, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def may_be_missing(model: PreTrainedModel, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def was_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def mark_loaded(tensor: Tensor) -> None:
    """from_pretrained initialises every tensor without this mark."""
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]


def has_adapters(model: PreTrainedModel) -> bool:
    """Whether add_adapter or load_adapter gave it some. save_pretrained then writes only those."""
    return model._hf_peft_config_loaded


def place_again(model: PreTrainedModel, config: LoadConfig, strategy: str, max_memory: MaxMemory) -> None:
    """Changes the load's device map in place, since from_pretrained dispatches by that same dict afterwards."""
    placed = _get_device_map(model, strategy, max_memory, None)
    config.device_map.clear()
    config.device_map.update(placed)


def decode_floats(settings: dict[str, object]) -> dict[str, object]:
    """Reads transformers' spelling of infinity in the content of a config.json."""
    return PreTrainedConfig._decode_special_floats(settings)


def config_from_json(config_class: type[PreTrainedConfig], settings: dict[str, object]) -> PreTrainedConfig:
    """Reads the content of a config.json as from_pretrained does."""
    return config_class.from_dict(decode_floats(settings))


def file_beside_weights(name: str, config: LoadConfig) -> str | None:
    source, options = config.pretrained_model_name_or_path, config.download_kwargs or {}
    return source and cached_file(source, name, _raise_exceptions_for_missing_entries=False, **options)


def distributed_shards(folder: Path) -> list[str]:
    """The files of `save_pretrained(distributed_checkpoint=True)`, which from_pretrained reads past our hooks."""
    return sorted(map(str, folder.glob("shard-*-model-*-of-*.safetensors")))
