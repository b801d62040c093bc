"""The causal convolution, token by token: the definition that the other back ends are tested against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..recurrence import wide_dtype
from ..segments import Segments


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
