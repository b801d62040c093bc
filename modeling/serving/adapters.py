"""Loads the adapters that a server offers as models of their own."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from ..compat.peft_layers import with_adapter
from ..loading.adapter_folder import ADAPTER_CONFIG, read_adapter_config
from ..runtime.batching.guard import weight_checksums


def load_adapter(model: PreTrainedModel, source: str, name: str = "default") -> None:
    """`source` is a folder or a hub id."""
    if (file := find_adapter_config_file(source)) is None:
        raise ValueError(f"{source} has no {ADAPTER_CONFIG}. Name an adapter's folder or hub id.")
    settings = read_adapter_config(Path(file).parent)
    from peft import PeftConfig

    try:
        model.load_adapter(source, name, peft_config=PeftConfig.from_peft_type(**settings))
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:  # PEFT's, for a bad config or file
        raise ValueError(f"The adapter {source} does not load. {type(error).__name__}: {error}") from error


def load_adapters(model: PreTrainedModel, own_name: str, adapters: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Maps the names that clients ask for to PEFT's, which may hold no dot. A request without one gets no adapter."""
    if not adapters:
        return {}
    names = dict(zip([own_name], getattr(model, "peft_config", ())))  # the model may be an adapter itself
    weights = Counter(weight_checksums(model))
    for name, source in adapters:
        names[name] = f"served{len(names):06}"
        load_adapter(model, source, names[name])
        if weights - Counter(weight_checksums(model)):
            raise ValueError(
                f"--adapter {name}={source} changes weights that all models of this server share, as trained biases, "
                "saved embeddings and PiSSA do. Give its folder as MODEL to a server of its own."
            )
    model.disable_adapters()
    with_adapter(model, None)  # raises where requests cannot name their adapters
    return names
