"""A model's layers: the one loop over them, and their graphs."""

import weakref
from collections.abc import Sequence
from inspect import unwrap
from typing import Protocol

import torch
from torch import Tensor, nn

from ..compat.torch_modules import any_hooked, any_observed, children, is_offloaded
from ..layers.conv import CausalConv
from ..layers.experts import ExpertList
from ..layers.layer import Layer, Mixer
from ..layers.norm import Norm
from ..state.batch import Batch, Tail
from ..state.flat_batch import Gatherer, Shape, read_plan
from ..state.specs import Specs
from .graphs import Graphs
from .watch import walk

MOST_GRAPHS = 64
_TRANSPARENT = (__name__.rpartition("runtime")[0], "torch.nn.", "peft.")  # they treat every token alike


class Decoder(Protocol):
    """What the runtime needs of an inner model."""

    positionwise_from: int | None
    routed: list[bool]

    @property
    def blocks(self) -> Sequence[Layer]: ...

    def get_input_embeddings(self) -> nn.Module: ...

    def final_modules(self) -> list[nn.Module]: ...

    def begin(self, embeddings: Tensor) -> Tensor: ...

    def finish(self, hidden: Tensor, branch: Tensor | None, batch: Batch, *shared: Tensor) -> Tensor: ...

    def cut_shared(self, shared: list[Tensor], tail: Tail) -> list[Tensor]: ...


def roots(model: Decoder) -> list[nn.Module]:
    return [*model.blocks, *model.final_modules()]


def run_layers(
    model: Decoder, embeddings: Tensor, batch: Batch, tail: Tail | None, direct: bool, inputs_too: bool = False
) -> list[Tensor]:
    """The final hidden states, then each layer's input if asked for, then the routers' logits if the batch wants them.

    `direct` skips the layers' module calls, which leaves each residual sum to the next norm's kernel.
    """
    hidden, branch = model.begin(embeddings), None
    shared: list[Tensor] = []
    inputs, router_logits = [], []
    for index, layer in enumerate(model.blocks):
        if tail is not None and tail.batch is not None and index == model.positionwise_from:
            hidden, branch, shared = _cut(model, tail, hidden, branch, shared)
            batch, tail = tail.batch, None
        if inputs_too:
            inputs.append(hidden.to(batch.dtype))
        if direct:
            hidden, branch, *shared = layer.run(hidden, branch, batch, *shared)
        else:
            result = layer(hidden, batch, *shared)
            hidden, *shared = result if isinstance(result, tuple) else (result,)
        if batch.router_logits is not None and model.routed[index]:
            router_logits.append(shared.pop())
    if tail is not None:
        hidden, branch, shared = _cut(model, tail, hidden, branch, shared)
    return [model.finish(hidden, branch, batch, *shared), *inputs, *router_logits]


def _cut(
    model: Decoder, tail: Tail, hidden: Tensor, branch: Tensor | None, shared: list[Tensor]
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    return tail.take(hidden), None if branch is None else tail.take(branch), model.cut_shared(shared, tail)


def is_observed(model: Decoder) -> bool:
    """Whether the caller's own code sees what goes into or out of the layers or their parts, by a hook or a wrapper."""
    outer = [module for module in (*model.blocks, *children(model.blocks)) if module is not None]
    foreign = (
        m for m in outer if not isinstance(m, (Layer, Mixer)) and not type(m).__module__.startswith(_TRANSPARENT)
    )
    replaced = (module for module in outer if "forward" in vars(module) and not is_offloaded(module))
    return any(True for _ in foreign) or any(True for _ in replaced) or any_observed(walk(roots(model)))


class Stage:
    """What follows from the model's modules. It holds for as long as they stay as they are.

    obstacle: why the in-place kernels would not compute what the modules do, or None.
    compiled: the dtypes for which those kernels are compiled.
    """

    def __init__(self, model: Decoder) -> None:
        modules = walk(roots(model))
        mixers = [module for module in modules if isinstance(module, Mixer)]
        self.specs: Specs = {mixer.index: mixer.spec for mixer in mixers}
        self._kinds = [weakref.ref(mixer) for mixer in {type(mixer): mixer for mixer in mixers}.values()]
        self.layers = max(self.specs, default=0) + 1
        self.observed = is_observed(model)
        self.obstacle = "a module has a hook or is wrapped" if self.observed else _obstacle(model, modules)
        self.compiled: set[torch.dtype] = set()
        # These wait for the device: to count each expert's tokens, and to find LLM.int8's outliers.
        waits = any(isinstance(module, ExpertList) or type(module).__name__ == "Linear8bitLt" for module in modules)
        self.graphs = Graphs(MOST_GRAPHS, enabled=not waits)

    @property
    def reads_prompts(self) -> bool:
        """Whether the in-place kernels also take several tokens of a sequence."""
        return all(mixer is None or mixer.has_prompt_kernels for mixer in (kind() for kind in self._kinds))

    def run(self, model: Decoder, shape: Shape, gather: Gatherer | None, embeddings: Tensor, plan: Tensor) -> Tensor:
        """One pass by the in-place kernels."""
        batch, tail = read_plan(plan, shape, self.layers, embeddings.dtype, gather)
        return run_layers(model, embeddings, batch, tail, direct=True)[0]


def _obstacle(model: Decoder, modules: list[nn.Module]) -> str | None:
    if any_hooked(modules) or any(unwrap(type(layer).forward) is not unwrap(Layer.forward) for layer in model.blocks):
        return "a module is offloaded or sharded, or its forward was replaced"
    devices: set[torch.device] = {weight.device for module in modules for weight in module.parameters(recurse=False)}
    if len(devices) > 1:
        return "the model lies on several devices"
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
