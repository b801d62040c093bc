"""When a product rounds its activations to FP8, and how a norm hands the rounded ones to the projections after it.

Each token has a scale of its own, which maps its largest value to e4m3's. So nothing is clipped, and no token's result
depends on another's values.
"""

from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat.torch_ops import is_transforming
from ..access import MAX_VERIFIED
from ..activation.entry import NO_ACTIVATION, Activation
from ..backends import has_float8, has_triton_steps
from .formats import FLOAT8
from .weight import Weight

# Fewer rows gain nothing, since reading the weights bounds them. So one request's drafts also round as its steps do.
MIN_ROUNDED_ROWS = MAX_VERIFIED + 1
NORMS_ROUND = ContextVar("norms_round", default=False)
_ATTRIBUTE = "_hybridlm_rounded"


class Rounded(NamedTuple):
    """Activations of `dtype`, as e4m3 `codes` (..., K) times float32 `scales` (rows, 1)."""

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype

    @classmethod
    def empty(cls, like: Tensor, dtype: torch.dtype) -> "Rounded":
        scales = like.new_empty(like.numel() // like.shape[-1], 1, dtype=torch.float32)
        return cls(like.new_empty(*like.shape, dtype=FLOAT8), scales, dtype)


def may_round(x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether activations of x's shape are rounded for a weight that `rounds`. `dtype` is theirs, if that is not x's.

    Training never rounds, and neither does the first pass of reentrant checkpointing, which has to equal the second.
    """
    if type(x) is not Tensor or (dtype or x.dtype).itemsize != 2 or x.numel() < MIN_ROUNDED_ROWS * x.shape[-1]:
        return False
    return has_triton_steps(x) and has_float8(x.device) and not is_transforming()


def rounds(x: Tensor, weight: Weight) -> bool:
    return weight.rounds and x.shape[-1] == weight.K and weight.data.device == x.device and may_round(x)


def attach(x: Tensor, rounded: Rounded) -> None:
    """Leaves x's rounded form with it. Nothing may change x in place afterwards."""
    setattr(x, _ATTRIBUTE, rounded)


def rounded(x: Tensor, up: Tensor | None = None, activation: Activation | None = None) -> Rounded:
    """Rounds x, or its activation with `up`. The norm before may have done so already."""
    if activation is None and (known := getattr(x, _ATTRIBUTE, None)) is not None:
        return known
    from ..activation.kernels import activate_rounded

    out = Rounded.empty(x, x.dtype)
    activate_rounded(x, up, NO_ACTIVATION if activation is None else activation.kernel_arguments, out.codes, out.scales)
    return out
