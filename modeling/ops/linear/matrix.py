"""What kernels may read of a projection that is quantised or has an adapter. Any other module is called instead."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...compat.bitsandbytes import four_bit_tensors
from ...compat.peft_layers import Lora, is_adapter_layer, plain_lora
from ...compat.torch_modules import hooked
from .formats import FLOAT8, Quantised, shape_of

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ORDINARY = (Tensor, nn.Parameter)
_MOST_WEIGHTS = 2**31  # the kernels index a matrix in 32 bits


class Matrix(NamedTuple):
    """(outputs, depth) weights as they are stored. `group` columns share a scale. unpack.py lists the formats."""

    format: str
    tensors: tuple[Tensor, ...]
    outputs: int
    depth: int
    group: int

    @property
    def shuffled(self) -> int:
        """The columns whose codes share a word, where `read_tile` yields those out of order. Else 1."""
        return 1 if self.format in ("dense", "table", "awq") else 4 if self.format.startswith("e4m3") else 8

    @property
    def layout(self) -> tuple[str, int, int, int]:
        return self.format, self.depth, self.group, self.shuffled

    @property
    def kind(self) -> tuple[object, ...]:
        """Matrices of one kind can share a launch."""
        return *self.layout, *(tensor.dtype for tensor in self.tensors)

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """Before sm_89, Triton refuses a pointer to e4m3."""
        return tuple(tensor.view(torch.uint8) if tensor.dtype == FLOAT8 else tensor for tensor in self.tensors)


class Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None
    lora: Lora | None

    @property
    def kind(self) -> tuple[object, ...]:
        lora = self.lora and (len(self.lora.A), self.lora.A.dtype, self.lora.B.dtype)
        return self.matrix.kind, None if self.bias is None else self.bias.dtype, lora


def dense_matrix(weight: Tensor) -> Matrix:
    outputs, depth = weight.shape
    return Matrix("dense", (weight,), outputs, depth, depth)


def packed_matrix(weight: Quantised) -> Matrix | None:
    """None where the kernels cannot read it."""
    form, blocks = weight.form, weight.blocks
    outputs, depth = shape_of(weight)
    group = depth if blocks is None else form.block[0 if form.transposed else 1] or depth * outputs // blocks.numel()
    tensors = tuple(tensor for tensor in weight[1:] if tensor is not None)
    return _if_readable(Matrix(form.kernel, tensors, outputs, depth, group))


def resolve_projection(module: nn.Module) -> Projection | None:
    lora = None
    if is_adapter_layer(module):
        if (found := plain_lora(module)) is None:
            return None
        module, lora = found
    matrix = None if hooked(module) else _matrix_of(module)
    if matrix is None or not (module.bias is None or type(module.bias) is nn.Parameter):
        return None
    return Projection(matrix, module.bias, lora)


def _matrix_of(module: nn.Module) -> Matrix | None:
    if type(module) is nn.Linear:
        weight = module.weight
        ordinary = type(weight) is nn.Parameter and weight.dtype in _FLOATS
        return _if_readable(dense_matrix(weight)) if ordinary else None
    if stored := getattr(type(module), "stored", None):  # our quantised layer
        return packed_matrix(stored(module))
    if isinstance(module, nn.Linear) and (found := four_bit_tensors(module)) is not None:
        return _if_readable(Matrix("table", found[0], module.out_features, module.in_features, found[1]))
    return None


def _if_readable(matrix: Matrix) -> Matrix | None:
    """The codes that kernels take at a time must lie in one row, and share their scale."""
    together = 1 if matrix.format == "dense" else max(2, matrix.shuffled)
    fits = matrix.outputs * matrix.depth < _MOST_WEIGHTS and matrix.depth % together == matrix.group % together == 0
    return matrix if fits and all(type(t) in _ORDINARY and t.is_contiguous() for t in matrix.tensors) else None
