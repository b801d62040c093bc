"""The CPU's one matrix product, for every format and for experts, and the kernel that prepares its inputs.

A few input rows multiply the weights as they are unpacked. More rows share a chunk that is unpacked to the stack.
Both ways add in the same order, so with whole-number codes a row's result does not depend on the number of rows.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ..simd.bytes import VNNI, dot, path, takes_whole_bytes
from ..simd.functions import fma, magnitude, maximum, minimum, nearest, reduced, sums_of_each
from ..simd.loops import loop, share, when
from ..simd.memory import Pointer, Span
from ..simd.values import F32, I8, I32, LANES, NOW, Operand, Value, Variable, constant, vector, where, zeros
from .cpu_unpack import UNIT, Codec, Tile, Unit

# A rounded unit of an input is 12 words: 8 of bytes, the scale, each scale's start of the sum, and the inputs' sum.
_SCALE, _STARTS, _SUM, ROUNDED_WORDS = 8, 9, 11, 12
_CHUNK, _ROW_BLOCK, _ROWS = 256, 256, 4  # the columns and input rows of a step, and the rows that share a load
_SLOTS = UNIT + 3  # the most vectors in an unpacked unit
_LINE, _AHEAD = 64, 8192  # bytes
_FEW_ROWS = (0, 1, 4, 8)


def _signed(codec: Codec) -> bool:
    return codec.zero == 128 and not takes_whole_bytes(NOW.target)


def prepare_inputs(x: Pointer, stride: Value, out: Pointer, rows: Value, units: Value, *, codec: Codec) -> None:
    """Puts each unit into the codec's order, as float32, or if `out` is int32 rounded to 8 bits with one scale."""
    for index in loop(*share(rows * units)):
        values = (x + index // units * stride)[Span(index % units * UNIT, None, UNIT)].pick(codec.order)
        if out.dtype == torch.float32:
            out[Span(index * UNIT, None, UNIT)] = values
            continue
        unit = out + index * ROUNDED_WORDS
        largest = reduced(magnitude(values).bits_as(I32), maximum).bits_as(F32)  # as an integer, NaN is the largest
        codes, scale = nearest(values * where(largest > 1e-36, 127.0 / largest, 0.0)), largest * (1 / 127)
        first, second = (reduced(codes.pick(range(at, at + LANES))) for at in (0, LANES))
        unit.view(torch.int8)[Span(0, None, UNIT)] = codes.to(I8)
        for place, total in enumerate((first, second) if codec.halves else (first + second,)):
            unit[_STARTS + place] = total * (0 if _signed(codec) else -(codec.zero or 0))
        unit.view(torch.float32)[_SCALE], unit.view(torch.float32)[_SUM] = scale, scale * (first + second).to(F32)


def _ready(unit: Unit, codec: Codec, rounded: bool) -> Unit:
    """Returns the unit as `_add_products` takes it. Beside float32 inputs, whole numbers become the weights."""
    if rounded or codec.zero is None:
        return unit._replace(codes=[code ^ 0x80808080 for code in unit.codes]) if _signed(codec) else unit
    codes = [((word >> shift & 0xFF) - codec.zero).to(F32) for word in unit.codes for shift in (0, 8, 16, 24)]
    weights = [code * unit.scales[index * len(unit.scales) // UNIT] for index, code in enumerate(codes)]
    return Unit(weights if unit.offset is None else [weight + unit.offset for weight in weights])


def _add_products(totals: list[list[Variable]], units: Sequence[Unit], inputs: Sequence[Pointer], codec: Codec) -> None:
    """Adds to totals[i][j] the product of one unit of input i with units[j]."""
    rounded, parts = inputs[0].dtype == torch.int32, max(1, len(units[0].scales))
    size = len(units[0].codes) // parts
    for part in range(parts):
        sums = [[x[_STARTS + part].spread() if rounded else zeros()] * len(units) for x in inputs]
        for index in range(part * size, (part + 1) * size):
            codes = [Value(unit.codes[index].ir) for unit in units]
            for row, word in enumerate([x[index] for x in inputs]):
                pairs = zip(sums[row], codes)
                sums[row] = [dot(s, c, word, _signed(codec)) if rounded else fma(c, word, s) for s, c in pairs]
        for own, row_sums, x in zip(totals, sums, inputs):
            floats = x.view(torch.float32)
            for total, product, unit in zip(own, row_sums, units):
                scale: Operand = unit.scales[part] if unit.scales else 1.0
                total.set(fma(product.to(F32), scale * floats[_SCALE] if rounded else scale, total))
                if unit.offset is not None and part == 0:
                    total.set(fma(unit.offset, floats[_SUM], total))


class _Staged(Value):
    """A vector on the stack, which is loaded where it is used and so holds no register before that."""

    def __init__(self, place: Pointer) -> None:
        self._place, self._ir = place, zeros(F32 if place.dtype == torch.float32 else I32).ir

    @property
    def ir(self) -> object:
        return self._place[Span(0)].ir


class _Job(NamedTuple):
    """One matrix, and the input `rows` that it multiplies. Its methods take the first output of a tile."""

    codec: Codec
    whole: Tile
    outputs: Value
    columns: Value
    rows: Value
    source: Callable[[Value], Pointer]
    finish: Callable[[Value, Value, Value], None]

    def units(self, first: Value, start: Operand, stop: Value, ahead: int) -> Iterator[tuple[Value, Unit]]:
        """Loops over the units of a range of columns, and prefetches as many bytes of a tile further `ahead`."""
        codec, whole, rounded = self.codec, self.whole, self.source(constant(0)).dtype == torch.int32
        rows, count = whole.codes + first * whole.stride, codec.columns // UNIT
        for column in loop(start, stop, codec.columns):
            offset = column // codec.columns * codec.size
            later, lines = rows + (offset + whole.stride * ahead) * LANES, range(0, LANES * codec.size, _LINE)
            if whole.group and whole.scales:
                (whole.scales[0] + ((first + ahead * LANES) * whole.groups + column // whole.group * LANES)).prefetch()
            for index, unit in enumerate(codec.unpack(whole._replace(codes=rows + offset, row=first, column=column))):
                for line in lines[index * len(lines) // count : (index + 1) * len(lines) // count]:
                    (later + line).prefetch()
                yield column // UNIT + index, _ready(unit, codec, rounded)

    def few_rows(self, first: Value, most: int) -> None:
        """Rows past the end repeat the last."""
        rows = [minimum(self.rows - 1, row) for row in range(most)]
        totals, sources = [[Variable(zeros())] for _ in rows], list(map(self.source, rows))
        for index, unit in self.units(first, 0, self.columns, 1):
            _add_products(totals, [unit], [_at_unit(x, index) for x in sources], self.codec)
            totals[0][0].finish_here()  # or LLVM would gather all of a block's prefetches in one burst
        for row, (total,) in zip(rows, totals):
            self.finish(row, first, total)

    def one_row_in_order(self, first: Value, read: Callable[[Pointer], Value]) -> None:
        """Floats need no transposing for one input row, and memory gives them a fifth faster in their own order."""
        sums, x = Pointer.local(LANES * LANES), self.source(constant(0))
        for lane in loop(0, LANES):
            row, total = self.whole.codes + (first + lane) * self.whole.stride, Variable(constant(0, F32, UNIT))
            for unit in loop(0, self.columns // UNIT):
                (row + (unit * self.codec.size + _AHEAD)).prefetch()
                total.set(fma(read(row + unit * self.codec.size), x[Span(unit * UNIT, None, UNIT)], total))
            sums[Span(lane * LANES)] = total.pick(range(LANES)) + total.pick(range(LANES, UNIT))
        self.finish(constant(0), first, sums_of_each([sums[Span(lane * LANES)] for lane in range(LANES)]))

    def many_rows(self, first: Value, start: Value, stop: Value, tiles: int) -> None:
        """Multiplies input rows from `start` to `stop` by neighbouring tiles. One past the end repeats the last."""
        per_tile, width = _CHUNK // UNIT * _SLOTS * LANES, tiles * LANES
        stage, kept = Pointer.local(tiles * per_tile), Pointer.local(_ROW_BLOCK * width)
        for column in loop(0, self.columns, _CHUNK):
            end = minimum(column + _CHUNK, self.columns)
            for tile in loop(0, tiles):
                for index, unit in self.units(self.tile_start(first + tile * LANES), column, end, tiles):
                    vectors = [*unit.codes, *unit.scales, *([] if unit.offset is None else [unit.offset])]
                    place = stage + (tile * per_tile + (index - column // UNIT) * (len(vectors) * LANES))
                    for slot, value in enumerate(vectors):
                        place[Span(slot * LANES)] = value.bits_as(F32)
            for row in loop(start, stop, _ROWS):
                places = [[Span((row - start + i) * width + j * LANES) for j in range(tiles)] for i in range(_ROWS)]
                totals = [[Variable(where(column > 0, kept[at], 0.0)) for at in own] for own in places]
                sources = [self.source(minimum(row + i, stop - 1)) for i in range(_ROWS)]
                for index in loop(column // UNIT, end // UNIT):
                    place = stage + (index - column // UNIT) * (len(vectors) * LANES)
                    units = [_staged(place + tile * per_tile, unit) for tile in range(tiles)]
                    _add_products(totals, units, [_at_unit(x, index) for x in sources], self.codec)
                for own, row_totals in zip(places, totals):
                    for at, total in zip(own, row_totals):
                        kept[at] = total
        for row in loop(start, stop):
            for tile in loop(0, tiles):
                sums = kept[Span((row - start) * width + tile * LANES)]
                self.finish(row, self.tile_start(first + tile * LANES), sums)

    def tile_start(self, first: Value) -> Value:
        """The last tile overlaps the one before it, so that no lane needs a mask."""
        return minimum(first, self.outputs - LANES)


def _at_unit(x: Pointer, index: Value) -> Pointer:
    return x + index * (ROUNDED_WORDS if x.dtype == torch.int32 else UNIT)


def _tiles() -> int:
    """Returns how many tiles the registers hold the sums of."""
    return 2 if path(NOW.target) == VNNI else 1


def _staged(place: Pointer, like: Unit) -> Unit:
    dtype, count = torch.float32 if like.codes[0].is_float else torch.int32, len(like.codes)
    codes: list[Value] = [_Staged(place.view(dtype) + slot * LANES) for slot in range(count)]
    others: list[Value] = [_Staged(place + (count + slot) * LANES) for slot in range(len(like.scales) + 1)]
    return Unit(codes, others[:-1], None if like.offset is None else others[-1])


def product(
    x: Pointer, out: Pointer, rows: Value, outputs: Value, columns: Value, groups: Value, bias: Pointer | None,
    starts: Pointer | None, order: Pointer | None, experts: Value, top_k: Value, table: Pointer | None,
    *tensors: Pointer, codec: Codec, group: int, scaling: str,
) -> None:  # fmt: skip
    """Computes out = x @ weight.T + bias from prepared inputs.

    With experts, order[starts[e] : starts[e + 1]] are the rows of `out` for expert e, and row i reads x[i // top_k].
    `table` then holds the addresses of each expert's tensors, unless the matrices follow each other in `tensors`.
    scaling: "times" or "over" the last tensor's one value, "rows" for one value a row, or empty.
    """
    stride, x_stride = columns // codec.columns * codec.size, columns // UNIT
    x_stride *= ROUNDED_WORDS if x.dtype == torch.int32 else UNIT
    for expert in loop(0, experts):
        base = constant(0) if starts is None else starts[expert]
        count = rows if starts is None else starts[expert + 1] - base
        own = [tensors[0].view(torch.uint8) + expert * outputs * stride, *tensors[1:]]
        if table is not None:
            own = [Pointer.at(table[expert * len(own) + part], tensor.dtype) for part, tensor in enumerate(own)]

        def target(row: Value, base: Value = base) -> Value:
            return row if order is None else order[base + row]

        def finish(row: Value, first: Value, total: Value, last: Pointer = own[-1]) -> None:
            if scaling:
                scale = last[Span(first)] if scaling == "rows" else last[0]
                total = total / scale if scaling == "over" else total * scale
            (out + target(row) * outputs)[Span(first)] = total if bias is None else total + bias[Span(first)]

        whole = Tile(own[0], stride, own[1:], base, base, groups, group)
        job = _Job(codec, whole, outputs, columns, count, lambda row: x + target(row) // top_k * x_stride, finish)
        start, stop = share(outputs, _tiles() * LANES)
        for fewer, most in pairwise(_FEW_ROWS):
            with when((count > fewer) & (count <= most)):
                for first in loop(start, stop, LANES):
                    if most == 1 and codec.in_order is not None:
                        job.one_row_in_order(job.tile_start(first), codec.in_order)
                    else:
                        job.few_rows(job.tile_start(first), most)
        with when(count > _FEW_ROWS[-1]):
            for row in loop(0, count, _ROW_BLOCK):
                for first in loop(start, stop, _tiles() * LANES):
                    job.many_rows(first, row, minimum(row + _ROW_BLOCK, count), _tiles())


def unpack_rows(codes: Pointer, count: Value, columns: Value, out: Pointer, *, codec: Codec) -> None:
    """Unpacks rows whose blocks hold their own scales. All lanes of a tile read the same row."""
    for place in loop(*share(count)):
        row = codes + place * (columns // codec.columns * codec.size)
        for column in loop(0, columns, codec.columns):
            tile = Tile(row + column // codec.columns * codec.size, 0, [], place, column, place, 0)
            for index, unit in enumerate(codec.unpack(tile)):
                weights = vector([weight.lane(0) for weight in _ready(unit, codec, False).codes])
                out[Span(place * columns + column + index * UNIT, None, UNIT)] = weights
