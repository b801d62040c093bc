"""Kimi Delta Attention: the gated delta rule with one decay for each key channel."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from torch import Tensor, nn

from ..access import STATE, Recurrent, Slots
from ..backends import has_cpu_kernels
from ..modules import NormModule
from .dense import kda_dense


class ConvModule(Protocol):
    weight: nn.Parameter

    def __call__(self, x: Tensor, state: Recurrent, index: int = 0) -> Tensor: ...


def kda(
    qkv: Sequence[Tensor],
    convs: Sequence[ConvModule],
    decay: Tensor,
    beta: Tensor,
    gate: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm: NormModule,
    state: Recurrent,
    lower_bound: float | None,
) -> Tensor:
    """Runs the convolutions, `kda_dense` and the gated norm of a mixer. A decode step fuses them into one kernel.

    q, k, v, decay, gate and the result are (rows, time, heads * size). beta is (rows, time, heads).
    """
    if isinstance(state, Slots) and state.rows:
        return state.flattened(
            lambda q, k, v, decay, beta, gate, flat: kda(
                (q, k, v), convs, decay, beta, gate, A_log, dt_bias, norm, flat, lower_bound
            ),
            *qkv, decay, beta, gate,
        )  # fmt: skip
    by_head = (beta.shape[-1], -1)

    def convolved(state: Recurrent) -> list[Tensor]:
        return [conv(x, state, index).unflatten(-1, by_head) for index, (conv, x) in enumerate(zip(convs, qkv))]

    def normed(o: Tensor) -> Tensor:
        return norm(o, gate.unflatten(-1, by_head)).flatten(-2)

    if not isinstance(state, Slots):
        q, k, v, decay, beta = map(state.compact, (*convolved(state), decay.unflatten(-1, by_head), beta))
        scan = partial(
            kda_dense, q, k, v, decay, beta, A_log, dt_bias, lower_bound=lower_bound, keep_state=state.caching
        )
        return normed(state.restore(state.advance(STATE, scan)))
    if has_cpu_kernels(gate):
        from .cpu import kda_on_cpu

        q, k, v = convolved(state)
        return normed(kda_on_cpu(q, k, v, decay, beta, A_log, dt_bias, lower_bound, state))
    if state.drafts is not None:
        from ..drafts.kda import kda_drafts

        q, k, v = convolved(state)
        return normed(kda_drafts(q, k, v, decay, beta, A_log, dt_bias, lower_bound, state))
    from .chunks import kda_prefills
    from .step import kda_step

    if state.prefills is None:
        y = gate.new_empty(gate.shape)
    else:
        q, k, v = convolved(state._replace(decodes=None))
        y = normed(kda_prefills(q, k, v, decay, beta, A_log, dt_bias, lower_bound, state))
    if state.decodes is not None:
        taps = [conv.weight for conv in convs]
        kda_step(qkv, taps, decay, beta, gate, A_log, dt_bias, lower_bound, norm, state, y)
    return y
