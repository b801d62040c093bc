"""Reads one forward's input: with the replay that a rollback left, and in pieces where memory or a snapshot asks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..compat.torch_modules import any_observed
from ..ops.backends import has_step_kernels
from ..state.cache_rows import CacheRows
from ..state.journal import Call
from ..state.layout import fill_padding
from .buckets import MAX_GRAPH_TOKENS
from .padded_pass import Wanted, padded_pass
from .resolved import Decoder
from .runner import ModelRunner

CHUNK_TOKENS = 16384  # without gradients, longer input is read in pieces of this many tokens over all rows
_MIN_CHUNK = 128


def is_long(rows: int, time: int) -> bool:
    """Whether a prompt is too long for a graph, so that the host runs ahead of the device."""
    return time > 1 and rows * time > MAX_GRAPH_TOKENS


def read(
    model: Decoder,
    call: Call,
    starts: Tensor | None,
    rows: CacheRows | None,
    wanted: Wanted,
    piece: int | None,
) -> list[Tensor]:
    """The outputs of `run_layers` for the call's wanted positions. `piece` is a length that the caller asked for."""
    (count, time), embedding = call.tokens.shape[:2], model.get_input_embeddings()

    def embed(tokens: Tensor) -> Tensor:
        return embedding(tokens) if tokens.ndim == 2 else tokens

    whole = starts is not None or wanted.weights is not None
    bounded = not (whole or piece or torch.is_grad_enabled())
    length = max(CHUNK_TOKENS // count, _MIN_CHUNK) if bounded else None if whole else piece
    fits = time <= (length or time)
    # With padding, pieces or a rollback, the form of the pass depends on whether an expert has a hook.
    postpone = is_long(count, time) and fits and call.real is None and not (rows and (rows.recording or rows.replay))
    if rows is None and fits:
        embeddings = _embedded(embed, call)
        if not has_step_kernels(embeddings):
            return padded_pass(model, embeddings, call.real, starts, wanted, None)
        return ModelRunner(model, postpone).forward(None, [], embeddings, call.real, starts, wanted)

    runner, rows = ModelRunner(model, postpone), rows or CacheRows()
    pool = rows.open(runner.stage.specs, count)
    if rows.recording and not isinstance(embedding, nn.Embedding):
        call = call._replace(tokens=embed(call.tokens))  # a drafter's wrapper for another vocabulary answers only once
    # A hook has to see the call's tokens together, and no others beside them.
    observed = runner.stage.observed or any_observed([embedding])
    replay, snapshot = rows.replay, rows.snapshot_due(time, wanted.kept)
    cuts = {replay} if observed or wanted.weights is not None else set()
    if snapshot is not None:
        snapshot = replay + (0 if cuts else snapshot)
        cuts.add(snapshot)
    if length and not (observed and bounded):
        cuts.update(range(length + replay * observed, replay + time, length))

    everything, edges = rows.with_replay(call, embed), [0, *sorted(cuts - {0}), replay + time]
    parts = []
    for start, end in zip(edges, edges[1:]):
        part = everything if len(edges) == 2 else everything.part(None, slice(start, end))
        embeddings, rows.interrupted = _embedded(embed, part), True
        if start == snapshot:
            rows.snapshot(rows.positions - replay + start)
        outputs = runner.forward(
            pool, rows.sequences, embeddings, part.real, starts, wanted if end > replay else Wanted(1)
        )
        if end > replay:
            parts.append(outputs)
    rows.advance(call)
    rows.packed |= starts is not None

    shown, outputs = min(wanted.kept or time, time), parts[0]
    if len(parts) > 1:
        outputs = [torch.cat(pieces, dim=1) for pieces in zip(*parts)]
        if call.real is not None:  # only the final hidden states are carried from piece to piece
            outputs[1:] = [fill_padding(output[:, -time:], call.real) for output in outputs[1:]]
    return [output if output.shape[1] == shown else output[:, -shown:] for output in outputs]


def _embedded(embed: Callable[[Tensor], Tensor], call: Call) -> Tensor:
    if call.tokens.ndim == 2 or call.real is None:
        return embed(call.tokens)
    return call.tokens.masked_fill(~call.real[..., None].to(call.tokens.device), 0)  # NaN must not reach a sum
