"""The rules on dtypes, gradients and sizes that the operations share."""

import contextlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KERNEL_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # a kernel cannot read a subclass by its address


def at_least_float32(x: Tensor) -> Tensor:
    """x in float32, or unchanged in float64."""
    return x if x.dtype == torch.float64 else x.float()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, without its host time where nothing changes."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)


def autocasting(like: Tensor) -> bool:
    kind = like.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a linear layer would multiply x."""
    return torch.get_autocast_dtype(x.device.type) if x.dtype != torch.float64 and autocasting(x) else x.dtype


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager:
    return torch.autocast(like.device.type, enabled=False) if autocasting(like) else contextlib.nullcontext()


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def as_rows(x: Tensor) -> Tensor:
    """x as (rows, last axis) with a last stride of 1: a view wherever one exists."""
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def with_row_stride(x: Tensor | None) -> tuple[Tensor | None, int]:
    """As `as_rows`, with the stride of the rows, for a kernel. A contiguous x is not reshaped, to save host time."""
    if x is None:
        return None, 0
    if x.is_contiguous():
        return x, x.shape[-1]
    x = as_rows(x)
    return x, x.stride(0)


def ceil_div(a: int, b: int) -> int:
    """triton.cdiv, without its microseconds of host time."""
    return -(-a // b)


def ranges(firsts: NDArray[np.int64], counts: NDArray[np.int64], size: int = 0) -> NDArray[np.int64]:
    """Returns range(first, first + count) for each pair, end to end, and then zeros up to `size`."""
    values = (firsts - counts.cumsum() + counts).repeat(counts)
    runs = np.zeros(max(size, len(values)), dtype=np.int64)
    runs[: len(values)] = values + np.arange(len(values))
    return runs


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def most_chunks(items: int, sequences: int, size: int) -> int:
    """How many chunks of `size` the sequences can need, however the items are divided between them."""
    return ceil_div(items, size) + sequences - 1
