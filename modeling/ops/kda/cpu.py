"""The delta rule in place on a CPU. A thread takes a head's state through all of a pass's tokens."""

import torch
from torch import Tensor

from ..access import STATE, Slots
from ..access_cpu import Pass, by_token, pass_arguments
from ..simd.functions import exp, fma, reduced, sigmoid, softplus, sqrt
from ..simd.launch import launch
from ..simd.loops import loop, share, unrolled
from ..simd.memory import Pointer
from ..simd.values import Value, Variable, zeros


def _unit_length(parts: list[Value], scale: float) -> list[Value]:
    factor = scale / sqrt(reduced(sum((part * part for part in parts), zeros())) + 1e-6)
    return [part * factor for part in parts]


def _kda(
    q: Pointer, k: Pointer, v: Pointer, gate: Pointer, gate_stride: Value, beta: Pointer, beta_stride: Value,
    A_log: Pointer, dt_bias: Pointer, y: Pointer, lower_bound: Value | None, heads: Value, *slots: Pointer, size: int,
) -> None:  # fmt: skip
    now, inner, parts = Pass(*slots), heads * size, unrolled(size)  # type: ignore[arg-type]
    queries, keys, fades = (Pointer.local(size) for _ in range(3))
    for own in now.sequences():
        for head in loop(*share(heads)):
            state = Pointer.at(now.table[STATE], torch.float32) + (own.slot * heads + head) * (size * size)
            (source, target), rate = now.state_places(own, state, size * size, size * size), exp(A_log[head])
            for token in loop(own.start, own.start + own.count):
                at, old = token * inner + head * size, Pointer.at(source, torch.float32)
                q_t, k_t, v_t = ([(x + at)[part] for part in parts] for x in (q, k, v))
                q_t, k_t = _unit_length(q_t, size**-0.5), _unit_length(k_t, 1.0)
                gates = [(gate + (token * gate_stride + head * size))[p] + (dt_bias + head * size)[p] for p in parts]
                decays = [
                    -rate * softplus(a) if lower_bound is None else lower_bound * sigmoid(rate * a) for a in gates
                ]
                for part, query, key, decay in zip(parts, q_t, k_t, decays):
                    queries[part], keys[part], fades[part] = query, key, exp(decay)
                known, outputs = ([Variable(zeros()) for _ in parts] for _ in range(2))
                for row in loop(0, size):
                    for part, total in zip(parts, known):
                        total.set(fma((old + row * size)[part], keys[row] * fades[row], total))
                strength = sigmoid(beta[token * beta_stride + head])
                corrections = [(value - total) * strength for value, total in zip(v_t, known)]
                for row in loop(0, size):
                    fade, key, query = fades[row], keys[row], queries[row]
                    for part, total, correction in zip(parts, outputs, corrections):
                        (old + (size * size + row * size + part.first)).prefetch()
                        (target + row * size)[part] = new = fma((old + row * size)[part], fade, correction * key)
                        total.set(fma(new, query, total))
                source.set(target.as_integer())
                for part, total in zip(parts, outputs):
                    (y + at)[part] = total
                if now.pending is not None:
                    update = Pointer.at(now.pending[STATE], torch.float32) + (token * 3 * inner + head * size)
                    for place, values in enumerate((decays, k_t, corrections)):
                        for part, value in zip(parts, values):
                            (update + place * inner)[part] = value


def kda_on_cpu(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor,
    lower_bound: float | None, slots: Slots,
) -> Tensor:  # fmt: skip
    """q, k, v and the result are (1, tokens, heads, size), and contiguous."""
    y, (heads, size), bound = v.new_empty(v.shape), v.shape[2:], None if lower_bound is None else float(lower_bound)
    launch(
        _kda, y.numel() * size, q, k, v, *by_token(decay, beta), A_log, dt_bias, y, bound, heads,
        *pass_arguments(slots), size=size,
    )  # fmt: skip
    return y
