"""The Mamba-1 scan, token by token: the definition that the other back ends are tested against."""

import torch
from torch import Tensor

from ..recurrence import skip_and_gate, time_steps, wide_dtype
from ..segments import Segments


def scan_reference(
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
    wide = wide_dtype(x)
    A = -A_log.to(wide).exp()
    steps = time_steps(dt, dt_bias, segments, wide)
    h = A.new_zeros(x.shape[0], *A.shape) if state is None else state.to(wide)
    outputs = []
    for t, (x_t, s_t, B_t, C_t) in enumerate(zip(*(v.to(wide).unbind(1) for v in (x, steps, B, C)))):
        if segments.documents is not None:
            h = torch.where(segments.starts[:, t, None, None], 0, h)
        h = (s_t[..., None] * A).exp() * h + (s_t * x_t)[..., None] * B_t[:, None]
        outputs.append((h * C_t[:, None]).sum(-1))
    return skip_and_gate(torch.stack(outputs, dim=1), x, D, z), h.contiguous()
