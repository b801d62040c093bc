"""A CPU kernel's pointers. They load every float type as float32, and round when they store."""

from typing import NamedTuple

import torch

from .functions import from_bfloat16, from_float16, to_bfloat16, to_float16
from .values import I8, I32, LANES, NOW, POINTER, Operand, Value, call, constant, element_of, integer, ir, suffix, typed

_WIDEN = {torch.bfloat16: from_bfloat16, torch.float16: from_float16}
_NARROW = {torch.bfloat16: to_bfloat16, torch.float16: to_float16}


class Span(NamedTuple):
    """Up to 16 neighbouring values from `first` on. The mask marks those that exist, unless all do."""

    first: Operand
    mask: Value | None = None
    lanes: int = LANES


class Pointer:
    """An integer index is one scalar, and a `Span` is a vector. Lanes outside a span's mask load as 0."""

    def __init__(self, address: Value, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    @classmethod
    def at(cls, address: Value, dtype: torch.dtype) -> "Pointer":
        """`address` is an int64, as in an address table."""
        return cls(Value(NOW.builder.inttoptr(address.ir, POINTER)), dtype)

    @classmethod
    def local(cls, size: int, dtype: torch.dtype = torch.float32) -> "Pointer":
        """Makes room on the thread's stack."""
        place = NOW.entry.alloca(ir.ArrayType(element_of(dtype), size))
        place.align, place.type = 64, POINTER
        return cls(Value(place), dtype)

    def __add__(self, offset: Operand) -> "Pointer":
        moved = NOW.builder.gep(self.address.ir, [integer(offset).ir], source_etype=element_of(self.dtype))
        return Pointer(Value(moved), self.dtype)

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.address, dtype)

    def as_integer(self) -> Value:
        return Value(NOW.builder.ptrtoint(self.address.ir, ir.IntType(64)))

    def __getitem__(self, index: Operand | Span) -> Value:
        first, mask, lanes = index if isinstance(index, Span) else (index, None, 0)
        address, kind = (self + first).address, typed(element_of(self.dtype), lanes)
        if mask is None:
            value = Value(NOW.builder.load(address.ir, typ=kind, align=1))
        else:
            others = constant(1, I32), mask, constant(0, kind.element, lanes)
            value = call(f"llvm.masked.load.{suffix(kind)}.p0", kind, address, *others)
        return _WIDEN[self.dtype](value) if self.dtype in _WIDEN else value

    def __setitem__(self, index: Operand | Span, value: Value) -> None:
        first, mask, lanes = index if isinstance(index, Span) else (index, None, 0)
        value = _NARROW[self.dtype](value) if self.dtype in _NARROW else value
        address, value = (self + first).address, value.spread(lanes) if lanes else value
        assert value.element == element_of(self.dtype), f"{value.type} does not fit {self.dtype}"
        if mask is None:
            NOW.builder.store(value.ir, address.ir, align=1)
        else:
            call(f"llvm.masked.store.{suffix(value.type)}.p0", ir.VoidType(), value, address, constant(1, I32), mask)

    def clear(self, count: Operand) -> None:
        call("llvm.memset.p0.i64", ir.VoidType(), self.address, constant(0, I8), *self._extent(count))

    def copy(self, source: "Pointer", count: Operand) -> None:
        """The two ranges must not overlap."""
        call("llvm.memcpy.p0.p0.i64", ir.VoidType(), self.address, source.address, *self._extent(count))

    def _extent(self, count: Operand) -> tuple[Value, Value]:
        """Returns the bytes, and the flag that the access is not volatile."""
        return integer(count) * self.dtype.itemsize, constant(0, ir.IntType(1))

    def prefetch(self) -> None:
        """Starts to read a line into the caches. The address need not be valid."""
        call("llvm.prefetch.p0", ir.VoidType(), self.address, *(constant(flag, I32) for flag in (0, 3, 1)))
