"""What a kernel may read of a module. A module that does not resolve to a `Weight` is called instead."""

from typing import NamedTuple, Protocol

from torch import Tensor, nn

from ..compat.torch_modules import hooked, linear_parameters


class Weight(NamedTuple):
    data: Tensor
    bias: Tensor | None


class NormModule(Protocol):
    """An RMS norm. In-place kernels read its weight, since the runner uses them only while no norm is wrapped."""

    weight: nn.Parameter
    eps: float

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Tensor: ...


def plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a norm's or an embedding's `weight` may be read: it is not wrapped, hooked, sharded or offloaded."""
    return type(module) is kind and type(module.weight) is nn.Parameter and not hooked(module)


def resolve(linear: nn.Module) -> Weight | None:
    return Weight(*found) if (found := linear_parameters(linear)) else None
