"""RMS and layer norms."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..ops.norm.entry import add_norm, norm


class Norm(nn.Module):
    """An RMS norm with the scale `offset + weight`, or with `center` a LayerNorm, over groups of `group` values."""

    def __init__(
        self,
        size: int,
        eps: float,
        *,
        center: bool = False,
        offset: float = 0.0,
        group: int | None = None,
        gate_first: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.center, self.offset, self.group, self.gate_first = eps, center, offset, group, gate_first
        self.weight = nn.Parameter(torch.empty(size, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(size, dtype=dtype)) if center else None

    def initialise(self, std: float) -> None:
        init.constant_(self.weight, 0.0 if self.offset else 1.0)
        if self.bias is not None:
            init.zeros_(self.bias)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return norm(
            x,
            self.weight,
            self.eps,
            bias=self.bias,
            center=self.center,
            offset=self.offset,
            group=self.group,
            gate=gate,
            gate_first=self.gate_first,
        )


class StreamNorm(Norm):
    """The norm before a block. It also adds the block before's output to the residual stream, in the same pass."""

    def forward(  # type: ignore[override]
        self, residual: Tensor, hidden: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of residual + hidden, and that sum."""
        return add_norm(
            residual, hidden, self.weight, self.eps, bias=self.bias, center=self.center, offset=self.offset, dtype=dtype
        )
