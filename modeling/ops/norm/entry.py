"""RMS norm and LayerNorm, with groups, a gate or a residual sum."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import choose, has_cpu_kernels
from ..linear.rounding import NORMS_ROUND, Rounded, attach, may_round, rounded
from ..numerics import at_least_float32, power_of_two

_WIDEST_KERNEL_GROUP = 16384  # a group must fit into one block's registers


def norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    bias: Tensor | None = None,
    center: bool = False,
    offset: float = 0.0,
    group: int | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Norms each `group` values of the last axis in float32, times (offset + weight), plus bias, cast to `dtype`.

    `center` subtracts the mean first. With `gate_first`, x * silu(gate) is normed; otherwise a gate multiplies the
    result by sigmoid(gate).
    """
    group, dtype = group or x.shape[-1], dtype or x.dtype
    _check(x, gate, weight, group)
    if _has_cpu_kernel(x, gate, weight, bias):
        from .cpu import norm_on_cpu

        return norm_on_cpu(x, None, gate, weight, bias, eps, center, offset, group, gate_first, dtype)[0]
    if _has_kernel(x, group):
        from .kernels import NormSettings, norm_triton

        return norm_triton(x, None, gate, weight, bias, NormSettings(eps, center, offset, group, gate_first, dtype))[0]
    h = at_least_float32(x)
    if gate is not None and gate_first:
        h = h * F.silu(at_least_float32(gate))
    h = h.unflatten(-1, (x.shape[-1] // group, group))
    if center:
        h = h - h.mean(-1, keepdim=True)
    h = (h * torch.rsqrt((h * h).mean(-1, keepdim=True) + eps)).flatten(-2)
    h = h * (at_least_float32(weight) + offset if offset else weight)
    if bias is not None:
        h = h + bias
    if gate is not None and not gate_first:
        h = h * at_least_float32(gate).sigmoid()
    return h.to(dtype)


def add_norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    bias: Tensor | None = None,
    center: bool = False,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """(norm(total), total), where total is x + addend rounded to x's dtype."""
    width = x.shape[-1]
    _check(x, addend, weight, width)
    if _has_cpu_kernel(x, addend, weight, bias):
        from .cpu import norm_on_cpu

        return norm_on_cpu(x, addend, None, weight, bias, eps, center, offset, width, False, dtype or x.dtype)
    if _has_kernel(x, width):
        from .kernels import NormSettings, norm_rounding, norm_triton

        settings = NormSettings(eps, center, offset, width, False, dtype or x.dtype)
        if not (NORMS_ROUND.get() and may_round(x, settings.dtype)):
            return norm_triton(x, addend, None, weight, bias, settings)
        y = x.new_empty(*x.shape, dtype=settings.dtype)
        narrow, total = norm_rounding(x, addend, None, weight, bias, settings, y)
        attach(y, narrow)
        return y, total
    if addend is not None:
        x = (x + addend).to(x.dtype)
    return norm(x, weight, eps, bias=bias, center=center, offset=offset, dtype=dtype), x


def gated_norm_rounded(x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int | None) -> Rounded:
    """Returns the RMS norm with `gate_first` in FP8. One kernel does both if a block holds all of a token's groups."""
    group = group or x.shape[-1]
    if not _has_kernel(x, power_of_two(x.shape[-1] // group) * power_of_two(group)):
        return rounded(norm(x, weight, eps, group=group, gate=gate, gate_first=True))
    from .kernels import NormSettings, norm_rounding

    settings = NormSettings(eps, False, 0.0, group, True, x.dtype)
    return norm_rounding(x, None, gate, weight.contiguous(), None, settings, None)[0]


def gated_norm_gradients(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Recomputes the RMS norm with `gate_first`, and returns it with the gradients of x, gate and weight."""
    group = group or x.shape[-1]
    if _has_kernel(x, group):
        from .kernels import NormSettings, norm_backward

        y, settings = x.new_empty(*x.shape), NormSettings(eps, False, 0.0, group, True, x.dtype)
        return y, *norm_backward(grad, x, gate, weight, None, settings, True, y=y)[:3]
    x, gate, weight = (t.detach().requires_grad_() for t in (x, gate, weight))
    with torch.enable_grad():
        y = norm(x, weight, eps, group=group, gate=gate, gate_first=True)
    dx, dgate, dweight = torch.autograd.grad(y, (x, gate, weight), grad.to(y.dtype))
    return y.detach(), dx, dgate, dweight


def _has_kernel(x: Tensor, group: int) -> bool:
    return choose("norm", x, triton=group <= _WIDEST_KERNEL_GROUP and x.numel() > 0) == "triton"


def _has_cpu_kernel(x: Tensor, other: Tensor | None, weight: Tensor, bias: Tensor | None) -> bool:
    if not (has_cpu_kernels(x, other, weight, bias) and x.numel() > 0 and weight.is_contiguous()):
        return False
    return bias is None or (bias.shape == weight.shape and bias.is_contiguous())


def _check(x: Tensor, other: Tensor | None, weight: Tensor, group: int) -> None:
    if weight.shape != x.shape[-1:] or x.shape[-1] % group:
        raise ValueError(
            f"A norm over {x.shape[-1]} values needs a weight of that size and a group that divides it, "
            f"but the weight is {tuple(weight.shape)} and the group {group}."
        )
    if other is not None and other.shape != x.shape:
        raise ValueError(f"A norm's gate or addend must have x's shape {tuple(x.shape)}, not {tuple(other.shape)}.")
