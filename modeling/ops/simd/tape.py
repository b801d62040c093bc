"""The CPU's counterpart of a CUDA graph. Without it, Python takes a quarter of a decode step."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat.torch_ops import Operator, OperatorMode
from ..graphs import Result
from .launch import RECORDING, run

_ALLOCATIONS = ("empty", "empty_like", "new_empty", "empty_strided")
_HOST_READS = (Tensor.tolist, Tensor.numpy)  # torch's dispatcher does not see these


class NeedsValues(Exception):
    """The function's course depends on a tensor's values, so it cannot be replayed."""


class _RefuseHostReads(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Mapping | None = None
    ) -> object:
        if func in _HOST_READS:
            raise NeedsValues
        return func(*args, **(kwargs or {}))


def _into(results: Sequence[Tensor], call: Callable[[], Tensor | Sequence[Tensor]]) -> None:
    fresh = call()
    for result, value in zip(results, [fresh] if isinstance(fresh, Tensor) else fresh):
        result.copy_(value)


class Tape(Generic[Result]):
    """A function of tensors, recorded once and replayed on copies of its arguments. Recording changes no state.

    Kernel launches in a row are replayed by one call, and the torch operations between them one by one.
    """

    def __init__(self, function: Callable[..., Result], examples: Sequence[Tensor]) -> None:
        self._steps: list[Callable[[], object]] = []
        self._words, self._kept, self._lock = list[int](), list[object](), threading.Lock()
        outer = RECORDING.set(self._record_launch)
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._inputs = [torch.zeros(x.shape, dtype=x.dtype, device="cpu") for x in examples]
                with _RefuseHostReads(), OperatorMode(self._record_operator):
                    self._output: Result = function(*self._inputs)
        finally:
            RECORDING.reset(outer)
        self._end_launches()

    def _record_launch(self, words: list[int], arguments: Sequence[object]) -> None:
        self._words += words
        self._kept.append(arguments)

    def _end_launches(self) -> None:
        if self._words:
            self._steps.append(partial(run, np.array(self._words, dtype=np.int64)))
            self._words = []

    def _record_operator(self, operator: Operator, call: partial) -> object:
        if operator.needs_values or (operator.mutates and "out" in call.keywords):
            raise NeedsValues
        result = call.args[0] if operator.mutates else call()
        if not (operator.is_view or operator.name in _ALLOCATIONS):
            self._end_launches()
            results = [result] if isinstance(result, Tensor) else result
            self._steps.append(call if operator.mutates else partial(_into, results, call))
        return result

    def __call__(self, *arguments: Tensor) -> Result:
        with self._lock:
            for buffer, argument in zip(self._inputs, arguments):
                buffer.copy_(argument)
            for step in self._steps:
                step()
            output = self._output
            return [tensor.clone() for tensor in output] if isinstance(output, list) else output.clone()
