"""Sums the shares of the weights' gradients that a kernel's programs leave."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .launch import launch, pdl_wait
from .numerics import ceil_div

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

TILE = {"ROWS": 64, "COLUMNS": 32, "num_warps": 4}


@triton.jit(do_not_specialize=["rows"])
def _sum_shares(
    SHARES: tl.tensor, OUT: tl.tensor, rows: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(OVERLAP)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(0, rows, ROWS, num_stages=4):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total += tl.load(SHARES + row * width + column[None, :], (row < rows) & (column < width)[None, :], 0.0)
    tl.store(OUT + column, tl.sum(total, 0), column < width)


def summed_shares(shares: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """The weights' flat gradients from float32 (programs, values), in which the weights lie end to end.

    torch's sum and cast take three times as long at these sizes.
    """
    (rows, width), dtypes = shares.shape, {weight.dtype for weight in weights}
    total = shares.new_empty(width, dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32)  # or autograd casts each
    launch(_sum_shares, (ceil_div(width, TILE["COLUMNS"]),), shares, total, rows, width, **TILE, overlap=True)
    return total.split_with_sizes([weight.numel() for weight in weights]) if len(weights) > 1 else (total,)
