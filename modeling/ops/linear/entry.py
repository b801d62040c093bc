"""Projections. Those that kernels can read may be fused with their neighbours; any other is called as a module."""

import torch
from torch import Tensor, nn

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, activated_linear, halves
from ..backends import has_step_kernels
from ..weights import Weight, resolve
from .lora import call_projections
from .matrix import Projection, resolve_projection

MAX_DENSE_ROWS = 64  # beyond this the products are no longer bound by memory, and cuBLAS takes them
MAX_QUANTISED_ROWS = 256  # beyond this it is faster to dequantise a matrix once than for every block of rows


def _step_weights(x: Tensor, linears: tuple[nn.Linear, ...]) -> list[Weight] | None:
    """The weights, if the step kernels can take x and all of them."""
    if not (type(x) is Tensor and has_step_kernels(x) and 0 < x.numel() <= MAX_DENSE_ROWS * x.shape[-1]):
        return None
    weights = [w for w in map(resolve, linears) if w is not None and w.data.dtype == x.dtype and w.data.is_contiguous()]
    return weights if len(weights) == len(linears) and len({w.bias is None for w in weights}) == 1 else None


def _split_projection(x: Tensor, linear: nn.Linear) -> Projection | None:
    """The projection, if it is quantised or adapted and the kernels of split_k.py can take it and x."""
    if type(linear) is nn.Linear or not (type(x) is Tensor and has_step_kernels(x)):
        return None
    found = resolve_projection(linear) if 0 < x.numel() <= MAX_QUANTISED_ROWS * x.shape[-1] else None
    if found is None or (found.lora and found.lora.dropout) or x.shape[-1] != found.matrix.K:
        return None
    matrix = found.matrix
    if matrix.format == "dense" and (x.numel() > MAX_DENSE_ROWS * x.shape[-1] or matrix.tensors[0].dtype != x.dtype):
        return None
    return found if matrix.tensors[0].device == x.device else None


def _of_one_kind(projections: list[Projection | None]) -> list[Projection] | None:
    found = list(filter(None, projections))
    return found if len(found) == len(projections) and len({projection.kind for projection in found}) == 1 else None


def project(x: Tensor, linear: nn.Linear) -> Tensor:
    return project_all(x, linear)[0]


def project_all(x: Tensor, *linears: nn.Linear) -> tuple[Tensor, ...]:
    """Each linear of x; for a few tokens, by one kernel."""
    if weights := _step_weights(x, linears):
        from .step import linear_step

        return linear_step(x, weights)
    projections = [_split_projection(x, linear) for linear in linears]
    if not any(projections):
        return call_projections(x, linears)
    if alike := _of_one_kind(projections):
        from .split_k import split_k_gemm

        return split_k_gemm(x, alike).split([projection.matrix.N for projection in alike], dim=-1)
    return tuple(project(x, linear) for linear in linears)


def feed_forward(x: Tensor, ups: tuple[nn.Linear, ...], activation: Activation, gated: bool, down: nn.Linear) -> Tensor:
    """down(activation(gate) * up). `ups` holds the gate and up projections, one that does both, or up alone."""
    weights = _step_weights(x, ups) if activation.name in KERNEL_ACTIVATIONS else None
    if weights and weights[0].bias is None:
        from .step import activated_step

        matrices = weights[0].data.chunk(2) if gated and len(ups) == 1 else [weight.data for weight in weights]
        return project(activated_step(x, matrices, activation), down)
    if activation.name in KERNEL_ACTIVATIONS and (alike := _of_one_kind([_split_projection(x, up) for up in ups])):
        from .split_k import split_k_gemm

        return project(split_k_gemm(x, alike, activation, gated), down)
    wide = project_all(x, *ups)
    gate, up = halves(wide[0], gated) if len(wide) == 1 else wide
    return project_activated(gate, up, activation, down)


def project_activated(gate: Tensor, up: Tensor | None, activation: Activation, linear: nn.Linear) -> Tensor:
    """linear(activation(gate) * up), without keeping the product for the backward pass where that is possible."""
    if torch.is_grad_enabled() and (weight := resolve(linear)):
        return activated_linear(gate, up, activation, *weight)
    return project(activate(gate, up, activation), linear)
