"""The Mamba-2 scan (state space duality)."""

import math
from functools import partial

from torch import Tensor

from ..access import STATE, Recurrent, Slots
from ..backends import has_cpu_kernels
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
    if isinstance(state, Slots) and state.rows:
        return state.flattened(
            lambda x, dt, B, C, z, flat: ssd(x, (dt, B, C), A_log, D, dt_bias, flat, dt_limit=dt_limit, z=z),
            x, *ssd_inputs(selection), z,
        )  # fmt: skip
    on_cpu = has_cpu_kernels(x)
    if isinstance(state, Slots) and state.drafts is None and not on_cpu:
        from .step import ssd_in_place

        return ssd_in_place(x, selection, A_log, D, dt_bias, state, dt_limit, z)
    dt, B, C = ssd_inputs(selection)
    if isinstance(state, Slots) and on_cpu:
        from ..scan.cpu import scan_on_cpu

        return scan_on_cpu(x, dt, dt_bias, B, C, A_log, D, state, z, dt_limit)
    if isinstance(state, Slots):
        from ..drafts.ssd import ssd_drafts

        return ssd_drafts(x, dt, dt_bias, B, C, A_log, D, state, z, dt_limit)
    x, dt, B, C = map(state.compact, (x, dt, B, C))
    z = None if z is None else state.compact(z)
    scan = partial(ssd_dense, x, dt, A_log, B, C, D, dt_bias, dt_limit=dt_limit, z=z, keep_state=state.caching)
    return state.restore(state.advance(STATE, scan))
