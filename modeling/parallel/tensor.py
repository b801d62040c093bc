"""Tensor parallelism: each process runs a block's ordinary forward on its share of the heads or channels.

transformers places, loads and gathers the shards by the plan. Its styles cannot describe a recurrent mixer, so we do
the communication: an all-reduce of each block's output, and in the backward pass one of its input's gradient. Inside a
block, a replicated weight gets only this process's part of its gradient, so that gradient is all-reduced too.

The model keeps its DTensors. The forward runs on a twin of the block, whose weights are plain views of the shards.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..compat.distributed import local_shard, set_tensor_plan, twin_of
from ..compat.torch_modules import tensors
from ..layers.division import Division
from ..layers.layer import Mixer
from ..ops.backends import say_once
from ..ops.linear.entry import project
from .collectives import gathered, replicated, summed
from .divided import Output, in_any_layer, run_by


class _Exchanged(nn.Module):
    """A projection whose output goes through a collective."""

    def __init__(self, linear: nn.Linear, exchange: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.linear, self.exchange = linear, exchange

    def forward(self, x: Tensor) -> Tensor:
        return self.exchange(project(x, self.linear))


class _Share:
    """Computes this process's share of a block and all-reduces the output."""

    def __init__(self, block: nn.Module, division: Division, group: ProcessGroup) -> None:
        self.block, self.division, self.group, self.size, self.rank = block, division, group, group.size(), group.rank()
        self.forward, self.modules = type(block).forward, list(block.modules())
        # For inference: the twin, what it was made from, and those of its weights that are joined from several views.
        self._held: tuple[nn.Module, object, list[tuple[list[Tensor], Tensor]]] | None = None

    def __call__(self, *inputs: object, **options: object) -> Output:
        twin = self._twin(self._trained_weight) if torch.is_grad_enabled() else self._held_twin()
        whole = self.division.inputs
        inputs = tuple(replicated(x, self.group) if i in whole else x for i, x in enumerate(inputs))  # type: ignore[arg-type]
        result = self.forward(twin, *inputs, **options)
        if isinstance(result, tuple):  # the tensors that Phi-4-mini-flash's layers share stay sharded
            return summed(result[0], self.group), *result[1:]
        return summed(result, self.group)

    def _twin(self, local: Callable[[str, Tensor], Tensor | None]) -> nn.Module:
        twin, size = twin_of(self.block, local), self.size
        for name in self.division.counts:
            count = getattr(twin, name)
            setattr(twin, name, count // size if isinstance(count, int) else tuple(n // size for n in count))
        for name, parts in self.division.fused.items():
            twin.add_module(name, _Exchanged(getattr(twin, name), partial(self._regroup, parts)))
        for name in self.division.inner:
            twin.add_module(name, _Exchanged(getattr(twin, name), partial(summed, group=self.group, gradient=True)))
        return twin

    def _own(self, x: Tensor, axis: int, parts: tuple[int, ...]) -> list[Tensor]:
        pieces = x.narrow(axis, 0, sum(parts)).split(parts, axis) if parts else (x,)
        return [piece.chunk(self.size, axis)[self.rank] for piece in pieces]

    def _regroup(self, parts: tuple[int, ...], output: Tensor) -> Tensor:
        """A fused projection is sharded by consecutive rows, but each process needs its share of every part."""
        return torch.cat(self._own(gathered(output, self.group), -1, parts), -1)

    def _own_rows(self, name: str, weight: Tensor) -> list[Tensor]:
        """The views of a small weight that this process uses. Only a weight of one part may have leading axes of 1."""
        axis = next((axis for axis, length in enumerate(weight.shape) if length > 1), 0)
        return self._own(weight, axis, self.division.small[name])

    def _trained_weight(self, name: str, weight: Tensor) -> Tensor:
        """Autograd needs these views anew for each pass."""
        if isinstance(weight, DTensor):
            return weight.to_local()
        weight = replicated(weight, self.group)
        if name in self.division.small:
            return torch.cat(self._own_rows(name, weight))
        return weight / self.size if name == f"{self.division.last}.bias" else weight

    @torch.compiler.disable
    def _held_twin(self) -> nn.Module:
        """Returns the cached twin, which is rebuilt only when a weight has moved or a module's mode has changed."""
        source = [local_shard(w).data_ptr() for w in tensors(self.modules)], [m.training for m in self.modules]
        if self._held is None or self._held[1] != source:
            joined: list[tuple[list[Tensor], Tensor]] = []
            with torch.inference_mode(False), torch.no_grad():
                self._held = self._twin(partial(self._held_weight, joined)), source, joined
        twin, _, joined = self._held
        for views, weight in joined:  # a view follows a change in place, even under a graph, but a copy would not
            torch.cat(views, out=weight)
        return twin

    def _held_weight(self, joined: list[tuple[list[Tensor], Tensor]], name: str, weight: Tensor) -> Tensor | None:
        if name == f"{self.division.last}.bias" and self.rank:
            return None  # the first process adds it
        weight = local_shard(weight).detach()
        if name in self.division.small:
            views = self._own_rows(name, weight)
            weight = views[0] if len(views) == 1 else torch.cat(views)
            if len(views) > 1:
                joined.append((views, weight))
        return nn.Parameter(weight, requires_grad=False)


def _styles(block: nn.Module, division: Division) -> dict[str, str]:
    """transformers' style for each weight that is sharded. Given a module's name, it would add its own hooks."""
    styles = dict.fromkeys((*division.columns, *division.fused), "colwise")
    styles.update(dict.fromkeys(division.paired, "packed_colwise"))
    styles.update(dict.fromkeys((division.last, *division.inner), "rowwise"))
    plan = {}
    for name, style in styles.items():
        part = getattr(block, name)
        if type(part) is nn.Parameter:
            plan[name] = style
        elif type(part) is nn.Linear:
            plan[f"{name}.weight"] = style
            if part.bias is not None and style != "rowwise":
                plan[f"{name}.bias"] = style
        else:
            raise ValueError(f"tp_plan cannot split a {type(part).__name__}. Load a quantised model with device_map.")
    return plan


def _division(block: nn.Module, with_fsdp: bool) -> Division:
    """transformers' style for two halves loads the wrong rows where FSDP2 divides those again.

    Such a projection is sharded by consecutive rows instead, which costs an all-gather.
    """
    division: Division = block.division()  # type: ignore[operator]
    parts = {name: getattr(block, name) for name in division.paired if with_fsdp}
    fused = {name: (part.out_features // 2,) * 2 for name, part in parts.items() if isinstance(part, nn.Linear)}
    paired = tuple(name for name in division.paired if name not in fused)
    return replace(division, paired=paired, fused={**division.fused, **fused})


def plan_division(
    model: PreTrainedModel, size: int, taken: Collection[nn.Module] = (), with_fsdp: bool = False
) -> dict[nn.Module, Division]:
    """Sets the model's plan for `size` processes, and returns the blocks that it divides. It leaves out the `taken`."""
    # A plan cannot tell layers apart, so the blocks that have the same name are either all divided or all left whole.
    places: dict[tuple[str, str], dict[nn.Module, Division]] = defaultdict(dict)
    for path, module in model.named_modules():
        if hasattr(module, "division") and module not in taken:
            division = _division(module, with_fsdp)
            places[in_any_layer(path), division.last][module] = division
    divided, plan, whole = {}, {}, []
    for (place, last), blocks in places.items():
        if uneven := sorted({division.units for division in blocks.values() if division.units % size}):
            whole.append(f"{place}.{last} has {uneven[0]}")
            continue
        divided.update(blocks)
        for block, division in blocks.items():
            plan.update({f"{place}.{name}": style for name, style in _styles(block, division).items()})
    uneven_blocks = f"tp_size={size} does not divide the heads, groups or channels ({', '.join(whole)})"
    if not divided:
        raise ValueError(f"{uneven_blocks}, so no part of this model is split. Use a power of two, pp_size or FSDP2.")
    if whole:
        say_once(f"{uneven_blocks}, so those blocks stay whole in every process.")
    set_tensor_plan(model, plan)
    return divided


def divide(blocks: dict[nn.Module, Division], group: ProcessGroup) -> None:
    for block, division in blocks.items():
        if division.state and isinstance(block, Mixer):
            block.spec = block.spec.divided(group.size())
        run_by(block, _Share(block, division, group))
