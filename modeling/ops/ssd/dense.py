"""The Mamba-2 scan on rows of tokens, with its state as an argument. It chooses the back end."""

import math

import torch
from torch import Tensor

from ..backends import choose
from ..recurrence import check_shapes
from ..segments import Segments
from ..selection import Selection
from .package import serves, ssd_package
from .reference import ssd_reference
from .torch_form import ssd_torch


def ssd_dense(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    segments: Segments,
    state: Tensor | None = None,
    *,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    z: Tensor | None = None,
    keep_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """h_t = exp(s_t A) h_{t-1} + s_t x_t B_t^T and y_t = (h_t C_t + D x_t) silu(z_t), for each head.

    The step is s = clamp(softplus(dt + dt_bias), *dt_limit), and A = -exp(A_log). Returns y, contiguous and in x's
    dtype, and with `keep_state` the final state.

    x, z: (rows, time, heads, P). dt: (rows, time, heads). A_log, D, dt_bias: (heads,).
    B, C: (rows, time, groups, N), each group serving consecutive heads.
    state: (rows, heads, P, N) in float32. None means zeros.
    """
    rows, time, heads, head_dim = x.shape
    if torch.compiler.is_compiling() and time > 1:
        return _outside_graph(
            x, dt, A_log, B, C, D, dt_bias, segments, state, dt_limit=dt_limit, z=z, keep_state=keep_state
        )
    groups, size = B.shape[-2:]
    if heads % groups:
        raise ValueError(f"ssd: the {groups} groups of B and C must divide the {heads} heads.")
    check_shapes(
        "ssd",
        segments,
        x,
        dt=(dt, (rows, time, heads)),
        A_log=(A_log, (heads,)),
        B=(B, (rows, time, groups, size)),
        C=(C, (rows, time, groups, size)),
        D=(D, (heads,)),
        dt_bias=(dt_bias, (heads,)),
        state=(state, (rows, heads, head_dim, size)),
        z=(z, x.shape),
    )
    backend = choose("ssd", x, package=not torch.compiler.is_compiling() and serves(x, B, segments, state))
    if backend == "triton":
        from .kernels import ssd_triton

        run = ssd_triton
    elif backend == "package":
        run = ssd_package
    else:
        run = ssd_reference if backend == "reference" or time == 1 else ssd_torch
    y, state = run(x, dt, A_log, B, C, D, dt_bias, z, state, segments, (float(dt_limit[0]), float(dt_limit[1])))
    return y, state if keep_state else None


# Tracing would unroll the loop over the chunks, and hide the kernels from the choice of back end.
_outside_graph = torch.compiler.disable(ssd_dense)


def ssd_inputs(selection: Selection | tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """dt, B and C in the shapes that `ssd_dense` takes. The projection of a Selection has no bias."""
    if not isinstance(selection, Selection):
        return selection
    dt, _, B, C = selection.evaluate()
    return dt, B[:, :, None], C[:, :, None]
