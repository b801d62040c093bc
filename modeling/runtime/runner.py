"""Runs a model on a batch, in a CUDA graph where it can, and then commits what the sequences have read."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.access import LOG_PERIOD, START
from ..ops.backends import forced, has_cpu_kernels, has_step_kernels, narrow_fallback_reason, say_once
from ..ops.linear.tiles import using_tiles
from ..ops.numerics import without_autocast
from ..ops.transfer import Readback, arrived, staged, upload
from ..state.batch import Tail
from ..state.flat_batch import BatchShape, FlatBatch, ForwardBatch, Gatherer, sequence_records, write_metadata
from ..state.pending import QueuedCommit, commit_pending, layers_by_kind
from ..state.row_store import DeferredStore
from ..state.sequence import Progress
from ..state.specs import Integers, KeyValueSpec
from .buckets import Pad, padded, taped
from .ends import Ends
from .layer_loop import Decoder, run_layers
from .padded_pass import Wanted, padded_pass, read_padded
from .precompile import precompile
from .resolved import resolve_model
from .stages import PipelineStage

_MAX_GRAPH_LOGITS = 2**22  # a graph keeps at most this many; a larger pass leaves the host time to launch the head
# A graph attends on the pages, and absorbs latent attention. Beyond these many scores that costs more than it saves.
_MAX_GRAPH_SCORES, _MAX_LATENT_SCORES = 2**28, 2**20


class ForwardOutput(NamedTuple):
    """hidden: the final hidden states of the kept tokens, end to end. inner: likewise, the wanted layers' inputs.

    logits: (decodes, width or 1, vocabulary), if the runner has a head.
    bucket: the shape of the graph's pass, if one may hold it.
    in_place: the kernels ran. Otherwise the lengths have moved already, or `store` holds what a commit of drafts needs.
    log_period: the steps between those kernels' writes of a Mamba-2 state.
    verified: the output of the decodes, if they have verified drafts in a pass of their own.
    """

    batch: ForwardBatch
    hidden: Tensor
    inner: list[Tensor]
    logits: Tensor | None = None
    bucket: BatchShape | None = None
    in_place: bool = False
    store: DeferredStore | None = None
    log_period: int = LOG_PERIOD
    verified: "ForwardOutput | None" = None

    def split(self) -> tuple["ForwardOutput", "ForwardOutput"]:
        """Returns the outputs of the drafts and of the prefills beside them, which are committed apart."""
        batch, tokens = self.batch, self.batch.decodes * self.batch.counts[0]
        first, rest = batch.part(0, batch.decodes), batch.part(batch.decodes, len(batch.counts))
        own = self.hidden[:tokens].clone()  # or the sequences would hold on to the chunks' outputs
        drafts = self.verified or self._replace(batch=first, hidden=own, inner=[x[:tokens] for x in self.inner])
        return drafts, self._replace(batch=rest, hidden=self.hidden[tokens:], inner=[x[tokens:] for x in self.inner])


class ModelRunner:
    """Runs passes on a model for as long as that is unchanged. With `ends` it reads token ids, and returns logits.

    adapters: how many the model mixes, none included. Such a model runs only whole, and on the in-place kernels.
    """

    def __init__(self, model: Decoder, ends: Ends | None = None, adapters: int = 0) -> None:
        self.model, self.ends, self.resolved, self.adapters = model, ends, resolve_model(model), adapters

    @property
    def is_whole(self) -> bool:
        """Whether one graph of one process holds all layers."""
        return not self.resolved.stages and self.model.peers is None

    def works_in_place(self, like: Tensor, decoding: bool) -> bool:
        """Whether the in-place kernels serve a pass on embeddings such as `like`."""
        if not has_step_kernels(like):
            return False
        reason, narrow = self.resolved.fallback_reason, self.resolved.narrow
        if narrow and not reason:
            reason = narrow_fallback_reason(like, KeyValueSpec in narrow)
        if reason and decoding:
            say_once(f"decoding runs without the step kernels and CUDA graphs, which is much slower: {reason}.")
        return not reason and (decoding or (forced() != "package" and self.resolved.prefills_in_place))

    def runs_ahead(self, decoding: bool) -> bool:
        """Whether a pass may start before the host knows its tokens. A hook must not see one after a text's end."""
        assert self.ends is not None
        if self.resolved.observed or self.ends.observed:
            return False
        return decoding or self.works_in_place(self.ends.like, decoding) or not has_step_kernels(self.ends.like)

    def execute(
        self, batch: ForwardBatch, inputs: Tensor, pad: Pad = padded, last: Tensor | None = None
    ) -> ForwardOutput:
        """`inputs` are the tokens end to end, as embeddings or as ids. A decode whose id is negative is skipped.

        last: when verifying, the counts that the commit will get. Only the output at each last kept token is returned.
        """
        ends = self.ends if inputs.ndim == 1 else None
        like, rows = inputs if ends is None else ends.like, len(batch.counts)
        in_place = self.works_in_place(like, batch.decodes == rows)
        on_cpu = in_place and has_cpu_kernels(like)
        if on_cpu:  # its kernels keep no log, and only a padded pass folds in one that a GPU has left
            in_place = not any(sequence.progress.logged for sequence in batch.sequences)
            pad = taped if pad(batch.shape) and not self.resolved.has_foreign else lambda _: None
        if not (in_place and batch.verifies):
            batch.pool.pending.synchronize()
        if in_place and (batch.is_rectangular or not self.resolved.observed):
            with without_autocast(like):
                output = self._in_place(batch, inputs, like, pad, last if self.is_whole else None)
        else:
            output = self._padded(batch, inputs) if batch.is_rectangular else self._in_parts(batch, inputs, pad)
        hidden, logits = output.hidden, output.logits
        if last is not None and len(hidden) > rows:
            places = arrived(last, hidden.device).clamp(min=1)[:, None, None] - 1
            hidden = hidden.unflatten(0, (rows, -1)).take_along_dim(places, dim=1)[:, 0]
        if ends is not None and logits is None and batch.decodes:
            logits = ends.logits(hidden[: batch.decodes * batch.counts[0]].unflatten(0, (batch.decodes, -1)))
        return output._replace(hidden=hidden, logits=logits, log_period=1 if on_cpu else LOG_PERIOD)

    @staticmethod
    def commit(output: ForwardOutput, skipped: set[int] | None = None) -> None:
        """Moves the sequences on after a pass without drafts, except the `skipped` rows, whose ids were negative."""
        batch = output.batch
        one_each = batch.kept == 1 or batch.decodes == len(batch.counts)  # or a snapshot would hold a whole chunk's
        place = -1
        for row, (sequence, count) in enumerate(zip(batch.sequences, batch.counts) if output.in_place else ()):
            place += count > 0
            if count and not (skipped and row in skipped):
                length, logged, _ = sequence.progress
                logged = (logged + 1) % output.log_period if row < batch.decodes else 0
                sequence.progress = Progress(length + count, logged, (output.hidden, place) if one_each else None)

    def commit_drafts(self, output: ForwardOutput, counts: Tensor, skipped: set[int] | None = None) -> None:
        """Lets each sequence of a verifying pass keep its first counts[i] tokens. The `skipped` rows have a count of 0.

        It does not wait for the device, so the lengths follow at `pool.pending.synchronize()`.
        """
        batch, like, resolved = output.batch, output.hidden, self.resolved
        pool, counts = batch.pool, counts.to(like.device)
        pool.pending.synchronize()
        readback = Readback.of(counts)
        if output.store is not None:
            output.store.commit(readback.result().tolist())
        else:
            pool.reserve(batch.sequences, [n * (row not in (skipped or ())) for row, n in enumerate(batch.counts)])
            shape = output.bucket or batch.shape
            tables, records = self._addresses(batch, shape, like), sequence_records(*batch[1:4], shape)
            counts = with_rows(counts, shape.decodes)
            for home, kinds in layers_by_kind(resolved.specs, resolved.devices).items():
                layers, device = [layer for layers in kinds.values() for layer in layers], home or like.device
                metadata = staged(np.concatenate([tables[:, layers].ravel(), records.ravel()]), device)
                key = output.bucket and ("commit", shape.decodes, like.dtype, home)
                resolved.graphs.run(key, partial(commit_pending, kinds, like.dtype), arrived(counts, device), metadata)
        pool.pending.commit = QueuedCommit(
            batch.sequences, like.unflatten(0, (len(batch.counts), -1)), counts, readback
        )
        if output.store is not None:
            pool.pending.synchronize()

    def prepare(self, batch: ForwardBatch, shape: BatchShape, like: Tensor) -> Integers:
        """Readies the kernels and the pool for a pass of this shape, and returns its metadata."""
        precompile(self.model, self.resolved, like, partial(self.launch, like))
        first = batch.decodes * batch.verifies  # drafts get their pages at the commit
        batch.pool.reserve(batch.sequences[first:], batch.counts[first:])
        return write_metadata(shape, self._addresses(batch, shape, like), batch)

    def launch(self, like: Tensor, batch: ForwardBatch, large: bool) -> None:
        """Launches a pass's kernels on zeros and outside any graph, those of a `large` pass or those of a graph's."""
        shape = self._with_adapters(batch.shape)
        metadata, embeddings = self.prepare(batch, shape, like), like.new_zeros(1, shape.tokens, like.shape[-1])
        self.run(batch, shape, large, embeddings, upload(metadata, like.device), capture=False)

    def unseen_counts(self, batch: ForwardBatch, size: int, device: torch.device) -> Tensor:
        """Returns for each of `size` rows the tokens that a queued commit adds to the length that the host knows."""
        if (commit := batch.pool.pending.commit) is None:
            return torch.zeros(size, dtype=torch.long, device=device)
        sequences = batch.sequences[: batch.decodes]
        if commit.sequences == sequences and len(commit.counts) == size:
            return commit.counts
        rows = {sequence: row + 1 for row, sequence in enumerate(commit.sequences)}
        places = [rows.get(sequence, 0) for sequence in sequences] + [0] * (size - len(sequences))
        return F.pad(commit.counts, (1, 0)).index_select(0, upload(places, commit.counts.device))

    def run(
        self, batch: ForwardBatch, shape: BatchShape, large: bool, embeddings: Tensor, metadata: Tensor,
        unseen: Tensor | None = None, last: Tensor | None = None, *, capture: bool = True,
    ) -> list[Tensor]:  # fmt: skip
        """Runs the layers on (1, tokens, hidden). Returns the final hidden states, then the wanted layers' inputs."""
        model, resolved, dtype = self.model, self.resolved, embeddings.dtype
        gather = Gatherer(batch, embeddings) if shape.prefills and large and batch.gathered_scores else None

        def read(metadata: Tensor, rows: int = 0) -> FlatBatch:
            return FlatBatch(metadata, shape, resolved.layers, dtype, gather, rows)

        if unseen is not None:
            read(metadata).advance(unseen)
        with resolved.lending_stacks():
            if resolved.stages:
                key = (shape, dtype) if capture and not large else None
                return self._run_stages(batch, key, read, embeddings, metadata)
            tail = (flat := read(metadata)).tail()
            if last is not None and shape.width > 1:
                wanted = flat.records[:: shape.width, START] + last.clamp(min=1) - 1
                stateless = model.positionwise_from is not None and model.positionwise_from >= resolved.layers
                tail = Tail(lambda x: x.index_select(1, wanted), flat if stateless else None, lambda x: x)
            with using_tiles(flat.tiles[0]) if flat.tiles else nullcontext():
                return run_layers(model, embeddings, flat, tail, True, batch.hidden_layers, resolved.cuts_early)

    def _with_adapters(self, shape: BatchShape) -> BatchShape:
        """Each sequence may have an adapter of its own, and the padding has none."""
        most = min(self.adapters, shape.decodes + shape.prefills + 1)
        return shape._replace(adapters=most) if most else shape

    def _run_stages(
        self, batch: ForwardBatch, key: Hashable, read: Callable[..., FlatBatch], embeddings: Tensor, metadata: Tensor
    ) -> list[Tensor]:
        """Each stage reads its own copy of the metadata. The outputs come back to the embeddings' device."""
        passed, inner, unformed, wanted = [self.model.begin(embeddings)], list[Tensor](), False, batch.hidden_layers

        def in_graph(stage: PipelineStage, function: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
            layouts = tuple((x.shape, x.dtype) for x in inputs)  # a pre-hook may have changed them
            return self.resolved.graphs.run(key and (key, stage, layouts), function, *inputs)

        for stage in self.resolved.stages:
            run = partial(stage.run, self.model, read, len(batch.counts), wanted, unformed, partial(in_graph, stage))
            moved = (arrived(tensor, stage.device) for tensor in (metadata, *passed))
            outputs = self.resolved.graphs.run(None if stage.is_called else key and (key, wanted, stage), run, *moved)
            found = sum(layer in stage.layers for layer in wanted)
            inner, passed, unformed = inner + outputs[:found], outputs[found:], not stage.is_called
        return [arrived(tensor, embeddings.device) for tensor in (passed[0], *inner)]

    def _in_place(
        self, batch: ForwardBatch, inputs: Tensor, like: Tensor, pad: Pad, last: Tensor | None
    ) -> ForwardOutput:
        resolved, ends, rows = self.resolved, self.ends if inputs.ndim == 1 else None, len(batch.counts)
        if resolved.observed and batch.shape.kept:  # a hook sees every token
            output = self._in_place(batch._replace(kept=0), inputs, like, pad, last)
            hidden = output.hidden.unflatten(0, (rows, -1))[:, -batch.kept :].flatten(0, 1).clone()
            return output._replace(batch=batch, hidden=hidden)
        size = batch.shape
        # HYBRIDLM_CUDA_GRAPHS=0 does not change the padding, so that a graph and an eager pass round alike.
        bucket = pad(size) if resolved.graphs.enabled and not (size.width and size.prefills) else None
        if size.prefills and batch.gathered_scores > (
            _MAX_LATENT_SCORES if resolved.expands_keys else _MAX_GRAPH_SCORES
        ):
            bucket = None
        shape = self._with_adapters(size if bucket is None or resolved.observed else bucket)
        metadata = staged(self.prepare(batch, shape, like), like.device)
        if ends is not None and ends.embedding_key is None:
            metadata = arrived(metadata, like.device)
            inputs, ends = self._embedded(batch, shape, inputs, metadata).flatten(0, 1), None
        arguments = [with_rows(arrived(inputs, like.device), shape.tokens), metadata]
        if batch.verifies:
            arguments.append(self.unseen_counts(batch, shape.decodes, like.device))
            arguments += [] if last is None else [with_rows(arrived(last, like.device), shape.decodes)]
        fits = ends is not None and not shape.prefills and shape.tokens * ends.vocabulary <= _MAX_GRAPH_LOGITS
        head = ends.head_key if ends is not None and fits else None

        def whole(inputs: Tensor, metadata: Tensor, *counts: Tensor) -> list[Tensor]:
            embeddings = inputs if ends is None else self._embedded(batch, shape, inputs, metadata)
            embeddings = embeddings.reshape(1, shape.tokens, -1)
            outputs = [x[0] for x in self.run(batch, shape, bucket is None, embeddings, metadata, *counts)]
            return outputs if ends is None or head is None else [*outputs, ends.logits(outputs[0])]

        key = (shape, like.dtype, batch.hidden_layers, ends and ends.embedding_key, head, last is None)
        outputs = resolved.graphs.run(key if bucket and not resolved.stages else None, whole, *arguments)
        count = rows if last is not None else size.outputs or size.tokens
        outputs = [x if len(x) == count else x[:count] for x in outputs]
        logits = None if head is None else outputs.pop().unflatten(0, (rows, -1))
        return ForwardOutput(batch, outputs[0], outputs[1:], logits, bucket and shape, in_place=True)

    def _embedded(self, batch: ForwardBatch, shape: BatchShape, ids: Tensor, metadata: Tensor) -> Tensor:
        """Also turns the skipped decodes of the metadata into padding."""
        assert self.ends is not None
        if shape.decodes and not shape.width:
            FlatBatch(metadata, shape, self.resolved.layers, self.ends.like.dtype, None).skip_ended(ids)
        as_rows = self.ends.observed and batch.is_rectangular
        return self.ends.embed(ids.clamp(min=0).view(len(batch.counts) if as_rows else 1, -1))

    def _padded(self, batch: ForwardBatch, inputs: Tensor) -> ForwardOutput:
        embeddings, real, store = inputs.unflatten(0, (len(batch.counts), -1)), None, None
        if inputs.ndim == 1:
            assert self.ends is not None
            if batch.decodes and not batch.verifies and (embeddings < 0).any():
                real = (embeddings >= 0).cpu()
            embeddings = self.ends.embed(arrived(embeddings, self.ends.like.device).clamp(min=0))
        wanted = Wanted(batch.kept, batch.hidden_layers)
        self.resolved.graphs.misses += 1
        with self.resolved.lending_stacks():
            if batch.verifies:
                store = DeferredStore(batch.pool, batch.sequences, batch.counts[0])
                outputs = padded_pass(self.model, embeddings, None, None, wanted, store)
            else:
                outputs = read_padded(self.model, batch.pool, batch.sequences, embeddings, real, None, wanted)
        hidden, *inner = (x.flatten(0, 1) for x in outputs)
        return ForwardOutput(batch, hidden, inner, store=store)

    def _in_parts(self, batch: ForwardBatch, inputs: Tensor, pad: Pad) -> ForwardOutput:
        """Runs the decodes together, and the prefills one by one, since rows would be padded to the longest."""
        edges = [*([0] if batch.decodes else []), *range(batch.decodes, len(batch.counts) + 1)]
        parts, start = [], 0
        for first, end in zip(edges, edges[1:]):
            part = batch.part(first, end)
            parts.append(self.execute(part, inputs[start : (start := start + sum(part.counts))], pad))
            if not part.verifies:
                self.commit(parts[-1])
        hidden, *inner = map(torch.cat, zip(*((part.hidden, *part.inner) for part in parts)))
        return ForwardOutput(batch, hidden, inner, parts[0].logits, verified=parts[0] if batch.verifies else None)

    def _addresses(self, batch: ForwardBatch, shape: BatchShape, like: Tensor) -> Integers:
        pool, homes = batch.pool, self.resolved.devices
        table = pool.addresses(like.dtype, like.device, homes)
        drafts = shape.decodes * shape.width
        return np.stack([table, pool.pending.addresses(drafts, like, homes)]) if drafts else table


def with_rows(x: Tensor, size: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, size - len(x))) if size > len(x) else x
