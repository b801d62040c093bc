"""The Mamba-1 scan on rows of tokens, with its state as an argument. It chooses the back end."""

import torch
from torch import Tensor

from ..backends import choose
from ..numerics import needs_grad
from ..recurrence import check_shapes
from ..segments import Segments
from .package import scan_package, serves
from .reference import scan_reference
from .torch_form import scan_torch

LARGEST_TRITON_STATE = 64  # a thread holds a channel's states in registers


def scan_dense(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    segments: Segments,
    state: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    z: Tensor | None = None,
    keep_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """h_t = exp(s_t A) h_{t-1} + s_t x_t B_t and y_t = (h_t C_t + D x_t) silu(z_t), for each channel.

    The step is s = softplus(dt + dt_bias), and A = -exp(A_log). Returns y in x's dtype, and with `keep_state` the
    final state.

    x, dt, z: (rows, time, channels). A_log: (channels, N). B, C: (rows, time, N). D, dt_bias: (channels,).
    state: (rows, channels, N) in float32. None means zeros.
    """
    rows, time, channels = x.shape
    if torch.compiler.is_compiling() and time > 1:
        return _outside_graph(x, dt, A_log, B, C, D, segments, state, dt_bias=dt_bias, z=z, keep_state=keep_state)
    size = A_log.shape[-1]
    check_shapes(
        "selective_scan",
        segments,
        x,
        dt=(dt, x.shape),
        A_log=(A_log, (channels, size)),
        B=(B, (rows, time, size)),
        C=(C, (rows, time, size)),
        D=(D, (channels,)),
        state=(state, (rows, channels, size)),
        dt_bias=(dt_bias, (channels,)),
        z=(z, x.shape),
    )
    learns = needs_grad(x, dt, A_log, B, dt_bias)
    package = serves(x, B, segments, state, state_needs_gradient=keep_state and learns)
    backend = choose("scan", x, triton=size <= LARGEST_TRITON_STATE, package=package)
    if backend == "triton":
        from .kernels import scan_triton

        run = scan_triton
    elif backend == "package":
        run = scan_package
    else:
        run = scan_reference if backend == "reference" or time == 1 else scan_torch
    y, state = run(x, dt, A_log, B, C, D, dt_bias, z, state, segments)
    return y, state if keep_state else None


# Tracing would unroll the loop over the chunks, and hide the kernels from the choice of back end.
_outside_graph = torch.compiler.disable(scan_dense)
