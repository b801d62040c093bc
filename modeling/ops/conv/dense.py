"""The causal convolution on rows of tokens, with its state as an argument. It chooses the back end."""

import torch
from torch import Tensor

from ..backends import choose
from ..recurrence import check_shapes, fresh
from ..segments import Segments
from .package import conv_package, serves
from .reference import conv_reference
from .torch_form import conv_torch, last_inputs


def conv_dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    segments: Segments,
    state: Tensor | None = None,
    *,
    keep_state: bool = False,
    silu: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """y_t = silu(bias + sum_k weight_k x_{t-K+1+k}), in x's dtype, and with `keep_state` the final state.

    x: (rows, time, channels). weight: (channels, K). bias: (channels,).
    state: (rows, K - 1, channels), the last real inputs, oldest first. None means zeros.
    """
    rows, time, channels = x.shape
    width = weight.shape[-1]
    check_shapes(
        "causal_conv",
        segments,
        x,
        weight=(weight, (channels, width)),
        bias=(bias, (channels,)),
        state=(state, (rows, width - 1, channels)),
    )
    state = None if state is None else state.to(x.dtype)
    backend = choose("conv", x, package=not torch.compiler.is_compiling() and serves(x, weight, segments, state))
    if backend == "reference" or (backend == "torch" and time == 1):
        y, state = conv_reference(x, weight, bias, segments, state, silu)
        return y, fresh(state) if keep_state else None
    run = conv_package if backend == "package" else conv_torch
    if backend == "triton":
        from .kernels import conv_triton

        run = conv_triton
    y = run(x, weight, bias, segments, state, silu)
    return y, last_inputs(x, segments, state, width - 1) if keep_state else None
