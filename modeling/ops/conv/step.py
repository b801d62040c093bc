"""The causal convolution in place on the pool. A slot holds its sequence's last inputs, (K - 1, channels)."""

from torch import Tensor

from ..access import Slots
from ..access_triton import CONV_AT, address, find_chunk, is_kept, load_float, record
from ..launch import launch, pdl_launch, pdl_wait
from ..numerics import ceil_div, most_chunks
from .kernels import conv_parameters

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

STEP_BLOCK, PREFILL_BLOCK, SPAN, AHEAD = 256, 128, 32, 16  # channels, channels, tokens, and tokens that load together


@triton.jit(do_not_specialize=["sequences", "index"])
def _conv_in_place(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, table: tl.tensor, records: tl.tensor, y: tl.tensor,
    x_token: tl.int64, sequences: int, index: int, CHANNELS: tl.constexpr, RUN: tl.constexpr, RUN_STRIDE: tl.constexpr,
    PAST: tl.constexpr, SILU: tl.constexpr, SPAN: tl.constexpr, AHEAD: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program walks SPAN tokens. Only a sequence's first span touches the slot, so SPAN is 1 or at least PAST."""
    pdl_launch(OVERLAP)
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if SPAN == 1:
        sequence, first = tl.program_id(0), 0
    else:
        sequence, first = find_chunk(records, sequences, tl.program_id(0), SPAN)
    slot, start, count, past = record(records, sequence)
    live = (c < CHANNELS) & (first < count)
    opens = live & (first == 0)
    history = address(table, CONV_AT + index, x.dtype.element_ty) + slot * PAST * CHANNELS + c
    taps, offset = conv_parameters(weight, bias, c, live, PAST)
    stored: tl.tuple = ()
    for k in tl.static_range(PAST):
        stored += (load_float(history + k * CHANNELS, opens & (past > 0)),)
    kept = is_kept(table)
    x += start * x_token + (c if RUN == CHANNELS else c // RUN * RUN_STRIDE + c % RUN)
    pdl_wait(OVERLAP)

    window = stored
    if SPAN == 1:
        window += (load_float(x, live),)
        tl.store(y + start * CHANNELS + c, convolved(window, taps, offset, SILU), live)
        last = window[1:]
    else:
        window = ()
        last = ()
        for k in tl.static_range(PAST):
            window += (stored[k] + load_float(x + (first - PAST + k) * x_token, live & (first > 0)),)
            older = load_float(history + (count + k) * CHANNELS, opens & (past > 0) & (count + k < PAST))
            last += (older + load_float(x + (count - PAST + k) * x_token, opens & (count + k >= PAST)),)
        for t in range(first, tl.minimum(first + SPAN, count), AHEAD):
            fresh: tl.tuple = ()
            for k in tl.static_range(AHEAD):  # Triton does not pipeline these loads by itself
                fresh += (tl.load(x + (t + k) * x_token, live & (t + k < count), 0.0),)
            for k in tl.static_range(AHEAD):
                inputs = window + (fresh[k].to(tl.float32),)
                out = convolved(inputs, taps, offset, SILU)
                tl.store(y + (start + t + k) * CHANNELS + c, out, live & (t + k < count))
                window = inputs[1:]
    for k in tl.static_range(PAST):
        tl.store(history + k * CHANNELS, last[k], opens & kept)


@triton.jit
def convolved(inputs: tl.tuple, taps: tl.tuple, offset: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    for k in tl.static_range(len(taps)):
        offset += taps[k] * inputs[k]
    return offset * tl.sigmoid(offset) if SILU else offset


def conv_in_place(x: Tensor, weight: Tensor, bias: Tensor | None, slots: Slots, index: int, silu: bool) -> Tensor:
    tokens, (channels, width) = x.shape[1], weight.shape
    y = x.new_empty(1, tokens, channels)
    prefills = slots.prefills, SPAN * ceil_div(width, SPAN), PREFILL_BLOCK, 1
    for records, span, block, warps in (prefills, (slots.decodes, 1, STEP_BLOCK, 4)):
        if records is not None:
            spans = len(records) if span == 1 else most_chunks(tokens, len(records), span)
            launch(
                _conv_in_place, (spans, ceil_div(channels, block)), x, weight, bias, slots.table, records,
                y, x.stride(1), len(records), index, CHANNELS=channels, RUN=x.shape[-1], RUN_STRIDE=x.stride(2),
                PAST=width - 1, SILU=silu, SPAN=span, AHEAD=AHEAD, BLOCK=block, num_warps=warps, overlap=True,
            )  # fmt: skip
    return y
