"""The private calls that clean up after a CUDA graph's capture has failed."""

from contextlib import suppress

import torch


def release_capture_pool(device: torch.device, pool: tuple[int, int]) -> None:
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
