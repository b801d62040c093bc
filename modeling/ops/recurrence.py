"""What the conv and the recurrences share: precision, shape checks, time steps and memory layout."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .autograd import Context
from .segments import Segments

# exp of anything lower is lost beside float32 rounding, and would lead to denormals, which are slow on a CPU.
LOG_DECAY_FLOOR = -40.0
MAX_ELEMENTS = 2**31 - 1  # the kernel packages' offsets have 32 bits


def wide_dtype(x: Tensor) -> torch.dtype:
    """The dtype of the arithmetic: float32, or float64 for float64 inputs."""
    return torch.promote_types(x.dtype, torch.float32)


def check_shapes(operation: str, segments: Segments, x: Tensor, **expected: tuple[Tensor | None, tuple]) -> None:
    """Kernels index by x's sizes, so any other shape would be read out of bounds."""
    if x.shape[:2] != (segments.rows, segments.time) or x.shape[1] == 0:
        raise ValueError(
            f"{operation}: the input has shape {tuple(x.shape)}, but needs at least one token and the "
            f"{segments.rows} rows of {segments.time} tokens that the segments describe."
        )
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{operation}: {name} has shape {tuple(tensor.shape)}, "
                f"but an input of shape {tuple(x.shape)} needs {tuple(shape)}."
            )


def time_steps(
    dt: Tensor, bias: Tensor | None, segments: Segments, dtype: torch.dtype, limit: tuple[float, float] | None = None
) -> Tensor:
    """softplus(dt + bias), clamped, and 0 at padding, where a step must leave the state alone."""
    dt = F.softplus(dt.to(dtype) if bias is None else dt.to(dtype) + bias.to(dtype), threshold=40)
    if limit is not None:
        dt = dt.clamp(*limit)
    real = segments.real
    return dt if real is None else torch.where(real[..., None], dt, 0)


def skip_and_gate(y: Tensor, x: Tensor, D: Tensor, z: Tensor | None) -> Tensor:
    """(y + D x) silu(z), contiguous and in x's dtype."""
    y = torch.addcmul(y, x, D.to(y.dtype))
    return (y if z is None else y * F.silu(z.to(y.dtype))).to(x.dtype).contiguous()


def fresh(state: Tensor) -> Tensor:
    """A copy that keeps no larger buffer alive."""
    return state.clone(memory_format=torch.contiguous_format)


class _Context(Context, Protocol):
    arrange: Callable[[Tensor], Tensor]


class GradientLayout(torch.autograd.Function):
    """Passes a package's output on, and has `arrange` put its gradient into a layout that the package can read."""

    @staticmethod
    def forward(ctx: _Context, y: Tensor, arrange: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.arrange = arrange
        return y.view_as(y)

    @staticmethod
    def backward(ctx: _Context, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.arrange(dy), None
