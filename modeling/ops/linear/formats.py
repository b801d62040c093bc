"""The 8-bit and 4-bit formats in which checkpoints store a weight."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FLOAT8 = torch.float8_e4m3fn
FLOAT4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the top bit is the sign
FLOAT8_BLOCK = (128, 128)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word holds each of its 8 columns


@dataclass(frozen=True)
class Format:
    """A matrix is (values(codes) - values(zeros)) * blocks * scale. Those four fields name its tensors, if it has them.

    kernel: its name in unpack.py.
    block: the rows and columns that share one of `blocks` and of `zeros`. 0 is any number that divides the matrix.
    block_type: None allows every float type of at least 16 bits.
    transposed: the stored matrix is (inputs, outputs).
    """

    name: str
    kernel: str
    codes: str
    code_type: torch.dtype
    per_code: int
    values: Callable[[Tensor], Tensor]
    blocks: str | None = None
    block: tuple[int, int] = (1, 1)
    block_type: torch.dtype | None = None
    scale: str | None = None
    zeros: str | None = None
    transposed: bool = False

    @property
    def parts(self) -> tuple[str | None, ...]:
        """In the order of `Quantised`'s fields."""
        return self.codes, self.blocks, self.scale, self.zeros


class Quantised(NamedTuple):
    form: Format
    codes: Tensor
    blocks: Tensor | None = None
    scale: Tensor | None = None
    zeros: Tensor | None = None


@functools.cache
def _float4_pairs(device: torch.device) -> Tensor:
    values = [*FLOAT4_MAGNITUDES, *(-value for value in FLOAT4_MAGNITUDES)]
    pairs = [(values[byte % 16], values[byte // 16]) for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device)


@functools.cache
def _awq_shifts(device: torch.device) -> Tensor:
    return 4 * torch.tensor(_AWQ_NIBBLES, dtype=torch.int32, device=device)


def _float8(codes: Tensor) -> Tensor:
    return codes.float()


def _float4(codes: Tensor) -> Tensor:
    """Each byte holds two, the low nibble first."""
    return F.embedding(codes.int(), _float4_pairs(codes.device)).flatten(1)


def _awq(codes: Tensor) -> Tensor:
    return (codes[..., None] >> _awq_shifts(codes.device) & 15).flatten(1).float()


FP8 = Format("FP8", "e4m3", "weight", FLOAT8, 1, _float8, scale="weight_scale")
NVFP4 = Format("NVFP4", "nvfp4", "weight", torch.uint8, 2, _float4, "weight_scale", (1, 16), FLOAT8, "weight_scale_2")
MXFP4 = Format("MXFP4", "mxfp4", "weight_packed", torch.uint8, 2, _float4, "weight_scale", (1, 32), torch.uint8)
FORMATS = (
    FP8,
    NVFP4,
    MXFP4,
    Format("FP8 by channel", "e4m3_rows", "weight", FLOAT8, 1, _float8, "weight_scale", (1, 0)),
    # `weight_scale_inv` multiplies the codes too, despite its name.
    Format("FP8 in blocks", "e4m3_blocks", "weight", FLOAT8, 1, _float8, "weight_scale_inv", FLOAT8_BLOCK),
    Format("AWQ", "awq", "qweight", torch.int32, 8, _awq, "scales", (0, 1), zeros="qzeros", transposed=True),
)
