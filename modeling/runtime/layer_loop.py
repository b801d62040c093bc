"""The one loop over a model's layers, which training, prefill, decoding and verification all run."""

from collections.abc import Container, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..layers.layer import Layer
from ..state.batch import Batch, Tail
from .others import Others


class Decoder(Protocol):
    """What the runtime needs of an inner model."""

    positionwise_from: int | None
    routed: list[bool]

    @property
    def peers(self) -> Others | None: ...

    @property
    def blocks(self) -> Sequence[Layer]: ...

    def get_input_embeddings(self) -> nn.Module: ...

    def final_modules(self) -> list[nn.Module]: ...

    def begin(self, embeddings: Tensor) -> Tensor: ...

    def finish(self, hidden: Tensor, branch: Tensor | None, batch: Batch, *shared: Tensor) -> Tensor: ...

    def cut_shared(self, shared: list[Tensor], tail: Tail) -> list[Tensor]: ...


def roots(model: Decoder) -> list[nn.Module]:
    return [*model.blocks, *model.final_modules()]


class Residual(NamedTuple):
    """What goes from one layer to the next: the hidden states as a sum not yet formed, and what the layers share."""

    hidden: Tensor
    branch: Tensor | None
    shared: list[Tensor]

    def formed(self) -> Tensor:
        return self.hidden if self.branch is None else self.hidden + self.branch


def run_layers(
    model: Decoder, embeddings: Tensor, batch: Batch, tail: Tail | None, direct: bool, inputs_of: Container[int] = ()
) -> list[Tensor]:
    """Returns the final hidden states, the inputs of the layers in `inputs_of`, and any routers' logits.

    `direct` skips the layers' module calls, which leaves each residual sum to the next norm's kernel.
    """
    hidden, pipeline = model.begin(embeddings), None if model.peers is None else model.peers.pipeline
    if pipeline is None:
        everything = range(len(model.blocks))
        residual, inner = advance(model, everything, Residual(hidden, None, []), batch, tail, direct, inputs_of)
        return [finish(model, residual, batch, tail), *inner]
    received, *shared = pipeline.receive(hidden, batch.dtype)
    residual, _ = advance(model, pipeline.layers, Residual(received, None, shared), batch, tail, direct)
    if pipeline.is_last:
        return [pipeline.broadcast(finish(model, residual, batch, tail).to(batch.dtype))]
    pipeline.send([residual.formed(), *residual.shared], hidden.dtype)
    return [pipeline.broadcast(torch.empty_like(embeddings if tail is None else tail.take(embeddings)))]


def advance(
    model: Decoder,
    layers: range,
    residual: Residual,
    batch: Batch,
    tail: Tail | None,
    direct: bool,
    inputs_of: Container[int] = (),
) -> tuple[Residual, list[Tensor]]:
    """Runs some layers. Also returns the wanted inputs, and then the routers' logits if the batch collects them."""
    (hidden, branch, shared), narrow_from, inputs, router_logits = residual, model.positionwise_from, [], []
    for index, layer in islice(enumerate(model.blocks), layers.start, layers.stop):
        if tail is not None and tail.batch is not None and narrow_from is not None and index >= narrow_from:
            if index == narrow_from:
                hidden, branch, shared = _cut(model, tail, Residual(hidden, branch, shared))
            batch, tail = tail.batch, None
        if index in inputs_of:
            inputs.append(Residual(hidden, branch, shared).formed().to(batch.dtype))
        if direct:
            hidden, branch, *shared = layer.run(hidden, branch, batch, *shared)
        else:
            result = layer(hidden, batch, *shared)
            hidden, *shared = result if isinstance(result, tuple) else (result,)
        if batch.router_logits is not None and model.routed[index]:
            router_logits.append(shared.pop())
    return Residual(hidden, branch, shared), inputs + router_logits


def finish(model: Decoder, residual: Residual, batch: Batch, tail: Tail | None) -> Tensor:
    narrows = model.positionwise_from is not None and model.positionwise_from < len(model.blocks)
    if tail is not None and not (narrows and tail.batch is not None):
        residual = _cut(model, tail, residual)
    return model.finish(residual.hidden, residual.branch, batch, *residual.shared)


def _cut(model: Decoder, tail: Tail, residual: Residual) -> Residual:
    hidden, branch, shared = residual
    return Residual(tail.take(hidden), None if branch is None else tail.take(branch), model.cut_shared(shared, tail))
