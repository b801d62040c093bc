"""The router on a CPU, for a few tokens without gradients. It does not choose among groups of experts."""

import torch
from torch import Tensor

from ..numerics import with_row_stride
from ..simd.functions import exp, fma, maximum, reduced, sigmoid
from ..simd.launch import launch
from ..simd.loops import loop, share, spans, when
from ..simd.memory import Pointer
from ..simd.values import F32, Value, Variable, constant, zeros
from .torch_form import Routing


def _logits(
    x: Pointer, stride: Value, weight: Pointer, out: Pointer, tokens: Value, experts: Value, width: Value
) -> None:
    for expert in loop(*share(experts)):
        for token in loop(0, tokens):
            total = Variable(zeros())
            for at in spans(0, width):
                (weight + ((expert + 1) * width + at.first)).prefetch()
                total.set(fma((x + token * stride)[at], (weight + expert * width)[at], total))
            out[token * experts + expert] = reduced(total)


def _choose(
    logits: Pointer, bias: Pointer | None, chosen: Pointer, weights: Pointer, tokens: Value, *, experts: int,
    routing: Routing,
) -> None:  # fmt: skip
    scores, merits = Pointer.local(experts), Pointer.local(experts)
    for token in loop(0, tokens):
        own, top, total = logits + token * experts, Variable(logits[token * experts]), Variable(constant(0, F32))
        for expert in () if routing.sigmoid else loop(0, experts):
            top.set(maximum(own[expert], top))
        for expert in () if routing.sigmoid else loop(0, experts):
            total += exp(own[expert] - top)
        for at in spans(0, experts):
            scores[at] = score = sigmoid(own[at]) if routing.sigmoid else exp(own[at] - top) / total
            merits[at] = score if bias is None else score + bias[at]
        slots, kept = (token * routing.top_k, (token + 1) * routing.top_k), Variable(constant(1e-20, F32))
        for slot in loop(*slots):
            best, merit = Variable(constant(0)), Variable(merits[0])
            for expert in loop(1, experts):
                with when(merits[expert] > merit):
                    best.set(expert)
                    merit.set(merits[expert])
            chosen[slot], weights[slot], merits[best] = best, scores[best], constant(-torch.inf, F32)
            kept += scores[best]
        for slot in loop(*slots):
            weights[slot] = (weights[slot] / kept if routing.renormalise else weights[slot]) * routing.scale


def route_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    (experts, width), tokens, shape = weight.shape, x.numel() // x.shape[-1], x.shape[:-1]
    logits = x.new_empty(*shape, experts, dtype=torch.float32 if routing.corrected else x.dtype)
    chosen, weights = (x.new_empty(*shape, routing.top_k, dtype=dtype) for dtype in (torch.long, torch.float32))
    launch(_logits, tokens * weight.numel(), *with_row_stride(x), weight, logits, tokens, experts, width)
    launch(_choose, 0, logits, bias, chosen, weights, tokens, experts=experts, routing=routing)
    return chosen, weights, logits
