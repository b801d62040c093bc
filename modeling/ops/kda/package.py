"""KDA by fla-core's chunk kernels."""

import torch.nn.functional as F
from torch import Tensor

from ...compat.fla import shorten_tuning
from ..segments import Segments

try:
    from fla.ops.kda import chunk_kda
except ImportError as error:
    raise ImportError("This KDA back end needs fla-core.") from error


def kda_package(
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
    keep_state: bool,
) -> tuple[Tensor, Tensor | None]:
    shorten_tuning()
    if keep_state and (real := segments.real) is not None:
        # These logits give no decay and no write, exactly, and are finite in float16.
        gate, beta = gate.masked_fill(~real[..., None, None], -6e4), beta.masked_fill(~real[..., None], -6e4)
    inputs = [q.to(v.dtype), k.to(v.dtype), v, gate, beta]
    state = None if state is None else state.float()
    packing = {}
    if segments.documents is not None:
        inputs = [t.flatten(0, 1)[None] for t in inputs]
        packing = {"cu_seqlens": segments.cu_seqlens, "cu_seqlens_cpu": segments.cu_seqlens_cpu}
        if state is not None or keep_state:
            ends = (segments.documents[:, -1] + 1).cumsum(0)  # one past each row's last document
        if state is not None:
            zeros = state.new_zeros(len(segments.cu_seqlens) - 1, *state.shape[1:])
            state = zeros.index_copy(0, F.pad(ends[:-1], (1, 0)), state)
    o, final = chunk_kda(
        *inputs,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        safe_gate=lower_bound is not None and -5 <= lower_bound < 0,
        initial_state=state,
        output_final_state=keep_state,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        **packing,
    )
    return (o.view(v.shape), final[ends - 1] if keep_state else None) if packing else (o, final)
