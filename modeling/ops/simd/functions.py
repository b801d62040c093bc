"""Functions of a CPU kernel's scalars and vectors. None calls the C library, which has no vector forms."""

import math
from collections.abc import Callable

from .values import F32, I16, I32, LANES, NOW, Operand, Value, call, ir, matched, suffix, typed, where

_ROUNDER = 1.5 * 2**23  # adding it leaves a float32 no fraction
_LN2_HIGH = 355 / 512  # it has so few bits that its multiples are exact


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    values = list(map(Value, matched(a, b, c)))
    return call(f"llvm.fmuladd.{suffix(values[0].type)}", values[0].type, *values)


def maximum(a: Value, b: Operand) -> Value:
    """A NaN in `a` is kept, here and in `minimum`."""
    return where(a < b, b, a)


def minimum(a: Value, b: Operand) -> Value:
    return where(a > b, b, a)


def magnitude(x: Value) -> Value:
    return (x.bits_as(I32) & 0x7FFFFFFF).bits_as(F32)


def sqrt(x: Value) -> Value:
    return call(f"llvm.sqrt.{suffix(x.type)}", x.type, x)


def nearest(x: Value) -> Value:
    """Rounds a float32 below 2 ** 22 in size to the nearest int32."""
    return (x + _ROUNDER).bits_as(I32) - 0x4B400000


def exp(x: Value) -> Value:
    """Computes 2 ** n * exp(r) with |r| <= ln(2) / 2. Results that would be denormal, and slow, are 0."""
    bounded = minimum(maximum(x, -87.0), 88.0)
    n = nearest(bounded * (1 / math.log(2)))
    r = fma(n.to(F32), _LN2_HIGH - math.log(2), fma(n.to(F32), -_LN2_HIGH, bounded))
    series = fma(r, 1 / math.factorial(7), 1 / math.factorial(6))
    for power in range(5, -1, -1):
        series = fma(series, r, 1 / math.factorial(power))
    return where(x < -87.0, 0.0, series * ((n + 127) << 23).bits_as(F32))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def tanh(x: Value) -> Value:
    """A series takes over near 0, where the quotient would cancel."""
    square = x * x
    series = x * fma(square, fma(square, fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    return where(square < 0.03, series, 2.0 * sigmoid(2.0 * x) - 1.0)


def softplus(x: Value) -> Value:
    """Uses log(1 + e) = 2 atanh(e / (2 + e)), which keeps the relative precision of tiny time steps."""
    e = exp(-magnitude(x))
    t = e / (2.0 + e)
    series = fma(t * t, 1 / 15, 1 / 13)
    for odd in range(11, 0, -2):
        series = fma(series, t * t, 1 / odd)
    return fma(2.0 * t, series, maximum(x, 0.0))


def reduced(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combines all lanes to a scalar, by default their sum."""
    while (half := x.lanes // 2) > 0:
        x = combine(x.pick(range(half)), x.pick(range(half, 2 * half)))
    return x.lane(0)


def sums_of_each(vectors: list[Value]) -> Value:
    """Returns the sum of each of 16 vectors in its own lane, for a third of the work of summing them one by one."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [a.pick(range(0, 2 * LANES, 2), b) + a.pick(range(1, 2 * LANES, 2), b) for a, b in pairs]
    return vectors[0]


def _converts_float16() -> bool:
    return NOW.target.has("f16c") or NOW.target.triple.startswith(("aarch64", "arm64"))


def from_float16(bits: Value) -> Value:
    if _converts_float16():
        return Value(NOW.builder.fpext(bits.bits_as(ir.HalfType()).ir, typed(F32, bits.lanes)))
    wide = bits.to(I32)
    moved = (wide & 0x7FFF) << 13
    size = where(moved >= 0x7C00 << 13, moved | 0x7F800000, (moved.bits_as(F32) * 2.0**112).bits_as(I32))
    return (size | (wide & -(2**31))).bits_as(F32)


def to_float16(x: Value) -> Value:
    if _converts_float16():
        return Value(NOW.builder.fptrunc(x.ir, typed(ir.HalfType(), x.lanes))).bits_as(I16)
    size = magnitude(x).bits_as(I32)
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    finite = where(size < 113 << 23, nearest(magnitude(x) * 2.0**24), minimum(normal, 0x7C00))
    return (where(size > 0x7F800000, 0x7E00, finite) | (x.bits_as(I32) >> 16 & 0x8000)).to(I16)


def from_bfloat16(bits: Value) -> Value:
    return (bits.to(I32, signed=False) << 16).bits_as(F32)


def to_bfloat16(x: Value) -> Value:
    bits = x.bits_as(I32)
    return where(x.equals(x), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to(I16)
