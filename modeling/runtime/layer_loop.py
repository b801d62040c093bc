"""The one loop over a model's layers, which training, prefill, decoding and verification all run."""

from collections.abc import Container, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..layers.checkpointing import chunk_length
from ..layers.layer import Layer, Mixer
from ..ops.backends import say_once
from ..state.batch import Batch, Tail
from ..state.padded_batch import PaddedBatch
from .others import Others
from .watch import is_foreign, is_plain_inside, walk


class Decoder(Protocol):
    """The interface that the runtime needs of an inner model."""

    positionwise_from: int | None
    routed: list[bool]

    @property
    def peers(self) -> Others | None: ...

    @property
    def blocks(self) -> Sequence[Layer]: ...

    def get_input_embeddings(self) -> nn.Module: ...

    def final_modules(self) -> list[nn.Module]: ...

    def begin(self, embeddings: Tensor) -> Tensor: ...

    def finish(self, residual: Tensor, hidden: Tensor | None, batch: Batch, *shared: Tensor) -> Tensor: ...

    def cut_shared(self, shared: list[Tensor], tail: Tail) -> list[Tensor]: ...


def roots(model: Decoder) -> list[nn.Module]:
    return [*model.blocks, *model.final_modules()]


class Activations(NamedTuple):
    """A layer's inputs: the residual stream, the last block's output to be added to it, and any shared tensors."""

    residual: Tensor
    hidden: Tensor | None
    shared: list[Tensor]

    def formed(self) -> Tensor:
        return self.residual if self.hidden is None else self.residual + self.hidden


def run_layers(
    model: Decoder, embeddings: Tensor, batch: Batch, tail: Tail | None, direct: bool, inputs_of: Container[int] = (),
    cuts_early: bool = False,
) -> list[Tensor]:  # fmt: skip
    """Returns the final hidden states, the inputs of the layers in `inputs_of`, and any routers' logits.

    `direct` skips the layers' module calls, which leaves each residual sum to the next norm's kernel.
    `cuts_early` is the answer of `may_cut_early`, for a direct pass.
    """
    hidden, pipeline = model.begin(embeddings), None if model.peers is None else model.peers.pipeline
    if cuts_early and tail is not None and tail.batch is not None and not inputs_of and model.peers is None:
        before = advance(model, range(len(model.blocks) - 1), Activations(hidden, None, []), batch, tail, direct)[0]
        return [_finish_early(model, before, batch, tail)]
    if pipeline is None:
        everything = range(len(model.blocks) + 1)
        activations, inner = advance(model, everything, Activations(hidden, None, []), batch, tail, direct, inputs_of)
        return [finish(model, activations, batch, tail), *inner]
    received, *shared = pipeline.receive(hidden, batch.dtype)
    activations, _ = advance(model, pipeline.layers, Activations(received, None, shared), batch, tail, direct)
    if pipeline.is_last:
        return [pipeline.broadcast(finish(model, activations, batch, tail).to(batch.dtype))]
    pipeline.send([activations.formed(), *activations.shared], hidden.dtype)
    return [pipeline.broadcast(torch.empty_like(embeddings if tail is None else tail.take(embeddings)))]


def advance(
    model: Decoder,
    layers: range,
    activations: Activations,
    batch: Batch,
    tail: Tail | None,
    direct: bool,
    inputs_of: Container[int] = (),
) -> tuple[Activations, list[Tensor]]:
    """Runs some layers. Also returns the wanted inputs, and then the routers' logits if the batch collects them.

    The number after the last layer stands for the modules that finish a pass, whose input can be wanted too.
    """
    (residual, hidden, shared), narrow_from, inputs, router_logits = activations, model.positionwise_from, [], []
    for index, layer in islice(enumerate(model.blocks), layers.start, layers.stop):
        if tail is not None and tail.batch is not None and narrow_from is not None and index >= narrow_from:
            if index == narrow_from:
                residual, hidden, shared = _cut(model, tail, Activations(residual, hidden, shared))
            batch, tail = tail.batch, None
        if index in inputs_of:
            inputs.append(Activations(residual, hidden, shared).formed().to(batch.dtype))
        if direct:
            residual, hidden, *shared = layer.run(residual, hidden, batch, *shared)
        else:
            long = getattr(layer, "gradient_checkpointing", False) and residual.shape[1] > chunk_length(residual)
            result = layer(residual, _in_chunks(model, index, residual, batch) if long else batch, *shared)
            residual, *shared = result if isinstance(result, tuple) else (result,)
        if batch.router_logits is not None and model.routed[index]:
            router_logits.append(shared.pop())
    if len(model.blocks) in layers and len(model.blocks) in inputs_of:
        inputs.append(Activations(residual, hidden, shared).formed().to(batch.dtype))
    return Activations(residual, hidden, shared), inputs + router_logits


@torch.compiler.disable
def _in_chunks(model: Decoder, index: int, residual: Tensor, batch: Batch) -> Batch:
    """Returns the batch for a checkpointed layer on a long sample.

    The layer itself is called once, so that FSDP's processes make the same collectives whatever their lengths.
    """
    layer = model.blocks[index]
    if not (layer.training and torch.is_grad_enabled() and isinstance(batch, PaddedBatch)):
        return batch
    if model.peers is not None and model.routed[index]:
        cause = "experts are divided between processes"  # whose samples may have other numbers of chunks
    elif not is_plain_inside(layer):
        cause = "modules have a hook or a wrapper, which has to see all tokens together"
    else:
        return batch.in_chunks(chunk_length(residual))
    say_once(f"a layer reads a long sample whole, which takes much more memory, since its {cause}.")
    return batch


def finish(model: Decoder, activations: Activations, batch: Batch, tail: Tail | None) -> Tensor:
    narrows = model.positionwise_from is not None and model.positionwise_from < len(model.blocks)
    if tail is not None and not (narrows and tail.batch is not None):
        activations = _cut(model, tail, activations)
    return model.finish(activations.residual, activations.hidden, batch, *activations.shared)


def may_cut_early(model: Decoder) -> bool:
    """Whether the last block is an MLP that only the tail's tokens need. A caller's module sees every token."""
    if model.positionwise_from is not None:
        return False
    layer = model.blocks[-1]
    parts = walk([layer])
    ends_in_mlp = layer.has_two_blocks or not any(isinstance(part, Mixer) for part in parts)
    return ends_in_mlp and not any(map(is_foreign, parts))


def _finish_early(model: Decoder, activations: Activations, batch: Batch, tail: Tail) -> Tensor:
    layer, (residual, hidden, shared) = model.blocks[-1], activations
    if layer.has_two_blocks:
        residual, hidden, *shared = layer.run_mixer(residual, hidden, batch, *shared)
    residual, hidden, shared = _cut(model, tail, Activations(residual, hidden, shared))
    residual, hidden, *shared = (layer.run_mlp if layer.has_two_blocks else layer.run)(residual, hidden, batch, *shared)
    return model.finish(residual, hidden, batch, *shared)


def _cut(model: Decoder, tail: Tail, activations: Activations) -> Activations:
    residual, hidden, shared = activations
    return Activations(
        tail.take(residual), None if hidden is None else tail.take(hidden), model.cut_shared(shared, tail)
    )
