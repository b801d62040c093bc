"""The formats in which a weight is stored."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat.gguf import gguf_package

FLOAT8 = torch.float8_e4m3fn
FLOAT4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the top bit is the sign
FLOAT8_BLOCK = (128, 128)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word holds each of its 8 columns
_ONES = 0x11111111  # a one in every nibble


@dataclass(frozen=True)
class Format:
    """A matrix is (values(codes) - zero_values(zeros)) * blocks * scale. Those four name its tensors, if it has them.

    kernel: the format's name in unpack.py.
    block: the rows and columns that share one of `blocks` and of `zeros`. 0 is any number that divides the matrix.
    block_type: None allows every float type of at least 16 bits.
    transposed: the stored matrix is (inputs, outputs).
    code_axis: the axis of the stored matrix along which a code holds `per_code` values. `zeros` pack the outputs.
    divides: the matrix is divided by `scale`.
    together: the columns whose codes unpack.py takes at a time.
    shuffled: the columns whose codes share a word, if unpack.py yields those out of order, and otherwise 1.
    block_bytes: only GGUF's types have it. Each block is then this many bytes of the codes, its scales included.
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
    zero_values: Callable[[Tensor], Tensor] | None = None
    code_axis: int = 1
    divides: bool = False
    together: int = 8
    shuffled: int = 8
    block_bytes: int = 0

    @property
    def parts(self) -> tuple[str | None, ...]:
        """The tensors' names. A `Weight` holds those that are not None, in this order."""
        return self.codes, self.blocks, self.scale, self.zeros


def stored_shape(form: Format, codes: tuple[int, ...]) -> tuple[int, int]:
    """Returns the rows and columns that codes of this shape hold, before any transposition."""
    rows, columns = codes
    if form.block_bytes:
        return rows, columns // form.block_bytes * form.block[1]
    return (rows, columns * form.per_code) if form.code_axis else (rows * form.per_code, columns)


@functools.cache
def _float4_pairs(device: torch.device) -> Tensor:
    values = [*FLOAT4_MAGNITUDES, *(-value for value in FLOAT4_MAGNITUDES)]
    pairs = [(values[byte % 16], values[byte // 16]) for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device)


@functools.cache
def _shifts(nibbles: tuple[int, ...], device: torch.device) -> Tensor:
    return 4 * torch.tensor(nibbles, dtype=torch.int32, device=device)


def _float(codes: Tensor) -> Tensor:
    return codes.float()


def _float4(codes: Tensor) -> Tensor:
    """Each byte holds two values, the low nibble first."""
    return F.embedding(codes.int(), _float4_pairs(codes.device)).flatten(1)


def _along_rows(words: Tensor, nibbles: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Each word holds eight neighbouring values of a row."""
    return (words[..., None] >> _shifts(nibbles, words.device) & 15).flatten(1).float()


def _along_columns(words: Tensor) -> Tensor:
    """Each word holds eight neighbouring values of a column, the lowest nibble first."""
    return (words[:, None] >> _shifts(tuple(range(8)), words.device)[:, None] & 15).flatten(0, 1).float()


def _awq(words: Tensor) -> Tensor:
    return _along_rows(words, _AWQ_NIBBLES)


def _int4(words: Tensor) -> Tensor:
    return _along_rows(words).sub_(8)


def _int4_zeros(words: Tensor) -> Tensor:
    return _along_columns(words).sub_(8)


def _gptq_zeros(words: Tensor) -> Tensor:
    """GPTQModel subtracts the ones from the whole word, so a zero point of 0 has borrowed from its neighbour."""
    return _along_rows(words + _ONES)


@torch.compiler.disable
def gguf_values(kind: str, codes: Tensor) -> Tensor:
    """Unpacks rows of one of GGUF's types, such as "Q4_K"."""
    gguf = gguf_package()
    values = gguf.dequantize(codes.detach().cpu().contiguous().numpy(), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(values).to(codes.device)


def _gguf(kind: str, weights: int, size: int) -> Format:
    values = functools.partial(gguf_values, kind)
    return Format(kind, kind.lower(), "weight", torch.uint8, 0, values, block=(1, weights), block_bytes=size)


DENSE = Format("dense", "dense", "weight", torch.float32, 1, _float, together=1, shuffled=1)  # in any float type
# Only kernels read this one. `four_bit_tensors` lists its scales, and bitsandbytes computes everything else.
BITSANDBYTES = replace(DENSE, name="bitsandbytes", kernel="codebook", code_type=torch.uint8, per_code=2, together=8)
_FP8 = Format("FP8", "e4m3", "weight", FLOAT8, 1, _float, together=4, shuffled=4)
FP8 = replace(_FP8, scale="weight_scale")
FP8_BY_CHANNEL = replace(_FP8, name="FP8 by channel", kernel="e4m3_rows", blocks="weight_scale", block=(1, 0))
# `weight_scale_inv` multiplies the codes too, despite its name.
FP8_IN_BLOCKS = replace(_FP8, name="FP8 in blocks", kernel="e4m3_blocks", blocks="weight_scale_inv", block=FLOAT8_BLOCK)
MXFP8 = replace(_FP8, name="MXFP8", kernel="mxfp8", blocks="weight_scale", block=(1, 32), block_type=torch.uint8)
NVFP4 = Format("NVFP4", "nvfp4", "weight", torch.uint8, 2, _float4, "weight_scale", (1, 16), FLOAT8, "weight_scale_2")
MXFP4 = Format("MXFP4", "mxfp4", "weight_packed", torch.uint8, 2, _float4, "weight_scale", (1, 32), torch.uint8)
INT4 = Format("INT4", "int4", "weight_packed", torch.int32, 8, _int4, "weight_scale", (1, 0))
INT4_WITH_ZEROS = replace(INT4, name="INT4 with zero points", zeros="weight_zero_point", zero_values=_int4_zeros)
COMPRESSED_FP8_IN_BLOCKS = replace(FP8_IN_BLOCKS, name="compressed-tensors FP8 in blocks", blocks="weight_scale")
COMPRESSED_NVFP4 = replace(
    NVFP4,
    name="compressed-tensors NVFP4",
    kernel="nvfp4_divided",
    codes="weight_packed",
    scale="weight_global_scale",
    divides=True,
)
GPTQ = Format(
    "GPTQ", "gptq", "qweight", torch.int32, 8, _along_columns, "scales", (0, 1), zeros="qzeros", transposed=True,
    zero_values=_gptq_zeros, code_axis=0,
)  # fmt: skip
AWQ = replace(GPTQ, name="AWQ", kernel="awq", values=_awq, zero_values=_awq, code_axis=1, together=2, shuffled=1)
GPTQ_V2 = replace(GPTQ, name="GPTQ v2", kernel="gptq_v2", zero_values=_along_rows)
# A checkpoint's tensors tell these formats apart. The other formats need its `quantization_config`.
SELF_EVIDENT = (FP8, NVFP4, MXFP4, FP8_BY_CHANNEL, FP8_IN_BLOCKS, MXFP8, AWQ)
FORMATS = (*SELF_EVIDENT, COMPRESSED_FP8_IN_BLOCKS, COMPRESSED_NVFP4, INT4, INT4_WITH_ZEROS, GPTQ, GPTQ_V2)
# These stay packed on a CPU. Each has the weights and the bytes of a block.
_GGUF_BLOCKS = {
    "Q4_0": (32, 18), "Q5_0": (32, 22), "Q5_1": (32, 24), "Q8_0": (32, 34), "IQ4_NL": (32, 18),
    "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210),
}  # fmt: skip
GGUF_FORMATS = {kind: _gguf(kind, *sizes) for kind, sizes in _GGUF_BLOCKS.items()}
