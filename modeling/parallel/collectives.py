"""Sums and joins over a group of processes, with their gradients."""

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # the latter is its older name


def over_nccl(group: ProcessGroup) -> bool:
    """Only NCCL's collectives can be captured in a CUDA graph, and gloo sends nothing but host memory."""
    return "nccl" in dist.get_backend_config(group)


class _Context(Protocol):
    """The autograd context of the collectives below."""

    group: ProcessGroup
    gradient: bool


class _Sum(torch.autograd.Function):
    """Sums over the processes in the forward pass, the backward pass or both."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, group: ProcessGroup, value: bool, gradient: bool) -> Tensor:
        ctx.group, ctx.gradient = group, gradient
        return _summed_copy(x, group) if value else x.view_as(x)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _summed_copy(grad, ctx.group) if ctx.gradient else grad, None, None, None


def _summed_copy(x: Tensor, group: ProcessGroup) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


def summed(x: Tensor, group: ProcessGroup, gradient: bool = False) -> Tensor:
    """The sum over the processes, and with `gradient` that of its gradients too. Inference overwrites x."""
    if torch.is_grad_enabled():
        return _Sum.apply(x, group, True, gradient)
    dist.all_reduce(x := x.contiguous(), group=group)
    return x


def replicated(x: Tensor, group: ProcessGroup) -> Tensor:
    """x, which all processes hold alike. Each computes only its part of the gradient, so those are summed."""
    return _Sum.apply(x, group, False, True) if torch.is_grad_enabled() else x


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group, pieces = group, x.new_empty(group.size(), *x.shape)
        _all_gather(pieces.flatten(0, 1), x.contiguous(), group=group)
        return pieces.movedim(0, -2).flatten(-2)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        return _summed_copy(grad, ctx.group).chunk(ctx.group.size(), dim=-1)[ctx.group.rank()], None


def gathered(x: Tensor, group: ProcessGroup) -> Tensor:
    """Joins the processes' last axes."""
    return _Gather.apply(x, group)
