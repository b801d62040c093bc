"""Where a device_map has put a model's layers. A span is a run of layers in one place, and has graphs of its own."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compat.dispatch import Place, place_of, weights_loaded
from ..layers.layer import Mixer
from ..ops.backends import has_kernels
from ..ops.graphs import Result
from ..ops.transfer import arrived
from ..state.specs import KeyValueSpec, Specs
from .graphs import Graphs
from .watch import walk

_PASS: ContextVar[Hashable] = ContextVar("pass", default=None)


class PipelineStage(NamedTuple):
    """layers: the number after the last layer stands for the modules that finish a pass.

    offloaded: its weights come to the device for each call, so its layers are called as modules, and in no graph.
    """

    layers: range
    device: torch.device
    offloaded: bool


def find_stages(units: Sequence[Sequence[nn.Module]]) -> list[PipelineStage]:
    """Each unit is a layer or the final modules. There are no spans unless accelerate runs each unit in one place.

    Two spellings of a device, such as 0 and "cuda:0", are two places, as they are for accelerate.
    """
    spans: list[PipelineStage] = []
    for place, run in groupby(_place(walk(unit)) for unit in units):
        if place is None:
            return []
        start = spans[-1].layers.stop if spans else 0
        spans.append(PipelineStage(range(start, start + len(list(run))), _device(place), place.offloaded))
    return spans


def _device(place: Place) -> torch.device:
    return torch.empty(0, device=place.device).device


def _place(modules: list[nn.Module]) -> Place | None:
    places = {place_of(module) for module in modules if "forward" in vars(module)}
    known = [place for place in places if place is not None]
    if len(known) < len(places) or len({place.device for place in known}) != 1:
        return None
    place = Place(known[0].device, any(place.offloaded for place in known))
    devices = {weight.device for module in modules for weight in module.parameters(recurse=False) if not weight.is_meta}
    return place if devices <= {_device(place)} else None


def placement_fallback_reason(spans: list[PipelineStage], specs: Specs, embedding: nn.Module) -> str | None:
    """Why the in-place kernels cannot run these spans, or None."""
    devices = {index: span.device for span in spans for index in span.layers}
    first = [_device(place)] if (place := place_of(embedding)) else []
    if len({(device.type, has_kernels(device)) for device in (*first, *devices.values())}) > 1:
        return "the layers run on devices of different kinds"
    for layer, spec in specs.items():
        if isinstance(spec, KeyValueSpec) and spec.source is not None and devices[spec.source] != devices[layer]:
            return (
                f"layer {layer} attends on the keys of layer {spec.source}, so device_map must put both on one device"
            )
    return None


@contextmanager
def kernel_weights_loaded(layer: nn.Module) -> Iterator[None]:
    """accelerate loads a module's weights for a call, but kernels read a mixer's small parts without calling them."""
    with ExitStack() as stack:
        for part in walk([module for module in layer.modules() if isinstance(module, Mixer)]):
            if not isinstance(part, nn.Linear):
                stack.enter_context(weights_loaded(part))
        yield


class StageGraphs(Graphs):
    """A graph belongs to one device. So a pass runs without one, and each span within it becomes a graph."""

    def run(self, key: Hashable, function: Callable[..., Result], *arguments: Tensor) -> Result:
        outer = _PASS.set(key)
        try:
            return function(*(arrived(argument, arguments[0].device) for argument in arguments))
        finally:
            _PASS.reset(outer)

    def run_span(self, span: PipelineStage, function: Callable[..., Result], *arguments: Tensor) -> Result:
        """The arguments may lie anywhere. Only a pass that came through `run` has a shape that is worth a graph."""
        key, moved = _PASS.get(), [arrived(argument, span.device) for argument in arguments]
        return function(*moved) if key is None or span.offloaded else super().run((key, span), function, *moved)
