"""The Mamba-2 scan in plain torch: matrix products within a chunk, which the backward computes again."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..recomputed import in_spans
from ..recurrence import LOG_DECAY_FLOOR, fresh, skip_and_gate, time_steps, wide_dtype
from ..segments import Segments

CHUNK = 64


def ssd_torch(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    z: Tensor | None,
    state: Tensor | None,
    segments: Segments,
    dt_limit: tuple[float, float],
) -> tuple[Tensor, Tensor]:
    wide = wide_dtype(x)
    steps = time_steps(dt, dt_bias, segments, wide, dt_limit)
    logs = steps * -A_log.to(wide).exp()
    if segments.documents is not None:
        logs = logs.masked_fill(segments.starts[..., None], 2 * LOG_DECAY_FLOOR)
    h = steps.new_zeros(x.shape[0], *x.shape[2:], B.shape[-1]) if state is None else state.to(wide)
    y, h = in_spans(_chunk, CHUNK, h, (x, steps, logs, B, C))
    return skip_and_gate(y, x, D[:, None], z), fresh(h)


def _decay(logs: Tensor) -> Tensor:
    """exp, but exactly 0 from the floor down."""
    return logs.clamp(min=LOG_DECAY_FLOOR).exp() * (logs > LOG_DECAY_FLOOR)


def _chunk(h: Tensor, x: Tensor, steps: Tensor, logs: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of a chunk and the state after it."""
    (rows, tokens, heads, head_dim), groups = x.shape, B.shape[2]
    B, C = (v.to(h.dtype).transpose(1, 2) for v in (B, C))  # (rows, groups, tokens, N)
    logs = logs.mT  # (rows, heads, tokens)
    # Each span is summed by itself: a difference of two running sums loses a slow decay that follows a strong one.
    within = _decay(logs[..., None].expand(-1, -1, -1, tokens).tril(-1).cumsum(-2))  # (rows, heads, to, from)
    from_start = _decay(logs.cumsum(-1))
    scores = within.unflatten(1, (groups, -1)) * (C @ B.mT).tril()[:, :, None]
    inputs = x * steps[..., None]
    y = (scores.flatten(1, 2) @ inputs.transpose(1, 2)).transpose(1, 2)

    carried = C @ h.reshape(rows, groups, -1, h.shape[-1]).mT  # (rows, groups, tokens, heads of a group * P)
    y = torch.addcmul(y, carried.transpose(1, 2).reshape(x.shape), from_start.mT[..., None])
    to_end = _decay(F.pad(logs[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1))
    added = (inputs * to_end.mT[..., None]).reshape(rows, tokens, groups, -1).permute(0, 2, 3, 1) @ B
    return y, torch.addcmul(added.view(rows, heads, head_dim, -1), h, from_start[..., -1, None, None])
