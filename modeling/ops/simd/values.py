"""The values of a CPU kernel. A kernel is a Python function that runs once, and each operator in it emits LLVM IR.

All float arithmetic is in float32. A vector has 16 lanes on every CPU, and LLVM splits it to fit the registers.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, Union

import torch

try:
    from llvmlite import ir
except ImportError as error:
    raise ImportError("The numba back end needs numba.") from error

LANES = 16
I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
POINTER = ir.PointerType()
Type: TypeAlias = ir.Type
Operand = Union["Value", int, float]


class Target(NamedTuple):
    """The CPU that kernels are compiled for, in LLVM's terms."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


class _Emitting(threading.local):
    """The kernel that this thread is compiling. `thread` and `threads` are the kernel's own arguments."""

    builder: ir.IRBuilder
    entry: ir.IRBuilder
    target: Target
    thread: "Value"
    threads: "Value"


NOW = _Emitting()


def _operator(on_integers: str, on_floats: str | None = None, swap: bool = False) -> Callable[..., "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        a, b = matched(left, right)
        emit = getattr(NOW.builder, str(on_floats if left.is_float else on_integers))
        return Value(emit(b, a) if swap else emit(a, b))

    return apply


def _comparison(sign: str) -> Callable[..., "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        compare = NOW.builder.fcmp_ordered if left.is_float else NOW.builder.icmp_signed
        return Value(compare(sign, *matched(left, right)))

    return apply


class Value:
    """A scalar or a vector. A number or a scalar beside a vector is broadcast. `>>` shifts zeros in."""

    def __init__(self, value: ir.Value) -> None:
        self._ir = value

    @property
    def ir(self) -> ir.Value:
        return self._ir

    @property
    def type(self) -> Type:
        return self._ir.type

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return getattr(self.type, "count", 0)

    @property
    def element(self) -> Type:
        return getattr(self.type, "element", self.type)

    @property
    def is_float(self) -> bool:
        return self.element == F32

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, shifted_with_sign = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> "Value":
        return Value(NOW.builder.fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return Value(NOW.builder.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while it compiles. Use `when` or `where`.")

    def to(self, element: Type, signed: bool = True) -> "Value":
        """Converts an integer to float32 or to another width, or a float32 to an integer."""
        builder, wanted = NOW.builder, typed(element, self.lanes)
        if wanted == self.type:
            return self
        if self.is_float or element == F32:
            return Value((builder.fptosi if self.is_float else builder.sitofp)(self.ir, wanted))
        convert = builder.trunc if element.width < self.element.width else builder.sext if signed else builder.zext
        return Value(convert(self.ir, wanted))

    def bits_as(self, element: Type) -> "Value":
        """Reinterprets the bits. A vector's number of lanes follows the element's width."""
        return Value(NOW.builder.bitcast(self.ir, typed(element, self.lanes * _width(self.element) // _width(element))))

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Returns the given lanes. Those of `other` are numbered after this vector's own."""
        indices = _constant(tuple(lanes), I32)
        return Value(NOW.builder.shuffle_vector(self.ir, (self if other is None else other).ir, indices))

    def lane(self, index: int) -> "Value":
        return Value(NOW.builder.extract_element(self.ir, I32(index)))

    def finish_here(self) -> None:
        """Keeps the compiler from putting off this vector's computation until after a later prefetch."""
        NOW.builder.asm(ir.FunctionType(ir.VoidType(), [I32]), "", "r", [self.bits_as(I32).lane(0).ir], True)

    def spread(self, lanes: int = LANES) -> "Value":
        return self if self.lanes else vector([self]).pick([0] * lanes)


class Variable(Value):
    """A value that `set` and `+=` change, across the iterations of a loop too."""

    def __init__(self, initial: Value) -> None:
        self._ir, self._place = initial.ir, NOW.entry.alloca(initial.type)
        self.set(initial)

    @property
    def ir(self) -> ir.Value:
        return NOW.builder.load(self._place)

    def set(self, value: Value) -> None:
        NOW.builder.store(value.ir, self._place)

    def __iadd__(self, other: Operand) -> "Variable":  # type: ignore[misc]
        self.set(self + other)
        return self


def typed(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def _width(element: ir.Type) -> int:
    return 32 if element == F32 else getattr(element, "width", 16)


def constant(number: float | Sequence[float], element: ir.Type = I64, lanes: int = 0) -> Value:
    numbers = list(number) if isinstance(number, Sequence) else [number] * lanes
    cast = float if element == F32 else int
    if not numbers:
        return Value(ir.Constant(element, cast(number)))  # type: ignore[arg-type]
    return Value(_constant(tuple(map(cast, numbers)), element))


@functools.cache
def _constant(numbers: tuple[float, ...], element: ir.Type) -> ir.Constant:
    """Making and printing vectors of constants would take most of a kernel's emission."""
    return ir.Constant(typed(element, len(numbers)), list(numbers))


def zeros(element: ir.Type = F32) -> Value:
    return constant(0, element, LANES)


def integer(number: Operand) -> Value:
    return number if isinstance(number, Value) else constant(number)


def matched(*operands: Operand) -> list[ir.Value]:
    """Brings numbers and scalars to the type of the widest operand."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [constant(0)]
    element, lanes = values[0].element, max(value.lanes for value in values)
    return [
        (x.spread(lanes) if lanes else x).ir if isinstance(x, Value) else constant(x, element, lanes).ir
        for x in operands
    ]


def vector(scalars: Sequence[Value]) -> Value:
    result = ir.Constant(typed(scalars[0].type, len(scalars)), None)
    for index, scalar in enumerate(scalars):
        result = NOW.builder.insert_element(result, scalar.ir, I32(index))
    return Value(result)


def joined(parts: Sequence[Value]) -> Value:
    """Concatenates a power of two of vectors."""
    while len(parts) > 1:
        parts = [a.pick(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    a, b = map(Value, matched(yes, no))
    if condition.lanes:
        a, b = a.spread(condition.lanes), b.spread(condition.lanes)
    return Value(NOW.builder.select(condition.ir, a.ir, b.ir))


def call(name: str, result: ir.Type, *arguments: Value) -> Value:
    """Calls one of LLVM's intrinsics."""
    module, values = NOW.builder.module, [argument.ir for argument in arguments]
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [value.type for value in values]), name)
    return Value(NOW.builder.call(module.globals[name], values))


def suffix(of: ir.Type) -> str:
    """Returns the name by which an intrinsic says its type."""
    return f"v{of.count}{suffix(of.element)}" if isinstance(of, ir.VectorType) else "f32" if of == F32 else str(of)


def element_of(dtype: torch.dtype) -> ir.Type:
    """Floats of fewer than 32 bits are loaded and stored as integers."""
    return F32 if dtype == torch.float32 else ir.IntType(8 * dtype.itemsize)
