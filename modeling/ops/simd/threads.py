"""Runs compiled kernels on numba's threads. With OpenMP, those are the threads that torch uses too."""

import threading

import numpy as np
import torch
from numpy.typing import NDArray

from .values import I64, POINTER, ir

try:
    import numba
    from numba.extending import intrinsic
except ImportError as error:
    raise ImportError("The numba back end needs numba.") from error

_LOCK = threading.Lock()  # numba's own pool, which it uses without OpenMP, takes one caller at a time


@intrinsic
def _call(_: object, code: object, arguments: object, thread: object, threads: object) -> tuple[object, object]:
    def generate(context: object, builder: ir.IRBuilder, signature: object, values: list[ir.Value]) -> None:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [POINTER, I64, I64]).as_pointer())
        builder.call(function, [builder.inttoptr(values[1], POINTER), *values[2:]])

    return numba.void(*[numba.int64] * 4), generate


def _run(words: NDArray[np.int64], threads: int) -> None:
    at = 0
    while at < len(words):
        code, arguments = words[at], words.ctypes.data + 8 * (at + 3)
        if words[at + 1] == 0:
            _call(code, arguments, 0, 1)
        else:
            for thread in numba.prange(threads):
                _call(code, arguments, thread, threads)
        at += 3 + words[at + 2]


try:
    _compiled_run = numba.njit(parallel=True, nogil=True, cache=True)(_run)
except RuntimeError:  # numba found no folder that it can write to
    _compiled_run = numba.njit(parallel=True, nogil=True)(_run)


def run_on_threads(words: NDArray[np.int64], threads: int) -> None:
    with _LOCK:
        if numba.get_num_threads() != (wanted := min(threads, numba.config.NUMBA_NUM_THREADS)):
            numba.set_num_threads(wanted)
        if torch.get_num_threads() != threads:  # numba's start sets OpenMP's count, which torch reads too
            torch.set_num_threads(threads)
        _compiled_run(words, threads)
