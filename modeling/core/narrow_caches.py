"""Makes a model's caches narrow: float16 recurrent states, and FP8 keys and values with the checkpoint's scales."""

import math
from typing import NamedTuple

import torch
from torch import nn

from ..layers.layer import Mixer
from ..loading.files import CheckpointError
from ..state.specs import KeyValueSpec

Choice = str | torch.dtype | None
_STATES: dict[Choice, bool] = {
    **dict.fromkeys((None, "auto", "float32", torch.float32), False),
    **dict.fromkeys(("float16", torch.float16), True),
}
_ENTRIES: dict[Choice, bool] = {
    **dict.fromkeys((None, "auto"), False),
    **dict.fromkeys(("fp8", "fp8_e4m3", "float8_e4m3fn", torch.float8_e4m3fn), True),
}


class NarrowCaches(NamedTuple):
    """seed: of the states' stochastic rounding, or None for float32 states. entries: keys and values are FP8."""

    seed: int | None
    entries: bool

    @classmethod
    def of(cls, state_dtype: Choice, kv_cache_dtype: Choice, state_seed: int | None = None) -> "NarrowCaches":
        """Raises a ValueError that names an invalid argument."""
        if not isinstance(state_dtype, Choice) or state_dtype not in _STATES:
            raise ValueError(f"`state_dtype` is {state_dtype!r}. It must be 'float32' or 'float16'.")
        if not isinstance(kv_cache_dtype, Choice) or kv_cache_dtype not in _ENTRIES:
            raise ValueError(f"`kv_cache_dtype` is {kv_cache_dtype!r}. It must be 'auto', for the model's, or 'fp8'.")
        if state_seed is not None and not (type(state_seed) is int and _STATES[state_dtype]):
            raise ValueError(f"`state_seed` is {state_seed!r}. It must be a whole number, with state_dtype='float16'.")
        return cls((state_seed or 0) if _STATES[state_dtype] else None, _ENTRIES[kv_cache_dtype])

    def apply(self, decoder: nn.Module) -> None:
        mixers = {module.index: module for module in decoder.modules() if isinstance(module, Mixer)}
        for mixer in mixers.values():
            if isinstance(spec := mixer.spec, KeyValueSpec):
                owner = mixer if spec.source is None else mixers[spec.source]
                scales = (_scale(owner, "k_scale"), _scale(owner, "v_scale")) if self.entries else None
                mixer.spec = spec._replace(scales=scales)
            else:
                mixer.spec = spec._replace(seed=self.seed)


def _scale(mixer: Mixer, name: str) -> float:
    """ModelOpt stores it beside a projection's weight, and compressed-tensors on the mixer. Without one it is 1."""
    for path, scale in mixer.named_buffers():
        if path.rpartition(".")[2] == name:
            if scale.numel() != 1 or not 0 < float(scale) < math.inf:
                raise CheckpointError(
                    f"The `{path}` of layer {mixer.index} must be one number above 0 for FP8 keys and values, but is "
                    f"{scale.flatten()[:4].tolist()}. Load the model without `kv_cache_dtype`."
                )
            return float(scale)
    return 1.0
