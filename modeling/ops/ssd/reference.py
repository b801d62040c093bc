"""The Mamba-2 scan, token by token: the definition that the other back ends are tested against."""

import torch
from torch import Tensor

from ..recurrence import skip_and_gate, time_steps, wide_dtype
from ..segments import Segments


def ssd_reference(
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
    wide, (rows, _, heads, head_dim) = wide_dtype(x), x.shape
    A = -A_log.to(wide).exp()
    steps = time_steps(dt, dt_bias, segments, wide, dt_limit)
    B, C = (v.to(wide).repeat_interleave(heads // v.shape[2], dim=2) for v in (B, C))
    h = A.new_zeros(rows, heads, head_dim, B.shape[-1]) if state is None else state.to(wide)
    outputs = []
    for t, (x_t, s_t, B_t, C_t) in enumerate(zip(*(v.unbind(1) for v in (x.to(wide), steps, B, C)))):
        if segments.documents is not None:
            h = torch.where(segments.starts[:, t, None, None, None], 0, h)
        h = torch.addcmul((s_t * A).exp()[..., None, None] * h, (s_t[..., None] * x_t)[..., None], B_t[:, :, None])
        outputs.append((h * C_t[:, :, None]).sum(-1))
    return skip_and_gate(torch.stack(outputs, dim=1), x, D[:, None], z), h.contiguous()
