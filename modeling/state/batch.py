"""What describes one pass through the layers. It travels beside the hidden states."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..ops.access import KeyValue, Recurrent
from .specs import KeyValueSpec, RecurrentSpec


class Tail(NamedTuple):
    """The tokens at the end of each sequence whose outputs are wanted.

    take: picks them from a tensor over all tokens.
    batch: a pass over them alone, to which the others are past. None where there is no such pass.
    keys: takes the keys or values that `visible` returned to those of that pass.
    """

    take: Callable[[Tensor], Tensor]
    batch: "Batch | None"
    keys: Callable[[Tensor], Tensor]


class Batch(Protocol):
    """A PaddedBatch or a FlatBatch. Neither is a dataclass, which compressed-tensors would copy deeply.

    dtype: the model's, which a float32 residual stream is cast back to.
    router_logits: where a router leaves its logits for its layer, if the caller asked for them.
    replay: takes a hooked layer and its inputs, and returns its outputs from a CUDA graph, or None.
    """

    dtype: torch.dtype
    router_logits: list[Tensor] | None
    replay: Callable[..., list[Tensor] | None] | None

    @property
    def real(self) -> Tensor | None:
        """(rows, time) bool, false at padding. It may be None in inference."""

    @property
    def positions(self) -> Tensor:
        """(rows or 1, time): the number of real tokens before each token in its document."""

    def recurrent(self, layer: int, spec: RecurrentSpec) -> Recurrent: ...

    def key_value(self, layer: int, spec: KeyValueSpec) -> KeyValue: ...
