"""torch's private operators. The public way to pick an attention kernel changes flags that all threads share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Operator(NamedTuple):
    """mutates: it changes an argument. needs_values: its result is a number, or has a shape that depends on values."""

    name: str
    is_view: bool
    mutates: bool
    needs_values: bool


class OperatorMode(TorchDispatchMode):
    """Within it, `handle` gets each of torch's operators with its call, and returns the result."""

    def __init__(self, handle: Callable[[Operator, partial], object]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(
        self, func: torch._ops.OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping | None = None
    ) -> object:
        needs_values = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        name = func.overloadpacket.__name__
        operator = Operator(name, func.is_view or name == "_unsafe_view", func._schema.is_mutable, needs_values)
        return self.handle(operator, partial(func, *args, **(kwargs or {})))


def assert_on_device(condition: Tensor, message: str) -> None:
    """Checks a one-element tensor without waiting for the device."""
    torch._assert_async(condition, message)


def is_transforming() -> bool:
    """Whether the call is traced, or runs under torch.func or in an autograd function's forward."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def scaled_product(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies e4m3 matrices with a scale for each row of `a` and column of `b`. Older torch has no public form."""
    return torch._scaled_mm(a, b, a_scales, b_scales, out_dtype=dtype, use_fast_accum=True)


def cudnn_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, *, causal: bool, log_sums: bool
) -> tuple[Tensor, Tensor]:
    """Attends on (rows, heads, time, size). The second result needs `log_sums`, and so does a backward pass."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, log_sums, 0.0, causal, scale=scale)[:2]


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
