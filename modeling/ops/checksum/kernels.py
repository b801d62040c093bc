"""The Triton kernel of `checksums`. One launch reads all tensors, a chunk in each program."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..access_triton import address
from ..launch import launch
from ..numerics import ranges
from ..sampling.kernels import mixed
from ..transfer import upload

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

_CHUNK_BYTES, _BLOCK = 2**21, 4096


@triton.jit
def _checksums(chunks: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    """`chunks` holds each chunk's address and words. Each word counts with an odd weight that depends on its place."""
    chunk = chunks + 2 * tl.program_id(0)
    words, count = address(chunk, 0, tl.uint32), tl.load(chunk + 1).to(tl.int32)
    total, whole = tl.zeros((BLOCK,), tl.uint64), count // BLOCK * BLOCK
    for first in range(0, whole, BLOCK):
        i = first + tl.arange(0, BLOCK)
        total += tl.load(words + i).to(tl.uint64) * (mixed(i.to(tl.uint32)) | 1).to(tl.uint64)
    i = whole + tl.arange(0, BLOCK)
    total += tl.load(words + i, i < count, 0).to(tl.uint64) * (mixed(i.to(tl.uint32)) | 1).to(tl.uint64)
    tl.store(sums + tl.program_id(0), tl.sum(total, 0).to(tl.int64, bitcast=True))


def checksums_in_triton(tensors: Sequence[Tensor]) -> Tensor:
    addresses, sizes = np.array([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors], np.int64).T
    counts = -(-sizes // _CHUNK_BYTES)
    starts = ranges(np.zeros_like(counts), counts) * _CHUNK_BYTES
    words = np.minimum(sizes.repeat(counts) - starts, _CHUNK_BYTES) // 4
    chunks = np.stack([addresses.repeat(counts) + starts, words], axis=1)
    table = upload(chunks, tensors[0].device)
    sums = torch.empty(len(chunks), dtype=torch.int64, device=table.device)
    launch(_checksums, (len(chunks),), table, sums, BLOCK=_BLOCK, num_warps=8)
    return sums
