"""Launches CPU kernels. A kernel is compiled at first use, for its tensors' dtypes and its keyword arguments."""

import ctypes
import os
import struct
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from .compiler import Kernel, compiled

_MIN_SHARED_WORK = 2**14  # values; for fewer, waking a second thread takes longer than it saves
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_CODE: dict[Hashable, int] = {}
_THREADS_OWNER: list[int] = []  # the process that started the threads. They do not survive a fork


def launch(kernel: Kernel, work: int, *arguments: Tensor | int | float | None, **constants: Hashable) -> None:
    """Each thread runs the kernel once. `work` is about the number of values that it touches, over all threads."""
    kinds: list[torch.dtype | type] = []
    words = [0, _threads() if work >= _MIN_SHARED_WORK else 1, len(arguments)]
    for argument in arguments:
        if argument is None or type(argument) is int:
            kinds.append(type(argument))
            words.append(argument or 0)
        elif isinstance(argument, Tensor):
            if not argument.is_cpu:
                raise RuntimeError(f"A CPU kernel got a tensor on {argument.device}. Move it to the model's device.")
            kinds.append(argument.dtype)
            words.append(argument.data_ptr())
        else:
            kinds.append(float)
            words.append(int(np.float32(argument).view(np.int32)))
    key = (kernel, *kinds, *constants.items())
    words[0] = _CODE.get(key) or _CODE.setdefault(key, compiled(kernel, kinds, constants))
    run(words)


def _threads() -> int:
    return 1 if _THREADS_OWNER and _THREADS_OWNER[0] != os.getpid() else torch.get_num_threads()


def run(words: list[int]) -> None:
    if words[1] == 1:
        _SIGNATURE(words[0])(struct.pack(f"{words[2]}q", *words[3:]), 0, 1)
        return
    from .threads import run_on_threads

    _THREADS_OWNER[:] = [os.getpid()]
    run_on_threads(np.array(words, dtype=np.int64))
