"""A pass in which each sequence is a padded row and the layers are called as modules. It can serve every call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..state.layout import Layout, fill_padding
from ..state.padded_batch import PaddedBatch
from ..state.pool import StatePool
from ..state.row_store import RowStore
from ..state.sequence import Progress, Sequence
from .layer_loop import Decoder, roots, run_layers
from .watch import is_observed


@dataclass
class Wanted:
    """Says which hidden states a forward returns.

    kept: the number of final positions, or 0 for all. hidden_layers: the layers whose inputs are wanted too.
    weights: collects each attention layer's weights and window, if they are wanted.
    """

    kept: int = 0
    hidden_layers: tuple[int, ...] = ()
    router_logits: bool = False
    weights: list[tuple[Tensor, int | None]] | None = None

    @property
    def inner(self) -> bool:
        return bool(self.hidden_layers) or self.router_logits or self.weights is not None


def padded_pass(
    model: Decoder,
    embeddings: Tensor,
    real: Tensor | None,
    starts: Tensor | None,
    wanted: Wanted,
    store: RowStore | None,
) -> list[Tensor]:
    """Returns the outputs of `run_layers`, at the caller's positions."""
    (rows, time, _), device = embeddings.shape, embeddings.device
    layout = Layout(rows, time, *(None if marks is None else marks.to(device) for marks in (real, starts)))
    kept = wanted.kept if wanted.kept < time else 0
    # Compacting once saves every operation from doing so, but a hook would see the tokens moved.
    moves = real is not None and bool((real[:, 1:] > real[:, :-1]).any())
    observed = (moves or kept > 0) and (
        is_observed(roots(model)) or (model.peers is not None and model.peers.limits.observed)
    )
    batch = PaddedBatch(
        layout.segments, embeddings.dtype, device, store, layout if observed and moves else None,
        [] if wanted.router_logits else None, wanted.weights,
    )  # fmt: skip
    if observed:
        outputs = run_layers(model, embeddings, batch, None, False, wanted.hidden_layers)
        return [(x if layout.real is None else fill_padding(x, layout.real))[:, -kept:] for x in outputs]
    tail = batch.tail(layout, kept, narrowed=model.positionwise_from is not None) if kept else None
    outputs = run_layers(model, layout.compact(embeddings), batch, tail, False, wanted.hidden_layers)
    return [layout.restore(output) for output in outputs]


def read_padded(
    model: Decoder,
    pool: StatePool,
    sequences: list[Sequence],
    embeddings: Tensor,
    real: Tensor | None,
    starts: Tensor | None,
    wanted: Wanted,
) -> list[Tensor]:
    """Runs a `padded_pass` in which row i continues sequences[i], and moves the sequences on."""
    counts, firsts = last_documents(len(embeddings), embeddings.shape[1], real, starts)
    pool.reserve(sequences, counts)
    outputs = padded_pass(model, embeddings, real, starts, wanted, RowStore(pool, sequences, counts, firsts))
    last = outputs[0][:, -1].clone()
    for row, (sequence, count) in enumerate(zip(sequences, counts)):  # the pass has folded in an idle row's log too
        sequence.progress = Progress(sequence.length + count, 0, (last, row) if count else sequence.progress.output)
    return outputs


def last_documents(rows: int, time: int, real: Tensor | None, starts: Tensor | None) -> tuple[list[int], list[int]]:
    """Returns how many real tokens each row's last document has, and how many come before it."""
    counts = [time] * rows if real is None else real.sum(dim=1).tolist()
    if starts is None:
        return counts, [0] * rows
    earlier = starts.cumsum(dim=1) < starts.sum(dim=1, keepdim=True)
    firsts = torch.sum(earlier if real is None else earlier & real.to(earlier.device), dim=1).tolist()
    return [count - first for count, first in zip(counts, firsts)], firsts
