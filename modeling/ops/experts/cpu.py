"""Experts on a CPU, without gradients. The product reads each chosen expert once, for all of its tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation.entry import Activation, activate, halves
from ..linear.cpu import Routes, can_multiply, cpu_product
from ..linear.weight import Weight
from ..simd.functions import fma
from ..simd.launch import launch
from ..simd.loops import loop, share, spans, when
from ..simd.memory import Pointer
from ..simd.values import Value, Variable, where, zeros


def _is_expert(index: Value, experts: Value) -> Value:
    return (index >= 0) & (index < experts)


def _sort(chosen: Pointer, slots: Value, experts: Value, starts: Pointer, order: Pointer) -> None:
    """A counting sort. `starts` has two more entries than there are experts, of which the last is scratch."""
    starts.clear(experts + 2)
    for slot in loop(0, slots):
        with when(_is_expert(chosen[slot], experts)):
            starts[chosen[slot] + 2] += 1
    for expert in loop(2, experts + 2):
        starts[expert] += starts[expert - 1]
    for slot in loop(0, slots):
        with when(_is_expert(chosen[slot], experts)):
            order[starts[chosen[slot] + 1]] = slot
            starts[chosen[slot] + 1] += 1


def _combine(
    outputs: Pointer, chosen: Pointer, weights: Pointer, y: Pointer, tokens: Value, top_k: Value, experts: Value,
    width: Value,
) -> None:  # fmt: skip
    """A token that has chosen no valid expert gets NaN. An error would need the values, which a tape cannot read."""
    for token in loop(*share(tokens)):
        for at in spans(0, width):
            total = Variable(zeros())
            for slot in loop(token * top_k, (token + 1) * top_k):
                weight = where(_is_expert(chosen[slot], experts), weights[slot], torch.nan)
                total.set(fma((outputs + slot * width)[at], weight, total))
            (y + token * width)[at] = total


def can_take(x: Tensor, chosen: Tensor, stacks: Sequence[Weight]) -> bool:
    rows = chosen.numel() // stacks[0].experts
    return chosen.numel() > 0 and all(stack.lora is None and can_multiply(stack, x.dtype, rows) for stack in stacks)


def experts_on_cpu(
    x: Tensor, chosen: Tensor, weights: Tensor, stacks: Sequence[Weight], activation: Activation
) -> Tensor:
    """Computes what `experts_of_stacks` does."""
    (*ups, down), slots, top_k = stacks, chosen.numel(), chosen.shape[-1]
    if x.shape[-1] != ups[0].K or slots * x.shape[-1] != x.numel() * top_k or weights.shape != chosen.shape:
        raise ValueError(f"The experts' x {tuple(x.shape)} and their choice {tuple(chosen.shape)} do not fit together.")
    chosen = chosen.long().contiguous()
    starts, order = chosen.new_empty(down.experts + 2), chosen.new_empty(slots)
    launch(_sort, 0, chosen, slots, down.experts, starts, order)
    wide = [cpu_product(x, up, Routes(starts, order, top_k)) for up in ups]
    gate, up = halves(wide[0], ups[0].N > down.K) if len(wide) == 1 else wide
    outputs = cpu_product(activate(gate, up, activation), down, Routes(starts, order, 1))
    y = x.new_empty(*x.shape[:-1], down.N)
    launch(
        _combine, outputs.numel(), outputs, chosen, weights.contiguous(), y, slots // top_k, top_k, down.experts, down.N
    )
    return y
