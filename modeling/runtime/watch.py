"""Notices every change to a model that a captured graph would miss."""

import weakref
from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor, nn

from ..compat.peft_layers import adapter_settings, is_adapter_layer
from ..compat.torch_modules import any_hooked, any_observed, children, tensors
from ..ops.backends import forced

_DENSE = (Tensor, nn.Parameter)
_TRAINING = attrgetter("training")


def walk(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules and all below them."""
    modules, level = [], list(roots)
    while level:
        modules += level
        level = [child for child in children(level) if child is not None]
    return modules


class Watch:
    """Holds its modules weakly, so that a replaced one is freed. `changed` runs before every pass, so it is brief."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        modules = walk(roots)
        self._modules = [weakref.ref(module) for module in modules]
        self._adapters = [place for place, module in enumerate(modules) if is_adapter_layer(module)]
        self._seen = self._look(roots, modules)

    def changed(self, roots: Sequence[nn.Module]) -> bool:
        modules = [module for reference in self._modules if (module := reference()) is not None]
        return len(modules) != len(self._modules) or self._look(roots, modules) != self._seen

    def _look(self, roots: Sequence[nn.Module], modules: list[nn.Module]) -> tuple[object, ...]:
        hooked = any_hooked(modules)
        return (
            forced(),
            hooked,
            hooked and (any_observed(modules), ["forward" in vars(module) for module in modules]),
            list(map(id, [*roots, *children(modules)])),
            list(map(type, modules)),
            list(map(_TRAINING, modules)),
            [(t.data_ptr(), t.dtype) if type(t) in _DENSE else id(t) for t in tensors(modules)],
            [adapter_settings(modules[place]) for place in self._adapters],
        )
