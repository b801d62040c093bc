"""Reads what PEFT's layers would compute under an adapter that need not be the active one."""

from collections.abc import Callable

from torch import nn

from .peft_layers import Adapter, is_adapter_layer, is_lora_layer, plain_lora, stacked_loras
from .torch_modules import with_children

Replace = Callable[[nn.Module], nn.Module | None]


def _switched(layer: nn.Module, name: str | None, below: dict[str, nn.Module]) -> nn.Module:
    twin = with_children(layer, below)
    vars(twin).update(_active_adapter=[] if name is None else [name], _disable_adapters=name is None)
    return twin


def with_adapter(module: nn.Module, name: str | None, replace: Replace = lambda _: None) -> nn.Module:
    """Returns the module with only this adapter on, or none. It copies only adapter layers and their ancestors.

    replace: returns what stands in for an adapter layer, or None. A LoRA layer that adds nothing becomes its base.
    """
    children = module.named_children()
    below = {key: twin for key, child in children if (twin := with_adapter(child, name, replace)) is not child}
    if not below and not is_adapter_layer(module):
        return module
    if getattr(module, "merged_adapters", None):
        raise ValueError("A request cannot name its adapter while one is merged. Call unmerge_adapter() first.")
    if "forward" in vars(module):
        raise ValueError(
            "A request cannot name its adapter in a model that a device_map divides, or in which a forward was "
            "replaced. Choose the adapter for all requests with set_adapter()."
        )
    if not is_adapter_layer(module):
        return with_children(module, below)
    if (other := replace(module)) is not None:
        return other
    found = plain_lora(twin := _switched(module, name, below))
    return found[0] if found and found[1] is None else twin


def applies(layer: nn.Module, name: str | None) -> bool:
    """Whether an adapter layer holds a part of this adapter, or with None of one that is on."""
    own = vars(layer)
    active = own.get("_active_adapter", ())
    names = [name] if name else [] if own.get("_disable_adapters") else [active] if type(active) is str else active
    tables = [table for table in layer.children() if isinstance(table, (nn.ModuleDict, nn.ParameterDict))]
    return any(key in table for key in names for table in tables)


def loras_under(layer: nn.Module, name: str | None) -> tuple[nn.Module, dict[str, Adapter]] | None:
    """Returns a layer's base, and the plain LoRA that it adds under this adapter, or with None under the active ones.

    The keys are the names of stacked parameters, or "weight". It returns None if the layer does anything else.
    """
    if not is_lora_layer(layer):
        found = stacked_loras(layer if name is None else with_adapter(layer, name))
        return None if found is None or is_adapter_layer(found[0]) else found
    linear = plain_lora(layer if name is None else _switched(layer, name, {}))
    return linear and (linear[0], {"weight": linear[1]} if linear[1] else {})
