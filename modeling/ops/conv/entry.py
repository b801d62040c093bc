"""The short causal depthwise convolution in front of every recurrence."""

from torch import Tensor

from ..access import CONV, Recurrent, Slots
from .dense import conv_dense


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: Recurrent, index: int, silu: bool) -> Tensor:
    """`conv_dense` on the state of a layer's convolution number `index`. Returns (rows, time, channels).

    x has that shape too, or is (rows, time, heads, size) with gaps between the heads. weight: (channels, K).
    """
    if isinstance(state, Slots):
        from .step import conv_in_place

        return conv_in_place(x, weight, bias, state, index, silu)
    x, initial = state.compact(x.flatten(2)), state.read(CONV + index)
    y, final = conv_dense(x, weight, bias, state.segments, initial, keep_state=state.caching, silu=silu)
    state.write(CONV + index, final)
    return state.restore(y)
