"""The Mamba-2 scan through mamba-ssm, in pieces that its 32-bit offsets can address."""

import torch
from torch import Tensor

from ..recurrence import MAX_ELEMENTS, GradientLayout, fresh, time_steps
from ..segments import Segments

CHUNK = 128


def longest_piece(x: Tensor, B: Tensor) -> int:
    """The most tokens, in whole chunks, for which no input, output or scratch buffer of the package overflows."""
    rows, _, heads, head_dim = x.shape
    size = B.shape[3]
    # A chunk's tokens, its states, and the per-head partial gradients of B and C and of the (CHUNK, CHUNK) scores.
    per_chunk = rows * heads * max(CHUNK * head_dim, head_dim * size, CHUNK * size, CHUNK * CHUNK)
    return MAX_ELEMENTS // per_chunk * CHUNK


def serves(x: Tensor, B: Tensor, segments: Segments, state: Tensor | None) -> bool:
    """Float32 is left out because the package multiplies it as TF32. Documents need one piece and no state."""
    if segments.documents is not None and (state is not None or x.shape[1] > longest_piece(x, B)):
        return False
    return x.dtype in (torch.float16, torch.bfloat16) and longest_piece(x, B) > 0


def _addressable(view: Tensor) -> Tensor:
    """A slice of a wider tensor is copied if its strides reach too far."""
    extent = max(size * stride for size, stride in zip(view.shape, view.stride()))
    return view if extent <= MAX_ELEMENTS and view.stride(-1) == 1 else fresh(view)


def ssd_package(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    z: Tensor | None,
    state: Tensor | None,
    segments: Segments,
    dt_limit: tuple[float, float],
) -> tuple[Tensor, Tensor]:
    try:
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
    except ImportError as error:
        raise ImportError("The package back end of the Mamba-2 scan needs mamba-ssm.") from error

    # The steps are worked out here, since the package's clamp would lift those of the padding off 0.
    steps = time_steps(dt, dt_bias, segments, torch.float32, dt_limit)
    A, length = -A_log.float().exp(), longest_piece(x, B)
    inputs = (x, steps, B.to(x.dtype), C.to(x.dtype), *(() if z is None else (z,)))
    documents = None if segments.documents is None else segments.documents.contiguous()
    state = None if state is None else state.float().contiguous()
    outputs = []
    for piece in zip(*(t.split(length, dim=1) for t in inputs)) if x.shape[1] > length else [inputs]:
        x_piece, steps_piece, B_piece, C_piece, *gate = map(_addressable, piece)
        y, state = mamba_chunk_scan_combined(
            x_piece,
            steps_piece,
            A,
            B_piece,
            C_piece,
            CHUNK,
            D=D.float(),
            z=gate[0] if gate else None,
            initial_states=state,
            seq_idx=documents,
            return_final_states=True,
        )
        outputs.append(GradientLayout.apply(y, _addressable))  # its gradient is a slice of the whole output's
    assert state is not None
    return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]).contiguous(), fresh(state)
