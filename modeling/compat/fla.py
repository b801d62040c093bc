"""Patches the autotuners of fla-core's KDA kernels, so that each compiles one candidate."""

import functools
import sys
from collections.abc import Callable, Iterator

import torch

try:
    from triton.runtime import Autotuner, Config, Heuristics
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
    "chunk_kda_bwd_kernel_dhu_dv": {"BV": 32, "num_warps": 4, "num_stages": 3},
    "chunk_kda_bwd_kernel_dAv": {"num_warps": 4, "num_stages": 2},
    "chunk_kda_bwd_kernel_wy_dqkg": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
    "chunk_kda_bwd_kernel_intra": {"num_warps": 4, "num_stages": 2},
    "chunk_kda_bwd_kernel_intra_safe_gate": {"num_warps": 4, "num_stages": 2},
}
_LARGEST_SET_HEAD = 128


def tuned_kernels() -> Iterator[tuple[str, Autotuner]]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("fla.")]
    for name in SETTINGS:
        for kernel in {vars(module).get(name) for module in modules}:
            while isinstance(kernel, Heuristics):
                kernel = kernel.fn
            if isinstance(kernel, Autotuner):
                yield name, kernel


@functools.cache
def shorten_tuning() -> None:
    for name, kernel in tuned_kernels():
        kernel.early_config_prune = functools.partial(_nearest, SETTINGS[name], kernel.early_config_prune)


def _nearest(
    settings: dict[str, int],
    prune: Callable[..., list[Config]] | None,
    configs: list[Config],
    arguments: dict[str, int],
    **keywords: int,
) -> list[Config]:
    """Narrows what fla's own rule leaves, which excludes candidates that miscompile on some GPUs."""
    configs = configs if prune is None else prune(configs, arguments, **keywords)
    if {**arguments, **keywords}.get("K", 0) > _LARGEST_SET_HEAD:
        return configs
    if torch.cuda.get_device_capability() != (9, 0):  # the settings fill Hopper's shared memory
        settings = settings | {"num_stages": 1}

    def distance(config: Config) -> float:
        values = config.all_kwargs()
        return sum(max(values[key] / want, want / values[key]) for key, want in settings.items() if key in values)

    return sorted(configs, key=distance)[:1]
