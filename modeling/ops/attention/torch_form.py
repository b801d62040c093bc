"""Attention on any device, by SDPA on one document and one block of queries at a time."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..backends import has_kernels
from ..numerics import ceil_div, needs_grad
from ..segments import Segments

QUERY_BLOCK = 256


def visible(past: tuple[int, ...], queries: range, keys: range, window: int | None, device: torch.device) -> Tensor:
    """(B or 1, 1, queries, keys) bool: which keys each query sees."""
    first = past[0] if min(past) == max(past) else torch.tensor(past, device=device).view(-1, 1, 1, 1)
    own = torch.arange(queries.start, queries.stop, device=device).view(1, 1, -1, 1) + first
    key = torch.arange(keys.start, keys.stop, device=device)
    return key <= own if window is None else (key <= own) & (key > own - window)


def equal_heads(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Pads the heads with zeros to one size, a multiple of 8, as the fused kernels need."""
    size = ceil_div(max(q.shape[-1], v.shape[-1]), 8) * 8
    padded = (t if t.shape[-1] == size else F.pad(t, (0, size - t.shape[-1])) for t in (q, k, v))
    return [t if t.stride(-1) == 1 else t.contiguous() for t in padded]


def attention_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    past: tuple[int, ...],
    window: int | None,
    dropout: float,
) -> Tensor:
    shape = (*q.shape[:3], v.shape[-1])
    q, k, v = equal_heads(q, k, v)
    if q.is_cuda and k.shape[2] != q.shape[2]:  # the one fused kernel for float32 has no grouped heads
        k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], dim=2) for t in (k, v))
    if segments.documents is None:
        return _document(q, k, v, scale, past, window, dropout)[..., : shape[-1]]
    sizes = segments.cu_seqlens_cpu.diff().tolist()
    documents = zip(*(t.flatten(0, 1)[None].split(sizes, dim=1) for t in (q, k, v)))
    out = torch.cat([_document(qs, ks, vs, scale, (0,), window, dropout) for qs, ks, vs in documents], dim=1)
    return out[..., : shape[-1]].reshape(shape)


def _document(
    q: Tensor, k: Tensor, v: Tensor, scale: float, past: tuple[int, ...], window: int | None, dropout: float
) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    sdpa = functools.partial(
        F.scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    fused = _has_fused_kernel(q, k, v, dropout)
    if fused and max(past) == 0 and (window is None or window >= q.shape[2]):
        return sdpa(q, k, v, is_causal=True).transpose(1, 2)

    def block(qs: Tensor, start: int) -> Tensor:
        queries = range(start, start + qs.shape[2])
        keys = range(0 if window is None else max(0, min(past) + start - window + 1), max(past) + queries.stop)
        ks, vs = (t[:, :, keys.start : keys.stop] for t in (k, v))
        return sdpa(qs, ks, vs, attn_mask=visible(past, queries, keys, window, qs.device)).transpose(1, 2)

    # Backward would keep every block's weights, or with a fused kernel its mask, which only a window keeps narrow.
    recompute = (not fused or window is None) and q.shape[2] > QUERY_BLOCK and needs_grad(q, k, v)
    run = functools.partial(checkpoint, block, use_reentrant=False) if recompute else block
    return torch.cat([run(qs, i * QUERY_BLOCK) for i, qs in enumerate(q.split(QUERY_BLOCK, dim=2))], dim=1)


def attend_one(q: Tensor, k: Tensor, v: Tensor, counts: Tensor, scale: float) -> Tensor:
    """One query a row, (rows, 1, heads, size), on the row's first counts[row] keys."""
    rows, _, heads, _ = q.shape
    seen = torch.arange(k.shape[1], device=k.device) < counts.to(k.device)[:, None, None, None]
    grouped = q.reshape(rows, k.shape[2], heads // k.shape[2], -1)  # a group's heads take the time axis
    o = F.scaled_dot_product_attention(grouped, k.transpose(1, 2), v.transpose(1, 2), seen, scale=scale)
    return o.reshape(rows, 1, heads, -1)


def _has_fused_kernel(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    """Without one, SDPA builds the whole matrix of weights. Below Ampere, for instance, there is none for bfloat16."""
    if torch.compiler.is_compiling():  # torch's own checks cannot be traced
        return has_kernels(q.device) or (q.is_cpu and not dropout) or (q.is_cuda and q.dtype != torch.bfloat16)
    if not q.is_cuda:
        return q.is_cpu and not dropout and torch.backends.cuda.flash_sdp_enabled()  # the flag applies to CPUs too
    call = torch.backends.cuda.SDPAParams(q, k, v, None, dropout, True, False)
    return torch.backends.cuda.can_use_flash_attention(call) or torch.backends.cuda.can_use_efficient_attention(call)
