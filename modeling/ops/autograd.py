"""What our autograd Functions share."""

from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from .backends import sums_in_float32

_Arguments = ParamSpec("_Arguments")
_Gradients = TypeVar("_Gradients")


class Context(Protocol):
    """A Function that keeps values of its own on `ctx` declares them in a protocol that extends this one."""

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        """A None that was saved in place of a tensor comes back as None."""

    @property
    def needs_input_grad(self) -> tuple[bool, ...]: ...

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def once_differentiable(backward: Callable[_Arguments, _Gradients]) -> Callable[_Arguments, _Gradients]:
    """torch's decorator, skipped in a backward pass that builds no graph, where it only costs host time."""
    guarded: Callable[_Arguments, _Gradients] = torch.autograd.function.once_differentiable(backward)  # type: ignore[arg-type, assignment]

    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Gradients:
        return (guarded if torch.is_grad_enabled() else backward)(*args, **kwargs)

    return run


def weight_gradient(a: Tensor, b: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """scale * a.T @ b for a weight of `dtype`. Autograd casts it to that, unless the product can write it directly."""
    shape = a.shape[1], b.shape[1]
    if dtype == torch.float32 and a.dtype.itemsize == 2 and sums_in_float32(a.device):
        out = a.new_empty(*shape, dtype=dtype)
        return torch.addmm(out, a.t(), b, out_dtype=dtype, beta=0, alpha=scale, out=out)
    return a.new_empty(*shape).addmm_(a.t(), b, beta=0, alpha=scale)
