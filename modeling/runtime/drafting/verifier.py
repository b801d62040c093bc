"""Reads drafts without changing any state, and then commits the accepted ones."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.access import ADDRESSES, COLUMNS, COUNT, LOGGED, PAST, SLOT, START
from ...ops.numerics import without_autocast
from ...ops.transfer import Readback, arrived, staged
from ...state.batch import Tail
from ...state.flat_batch import BatchShape, Integers
from ...state.pending import DeferredStore, DraftBatch, Pending, has_rates, update_shape
from ...state.pool import StatePool
from ...state.sequence import Progress, Sequence
from ...state.specs import KeyValueSpec, StateSpec
from ..buckets import MAX_GRAPH_TOKENS, Pad, padded
from ..padded_pass import Wanted, padded_pass
from ..resolved import ResolvedModel
from ..runner import ModelRunner
from ..stages import PipelineStage, StageGraphs

Last = Callable[[Tensor], Tensor]  # from embeddings to the final hidden state (rows, 1, hidden) after all of them
Kinds = dict[StateSpec, list[int]]


class _Pass(NamedTuple):
    """hidden: (rows, width or 1, hidden). size: the rows with their padding. store: of a pass on rows."""

    sequences: list[Sequence]
    hidden: Tensor
    width: int
    size: int = 0
    graphed: bool = False
    store: DeferredStore | None = None


class _Flight(NamedTuple):
    """A commit that has been queued, and its counts on the device and on their way to the host."""

    sequences: list[Sequence]
    rows: list[int]
    hidden: Tensor
    counts: Tensor
    readback: Readback
    in_place: bool


class Verifier:
    """With the in-place kernels, neither `verify` nor `commit` waits for the work before it.

    So the sequences' lengths on the host lag behind by the last commit, until `settle` or the next commit. A pass
    meanwhile adds that commit's counts on the device.
    """

    def __init__(self, runner: ModelRunner, pool: StatePool, pad: Pad = padded) -> None:
        self.runner, self._pool, self._pad, self._pending = runner, pool, pad, Pending(pool.specs)
        self._read: _Pass | None = None
        self._flight: _Flight | None = None

    @property
    def runs_ahead(self) -> bool:
        """Whether a commit by the in-place kernels is in flight, behind which a pass need not wait."""
        return self._flight is not None and self._flight.in_place

    def verify(self, sequences: list[Sequence], embeddings: Tensor, counts: Tensor | None = None) -> Tensor:
        """The final hidden states that the sequences would have after each of the embeddings (rows, width, hidden).

        Given the `counts` that the commit will get, it returns only the state after each row's last kept token.
        """
        in_place = self._begin(sequences, embeddings)
        if in_place:
            with without_autocast(embeddings):
                self._read = self._verify_in_place(sequences, embeddings, counts if self._is_whole else None)
        else:
            store = DeferredStore(self._pool, sequences, embeddings.shape[1])
            hidden = padded_pass(self.runner.model, embeddings, None, None, Wanted(), store)[0]
            self._read = _Pass(list(sequences), hidden, embeddings.shape[1], store=store)
        hidden = self._read.hidden
        if counts is None or hidden.shape[1] == 1:
            return hidden
        return hidden.take_along_dim(counts.to(hidden.device)[:, None, None] - 1, dim=1)

    def chain(
        self, sequences: list[Sequence], run: Callable[[Last, Tensor], Tensor], x: Tensor, passes: int, key: Hashable
    ) -> Tensor:
        """`run` on x (rows, 1, hidden), which makes that many passes, of widths 1, 2 and so on. None is committed.

        `key` stands for all else that `run` depends on. Unless it is None, the whole becomes one graph.
        """
        shape = self._padded(len(sequences)) if self._begin(sequences, x) and self._is_whole else None
        if key is None or shape is None or not 0 < shape.steps * passes <= MAX_GRAPH_TOKENS:
            return run(lambda embeddings: self.verify(sequences, embeddings)[:, -1:], x)
        size, self._read = shape.steps, None
        tables, records = self._tables(size * passes, x), _records(sequences, size)
        plans = [_plan(*tables, _by_token(records, width)) for width in range(1, passes + 1)]

        def whole(x: Tensor, plan: Tensor, ahead: Tensor) -> Tensor:
            by_width = plan.split(list(map(len, plans)))

            def read(embeddings: Tensor) -> Tensor:
                width = embeddings.shape[1]
                return self._verify(embeddings, by_width[width - 1], ahead, torch.full_like(ahead, width))

            return run(read, x)

        plan = staged(np.concatenate(plans), x.device)
        with without_autocast(x):
            arguments = _with_rows(x, size), plan, self._ahead(size, x)
            return self._run(("chain", size, passes, x.dtype, key), whole, *arguments)[: len(sequences)]

    @property
    def _is_whole(self) -> bool:
        """Whether the layers lie on one device of one process."""
        return not self.runner.stage.spans and self.runner.model.peers is None

    def _begin(self, sequences: list[Sequence], like: Tensor) -> bool:
        """Returns whether the in-place kernels serve. Only they can run behind a commit that is still in flight."""
        in_place = self.runner.works_in_place(like, decoding=True)
        if not in_place or (self._flight is not None and self._flight.sequences != sequences):
            self.settle()
        return in_place

    def _padded(self, rows: int) -> BatchShape | None:
        return self._pad(BatchShape(rows, 0, rows)) if self.runner.stage.graphs.enabled else None

    def _ahead(self, size: int, like: Tensor) -> Tensor:
        return like.new_zeros(size, dtype=torch.long) if self._flight is None else self._flight.counts[:size]

    def commit(self, counts: Tensor, rows: list[int] | None = None) -> None:
        """Lets each sequence of the last pass keep its first counts[i] tokens, which are at least 1.

        After a pass in place, `rows` may name the sequences that the counts are for. The others are not touched.
        """
        self.settle()
        read, self._read = self._read, None
        assert read is not None
        counts, rows = counts.to(read.hidden.device), list(range(len(counts))) if rows is None else rows
        sequences, readback = [read.sequences[row] for row in rows], Readback.of(counts)
        if read.store is not None:
            read.store.commit(readback.result().tolist())
        else:
            counts = self._commit_in_place(read, sequences, rows, counts)
        self._flight = _Flight(sequences, rows, read.hidden, counts, readback, read.store is None)

    def settle(self) -> None:
        """Moves the sequences on by the last commit, and waits for its counts if they are not here yet."""
        flight, self._flight = self._flight, None
        if flight is not None:
            outputs, width = flight.hidden.flatten(0, 1), flight.hidden.shape[1]
            for row, sequence, count in zip(flight.rows, flight.sequences, flight.readback.result().tolist()):
                sequence.progress = Progress(sequence.length + count, 0, (outputs, row * width + min(count, width) - 1))

    def _verify_in_place(self, sequences: list[Sequence], embeddings: Tensor, counts: Tensor | None) -> _Pass:
        (rows, width, _), device = embeddings.shape, embeddings.device
        shape = self._padded(rows)
        size = rows if shape is None else shape.steps
        graphed = shape is not None and size * width <= MAX_GRAPH_TOKENS
        plan = _plan(*self._tables(size * width, embeddings), _by_token(_records(sequences, size), width))
        arguments = [_with_rows(embeddings, size), staged(plan, device), self._ahead(size, embeddings)]
        if counts is not None:
            arguments.append(_with_rows(counts.to(device), size))
        key = ("verify", size, width, embeddings.dtype, counts is None) if graphed else None
        return _Pass(list(sequences), self._run(key, self._verify, *arguments)[:rows], width, size, graphed)

    def _verify(self, embeddings: Tensor, plan: Tensor, ahead: Tensor, counts: Tensor | None = None) -> Tensor:
        (rows, width, _), model, stage = embeddings.shape, self.runner.model, self.runner.stage
        by_row = _parts(plan, stage.layers)[2].view(rows, width, COLUMNS)
        by_row[..., PAST] += ahead[:, None]
        by_row[..., LOGGED].masked_fill_(ahead[:, None] > 0, 0)
        wanted = None if counts is None or width == 1 else by_row[:, 0, START] + counts - 1
        stateless = model.positionwise_from is not None and model.positionwise_from >= stage.layers
        read = functools.partial(_read_plan, stage.layers, width, embeddings.dtype, wanted, stateless)
        hidden = stage.run_plan(model, read, embeddings.reshape(1, rows * width, -1), plan)
        return hidden.view(rows, -1, hidden.shape[-1])

    def _commit_in_place(self, read: _Pass, sequences: list[Sequence], rows: list[int], counts: Tensor) -> Tensor:
        """Returns the counts, with zeros for the padding."""
        like, width, size, stage = read.hidden, read.width, read.size, self.runner.stage
        self._pool.reserve(sequences, [width] * len(rows))
        table, pending = self._tables(0, like)
        records = _records(sequences, size)
        records[: len(rows), START] = np.multiply(rows, width)
        counts = _with_rows(counts, size)
        for home, kinds in _kinds(stage).items():
            layers = [layer for layers in kinds.values() for layer in layers]
            commit: Callable[..., Tensor] = functools.partial(_commit, kinds, like.dtype)
            if home is not None and isinstance(stage.graphs, StageGraphs):
                commit = functools.partial(
                    stage.graphs.run_span, PipelineStage(range(0), home, offloaded=False), commit
                )
            plan = staged(_plan(table[layers], pending[layers], records), like.device)
            self._run(("commit", size, like.dtype) if read.graphed else None, commit, counts, plan)
        return counts

    def _tables(self, tokens: int, like: Tensor) -> tuple[Integers, Integers]:
        homes = self.runner.stage.devices
        return self._pool.addresses(like.dtype, like.device, homes), self._pending.addresses(tokens, like, homes)

    def _run(self, key: Hashable, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        if key is None:
            return function(*(arrived(argument, arguments[0].device) for argument in arguments))
        return self.runner.stage.graphs.run(key, function, *arguments)


def _kinds(stage: ResolvedModel) -> dict[torch.device | None, Kinds]:
    """The layers that keep something, by their device under a device_map, and by what they keep."""
    homes: dict[torch.device | None, Kinds] = {}
    for layer, spec in stage.specs.items():
        if not isinstance(spec, KeyValueSpec) or spec.source is None:
            homes.setdefault(stage.devices.get(layer), {}).setdefault(spec, []).append(layer)
    return homes


def _commit(kinds: Kinds, dtype: torch.dtype, counts: Tensor, plan: Tensor) -> Tensor:
    """It returns the counts only because a graph has an output."""
    from ...ops.drafts.commit import commit_entries, commit_histories, commit_states

    like, sizes = counts.new_empty(1, dtype=dtype), [len(layers) for layers in kinds.values()]
    tables, pendings, records = _parts(plan, sum(sizes))
    for spec, table, pending in zip(kinds, tables.split(sizes), pendings.split(sizes)):
        layers = (table, pending, records, counts)
        if isinstance(spec, KeyValueSpec):
            commit_entries(like, *layers, spec.width, spec.window)
        else:
            commit_states(*layers, *update_shape(spec), spec.state[1] if spec.groups else 0, has_rates(spec))
            commit_histories(like, *layers, spec.convs, spec.conv_channels, spec.conv_width)
    return counts


def _read_plan(
    layers: int, width: int, dtype: torch.dtype, wanted: Tensor | None, stateless: bool, plan: Tensor
) -> tuple[DraftBatch, Tail | None]:
    """`stateless`: the layers that can leave out the tokens that are not `wanted` never read their batch."""
    table, pending, records = _parts(plan, layers)
    # These kernels stand between the records' last change and the first kernel that reads them before its inputs.
    positions = (records[:, PAST].view(-1, width) + torch.arange(width, device=plan.device)).flatten()
    batch = DraftBatch(table, pending, records, width, positions, dtype)
    if wanted is None:
        return batch, None
    return batch, Tail(lambda x: x.index_select(1, wanted), batch if stateless else None, lambda x: x)


def _with_rows(x: Tensor, size: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, size - len(x))) if size > len(x) else x


def _records(sequences: list[Sequence], size: int) -> Integers:
    records, rows = np.zeros((size, COLUMNS), dtype=np.int64), len(sequences)
    records[:rows, [SLOT, PAST, LOGGED]] = [(sequence.slot, *sequence.progress[:2]) for sequence in sequences]
    records[:rows, COUNT] = 1
    return records


def _by_token(records: Integers, width: int) -> Integers:
    records = records.repeat(width, axis=0)
    records[:, START] = np.arange(len(records))
    return records


def _plan(table: Integers, pending: Integers, records: Integers) -> Integers:
    return np.concatenate([table.ravel(), pending.ravel(), records.ravel()])


def _parts(plan: Tensor, layers: int) -> tuple[Tensor, Tensor, Tensor]:
    """Undoes `_plan`."""
    table, pending, records = plan.tensor_split([layers * ADDRESSES, 2 * layers * ADDRESSES])
    return table.view(-1, ADDRESSES), pending.view(-1, ADDRESSES), records.view(-1, COLUMNS)
