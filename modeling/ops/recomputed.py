"""A recurrence and a linear layer that keep little for the backward pass, which computes the rest again."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .autograd import Context, once_differentiable
from .numerics import at_least_float32, cast, needs_grad, without_autocast

Advance = Callable[..., tuple[Tensor, Tensor]]
Recompute = Callable[..., tuple[Tensor | None, ...]]


def in_spans(
    advance: Advance, span: int, state: Tensor, inputs: Sequence[Tensor | None], weights: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """`advance(state, *inputs, *weights)` returns the outputs of some tokens and the state after them.

    Inputs and outputs are (rows, time, ...). The first input is a tensor; the others may also be masks, or None.
    Only the state that enters each span of time is kept.
    """
    return _Spans.apply(advance, span, needs_grad(state, *inputs, *weights), len(inputs), state, *inputs, *weights)


def _cut(inputs: Sequence[Tensor | None], span: slice) -> list[Tensor | None]:
    return [None if tensor is None else tensor[:, span] for tensor in inputs]


class _Context(Context, Protocol):
    advance: Advance
    spans: list[slice]
    timed: int


class _Spans(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, advance: Advance, span: int, training: bool, timed: int, state: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, time = tensors[0].shape[:2]
        ctx.advance, ctx.timed, ctx.spans = advance, timed, [slice(at, at + span) for at in range(0, time, span)]
        entering = state.new_empty(len(ctx.spans) * training, *state.shape)
        with without_autocast(state):
            for index, tokens in enumerate(ctx.spans):
                if training:
                    entering[index] = state
                part, state = advance(state, *_cut(tensors[:timed], tokens), *tensors[timed:])
                if index == 0:
                    out = part.new_empty(rows, time, *part.shape[2:])
                out[:, tokens] = part
        ctx.save_for_backward(entering, *tensors)
        return out, state.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor, dstate: Tensor) -> tuple[Tensor | None, ...]:
        entering, *tensors = ctx.saved_tensors
        inputs, weights = tensors[: ctx.timed], [at_least_float32(weight) for weight in tensors[ctx.timed :]]
        wanted = [place for place, needed in enumerate(ctx.needs_input_grad[5:]) if needed]
        grads = {place: torch.zeros_like([*inputs, *weights][place]) for place in wanted}
        for state, tokens in zip(reversed(entering.unbind()), reversed(ctx.spans)):
            given = [*_cut(inputs, tokens), *weights]
            leaves = {p: t.detach().requires_grad_() for p, t in enumerate(given) if t is not None and p in grads}
            state = state.detach().requires_grad_()
            with torch.enable_grad(), without_autocast(dout):
                outputs = ctx.advance(state, *(leaves.get(place, tensor) for place, tensor in enumerate(given)))
                dstate, *parts = torch.autograd.grad(outputs, [state, *leaves.values()], (dout[:, tokens], dstate))
            for place, part in zip(leaves, parts):
                (grads[place][:, tokens] if place < ctx.timed else grads[place]).add_(part)
        return None, None, None, None, dstate, *map(grads.get, range(len(tensors)))


class _LinearContext(Context, Protocol):
    again: Recompute


class RecomputedLinear(torch.autograd.Function):
    """F.linear(h, weight, bias), which keeps the tensors that h was made of in place of h.

    `again(dh, wanted, *sources)` returns h if it is wanted, then the gradients of h and of the sources.
    """

    @staticmethod
    def forward(
        ctx: _LinearContext, again: Recompute, weight: Tensor, bias: Tensor | None, h: Tensor, *sources: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(weight, *sources)
        ctx.again = again
        return F.linear(cast(h, weight.dtype), weight, bias).detach()  # no view, so that callers may change it in place

    @staticmethod
    @once_differentiable
    def backward(ctx: _LinearContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *sources), (train_weight, train_bias) = ctx.saved_tensors, ctx.needs_input_grad[1:3]
        with without_autocast(grad):
            h, *grads = ctx.again(grad @ weight, train_weight, *sources)
            grad = grad.reshape(-1, weight.shape[0])
            dweight = None if h is None else grad.t().mm(cast(h.reshape(-1, weight.shape[1]), grad.dtype))
            return None, dweight, grad.sum(0) if train_bias else None, *grads
