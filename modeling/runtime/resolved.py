"""Caches what the runner works out about a model's modules, and its CUDA graphs, until a module changes."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import unwrap

import torch
from torch import nn

from ..compat.dispatch import Place
from ..compat.torch_modules import any_observed, hooked, is_offloaded
from ..layers.conv import CausalConv
from ..layers.experts import KNOWN_STACKS, ExpertList
from ..layers.layer import Layer, Mixer
from ..layers.mla import MLA
from ..layers.norm import Norm
from ..layers.quantised_experts import QuantisedExperts
from ..ops.linear.rounding import NORMS_ROUND
from ..state.specs import Specs
from .graphs import Graphs
from .layer_loop import Decoder, may_cut_early, roots
from .others import Limits
from .stages import find_places, find_stages, placement_fallback_reason
from .watch import Watch, is_foreign, is_observed, is_plain_inside, walk

MAX_GRAPHS = 128  # for each pipeline stage


class ResolvedModel:
    """observed: the caller's own code sees a layer or a part of one.

    has_foreign: a module at any depth is of a class that we do not know, so a CPU records no tape.
    fallback_reason: why the in-place kernels would not compute what the modules do, or None.
    compiled: the dtypes for which those kernels are compiled.
    stages: the pipeline stages, or none if one graph holds all layers.
    rounds: a projection takes FP8 activations.
    narrow: the classes of the specs that are narrow.
    expands_keys: long chunks are much faster outside a graph. It is false in a pipeline, whose stages pad alike.
    devices: under a device_map each mixer's device, which holds its state.
    """

    def __init__(self, model: Decoder) -> None:
        modules = walk(roots(model))
        units = [*(list[nn.Module]([layer]) for layer in model.blocks), model.final_modules()]
        mixers = [module for module in modules if isinstance(module, Mixer)]
        self.specs: Specs = {mixer.index: mixer.spec for mixer in mixers}
        self.narrow = {type(spec) for spec in self.specs.values() if spec.narrow}
        in_pipeline = model.peers is not None and model.peers.pipeline is not None
        self.expands_keys = any(isinstance(mixer, MLA) for mixer in mixers) and not in_pipeline
        self.cuts_early = may_cut_early(model)
        self.rounds = any(getattr(module, "rounds_inputs", False) for module in modules)
        self._kinds = [weakref.ref(mixer) for mixer in {type(mixer): mixer for mixer in mixers}.values()]
        self.layers = max(self.specs, default=0) + 1
        seen, places = [is_observed(unit) for unit in units], find_places(units)
        self.observed, self._mapped, self.has_foreign = any(seen), bool(places), any(map(is_foreign, modules))
        if self.observed and not places:
            places = [Place(next(model.blocks[0].parameters(), torch.empty(0)).device, False)] * len(units)
        with torch.no_grad():
            self._stacks = {id(module): module.stacks() for module in modules if isinstance(module, ExpertList)}
        interiors = [
            Watch([layer]) if observed and is_plain_inside(layer) and not self._waits([layer]) else None
            for layer, observed in zip(model.blocks, seen)
        ]
        self.stages = find_stages(places, seen, [*interiors, None])
        self.devices = {
            i: stage.device for stage in self.stages for i in stage.layers if self._mapped and i in self.specs
        }
        unseen = [module for unit, observed in zip(units, seen) if not observed for module in unit]
        self.fallback_reason = self._fallback_reason(model, modules, unseen) or _part_fallback_reason(modules)
        self._own, self._limits = (self.observed, self.fallback_reason), Limits()
        self.compiled: set[torch.dtype] = set()
        self._graphable = not self._waits(unseen) and (model.peers is None or model.peers.capturable)
        self.graphs = Graphs(MAX_GRAPHS * max(len(self.stages), 1), self._graphable, in_step=model.peers is not None)

    def _waits(self, roots: list[nn.Module]) -> bool:
        """Experts without stacks wait for the device to count their tokens, and LLM.int8 to find its outliers."""
        return any(
            self._stacks.get(id(module), ()) is None
            or (isinstance(module, QuantisedExperts) and module.stacks() is None)
            or type(module).__name__ == "Linear8bitLt"
            for module in walk(roots)
        )

    @property
    def prefills_in_place(self) -> bool:
        """Whether the in-place kernels also take several tokens of a sequence."""
        return self._has_prefill_kernels() and not self._limits.no_prefill_kernels

    def _has_prefill_kernels(self) -> bool:
        return all(mixer is None or mixer.has_prefill_kernels for mixer in (kind() for kind in self._kinds))

    def own_limits(self) -> Limits:
        observed, reason = self._own
        return Limits(observed, reason is not None, not self._has_prefill_kernels(), not self._graphable)

    def follow(self, limits: Limits) -> None:
        """Takes on the limits of all processes together."""
        self._limits, self.observed, self.graphs.enabled = limits, limits.observed, not limits.no_graphs
        self.fallback_reason = self._own[1] or ("another process cannot use them" if limits.no_kernels else None)

    @contextmanager
    def lending_stacks(self) -> Iterator[None]:
        """Within it, separate experts take the stacks that were found for inference.

        Norms also round their outputs for FP8 projections, unless the caller's code could change those in between.
        """
        usable = not (self.fallback_reason or self._mapped or torch.is_grad_enabled())
        outer = KNOWN_STACKS.set(self._stacks if usable else None)
        rounding = NORMS_ROUND.set(self.rounds and not (self.observed or self.has_foreign or self.fallback_reason))
        try:
            yield
        finally:
            NORMS_ROUND.reset(rounding)
            KNOWN_STACKS.reset(outer)

    def _fallback_reason(self, model: Decoder, modules: list[nn.Module], unseen: list[nn.Module]) -> str | None:
        layers = set(model.blocks).intersection(unseen)
        if any(unwrap(type(layer).forward) is not unwrap(Layer.forward) for layer in layers):
            return "a layer's forward was replaced"
        if self.observed and model.peers is not None:
            return "a module of a divided model has a hook or is wrapped"
        if self._mapped:
            return placement_fallback_reason(self.stages, self.specs, model.get_input_embeddings())
        if any(map(hooked, walk(unseen))) or any(map(is_offloaded, modules)):
            return "a module is sharded, its forward was replaced, or device_map divides a layer"
        if len({weight.device for module in modules for weight in module.parameters(recurse=False)}) > 1:
            return "the model lies on several devices without a device_map"
        return None


def _part_fallback_reason(modules: list[nn.Module]) -> str | None:
    for module in modules:
        if isinstance(module, (Mixer, Norm, CausalConv)):
            if not all(type(w) is nn.Parameter and w.is_contiguous() for w in module.parameters(recurse=False)):
                return "a weight is sharded or not contiguous"
        if isinstance(module, CausalConv) and module.activation is not None:
            return "a convolution's activation is not SiLU"
        if isinstance(module, Mixer):
            if any(type(module.get_submodule(name)) not in (CausalConv, Norm) for name in module.read_by_kernels):
                return "a convolution or norm is wrapped"
            for name in (*module.read_by_kernels, *module.fused_by_kernels):
                parts = walk([module.get_submodule(name)])
                if any_observed(parts) or any(hooked(part) and not is_offloaded(part) for part in parts):
                    return f"a mixer's {name}, which the kernels fuse, has a hook"
            if module.training and getattr(module, "dropout", None):
                return "attention dropout is on (call model.eval())"
    return None


# These are kept beside the models and not in them, so that a model can be copied and pickled.
_RESOLVED: weakref.WeakKeyDictionary[Decoder, tuple[Watch, ResolvedModel]] = weakref.WeakKeyDictionary()
_FIXED: ContextVar[tuple[Decoder, ResolvedModel] | None] = ContextVar("fixed", default=None)


@contextmanager
def fixed(model: Decoder, resolved: ResolvedModel) -> Iterator[None]:
    """Within it nothing looks for changes to the model, which saves time. So no code of the caller's may run."""
    outer = _FIXED.set((model, resolved))
    try:
        yield
    finally:
        _FIXED.reset(outer)


def resolve_model(model: Decoder, mid_call: bool = False) -> ResolvedModel:
    """mid_call: it is for a later step of a call that has resolved the model already."""
    if (known := _FIXED.get()) is not None and known[0] is model:
        return known[1]
    if (kept := _RESOLVED.get(model)) is None or kept[0].changed(roots(model), mid_call):
        kept = _RESOLVED[model] = Watch(roots(model)), ResolvedModel(model)
    return kept[1]


def drop_stale_graphs(model: Decoder) -> None:
    if model in _RESOLVED and _RESOLVED[model][0].changed(roots(model)):
        del _RESOLVED[model]
