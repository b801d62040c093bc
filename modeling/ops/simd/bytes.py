"""The two operations on bytes for which CPUs have instructions of their own: dot products and table lookups."""

from collections.abc import Callable, Sequence

from .values import I8, I16, I32, LANES, NOW, Target, Value, call, constant, joined, typed, where

VNNI, VNNI_256, AVX2, ARM, PORTABLE = "AVX-512 VNNI", "AVX-VNNI", "AVX2", "Arm's dot product", "portable vectors"


def path(cpu: Target) -> str:
    """Names the instructions that multiply bytes on this CPU."""
    paths = {"avx512vnni": VNNI, "avxvnni": VNNI_256, "avx2": AVX2, "dotprod": ARM}
    return next((name for feature, name in paths.items() if cpu.has(feature)), PORTABLE)


def takes_whole_bytes(cpu: Target) -> bool:
    """Whether `dot` takes unsigned codes above 127. Otherwise such codes have to be made signed."""
    return path(cpu) in (VNNI, VNNI_256)


def _in_parts(count: int, function: Callable[..., Value], *values: Value) -> Value:
    size = LANES // count
    return joined([function(*(x.pick(range(at, at + size)) for x in values)) for at in range(0, LANES, size)])


def dot(total: Value, codes: Value, x: Value, signed: bool) -> Value:
    """Adds to each int32 lane the dot product of its four bytes of `codes` with the four signed bytes of x."""
    x, kind = x.spread(), path(NOW.target)
    if kind in (VNNI, VNNI_256):
        name = f"llvm.x86.avx512.vpdpbusd.{512 if kind == VNNI else 256}"
        return _in_parts(1 if kind == VNNI else 2, lambda *parts: call(name, parts[0].type, *parts), total, codes, x)
    if kind == ARM:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return _in_parts(4, lambda t, a, b: call(name, t.type, t, a.bits_as(I8), b.bits_as(I8)), total, codes, x)
    if kind == AVX2:
        return total + _in_parts(2, lambda a, b: _dot_in_avx2(a.bits_as(I8), b.bits_as(I8), signed), codes, x)
    a, b = codes.bits_as(I16), x.bits_as(I16)
    for shift in (8, 0):  # the even bytes and then the odd ones, whose products fit into 16 bits
        products = ((a << shift).shifted_with_sign(8) * (b << shift).shifted_with_sign(8)).bits_as(I32)
        total = total + (products << 16).shifted_with_sign(16) + products.shifted_with_sign(16)
    return total


def _dot_in_avx2(codes: Value, x: Value, signed: bool) -> Value:
    """The sum of two products fits into 16 bits, because no code exceeds 128 in size."""
    if signed:
        codes, x = (call("llvm.x86.avx2.psign.b", codes.type, value, codes) for value in (codes, x))
    pairs = call("llvm.x86.avx2.pmadd.ub.sw", typed(I16, 16), codes, x)
    return call("llvm.x86.avx2.pmadd.wd", typed(I32, 8), pairs, constant(1, I16, 16))


def look_up(table: Sequence[int], words: Value) -> Value:
    """Replaces each byte of int32 lanes, which is below 16, by that entry of the table."""

    def shuffled(name: str, count: int) -> Value:
        entries = constant(list(table) * (4 // count), I8)
        return _in_parts(count, lambda x: call(name, entries.type, entries, x.bits_as(I8)).bits_as(I32), words)

    if NOW.target.has("avx512bw"):
        return shuffled("llvm.x86.avx512.pshuf.b.512", 1)
    if NOW.target.has("avx2"):
        return shuffled("llvm.x86.avx2.pshuf.b", 2)
    if path(NOW.target) == ARM:
        return shuffled("llvm.aarch64.neon.tbl1.v16i8", 4)
    choices = [constant(entry, I8, 4 * LANES) for entry in table]
    for bit in (1, 2, 4, 8):
        clear = (words.bits_as(I8) & bit).equals(0)
        choices = [where(clear, even, odd) for even, odd in zip(choices[::2], choices[1::2])]
    return choices[0].bits_as(I32)
