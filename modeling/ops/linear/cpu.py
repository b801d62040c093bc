"""Multiplies by a `Weight` on a CPU. Beside whole-number codes, wide inputs in half precision are rounded to 8 bits."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import with_row_stride
from ..simd.compiler import target
from ..simd.launch import launch
from ..simd.values import LANES
from .cpu_kernels import ROUNDED_WORDS, prepare_inputs, product, unpack_rows
from .cpu_unpack import CODECS, UNIT, Codec
from .formats import DENSE
from .weight import Weight

_MAX_DENSE_ROWS = 8  # with more rows for each matrix, torch's product is faster, if this CPU has one for the dtype
# Inputs this narrow are those of the time steps and decays, whose errors compound, and whose products are cheap.
WIDEST_UNROUNDED = 256
_SCALINGS = {"e4m3": "times", "nvfp4": "times", "nvfp4_divided": "over", "e4m3_rows": "rows"}


class Routes(NamedTuple):
    """order[starts[e] : starts[e + 1]] are the output rows of expert e. Output row i reads input row i // top_k."""

    starts: Tensor
    order: Tensor
    top_k: int


def _codec(weight: Weight) -> Codec | None:
    return CODECS.get(weight.data.dtype if weight.format is DENSE else weight.format.kernel)


def can_multiply(weight: Weight, dtype: torch.dtype, rows: int) -> bool:
    """Whether `cpu_product` reads this weight, and is the faster choice for this many rows of each matrix."""
    codec, data = _codec(weight), weight.data
    if codec is None or weight.K % codec.columns or weight.N < LANES or not (data.is_cpu and weight.readable):
        return False
    if weight.format is DENSE:
        return data.dtype == dtype and (rows <= _MAX_DENSE_ROWS or not _torch_is_fast(data.dtype))
    return weight.format.kernel != "int4" or weight.group % UNIT == 0


@functools.cache
def _torch_is_fast(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and any(map(target().has, ("avx512bf16", "amx-bf16", "bf16")))


def cpu_product(x: Tensor, weight: Weight, routes: Routes | None = None) -> Tensor:
    """Returns x @ weight.T + bias, without any adapter. With `routes` it is (len(order), N)."""
    codec, N, K, kernel = _codec(weight), weight.N, weight.K, weight.format.kernel
    assert codec is not None
    if x.shape[-1] != K:
        raise RuntimeError(f"An input of shape {tuple(x.shape)} cannot multiply a weight of {N} x {K}.")
    rows, rounded = x.numel() // K, codec.zero is not None and x.dtype != torch.float32 and K > WIDEST_UNROUNDED
    inputs = x.new_empty(rows, K // UNIT * ROUNDED_WORDS, dtype=torch.int32) if rounded else None
    inputs = x.new_empty(rows, K, dtype=torch.float32) if inputs is None else inputs
    launch(prepare_inputs, rows * K, *with_row_stride(x), inputs, rows, K // UNIT, codec=codec)
    out = x.new_empty((*x.shape[:-1], N) if routes is None else (len(routes.order), N))
    starts, order, top_k = routes or (None, None, 1)
    grouped = bool(weight.format.blocks) and kernel != "e4m3_rows"
    launch(
        product, out.numel() * K // 8, inputs, out, rows, N, K, -(-K // weight.group), weight.bias, starts, order,
        weight.experts or 1, top_k, weight.table and weight.table(), weight.data, *weight.scales,
        codec=codec, group=weight.group if grouped else 0, scaling=_SCALINGS.get(kernel, ""),
    )  # fmt: skip
    return out


def cpu_embedding(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    """Looks up rows of a weight in one of GGUF's types."""
    rows, out = F.embedding(ids, weight.data).contiguous(), ids.new_empty(*ids.shape, weight.K, dtype=dtype)
    launch(unpack_rows, out.numel(), rows, ids.numel(), weight.K, out, codec=CODECS[weight.format.kernel])
    return out
