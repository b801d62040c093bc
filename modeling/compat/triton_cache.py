"""Starts the slowest pieces of Triton's set-up early."""

import functools
import sys
import threading
from typing import Protocol

import torch

_LAUNCHERS: dict[int, threading.Lock] = {}  # by a kernel's number of arguments


class Compiled(Protocol):
    src: object
    metadata: object

    def __getitem__(self, grid: tuple[int, int, int]) -> object:
        """Loads the kernel and its launcher."""


def build_launcher(compiled: Compiled, arguments: int) -> None:
    """Compiles a kernel's launcher into Triton's cache. Several threads may do so at once, but none may keep one.

    All launchers share one module object, so a thread could take the function that another has just loaded.
    """
    # Kernels with equal signatures share a file, and a second build would replace that of a loaded library.
    with _LAUNCHERS.setdefault(arguments, threading.Lock()):
        sys.modules["triton"].runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


@functools.cache
def prepare_triton() -> None:
    """Triton hashes its 400 MB library before its first launch. This does it in the background while weights load."""
    hash_library = getattr(sys.modules.get("triton.runtime.cache"), "triton_key", None)
    if hash_library is not None and torch.cuda.device_count():
        threading.Thread(target=hash_library, name="hybridlm-triton").start()
