"""What kernels may read of a projection that is quantised or has an adapter. Any other module is called instead."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...compat.bitsandbytes import four_bit_tensors
from ...compat.peft_layers import Lora, is_adapter_layer, plain_lora, plain_loras
from ...compat.torch_modules import all_plain, hooked, parameter_of_each
from .formats import FLOAT8, Quantised, shape_of

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ORDINARY = (Tensor, nn.Parameter)
_TRAITS = attrgetter("__class__", "dtype", "shape", "device")
_MAX_WEIGHTS = 2**31  # the kernels index a matrix in 32 bits


class Matrix(NamedTuple):
    """(outputs, depth) weights as they are stored. `group` columns share a scale. unpack.py lists the formats."""

    format: str
    tensors: tuple[Tensor, ...]
    N: int
    K: int
    group: int

    @property
    def shuffled(self) -> int:
        """The columns whose codes share a word, where `read_tile` yields those out of order. Else 1."""
        return 1 if self.format in ("dense", "table", "awq") else 4 if self.format.startswith("e4m3") else 8

    @property
    def layout(self) -> tuple[str, int, int, int]:
        return self.format, self.K, self.group, self.shuffled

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


class Projections(NamedTuple):
    """Projections like `first`. For each tensor of its matrix, and for its A and B, a list holds that tensor of all."""

    first: Projection
    tensors: list[list[Tensor]]
    factors: list[list[Tensor]]


def dense_matrix(weight: Tensor) -> Matrix:
    N, K = weight.shape
    return Matrix("dense", (weight,), N, K, K)


def quantised_matrix(weight: Quantised) -> Matrix | None:
    """None where the kernels cannot read it."""
    form, blocks = weight.form, weight.blocks
    N, K = shape_of(weight)
    group = K if blocks is None else form.block[0 if form.transposed else 1] or K * N // blocks.numel()
    tensors = tuple(tensor for tensor in weight[1:] if tensor is not None)
    return _if_readable(Matrix(form.kernel, tensors, N, K, group))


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
        return quantised_matrix(stored(module))
    if isinstance(module, nn.Linear) and (found := four_bit_tensors([module])) is not None:
        tensors = tuple(each[0] for each in found[0])
        return _if_readable(Matrix("table", tensors, module.out_features, module.in_features, found[1]))
    return None


def resolve_alike(modules: Sequence[nn.Module]) -> Projections | None:
    """None unless the modules resolve, have no bias, and differ from one another only in their tensors' values.

    A training step asks this of thousands of experts. So only the first is resolved, and the others are compared with
    it, one attribute of all modules at a time.
    """
    if (first := resolve_projection(modules[0])) is None:
        return None
    try:
        if (found := plain_loras(modules)) is None:
            return None
        bases, factors = found
        if not all_plain(bases) or set(parameter_of_each(bases, "bias")) != {None}:
            return None
        tensors = _tensors_of_each(bases)
    except KeyError:  # a module lacks a child or a parameter that the first has
        return None
    return Projections(first, tensors, factors) if tensors and all(map(_are_alike, tensors + factors)) else None


def _tensors_of_each(modules: Sequence[nn.Module]) -> list[list[Tensor]] | None:
    """The modules are of one class, which `_matrix_of` accepts."""
    if type(modules[0]) is nn.Linear:
        return [parameter_of_each(modules, "weight")]
    if hasattr(type(modules[0]), "stored"):
        forms = list(map(attrgetter("form"), modules))
        alike = forms.count(forms[0]) == len(forms)
        return [parameter_of_each(modules, name) for name in forms[0].parts if name] if alike else None
    found = four_bit_tensors(modules)
    return None if found is None else found[0]


def _are_alike(tensors: list[Tensor]) -> bool:
    return len(set(map(_TRAITS, tensors))) == 1 and all(map(Tensor.is_contiguous, tensors))


def _if_readable(matrix: Matrix) -> Matrix | None:
    """The codes that kernels take at a time must lie in one row, and share their scale."""
    together = {"dense": 1, "awq": 2, "table": 8}.get(matrix.format, matrix.shuffled)
    fits = matrix.N * matrix.K < _MAX_WEIGHTS and matrix.K % together == matrix.group % together == 0
    return matrix if fits and all(type(t) in _ORDINARY and t.is_contiguous() for t in matrix.tensors) else None
