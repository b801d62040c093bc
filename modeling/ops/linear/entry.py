"""Projections. A plain Linear may be fused with its neighbours; anything else is called as a module."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, activated_linear, halves
from ..step import is_step


def hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward. accelerate replaces `forward` to offload."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def plain(module: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """Whether reading `weight` and `bias` equals calling it: not wrapped, hooked, quantised, sharded or offloaded."""
    return type(module) is kind and type(module.weight) is nn.Parameter and not hooked(module)


def _fusable(x: Tensor, *linears: nn.Linear) -> bool:
    return is_step(x) and all(plain(m) and m.weight.dtype == x.dtype and m.weight.is_contiguous() for m in linears)


def project(x: Tensor, linear: nn.Linear) -> Tensor:
    return project_all(x, linear)[0]


def project_all(x: Tensor, *linears: nn.Linear) -> tuple[Tensor, ...]:
    """Each linear of x; in a decode step, by one kernel."""
    biases = [m.bias for m in linears if m.bias is not None] if _fusable(x, *linears) else None
    if biases is not None and len(biases) in (0, len(linears)):
        from .step import linear_step

        return linear_step(x, [m.weight for m in linears], biases)
    return tuple(m(x) for m in linears)


def feed_forward(x: Tensor, ups: tuple[nn.Linear, ...], activation: Activation, gated: bool, down: nn.Linear) -> Tensor:
    """down(activation(gate) * up). `ups` holds the gate and up projections, one that does both, or up alone."""
    if activation.name in KERNEL_ACTIVATIONS and _fusable(x, *ups) and all(m.bias is None for m in ups):
        from .step import activated_step

        weights = ups[0].weight.chunk(2) if gated and len(ups) == 1 else [m.weight for m in ups]
        return project(activated_step(x, weights, activation), down)
    wide = project_all(x, *ups)
    gate, up = halves(wide[0], gated) if len(wide) == 1 else wide
    return project_activated(gate, up, activation, down)


def project_activated(gate: Tensor, up: Tensor | None, activation: Activation, linear: nn.Linear) -> Tensor:
    """linear(activation(gate) * up), without keeping the product for the backward pass where that is possible."""
    if torch.is_grad_enabled() and plain(linear):
        return activated_linear(gate, up, activation, linear.weight, linear.bias)
    return project(activate(gate, up, activation), linear)
