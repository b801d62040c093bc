"""A CPU kernel's control flow. Python's own `for` over a range unrolls; the generators here emit a real loop."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from .functions import minimum
from .memory import Span
from .values import I32, I64, LANES, NOW, Operand, Value, constant, integer

_MAX_UNROLLED = 256  # values


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """The Python body runs once. It must not be left by `break` or `return`."""
    builder, before = NOW.builder, NOW.builder.block
    first, end, stride = (integer(bound).ir for bound in (start, stop, step))
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    index = builder.phi(I64)
    index.add_incoming(first, before)
    builder.cbranch(builder.icmp_signed("<", index, end), body, after)
    builder.position_at_end(body)
    yield Value(index)
    index.add_incoming(builder.add(index, stride), builder.block)
    builder.branch(head)
    builder.position_at_end(after)


def when(condition: Value) -> AbstractContextManager[object]:
    return NOW.builder.if_then(condition.ir)


def share(count: Operand, unit: int = 1) -> tuple[Value, Value]:
    """Returns the bounds of this thread's part of `count` items. The parts begin at multiples of `unit`."""
    units = (integer(count) + (unit - 1)) // unit
    start, stop = (minimum(units * (NOW.thread + side) // NOW.threads * unit, count) for side in (0, 1))
    return start, stop


def span(first: Operand, count: Operand, lanes: int = LANES) -> Span:
    """Returns a span of `count` values, or of all lanes if there are more."""
    if isinstance(count, int) and count >= lanes:
        return Span(first, None, lanes)
    return Span(first, constant(range(lanes), I32) < minimum(integer(count), lanes).to(I32), lanes)


def spans(start: Operand, stop: Operand) -> Iterator[Span]:
    """Covers a range by vectors. The Python body runs once more for the masked remainder."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= _MAX_UNROLLED:
        yield from unrolled(stop, start)
        return
    whole = integer(stop) - (integer(stop) - start) % LANES
    for first in loop(start, whole, LANES):
        yield Span(first)
    with when(whole < stop):
        yield span(whole, integer(stop) - whole)


def shared_spans(count: Value, ragged: bool) -> Iterator[Span]:
    """Covers this thread's part of `count` values. Unless they are `ragged`, they are a multiple of 16."""
    for first in loop(*share(count, LANES), LANES):
        yield span(first, count - first if ragged else LANES)


def unrolled(stop: int, start: int = 0) -> list[Span]:
    """Covers a constant range by vectors, without a loop."""
    return [span(first, stop - first) for first in range(start, stop, LANES)]
