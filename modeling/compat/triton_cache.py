"""Starts Triton's slowest piece of set-up early."""

import functools
import sys
import threading

import torch


@functools.cache
def prepare_triton() -> None:
    """Triton hashes its 400 MB library before its first launch. This does it in the background while weights load."""
    hash_library = getattr(sys.modules.get("triton.runtime.cache"), "triton_key", None)
    if hash_library is not None and torch.cuda.device_count():
        threading.Thread(target=hash_library, name="hybridlm-triton").start()
