"""Describes all the LoRA adapters of one projection to the kernels of mixed.py."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..numerics import KERNEL_FLOATS
from .weight import Lora


class Factors(NamedTuple):
    """The kernels read the adapters' own tensors, so they follow a change in place.

    table: a row for each adapter, with the addresses of A and B, the rank, and the bits of the scale.
    rank, rank_unit: the largest rank, and a divisor of all of them, by which B is read in vectors.
    like: an empty tensor of the factors' dtype. held: the tensors behind the addresses.
    experts: 1, or the size of a stack. A is then (experts * rank, K), and B (N, rank * experts), as PEFT keeps them.
    """

    table: Tensor
    rank: int
    rank_unit: int
    like: Tensor
    held: list[Tensor]
    experts: int


def can_mix(lora: Lora) -> bool:
    A, B = lora.A.data, lora.B.data
    indexed = not (A.data_ptr() % 16 or B.data_ptr() % 16) and max(A.numel(), B.numel()) < 2**31
    return indexed and not lora.dropout and A.dtype == B.dtype and A.dtype in KERNEL_FLOATS


def tabulate(loras: Sequence[Lora | None], experts: int = 1) -> Factors:
    """At least one of a projection's adapters is not None, and all share a dtype and a device."""
    rows = [[0] * 4 if lora is None else _row(lora, experts) for lora in loras]
    held = [factor.data.detach() for lora in loras if lora for factor in (lora.A, lora.B)]
    table, ranks = torch.tensor(rows, device=held[0].device), [row[2] for row in rows]
    return Factors(table, max(ranks), math.gcd(8, *ranks), held[0].new_empty(0), held, experts)


def _row(lora: Lora, experts: int) -> list[int]:
    bits = int(np.float32(lora.scale).view(np.int32))
    return [lora.A.data.data_ptr(), lora.B.data.data_ptr(), lora.A.N // experts, bits]
