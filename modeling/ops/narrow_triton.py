"""How kernels find and write a recurrent state, and round keys and values. They round as narrow.py does."""

import math

from torch import Tensor

from .access import SEED
from .access_triton import STATE_AT, address, load_float
from .launch import launch, pdl_launch, pdl_wait
from .narrow import LARGEST_FLOAT16, MULTIPLIERS, NOISE_BITS
from .numerics import power_of_two, with_row_stride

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
    x = key + index.to(tl.uint32) * _STEP
    return (x ^ x >> 16) * _FIRST >> 32 - _NOISE_BITS


@triton.jit
def store_state(
    at: tl.tensor, x: tl.tensor, inside: tl.tensor, index: tl.tensor, table: tl.tensor, length: tl.tensor
) -> None:
    """`index` is each value's place in its slot, and `length` the tokens that the state has read."""
    if at.dtype.element_ty == tl.float16:
        x = tl.clamp(x, -_LARGEST, _LARGEST, tl.PropagateNan.ALL)
        # At this scale float16's subnormals are float32's, so it lacks the same low bits of every value.
        bits = (x * 2.0**-112).to(tl.uint32, bitcast=True) + _noise(index, table, length) >> _NOISE_BITS << _NOISE_BITS
        x = bits.to(tl.float32, bitcast=True) * 2.0**112 + x * 0.0  # the last term keeps a NaN
    tl.store(at, x, inside)


@triton.jit
def _round_entries(
    K: tl.tensor, V: tl.tensor, OUT: tl.tensor, strides: tl.tuple, units: tl.tuple, sizes: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch(OVERLAP)
    token, i, inputs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), (K, V)
    pdl_wait(OVERLAP)
    for part in tl.static_range(2):
        x = load_float(inputs[part] + token * strides[part] + i, i < sizes[part])
        codes = tl.div_rn(x, tl.cast(units[part], tl.float32)).to(tl.float8e4nv)  # the conversion clips
        tl.store(OUT + token * (sizes[0] + sizes[1]) + part * sizes[0] + i, codes.to(tl.float32), i < sizes[part])


def round_entries(k: Tensor, v: Tensor, units: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Does `narrow_entries` for keys and values (rows, time, ...) in one launch."""
    inputs, strides = zip(*(with_row_stride(x.flatten(2)) for x in (k, v)))
    sizes = math.prod(k.shape[2:]), math.prod(v.shape[2:])
    out = k.new_empty(*k.shape[:2], sum(sizes))
    launch(
        _round_entries, (k.shape[:2].numel(),), *inputs, out, strides, tuple(map(float, units)), sizes,
        BLOCK=power_of_two(max(sizes)), overlap=True,
    )  # fmt: skip
    return out[..., : sizes[0]].view(k.shape), out[..., sizes[0] :].view(v.shape)
