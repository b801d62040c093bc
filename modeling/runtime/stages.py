"""Divides a model's layers into pipeline stages, where a device_map or a hook keeps one graph from holding them all."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compat.dispatch import Place, place_of, weights_loaded
from ..layers.layer import Mixer
from ..ops.backends import has_kernels
from ..state.flat_batch import FlatBatch
from ..state.specs import KeyValueSpec, Specs
from .layer_loop import Activations, Decoder, advance, finish
from .watch import Watch, walk


class PipelineStage(NamedTuple):
    """A run of layers on one device. The number after the last layer stands for the modules that finish a pass.

    offloaded: its weights come to the device for each call. observed: the caller's own code sees its layers.
    In both cases the layers are called as modules, so no graph holds the whole stage.
    interior: the stage is one layer with hooks on itself alone. A graph holds what lies between those hooks, as long as
    this watch sees no change by a pre-hook.
    """

    layers: range
    device: torch.device
    offloaded: bool = False
    observed: bool = False
    interior: Watch | None = None

    @property
    def is_called(self) -> bool:
        return self.offloaded or self.observed

    def run(
        self, model: Decoder, read: Callable[[Tensor, int], FlatBatch], rows: int, inputs_of: Container[int],
        unformed: bool, in_graph: Callable[..., list[Tensor]], metadata: Tensor, *tensors: Tensor,
    ) -> list[Tensor]:  # fmt: skip
        """Takes the tensors of `Activations`. They include `hidden` if the residual sum is `unformed`.

        Returns the inputs of the layers in `inputs_of`, and then such tensors again or the final states.
        """
        rows *= self.observed  # a hook sees each sequence as a row
        batch, last, inner = read(metadata, rows), len(model.blocks), []
        residual, *shared = (x[0].unflatten(0, (rows, -1)) for x in tensors) if rows else tensors
        activations, tail = Activations(residual, shared.pop(0) if unformed else None, shared), batch.tail()
        if self.interior is not None:
            layer, watch = model.blocks[self.layers.start], self.interior

            def interior(metadata: Tensor, residual: Tensor, *shared: Tensor) -> list[Tensor]:
                return layer.outputs(residual, read(metadata, rows), *shared)

            def replay(called: nn.Module, *inputs: Tensor) -> list[Tensor] | None:
                holds = called is layer and not watch.changed([layer], mid_call=True)
                return in_graph(interior, metadata, *inputs) if holds else None

            batch.replay = replay
        if self.is_called:
            for index in range(self.layers.start, min(self.layers.stop, last)):
                with _kernel_weights_loaded(model.blocks[index]) if self.offloaded else nullcontext():
                    activations = Activations(activations.formed(), None, activations.shared)
                    one = range(index, index + 1)
                    activations, found = advance(model, one, activations, batch, tail, False, inputs_of)
                    inner += found
            if last in self.layers:
                inner += advance(model, range(last, last + 1), activations, batch, tail, False, inputs_of)[1]
        else:
            activations, inner = advance(model, self.layers, activations, batch, tail, True, inputs_of)
        if last in self.layers:
            outputs = [*inner, finish(model, activations, batch, tail)]
        else:
            outputs = [*inner, *(x for x in activations[:2] if x is not None), *activations.shared]
        return [x.contiguous().flatten(0, 1)[None] for x in outputs] if rows else outputs


def find_places(units: Sequence[Sequence[nn.Module]]) -> list[Place]:
    """Each unit is a layer or the final modules. There are no places unless accelerate runs each unit in one.

    Two spellings of a device, such as 0 and "cuda:0", are two places, as they are for accelerate.
    """
    places = [_place(walk(unit or units[-2])) for unit in units]  # a drafting head has no final modules
    return [place for place in places if place is not None] if None not in places else []


def find_stages(places: list[Place], observed: list[bool], interiors: list[Watch | None]) -> list[PipelineStage]:
    stages: list[PipelineStage] = []
    for (place, seen, interior), run in groupby(zip(places, observed, interiors)):
        start = stages[-1].layers.stop if stages else 0
        layers = range(start, start + len(list(run)))
        stages.append(PipelineStage(layers, _device(place), place.offloaded, seen, interior))
    return stages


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


def placement_fallback_reason(stages: list[PipelineStage], specs: Specs, embedding: nn.Module) -> str | None:
    """Says why the in-place kernels cannot run these stages, if they cannot."""
    devices = {index: stage.device for stage in stages for index in stage.layers}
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
def _kernel_weights_loaded(layer: nn.Module) -> Iterator[None]:
    """accelerate loads a module's weights for a call, but kernels read a mixer's small parts without calling them."""
    with ExitStack() as stack:
        for part in walk([module for module in layer.modules() if isinstance(module, Mixer)]):
            if not isinstance(part, nn.Linear):
                stack.enter_context(weights_loaded(part))
        yield
