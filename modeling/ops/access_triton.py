"""How kernels read the address table and the sequences' records that access.py describes.

Step kernels load a state before they await their inputs. That is safe because the pass before wrote it last.
They await their inputs even for a padding record, or the next kernel could overtake the one before.
"""

from .access import COLUMNS, CONV, COUNT, EARLIER, LOG, LOGGED, PAST, SLOT, START, STATE

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_COLUMNS, _SLOT, _START, _COUNT, _PAST, _LOGGED, _EARLIER = map(
    tl.constexpr, (COLUMNS, SLOT, START, COUNT, PAST, LOGGED, EARLIER)
)
STATE_AT, LOG_AT, CONV_AT = map(tl.constexpr, (STATE, LOG, CONV))
_SEARCHED = tl.constexpr(32)  # records that `find_chunk` looks at together


@triton.jit
def address(table: tl.tensor, column: int, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(table + column).to(tl.pointer_type(dtype)), 16)


@triton.jit
def is_kept(table: tl.tensor) -> tl.tensor:
    """Whether a recurrent layer has storage. In a forward without a cache it has none."""
    return tl.load(table + STATE_AT) != 0


@triton.jit
def record(records: tl.tensor, sequence: int) -> tuple:
    """The sequence's slot and first token in int64, and its count and past in int32."""
    at = records + sequence * _COLUMNS
    return (
        tl.load(at + _SLOT),
        tl.load(at + _START),
        tl.load(at + _COUNT).to(tl.int32),
        tl.load(at + _PAST).to(tl.int32),
    )


@triton.jit
def logged_tokens(records: tl.tensor, sequence: int) -> tl.tensor:
    return tl.load(records + sequence * _COLUMNS + _LOGGED).to(tl.int32)


@triton.jit
def earlier_tokens(records: tl.tensor, sequence: int) -> tl.tensor:
    return tl.load(records + sequence * _COLUMNS + _EARLIER)


@triton.jit
def _chunk_counts(records: tl.tensor, first: int, end: int, size: int, WEIGHT: tl.constexpr) -> tl.tensor:
    sequence = first + tl.arange(0, _SEARCHED)
    return tl.cdiv(tl.load(records + sequence * _COLUMNS + _COUNT, sequence < end, 0).to(tl.int32) * WEIGHT, size)


@triton.jit
def chunks_before(records: tl.tensor, sequence: int, size: int) -> tl.tensor:
    total = 0
    for first in range(0, sequence, _SEARCHED):
        total += tl.sum(_chunk_counts(records, first, sequence, size, 1))
    return total


@triton.jit
def find_chunk(records: tl.tensor, sequences: int, chunk: int, size: int, WEIGHT: tl.constexpr = 1) -> tuple:
    """Each sequence is cut into chunks of `size` items, WEIGHT to a token, and all chunks are numbered in turn.

    Returns the sequence of chunk number `chunk`, and its first item there. A grid has room for every way to divide
    the tokens, so a chunk may be spare. It then begins beyond the last sequence's items.
    """
    sequence, before, total = 0, 0, 0
    for first in range(0, sequences - 1, _SEARCHED):
        chunks = _chunk_counts(records, first, sequences - 1, size, WEIGHT)
        passed = (total + tl.cumsum(chunks, 0) <= chunk) & (first + tl.arange(0, _SEARCHED) < sequences - 1)
        sequence += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, chunks, 0))
        total += tl.sum(chunks)
    return sequence, (chunk - before) * size


@triton.jit
def load_float(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def rms(x: tl.tensor, size: int, eps: float) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) / size + eps)
