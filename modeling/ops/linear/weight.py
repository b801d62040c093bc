"""`Weight`, the one description of what a kernel may read of a projection."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends import forced
from ..numerics import KERNEL_FLOATS, PLAIN_TENSORS
from .formats import DENSE, FLOAT8, FLOAT8_BLOCK, Format, stored_shape

_BIASES = (type(None), nn.Parameter)
_ROUNDING = ("e4m3", "e4m3_rows", "e4m3_blocks")
_MAX_WEIGHTS = 2**31  # the kernels index a matrix in 32 bits


class Lora(NamedTuple):
    """An adapter, which adds scale * B @ A @ dropout(x). `dropout` is a probability, and is 0 outside training."""

    A: "Weight"
    B: "Weight"
    scale: float
    dropout: float


class Weight(NamedTuple):
    """A matrix of N outputs and K inputs, or a stack of such matrices. It refers to a module's own tensors.

    data: the values of a dense matrix, or the codes of a quantised one.
    scales: the format's other tensors, in the order of `Format.parts`. `group` columns share a scale.
    experts: the number of matrices in a stack, or 0. The factors of a stack's adapter are stacks too.
    table: returns a stack's pointer table, which has a row of addresses for each expert. Of `data` and `scales`, only
        the dtype and device then count. In a stack without a table, they have a leading axis of experts.
    rounds: its checkpoint declares FP8 activations, and the FP8 tensor cores can take it (see rounding.py).
    """

    format: Format
    data: Tensor
    scales: tuple[Tensor, ...]
    N: int
    K: int
    group: int
    bias: Tensor | None = None
    lora: Lora | None = None
    experts: int = 0
    table: Callable[[], Tensor] | None = None
    rounds: bool = False

    @property
    def readable(self) -> bool:
        """Whether kernels can read it. The codes that they take together must lie in one row and share a scale."""
        if self.format.block_bytes and (not self.data.is_cpu or forced() == "triton"):
            return False  # no Triton kernel reads GGUF's types
        together, tensors = self.format.together, (self.data, *self.scales)
        if self.N * self.K >= _MAX_WEIGHTS or self.K % together or self.group % together:
            return False
        if (self.format is DENSE and self.data.dtype not in KERNEL_FLOATS) or type(self.bias) not in _BIASES:
            return False
        return all(type(tensor) in PLAIN_TENSORS and tensor.is_contiguous() for tensor in tensors)

    @property
    def layout(self) -> tuple[str, int, int, int]:
        """The kernels' constant LAYOUT."""
        return self.format.kernel, self.K, self.group, self.format.shuffled

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """The kernels' tuple T. It views e4m3 as bytes, because Triton refuses a pointer to e4m3 before sm_89."""
        return tuple([t.view(torch.uint8) if t.dtype == FLOAT8 else t for t in (self.data, *self.scales)])

    @property
    def kind(self) -> Hashable:
        """Weights of one kind can share a launch."""
        lora = self.lora and (self.lora.A.N, self.lora.A.data.dtype, self.lora.B.data.dtype)
        dtypes = [None if t is None else t.dtype for t in (self.data, self.bias, *self.scales)]
        return self.layout, lora, self.rounds, *dtypes

    def named_tensors(self) -> dict[str, Tensor]:
        """Returns the data and the scales under their names in a checkpoint."""
        return dict(zip([name for name in self.format.parts if name], (self.data, *self.scales), strict=True))


def dense_weight(data: Tensor, bias: Tensor | None = None) -> Weight:
    N, K = data.shape
    return Weight(DENSE, data, (), N, K, K, bias)


def dense_stack(data: Tensor, lora: Lora | None = None) -> Weight:
    experts, N, K = data.shape
    return Weight(DENSE, data, (), N, K, K, None, lora, experts)


def quantised_weight(
    format: Format, codes: Tensor, *scales: Tensor, bias: Tensor | None = None, lora: Lora | None = None,
    rounds: bool = False,
) -> Weight:  # fmt: skip
    """Takes the tensors that the format has, in the order of `Format.parts`."""
    rows, columns = stored_shape(format, codes.shape)
    N, K, group = (columns, rows, format.block[0]) if format.transposed else (rows, columns, format.block[1])
    group = (group or N * K // scales[0].numel()) if format.blocks else K
    rounds = rounds and K % 16 == 0 and (group == K or group % FLOAT8_BLOCK[1] == 0) and format.kernel in _ROUNDING
    return Weight(format, codes, scales, N, K, group, bias, lora, rounds=rounds)


def graph_key(weight: Weight) -> Hashable:
    """Returns all that a CUDA graph over the weight depends on. A graph follows changes in place by itself."""
    lora, tensors = weight.lora, (weight.data, weight.bias, weight.table and weight.table(), *weight.scales)
    places = [None if t is None else (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
    return (
        weight.layout,
        weight.rounds,
        *places,
        lora and (graph_key(lora.A), graph_key(lora.B), lora.scale, lora.dropout),
    )
