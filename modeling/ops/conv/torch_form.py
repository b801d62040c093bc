"""The causal convolution in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import without_autocast
from ..recurrence import fresh, wide_dtype
from ..segments import Segments

LONG = 64  # tokens from which a convolution is worth setting up


def conv_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, state: Tensor | None, silu: bool
) -> Tensor:
    past = weight.shape[1] - 1
    inputs = torch.cat([x.new_zeros(len(x), past, x.shape[2]) if state is None else state, x], dim=1)
    weight, bias = weight.to(wide_dtype(x)), None if bias is None else bias.to(wide_dtype(x))
    if x.is_cpu and x.shape[1] >= LONG and segments.documents is None:
        y = _as_image(inputs, weight, bias)
    else:
        y = _shifted_sum(inputs, weight, bias, segments.documents)
    return (F.silu(y, inplace=not y.requires_grad) if silu else y).to(x.dtype).contiguous()


def _as_image(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An image one pixel high with its channels last, which a CPU convolves in one pass and without transposing."""
    image = inputs.to(weight.dtype)[:, None].permute(0, 3, 1, 2)
    with without_autocast(inputs):
        return F.conv2d(image, weight[:, None, None], bias, groups=len(weight)).permute(0, 2, 3, 1).squeeze(1)


def _shifted_sum(inputs: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> Tensor:
    taps, past = weight.T.contiguous().unbind(), weight.shape[1] - 1
    x, time = inputs[:, past:], inputs.shape[1] - past
    documents = None if documents is None else F.pad(documents, (past, 0))
    y = x * taps[past] if bias is None else torch.addcmul(bias, x, taps[past])
    for k in range(past):
        shifted = inputs[:, k : k + time]
        if documents is not None:
            shifted = torch.where(documents[:, k : k + time, None] == documents[:, past:, None], shifted, 0)
        y.addcmul_(shifted, taps[k])
    return y


def last_inputs(x: Tensor, segments: Segments, state: Tensor | None, count: int) -> Tensor:
    """The last `count` real inputs of each row's last document. The initial state precedes document 0."""
    rows, time, channels = x.shape
    if segments.lengths is None and segments.documents is None and time >= count:
        return fresh(x[:, time - count :])
    inside, from_x, before, from_state = segments.last_positions(count, x.device)
    older = 0 if state is None else torch.where(from_state, state.gather(1, before.expand(rows, count, channels)), 0)
    return torch.where(from_x, x.gather(1, inside.expand(rows, count, channels)), older).contiguous()
