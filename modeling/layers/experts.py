"""The routed experts of a layer, held stacked and stored one by one."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..compat.calibration import calibrates_all_experts
from ..compat.peft_layers import stacked_loras
from ..compat.torch_modules import all_plain, child_of_each, hooked, linear_parameters
from ..ops.activation.entry import Activation
from ..ops.experts.entry import experts, experts_of_stacks, one_by_one, readable_stacks, takes_stacks
from ..ops.experts.stacks import resolve_separate, resolve_stacked
from ..ops.graphs import can_branch, side_by_side
from ..ops.linear.resolve import resolve_weight
from ..ops.linear.weight import Weight
from .division import Division
from .mlp import MLP

# Resolving separate experts is slow. So a pass may supply their cached stacks, by the id of each layer's list.
KNOWN_STACKS: ContextVar[dict[int, list[Weight] | None] | None] = ContextVar("stacks", default=None)


class Experts(nn.Module):
    """`gate_up_proj` (experts, 2 inner, hidden), or `up_proj` without a gate, and `down_proj` (experts, hidden, inner).

    `names` are the names of an expert's projections in a checkpoint, as in MLP.
    """

    def __init__(self, count: int, hidden: int, inner: int, activation: Activation, names: tuple[str, ...]) -> None:
        super().__init__()
        self.count, self.inner, self.activation, self.names = count, inner, activation, names
        self.gated = len(names) == 3
        self.up_name = stacked_up_name(names)
        self.register_parameter(self.up_name, nn.Parameter(torch.empty(count, (len(names) - 1) * inner, hidden)))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, inner))

    def initialise(self, std: float) -> None:
        init.normal_(getattr(self, self.up_name), std=std)
        init.normal_(self.down_proj, std=std)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        up, down = getattr(self, self.up_name), self.down_proj
        tokens, chosen, weights = (t.flatten(0, -2) for t in (x, chosen, weights))
        return experts(tokens, chosen, weights, up, down, self.activation, gated=self.gated).view(x.shape)

    def division(self) -> Division:
        if self.gated:
            return Division(self.inner, "down_proj", paired=(self.up_name,), inputs=(0, 2))
        return Division(self.inner, "down_proj", (self.up_name,), inputs=(0, 2))

    def separate(self) -> "ExpertList":
        """Returns the same experts as separate MLPs, which share this module's memory."""
        with torch.device("meta"):
            mlps = (MLP(self.down_proj.shape[1], self.inner, self.activation, self.names) for _ in range(self.count))
            separate = ExpertList(mlps).to(self.down_proj.dtype)
        for name, stacked, where in () if self.down_proj.is_meta else self.slices():
            whole = getattr(self, stacked)
            weight = nn.Parameter(with_own_storage(whole.detach()[where].contiguous()), whole.requires_grad)
            separate.get_submodule(name.removesuffix(".weight")).weight = weight
        return separate.train(self.training)

    @classmethod
    def of(cls, separate: "ExpertList") -> "Experts | None":
        """Returns a stacked copy of separate experts, if they are plain MLPs without biases."""
        if (mlps := separate.plain_mlps()) is None:
            return None
        found = [linear_parameters(linear) for mlp in mlps for linear in mlp.children()]
        weights = [own[0] for own in found if own and own[1] is None]
        if len(weights) < len(found):
            return None
        (hidden, inner), like = weights[-1].shape, weights[-1]
        with torch.device("meta"):
            stacked = cls(len(mlps), hidden, inner, mlps[0].activation, separate.names).to(like.dtype)
        stacked.to_empty(device=like.device).load_state_dict(separate.state_dict())
        return stacked.requires_grad_(like.requires_grad).train(separate.training)

    def slices(self) -> Iterator[tuple[str, str, tuple[int, slice]]]:
        """Yields each tensor's name in a checkpoint, the stacked parameter that holds it, and its index there."""
        for expert in range(self.count):
            for part, name in enumerate(self.names[:-1]):
                rows = slice(part * self.inner, (part + 1) * self.inner)
                yield f"{expert}.{name}.weight", self.up_name, (expert, rows)
            yield f"{expert}.{self.names[-1]}.weight", "down_proj", (expert, slice(None))

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, object],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Also takes per-expert tensors, even a few at a time, since Trainer resumes from one shard after another."""
        absent, found = [], set()
        for name, stacked, where in self.slices():
            value = state_dict.pop(prefix + name, None)
            if value is None:
                absent.append((prefix + name, prefix + stacked))
                continue
            found.add(prefix + stacked)
            target = getattr(self, stacked)
            if target.is_meta and metadata.get("assign_to_params_buffers"):
                target = nn.Parameter(value.new_empty(target.shape), requires_grad=target.requires_grad)
                setattr(self, stacked, target)
            target = target.detach()[where]
            if value.shape == target.shape:
                target.copy_(value.detach())
            else:
                errors.append(f"{prefix}{name} has shape {tuple(value.shape)}; the model needs {tuple(target.shape)}.")
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        missing[:] = [name for name in missing if name not in found]
        missing.extend(name for name, stacked in absent if stacked in found)


class ExpertList(nn.ModuleList):
    """Experts as separate MLPs, as quantisers and adapters on single experts need them.

    Kernels read all experts at once by their addresses. Otherwise each expert is called, which waits for the device.
    """

    stays_separate = False  # the caller asked for this form

    def plain_mlps(self) -> list[MLP] | None:
        """Returns the experts, unless one of them or this list has a hook or another class."""
        mlps = cast(list[MLP], list(self))
        plain = type(self) is ExpertList and not hooked(self) and type(mlps[0]) is MLP and all_plain(mlps)
        return mlps if plain else None

    @property
    def names(self) -> tuple[str, ...]:
        """The names of an expert's projections."""
        return next(module.names for module in self.modules() if isinstance(module, MLP))

    def stacks(self) -> list[Weight] | None:
        """Returns a stacked `Weight` for each projection, or None if the experts have to be called one by one."""
        mlps = list(self)
        if calibrates_all_experts() or type(first := mlps[0]) is not MLP or not all_plain(mlps):
            return None
        stacks = []
        for name in first.names:
            if (stack := resolve_separate(self, name, child_of_each(mlps, name))) is None:
                return None
            stacks.append(stack)
        return stacks

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        def resolve() -> list[Weight] | None:
            return (KNOWN_STACKS.get() or {}).get(id(self)) or self.stacks()

        if stacks := readable_stacks(x, chosen, resolve):
            return experts_of_stacks(x, chosen, weights, stacks, cast(MLP, next(iter(self))).activation)
        mlps, training, calibrating = list(self), torch.is_grad_enabled(), calibrates_all_experts()

        def run(expert: int, tokens: Tensor, rows: Tensor) -> Tensor | None:
            if calibrating:
                return mlps[expert](tokens)[rows]
            # Distributed training expects a gradient for every weight that trains.
            needed = len(rows) or (training and any(p.requires_grad for p in mlps[expert].parameters()))
            return mlps[expert](tokens[rows]) if needed else None

        return one_by_one(x, chosen, weights, len(mlps), run)


def call_experts(module: nn.Module, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Calls a layer's experts, but not PEFT's wrapper of stacked ones, which adds LoRA to a copy of all weights."""
    found = None if isinstance(module, (Experts, ExpertList)) or not takes_stacks(x) else stacked_loras(module)
    if found is not None and type(base := found[0]) is Experts and found[1] and not hooked(base):
        stacks = [resolve_stacked(getattr(base, name), found[1].get(name)) for name in (base.up_name, "down_proj")]
        if all(stacks):
            return experts_of_stacks(x, chosen, weights, list(filter(None, stacks)), base.activation)
    return module(x, chosen, weights)


def add_shared(routed: Callable[[], Tensor], shared: nn.Module, x: Tensor) -> Tensor:
    """Returns routed() + shared(x). In a graph, the shared expert fills the GPU that the router leaves idle.

    Only our own kernels run there. A collective has to keep its order, and a library may have one workspace for all.
    """
    if can_branch(x) and type(shared) is MLP and not hooked(shared) and all(map(resolve_weight, shared.children())):
        return torch.add(*side_by_side(routed, partial(shared, x), x))
    return routed() + shared(x)


def stacked_up_name(names: tuple[str, ...]) -> str:
    return "gate_up_proj" if len(names) == 3 else "up_proj"


def stacked_projections(names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Maps the names of the stacked parameters to those of the projections that each holds."""
    return {stacked_up_name(names): names[:-1], "down_proj": names[-1:]}


def routed_experts(
    count: int, hidden: int, inner: int, activation: Activation, names: tuple[str, ...], bias: bool = False
) -> nn.Module:
    if bias:
        return ExpertList(MLP(hidden, inner, activation, names, bias=True) for _ in range(count))
    return Experts(count, hidden, inner, activation, names)


def with_own_storage(view: Tensor) -> Tensor:
    """Returns a contiguous view over a storage of its bytes alone. A save would copy views that share a storage."""
    if view.is_meta:
        return torch.empty_like(view)
    start = view.storage_offset() * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())
