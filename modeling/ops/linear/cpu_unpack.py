"""How the CPU's product reads each format, straight from the checkpoint's layout.

The 16 lanes of a vector are 16 rows of the matrix, that is 16 outputs. A lane of an int32 vector holds four codes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..simd.bytes import look_up
from ..simd.functions import from_float16
from ..simd.memory import Pointer, Span
from ..simd.values import F32, I16, I32, LANES, Operand, Value, constant, joined, vector, where
from .formats import FLOAT4_MAGNITUDES, FLOAT8_BLOCK

UNIT = 32  # columns
_NIBBLES, _SIGNS = 0x0F0F0F0F, 0x80808080
# The order of a unit's columns where each byte holds two neighbours: a word's low nibbles, and then its high ones.
_PAIRED = tuple(8 * word + 2 * byte + high for word in range(4) for high in (0, 1) for byte in range(4))
_FLOAT4 = tuple(int(12 + 2 * sign * value) for sign in (1, -1) for value in FLOAT4_MAGNITUDES)
_IQ4 = tuple(128 + value for value in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


class Unit(NamedTuple):
    """32 columns of 16 rows. A weight is (code - the format's zero) * scale + offset.

    codes: 8 vectors of four unsigned bytes a lane, or in a format of floats 32 vectors of float32.
    scales: none, one, or one for each half of the columns.
    """

    codes: list[Value]
    scales: Sequence[Value] = ()
    offset: Value | None = None


class Tile(NamedTuple):
    """One block of 16 rows of a matrix. `codes` points to its bytes in the first row, and `stride` is in bytes.

    scales: the format's other tensors, whole. The first has `groups` columns, of which each serves `group` weights.
    """

    codes: Pointer
    stride: Operand
    scales: list[Pointer]
    row: Value
    column: Value
    groups: Value
    group: int

    def words(self, offset: int, count: int = 4) -> list[Value]:
        """Loads `count` int32 of each row, a multiple of 4, and transposes them."""
        words: list[Value] = []
        for at in range(offset, offset + 4 * count, 16):
            rows = [(self.codes + (at + self.stride * row)).view(torch.int32)[Span(0, None, 4)] for row in range(LANES)]
            a, b, c, d = (joined(rows[first::4]) for first in range(4))
            for half in (0, 2):
                ab, cd = (
                    _in_fours(*pair, (half, LANES + half, half + 1, LANES + half + 1)) for pair in ((a, b), (c, d))
                )
                words += (_in_fours(ab, cd, (k, k + 1, LANES + k, LANES + k + 1)) for k in (0, 2))
        return words

    def of_group(self, part: int = 0, height: int = 1, dtype: torch.dtype | None = None) -> Value:
        """Loads each row's value for this column from a tensor in which `height` rows share one."""
        start = self.scales[part] + self.column // self.group
        rows = (start + (self.row + row) // height * self.groups for row in range(LANES))
        return vector([row.view(dtype or row.dtype)[0] for row in rows])


def _in_fours(a: Value, b: Value, pattern: Sequence[int]) -> Value:
    return a.pick([first + lane for first in range(0, LANES, 4) for lane in pattern], b)


def _half(word: Value, high: bool = False) -> Value:
    return from_float16((word >> 16 if high else word).to(I16))


def _byte(words: Sequence[Value], index: int) -> Value:
    return words[index // 4] >> 8 * (index % 4) & 0xFF


def _halves(words: list[Value]) -> list[Value]:
    """In GGUF's blocks of 32, the low nibbles are the first 16 columns, and the high ones the rest."""
    return [word >> shift & _NIBBLES for shift in (0, 4) for word in words]


def _pairs(words: list[Value]) -> list[Value]:
    return [word >> shift & _NIBBLES for word in words for shift in (0, 4)]


def _with_fifth_bits(codes: list[Value], bits: Value) -> list[Value]:
    """The multiplication sends four neighbouring bits to the four bytes of a word."""
    return [code | ((bits >> 4 * index & 15) * 0x02040810 & 0x10101010) for index, code in enumerate(codes)]


def _e4m3(top: Value) -> Value:
    """Reads the high byte of 16 bits as a float16, which gives a 256th of its value."""
    return from_float16(top.shifted_with_sign(1) & 0xBF80)


def q4_0(tile: Tile) -> Iterator[Unit]:
    yield Unit(_halves(tile.words(2)), [_half(tile.words(0)[0])])


def iq4_nl(tile: Tile) -> Iterator[Unit]:
    yield Unit([look_up(_IQ4, code) for code in _halves(tile.words(2))], [_half(tile.words(0)[0])])


def q5_0(tile: Tile) -> Iterator[Unit]:
    first, second, *_ = tile.words(0)
    yield Unit(_with_fifth_bits(_halves(tile.words(6)), first >> 16 | second << 16), [_half(first)])


def q5_1(tile: Tile) -> Iterator[Unit]:
    scales, bits, *_ = tile.words(0)
    yield Unit(_with_fifth_bits(_halves(tile.words(8)), bits), [_half(scales)], _half(scales, high=True))


def q8_0(tile: Tile) -> Iterator[Unit]:
    yield Unit([word ^ _SIGNS for word in tile.words(2, 8)], [_half(tile.words(0)[0])])


def q4_k(tile: Tile, fifth_bits: bool = False) -> Iterator[Unit]:
    """Twelve bytes hold a scale and a minimum of 6 bits for each of the 8 units."""
    both, a, b, c = tile.words(0)
    scales = [a & 0x3F3F3F3F, (c & _NIBBLES) | (a >> 2 & 0x30303030)]
    minima = [b & 0x3F3F3F3F, (c >> 4 & _NIBBLES) | (b >> 2 & 0x30303030)]
    scale, lowest, bits = _half(both), -_half(both, high=True), tile.words(16, 8) if fifth_bits else []
    for unit in range(8):
        if unit % 2 == 0:
            words = tile.words(16 + 32 * fifth_bits + 16 * unit, 8)
        codes = [word >> 4 * (unit % 2) & _NIBBLES for word in words]
        codes = [code | (high >> unit << 4 & 0x10101010) for code, high in zip(codes, bits)] or codes
        yield Unit(codes, [scale * _byte(scales, unit).to(F32)], lowest * _byte(minima, unit).to(F32))


def q5_k(tile: Tile) -> Iterator[Unit]:
    return q4_k(tile, fifth_bits=True)


def q6_k(tile: Tile) -> Iterator[Unit]:
    """Each half of the block has 64 bytes of nibbles and 32 of high bits. A signed byte scales every 16 columns."""
    scales, scale = tile.words(192), _half(tile.words(194)[3], high=True)
    for half in range(2):
        low, high = tile.words(64 * half, 16), tile.words(128 + 32 * half, 8)
        for unit in range(4):
            nibbles = (word >> 4 * (unit // 2) & _NIBBLES for word in low[8 * (unit % 2) :])
            codes = [code | (bits >> 2 * unit << 4 & 0x30303030) for code, bits in zip(nibbles, high)]
            own = (_byte(scales, 8 * half + 2 * unit + side) << 24 for side in (0, 1))
            yield Unit(codes, [scale * byte.shifted_with_sign(24).to(F32) for byte in own])


def nvfp4(tile: Tile) -> Iterator[Unit]:
    """The codes stand for twice their values, so that they are whole numbers."""
    both = tile.of_group(dtype=torch.int16)
    yield Unit(
        [look_up(_FLOAT4, code) for code in _pairs(tile.words(0))], [_e4m3(x) * 128.0 for x in (both << 8, both)]
    )


def _power(tile: Tile) -> Value:
    exponent = tile.of_group().to(I32, signed=False)
    return where(exponent.equals(255), 0x7FC00000, where(exponent.equals(0), 1 << 22, exponent << 23)).bits_as(F32)


def mxfp4(tile: Tile) -> Iterator[Unit]:
    yield Unit([look_up(_FLOAT4, code) for code in _pairs(tile.words(0))], [_power(tile) * 0.5])


def int4(tile: Tile) -> Iterator[Unit]:
    scale, offset = tile.of_group(), None
    if len(tile.scales) > 1:  # a word holds the zero points of 8 rows
        shifts = (tile.row.to(I32) + constant(range(LANES), I32)) % 8 * 4
        offset = (8 - (tile.of_group(1, height=8) >> shifts & 15)).to(F32) * scale
    yield Unit(_pairs(tile.words(0)), [scale], offset)


def e4m3(tile: Tile) -> Iterator[Unit]:
    codes = []
    for word in tile.words(0, 8):
        halves = word.bits_as(I16).pick([*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)])
        even, odd = _e4m3(halves << 8), _e4m3(halves)
        codes += [x.pick(range(first, first + LANES)) for first in (0, LANES) for x in (even, odd)]
    yield Unit(codes, [constant(256, F32, LANES)])


def e4m3_blocks(tile: Tile) -> Iterator[Unit]:
    for unit in e4m3(tile):
        yield Unit(unit.codes, [unit.scales[0] * tile.of_group(height=FLOAT8_BLOCK[0])])


def mxfp8(tile: Tile) -> Iterator[Unit]:
    for unit in e4m3(tile):
        yield Unit(unit.codes, [unit.scales[0] * _power(tile)])


def bfloat16(tile: Tile) -> Iterator[Unit]:
    yield Unit([part.bits_as(F32) for word in tile.words(0, 16) for part in (word << 16, word & 0xFFFF0000)])


def float16(tile: Tile) -> Iterator[Unit]:
    yield Unit([_half(word, high) for word in tile.words(0, 16) for high in (False, True)])


def _floats(dtype: torch.dtype) -> Callable[[Pointer], Value]:
    return lambda codes: codes.view(dtype)[Span(0, None, UNIT)]


def _e4m3_in_order(codes: Pointer) -> Value:
    return _e4m3(codes[Span(0, None, UNIT)].to(I16) << 8) * 256.0


class Codec(NamedTuple):
    """A block has `columns` weights in `size` bytes. `zero` is None in a format of floats.

    halves: each half of a unit has its own scale. order: the columns of a unit's codes.
    in_order: reads a unit of one row as float32, in a format of floats without block scales.
    """

    unpack: Callable[[Tile], Iterator[Unit]]
    size: int
    zero: int | None = None
    columns: int = UNIT
    halves: bool = False
    order: tuple[int, ...] = tuple(range(UNIT))
    in_order: Callable[[Pointer], Value] | None = None


_NVFP4 = Codec(nvfp4, 16, 12, halves=True, order=_PAIRED)
# By `Format.kernel`, or by the dtype of a dense matrix. torch's own product reads float32 as fast.
CODECS: dict[str | torch.dtype, Codec] = {
    "q4_0": Codec(q4_0, 18, 8),
    "iq4_nl": Codec(iq4_nl, 18, 128),
    "q5_0": Codec(q5_0, 22, 16),
    "q5_1": Codec(q5_1, 24, 0),
    "q8_0": Codec(q8_0, 34, 128),
    "q4_k": Codec(q4_k, 144, 0, 256),
    "q5_k": Codec(q5_k, 176, 0, 256),
    "q6_k": Codec(q6_k, 210, 32, 256, halves=True),
    **dict.fromkeys(("nvfp4", "nvfp4_divided"), _NVFP4),
    "mxfp4": Codec(mxfp4, 16, 12, order=_PAIRED),
    "int4": Codec(int4, 16, 8, order=_PAIRED),
    **dict.fromkeys(("e4m3", "e4m3_rows"), Codec(e4m3, 32, in_order=_e4m3_in_order)),
    "e4m3_blocks": Codec(e4m3_blocks, 32),
    "mxfp8": Codec(mxfp8, 32),
    torch.bfloat16: Codec(bfloat16, 64, in_order=_floats(torch.bfloat16)),
    torch.float16: Codec(float16, 64, in_order=_floats(torch.float16)),
}
