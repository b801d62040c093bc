"""The causal convolution in place on a CPU. Over drafts it keeps their inputs, and leaves the history alone."""

from torch import Tensor

from ..access import CONV, Slots
from ..access_cpu import Pass, by_token, pass_arguments
from ..simd.functions import fma, silu
from ..simd.launch import launch
from ..simd.loops import loop, shared_spans, span, when
from ..simd.memory import Pointer
from ..simd.values import LANES, Value, Variable, zeros


def _conv(
    x: Pointer, stride: Value, weight: Pointer, bias: Pointer | None, y: Pointer, channels: Value, column: Value,
    *slots: Pointer, taps: int, activated: bool, ragged: bool,
) -> None:  # fmt: skip
    now = Pass(*slots)  # type: ignore[arg-type]
    for own in now.sequences():
        history = Pointer.at(now.table[column], x.dtype) + own.slot * (taps - 1) * channels
        for at in shared_spans(channels, ragged):
            left = (channels - at.first) * taps if ragged else LANES * taps
            interleaved = weight[span(at.first * taps, left, LANES * taps)]
            weights = [interleaved.pick(range(tap, LANES * taps, taps)) for tap in range(taps)]
            offset, window = zeros() if bias is None else bias[at], [Variable(zeros()) for _ in range(taps - 1)]
            with when(own.past > 0):
                for place, earlier in enumerate(window):
                    earlier.set((history + place * channels)[at])
            for token in loop(own.start, own.start + own.count):
                inputs, total = [*(Value(earlier.ir) for earlier in window), (x + token * stride)[at]], offset
                for tap, value in zip(weights, inputs):
                    total = fma(tap, value, total)
                (y + token * channels)[at] = silu(total) if activated else total
                for earlier, value in zip(window, inputs[1:]):
                    earlier.set(value)
                if now.pending is not None:
                    (Pointer.at(now.pending[column], x.dtype) + token * channels)[at] = inputs[-1]
            with when(now.is_kept):
                for place, earlier in enumerate(window if now.pending is None else ()):
                    (history + place * channels)[at] = earlier


def conv_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None, slots: Slots, index: int, activated: bool) -> Tensor:
    channels, taps = weight.shape
    y = x.new_empty(1, x.shape[1], channels)
    launch(
        _conv, y.numel() * taps, *by_token(x), weight, bias, y, channels, CONV + index, *pass_arguments(slots),
        taps=taps, activated=activated, ragged=channels % LANES > 0,
    )  # fmt: skip
    return y
