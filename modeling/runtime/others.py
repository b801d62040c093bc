"""What the runtime needs of the other processes, when several run one batch together."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Limits(NamedTuple):
    """Flags that rule out the faster forms of a pass. Processes that exchange hidden states must agree on them."""

    observed: bool = False
    no_kernels: bool = False
    no_prefill_kernels: bool = False
    no_graphs: bool = False


class Handover(Protocol):
    """This process's layers in a pipeline, and its messages to the others."""

    layers: range
    is_last: bool

    def receive(self, hidden: Tensor, dtype: torch.dtype) -> list[Tensor]: ...

    def send(self, tensors: list[Tensor], dtype: torch.dtype) -> None: ...

    def broadcast(self, final: Tensor) -> Tensor: ...


class Others(Protocol):
    """capturable: whether a CUDA graph can hold the communication with them.

    limits: those that any of them has, as of the last forward.
    """

    capturable: bool
    limits: Limits

    @property
    def pipeline(self) -> Handover | None: ...
