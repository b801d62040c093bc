"""Sums up every byte of some tensors. Any change alters the result, but for a chance of about one in 2^32."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..backends import choose


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Hashes the tensors, and waits for their devices. Only results for the same sizes and devices are comparable."""
    by_kernel: dict[torch.device, list[Tensor]] = {}
    others = []
    for tensor in tensors:
        aligned = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and tensor.nbytes % 4 == 0
        if choose("checksum", tensor, triton=aligned) == "triton":
            by_kernel.setdefault(tensor.device, []).append(tensor)
        else:
            others.append(tensor)
    with ThreadPoolExecutor(torch.get_num_threads()) as workers:
        sums = list(workers.map(_crc, others))
    for group in by_kernel.values():
        from .kernels import checksums_in_triton

        sums += checksums_in_triton(group).tolist()
    return sums


def _crc(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
