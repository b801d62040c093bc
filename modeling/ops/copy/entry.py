"""Copies rows within each of several tensors: the slots or pages that a fork needs of its own."""

from collections.abc import Sequence

from torch import Tensor

from ..backends import choose
from ..transfer import upload


def copy_rows(tensors: Sequence[Tensor], sources: Sequence[int], targets: Sequence[int]) -> None:
    """tensor[target] = tensor[source], in place, for contiguous tensors. No target is also a source."""
    if not tensors or not sources:
        return
    device = tensors[0].device
    fits = all(t.device == device and not t.requires_grad and t.nbytes % (16 * t.shape[0]) == 0 for t in tensors)
    if choose("copy", tensors[0], triton=fits) == "triton":
        from .kernels import copy_rows_triton

        return copy_rows_triton(tensors, sources, targets)
    indices = {device: upload([sources, targets], device) for device in {tensor.device for tensor in tensors}}
    for tensor in tensors:
        source, target = indices[tensor.device]
        tensor.index_copy_(0, target, tensor.index_select(0, source))
