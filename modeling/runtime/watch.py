"""Notices the changes to a model's modules that a captured graph would miss."""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from ..compat.bitsandbytes import four_bit_addresses
from ..compat.peft_layers import adapter_settings, is_adapter_layer
from ..compat.torch_modules import any_observed, children, contents, hooked, hooks_of, is_offloaded, registered_hooks
from ..layers.experts import ExpertList
from ..layers.layer import Layer, Mixer
from ..ops.backends import forced

_DENSE = {Tensor, nn.Parameter}
# The modules of these packages treat every token alike, and depend only on their tensors.
_TRANSPARENT = (__name__.rpartition("runtime")[0], "torch.nn.", "torch.ao.", "peft.", "bitsandbytes.", "transformers.")


def walk(roots: Sequence[nn.Module], into_experts: bool = True) -> list[nn.Module]:
    """Lists the modules and all below them. Without `into_experts`, it leaves out what lies below an ExpertList."""
    modules, level = [], list(roots)
    while level:
        modules += level
        parents = level if into_experts else [module for module in level if not isinstance(module, ExpertList)]
        level = [child for child in children(parents) if child is not None]
    return modules


def is_observed(roots: Sequence[nn.Module]) -> bool:
    """Whether the caller's own code sees what enters or leaves these layers or their parts, by a hook or a wrapper."""
    parts = (part for part in (*roots, *children(roots)) if part is not None)
    return any(map(is_foreign, parts)) or any_observed(walk(roots))


def is_plain_inside(layer: nn.Module) -> bool:
    """Whether none of the caller's own code runs between the layer's pre-hooks and its forward hooks."""
    parts = walk([layer])[1:]
    return not (any_observed(parts) or any(map(hooked, parts)) or any(map(is_foreign, (layer, *parts))))


def is_foreign(module: nn.Module) -> bool:
    """Whether the module's class or forward is the caller's own code."""
    known = isinstance(module, (Layer, Mixer)) or type(module).__module__.startswith(_TRANSPARENT)
    return not known or ("forward" in vars(module) and not is_offloaded(module))


class Watch:
    """Detects changes to modules before every pass. It holds them weakly, so that a replaced one is freed."""

    def __init__(self, roots: Sequence[nn.Module], into_experts: bool = True) -> None:
        modules = walk(roots, into_experts)
        self._modules = [weakref.ref(module) for module in modules]
        self._adapters = [place for place, module in enumerate(modules) if is_adapter_layer(module)]
        self._mixers = [place for place, module in enumerate(modules) if isinstance(module, Mixer)]
        self._dropouts = [place for place, module in enumerate(modules) if type(module) is nn.Dropout]
        self._hooked = [place for place, module in enumerate(modules) if any_observed([module])]
        self._registered, self._hooks = registered_hooks(), hooks_of(modules[place] for place in self._hooked)
        self._seen = self._look(roots, modules)

    def changed(self, roots: Sequence[nn.Module], mid_call: bool = False) -> str | None:
        """Names what has changed, if anything has. `mid_call`, a new hook is sought only if one has been registered."""
        modules = [module for reference in self._modules if (module := reference()) is not None]
        if len(modules) != len(self._modules):
            return "a module"
        if hooks_of(modules[place] for place in self._hooked) != self._hooks:
            return "a hook"
        if not mid_call or registered_hooks() != self._registered:
            registered, others = registered_hooks(), list(modules)
            for place in reversed(self._hooked):
                del others[place]
            if others and any_observed(others):
                return "a hook"
            self._registered = registered
        return next((name for name, seen in self._look(roots, modules).items() if seen != self._seen[name]), None)

    def _look(self, roots: Sequence[nn.Module], modules: list[nn.Module]) -> dict[str, object]:
        forwards, training, below, weights = contents(modules)
        all_dense = set(map(type, weights)) <= _DENSE
        dense = weights if all_dense else [weight for weight in weights if type(weight) in _DENSE]
        return {
            "the back end": forced(),
            "an adapter": [adapter_settings(modules[place]) for place in self._adapters],
            "a hook": forwards,
            "a cache's dtype": [modules[place].spec for place in self._mixers],
            "a module": (list(map(id, [*roots, *below])), list(map(type, modules))),
            "the training mode": (training, [modules[place].p for place in self._dropouts]),
            "a weight": (
                list(map(Tensor.data_ptr, dense)),
                [weight.dtype for weight in dense],
                all_dense or [_place(weight) for weight in weights if type(weight) not in _DENSE],
            ),
        }


def _place(weight: Tensor) -> object:
    """A 4-bit weight is known by its addresses. Another subclass may have no address, so its identity stands in."""
    return four_bit_addresses(weight) or id(weight)
