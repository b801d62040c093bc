"""Shortens vLLM's start by doing side by side what it does in turn. The kernels and their tuning stay the same."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

_prune_configs = Autotuner.prune_configs


def _compile_candidates(tuner: Autotuner, arguments: dict[str, Any]) -> list[triton.Config]:
    """A candidate that fails here is compiled again when it is timed, and fails there as it always did."""
    candidates = _prune_configs(tuner, arguments)
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for candidate in candidates:
            tuner.fn.run(*tuner.nargs.values(), **{**arguments, **candidate.all_kwargs(), "warmup": True})
    return candidates


def compile_side_by_side() -> None:
    """Half of a start goes to the candidates of Mamba-2's autotuned kernels. The engine's process is forked later."""
    Autotuner.prune_configs = _compile_candidates
