"""Projections. For a few rows without gradients, kernels read the modules' weights, several in one launch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..activation.entry import KERNEL_ACTIVATIONS, Activation, activate, activated_linear, halves
from ..backends import has_cpu_kernels, has_triton_steps
from ..numerics import autocasting
from .factors import Factors
from .formats import DENSE
from .lora import call_projections
from .resolve import resolve_dense, resolve_weight
from .rounding import Rounded, may_round, rounded, rounds
from .weight import Weight, dense_weight

MAX_DENSE_ROWS = 64  # beyond this the products are no longer bound by memory, and cuBLAS takes them
MAX_QUANTISED_ROWS = 256  # beyond this it is faster to dequantise a matrix once than for every block of rows
MAX_SPLIT_ROWS, UNSPLIT_FROM = 128, 8000  # the second in outputs


class MixedLinear(nn.Module):
    """Stands in for a LoRA layer in the passes in which each token names its adapter (see mixed.py)."""

    def __init__(self, base: nn.Module, factors: Factors) -> None:
        super().__init__()
        self.base, self.factors, self.training = base, factors, base.training

    def forward(self, x: Tensor) -> Tensor:
        return _project_mixed(x, (self,))[0]


def _project_mixed(
    x: Tensor, linears: Sequence[nn.Module], activation: Activation | None = None, gated: bool = False
) -> tuple[Tensor, ...]:
    from .mixed import add_adapters

    bases, factors = zip(*[(m.base, m.factors) if isinstance(m, MixedLinear) else (m, None) for m in linears])
    return add_adapters(x, factors, project_all(x, *bases), activation, gated)


def _has_few_rows(x: Tensor) -> bool:
    return type(x) is Tensor and has_triton_steps(x) and 0 < x.numel() <= MAX_QUANTISED_ROWS * x.shape[-1]


def multiply_on_cpu(x: Tensor, weight: Weight) -> Tensor | None:
    """Returns x @ weight.T + bias from the CPU's product, or None where that does not serve the call."""
    if not has_cpu_kernels(x):
        return None
    from .cpu import can_multiply, cpu_product

    return cpu_product(x, weight) if can_multiply(weight, x.dtype, x.numel() // weight.K) else None


def _splits_k(rows: int, weight: Weight) -> bool:
    """Whether a product of rounded rows has so few tiles that it has to split K to occupy the GPU."""
    return rows <= MAX_SPLIT_ROWS and weight.N < UNSPLIT_FROM


def multiply_rounded(x: Rounded, weight: Weight) -> Tensor:
    """Returns x @ weight.T + bias for a readable weight that `rounds`, and has no adapter."""
    from .float8 import float8_gemm
    from .split_k import split_k_gemm

    return split_k_gemm(x, [weight]) if _splits_k(len(x.scales), weight) else float8_gemm(x, weight)


def rounding_weight(x: Tensor, linear: nn.Linear) -> Weight | None:
    """Returns the weight if it needs an input such as x only in FP8, so that no wide one has to be written."""
    weight = None if type(linear) is nn.Linear or not may_round(x) else resolve_weight(linear)
    return weight if weight and weight.lora is None and rounds(x, weight) else None


def _project_on_cpu(x: Tensor, linear: nn.Linear) -> Tensor:
    weight = resolve_weight(linear)
    if weight is None or (y := multiply_on_cpu(x, weight)) is None:
        return call_projections(x, (linear,))[0]
    if (lora := weight.lora) is None:
        return y
    return y.add_(F.linear(F.linear(x.to(lora.A.data.dtype), lora.A.data), lora.B.data), alpha=lora.scale)


def _step_weights(x: Tensor, linears: tuple[nn.Linear, ...]) -> list[Weight] | None:
    """Returns the weights if all modules are plain, and step.py can multiply x by them in one launch."""
    K = x.shape[-1]
    found = map(resolve_dense, linears) if x.numel() <= MAX_DENSE_ROWS * K else ()
    weights = [w for w in found if w and w.K == K and w.data.dtype == x.dtype and w.data.is_contiguous()]
    return weights if len(weights) == len(linears) and len({w.bias is None for w in weights}) == 1 else None


def _split_k_weight(x: Tensor, linear: nn.Linear) -> Weight | None:
    """Returns the weight if the module is quantised or has an adapter, and split_k.py can multiply x by it."""
    weight = None if type(linear) is nn.Linear else resolve_weight(linear)
    if weight is None or x.shape[-1] != weight.K or weight.data.device != x.device:
        return None
    if weight.lora is None and rounds(x, weight) and not _splits_k(x.numel() // weight.K, weight):
        return None
    fits_dense = x.numel() <= MAX_DENSE_ROWS * weight.K and weight.data.dtype == x.dtype
    return weight if weight.format is not DENSE or (fits_dense and weight.readable) else None


def _of_one_kind(found: list[Weight | None]) -> list[Weight] | None:
    weights = list(filter(None, found))
    return weights if len(weights) == len(found) and (len(found) == 1 or len({w.kind for w in weights}) == 1) else None


def project(x: Tensor, linear: nn.Linear) -> Tensor:
    return project_all(x, linear)[0]


def project_all(x: Tensor, *linears: nn.Linear) -> tuple[Tensor, ...]:
    """Returns each module's output for x."""
    for linear in linears:
        if type(linear) is MixedLinear:
            return _project_mixed(x, linears)
    if has_cpu_kernels(x) and not autocasting(x):
        return tuple([_project_on_cpu(x, linear) for linear in linears])
    if not _has_few_rows(x):
        return call_projections(x, linears)
    if weights := _step_weights(x, linears):
        from .step import linear_step

        return linear_step(x, weights)
    found = [_split_k_weight(x, linear) for linear in linears]
    if weights := _of_one_kind(found):
        from .split_k import split_k_gemm

        return split_k_gemm(x, weights).split([weight.N for weight in weights], dim=-1)
    return tuple(project(x, linear) for linear in linears) if any(found) else call_projections(x, linears)


def feed_forward(x: Tensor, ups: tuple[nn.Linear, ...], activation: Activation, gated: bool, down: nn.Linear) -> Tensor:
    """down(activation(gate) * up). `ups` holds the gate and up projections, one that does both, or up alone."""
    if type(ups[0]) is MixedLinear and type(ups[-1]) is MixedLinear and activation.name in KERNEL_ACTIVATIONS:
        return project(_project_mixed(x, ups, activation, gated)[0], down)
    few = _has_few_rows(x)
    if few and activation.name in KERNEL_ACTIVATIONS:
        if (weights := _step_weights(x, ups)) and weights[0].bias is None:
            from .step import activated_step

            weights = list(map(dense_weight, weights[0].data.chunk(2))) if gated and len(ups) == 1 else weights
            return project(activated_step(x, weights, activation), down)
        if weights := _of_one_kind([_split_k_weight(x, up) for up in ups]):
            from .split_k import split_k_gemm

            return project(split_k_gemm(x, weights, activation, gated), down)
    wide = project_all(x, *ups)
    gate, up = halves(wide[0], gated) if len(wide) == 1 else wide
    return project_activated(gate, up, activation, down)


def project_activated(gate: Tensor, up: Tensor | None, activation: Activation, linear: nn.Linear) -> Tensor:
    """linear(activation(gate) * up), without keeping the product for the backward pass where that is possible."""
    if torch.is_grad_enabled() and (weight := resolve_dense(linear)):
        return activated_linear(gate, up, activation, weight.data, weight.bias)
    if activation.name in KERNEL_ACTIVATIONS and (weight := rounding_weight(gate, linear)):
        return multiply_rounded(rounded(gate, up, activation), weight)
    return project(activate(gate, up, activation), linear)
