"""The private settings of PEFT's adapter layers that change what a layer computes."""

from torch import nn

SETTINGS = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def is_adapter_layer(module: nn.Module) -> bool:
    return hasattr(module, "_active_adapter")


def adapter_settings(module: nn.Module) -> str:
    return repr(list(map(vars(module).get, SETTINGS)))
