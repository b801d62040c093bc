"""Attention on rows of queries and keys, with grouped heads, a window and packed documents."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import PACKAGES, choose, fallback_reason, forced, has_kernels, say_once
from ..numerics import at_least_float32, matmul_dtype, without_autocast
from ..segments import Segments
from .flash import attention_flash, flash_serves, package_serves
from .torch_form import attention_torch, visible

IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention_2")


def attention_dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    *,
    scale: float,
    past: tuple[int, ...] | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    implementation: str = "sdpa",
) -> Tensor:
    """q (B, T, H, Dk), k (B, S, Hkv, Dk) and v (B, S, Hkv, Dv) give (B, T, H, Dv).

    Query t of row b sits at key past[b] + t and sees the keys up to there, at most `window` with its own.
    Padding follows the real tokens, so no real token sees it.
    """
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"The attention implementation {implementation!r} is unknown. Use one of {IMPLEMENTATIONS}.")
    past = _checked_past(q, k, segments, past, window)
    dtype = matmul_dtype(q)
    end = max(past) + q.shape[1]
    if end < k.shape[1]:
        k, v = k[:, :end], v[:, :end]
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if window is not None and window >= (end if segments.documents is None else segments.longest):
        window = None
    with without_autocast(q):
        if implementation == "eager" or forced() == "reference":
            weights = F.dropout(attention_weights(q, k, segments, scale=scale, past=past, window=window), dropout)
            weights = weights.unflatten(1, (k.shape[2], -1))
            return torch.einsum("bngts,bsnd->btngd", weights, v).flatten(2, 3)
        if not flash_serves(q, v):
            return attention_torch(q, k, v, segments, scale, past, window, dropout)
        package = (implementation == "flash_attention_2" or forced() == "package") and _has_package(q)
        package = package and package_serves(q.device, dtype, max(q.shape[-1], v.shape[-1]), dropout > 0)
        return attention_flash(q, k, v, segments, scale, past, window, dropout, package)


def attention_weights(
    q: Tensor,
    k: Tensor,
    segments: Segments,
    *,
    scale: float,
    past: tuple[int, ...] | None = None,
    window: int | None = None,
) -> Tensor:
    """(B, H, T, S) in q's dtype: how much each query takes from each key."""
    past = _checked_past(q, k, segments, past, window)
    seen = visible(past, range(q.shape[1]), range(k.shape[1]), window, q.device)
    if segments.documents is not None:
        seen = seen & (segments.documents[:, None, :, None] == segments.documents[:, None, None, :])
    with without_autocast(q):
        scores = torch.einsum(
            "btngd,bsnd->bngts", at_least_float32(q).unflatten(2, (k.shape[2], -1)), at_least_float32(k)
        )
        return (scores.flatten(1, 2) * scale).masked_fill(~seen, -torch.inf).softmax(-1).to(q.dtype)


def _has_package(q: Tensor) -> bool:
    if choose("attention", q) == "package":
        return True
    package = PACKAGES["attention"]
    if forced() != "torch" and has_kernels(q.device):
        say_once(
            f"{fallback_reason(package)}, so torch's own flash attention runs instead. To use it: {package.install}"
        )
    return False


def _checked_past(
    q: Tensor, k: Tensor, segments: Segments, past: tuple[int, ...] | None, window: int | None
) -> tuple[int, ...]:
    rows, time, heads, _ = q.shape
    past = (0,) * rows if past is None else past
    if len(past) != rows or min(past) < 0 or max(past) + time > k.shape[1]:
        raise ValueError(f"{rows} rows of {time} queries after {past} earlier keys do not fit {k.shape[1]} keys.")
    if heads % k.shape[2]:
        raise ValueError(f"The {heads} query heads must be a multiple of the {k.shape[2]} key heads.")
    if window is not None and window < 1:
        raise ValueError(f"The attention window is {window}. It must be at least 1, or None.")
    if segments.documents is not None and k.shape[1] != time:
        raise ValueError("Packed documents cannot attend to earlier keys. Start them from an empty cache.")
    return past
