"""Notices the changes to a model that a captured graph or a snapshot would miss."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn

from ..compat.bitsandbytes import four_bit_addresses
from ..compat.peft_layers import adapter_settings, is_adapter_layer
from ..compat.torch_modules import any_hooked, any_observed, children, tensors, version
from ..layers.experts import ExpertList
from ..ops.backends import forced

_DENSE = {Tensor, nn.Parameter}
_MANY = (ExpertList,)
_SAMPLED = 256  # values of each tensor
_TRAINING, _DTYPE = attrgetter("training"), attrgetter("dtype")


def walk(roots: Sequence[nn.Module], without: tuple[type, ...] = ()) -> list[nn.Module]:
    """The modules and all below them. A module of a kind in `without` is left out with all below it."""
    modules, level = [], list(roots)
    while level:
        modules += level
        level = [child for child in children(level) if child is not None and not isinstance(child, without)]
    return modules


class Watch:
    """Holds its modules weakly, so that a replaced one is freed. `changed` runs before every pass, so it is brief."""

    def __init__(self, roots: Sequence[nn.Module], without: tuple[type, ...] = ()) -> None:
        modules = walk(roots, without)
        self._modules = [weakref.ref(module) for module in modules]
        self._adapters = [place for place, module in enumerate(modules) if is_adapter_layer(module)]
        self._seen = self._look(roots, modules)

    def changed(self, roots: Sequence[nn.Module]) -> bool:
        modules = [module for reference in self._modules if (module := reference()) is not None]
        return len(modules) != len(self._modules) or self._look(roots, modules) != self._seen

    def _look(self, roots: Sequence[nn.Module], modules: list[nn.Module]) -> tuple[object, ...]:
        hooked, weights = any_hooked(modules), tensors(modules)
        all_dense = set(map(type, weights)) <= _DENSE
        dense = weights if all_dense else [weight for weight in weights if type(weight) in _DENSE]
        return (
            forced(),
            hooked,
            hooked and (any_observed(modules), ["forward" in vars(module) for module in modules]),
            list(map(id, [*roots, *children(modules)])),
            list(map(type, modules)),
            list(map(_TRAINING, modules)),
            list(map(Tensor.data_ptr, dense)),
            list(map(_DTYPE, dense)),
            all_dense or [_place(weight) for weight in weights if type(weight) not in _DENSE],
            [adapter_settings(modules[place]) for place in self._adapters],
        )


def _place(weight: Tensor) -> object:
    """A tensor of another class need not have an address of its own. A 4-bit one has, and its scales have theirs."""
    return four_bit_addresses(weight) or id(weight)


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
    """`Watch` and the weights' versions, but for separate experts. Those are thousands of modules, and take 40 ms."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._watch = model, Watch([model], _MANY)
        self._versions = _versions(model, _MANY)

    def changed(self) -> bool:
        return self._watch.changed([self._model]) or _versions(self._model, _MANY) != self._versions


def _versions(model: nn.Module, without: tuple[type, ...] = ()) -> list[tuple[int, int]]:
    return [(id(tensor), version(tensor)) for tensor in tensors(walk([model], without))]


def _values(model: nn.Module) -> list[Tensor]:
    samples = defaultdict(list)
    for tensor in tensors(walk([model])):
        if type(tensor) in _DENSE and not tensor.is_meta and tensor.is_contiguous():
            samples[tensor.dtype, tensor.device].append(tensor.view(-1)[:: tensor.numel() // _SAMPLED + 1])
    return [torch.cat(group).detach().view(torch.uint8) for group in samples.values()]
