"""What the kernels of the Mamba-2 scan share: the table of steps and decays, and tiles of a chunk's tokens."""

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# The fields of the table that `ssd_steps` writes, (rows, heads, chunks, FIELDS, Q) in float32:
# STEP; the running sum of the log2 decays as COARSE + FINE; the decay FROM_START and TO_END of the chunk;
# TO_END times STEP (WEIGHT); and the derivatives of the step by dt (SLOPE) and of the log decay by the step (RATE).
STEP, COARSE, FINE, FROM_START, TO_END, WEIGHT, SLOPE, RATE, FIELDS = (tl.constexpr(i) for i in range(9))
WIPE = tl.constexpr(-200.0)  # a log2 decay that leaves exactly nothing in float32


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a b, with `a` rounded to b's dtype."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _tile(corner: tl.tensor, stride: int, rows: int, columns: int, R: tl.constexpr, C: tl.constexpr) -> tuple:
    """The pointers and the mask of an (R, C) tile, of which `rows` by `columns` exist."""
    i, j = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    return corner + i.to(tl.int64) * stride + j, (i < rows) & (j < columns)


@triton.jit
def load_tile(corner: tl.tensor, stride: int, rows: int, columns: int, R: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    pointers, mask = _tile(corner, stride, rows, columns, R, C)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_tile(corner: tl.tensor, stride: int, rows: int, columns: int, tile: tl.tensor) -> None:
    pointers, mask = _tile(corner, stride, rows, columns, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, mask)


@triton.jit
def field_of(entry: tl.tensor, field: int, Q: tl.constexpr) -> tl.tensor:
    return tl.load(entry + field * Q + tl.arange(0, Q))


@triton.jit
def decays_of(entry: tl.tensor, Q: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """(to, from): the decay between two tokens of a chunk, and 0 against the direction of time."""
    i, coarse, fine = tl.arange(0, Q), field_of(entry, COARSE, Q), field_of(entry, FINE, Q)
    logs = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    if TRANSPOSED:
        logs = tl.where(i[:, None] <= i[None, :], -logs, WIPE)
    else:
        logs = tl.where(i[:, None] >= i[None, :], logs, WIPE)
    return tl.exp2(logs)


@triton.jit
def place(OUTER: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's row, chunk, head or group, and first index along SIZE."""
    blocks = (SIZE + BLOCK - 1) // BLOCK
    chunk, outer = tl.program_id(0) // (blocks * OUTER), tl.program_id(0) // blocks % OUTER
    return tl.program_id(1).to(tl.int64), chunk.to(tl.int64), outer.to(tl.int64), tl.program_id(0) % blocks * BLOCK


@triton.jit
def own_heads(group: tl.tensor, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, BP: tl.constexpr) -> tuple:
    """The range of this program's part of a group, counted in blocks of heads."""
    each: tl.constexpr = H // G * ((P + BP - 1) // BP)
    first, share = group.to(tl.int32) * each, tl.cdiv(each, tl.num_programs(2))
    return first + tl.program_id(2) * share, first + tl.minimum((tl.program_id(2) + 1) * share, each)
