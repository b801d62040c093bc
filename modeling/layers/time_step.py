"""Time steps and decay rates: their starting values, and their dtype."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import initialization as init

from ..compat.loader import was_loaded


def float32(*shape: int) -> nn.Parameter:
    """A parameter that stays float32 in a half-precision model, since its rounding compounds over every token."""
    return nn.Parameter(torch.empty(shape, dtype=torch.float32))


class KeepsFloat32(nn.Module):
    """`model.to(dtype)` moves the tensors and children that `in_float32` names, but never narrows them below float32.

    So a model that was cast has the dtypes of one that was loaded in that dtype.
    """

    in_float32: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KeepsFloat32":
        members = (getattr(self, name) for name in self.in_float32)
        tensors = [t for each in members for t in (each.parameters() if isinstance(each, nn.Module) else [each])]
        kept = [each for tensor in tensors if tensor is not None for each in (tensor, tensor.grad)]

        def not_narrowing(tensor: Tensor) -> Tensor:
            if tensor.itemsize >= 4 and any(tensor is each for each in kept):
                probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
                if probe.itemsize < 4:
                    return tensor.to(probe.device, torch.float32)
            return fn(tensor)

        return super()._apply(not_narrowing, recurse)


def like_parameter(values: Tensor, parameter: Tensor) -> Tensor:
    """`values` sharded as the parameter is, or whole in every process if they are to be broadcast against it."""
    if not isinstance(parameter, DTensor):
        return values
    placements = parameter.placements if values.shape == parameter.shape else None
    return distribute_tensor(values.contiguous(), parameter.device_mesh, placements)


def initialise_as(parameter: Tensor, values: Tensor) -> None:
    """Sets a parameter, sharded or not, to the whole `values`, unless it was loaded."""
    if not was_loaded(parameter):
        init.copy_(parameter, like_parameter(values, parameter))


def draw_time_steps(bias: Tensor, low: float = 1e-3, high: float = 0.1, floor: float = 1e-4) -> None:
    """Sets `bias` so that softplus(bias) is log-uniform in [low, high]."""
    dt = torch.empty(bias.shape, dtype=torch.float32, device=bias.device).uniform_(math.log(low), math.log(high))
    dt = dt.exp().clamp(min=floor)
    initialise_as(bias, dt + torch.log(-torch.expm1(-dt)))


def count_decay_rates(A_log: Tensor) -> None:
    """Sets the decay rates exp(A_log) to 1, 2, 3, ... along the last axis."""
    rates = torch.arange(1, A_log.shape[-1] + 1, dtype=torch.float32, device=A_log.device)
    initialise_as(A_log, rates.log().expand(A_log.shape))


def initialise_time_step_projection(linear: nn.Linear) -> None:
    bound = linear.in_features**-0.5
    init.uniform_(linear.weight, -bound, bound)
    draw_time_steps(linear.bias)
