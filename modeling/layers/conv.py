"""The short causal convolution in front of every recurrence."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..ops.access import Recurrent
from ..ops.activation.entry import Activation, activate
from ..ops.conv.entry import causal_conv


class CausalConv(nn.Module):
    """A depthwise convolution over time and its activation, with nn.Conv1d's weights."""

    def __init__(
        self, channels: int, width: int, bias: bool, activation: str = "silu", dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.activation = None if activation in ("silu", "swish") else Activation(activation)  # SiLU is built in
        self.weight = nn.Parameter(torch.empty(channels, 1, width, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(channels, dtype=dtype)) if bias else None

    def initialise(self, std: float) -> None:
        bound = self.weight.shape[-1] ** -0.5
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.zeros_(self.bias)

    def forward(self, x: Tensor, state: Recurrent, index: int = 0) -> Tensor:
        """`index` tells the convolutions of one layer apart."""
        y = causal_conv(x, self.weight.squeeze(1), self.bias, state, index, silu=self.activation is None)
        return y if self.activation is None else activate(y, None, self.activation)
