"""The time step, B and C that a selective recurrence derives from one projection of its input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .linear.entry import MixedLinear, multiply_on_cpu, project
from .linear.resolve import resolve_dense
from .norm.parts import norm_parts
from .numerics import autocasting


class Selection(NamedTuple):
    """The inputs of dt, B and C. A step kernel applies the norms and `dt_proj` itself; other forms call `evaluate`.

    projected: (rows, time, sum(sizes)), in three parts: r, B and C, or with `rank_last` B, C and r.
    norms: the weights of the parts' RMS norms, or none. If `modules` are given, they are called instead.
    dt_proj: takes the normed r to the time step before its softplus.
    """

    projected: Tensor
    sizes: tuple[int, int, int]
    dt_proj: nn.Linear
    norms: Sequence[Tensor] = ()
    eps: float = 0.0
    rank_last: bool = False
    modules: Sequence[Callable[[Tensor], Tensor]] = ()

    def ordered(self, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Reorders three parts from their order in `projected` to r, B and C."""
        return (*parts[2:], *parts[:2]) if self.rank_last else tuple(parts)

    def evaluate(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Returns dt, its bias, B and C. The bias stays apart, since a sum in half precision would lose digits."""
        parts: Sequence[Tensor]
        if self.modules:
            parts = [module(part) for module, part in zip(self.modules, self.projected.split(self.sizes, dim=-1))]
        elif self.norms:
            parts = norm_parts(self.projected, self.norms, self.eps)
        else:
            parts = self.projected.split_with_sizes(self.sizes, -1)
        r, B, C = self.ordered(parts)
        if isinstance(self.dt_proj, MixedLinear) and (base := resolve_dense(self.dt_proj.base)):
            from .linear.mixed import add_adapters

            return add_adapters(r, [self.dt_proj.factors], [F.linear(r, base.data)])[0], base.bias, B, C
        weight = resolve_dense(self.dt_proj)
        if weight is None:
            return project(r, self.dt_proj), None, B, C
        dt = None if autocasting(r) else multiply_on_cpu(r, weight._replace(bias=None))
        return F.linear(r, weight.data) if dt is None else dt, weight.bias, B, C
