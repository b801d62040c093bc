"""The causal convolution in plain torch: a sum of shifted inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .recurrence import fresh, wide_dtype
from .segments import Segments


def conv_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, state: Tensor | None, silu: bool
) -> Tensor:
    wide, time, past = wide_dtype(x), x.shape[1], weight.shape[1] - 1
    taps = weight.to(wide).T.contiguous().unbind()
    inputs = F.pad(x, (0, 0, past, 0)) if state is None else torch.cat([state, x], dim=1)
    documents = None if segments.documents is None else F.pad(segments.documents, (past, 0))
    y = x * taps[past] if bias is None else torch.addcmul(bias.to(wide), x, taps[past])
    for k in range(past):
        shifted = inputs[:, k : k + time]
        if documents is not None:
            shifted = torch.where(documents[:, k : k + time, None] == documents[:, past:, None], shifted, 0)
        y = torch.addcmul(y, shifted, taps[k])
    return (F.silu(y) if silu else y).to(x.dtype).contiguous()


def last_inputs(x: Tensor, segments: Segments, state: Tensor | None, count: int) -> Tensor:
    """The last `count` real inputs of each row's last document. The initial state precedes document 0."""
    rows, time, channels = x.shape
    if segments.lengths is None and segments.documents is None and time >= count:
        return fresh(x[:, time - count :])
    inside, from_x, before, from_state = segments.last_positions(count, x.device)
    older = 0 if state is None else torch.where(from_state, state.gather(1, before.expand(rows, count, channels)), 0)
    return torch.where(from_x, x.gather(1, inside.expand(rows, count, channels)), older).contiguous()
