"""Compiles side by side every kernel that some calls would launch, without running any of them."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LAUNCHERS: dict[int, threading.Lock] = {}  # by a kernel's number of arguments


class Kernel(Protocol):
    arg_names: list[str]

    def run(self, *args: object, grid: tuple[int, ...], warmup: bool, **options: object) -> Mapping[object, object]: ...


class Rehearsal:
    def __init__(self, workers: ThreadPoolExecutor) -> None:
        self._workers, self._seen = workers, set[Hashable]()

    def compile(
        self, kernel: Kernel, device: torch.device, args: Sequence[object], options: Mapping[str, object]
    ) -> None:
        """A failure is left to the real launch, which raises it in the caller's thread."""
        variant = (id(kernel), _specialisation(args), *options.items())
        if variant not in self._seen:
            self._seen.add(variant)
            self._workers.submit(_compile, kernel, device, args, options)


def _compile(kernel: Kernel, device: torch.device, args: Sequence[object], options: Mapping[str, object]) -> None:
    with torch.cuda.device(device):
        compiled = kernel.run(*args, grid=(1,), warmup=True, **options)
        # Kernels with equal signatures share a launcher. A second build would replace the file of a loaded library,
        # and where a file system reuses its inode, the loader takes another kernel's launcher for that one.
        with _LAUNCHERS.setdefault(len(kernel.arg_names), threading.Lock()):
            compiled[1, 1, 1]  # asking for a launcher builds and loads it


def _specialisation(value: object) -> Hashable:
    """All that Triton may compile a kernel anew for."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(_specialisation, value))
    return (value == 1, value % 16 == 0) if isinstance(value, int) else type(value).__name__


class _Zeroed(TorchFunctionMode):
    """No kernel fills its output in a rehearsal, and torch's own operations may take that output as indices."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function is Tensor.new_empty:
            function = Tensor.new_zeros
        return function(*args, **(kwargs or {}))


REHEARSAL: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


@contextmanager
def rehearsing() -> Iterator[None]:
    """Within it, this thread's launches only start their compilation. It ends when all have finished."""
    with ThreadPoolExecutor(thread_name_prefix="hybridlm-compile") as workers, _Zeroed():
        outer = REHEARSAL.set(Rehearsal(workers))
        try:
            yield
        finally:
            REHEARSAL.reset(outer)
