"""Reads the padded rows of a forward: with a rollback's replay, and in chunks where memory or a snapshot asks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compat.torch_cuda import one_per_process
from ..compat.torch_modules import any_observed
from ..ops.backends import has_cpu_kernels, has_step_kernels
from ..ops.transfer import arrived, upload
from ..state.cache_rows import CacheRows
from ..state.flat_batch import ForwardBatch
from ..state.journal import Call
from ..state.layout import fill_padding
from ..state.pool import StatePool
from ..state.sequence import Sequence
from ..state.specs import KeyValueSpec
from .buckets import MAX_GRAPH_TOKENS
from .layer_loop import Decoder
from .padded_pass import Wanted, last_documents, padded_pass, read_padded
from .runner import ModelRunner

CHUNK_TOKENS = 16384  # without gradients, longer input is read in chunks of this many tokens over all rows
_CPU_CHUNK_TOKENS = 512  # the CPU's kernels are no faster on more, and memory is scarce
_MIN_CHUNK = 128
# Gets the slots of a chunk's sequences, their counts, and the embeddings and states of those tokens end to end.
Listener = Callable[[list[int], list[int], Tensor, Tensor], None]
# It is shared with the exports, whose models take the package's block drafter too.
_TAP = one_per_process("tap", ContextVar[tuple[Decoder, tuple[int, ...], Listener] | None]("tap", default=None))


@contextmanager
def tapped(model: Decoder, layers: tuple[int, ...], listener: Listener) -> Iterator[None]:
    """Within it, a drafter hears of all that the model reads into a cache, a chunk at a time to bound the memory."""
    outer = _TAP.set((model, layers, listener))
    try:
        yield
    finally:
        _TAP.reset(outer)


def tapped_states(final: Tensor, inner: list[Tensor]) -> Tensor:
    """Joins the inputs of the layers that a drafter reads. One that names none reads the final hidden states."""
    return torch.cat([states.to(final.device) for states in inner], dim=-1) if inner else final


def is_long(rows: int, time: int) -> bool:
    """Whether a prompt is too long for a graph, so that the host runs ahead of the device."""
    return time > 1 and rows * time > MAX_GRAPH_TOKENS


def read(
    model: Decoder,
    call: Call,
    starts: Tensor | None,
    rows: CacheRows | None,
    wanted: Wanted,
    chunk: int | None,
) -> list[Tensor]:
    """Returns the outputs of `run_layers` for the wanted positions. `chunk` is a length that the caller asked for."""
    (count, time), embedding = call.tokens.shape[:2], model.get_input_embeddings()

    def embed(tokens: Tensor) -> Tensor:
        return embedding(tokens) if tokens.ndim == 2 else tokens

    whole = starts is not None or wanted.weights is not None
    bounded = not (whole or chunk or torch.is_grad_enabled())
    on_cpu = bounded and call.tokens.is_cpu and has_cpu_kernels() and all(w.is_cpu for w in embedding.parameters())
    tokens = min(CHUNK_TOKENS, _CPU_CHUNK_TOKENS) if on_cpu else CHUNK_TOKENS
    length = max(tokens // count, _MIN_CHUNK) if bounded else None if whole else chunk
    fits = time <= (length or time)
    if rows is None and fits:
        embeddings = _embedded(embed, call)
        runner = ModelRunner(model) if has_step_kernels(embeddings) else None
        if runner is None or KeyValueSpec in runner.resolved.narrow:  # without a cache, nothing is rounded for one
            return padded_pass(model, embeddings, call.real, starts, wanted, None)
        return _read_chunk(runner, None, [], embeddings, call.real, starts, wanted)

    runner, rows = ModelRunner(model), rows or CacheRows()
    pool = rows.open(runner.resolved.specs, count)
    if rows.recording and not isinstance(embedding, nn.Embedding):
        call = call._replace(tokens=embed(call.tokens))  # a drafter's wrapper for another vocabulary answers only once
    # A hook has to see the call's tokens together, and no others beside them.
    observed = runner.resolved.observed or any_observed([embedding])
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
        own = wanted if end > replay else Wanted(1)
        chunk_of = partial(_read_chunk, runner, pool, rows.sequences, embeddings, part.real, starts)
        if (tap := _TAP.get()) is not None and tap[0] is model:
            final, *inner = chunk_of(Wanted(0, tap[1]))
            _tell(tap[2], rows.sequences, part.real, embeddings, tapped_states(final, inner))
            outputs = [final[:, -own.kept :].clone()]
        else:
            outputs = chunk_of(own)
        if end > replay:
            parts.append(outputs)
    rows.advance(call)
    rows.packed |= starts is not None

    shown, outputs = min(wanted.kept or time, time), parts[0]
    if len(parts) > 1:
        outputs = [torch.cat(chunks, dim=1) for chunks in zip(*parts)]
        if call.real is not None:  # only the final hidden states are carried from chunk to chunk
            outputs[1:] = [fill_padding(output[:, -time:], call.real) for output in outputs[1:]]
    return [output if output.shape[1] == shown else output[:, -shown:] for output in outputs]


def _tell(listener: Listener, sequences: list[Sequence], real: Tensor | None, *rows: Tensor) -> None:
    counts, flat = last_documents(len(sequences), rows[0].shape[1], real, None)[0], [x.flatten(0, 1) for x in rows]
    if real is not None:
        flat = [x.index_select(0, upload(np.flatnonzero(real.numpy()), x.device)) for x in flat]
    if any(counts):
        listener([s.slot for s, count in zip(sequences, counts) if count], list(filter(None, counts)), *flat)


def _read_chunk(
    runner: ModelRunner,
    pool: StatePool | None,
    sequences: list[Sequence],
    embeddings: Tensor,
    real: Tensor | None,
    starts: Tensor | None,
    wanted: Wanted,
) -> list[Tensor]:
    """Row i of `embeddings` continues sequences[i]. Without a pool, the rows have no past and leave no state.

    real, starts: (rows, time) bool, the real tokens and those that begin another document.
    A padded position repeats the final hidden state of the last real token before it, or holds zeros.
    """
    (rows, time, _), model = embeddings.shape, runner.model
    counts, earlier = last_documents(rows, time, real, starts)[0], [sequence.progress.output for sequence in sequences]
    decoding = time == 1 and any(sequence.length for sequence in sequences)
    flat = starts is None and not wanted.router_logits and wanted.weights is None and any(counts)
    if flat and runner.works_in_place(embeddings, decoding) and (real is None or not runner.resolved.observed):
        if pool is None:
            pool = StatePool(runner.resolved.specs, recurrent=False)
            sequences = pool.add(rows)
        kept = min(wanted.kept or time, time)
        batch = ForwardBatch(pool, sequences, counts, rows * decoding, kept, hidden_layers=wanted.hidden_layers)
        outputs = _read_flat(runner, batch, embeddings, real)
    else:
        with runner.resolved.lending_stacks():
            if pool is None:
                return padded_pass(model, embeddings, real, starts, wanted, None)
            outputs = read_padded(model, pool, sequences, embeddings, real, starts, wanted)
    if real is not None and any(earlier):
        hidden, zeros = outputs[0], outputs[0].new_zeros(outputs[0].shape[-1])
        waiting = real.cumsum(dim=1)[:, -hidden.shape[1] :] == 0  # the positions before a row's first new token
        if waiting.any():
            cached = torch.stack([zeros if last is None else last[0][last[1]].to(hidden) for last in earlier])
            outputs[0] = torch.where(arrived(waiting[..., None], hidden.device), cached[:, None], hidden)
    return outputs


def _read_flat(runner: ModelRunner, batch: ForwardBatch, embeddings: Tensor, real: Tensor | None) -> list[Tensor]:
    tokens, ends = embeddings.flatten(0, 1), np.minimum(batch.counts, batch.kept).cumsum()
    if real is not None:
        tokens = tokens.index_select(0, upload(np.flatnonzero(real.numpy()), tokens.device))
    output = runner.execute(batch, tokens)
    outputs = [output.hidden, *output.inner]
    if batch.kept > 1:  # the sequences keep their last outputs alone
        last = output.hidden.index_select(0, upload(ends[np.flatnonzero(batch.counts)] - 1, tokens.device))
        output = output._replace(batch=batch._replace(kept=1), hidden=last)
    runner.commit(output)
    if real is None:
        return [x.view(len(embeddings), batch.kept, -1) for x in outputs]
    read = real.numpy().cumsum(axis=1)[:, -batch.kept :]  # the real tokens up to each wanted position
    sources = upload(np.where(read > 0, ends[:, None] - (read[:, -1:] - read), 0), tokens.device)
    return [F.pad(x, (0, 0, 1, 0))[sources] for x in outputs]


def _embedded(embed: Callable[[Tensor], Tensor], call: Call) -> Tensor:
    if call.tokens.ndim == 2 or call.real is None:
        return embed(call.tokens)
    return call.tokens.masked_fill(~call.real[..., None].to(call.tokens.device), 0)  # NaN must not reach a sum
