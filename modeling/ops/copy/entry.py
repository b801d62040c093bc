"""Copies rows within each of several tensors: the slots or pages that a fork needs of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from ..backends import choose
from ..transfer import upload

Copier: TypeAlias = Callable[[Sequence[int], Sequence[int]], None]


def row_copier(tensors: Sequence[Tensor]) -> Copier:
    """Returns a function of sources and targets, which sets tensor[target] = tensor[source] in place.

    The tensors are contiguous, and no target is also a source.
    """
    fits = all(t.device == tensors[0].device and not t.requires_grad and t.nbytes % (16 * len(t)) == 0 for t in tensors)
    if tensors and choose("copy", tensors[0], triton=fits) == "triton":
        from .kernels import TritonCopier

        return TritonCopier(tensors)
    return functools.partial(_copy_rows, tensors)


def _copy_rows(tensors: Sequence[Tensor], sources: Sequence[int], targets: Sequence[int]) -> None:
    indices = {device: upload([sources, targets], device) for device in {tensor.device for tensor in tensors}}
    for tensor in tensors:
        source, target = indices[tensor.device]
        tensor.index_copy_(0, target, tensor.index_select(0, source))
