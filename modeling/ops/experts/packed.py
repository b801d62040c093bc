"""Products of rows that are sorted by expert with a `Stack`, whose weights are read as they are stored."""

from collections.abc import Sequence

from torch import Tensor

from ..activation.entry import NO_ACTIVATION, Activation
from ..activation.kernels import activated
from ..launch import await_inputs, launch, let_next_start
from ..linear.product import multiply, reordered
from ..linear.whole import stacked_matrix
from ..numerics import power_of_two
from .grouped import find_tile, launches
from .sides import Stack

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error


@triton.jit
def _stack_product(
    X: tl.tensor, TOKENS: tl.tensor, LIKE: tl.tuple, TABLES: tl.tuple, OUT: tl.tensor, ENDS: tl.tensor, experts: int,
    beta: float, linear_beta: float, x_stride: int, outputs: tl.constexpr, LAYOUT: tl.constexpr, NAME: tl.constexpr,
    RUN: tl.constexpr, EXPERTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    expert, start, end, block = find_tile(ENDS, experts, outputs, EXPERTS, M, N)
    if expert < experts:
        row, first = start + tl.arange(0, M), block * N
        real = row < end
        x_rows = X + (row if TOKENS is None else tl.load(TOKENS + row, real, 0).to(tl.int64)) * x_stride
        T = stacked_matrix(LIKE, TABLES[0], expert)
        y = multiply(x_rows, real, T, first, outputs, 0, LAYOUT[1], LAYOUT, RUN, N, K)
        up = y
        if len(TABLES) == 2:
            T = stacked_matrix(LIKE, TABLES[1], expert)
            up = multiply(x_rows, real, T, first, outputs, 0, LAYOUT[1], LAYOUT, RUN, N, K)
        if NAME is not None:
            y = activated(y, up, NAME, len(TABLES) == 2, beta, linear_beta)
        output = first + tl.arange(0, N)[:, None]
        tl.store(OUT + row[None, :] * outputs + output, y, real[None, :] & (output < outputs))


def stack_product(
    x: Tensor, stacks: Sequence[Stack], ends: Tensor, tokens: Tensor | None = None, activation: Activation | None = None
) -> Tensor:
    """Each row of a contiguous x, or of x[tokens], times its expert's matrix transposed.

    With an activation there may be two stacks of one kind, a gate and an up projection.
    """
    like, rows, experts = stacks[0].first, len(x if tokens is None else tokens), len(ends)
    out, tables = x.new_empty(rows, like.outputs), tuple(stack.table() for stack in stacks)
    for tile, grid in launches(x, rows, experts, like.outputs):
        tile = tile._replace(K=min(tile.K, max(16, power_of_two(like.depth))))
        in_order, run = reordered(x, like, tile.K)
        launch(
            _stack_product, grid, in_order, tokens, like.arguments, tables, out, ends, experts,
            **(NO_ACTIVATION if activation is None else activation.kernel_arguments), x_stride=in_order.stride(0),
            outputs=like.outputs, LAYOUT=like.layout, RUN=run, EXPERTS=power_of_two(experts), **tile._asdict(),
            overlap=True,
        )  # fmt: skip
    return out
