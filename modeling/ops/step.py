"""The decode step: when our one-token kernels apply, and the attention of a step that runs without them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import choose
from .numerics import matmul_dtype


class Stored(NamedTuple):
    """An attention layer's cache, as the step kernels see it."""

    table: Tensor  # int64: the address and the capacity of its entries (rows, capacity, width)
    lengths: Tensor  # (rows,) int64: the tokens before this one
    window: int | None


def has_step_kernels(like: Tensor) -> bool:
    """They have no backward, and compute in their inputs' dtype, so autocast must not ask for another."""
    return not torch.is_grad_enabled() and choose("step", like) == "triton" and matmul_dtype(like) == like.dtype


def is_step(x: Tensor) -> bool:
    """Whether x is (rows, 1, width) and the step kernels can take it."""
    return x.ndim == 3 and x.shape[1] == 1 and type(x) is Tensor and has_step_kernels(x)


def attend_stored(q: Tensor, k: Tensor, v: Tensor, counts: Tensor, scale: float) -> Tensor:
    """One query a row, (rows, 1, heads, size), on the first counts[row] keys, in any order. Never syncs."""
    rows, _, heads, _ = q.shape
    visible = torch.arange(k.shape[1], device=k.device) < counts.to(k.device)[:, None, None, None]
    grouped = q.reshape(rows, k.shape[2], heads // k.shape[2], -1)  # a group's heads stand where time would
    o = F.scaled_dot_product_attention(grouped, k.transpose(1, 2), v.transpose(1, 2), visible, scale=scale)
    return o.reshape(rows, 1, heads, -1)
