"""What the scan's kernels share. A vector has a value for each channel, and a tuple of them lies in registers."""

from ..recurrence_triton import LOG2_E

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

LANES = tl.constexpr(32)
TILE = tl.constexpr(8)  # the tokens between two checkpoints of the backward pass
STAGES = tl.constexpr(4)  # the iterations of a loop whose loads are in flight


@triton.jit
def own_channels(CHANNELS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The program's channels, and which of them exist. Where all do, the compiler drops the masks."""
    # The hint leaves all rows of a tile to the threads that own their channels.
    c = tl.max_contiguous(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), BLOCK // LANES)
    return c, (c < CHANNELS) | (CHANNELS % BLOCK == 0)


@triton.jit
def store_vectors(pointer: tl.tensor, vectors: tl.tuple, mask: tl.tensor, STRIDE: tl.constexpr) -> None:
    for n in tl.static_range(len(vectors)):
        tl.store(pointer + n * STRIDE, vectors[n], mask)


@triton.jit
def repeat(value: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    vector = tl.full((BLOCK,), value, tl.float32)
    vectors: tl.tuple = ()
    for _n in tl.static_range(COUNT):
        vectors += (vector,)
    return vectors


@triton.jit
def _alternate(x: tl.tensor) -> tuple:
    return tl.split(x if x.shape[-1] == 2 else tl.reshape(x, x.shape[:-1] + (x.shape[-1] // 2, 2)))


@triton.jit
def unstack(values: tl.tensor) -> tuple:
    """The slices along the last axis, which each thread must hold whole.

    That is free for a tile of its own channels. A vector that a loop with stages has loaded comes from shared memory.
    """
    parts = (values,)
    for _level in tl.static_range(values.shape[-1].value.bit_length() - 1):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for i in tl.static_range(len(parts)):
            even, odd = _alternate(parts[i])
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def rate_of(A_log: tl.tensor) -> tl.tensor:
    """Returns A in base 2, kept far enough from 0 that a document's first token still wipes the state."""
    return tl.exp(tl.maximum(A_log, -60.0)) * -LOG2_E
