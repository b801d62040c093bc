"""A model's layers: the one loop over them, and their graphs."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import unwrap
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..compat.torch_modules import any_observed, children, hooked, is_offloaded
from ..layers.conv import CausalConv
from ..layers.experts import KNOWN_SIDES, ExpertList
from ..layers.layer import Layer, Mixer
from ..layers.norm import Norm
from ..ops.experts.sides import Side
from ..ops.transfer import arrived
from ..state.batch import Batch, Tail
from ..state.flat_batch import BatchShape, Gatherer, read_metadata
from ..state.specs import Specs
from .graphs import Graphs
from .others import Limits, Others
from .stages import PipelineStage, StageGraphs, find_stages, kernel_weights_loaded, placement_fallback_reason
from .watch import walk

MAX_GRAPHS = 64  # for each span
Reader = Callable[[Tensor], tuple[Batch, Tail | None]]  # from a plan to the pass that it describes
_TRANSPARENT = (__name__.rpartition("runtime")[0], "torch.nn.", "peft.")  # they treat every token alike


class Decoder(Protocol):
    """What the runtime needs of an inner model."""

    positionwise_from: int | None
    routed: list[bool]

    @property
    def peers(self) -> Others | None: ...

    @property
    def blocks(self) -> Sequence[Layer]: ...

    def get_input_embeddings(self) -> nn.Module: ...

    def final_modules(self) -> list[nn.Module]: ...

    def begin(self, embeddings: Tensor) -> Tensor: ...

    def finish(self, hidden: Tensor, branch: Tensor | None, batch: Batch, *shared: Tensor) -> Tensor: ...

    def cut_shared(self, shared: list[Tensor], tail: Tail) -> list[Tensor]: ...


def roots(model: Decoder) -> list[nn.Module]:
    return [*model.blocks, *model.final_modules()]


class Residual(NamedTuple):
    """What goes from one layer to the next: the hidden states as a sum not yet formed, and what layers share."""

    hidden: Tensor
    branch: Tensor | None
    shared: list[Tensor]

    def formed(self) -> Tensor:
        return self.hidden if self.branch is None else self.hidden + self.branch


def run_layers(
    model: Decoder, embeddings: Tensor, batch: Batch, tail: Tail | None, direct: bool, inputs_too: bool = False
) -> list[Tensor]:
    """The final hidden states, then each layer's input if asked for, then the routers' logits if the batch wants them.

    `direct` skips the layers' module calls, which leaves each residual sum to the next norm's kernel.
    """
    hidden, pipeline = model.begin(embeddings), None if model.peers is None else model.peers.pipeline
    if pipeline is None:
        inputs: list[Tensor] | None = [] if inputs_too else None
        stream, logits = _advance(
            model, range(len(model.blocks)), Residual(hidden, None, []), batch, tail, direct, inputs
        )
        return [_finish(model, stream, batch, tail), *(inputs or ()), *logits]
    received, *shared = pipeline.receive(hidden, batch.dtype)
    stream, _ = _advance(model, pipeline.layers, Residual(received, None, shared), batch, tail, direct)
    if pipeline.is_last:
        return [pipeline.broadcast(_finish(model, stream, batch, tail).to(batch.dtype))]
    pipeline.send([stream.formed(), *stream.shared], hidden.dtype)
    return [pipeline.broadcast(torch.empty_like(embeddings if tail is None else tail.take(embeddings)))]


def _advance(
    model: Decoder,
    layers: range,
    stream: Residual,
    batch: Batch,
    tail: Tail | None,
    direct: bool,
    inputs: list[Tensor] | None = None,
) -> tuple[Residual, list[Tensor]]:
    """Runs some layers, and also returns their routers' logits. `inputs` collects what each layer is given."""
    (hidden, branch, shared), narrow_from, router_logits = stream, model.positionwise_from, []
    for index, layer in islice(enumerate(model.blocks), layers.start, layers.stop):
        if tail is not None and tail.batch is not None and narrow_from is not None and index >= narrow_from:
            if index == narrow_from:
                hidden, branch, shared = _cut(model, tail, Residual(hidden, branch, shared))
            batch, tail = tail.batch, None
        if inputs is not None:
            inputs.append(hidden.to(batch.dtype))
        if direct:
            hidden, branch, *shared = layer.run(hidden, branch, batch, *shared)
        else:
            result = layer(hidden, batch, *shared)
            hidden, *shared = result if isinstance(result, tuple) else (result,)
        if batch.router_logits is not None and model.routed[index]:
            router_logits.append(shared.pop())
    return Residual(hidden, branch, shared), router_logits


def _finish(model: Decoder, stream: Residual, batch: Batch, tail: Tail | None) -> Tensor:
    narrows = model.positionwise_from is not None and model.positionwise_from < len(model.blocks)
    if tail is not None and not (narrows and tail.batch is not None):
        stream = _cut(model, tail, stream)
    return model.finish(stream.hidden, stream.branch, batch, *stream.shared)


def _cut(model: Decoder, tail: Tail, stream: Residual) -> Residual:
    hidden, branch, shared = stream
    return Residual(tail.take(hidden), None if branch is None else tail.take(branch), model.cut_shared(shared, tail))


def _run_span(
    model: Decoder, span: PipelineStage, read: Reader, unformed: bool, plan: Tensor, *tensors: Tensor
) -> list[Tensor]:
    """From a stream's tensors, with a branch if it is `unformed`, to the next span's or the final hidden states."""
    batch, tail = read(plan)
    hidden, *shared = tensors
    stream, last = Residual(hidden, shared.pop(0) if unformed else None, shared), len(model.blocks)
    if span.offloaded:
        for index in range(span.layers.start, min(span.layers.stop, last)):
            with kernel_weights_loaded(model.blocks[index]):
                stream = Residual(stream.formed(), None, stream.shared)
                stream, _ = _advance(model, range(index, index + 1), stream, batch, tail, direct=False)
    else:
        stream, _ = _advance(model, span.layers, stream, batch, tail, direct=True)
    if last in span.layers:
        return [_finish(model, stream, batch, tail)]
    return [stream.hidden, *([] if stream.branch is None else [stream.branch]), *stream.shared]


def is_observed(model: Decoder) -> bool:
    """Whether the caller's own code sees what goes into or out of the layers or their parts, by a hook or a wrapper."""
    outer = [module for module in (*model.blocks, *children(model.blocks)) if module is not None]
    foreign = (
        m for m in outer if not isinstance(m, (Layer, Mixer)) and not type(m).__module__.startswith(_TRANSPARENT)
    )
    replaced = (module for module in outer if "forward" in vars(module) and not is_offloaded(module))
    return any(True for _ in foreign) or any(True for _ in replaced) or any_observed(walk(roots(model)))


class ResolvedModel:
    """What follows from the model's modules. It holds for as long as they stay as they are.

    obstacle: why the in-place kernels would not compute what the modules do, or None.
    compiled: the dtypes for which those kernels are compiled.
    spans: the runs of layers that a device_map has made, or none. devices: then each mixer's, which holds its state.
    """

    def __init__(self, model: Decoder) -> None:
        modules = walk(roots(model))
        mixers = [module for module in modules if isinstance(module, Mixer)]
        self.specs: Specs = {mixer.index: mixer.spec for mixer in mixers}
        self._kinds = [weakref.ref(mixer) for mixer in {type(mixer): mixer for mixer in mixers}.values()]
        self.layers = max(self.specs, default=0) + 1
        self.spans = find_stages([*([layer] for layer in model.blocks), model.final_modules()])
        self.devices = {index: span.device for span in self.spans for index in span.layers if index in self.specs}
        self.observed = is_observed(model)
        self.obstacle = "a module has a hook or is wrapped" if self.observed else self._obstacle(model, modules)
        self._own, self._limits = (self.observed, self.obstacle), Limits()
        self.compiled: set[torch.dtype] = set()
        with torch.no_grad():
            self._sides = {id(module): module.stacks() for module in modules if isinstance(module, ExpertList)}
        self._holds: Callable[[ExpertList], bool] | None = None
        # Experts without sides wait for the device to count their tokens, and LLM.int8 to find its outliers.
        waits = None in self._sides.values() or any(type(module).__name__ == "Linear8bitLt" for module in modules)
        self._graphable = not waits and (model.peers is None or model.peers.capturable)
        kind, most = (StageGraphs, MAX_GRAPHS * len(self.spans)) if self.spans else (Graphs, MAX_GRAPHS)
        self.graphs = kind(most, self._graphable, in_step=model.peers is not None)

    @property
    def reads_prompts(self) -> bool:
        """Whether the in-place kernels also take several tokens of a sequence."""
        return self._has_prompt_kernels() and not self._limits.no_prompt_kernels

    def _has_prompt_kernels(self) -> bool:
        return all(mixer is None or mixer.has_prompt_kernels for mixer in (kind() for kind in self._kinds))

    def own_limits(self) -> Limits:
        observed, obstacle = self._own
        return Limits(observed, obstacle is not None, not self._has_prompt_kernels(), not self._graphable)

    def follow(self, limits: Limits) -> None:
        """Takes on the limits of all processes together."""
        self._limits, self.observed, self.graphs.enabled = limits, limits.observed, not limits.no_graphs
        self.obstacle = self._own[1] or ("another process cannot use them" if limits.no_kernels else None)

    @property
    def may_postpone(self) -> bool:
        """Whether there are separate experts, and a pass in place asks for the sides of all of them."""
        return bool(self._sides) and all(self._sides.values()) and not (self.obstacle or self.spans)

    def postponing(self, holds: Callable[[ExpertList], bool]) -> "ResolvedModel":
        """A copy whose passes look at each layer's experts when they reach them. A graph would not, so it has none."""
        stage = copy.copy(self)
        stage._holds, stage.graphs = holds, Graphs(0, False)
        return stage

    def _sides_of(self, experts: ExpertList) -> list[Side] | None:
        sides = self._sides.get(id(experts))  # expert parallelism calls a list that is no module of the model
        return sides if sides is None or self._holds is None or self._holds(experts) else None

    @contextmanager
    def lending_sides(self) -> Iterator[None]:
        """Within it, separate experts take the sides that were found for inference, wherever those hold."""
        usable = not (self.obstacle or self.spans or torch.is_grad_enabled())
        outer = KNOWN_SIDES.set(self._sides_of if usable else lambda _: None)
        try:
            yield
        finally:
            KNOWN_SIDES.reset(outer)

    def run(
        self, model: Decoder, shape: BatchShape, gather: Gatherer | None, embeddings: Tensor, plan: Tensor
    ) -> Tensor:
        """One pass by the in-place kernels."""
        read = partial(read_metadata, shape=shape, layers=self.layers, dtype=embeddings.dtype, gather=gather)
        return self.run_plan(model, read, embeddings, plan)

    def run_plan(self, model: Decoder, read: Reader, embeddings: Tensor, plan: Tensor) -> Tensor:
        """As `run`, for a plan in any layout."""
        if self.spans:
            return self.run_spans(model, read, embeddings, plan)
        batch, tail = read(plan)
        with self.lending_sides():
            return run_layers(model, embeddings, batch, tail, direct=True)[0]

    def run_spans(self, model: Decoder, read: Reader, embeddings: Tensor, plan: Tensor) -> Tensor:
        """Each span reads its own copy of the plan. The final hidden states come back to the embeddings' device."""
        assert isinstance(self.graphs, StageGraphs)
        tensors, unformed = [model.begin(embeddings)], False
        for span in self.spans:
            tensors = self.graphs.run_span(span, partial(_run_span, model, span, read, unformed), plan, *tensors)
            unformed = not span.offloaded
        return arrived(tensors[0], embeddings.device)

    def _obstacle(self, model: Decoder, modules: list[nn.Module]) -> str | None:
        if any(unwrap(type(layer).forward) is not unwrap(Layer.forward) for layer in model.blocks):
            return "a layer's forward was replaced"
        if self.spans:
            return placement_fallback_reason(self.spans, self.specs, model.get_input_embeddings()) or _part_obstacle(
                modules
            )
        if any(map(hooked, modules)):
            return "a module is sharded, its forward was replaced, or device_map divides a layer"
        if len({weight.device for module in modules for weight in module.parameters(recurse=False)}) > 1:
            return "the model lies on several devices without a device_map"
        return _part_obstacle(modules)


def _part_obstacle(modules: list[nn.Module]) -> str | None:
    for module in modules:
        if isinstance(module, (Mixer, Norm, CausalConv)):
            if not all(type(w) is nn.Parameter and w.is_contiguous() for w in module.parameters(recurse=False)):
                return "a weight is sharded or not contiguous"
        if isinstance(module, CausalConv) and module.activation is not None:
            return "a convolution's activation is not SiLU"
        if isinstance(module, Mixer):
            if any(type(module.get_submodule(name)) not in (CausalConv, Norm) for name in module.read_by_kernels):
                return "a convolution or norm is wrapped"
            if module.training and getattr(module, "dropout", None):
                return "attention dropout is on (call model.eval())"
    return None
