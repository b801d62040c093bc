"""Gradient checkpointing. On a long sample each chunk of a layer is a checkpoint of its own.

The recurrent states are inputs and outputs of those checkpoints. So the gradients are exact, nothing is computed more
often than under a checkpoint of the whole layer, and only one chunk's inner activations exist at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from ..compat.checkpointing import CheckpointFunction
from ..ops.offload import offloading
from ..state.batch import Batch
from ..state.padded_batch import Carried, PaddedBatch

# The residual stream of one chunk. Pinned memory is allocated in powers of two, so an offloaded chunk wastes none.
CHUNK_BYTES = 2**27
MIN_CHUNK = 4096  # tokens of a row. The states of many short chunks would outweigh their activations.
_ALIGNMENT = 128  # a multiple of the scans' own chunks

Block = Callable[..., tuple[Tensor, ...]]  # a layer's `run`, or a part of it


def chunk_length(residual: Tensor) -> int:
    """Returns the tokens of each row that one chunk of (rows, time, width) holds."""
    rows, _, width = residual.shape
    return max(CHUNK_BYTES // (rows * width * residual.element_size()) // _ALIGNMENT * _ALIGNMENT, MIN_CHUNK)


class Checkpoint:
    """The user's checkpoint function, with our copies to the host if it `offloads`. It skips a layer in chunks."""

    def __init__(self, function: CheckpointFunction, offloads: bool) -> None:
        self.function, self.offloads = function, offloads

    def __call__(self, run: Callable[..., object], residual: Tensor, *others: object, **options: object) -> object:
        if others and isinstance(others[0], PaddedBatch) and others[0].chunk_length:
            return run(residual, *others)
        if not (self.offloads and torch.is_grad_enabled()):
            return self.function(run, residual, *others, **options)
        with offloading(residual.device) or nullcontext():
            return self.function(run, residual, *others, **options)


def block_outputs(block: Block, residual: Tensor, batch: Batch, shared: Sequence[Tensor]) -> list[Tensor]:
    """Returns the residual stream after the block, the shared tensors, and its router's logits if they are wanted."""
    residual, hidden, *extra = block(residual, None, batch, *shared)
    if batch.router_logits:
        extra.append(batch.router_logits.pop())
    return [residual + hidden, *extra]


@torch.compiler.disable
def run_long(
    blocks: Sequence[tuple[Block, bool]],
    checkpoint: CheckpointFunction,
    residual: Tensor,
    batch: PaddedBatch,
    shared: Sequence[Tensor],
) -> list[Tensor]:
    """Returns the `block_outputs` of consecutive blocks. Each comes with whether it needs the whole sample."""
    # A reentrant checkpoint would finish a weight's gradient once for each chunk, which DDP refuses.
    checkpoint = partial(checkpoint, use_reentrant=False)
    for block, whole in blocks:
        if whole:
            (residual, *new), _ = checkpoint(partial(_new_outputs, block, batch, shared, None), residual)
        else:
            residual, *new = _in_chunks(block, checkpoint, residual, batch, shared)
        shared = [*shared, *new]
    return [residual, *shared]


def _in_chunks(
    block: Block, checkpoint: CheckpointFunction, residual: Tensor, batch: PaddedBatch, shared: Sequence[Tensor]
) -> list[Tensor]:
    chunks, length, time = batch.chunks(), batch.chunk_length, batch.segments.time
    # Shared keys and values may be longer than the batch. No block that runs in chunks reads them.
    inputs = [
        batch.compact(x).split(length, dim=1) if x.shape[1] == time else [x] * len(chunks) for x in (residual, *shared)
    ]
    carried: Carried = {}
    outputs = []
    for (chunk, continues), own, *own_shared in zip(chunks, *inputs):
        states = [_unless_ended(state, continues) for state in carried.values()]
        # The shared tensors are no arguments, or every layer would offload a copy of them.
        output, carried = checkpoint(partial(_new_outputs, block, chunk, own_shared, list(carried)), own, *states)
        outputs.append(output)
    return [batch.restore(torch.cat(parts, dim=1)) for parts in zip(*outputs)]


def _unless_ended(state: Tensor, continues: Tensor | None) -> Tensor:
    """Zeroes the state of each row whose chunk begins with another document."""
    return state if continues is None else torch.where(continues.view(-1, *[1] * (state.ndim - 1)), state, 0)


def _new_outputs(
    block: Block,
    batch: PaddedBatch,
    shared: Sequence[Tensor],
    parts: list[tuple[int, int]] | None,
    residual: Tensor,
    *states: Tensor,
) -> tuple[list[Tensor], Carried]:
    """Returns the `block_outputs` without the shared tensors that the block only hands on, and the next states."""
    carried = dict(zip(parts or (), states))
    residual, *extra = block_outputs(block, residual, batch if parts is None else batch.carrying(carried), shared)
    return [residual, *extra[len(shared) :]], carried
