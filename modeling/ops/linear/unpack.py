"""How kernels read a `Matrix` as it is stored. Each format is a few lines from a tile of its codes to numbers.

They use shifts and masks alone, so they run from sm_80 on and in Triton's interpreter. Two codes at a time become the
two 16-bit floats of a word. A small float's bits are moved into the fields of the wider one, which gives its value
times a fixed power of two, since subnormal codes land on subnormals. So e4m3's two NaN codes read as 480.
"""

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error


@triton.jit
def _columns(start: int, DEPTH: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    """The tile's columns in units of EACH."""
    return start // EACH + tl.arange(0, DEPTH // EACH)[None, :]


@triton.jit
def _load(at: tl.tensor, column: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """0 from column `count` on. Most widths are whole tiles, and need no mask."""
    return tl.load(at) if (column.numel - 1) & count == 0 else tl.load(at, column < count, 0)


@triton.jit
def _pairs(
    CODES: tl.tensor, row: tl.tensor, start: int, depth: tl.constexpr, DEPTH: tl.constexpr, PAIR: tl.constexpr
) -> tl.tensor:
    """Two neighbouring codes in the low bits of each word."""
    column = _columns(start, DEPTH, 2)
    return _load(CODES.to(tl.pointer_type(PAIR)) + row * (depth // 2) + column, column, depth // 2).to(tl.uint32)


@triton.jit
def _in_turn(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(first, second), (first.shape[0], 2 * first.shape[1]))


@triton.jit
def _halves(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return _in_turn(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def _e4m3(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    shift: tl.constexpr = HALF.fp_mantissa_width - 3
    apart = pairs | pairs << 8
    return _halves(apart << 8 & 0x80008000 | apart << shift & 0x7F007F << shift, HALF) * 2.0 ** (HALF.exponent_bias - 7)


@triton.jit
def _e2m1(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    shift: tl.constexpr = HALF.fp_mantissa_width - 1
    signs, sizes = pairs * 0x1001000 & 0x80008000, pairs * (0x1001 << shift) & 0x70007 << shift
    return _halves(signs | sizes, HALF) * 2.0 ** (HALF.exponent_bias - 1)


@triton.constexpr_function
def _unit_exponent(half: tl.dtype) -> int:
    """The bits of the power of two from which a float's last bit counts one."""
    return (half.exponent_bias + half.fp_mantissa_width) << half.fp_mantissa_width


@triton.jit
def _int4(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The low nibble of each half, plus 2 ^ HALF's mantissa bits."""
    return _halves(words & 0xF000F | _unit_exponent(HALF) * 0x10001, HALF)


@triton.jit
def _by_chunk(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (like.shape[0], like.shape[1], values.shape[1] // like.shape[1]))


@triton.jit
def _scaled(values: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each chunk of columns times its factor, rounded once."""
    if values.dtype != dtype or factors.dtype != dtype:
        values, factors = values.to(tl.float32), factors.to(tl.float32)
    return tl.reshape(_by_chunk(values, factors) * factors[:, :, None], values.shape).to(dtype)


@triton.jit
def _less(values: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """`_int4`'s values less each chunk's zero point."""
    zeros = (zeros | _unit_exponent(values.dtype)).to(tl.uint16).to(values.dtype, bitcast=True)
    return tl.reshape(_by_chunk(values, zeros) - zeros[:, :, None], values.shape)


@triton.jit
def _awq_nibbles(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Nibbles j and j + 4 of a word are neighbours."""
    words = words.to(tl.uint32)
    return _int4(_in_turn(_in_turn(words, words >> 8), _in_turn(words >> 4, words >> 12)), HALF)


@triton.jit
def _awq(
    T: tl.tuple, first: int, outputs: int, start: int, depth: tl.constexpr, group: tl.constexpr, CHUNK: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, HALF: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """It is stored transposed, with eight outputs in a word."""
    column, chunk = start + tl.arange(0, DEPTH)[:, None], tl.trans(_columns(start, DEPTH, CHUNK))
    row, eighth, block = _columns(first, OUTPUTS, 1), _columns(first, OUTPUTS, 8), chunk // (group // CHUNK)
    words = tl.load(T[0] + column * (outputs // 8) + eighth, (column < depth) & (eighth < outputs // 8), 0)
    zeros = tl.load(T[2] + block * (outputs // 8) + eighth, (chunk < depth // CHUNK) & (eighth < outputs // 8), 0)
    factors = tl.load(T[1] + block * outputs + row, (chunk < depth // CHUNK) & (row < outputs), 0.0)
    values = tl.reshape(_awq_nibbles(words, HALF), (DEPTH // CHUNK, CHUNK, OUTPUTS))
    values = (values - _awq_nibbles(zeros, HALF)[:, None, :]).to(tl.float32) * factors.to(tl.float32)[:, None, :]
    return tl.trans(tl.reshape(values, (DEPTH, OUTPUTS)).to(dtype))


@triton.jit
def read_tile(
    T: tl.tuple, first: int, outputs: int, start: int, LAYOUT: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights (OUTPUTS, DEPTH) from row `first` and column `start` on, without `row_scales`.

    Those beyond the matrix are finite and mean nothing. T and LAYOUT are a Matrix's `arguments` and `layout`.
    A chunk is some columns that share their scale.
    """
    FORMAT: tl.constexpr = LAYOUT[0]
    depth: tl.constexpr = LAYOUT[1]
    group: tl.constexpr = LAYOUT[2]
    CHUNK: tl.constexpr = min(DEPTH, group & -group, depth & -depth)
    HALF: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    blocks: tl.constexpr = (depth + group - 1) // group
    chunks: tl.constexpr = depth // CHUNK
    row, chunk = tl.minimum(first + tl.arange(0, OUTPUTS)[:, None], outputs - 1), _columns(start, DEPTH, CHUNK)
    block = chunk // (group // CHUNK)
    if FORMAT == "dense":
        column = _columns(start, DEPTH, 1)
        tile = _load(T[0] + row * depth + column, column, depth)
    elif FORMAT == "e4m3" or FORMAT == "e4m3_rows" or FORMAT == "e4m3_blocks":
        tile = _e4m3(_pairs(T[0], row, start, depth, DEPTH, tl.uint16), HALF)
        if FORMAT == "e4m3_blocks" or (FORMAT == "e4m3_rows" and blocks > 1):
            scale_row = row // group if FORMAT == "e4m3_blocks" else row
            tile = _scaled(tile, _load(T[1] + scale_row * blocks + block, chunk, chunks), dtype)
    elif FORMAT == "nvfp4" or FORMAT == "nvfp4_divided" or FORMAT == "mxfp4":
        tile = _e2m1(_pairs(T[0], row, start, depth, DEPTH, tl.uint8), HALF)
        scales = _load(T[1] + row * blocks + block, chunk, chunks).to(tl.uint32)
        if FORMAT == "mxfp4":
            factors = tl.maximum(scales << 23, 1 << 22).to(tl.float32, bitcast=True)
            tile = _scaled(tile, factors.to(tl.bfloat16) if dtype == tl.bfloat16 else factors, dtype)
        else:
            factors = (scales << 24 & 0x80000000 | scales << 20 & 0x7F00000).to(tl.float32, bitcast=True) * 2.0**120
            tile = _scaled(tile, factors.to(HALF), dtype)
    elif FORMAT == "int4":
        tile = _int4(_pairs(T[0], row, start, depth, DEPTH, tl.uint8) * 0x1001, HALF)
        if len(T) == 3:
            tile = _less(tile, _load(T[2] + row // 8 * blocks + block, chunk, chunks) >> row % 8 * 4 & 15)
        else:
            tile -= 2.0**HALF.fp_mantissa_width + 8
        tile = _scaled(tile, _load(T[1] + row * blocks + block, chunk, chunks), dtype)
    elif FORMAT == "table":  # bitsandbytes' NF4 and FP4
        pairs = _pairs(T[0], row, start, depth, DEPTH, tl.uint8)
        place = (row * chunks + chunk) // (group // CHUNK)  # a block runs on into the next row
        factors = _load(T[1] + place, chunk, chunks)
        if len(T) == 6:
            nested = _load(T[4] + place // 256, chunk, chunks)
            factors = tl.load(T[3] + factors.to(tl.uint32)) * nested + tl.load(T[5])
        tile = _in_turn(tl.load(T[2] + (pairs >> 4)), tl.load(T[2] + (pairs & 15)))
        tile = _scaled(tile, factors, dtype)
    elif FORMAT == "gptq" or FORMAT == "gptq_v2":
        column = _columns(start, DEPTH, 2)
        pairs = T[0].to(tl.pointer_type(tl.uint8)) + (column // 4 * outputs + row) * 4 + column % 4
        tile = _int4(_load(pairs, column, depth // 2).to(tl.uint32) * 0x1001, HALF)
        zeros = _load(T[2] + block * (outputs // 8) + row // 8, chunk, chunks)
        tile = _less(tile, zeros + (0x11111111 if FORMAT == "gptq" else 0) >> row % 8 * 4 & 15)
        tile = _scaled(tile, _load(T[1] + block * outputs + row, chunk, chunks), dtype)
    else:
        tl.static_assert(FORMAT == "awq")
        tile = _awq(T, first, outputs, start, depth, group, CHUNK, OUTPUTS, DEPTH, HALF, dtype)
    return tile.to(dtype)


@triton.jit
def row_scales(T: tl.tuple, first: int, outputs: int, LAYOUT: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tensor:
    """The float32 factors (OUTPUTS, 1) that hold for a whole row, and so can wait for the row's sum."""
    row, scales = first + tl.arange(0, OUTPUTS)[:, None], tl.full((OUTPUTS, 1), 1.0, tl.float32)
    if LAYOUT[0] == "e4m3":
        scales *= tl.load(T[1]).to(tl.float32)
    elif LAYOUT[0] == "e4m3_rows" and LAYOUT[1] <= LAYOUT[2]:
        scales *= tl.load(T[1] + row, row < outputs, 0.0).to(tl.float32)
    elif LAYOUT[0] == "nvfp4":
        scales *= tl.load(T[2]).to(tl.float32)
    elif LAYOUT[0] == "nvfp4_divided":
        scales /= tl.load(T[2]).to(tl.float32)
    return scales


@triton.jit
def multiply(
    x_rows: tl.tensor, T: tl.tuple, first: int, outputs: int, begin: int, end: int,
    LAYOUT: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The float32 products (OUTPUTS, rows), over the columns from `begin` to `end`, with the rows that begin at x_rows.

    The weights are the left operand, since Hopper's instruction needs 64 rows there.
    """
    total = tl.zeros((OUTPUTS, x_rows.shape[0]), tl.float32)
    for start in range(begin, end, DEPTH):
        start = tl.multiple_of(start, DEPTH)
        column = start + tl.arange(0, DEPTH)[:, None]
        x = _load(x_rows[None, :] + column, column, LAYOUT[1])
        tile = read_tile(T, first, outputs, start, LAYOUT, OUTPUTS, DEPTH, x.dtype)
        total = tl.dot(tile, x, total, input_precision="ieee")
    return total * row_scales(T, first, outputs, LAYOUT, OUTPUTS)
