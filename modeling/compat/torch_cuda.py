"""What we keep on torch.cuda, and its private calls that clean up after a graph's capture has failed."""

from contextlib import suppress
from typing import TypeVar

import torch

Shared = TypeVar("Shared")


def one_per_process(name: str, candidate: Shared) -> Shared:
    """The first candidate of this name. The package and each export are separate modules, but all import torch."""
    return vars(torch.cuda).setdefault(f"_hybridlm_{name}", candidate)


def release_capture_pool(device: torch.device, pool: tuple[int, int]) -> None:
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
