"""The causal convolution through causal-conv1d."""

from torch import Tensor

from ..recurrence import MAX_ELEMENTS, GradientLayout, fresh
from ..segments import Segments


def serves(x: Tensor, weight: Tensor, segments: Segments, state: Tensor | None) -> bool:
    """Whether the package's channel-last kernels take this call."""
    rows, time, channels = x.shape
    aligned = x.stride(2) == 1 and all(n % 8 == 0 for n in (channels, *x.stride()[:2], x.storage_offset()))
    extent = max(rows * x.stride(0), time * x.stride(1), x.numel())
    packed_with_state = segments.documents is not None and state is not None
    return aligned and time > 1 and 2 <= weight.shape[1] <= 4 and extent <= MAX_ELEMENTS and not packed_with_state


def conv_package(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, state: Tensor | None, silu: bool
) -> Tensor:
    try:
        from causal_conv1d import causal_conv1d_fn
    except ImportError as error:
        raise ImportError("The package back end of the conv needs causal-conv1d.") from error

    y = causal_conv1d_fn(
        x.mT,
        weight.float().contiguous(),
        None if bias is None else bias.float(),
        seq_idx=segments.documents,
        initial_states=None if state is None else fresh(state).mT,
        activation="silu" if silu else None,
    )
    return GradientLayout.apply(y.mT.contiguous(), Tensor.contiguous)  # its backward asks of dy what it asks of x
