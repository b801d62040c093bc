"""Experts that are quantised, separate or adapted, as kernels take them: one projection of all experts at a time."""

import math
import weakref
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...compat.peft_layers import Lora
from ..activation.entry import Activation
from ..backends import choose
from ..linear.matrix import Matrix, dense_matrix, resolve_alike
from ..numerics import matmul_dtype, needs_grad, without_autocast
from ..transfer import upload

Tables = dict[tuple[int, str], tuple[list[int], Tensor]]
# A graph reads a table, so it lives for as long as its experts do and their addresses hold.
_TABLES: weakref.WeakKeyDictionary[nn.Module, Tables] = weakref.WeakKeyDictionary()


class Stack(NamedTuple):
    """`size` matrices like `first`, which stay where they are. Kernels find them by a table of their addresses."""

    first: Matrix
    size: int
    table: Callable[[], Tensor]


def _stack(first: Matrix, tensors: list[list[Tensor]], tables: Tables, key: tuple[int, str]) -> Stack:
    """`tensors` has a list for each of the first's, as in `Projections`."""

    def table() -> Tensor:
        addresses = list(map(Tensor.data_ptr, chain.from_iterable(zip(*tensors))))
        if key not in tables or tables[key][0] != addresses:
            tables[key] = addresses, upload(addresses, tensors[0][0].device).view(-1, len(tensors))
        return tables[key][1]

    # With gradients the addresses are read at each use, since FSDP moves weights between the forward and backward pass.
    return Stack(first, len(tensors[0]), table if torch.is_grad_enabled() else repeat(table()).__next__)


class Side(NamedTuple):
    """One projection of all experts: weights + scale * B @ A. A tensor here is (experts, outputs, inputs)."""

    weights: Stack | Tensor
    factors: tuple[Stack, Stack] | tuple[Tensor, Tensor] | None = None
    scale: float = 0.0
    dropout: float = 0.0


def takes_sides(x: Tensor) -> bool:
    return type(x) is Tensor and x.numel() > 0 and choose("experts", x) == "triton"


def stacked_sides(owner: nn.Module, modules: Sequence[Sequence[nn.Module]]) -> list[Side] | None:
    """From each projection's module in every expert. None unless they are alike, frozen and without a bias."""
    sides, tables = [], _TABLES.setdefault(owner, {})
    for place, linears in enumerate(modules):
        found = resolve_alike(linears)
        if found is None or needs_grad(*found.tensors[0]) or not _is_aligned(found.tensors + found.factors):
            return None
        side = Side(_stack(found.first.matrix, found.tensors, tables, (place, "weights")))
        if lora := found.first.lora:
            As, Bs = found.factors
            factors: tuple[Stack, Stack] | tuple[Tensor, Tensor]
            if needs_grad(*As, *Bs):
                factors = torch.stack(As), torch.stack(Bs)
            else:
                A = _stack(dense_matrix(lora.A), [As], tables, (place, "A"))
                factors = A, _stack(dense_matrix(lora.B), [Bs], tables, (place, "B"))
            side = Side(side.weights, factors, lora.scale, lora.dropout)
        sides.append(side)
    return sides


def _is_aligned(tensors: list[list[Tensor]]) -> bool:
    """Whether all lie on one device, and there as kernels assume of an address from a table."""
    if len({alike[0].device for alike in tensors}) > 1:
        return False
    return tensors[0][0].is_cpu or math.gcd(16, *map(Tensor.data_ptr, chain.from_iterable(tensors))) == 16


def adapted_side(weights: Tensor, lora: Lora | None) -> Side | None:
    """From stacked weights and their entry of `stacked_loras`."""
    if type(weights) is not nn.Parameter:
        return None
    if lora is None:
        return Side(weights)
    A, B = lora.A.unflatten(0, (len(weights), -1)), lora.B.unflatten(1, (-1, len(weights))).permute(2, 0, 1)
    return Side(weights, (A, B), lora.scale, lora.dropout)


def experts_of_sides(
    x: Tensor, chosen: Tensor, weights: Tensor, sides: Sequence[Side], activation: Activation
) -> Tensor:
    """As `experts`, with any leading axes. The last side is the down projection, and a gate comes first."""
    from .composed import composed_experts

    tokens, chosen, weights = (t.flatten(0, -2) for t in (x.to(matmul_dtype(x)), chosen, weights))
    with without_autocast(x):
        y = composed_experts(tokens.contiguous(), chosen, weights.float().contiguous(), sides, activation, x.dtype)
    return y.view(x.shape)
