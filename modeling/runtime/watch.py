"""Notices the changes to a model that a captured graph or a snapshot would miss."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..compat.bitsandbytes import four_bit_addresses
from ..compat.peft_layers import adapter_settings, is_adapter_layer
from ..compat.torch_modules import any_observed, children, contents, tensors, version
from ..layers.experts import ExpertList
from ..ops.backends import forced

_DENSE = {Tensor, nn.Parameter}
_SAMPLED = 256  # values of each tensor


def walk(roots: Sequence[nn.Module], into_experts: bool = True) -> list[nn.Module]:
    """The modules and all below them. Without `into_experts`, it leaves out what lies below an ExpertList."""
    modules, level = [], list(roots)
    while level:
        modules += level
        parents = level if into_experts else [module for module in level if not isinstance(module, ExpertList)]
        level = [child for child in children(parents) if child is not None]
    return modules


class Watch:
    """It holds its modules weakly, so that a replaced one is freed. `changed` runs before every pass."""

    def __init__(self, roots: Sequence[nn.Module], into_experts: bool = True) -> None:
        modules = walk(roots, into_experts)
        self._modules = [weakref.ref(module) for module in modules]
        self._adapters = [place for place, module in enumerate(modules) if is_adapter_layer(module)]
        self._dropouts = [place for place, module in enumerate(modules) if type(module) is nn.Dropout]
        self._seen = self._look(roots, modules)

    def changed(self, roots: Sequence[nn.Module]) -> bool:
        modules = [module for reference in self._modules if (module := reference()) is not None]
        return len(modules) != len(self._modules) or self._look(roots, modules) != self._seen

    def _look(self, roots: Sequence[nn.Module], modules: list[nn.Module]) -> tuple[object, ...]:
        hooked, training, below, weights = contents(modules)
        all_dense = set(map(type, weights)) <= _DENSE
        dense = weights if all_dense else [weight for weight in weights if type(weight) in _DENSE]
        return (
            forced(),
            hooked,
            hooked and (any_observed(modules), ["forward" in vars(module) for module in modules]),
            list(map(id, [*roots, *below])),
            list(map(type, modules)),
            training,
            list(map(Tensor.data_ptr, dense)),
            [weight.dtype for weight in dense],
            all_dense or [_place(weight) for weight in weights if type(weight) not in _DENSE],
            [adapter_settings(modules[place]) for place in self._adapters],
            [modules[place].p for place in self._dropouts],
        )


def _place(weight: Tensor) -> object:
    """A 4-bit weight is known by its addresses. Another subclass may have no address, so its identity stands in."""
    return four_bit_addresses(weight) or id(weight)


class DecoderWatch:
    """A `Watch` in parts. Separate experts are thousands of modules, so those of each layer have their own."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._outer, self._stale = Watch(roots, into_experts=False), False
        lists = (module for module in walk(roots, into_experts=False) if isinstance(module, ExpertList))
        self._experts = weakref.WeakKeyDictionary({experts: Watch([experts]) for experts in lists})

    def changed(self, roots: Sequence[nn.Module], experts_too: bool = True) -> bool:
        return self._outer.changed(roots) or self._stale or (experts_too and not all(map(self.holds, self._experts)))

    def holds(self, experts: ExpertList) -> bool:
        """Whether one layer's experts are as they were. If they are not, `changed` is true from then on."""
        holds = not self._experts[experts].changed([experts])
        self._stale |= not holds
        return holds


class WeightsMark:
    """Notices that weights were changed in place, which a graph follows but a state made with them does not.

    A change through `.data` leaves a tensor's version alone, so a few values of each tensor can be compared too.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._versions, self._values = model, _versions(model), _values(model)

    def changed(self, values_too: bool) -> bool:
        """Comparing values waits for the device."""
        if _versions(self._model) != self._versions:
            return True
        return values_too and not all(map(torch.equal, _values(self._model), self._values))


class Glance:
    """A `Watch` and the weights' versions. It leaves out separate experts, which are too many to read at each step."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._watch = model, Watch([model], into_experts=False)
        self._versions = _versions(model, into_experts=False)

    def changed(self) -> bool:
        return self._watch.changed([self._model]) or _versions(self._model, into_experts=False) != self._versions


def _versions(model: nn.Module, into_experts: bool = True) -> list[tuple[int, int]]:
    return [(id(tensor), version(tensor)) for tensor in tensors(walk([model], into_experts))]


def _values(model: nn.Module) -> list[Tensor]:
    samples = defaultdict(list)
    for tensor in tensors(walk([model])):
        if type(tensor) in _DENSE and not tensor.is_meta and tensor.is_contiguous():
            samples[tensor.dtype, tensor.device].append(tensor.view(-1)[:: tensor.numel() // _SAMPLED + 1])
    return [torch.cat(group).detach().view(torch.uint8) for group in samples.values()]
