"""The Mamba-1 selective scan."""

from functools import partial

from torch import Tensor

from ..access import STATE, Recurrent, Slots
from ..backends import has_cpu_kernels
from ..selection import Selection
from .dense import scan_dense


def selective_scan(
    x: Tensor, selection: Selection, A_log: Tensor, D: Tensor, state: Recurrent, z: Tensor | None
) -> Tensor:
    """`scan_dense` on a layer's state."""
    if isinstance(state, Slots) and state.rows:
        return state.flattened(
            lambda x, projected, z, flat: selective_scan(x, selection._replace(projected=projected), A_log, D, flat, z),
            x, selection.projected, z,
        )  # fmt: skip
    on_cpu = has_cpu_kernels(x)
    if isinstance(state, Slots) and state.drafts is None and not on_cpu:
        from .step import scan_in_place

        return scan_in_place(x, selection, A_log, D, state, z)
    dt, dt_bias, B, C = selection.evaluate()
    if isinstance(state, Slots) and on_cpu:
        from .cpu import scan_on_cpu

        return scan_on_cpu(x, dt, dt_bias, B, C, A_log, D, state, z)
    if isinstance(state, Slots):
        from ..drafts.scan import scan_drafts

        return scan_drafts(x, dt, dt_bias, B, C, A_log, D, state, z)
    x, dt, B, C = map(state.compact, (x, dt, B, C))
    z = None if z is None else state.compact(z)
    scan = partial(scan_dense, x, dt, A_log, B, C, D, dt_bias=dt_bias, z=z, keep_state=state.caching)
    return state.restore(state.advance(STATE, scan))
