"""KDA, token by token: the definition that the other back ends are tested against."""

import torch
from torch import Tensor

from ..segments import Segments
from .torch_form import kda_inputs


def kda_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    segments: Segments,
    state: Tensor | None,
    lower_bound: float | None,
) -> tuple[Tensor, Tensor]:
    dtype, starts = v.dtype, None if segments.documents is None else segments.starts
    q, k, v, decay, beta = kda_inputs(q, k, v, gate, beta, A_log, dt_bias, segments.real, starts, lower_bound)
    rows, _, heads, size = q.shape
    state = q.new_zeros(rows, heads, size, size) if state is None else state.to(q.dtype)
    outputs = []
    for q_t, k_t, v_t, decay_t, beta_t in zip(*(t.unbind(1) for t in (q, k, v, decay, beta))):
        state = state * decay_t[..., None]
        error = v_t[..., None, :] - k_t[..., None, :] @ state
        state = torch.addcmul(state, (k_t * beta_t[..., None])[..., None], error)
        outputs.append((q_t[..., None, :] @ state).squeeze(-2))
    return torch.stack(outputs, dim=1).to(dtype), state
