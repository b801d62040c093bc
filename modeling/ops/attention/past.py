"""Attention of a prompt's chunk on the bulk of a long past. That needs no mask, and cuDNN is the fastest at it.

cuDNN takes 60 to 120 ms to plan a shape that is new to a thread. So a call takes a fixed number of queries, which fill
the GPU once, and the keys are rounded down to a few lengths. Our own kernel takes the other keys, and merges both.
"""

from collections.abc import Sequence

from torch import Tensor

from ...compat.torch_ops import cudnn_attention
from ..access import Chunk
from ..launch import processors
from .flash import aligned, cudnn_serves

LEAST_PAST, LEAST_CHUNK = 16384, 2048  # tokens. A paced pass has fewer, and a plan would hold up its streams
LENGTH_BITS = 4  # the leading bits that a length of keys keeps
TILE = 128  # the queries of one head that a multiprocessor takes
_MOST_REPEATED = 0.2  # of a chunk's queries: its last call overlaps the one before


def _by_head(x: Tensor) -> Tensor:
    """Turns (tokens, heads, size) into (1, heads, tokens, size)."""
    return aligned(x)[None].transpose(1, 2)


def attend_past(
    q: Tensor, k: Tensor, v: Tensor, chunks: Sequence[Chunk], scale: float, out: Tensor, log_sums: Tensor
) -> list[int]:
    """Returns how many of each chunk's first keys it has taken. All tensors are (tokens, heads, ...).

    For a chunk with any, it writes the result to `out`, and the natural log of the sum of weights to `log_sums`.
    """
    block, taken, origin = max(1, processors(q.device) // q.shape[1]) * TILE, [0] * len(chunks), 0
    for number, (start, count, past) in enumerate(chunks):
        if past >= LEAST_PAST and count >= max(block, LEAST_CHUNK) and -count % block <= _MOST_REPEATED * count:
            dropped = max(0, past.bit_length() - LENGTH_BITS)
            length = past >> dropped << dropped
            keys, values = (_by_head(x[origin : origin + length]) for x in (k, v))
            if not cudnn_serves(_by_head(q[start : start + block]), keys, values, causal=False):
                break
            taken[number] = length
            for first in (*range(start, start + count - block, block), start + count - block):
                own = slice(first, first + block)
                mixed, sums = cudnn_attention(_by_head(q[own]), keys, values, scale, causal=False, log_sums=True)
                out[own], log_sums[own] = mixed[0].transpose(0, 1), sums.view(-1, block).T
        origin += past + count
    return taken
