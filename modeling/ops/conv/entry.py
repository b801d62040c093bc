"""The short causal depthwise convolution in front of every recurrence."""

from functools import partial

from torch import Tensor

from ..access import CONV, Recurrent, Slots
from ..backends import has_cpu_kernels
from .dense import conv_dense


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: Recurrent, index: int, silu: bool) -> Tensor:
    """`conv_dense` on the state of a layer's convolution number `index`. Returns (rows, time, channels).

    x has that shape too, or is (rows, time, heads, size) with gaps between the heads. weight: (channels, K).
    """
    if isinstance(state, Slots):
        if state.rows:
            return state.flattened(lambda x, flat: causal_conv(x, weight, bias, flat, index, silu), x)
        if has_cpu_kernels(x):
            from .cpu import conv_on_cpu

            return conv_on_cpu(x, weight, bias, state, index, silu)
        if state.drafts is not None:
            from ..drafts.conv import conv_drafts

            return conv_drafts(x, weight, bias, state, index, silu)
        from .step import conv_in_place

        return conv_in_place(x, weight, bias, state, index, silu)
    scan = partial(conv_dense, state.compact(x.flatten(2)), weight, bias, keep_state=state.caching, silu=silu)
    return state.restore(state.advance(CONV + index, scan))
