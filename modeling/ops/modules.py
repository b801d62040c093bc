"""What a kernel may read of a norm or an embedding. linear/resolve.py does the same for projections."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from ..compat.torch_modules import hooked


class NormModule(Protocol):
    """An RMS norm. In-place kernels read its weight, since the runner uses them only while no norm is wrapped."""

    weight: nn.Parameter
    eps: float

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Tensor: ...


class DifferenceModule(Protocol):
    """Takes (rows, time, heads, size) to the normed differences of neighbouring heads."""

    lambda_init: float

    @property
    def subln(self) -> NormModule: ...

    @property
    def lambdas(self) -> Sequence[Tensor]: ...

    def __call__(self, heads: Tensor) -> Tensor: ...


def plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a norm's or an embedding's `weight` may be read: it is not wrapped, hooked, sharded or offloaded."""
    return type(module) is kind and type(module.weight) is nn.Parameter and not hooked(module)
