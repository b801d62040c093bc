"""The Mamba-1 scan through mamba-ssm."""

import torch
from torch import Tensor

from ..recurrence import MAX_ELEMENTS, fresh
from ..segments import Segments

LARGEST_STATE = 256


def serves(x: Tensor, B: Tensor, segments: Segments, state: Tensor | None, state_needs_gradient: bool) -> bool:
    """The package takes no initial state and no documents, and its final state has no gradient."""
    plain = state is None and segments.documents is None and not state_needs_gradient
    return plain and B.shape[2] <= LARGEST_STATE and x.numel() <= MAX_ELEMENTS


def scan_package(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor | None,
    z: Tensor | None,
    state: Tensor | None,
    segments: Segments,
) -> tuple[Tensor, Tensor]:
    try:
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
    except ImportError as error:
        raise ImportError("The package back end of the Mamba-1 scan needs mamba-ssm.") from error

    def time_last(tensor: Tensor) -> Tensor:
        return fresh(tensor.to(x.dtype).mT)

    y, state = selective_scan_fn(
        time_last(x),
        time_last(still_at_padding(dt, segments)),
        -A_log.float().exp().contiguous(),
        time_last(B),
        time_last(C),
        D.float(),
        z=None if z is None else time_last(z),
        delta_bias=None if dt_bias is None else dt_bias.float().contiguous(),
        delta_softplus=True,
        return_last_state=True,
    )
    return y.mT.contiguous(), fresh(state)


def still_at_padding(dt: Tensor, segments: Segments) -> Tensor:
    """A raw step at padding whose softplus is exactly 0, and which fits float16."""
    real = segments.real
    return dt if real is None else torch.where(real[..., None], dt, -1e4)
