"""What the Triton kernels of the conv and the recurrences share."""

import weakref

import torch
from torch import Tensor

from .segments import Segments

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

LOG2_E = tl.constexpr(1.4426950408889634)
_LOOKBACK: "weakref.WeakKeyDictionary[Segments, Tensor]" = weakref.WeakKeyDictionary()


def lookback_of(segments: Segments, device: torch.device) -> Tensor:
    """(rows, time) int32: how many tokens back each token sees, so 0 where a document starts, and -1 at padding.

    Document 0 sees into the initial state without limit. Every layout takes this one form, so that a kernel is
    compiled once for all of them, and the layers of a forward share it.
    """
    lookback = _LOOKBACK.get(segments)
    if lookback is None or lookback.device != device:
        lookback = torch.full((segments.rows, segments.time), 2**30, dtype=torch.int32, device=device)
        if segments.documents is not None:
            lookback = torch.where(segments.documents == 0, lookback, segments.positions)
        if (real := segments.real) is not None:
            lookback = torch.where(real, lookback, -1)
        lookback = _LOOKBACK[segments] = lookback.contiguous()
    return lookback


def unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    gate = tl.sigmoid(x)
    return gate * (1 + x * (1 - gate))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)), with full relative precision for the tiny time steps of slow channels.

    A least-squares fit of log(1 + e) / e on [0, 1], good to 1e-7, is cheaper than a logarithm.
    """
    e = tl.exp2(tl.abs(x) * -LOG2_E)
    fit = -0.136717274 + e * (0.0782420064 + e * (-0.0294781083 + e * 0.00521900364))
    fit = -0.499995963 + e * (0.333201132 + e * (-0.248473046 + e * (0.191149449 + e * fit)))
    return tl.where(x < 0, 0.0, x) + e * (1 + e * fit)
