"""What the commands read of an adapter's folder before they load anything: its config, and which base it is for."""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .files import INDEX, WEIGHTS, CheckpointError, read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# PEFT takes the text "false" for true and NaN for a scale, and its errors for other such values name no key.
_LORA_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("r", "rank_pattern"), (int,)),
    **dict.fromkeys(("lora_alpha", "alpha_pattern", "lora_dropout"), (int, float)),
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"), (bool,)),
}


def is_adapter(folder: Path, base: str | None) -> bool:
    """A folder that also has a model's weights counts as that model, unless `base` is given.

    A config.json does not decide, since some trainers save the base's beside an adapter.
    """
    has_config = (folder / ADAPTER_CONFIG).exists()
    if base is not None and not has_config:
        raise ValueError(f"--base is for an adapter, but {folder} has no {ADAPTER_CONFIG}. Drop it.")
    return has_config and (base is not None or not any((folder / name).exists() for name in (WEIGHTS, INDEX)))


def read_adapter_config(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = read_json(path := folder / ADAPTER_CONFIG)
    if importlib.util.find_spec("peft") is None:
        raise ValueError(f"{folder} holds an adapter, which needs PEFT. Run: pip install peft")
    from peft import PeftType

    if (method := settings.get("peft_type")) not in list(PeftType):
        raise CheckpointError(f"{path} has `peft_type` {method!r}. It must name a method of PEFT's, such as 'LORA'.")
    for key, kinds in _LORA_TYPES.items() if method == "LORA" else ():
        is_pattern = key.endswith("_pattern")
        if key not in settings or (settings[key] is None and (is_pattern or bool in kinds)):
            continue
        value = settings[key]
        values = value.values() if is_pattern and isinstance(value, dict) else [value]
        if not all(type(each) in kinds and math.isfinite(each) for each in values):
            raise CheckpointError(f"{path} has `{key}` {value!r}. Restore the value that the adapter was trained with.")
    return settings


@contextmanager
def base_of_adapter(folder: Path, given: str | None) -> Iterator[tuple[str, str | None]]:
    """Yields the name and revision of the base: `given`, or else the config's. The block is to look for that model."""
    settings = read_adapter_config(folder)
    if given is not None:
        yield given, None
        return
    if not (name := str(settings.get("base_model_name_or_path") or "")):
        raise CheckpointError(f"{folder / ADAPTER_CONFIG} names no base model. Pass its folder or hub id as --base.")
    try:
        yield name, str(settings.get("revision") or "") or None
    except OSError as error:
        raise OSError(f"The base model of {folder} was not found. Pass it as --base. {error}") from error
