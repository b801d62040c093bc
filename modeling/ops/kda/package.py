"""KDA by fla-core's chunk kernels."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..segments import Segments

try:
    from fla.ops.kda import chunk_kda
    from triton.runtime import Autotuner, Heuristics
except ImportError as error:
    raise ImportError("This KDA back end needs fla-core.") from error

# fla would compile and time every candidate of each kernel, which takes minutes. Of the candidates that it allows on
# a GPU, we keep the one nearest to these settings.
SETTINGS = {
    "l2norm_fwd_kernel": {"BT": 32, "num_warps": 8},
    "l2norm_bwd_kernel": {"BT": 16, "num_warps": 8},
    "chunk_gate_cumsum_fwd_vector_kernel": {"BS": 32, "num_warps": 2},
    "chunk_gate_cumsum_bwd_vector_kernel": {"num_warps": 1},
    "chunk_kda_fwd_kernel_intra_token_parallel": {"BH": 4, "num_warps": 1},
    "chunk_kda_fwd_kernel_intra_sub_chunk": {"BK": 32, "num_stages": 2},
    "chunk_kda_fwd_kernel_inter_solve": {"BK": 32, "num_warps": 1, "num_stages": 2},
    "chunk_kda_fwd_kernel_inter_solve_wy": {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 2},
    "chunk_kda_fwd_kernel_wy": {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 2},
    "chunk_kda_fwd_kernel_h_o": {"BV": 32, "num_warps": 4, "num_stages": 3},
    "chunk_gla_fwd_kernel_o": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 3},
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 2},
    "chunk_kda_bwd_kernel_dhu_dv": {"BV": 32, "num_warps": 4, "num_stages": 2},
    "chunk_kda_bwd_kernel_dAv": {"num_warps": 4, "num_stages": 2},
    "chunk_kda_bwd_kernel_wy_dqkg": {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 1},
    "chunk_kda_bwd_kernel_intra": {"num_warps": 2, "num_stages": 2},
    "chunk_kda_bwd_kernel_intra_safe_gate": {"num_warps": 4, "num_stages": 2},
}
_LARGEST_SET_HEAD = 128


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
    _shorten_tuning()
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


def tuned_kernels() -> Iterator[tuple[str, Autotuner]]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("fla.")]
    for name in SETTINGS:
        for kernel in {vars(module).get(name) for module in modules}:
            while isinstance(kernel, Heuristics):
                kernel = kernel.fn
            if isinstance(kernel, Autotuner):
                yield name, kernel


@functools.cache
def _shorten_tuning() -> None:
    for name, kernel in tuned_kernels():
        kernel.early_config_prune = functools.partial(_nearest, SETTINGS[name], kernel.early_config_prune)


def _nearest(settings: dict[str, int], prune: Callable | None, configs: list, arguments: dict, **keywords: Any) -> list:
    """Narrows what fla's own rule leaves, which excludes candidates that miscompile on some GPUs."""
    configs = configs if prune is None else prune(configs, arguments, **keywords)
    if {**arguments, **keywords}.get("K", 0) > _LARGEST_SET_HEAD:
        return configs
    if torch.cuda.get_device_capability() != (9, 0):  # the settings fill Hopper's shared memory
        settings = settings | {"num_stages": 1}

    def distance(config: Any) -> float:
        values = config.all_kwargs()
        return sum(max(values[key] / want, want / values[key]) for key, want in settings.items() if key in values)

    return sorted(configs, key=distance)[:1]
