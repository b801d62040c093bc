"""What we read and undo of the hooks by which accelerate carries out a device_map."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from .torch_modules import is_offloaded

_ADDED = ("_hf_hook", "_old_forward", "forward")


class Place(NamedTuple):
    """device: where a module runs, as the map spells it. offloaded: whether its weights go there for each call."""

    device: torch.device | str | int
    offloaded: bool


def place_of(module: nn.Module) -> Place | None:
    """None unless the module has such a hook, and nothing else stands in for its class's forward."""
    hook, forward, inner = (vars(module).get(name) for name in ("_hf_hook", "forward", "_old_forward"))
    if type(hook).__name__ != "AlignDevicesHook" or hook.execution_device is None:  # type: ignore[union-attr]
        return None
    caller = getattr(getattr(forward, "func", None), "__module__", None)
    if caller != "accelerate.hooks" or getattr(inner, "__func__", None) is not type(module).forward:
        return None
    return Place(hook.execution_device, hook.offload)  # type: ignore[union-attr]


@contextmanager
def weights_loaded(module: nn.Module) -> Iterator[None]:
    """Within it an offloaded module holds its own weights, whether or not it is called."""
    hook = vars(module).get("_hf_hook")
    if hook is None or not hook.offload:
        yield
        return
    hook.pre_forward(module)
    hook.offload = False
    try:
        yield
    finally:
        hook.offload = True
        hook.post_forward(module, None)


def run_on(layers: Iterable[nn.Module], device: torch.device) -> None:
    """Hooks layers that lie on a device as a device_map would, so that their inputs go there."""
    try:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module
    except ImportError as error:
        raise ImportError("A model on several devices needs accelerate.") from error
    for layer in layers:
        add_hook_to_module(layer, AlignDevicesHook(device))


def drop_idle_hooks(layers: Iterable[nn.Module]) -> None:
    """Where a layer lies whole on one device, its own hook moves all its inputs, so its parts need none.

    accelerate hooks every part, and the kernels read a projection's weight only while it has no hook.
    """
    for layer in layers:
        place, parts = place_of(layer), [part for part in layer.modules() if part is not layer and is_offloaded(part)]
        if place is not None and not place.offloaded and all(place_of(part) == place for part in parts):
            for part in parts:
                for name in _ADDED:
                    delattr(part, name)
