"""Launches CPU kernels. A kernel is compiled at first use, for its tensors' dtypes and its keyword arguments."""

import ctypes
import os
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .compiler import Kernel, compiled

_MIN_SHARED_WORK = 2**14  # values; for fewer, waking a second thread takes longer than it saves
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_CODE: dict[Hashable, int] = {}
_THREADS_OWNER: list[int] = []  # the process that started the threads. They do not survive a fork
# While a tape is recorded, it gets each launch's words and arguments, and nothing runs.
RECORDING = ContextVar[Callable[[list[int], Sequence[object]], None] | None]("recording", default=None)


def launch(kernel: Kernel, work: int, *arguments: Tensor | int | float | None, **constants: Hashable) -> None:
    """Each thread runs the kernel once. `work` is about the number of values that it touches, over all threads."""
    kinds: list[torch.dtype | type] = []
    words = [0, work >= _MIN_SHARED_WORK, len(arguments)]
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
            assert isinstance(argument, float)
            kinds.append(float)
            words.append(int(np.float32(argument).view(np.int32)))
    key = (kernel, *kinds, *constants.items())
    words[0] = _CODE.get(key) or _CODE.setdefault(key, compiled(kernel, kinds, constants))
    if record := RECORDING.get():
        record(words, arguments)
    else:
        run(np.array(words, dtype=np.int64))


def run(words: NDArray[np.int64]) -> None:
    """`words` holds launches end to end: the code's address, whether threads share it, and its counted arguments."""
    threads = 1 if _THREADS_OWNER and _THREADS_OWNER[0] != os.getpid() else torch.get_num_threads()
    if threads > 1 and (words[1] or len(words) > 3 + words[2]):
        from .threads import run_on_threads

        _THREADS_OWNER[:] = [os.getpid()]
        run_on_threads(words, threads)
    else:
        run_in_turns(words, 1)


def run_in_turns(words: NDArray[np.int64], parts: int) -> None:
    """Runs launches on the calling thread, which needs no start of numba."""
    while len(words):
        code, shared, count = words[:3].tolist()
        for part in range(parts if shared else 1):
            _SIGNATURE(code)(words[3 : 3 + count].tobytes(), part, parts if shared else 1)
        words = words[3 + count :]
