"""The short causal depthwise convolution in front of every recurrent mixer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import choose
from ..recurrence import check_shapes, fresh, wide_dtype
from ..segments import Segments
from .package import conv_package, serves
from .torch_form import conv_torch, last_inputs


def causal_conv(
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


def conv_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, state: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor]:
    wide, real = wide_dtype(x), segments.real
    if state is None:
        state = x.new_zeros(x.shape[0], weight.shape[1] - 1, x.shape[2])
    outputs = []
    for t, x_t in enumerate(x.split(1, dim=1)):
        if segments.documents is not None:
            state = torch.where(segments.starts[:, t, None, None], 0, state)
        window = torch.cat([state, x_t], dim=1)
        outputs.append((window.to(wide) * weight.to(wide).T).sum(1))
        state = window[:, 1:] if real is None else torch.where(real[:, t, None, None], window[:, 1:], state)
    y = torch.stack(outputs, dim=1)
    if bias is not None:
        y = y + bias.to(wide)
    return (F.silu(y) if silu else y).to(x.dtype), state
