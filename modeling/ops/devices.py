"""The current GPU, which each thread has for itself and which begins as the first."""

from contextlib import AbstractContextManager, nullcontext

import torch


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Within it, whatever names no GPU goes to this one, such as NCCL's buffers and a trial of the kernels."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
