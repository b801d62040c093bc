"""How kernels read a `Weight` as it is stored. Each format is a few lines from a tile of its codes to numbers.

All but bitsandbytes' codebook use only shifts and masks, so they run from sm_80 on and in Triton's interpreter. One
mask takes a code from each half of a 32-bit word, and the two become 16-bit floats side by side. So a word's columns
come out shuffled: eight nibbles as 0, 4, 1, 5, 2, 6, 3, 7, and four bytes as 0, 2, 1, 3.

A small float's bits are moved into the fields of the wider one, which gives its value times a fixed power of two, since
subnormal codes land on subnormals. So e4m3's two NaN codes read as 480.
"""

from ..access_triton import address

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

# NVFP4's tiles are divided by this, so that one 16-bit factor can hold both a scale and `_e2m1`'s power of two.
_NVFP4_HEADROOM = tl.constexpr(256.0)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter has no assembly


@triton.jit
def table_row(LIKE: tl.tuple, TABLE: tl.tensor, index: int) -> tl.tuple:
    """Returns one expert's tensors from its row of the pointer table. They have the types of LIKE's tensors."""
    tensors: tl.tuple = ()
    for i in tl.static_range(len(LIKE)):
        tensors += (address(TABLE + index * len(LIKE), i, LIKE[i].dtype.element_ty),)
    return tensors


@triton.jit
def columns_from(start: int, BLOCK_K: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    """Returns the indices of the tile's columns, counted in units of EACH columns."""
    return start // EACH + tl.arange(0, BLOCK_K // EACH)[None, :]


@triton.jit
def load_columns(at: tl.tensor, column: tl.tensor, count: tl.constexpr, inside: tl.tensor = None) -> tl.tensor:
    """Loads zeros where `inside` is false, or without it from column `count` on. Whole tiles need no mask."""
    if inside is not None:
        values = tl.load(at, inside, 0)
    else:
        values = tl.load(at) if (column.numel - 1) & count == 0 else tl.load(at, column < count, 0)
    return values


@triton.jit
def transposed(x: tl.tensor, A: tl.constexpr, B: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    """Takes each row as matrices of A by B items, an item being EACH columns, and transposes those."""
    matrices = tl.reshape(x, (x.shape[0], x.shape[1] // (A * B * EACH), A, B, EACH))
    return tl.reshape(tl.permute(matrices, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def _in_turn(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(first, second), (first.shape[0], 2 * first.shape[1]))


@triton.jit
def halves_of(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return _in_turn(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def _four_in_turn(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return _in_turn(_in_turn(first, third), _in_turn(second, fourth))


@triton.jit
def _e4m3_bits(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Moves the high byte of each half of a word into the fields of a HALF."""
    shift: tl.constexpr = 11 - HALF.fp_mantissa_width
    return words & 0x80008000 | words >> shift & 0x7F007F00 >> shift


@triton.jit
def _e4m3(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    bits = _in_turn(_e4m3_bits(words << 8, HALF), _e4m3_bits(words, HALF))
    return halves_of(bits, HALF) * 2.0 ** (HALF.exponent_bias - 7)


@triton.jit
def _e2m1_bits(words: tl.tensor, AT: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Moves the nibble at bit AT of each half of a word into the fields of a HALF."""
    shift: tl.constexpr = HALF.fp_mantissa_width - 1
    nibbles = words & 0xF000F << AT
    if shift <= 8:  # the copies for the sign and for the rest do not overlap, so one multiplication makes both
        copies = nibbles * (1 << 12 - AT | 1 << shift - AT)
    else:
        copies = nibbles << 12 - AT & 0x80008000 | nibbles << shift - AT
    return copies & (0x8000 | 7 << shift) * 0x10001


@triton.jit
def _e2m1(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Returns the 4-bit floats times 2 ^ (1 - HALF's exponent bias)."""
    bits = _four_in_turn(
        _e2m1_bits(words, 0, HALF), _e2m1_bits(words, 4, HALF), _e2m1_bits(words >> 8, 0, HALF),
        _e2m1_bits(words >> 8, 4, HALF),
    )  # fmt: skip
    return halves_of(bits, HALF)


@triton.constexpr_function
def _unit_exponent(half: tl.dtype) -> int:
    """Returns the bits of the power of two at which the float's last mantissa bit is worth 1."""
    return (half.exponent_bias + half.fp_mantissa_width) << half.fp_mantissa_width


@triton.jit
def _int4(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Returns the nibbles plus 2 ^ HALF's mantissa bits."""
    words = words.to(tl.uint32)
    nibbles = _four_in_turn(words, words >> 4, words >> 8, words >> 12) & 0xF000F
    return halves_of(nibbles | _unit_exponent(HALF) * 0x10001, HALF)


@triton.jit
def _by_chunk(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (like.shape[0], like.shape[1], values.shape[1] // like.shape[1]))


@triton.jit
def _scaled(values: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Multiplies each chunk of columns by its factor, and rounds once."""
    if values.dtype != dtype or factors.dtype != dtype:
        values, factors = values.to(tl.float32), factors.to(tl.float32)
    # Without the addition, ptxas swaps the halves of each word before and after it multiplies them.
    return tl.reshape(_by_chunk(values, factors) * factors[:, :, None] + 0.0, values.shape).to(dtype)


@triton.jit
def _less(values: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """Subtracts each chunk's zero point from `_int4`'s values."""
    zeros = (zeros | _unit_exponent(values.dtype)).to(tl.uint16).to(values.dtype, bitcast=True)
    return tl.reshape(_by_chunk(values, zeros) - zeros[:, :, None], values.shape)


@triton.jit
def _awq(
    T: tl.tuple, first: int, N: int, start: int, K: tl.constexpr, group: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Reads a tile of AWQ, which is stored transposed. A word's eight outputs are in the order that `_int4` undoes."""
    CHUNK: tl.constexpr = min(BLOCK_K, group & -group, K & -K)
    HALF: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    column, chunk = start + tl.arange(0, BLOCK_K)[:, None], tl.trans(columns_from(start, BLOCK_K, CHUNK))
    row, eighth, block = columns_from(first, BLOCK_N, 1), columns_from(first, BLOCK_N, 8), chunk // (group // CHUNK)
    words = tl.load(T[0] + column * (N // 8) + eighth, (column < K) & (eighth < N // 8), 0)
    zeros = tl.load(T[2] + block * (N // 8) + eighth, (chunk < K // CHUNK) & (eighth < N // 8), 0)
    factors = tl.load(T[1] + block * N + row, (chunk < K // CHUNK) & (row < N), 0.0)
    values = tl.reshape(_int4(words, HALF), (BLOCK_K // CHUNK, CHUNK, BLOCK_N))
    values = (values - _int4(zeros, HALF)[:, None, :]).to(tl.float32) * factors.to(tl.float32)[:, None, :]
    return tl.trans(tl.reshape(values, (BLOCK_K, BLOCK_N)).to(dtype))


@triton.jit
def _looked_up(CODEBOOK: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Returns CODEBOOK[codes & 15]. Each thread holds one entry, and a warp shuffle ignores a code's high bits."""
    if _INTERPRETED:
        values = tl.load(CODEBOOK + (codes & 15))
    else:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        entry = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [CODEBOOK + lane % 16], tl.float32, True, 1
        )
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;"
        values = tl.inline_asm_elementwise(shuffle, "=f,f,r", [entry, codes], tl.float32, True, 1)
    return values


@triton.jit
def _nibbles(words: tl.tensor) -> tl.tensor:
    """Moves each nibble to the low bits of a word of its own. bitsandbytes stores a byte's high nibble first."""
    high = _four_in_turn(words >> 4, words >> 12, words >> 20, words >> 28)
    return _in_turn(high, _four_in_turn(words, words >> 8, words >> 16, words >> 24))


@triton.jit
def load_stored(
    T: tl.tuple, row: tl.tensor, N: int, start: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, inside: tl.tensor
) -> tl.tuple:
    """Loads what is stored for BLOCK_K columns of each row: the codes, and then each chunk's scale or zero point.

    A chunk is a run of columns that share a scale. With `inside`, each row has its own `start`, and is read whole or
    not at all.
    """
    FORMAT: tl.constexpr = LAYOUT[0]
    K: tl.constexpr = LAYOUT[1]
    group: tl.constexpr = LAYOUT[2]
    CHUNK: tl.constexpr = min(BLOCK_K, group & -group, K & -K)
    EACH: tl.constexpr = 1 if FORMAT == "dense" else 2 if FORMAT == "pairs" else 4 if LAYOUT[3] == 4 else 8
    blocks: tl.constexpr = (K + group - 1) // group
    chunks: tl.constexpr = K // CHUNK
    column, chunk = columns_from(start, BLOCK_K, EACH), columns_from(start, BLOCK_K, CHUNK)
    block, CODES = chunk // (group // CHUNK), T[0] if FORMAT == "dense" else T[0].to(tl.pointer_type(tl.uint32))
    if FORMAT == "gptq" or FORMAT == "gptq_v2":
        stored: tl.tuple = (
            load_columns(CODES + column * N + row, column, K // 8, inside),
            load_columns(T[1] + block * N + row, chunk, chunks, inside),
            load_columns(T[2] + block * (N // 8) + row // 8, chunk, chunks, inside),
        )
    else:
        stored = (load_columns(CODES + row * (K // EACH) + column, column, K // EACH, inside),)
        if FORMAT == "codebook":
            place = (row * chunks + chunk) // (group // CHUNK)  # a block runs on into the next row
            stored += (load_columns(T[1] + place, chunk, chunks, inside),)
            if len(T) == 6:
                stored += (load_columns(T[4] + place // 256, chunk, chunks, inside),)
        elif FORMAT == "e4m3_blocks":
            stored += (load_columns(T[1] + row // group * blocks + block, chunk, chunks, inside),)
        elif (FORMAT == "nvfp4" or FORMAT == "nvfp4_divided") and inside is not None:  # loads two scales at once
            stored += (tl.load(T[1].to(tl.pointer_type(tl.uint16)) + row * (K // 32) + start // 32, inside, 0),)
        elif EACH == 8 or FORMAT == "mxfp8" or (FORMAT == "e4m3_rows" and blocks > 1):
            stored += (load_columns(T[1] + row * blocks + block, chunk, chunks, inside),)
            if FORMAT == "int4" and len(T) == 3:
                stored += (load_columns(T[2] + row // 8 * blocks + block, chunk, chunks, inside),)
    return stored


@triton.jit
def _nvfp4_factors(scales: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Converts e4m3 scales, one to a byte or two to 16 bits, to factors that also undo `_e2m1`'s power of two."""
    if scales.dtype == tl.uint16:
        bits = scales.to(tl.uint32)
        factors = halves_of(_e4m3_bits(bits << 8 | bits << 16, HALF), HALF) * 2.0 ** (HALF.exponent_bias - 7)
    else:
        factors = (scales.to(tl.int8).to(tl.uint32) << 20 & 0x87F00000).to(tl.float32, bitcast=True) * 2.0**120
    return (factors * (2.0 ** (HALF.exponent_bias - 1) / _NVFP4_HEADROOM)).to(HALF)


@triton.jit
def unpacked(stored: tl.tuple, T: tl.tuple, row: tl.tensor, LAYOUT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Converts what `load_stored` returned to weights, without their `row_scales`."""
    FORMAT: tl.constexpr = LAYOUT[0]
    HALF: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    if FORMAT == "dense":
        tile = stored[0]
    elif FORMAT == "pairs":  # dense weights come as words, since Triton would take 16-bit values apart in a loop
        tile = halves_of(stored[0], HALF)
    elif FORMAT == "e4m3" or FORMAT == "e4m3_rows" or FORMAT == "e4m3_blocks":
        tile = _e4m3(stored[0], HALF)
        if len(stored) == 2:
            tile = _scaled(tile, stored[1], dtype)
    elif FORMAT == "nvfp4" or FORMAT == "nvfp4_divided":
        tile = _scaled(_e2m1(stored[0], HALF), _nvfp4_factors(stored[1], HALF), dtype)
    elif FORMAT == "mxfp4" or FORMAT == "mxfp8":
        factors = tl.maximum(stored[1].to(tl.uint32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        tile = _e4m3(stored[0], HALF) if FORMAT == "mxfp8" else _e2m1(stored[0], HALF) * 2.0 ** (HALF.exponent_bias - 1)
        tile = _scaled(tile, factors.to(tl.bfloat16) if dtype == tl.bfloat16 else factors, dtype)
    elif FORMAT == "codebook":  # bitsandbytes' NF4 and FP4
        factors = stored[1]
        if len(stored) == 3:
            factors = tl.load(T[3] + factors.to(tl.uint32)) * stored[2] + tl.load(T[5])
        tile = _scaled(_looked_up(T[2], _nibbles(stored[0])), factors, dtype)
    else:
        tl.static_assert(FORMAT == "int4" or FORMAT == "gptq" or FORMAT == "gptq_v2")
        tile = _int4(stored[0], HALF)
        if len(stored) == 3:
            tile = _less(tile, stored[2] + (0x11111111 if FORMAT == "gptq" else 0) >> row % 8 * 4 & 15)
        else:
            tile -= 2.0**HALF.fp_mantissa_width + 8
        tile = _scaled(tile, stored[1], dtype)
    return tile.to(dtype)


@triton.jit
def read_tile(
    T: tl.tuple, first: int, N: int, start: int, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the weights (BLOCK_N, BLOCK_K) from row `first` and column `start` on, without their `row_scales`.

    The columns are shuffled as `Format.shuffled` says. Values beyond the matrix are finite and mean nothing. T and
    LAYOUT are the weight's `arguments` and `layout`.
    """
    if LAYOUT[0] == "awq":
        tile = _awq(T, first, N, start, LAYOUT[1], LAYOUT[2], BLOCK_N, BLOCK_K, dtype)
    else:
        row = tl.minimum(first + tl.arange(0, BLOCK_N)[:, None], N - 1)
        tile = unpacked(load_stored(T, row, N, start, LAYOUT, BLOCK_K, None), T, row, LAYOUT, dtype)
    return tile


@triton.jit
def read_codes(
    T: tl.tuple, first: int, N: int, start: int, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Returns a tile of an FP8 weight's codes as e4m3, with zeros from column K on."""
    row, column = tl.minimum(first + tl.arange(0, BLOCK_N)[:, None], N - 1), columns_from(start, BLOCK_K, 1)
    at = T[0].to(tl.pointer_type(tl.float8e4nv)) + (row * K + column)
    return tl.load(at, column < K, 0.0) if K % BLOCK_K else tl.load(at)


@triton.jit
def block_scales(T: tl.tuple, first: int, N: int, start: int, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Returns the float32 scales (BLOCK_N, 1) of an FP8 weight's tile, whose columns have to share them."""
    row, blocks = tl.minimum(first + tl.arange(0, BLOCK_N)[:, None], N - 1), tl.cdiv(LAYOUT[1], LAYOUT[2])
    if LAYOUT[0] == "e4m3_blocks":
        row //= LAYOUT[2]
    return tl.load(T[1] + row * blocks + start // LAYOUT[2]).to(tl.float32)


@triton.jit
def row_scales(T: tl.tuple, first: int, N: int, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Returns the float32 scales (BLOCK_N, 1) that hold for a whole row, and so can be applied after its sum."""
    row, scales = first + tl.arange(0, BLOCK_N)[:, None], tl.full((BLOCK_N, 1), 1.0, tl.float32)
    if LAYOUT[0] == "e4m3":
        scales *= tl.load(T[1]).to(tl.float32)
    elif LAYOUT[0] == "e4m3_rows" and LAYOUT[1] <= LAYOUT[2]:
        scales *= tl.load(T[1] + row, row < N, 0.0).to(tl.float32)
    elif LAYOUT[0] == "nvfp4":
        scales *= _NVFP4_HEADROOM * tl.load(T[2]).to(tl.float32)
    elif LAYOUT[0] == "nvfp4_divided":
        scales *= _NVFP4_HEADROOM / tl.load(T[2]).to(tl.float32)
    return scales
