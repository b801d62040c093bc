"""The Mamba-1 selective scan."""

from torch import Tensor

from ..access import STATE, Recurrent, Slots
from ..selection import Selection
from .dense import scan_dense


def selective_scan(
    x: Tensor, selection: Selection, A_log: Tensor, D: Tensor, state: Recurrent, z: Tensor | None
) -> Tensor:
    """`scan_dense` on a layer's state."""
    if isinstance(state, Slots):
        from .step import scan_in_place

        return scan_in_place(x, selection, A_log, D, state, z)
    dt, dt_bias, B, C = selection.evaluate()
    x, dt, B, C = map(state.compact, (x, dt, B, C))
    y, final = scan_dense(
        x, dt, A_log, B, C, D, state.segments, state.read(STATE),
        dt_bias=dt_bias, z=None if z is None else state.compact(z), keep_state=state.caching,
    )  # fmt: skip
    state.write(STATE, final)
    return state.restore(y)
