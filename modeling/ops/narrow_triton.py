"""How kernels find and write a recurrent state, which may be narrow. They round it as narrow.py does."""

from .access import SEED
from .access_triton import STATE_AT, address
from .narrow import LARGEST_FLOAT16, MULTIPLIERS, NOISE_BITS

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_SEED, _LARGEST, _NOISE_BITS, _STEP, _FIRST, _SECOND = map(
    tl.constexpr, (SEED, LARGEST_FLOAT16, NOISE_BITS, *MULTIPLIERS)
)


@triton.jit
def state_address(table: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    return address(table, STATE_AT, tl.float16 if NARROW else tl.float32)


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * _FIRST
    return (x ^ x >> 15) * _SECOND


@triton.jit
def _noise(index: tl.tensor, table: tl.tensor, length: tl.tensor) -> tl.tensor:
    key = _mixed(tl.load(table + _SEED).to(tl.uint32) + length.to(tl.uint32) * _STEP)
    bits = _mixed(key + index.to(tl.uint32) * _STEP) >> 32 - _NOISE_BITS << 23 - _NOISE_BITS
    return (bits | 0x3F800000).to(tl.float32, bitcast=True) - 1


@triton.jit
def store_state(
    at: tl.tensor, x: tl.tensor, inside: tl.tensor, index: tl.tensor, table: tl.tensor, length: tl.tensor
) -> None:
    """`index` is each value's place in its slot, and `length` the tokens that the state has read."""
    if at.dtype.element_ty == tl.float16:
        x = tl.where(x > _LARGEST, _LARGEST, tl.where(x < -_LARGEST, -_LARGEST, x))  # this keeps a NaN
        exponent = tl.minimum(tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, 113 << 23), 142 << 23) - (10 << 23)
        steps = x * ((254 << 23) - exponent).to(tl.float32, bitcast=True) + _noise(index, table, length)
        x = tl.floor(steps) * exponent.to(tl.float32, bitcast=True)
    tl.store(at, x, inside)
