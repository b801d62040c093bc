"""The products of many rounded rows with an FP8 weight, on the FP8 tensor cores."""

import torch
from torch import Tensor

from ...compat.torch_ops import scaled_product
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div
from ..precompiler import PRECOMPILER
from .grid import GemmConfig
from .rounding import Rounded
from .split_k import tiled_config
from .tiled import fitted, tiled_dot
from .weight import Weight

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

CONFIGS = [GemmConfig(32, 64, 256, 4, 3), GemmConfig(64, 64, 256, 4, 3), GemmConfig(128, 128, 128, 8, 4)]
TORCH_FROM = 129  # rows
_BAND = tl.constexpr(8)  # blocks of rows whose programs run together, and so share the weights through the cache


@triton.jit(do_not_specialize=["rows"])
def _float8_gemm(
    X: tl.tensor, SCALES: tl.tensor, T: tl.tuple, OUT: tl.tensor, rows: int, N: tl.constexpr, LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    in_a_band: tl.constexpr = _BAND * ((N + BLOCK_N - 1) // BLOCK_N)
    top, place = tl.program_id(0) // in_a_band * _BAND, tl.program_id(0) % in_a_band
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - top, _BAND)
    row, first = (top + place % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), place // height * BLOCK_N
    pdl_wait(OVERLAP)
    y = tiled_dot(X + row * LAYOUT[1], row < rows, T, first, N, 0, LAYOUT[1], LAYOUT, 1, BLOCK_N, BLOCK_K)
    y *= tl.load(SCALES + row, row < rows, 0.0)[None, :]
    output = first + tl.arange(0, BLOCK_N)[:, None]
    tl.store(OUT + row[None, :] * N + output, y, (row < rows)[None, :] & (output < N))


def float8_gemm(x: Rounded, weight: Weight) -> Tensor:
    """Returns x @ weight.T + bias. torch's product is faster for many rows, but lacks block scales and float16."""
    codes, shape = x.codes.view(-1, weight.K), (*x.codes.shape[:-1], weight.N)
    by_row = weight.group == weight.K and weight.format.block[0] == 1
    fits = by_row and x.dtype == torch.bfloat16 and weight.N % 16 == weight.data.data_ptr() % 16 == 0
    if fits and len(codes) >= TORCH_FROM and codes.is_cuda and PRECOMPILER.get() is None:
        scales = weight.scales[0].view(1, -1).expand(1, weight.N).to(torch.float32).contiguous()
        y = scaled_product(codes, weight.data.T, x.scales, scales, x.dtype).view(shape)
    else:
        y = codes.new_empty(shape, dtype=x.dtype)
        for config in CONFIGS if PRECOMPILER.get() else [tiled_config(len(codes), CONFIGS)]:
            config = fitted(config, codes, weight)
            grid = ceil_div(len(codes), config.BLOCK_M) * ceil_div(weight.N, config.BLOCK_N)
            launch(
                _float8_gemm, (grid,), codes, x.scales, weight.arguments, y, len(codes), weight.N, weight.layout,
                **config._asdict(), overlap=True,
            )  # fmt: skip
    return y if weight.bias is None else y.add_(weight.bias)
