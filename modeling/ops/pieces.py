"""Splits a projection's output so that kernels write the pieces' gradients side by side, and nothing joins them."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .autograd import Context
from .backends import choose

Shapes = Sequence[tuple[int, ...]]


def split(whole: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
    """Views of consecutive parts of (rows, time, width), each as (rows, time, *shape)."""
    if whole.requires_grad and type(whole) is Tensor and choose("conv", whole) == "triton":
        return _Split.apply(whole, shapes)
    return _views(whole, shapes)


def empty_gradient(x: Tensor) -> Tensor:
    """Memory for the gradient of a Function's saved input. It is contiguous, but for gaps between the tokens."""
    joint: _Joint | None = getattr(x.grad_fn, "joint", None)
    if joint is None or x.output_nr in joint.lent:
        return x.new_empty(*x.shape)
    return joint.lend(x)


def _views(whole: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
    parts = whole.split_with_sizes(list(map(math.prod, shapes)), -1)
    return tuple(part if len(shape) == 1 else part.unflatten(-1, shape) for part, shape in zip(parts, shapes))


class _Joint:
    """The whole's gradient during one backward pass. Each piece's place in it is lent once."""

    def __init__(self, shapes: Shapes) -> None:
        self.sizes = list(map(math.prod, shapes))
        self.whole: Tensor | None = None
        self.lent: dict[int, Tensor] = {}

    def lend(self, piece: Tensor) -> Tensor:
        (rows, time, *shape), index, width = piece.shape, piece.output_nr, sum(self.sizes)
        if self.whole is None:
            self.whole = piece.new_empty(rows, time, width)
        strides = (time * width, width, *(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
        self.lent[index] = self.whole.as_strided((rows, time, *shape), strides, sum(self.sizes[:index]))
        return self.lent[index]


class _Context(Context, Protocol):
    joint: _Joint


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, whole: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
        ctx.joint = _Joint(shapes)
        return _views(whole, shapes)

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor) -> tuple[Tensor | None, None]:
        whole, lent = ctx.joint.whole, ctx.joint.lent
        ctx.joint.whole, ctx.joint.lent = None, {}
        # A gradient lies elsewhere if a hook replaced it, or if anything but one kernel of ours read the piece.
        if all(grad is lent.get(index) for index, grad in enumerate(grads)):
            return whole, None
        return torch.cat([grad.flatten(2) for grad in grads], dim=-1), None
