"""KDA on rows of tokens, with its state as an argument. It chooses the back end."""

import torch
from torch import Tensor

from ..backends import PACKAGES, choose, fallback_reason, forced, has_kernels, say_once
from ..numerics import needs_grad, without_autocast
from ..recurrence import check_shapes
from ..segments import Segments
from .reference import kda_reference
from .torch_form import kda_torch

RECURRENT_UP_TO = 512  # tokens for which our loop is about as fast as fla, whose first call is slow
LARGEST_KERNEL_HEAD = 256


def kda_dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    segments: Segments,
    state: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    keep_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """S = decay * S; S += outer(k, sigmoid(beta) * (v - S^T k)); o = S^T q, for each token and head.

    q, k, v and gate are (B, T, H, D), beta (B, T, H), A_log (H), dt_bias (H * D), state (B, H, D key, D value) in
    float32. q and k get their l2 norm here, and q the scale D^-0.5. With a = gate + dt_bias and A = exp(A_log), the
    log decay is -A * softplus(a), or lower_bound * sigmoid(A * a). Returns o in v's dtype, and the final state if
    `keep_state`.
    """
    rows, _, heads, size = q.shape
    check_shapes(
        "kda",
        segments,
        q,
        k=(k, q.shape),
        v=(v, q.shape),
        gate=(gate, q.shape),
        beta=(beta, q.shape[:3]),
        A_log=(A_log, (heads,)),
        dt_bias=(dt_bias, (heads * size,)),
        state=(state, (rows, heads, size, size)),
    )
    arguments = (q, k, v, gate, beta, A_log, dt_bias, segments, state, lower_bound)
    backend = _backend(v, needs_grad(q, k, v, gate, beta, A_log, dt_bias, state))
    with without_autocast(q):
        if backend == "triton":
            from .kernels import kda_triton

            return kda_triton(*arguments, keep_state)
        if backend == "package":
            from .package import kda_package

            return kda_package(*arguments, keep_state)
        o, state = kda_reference(*arguments) if backend == "reference" or q.shape[1] == 1 else kda_torch(*arguments)
    return o, state.contiguous() if keep_state else None


def _backend(v: Tensor, training: bool) -> str:
    fits = v.shape[-1] <= LARGEST_KERNEL_HEAD
    wanted = training or v.shape[1] > RECURRENT_UP_TO or forced() == "package"
    # fla multiplies float32 in TF32, and its matrix products need 16 channels.
    package = fits and wanted and v.dtype in (torch.float16, torch.bfloat16) and v.shape[-1] % 16 == 0
    backend = choose("kda", v, triton=fits and not training, package=package)
    if backend == "triton" and package and forced() is None and has_kernels(v.device):
        fla = PACKAGES["kda"]
        say_once(f"KDA reads long inputs token by token, because {fallback_reason(fla)}. For full speed: {fla.install}")
    return backend
