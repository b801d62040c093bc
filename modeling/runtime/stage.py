"""The fused decode step, replayed as a CUDA graph where one can run.

The kernels find the cache through a table of addresses and read its lengths on the device. So one graph for a
batch size serves every cache at every length, and neither a new cache nor a grown one needs a new capture.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.cache import HybridCache
from ..layers.context import Context
from ..layers.conv import CausalConv
from ..layers.experts import ExpertList
from ..layers.layer import Mixer
from ..layers.norm import Norm
from ..ops.backends import forced, say_once
from ..ops.graphs import Graphs
from ..ops.linear.entry import hooked
from ..ops.numerics import without_autocast
from ..ops.segments import Segments
from ..ops.step import has_step_kernels


@dataclass
class Table:
    """Row i holds the addresses of layer i's two tensors, or one address and its capacity."""

    addresses: Tensor
    dtype: torch.dtype
    room: float  # the positions that fit before a store has to grow


class Plan:
    """How one model decodes, for as long as its modules, its weights' addresses and its adapters stay as they are."""

    def __init__(self, modules: list[nn.Module], fingerprint: list[Any]) -> None:
        self.fingerprint = fingerprint
        self.adapters = [weakref.ref(module) for module in modules if hasattr(module, "_active_adapter")]
        self.settings = self._settings()
        self.obstacle = _obstacle(modules)
        # These wait for the device: to count each expert's tokens, and to find LLM.int8's outliers.
        syncing = any(isinstance(m, ExpertList) or type(m).__name__ == "Linear8bitLt" for m in modules)
        self.graphs = Graphs(enabled=not syncing)

    def _settings(self) -> list[Any]:
        adapters = [vars(adapter()) for adapter in self.adapters if adapter() is not None]
        keys = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
        return [forced(), *(_frozen(adapter.get(key)) for adapter in adapters for key in keys)]

    def current(self) -> bool:
        return self._settings() == self.settings

    def run(self, model: Any, *inputs: Tensor) -> Tensor:
        return self.graphs.run((len(inputs[0]), inputs[0].dtype), functools.partial(_step, model), *inputs)


# Beside the models and not in them, so that a model can be copied and pickled.
_PLANS: weakref.WeakKeyDictionary[nn.Module, Plan] = weakref.WeakKeyDictionary()


def drop_graphs(model: nn.Module) -> None:
    _PLANS.pop(model, None)


def plan_for(model: Any, recently_checked: bool) -> Plan:
    """Walking the model takes about as long as a step, so within generate() only the adapters are checked again."""
    plan = _PLANS.get(model)
    if plan is not None and recently_checked and plan.current():
        return plan
    modules = [*model.blocks, model.final_norm, *model.final_modules()]
    for module in modules:  # the list grows as it is walked
        modules.extend([child for child in module._modules.values() if child is not None])
    fingerprint: list[Any] = []
    for module in modules:
        fingerprint.append((id(module), type(module), module.training, hooked(module)))
        for tensors in (module._parameters, module._buffers):
            for tensor in tensors.values():
                if tensor is not None:
                    fingerprint.append((tensor.data_ptr(), tensor.dtype) if type(tensor) in _DENSE else id(tensor))
    if plan is None or plan.fingerprint != fingerprint or not plan.current():
        plan = _PLANS[model] = Plan(modules, fingerprint)
    return plan


_DENSE = (Tensor, nn.Parameter)


def _frozen(value: Any) -> Any:
    return tuple(value.items()) if isinstance(value, dict) else tuple(value) if isinstance(value, list) else value


def _obstacle(modules: list[nn.Module]) -> str | None:
    """Why the fused step would not compute what the modules do."""
    if any(hooked(module) for module in modules):
        return "a module has a hook, or is offloaded or sharded"
    weights = [weight for module in modules for weight in module.parameters(recurse=False)]
    if len({weight.device for weight in weights}) > 1:
        return "the model lies on several devices"
    for module in modules:
        if isinstance(module, (Mixer, Norm, CausalConv)):
            if not all(type(w) is nn.Parameter and w.is_contiguous() for w in module.parameters(recurse=False)):
                return "a weight is sharded or not contiguous"
        if isinstance(module, CausalConv) and module.activation is not None:
            return "a convolution's activation is not SiLU"
        if isinstance(module, Mixer):
            if any(type(module.get_submodule(name)) not in (CausalConv, Norm) for name in module.read_by_step):
                return "a convolution or norm is wrapped"
            if module.training and getattr(module, "dropout", None):
                return "attention dropout is on (call model.eval())"
    return None


def _step(model: Any, embeddings: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    context = Context(Segments(len(embeddings), 1), embeddings.dtype, {}, 1, lengths, table=table)
    shared: list[Tensor] = []
    hidden, branch = model.begin(embeddings), None
    for layer in model.blocks:
        hidden, branch, *shared = layer.run(hidden, branch, context, *shared)
    return model.finish(hidden, branch, context, *shared)


def _table(cache: HybridCache, layers: int, like: Tensor) -> Table | None:
    """Brings the states into the form that the kernels address, with room for one more token."""
    table = cache._table
    if table and cache._seen < table.room and (table.dtype, table.addresses.device) == (like.dtype, like.device):
        return table
    if any(tensor.device != like.device for state in cache._states.values() for tensor in state.tensors()):
        return None
    rows, room = [[0, 0] for _ in range(layers)], float("inf")
    for layer, kept in cache._states.items():
        # A state that a backward pass may still read must not be stepped in place.
        state: Any = kept.map(lambda t: t.detach().clone() if t.requires_grad or t.data_ptr() % 16 else t)
        if hasattr(state, "window"):
            state.entries = state.entries.to(like.dtype).contiguous()
            entries = state.reserve(cache._seen + 1, like)
            rows[layer] = [entries.data_ptr(), entries.shape[1]]
            room = room if entries.shape[1] == state.window else min(room, entries.shape[1])
        else:
            state.state, state.conv = state.state.float().contiguous(), state.conv.to(like.dtype).contiguous()
            rows[layer] = [state.state.data_ptr(), state.conv.data_ptr()]
        cache._states[layer] = state
    cache._table = Table(torch.tensor(rows, device=like.device), like.dtype, room)
    return cache._table


def fused_step(model: Any, embeddings: Tensor, cache: HybridCache, recently_checked: bool) -> Tensor | None:
    """The final hidden state after one real token a row, or None if the general path has to compute it."""
    if not has_step_kernels(embeddings):
        return None
    plan = plan_for(model, recently_checked)
    if plan.obstacle:
        say_once(f"decoding runs without the fused step and its CUDA graph, which is much slower: {plan.obstacle}.")
        return None
    table = _table(cache, len(model.blocks), embeddings)
    if table is None:
        return None
    assert cache._lengths is not None
    with without_autocast(embeddings):
        hidden = plan.run(model, embeddings, table.addresses, cache._lengths)
    cache._lengths, cache._seen = cache._lengths + 1, cache._seen + 1
    return hidden
