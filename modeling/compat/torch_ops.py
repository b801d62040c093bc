"""torch's private operators. The public way to pick an attention kernel changes flags that all threads share."""

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """Checks a one-element tensor without waiting for the device."""
    torch._assert_async(condition, message)


def is_transforming() -> bool:
    """Whether the call is traced, or runs under torch.func or in an autograd function's forward."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, for_backward: bool) -> Tensor:
    """Causal attention on (rows, heads, time, size)."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, for_backward, 0.0, True, scale=scale)[0]


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    longest: int,
    scale: float,
    window: int | None,
    dropout: float,
) -> Tensor:
    """Causal attention on (rows, time, heads, size), or on (tokens, heads, size) with the documents' `offsets`."""
    keys = k.shape[1] if offsets is None else longest
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        q, k, v, offsets, offsets, longest, keys, dropout, True, False, scale=scale, **sides
    )[0]
