"""The activations of MLPs and experts, gated or plain."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..autograd import Context, once_differentiable
from ..backends import choose, has_cpu_kernels
from ..numerics import at_least_float32, cast, matmul_dtype, needs_grad
from ..recomputed import RecomputedLinear

KERNEL_ACTIVATIONS = ("silu", "relu2", "situ")
NO_ACTIVATION = {"NAME": None, "beta": 0.0, "linear_beta": 0.0}  # in place of `Activation.kernel_arguments`


@dataclass(frozen=True)
class Activation:
    """A name from KERNEL_ACTIVATIONS or transformers' ACT2FN. The betas are situ's caps on x and on up."""

    name: str
    beta: float = 1.0
    linear_beta: float | None = None
    function: Callable[[Tensor], Tensor] | None = field(init=False, repr=False, compare=False, default=None)

    def __post_init__(self) -> None:
        if self.name in KERNEL_ACTIVATIONS:
            return
        from transformers.activations import ACT2FN

        if self.name not in ACT2FN:
            known = ", ".join(sorted({*KERNEL_ACTIVATIONS, *ACT2FN}))
            raise ValueError(f"The activation {self.name!r} is unknown. Use one of {known}.")
        function = ACT2FN[self.name]
        if list(function.parameters()):
            raise ValueError(f"The activation {self.name!r} has weights, which these models lack. Use one without.")
        object.__setattr__(self, "function", function)

    @property
    def kernel_arguments(self) -> dict[str, str | float]:
        return {"NAME": self.name, "beta": float(self.beta), "linear_beta": float(self.linear_beta or 0.0)}


def activate(x: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """act(x) * up, or act(x) without `up`."""
    if not _has_kernel(x, up, activation):
        if has_cpu_kernels(x, up) and activation.name in KERNEL_ACTIVATIONS and x.numel() > 0:
            from .cpu import activate_on_cpu

            return activate_on_cpu(x, up, activation.kernel_arguments)
        return activate_reference(x, up, activation)
    if needs_grad(x, up):
        return _Activate.apply(x, up, activation)
    from .kernels import activate_forward

    return activate_forward(x, up, activation.kernel_arguments)


def activated_linear(
    x: Tensor, up: Tensor | None, activation: Activation, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """F.linear(activate(x, up), weight, bias), which keeps the activation or its inputs for backward, but not both."""
    dtype = matmul_dtype(x)
    weight, bias = cast(weight, dtype), None if bias is None else cast(bias, dtype)
    if not needs_grad(x, up, weight) or torch.compiler.is_compiling() or _keeps_output(x, up, activation):
        return F.linear(activate(x, up, activation).to(dtype), weight, bias)

    def again(grad: Tensor, wanted: bool, x: Tensor, up: Tensor | None) -> tuple[Tensor | None, ...]:
        dx, dup, h = activate_gradients(grad, x, up, activation, with_output=wanted)
        return h, None, dx, dup

    with torch.no_grad():
        h = activate(x, up, activation)
    return RecomputedLinear.apply(again, weight, bias, h, x, up)


def halves(h: Tensor, gated: bool) -> tuple[Tensor, Tensor | None]:
    """The x and up of a product with stacked gate and up weights."""
    if not gated:
        return h, None
    gate, up = h.chunk(2, dim=-1)
    return gate, up


def activate_reference(x: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    dtype = x.dtype if up is None else torch.promote_types(x.dtype, up.dtype)
    if activation.name == "situ":
        x = at_least_float32(x)
        h = activation.beta * torch.tanh(x / activation.beta) * x.sigmoid()
        if up is not None and activation.linear_beta:
            up = activation.linear_beta * torch.tanh(at_least_float32(up) / activation.linear_beta)
    elif activation.name == "relu2":
        h = x.relu()
        h = h * h
    else:
        h = F.silu(x) if activation.function is None else activation.function(x)
    return (h if up is None else h * up).to(dtype)


def activate_gradients(
    grad: Tensor, x: Tensor, up: Tensor | None, activation: Activation, *, with_output: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x and up, and with `with_output` the activation itself."""
    if _has_kernel(x, up, activation):
        from .kernels import activate_backward

        return activate_backward(grad, x, up, activation.kernel_arguments, with_output)
    with torch.enable_grad():
        inputs = [t.detach().requires_grad_() for t in (x, up) if t is not None]
        h = activate_reference(inputs[0], None if up is None else inputs[1], activation)
    grads = torch.autograd.grad(h, inputs, grad.to(h.dtype))
    return grads[0], None if up is None else grads[1], h.detach() if with_output else None


def _has_kernel(x: Tensor, up: Tensor | None, activation: Activation) -> bool:
    if up is not None and up.shape != x.shape:
        raise ValueError(f"The two inputs of a gated activation differ: {tuple(x.shape)} and {tuple(up.shape)}.")
    return choose("activation", x, triton=activation.name in KERNEL_ACTIVATIONS and x.numel() > 0) == "triton"


def _keeps_output(x: Tensor, up: Tensor | None, activation: Activation) -> bool:
    """relu2's slope follows from its output, which the next product keeps anyway. In float16 that would underflow."""
    fits = activation.name == "relu2" and up is None and x.dtype == matmul_dtype(x) != torch.float16
    return fits and _has_kernel(x, up, activation)


class _Context(Context, Protocol):
    arguments: dict[str, str | float]


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
        h, ctx.arguments = activate(x, up, activation), activation.kernel_arguments
        if _keeps_output(x, up, activation):
            x, ctx.arguments["NAME"] = h, "relu2 of output"
        ctx.save_for_backward(x, up)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        from .kernels import activate_backward

        x, up = ctx.saved_tensors
        return activate_backward(grad, x, up, ctx.arguments, with_output=False)
