"""The causal convolution over drafts. It keeps their inputs, of which a commit makes the slot's history."""

from torch import Tensor

from ..access import Slots
from ..access_triton import CONV_AT, address, load_float, record
from ..conv.kernels import conv_parameters
from ..conv.step import STEP_BLOCK, convolved
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error


@triton.jit(do_not_specialize=["width", "index"])
def _conv_drafts(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, table: tl.tensor, pending: tl.tensor, records: tl.tensor,
    y: tl.tensor, x_token: tl.int64, width: int, index: int, CHANNELS: tl.constexpr, RUN: tl.constexpr,
    RUN_STRIDE: tl.constexpr, PAST: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token, the t-th of its sequence in this pass."""
    pdl_launch(OVERLAP)
    t, c = tl.program_id(0) % width, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, token, count, past = record(records, tl.program_id(0))
    live = (c < CHANNELS) & (count > 0)
    history = address(table, CONV_AT + index, x.dtype.element_ty) + slot * PAST * CHANNELS + c
    taps, offset = conv_parameters(weight, bias, c, live, PAST)
    stored: tl.tuple = ()
    for k in tl.static_range(PAST):
        stored += (load_float(history + (t + k) * CHANNELS, live & (past > 0) & (t + k < PAST)),)
    kept = address(pending, CONV_AT + index, x.dtype.element_ty) + token * CHANNELS + c
    x += token * x_token + (c if RUN == CHANNELS else c // RUN * RUN_STRIDE + c % RUN)
    pdl_wait(OVERLAP)
    window: tl.tuple = ()
    for k in tl.static_range(PAST):
        window += (stored[k] + load_float(x + (k - PAST) * x_token, live & (t + k >= PAST)),)
    window += (load_float(x, live),)
    tl.store(y + token * CHANNELS + c, convolved(window, taps, offset, SILU), live)
    tl.store(kept, window[PAST], live)


def conv_drafts(x: Tensor, weight: Tensor, bias: Tensor | None, slots: Slots, index: int, silu: bool) -> Tensor:
    assert slots.drafts is not None
    tokens, (channels, taps), (pending, width) = x.shape[1], weight.shape, slots.drafts
    y = x.new_empty(1, tokens, channels)
    launch(
        _conv_drafts, (tokens, ceil_div(channels, STEP_BLOCK)), x, weight, bias, slots.table, pending,
        slots.decodes, y, x.stride(1), width, index, CHANNELS=channels, RUN=x.shape[-1], RUN_STRIDE=x.stride(2),
        PAST=taps - 1, SILU=silu, BLOCK=STEP_BLOCK, overlap=True,
    )  # fmt: skip
    return y
