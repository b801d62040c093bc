"""Reads from PEFT's adapter layers what they compute, and the private settings that change it."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Protocol, cast

from torch import Tensor, nn

from .torch_modules import all_plain, child_of_each, children_by_name, hooked, parameter_of_each, with_children

_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")
_read_switches = itemgetter(*_SWITCHES)
SETTINGS = (*_SWITCHES, "scaling")
_LORA_PARTS = ("lora_A", "lora_B", "lora_dropout")
_DROPOUTS = (nn.Identity, nn.Dropout)
_LINEAR_LAYERS = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}
_PARAMETER_WRAPPERS = ("peft.tuners.lora.layer", __name__.replace("peft_layers", "peft_experts"))
# An adapter that is on: its modules A and B, its scale, and its probability of dropout, which is 0 outside training.
Adapter = tuple[nn.Module, nn.Module, float, float]
Factors = tuple[Tensor, Tensor, float]  # the weights of A and B, and the scale
Replace = Callable[[nn.Module], nn.Module | None]


class _LoraLayer(Protocol):
    active_adapters: list[str]


def is_adapter_layer(module: nn.Module) -> bool:
    return hasattr(module, "_active_adapter")


def adapter_settings(module: nn.Module) -> str:
    return repr(list(map(vars(module).get, SETTINGS)))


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


def is_lora_layer(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in _LINEAR_LAYERS


def base_of(layer: nn.Module) -> nn.Module:
    return children_by_name(layer)["base_layer"]


def plain_lora(layer: nn.Module) -> tuple[nn.Module, Adapter | None] | None:
    """Returns a LoRA layer's base and the adapter that it adds, or None if the module does anything else."""
    return _unwrapped(layer) if is_lora_layer(layer) else None


def plain_loras(layers: Sequence[nn.Module]) -> tuple[Sequence[nn.Module], list[list[Tensor]]] | None:
    """Unwraps many modules as `plain_lora` does, or returns None unless all are adapted alike.

    It returns the bases, and the lists of all A and of all B if an adapter is on. The caller compares those tensors. It
    raises KeyError if a layer lacks a part that the first has.
    """
    if not any((kind.__module__, kind.__name__) in _LINEAR_LAYERS for kind in set(map(type, layers))):
        return layers, []
    if (first := plain_lora(layers[0])) is None or first[1] is None:
        found = [plain_lora(layer) or (layer, None) for layer in layers]
        return None if any(lora for _, lora in found) else ([base for base, _ in found], [])
    if not all_plain(layers):
        return None
    states, adapters = list(map(_read_switches, map(vars, layers))), child_of_each(layers, "lora_A")
    active, tables = cast(_LoraLayer, layers[0]).active_adapters, list(map(children_by_name, adapters))
    if states.count(states[0]) < len(states) or any(len({key in own for own in tables}) > 1 for key in active):
        return None
    name = next(key for key in active if key in tables[0])
    As, Bs, dropouts = (child_of_each(child_of_each(layers, part), name) for part in _LORA_PARTS)
    if not (all_plain(As + Bs) and all_plain(dropouts)) or set(parameter_of_each(As + Bs, "bias")) != {None}:
        return None
    scales = {None if name in own["lora_variant"] else own["scaling"][name] for own in map(vars, layers)}
    if len(scales) > 1 or len({own["training"] and own.get("p") or 0 for own in map(vars, dropouts)}) > 1:
        return None
    return child_of_each(layers, "base_layer"), [parameter_of_each(As, "weight"), parameter_of_each(Bs, "weight")]


def stacked_loras(module: nn.Module) -> tuple[nn.Module, dict[str, Adapter]] | None:
    """Unwraps PEFT's wrappers of `target_parameters`, and returns the adapters by their stacked parameters' names.

    For a parameter (experts, N, K), A is (experts * rank, K) and B is (N, rank * experts).
    """
    loras = {}
    while type(module).__name__ == "ParamWrapper" and type(module).__module__ in _PARAMETER_WRAPPERS:
        name, found = str(module.parameter_name), _unwrapped(module)
        if found is None or name in loras or not getattr(module, "_did_swap_in_out_features", False):
            return None
        module, lora = found
        loras.update({name: lora} if lora else {})
    return module, loras


def _unwrapped(layer: nn.Module) -> tuple[nn.Module, Adapter | None] | None:
    """Reads the modules' dictionaries instead of their attributes, since it runs for every projection of a step."""
    own = layer.__dict__
    (active, disabled, merged), below = _read_switches(own), own["_modules"]
    if hooked(layer) or (disabled and merged):  # calling a disabled layer would unmerge it
        return None
    As, active = below["lora_A"].__dict__["_modules"], [active] if type(active) is str else active
    names = [] if disabled or merged else [name for name in active if name in As]
    if not names:
        return below["base_layer"], None
    name = names[0]
    B, dropout = below["lora_B"].__dict__["_modules"][name], below["lora_dropout"].__dict__["_modules"][name]
    if len(names) > 1 or name in own["lora_variant"] or type(dropout) not in _DROPOUTS or hooked(dropout):
        return None
    chance = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    return below["base_layer"], (As[name], B, float(own["scaling"][name]), chance)
