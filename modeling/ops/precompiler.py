"""Compiles side by side every kernel that some calls would launch, without running any of them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat.triton_cache import Compiled, build_launcher


class Kernel(Protocol):
    arg_names: list[str]

    def run(self, *args: object, grid: tuple[int, ...], warmup: bool, **options: object) -> Compiled: ...


class Precompiler:
    def __init__(self, workers: ThreadPoolExecutor) -> None:
        self._workers = workers
        self._started: dict[Hashable, tuple[torch.device, Future[Compiled]]] = {}

    def compile(
        self, kernel: Kernel, device: torch.device, args: Sequence[object], options: Mapping[str, object]
    ) -> None:
        """A failure, here or in `load`, is left to the real launch, which raises it in the caller's thread."""
        variant = (id(kernel), _specialisation(args), *options.items())
        if variant not in self._started:
            self._started[variant] = device, self._workers.submit(_compile, kernel, device, args, options)

    def load(self) -> None:
        """Call it once the workers have ended: see `build_launcher`."""
        for device, compiling in self._started.values():
            with suppress(Exception), torch.cuda.device(device):
                compiling.result()[1, 1, 1]


def _compile(kernel: Kernel, device: torch.device, args: Sequence[object], options: Mapping[str, object]) -> Compiled:
    with torch.cuda.device(device):
        compiled = kernel.run(*args, grid=(1,), warmup=True, **options)
        build_launcher(compiled, len(kernel.arg_names))
    return compiled


def _specialisation(value: object) -> Hashable:
    """All that Triton may compile a kernel anew for."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(_specialisation, value))
    return (value == 1, value % 16 == 0) if isinstance(value, int) else type(value).__name__


class _Zeroed(TorchFunctionMode):
    """No kernel fills its output in precompilation, and torch's own operations may take that output as indices."""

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


PRECOMPILER: ContextVar[Precompiler | None] = ContextVar("precompiler", default=None)


@contextmanager
def precompiling() -> Iterator[None]:
    """Within it, this thread's launches only start their compilation. It ends when all have finished."""
    with ThreadPoolExecutor(thread_name_prefix="hybridlm-compile") as workers, _Zeroed():
        outer = PRECOMPILER.set(precompiler := Precompiler(workers))
        try:
            yield
        finally:
            PRECOMPILER.reset(outer)
    precompiler.load()
