"""What the attention kernels share: the paged entries, and one tile of the online softmax.

An entry is a token's keys for all heads and then its values. In latent attention it is the latent, which is key and
value at once, and then the rope part of the key. Scores are kept in base 2.

Narrow entries are e4m3. They are widened before each product, because the FP8 tensor cores' sums lose precision over
a long context. In a 16-bit model they become float16, which takes one instruction for two of them.
"""

from typing import NamedTuple

from torch import Tensor

from ..access import ENTRIES, PAGE_COLUMNS, PAGE_TABLE, page_size
from ..access_triton import address
from ..numerics import power_of_two

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

ENTRIES_AT, _PAGE_TABLE, _PAGE_COLUMNS = map(tl.constexpr, (ENTRIES, PAGE_TABLE, PAGE_COLUMNS))
_GRANULE = tl.constexpr(64)  # a part holds a multiple of this many keys
LOWEST = tl.constexpr(-1e30)  # the top score of a query that has seen no key yet; -inf would give NaN


class Operands(NamedTuple):
    """Queries, keys and values as (1, tokens, heads, size). Without v the keys are the values.

    rotary: the rope parts of latent attention's queries, and of its keys, (1, tokens, size).
    paired: the queries are half as wide as the keys, and even heads meet the first half, odd ones the second.
    """

    q: Tensor
    k: Tensor
    v: Tensor | None
    rotary: tuple[Tensor, Tensor] | None = None
    paired: bool = False

    def arguments(self) -> tuple[Tensor | tuple[int, ...] | None, ...]:
        """Q, K, V, Q_ROPE, K_ROPE, and a token's and a head's stride in each."""
        tensors = (self.q, self.k, self.v, *(self.rotary or (None, None)))
        return *tensors, tuple(stride for t in tensors for stride in ((0, 0) if t is None else t.stride()[1:3]))

    def constants(self, window: int | None) -> dict[str, int]:
        (kv_heads, size), value = self.k.shape[2:], (self.k if self.v is None else self.v).shape[3]
        rope = 0 if self.rotary is None else self.rotary[1].shape[-1]
        sizes = {"size": size, "value": value, "rope": rope}
        return {
            **sizes,
            **{name.upper(): max(16, power_of_two(n)) for name, n in sizes.items()},
            "kv_heads": kv_heads,
            "group": self.q.shape[2] // kv_heads,
            "PAIRED": self.paired,
            "WINDOW": window or 0,
            "PAGE": page_size(window),
        }


@triton.jit
def sequence_pages(table: tl.tensor, slot: tl.tensor, dtype: tl.constexpr, NARROW: tl.constexpr) -> tuple:
    """The layer's entries, and the slot's row of the page table."""
    pages = address(table, _PAGE_TABLE, tl.int32) + slot * tl.load(table + _PAGE_COLUMNS)
    return address(table, ENTRIES_AT, tl.float8e4nv if NARROW else dtype), pages


@triton.jit
def cells(
    pages: tl.tensor, position: tl.tensor, live: tl.tensor, WINDOW: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """The numbers of the entries that hold these positions of a sequence."""
    if WINDOW:
        position %= WINDOW
    return tl.load(pages + position // PAGE, live, 0).to(tl.int64) * PAGE + position % PAGE


@triton.jit
def key_parts(count: tl.tensor, past: tl.tensor, parts: int, WINDOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """How many cells this token sees, and how many of them a part takes. Their order in a window does not matter."""
    seen = tl.minimum(past + 1, WINDOW) if WINDOW else past + 1
    return tl.where(count > 0, seen, 0), tl.cdiv(seen, parts * _GRANULE) * _GRANULE


@triton.jit
def load_rows(rows: tl.tensor, live: tl.tensor, size: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """(len(rows), SIZE), from a pointer to each row's first value. Without `live`, all rows are."""
    d = tl.arange(0, SIZE)[None, :]
    if live is None:
        values = tl.load(rows[:, None] + d) if size == SIZE else tl.load(rows[:, None] + d, d < size, 0.0)
    else:
        values = tl.load(rows[:, None] + d, live[:, None] if size == SIZE else live[:, None] & (d < size), 0.0)
    return values


@triton.jit
def load_queries(
    Q: tl.tensor, Q_ROPE: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor, live: tl.tensor,
    size: tl.constexpr, rope: tl.constexpr, SIZE: tl.constexpr, ROPE: tl.constexpr, PAIRED: tl.constexpr,
    NARROW: tl.constexpr,
) -> tuple:  # fmt: skip
    rows = Q + token * strides[0] + head * strides[1]
    if PAIRED:
        d = tl.arange(0, SIZE)[None, :]
        q = tl.load(rows[:, None] + d % (size // 2), live[:, None] & (d // (size // 2) == head[:, None] % 2), 0.0)
    else:
        q = load_rows(rows, live, size, SIZE)
    q_rope = q
    if Q_ROPE is not None:
        q_rope = load_rows(Q_ROPE + token * strides[6] + head * strides[7], live, rope, ROPE)
    if NARROW and q.dtype == tl.bfloat16:
        q, q_rope = q.to(tl.float16), q_rope.to(tl.float16)
    return q, q_rope


@triton.jit
def entry_parts(
    entries: tl.tensor, cell: tl.tensor, kv_head: int, kv_heads: tl.constexpr, size: tl.constexpr, rope: tl.constexpr
) -> tuple:
    """Pointers to a head's key, its value and the rope part in these entries."""
    entry = entries + cell * (size + rope if rope else 2 * kv_heads * size)
    return entry + kv_head * size, entry + (kv_heads + kv_head) * size, entry + size


@triton.jit
def tile_scores(
    queries: tl.tuple, rows: tl.tuple, live: tl.tensor, size: tl.constexpr, value: tl.constexpr, rope: tl.constexpr,
    VALUE: tl.constexpr, SHARED: tl.constexpr,
) -> tuple:  # fmt: skip
    """The scores against, and the values of, the keys that `rows` points to: as from `entry_parts`."""
    dtype: tl.constexpr = queries[0].dtype
    k = load_rows(rows[0], live, size, queries[0].shape[1]).to(dtype)
    scores = tl.dot(queries[0], tl.trans(k), input_precision="ieee")
    if rope:
        k_rope = load_rows(rows[2], live, rope, queries[1].shape[1]).to(dtype)
        scores = tl.dot(queries[1], tl.trans(k_rope), scores, input_precision="ieee")
    return scores, k if SHARED else load_rows(rows[1], live, value, VALUE).to(dtype)


@triton.jit
def accumulate(
    scores: tl.tensor, v: tl.tensor, scale: float, top: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple:
    higher = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), mixed
