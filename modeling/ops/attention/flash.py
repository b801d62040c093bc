"""Half-precision attention on CUDA without a mask: torch's flash kernel, cuDNN's or the flash-attn package's."""

import functools
import itertools

import torch
from torch import Tensor

from ...compat.torch_ops import cudnn_attention, flash_attention
from ..backends import has_kernels, say_once
from ..numerics import needs_grad
from ..segments import Segments
from .torch_form import equal_heads

CUDNN_FROM_TOKENS = 2048  # cuDNN makes a plan for each new shape, and that pays off only on long inputs
_LARGEST_HEAD = 192  # above it, flash attention's backward depends on the GPU


def flash_serves(q: Tensor, v: Tensor) -> bool:
    half = q.dtype in (torch.float16, torch.bfloat16)
    largest = _LARGEST_HEAD if torch.is_grad_enabled() else 256
    return half and q.is_cuda and max(q.shape[-1], v.shape[-1]) <= largest and has_kernels(q.device)


@functools.cache
def package_serves(device: torch.device, dtype: torch.dtype, size: int, dropout: bool) -> bool:
    """flash-attn is often built for only some dtypes and head sizes, and tells which only when it is called."""
    x = torch.zeros(1, 2, 1, size + -size % 8, dtype=dtype, device=device)
    try:
        with torch.random.fork_rng([device] if x.is_cuda else []):
            _package(x, x, x, None, 2, 1.0, None, 0.5 * dropout)
    except RuntimeError as error:
        say_once(f"flash-attn refuses {dtype} heads of {size}, so torch's own flash attention takes them: {error}")
        return False
    return True


def attention_flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    past: tuple[int, ...],
    window: int | None,
    dropout: float,
    package: bool,
) -> Tensor:
    rows, time, size = q.shape[0], q.shape[1], v.shape[-1]
    q, k, v = aligned(q), aligned(k), aligned(v)
    plain = segments.documents is None and window is None and max(past) == 0 and not dropout
    if plain and not package and time >= CUDNN_FROM_TOKENS:
        by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cudnn_serves(*by_head, causal=True):
            return cudnn_attention(*by_head, scale, causal=True, log_sums=needs_grad(q, k, v))[0].transpose(1, 2)
    q, k, v = equal_heads(q, k, v)
    kernel = _package if package else flash_attention
    if segments.documents is not None:
        q, k, v = (t.flatten(0, 1) for t in (q, k, v))
        # A longest document of 1 would select the kernel's decoding layout.
        out = kernel(q, k, v, segments.cu_seqlens, max(segments.longest, 2), scale, window, dropout)
        out = out.unflatten(0, (rows, time))
    elif min(past) == max(past):
        out = kernel(q, k, v, None, time, scale, window, dropout)
    else:
        # The kernels align the last query with the last key, so rows with another past need a call of their own.
        runs = [(earlier + time, len(list(run))) for earlier, run in itertools.groupby(past)]
        parts = zip(runs, *(t.split([count for _, count in runs]) for t in (q, k, v)))
        out = torch.cat(
            [kernel(qs, ks[:, :end], vs[:, :end], None, time, scale, window, dropout) for (end, _), qs, ks, vs in parts]
        )
    return out if out.shape[-1] == size else out[..., :size]


def aligned(x: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time without checking the alignment, so a misaligned tensor is copied."""
    *strides, last = x.stride()
    if last == 1 and x.storage_offset() % 8 == 0 and all(stride > 0 and stride % 8 == 0 for stride in strides):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def cudnn_serves(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> bool:
    """Whether cuDNN takes these (rows, heads, time, size). Before Hopper it is no faster than the other kernels."""
    if not q.is_cuda or torch.cuda.get_device_capability(q.device) < (9, 0):
        return False
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1])
    return torch.backends.cuda.can_use_cudnn_attention(call)


def _package(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    longest: int,
    scale: float,
    window: int | None,
    dropout: float,
) -> Tensor:
    try:
        from flash_attn import flash_attn_func, flash_attn_varlen_func
    except ImportError as error:
        raise ImportError("This attention back end needs flash-attn.") from error
    options = {
        "dropout_p": dropout,
        "softmax_scale": scale,
        "causal": True,
        "window_size": (-1, -1) if window is None else (window - 1, 0),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if offsets is None:
        return flash_attn_func(q, k, v, **options)
    return flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)
