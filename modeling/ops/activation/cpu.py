"""The activations on a CPU, without gradients."""

import torch
from torch import Tensor

from ..numerics import with_row_stride
from ..simd.functions import maximum, sigmoid, silu, tanh
from ..simd.launch import launch
from ..simd.loops import loop, shared_spans
from ..simd.memory import Pointer
from ..simd.values import LANES, Value


def _activate(
    x: Pointer, x_stride: Value, up: Pointer | None, up_stride: Value, y: Pointer, rows: Value, width: Value, *,
    ragged: bool, NAME: str, beta: float, linear_beta: float,
) -> None:  # fmt: skip
    for row in loop(0, rows):
        for at in shared_spans(width, ragged):
            h, factor = (x + row * x_stride)[at], None if up is None else (up + row * up_stride)[at]
            if NAME == "situ":
                h = tanh(h / beta) * beta * sigmoid(h)
                factor = tanh(factor / linear_beta) * linear_beta if factor is not None and linear_beta else factor
            else:
                h = silu(h) if NAME == "silu" else maximum(h, 0.0) * maximum(h, 0.0)
            (y + row * width)[at] = h if factor is None else h * factor


def activate_on_cpu(x: Tensor, up: Tensor | None, settings: dict[str, str | float]) -> Tensor:
    y, width = x.new_empty(x.shape, dtype=x.dtype if up is None else torch.result_type(x, up)), x.shape[-1]
    launch(
        _activate, y.numel(), *with_row_stride(x), *with_row_stride(up), y, y.numel() // width, width,
        ragged=width % LANES > 0, **settings,
    )  # fmt: skip
    return y
