"""Tensor parallelism: each process runs a block's ordinary forward on its share of the heads or channels.

transformers places, loads and gathers the shards by the plan. Its styles cannot describe a recurrent mixer, so we do
the communication: an all-reduce of each block's output, and in the backward pass one of its input's gradient. Inside a
block, a replicated weight gets only this process's part of its gradient, so that gradient is all-reduced too.
"""

import re
from collections import defaultdict
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from ..compat.distributed import set_tensor_plan, weights_replaced
from ..layers.division import Division
from ..layers.layer import Mixer
from ..ops.backends import say_once


class _Context(Protocol):
    """What the functions below keep for the backward pass."""

    group: ProcessGroup
    gradient: bool


class _Sum(torch.autograd.Function):
    """Sums over the processes in the forward pass, the backward pass or both."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, group: ProcessGroup, value: bool, gradient: bool) -> Tensor:
        ctx.group, ctx.gradient = group, gradient
        return _summed(x, group) if value else x.view_as(x)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _summed(grad, ctx.group) if ctx.gradient else grad, None, None, None


def _summed(x: Tensor, group: ProcessGroup) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


class _Gather(torch.autograd.Function):
    """Joins the processes' last axes."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group, pieces = group, [x.new_empty(x.shape) for _ in range(group.size())]
        dist.all_gather(pieces, x.contiguous(), group=group)
        return torch.cat(pieces, dim=-1)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group).chunk(ctx.group.size(), dim=-1)[ctx.group.rank()], None


class _Share:
    """Replaces a block's forward with one that computes this process's share and all-reduces the output."""

    def __init__(self, block: nn.Module, division: Division, group: ProcessGroup) -> None:
        self.block, self.division, self.group, self.size = block, division, group, group.size()
        self.forward, self.modules = block.forward, dict(block.named_modules())
        for name in division.counts:
            count = getattr(block, name)
            setattr(block, name, count // self.size if isinstance(count, int) else tuple(n // self.size for n in count))
        if division.state and isinstance(block, Mixer):
            block.spec = block.spec.divided(self.size)
        for name, parts in division.fused.items():
            self.modules[name].register_forward_hook(partial(self._regroup, parts))
        for name in division.inner:
            self.modules[name].register_forward_hook(lambda _, __, y: _Sum.apply(y, group, True, True))

    def _own(self, x: Tensor, axis: int, parts: tuple[int, ...]) -> Tensor:
        pieces = x.narrow(axis, 0, sum(parts)).split(parts, axis) if parts else (x,)
        return torch.cat([piece.chunk(self.size, axis)[self.group.rank()] for piece in pieces], axis)

    def _regroup(self, parts: tuple[int, ...], module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        """A fused projection is sharded by consecutive rows, but each process needs its share of every part."""
        return self._own(_Gather.apply(output, self.group), -1, parts)

    def _local(self, name: str, weight: Tensor) -> Tensor:
        if hasattr(weight, "to_local"):
            return weight.to_local()
        weight = _Sum.apply(weight, self.group, False, True)
        if name in self.division.small:
            axis = next(axis for axis, length in enumerate(weight.shape) if length > 1)
            return self._own(weight, axis, self.division.small[name])
        return weight / self.size if name == f"{self.division.last}.bias" else weight

    def __call__(self, *inputs: object, **options: object) -> Tensor | tuple[Tensor, ...]:
        if dict(self.block.named_modules()) != self.modules or hasattr(self.block, "parametrizations"):
            raise ValueError(
                "A model that is split by tp_plan cannot take adapters. Merge them into the checkpoint first, or "
                "train them under FSDP2."
            )
        whole = self.division.inputs
        inputs = tuple(_Sum.apply(x, self.group, False, True) if i in whole else x for i, x in enumerate(inputs))
        with weights_replaced(self.modules, self._local):
            result = self.forward(*inputs, **options)
        if isinstance(result, tuple):  # the tensors that Phi-4-mini-flash's layers share stay sharded
            return _Sum.apply(result[0], self.group, True, False), *result[1:]
        return _Sum.apply(result, self.group, True, False)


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


def plan_division(model: PreTrainedModel, size: int) -> list[nn.Module]:
    """Sets the model's plan for `size` processes, and returns the blocks that it divides."""
    # A plan cannot tell layers apart, so the blocks that have the same name are either all divided or all left whole.
    places = defaultdict(list)
    for path, module in model.named_modules():
        if hasattr(module, "division"):
            places[re.sub(r"\.\d+(?=\.|$)", ".*", path), module.division().last].append(module)
    divided, plan = [], {}
    for (place, last), blocks in places.items():
        uneven = sorted({block.division().units for block in blocks if block.division().units % size})
        if uneven:
            say_once(f"{place}.{last} and its block stay whole: {size} does not divide {uneven[0]} heads or groups.")
            continue
        divided += blocks
        for block in blocks:
            plan.update({f"{place}.{k}": style for k, style in _styles(block, block.division()).items()})
    if not divided:
        raise ValueError(f"No part of this model divides between {size} processes. Use a power of two, or FSDP2.")
    set_tensor_plan(model, plan)
    return divided


def divide(blocks: list[nn.Module], group: ProcessGroup) -> None:
    for block in blocks:
        block.forward = _Share(block, block.division(), group)  # type: ignore[operator]
