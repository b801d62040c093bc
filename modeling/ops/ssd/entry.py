"""The Mamba-2 scan (state space duality)."""

import math

from torch import Tensor

from ..access import STATE, Recurrent, Slots
from ..selection import Selection
from .dense import ssd_dense, ssd_inputs


def ssd(
    x: Tensor,
    selection: Selection | tuple[Tensor, Tensor, Tensor],
    A_log: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    state: Recurrent,
    *,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    z: Tensor | None = None,
) -> Tensor:
    """`ssd_dense` on a layer's state. `selection` is dt, B and C, or says how to derive them for one group."""
    if isinstance(state, Slots):
        from .step import ssd_in_place

        return ssd_in_place(x, selection, A_log, D, dt_bias, state, dt_limit, z)
    x, dt, B, C = map(state.compact, (x, *ssd_inputs(selection)))
    y, final = ssd_dense(
        x, dt, A_log, B, C, D, dt_bias, state.segments, state.read(STATE),
        dt_limit=dt_limit, z=None if z is None else state.compact(z), keep_state=state.caching,
    )  # fmt: skip
    state.write(STATE, final)
    return state.restore(y)
