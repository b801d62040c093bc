"""The Triton kernel of `row_copier`: one launch for all tensors and rows, since a beam search forks at every step."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..access_triton import address
from ..launch import launch
from ..numerics import ceil_div
from ..transfer import upload

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The triton back end needs Triton.") from error

WORDS, MAX_PROGRAMS_A_ROW = 4096, 32


@triton.jit
def _copy_rows(table: tl.tensor, WORDS: tl.constexpr) -> None:
    """`table` holds each pair's source and target, then each tensor's address and the 16-byte units in its rows."""
    pair, tensor = table + 2 * tl.program_id(0), table + 2 * (tl.num_programs(0) + tl.program_id(1))
    rows, words = address(tensor, 0, tl.int32), 4 * tl.load(tensor + 1)
    source, target = rows + tl.load(pair) * words, rows + tl.load(pair + 1) * words
    for first in range(tl.program_id(2) * WORDS, words, tl.num_programs(2) * WORDS):
        i = first + tl.arange(0, WORDS)
        tl.store(target + i, tl.load(source + i, i < words), i < words)


class TritonCopier:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors  # keeps their addresses valid
        self._places = np.array([(tensor.data_ptr(), tensor.nbytes // (16 * len(tensor))) for tensor in tensors])
        self._programs = min(max(ceil_div(4 * int(self._places[:, 1].max()), WORDS), 1), MAX_PROGRAMS_A_ROW)

    def __call__(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        table = upload(np.concatenate([np.array([sources, targets]).T, self._places]).ravel(), self._tensors[0].device)
        launch(_copy_rows, (len(sources), len(self._places), self._programs), table, WORDS=WORDS, num_warps=8)
