"""Runs passes: it prepares the pool, chooses the form of the pass, and moves the sequences on."""

import functools
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat.torch_modules import tensors
from ..ops.access import LOG_PERIOD
from ..ops.backends import forced, has_kernels, has_step_kernels, say_once
from ..ops.copy.entry import row_copier
from ..ops.numerics import without_autocast
from ..ops.rehearsal import rehearsing
from ..ops.transfer import arrived, staged, upload
from ..ops.weights import Weight
from ..state.flat_batch import BatchShape, Gatherer, write_metadata
from ..state.pool import StatePool
from ..state.row_store import RowStore
from ..state.sequence import Progress, Sequence
from .buckets import Pad, exact, padded
from .padded_pass import Wanted, last_documents, padded_pass
from .resolved import Decoder, ResolvedModel, roots
from .watch import DecoderWatch, walk

# Passes of these counts and steps launch every variant of every kernel. The last runs as if too large for a graph.
_REHEARSED = (([1], 1), ([1] * 2, 2), ([1] * 12, 12), ([16], 0), ([1, 600], 1))
_COMPILED: set[Hashable] = set()


class ModelRunner:
    """It is made anew for each call, around the model's stage."""

    def __init__(self, model: Decoder, postpone: bool = False) -> None:
        self.model, self.stage = model, resolve_model(model, postpone)

    def works_in_place(self, like: Tensor, decoding: bool) -> bool:
        """Whether the in-place kernels serve a pass on embeddings such as `like`."""
        if not has_step_kernels(like):
            return False
        if self.stage.obstacle and decoding:
            say_once(
                f"decoding runs without the step kernels and CUDA graphs, which is much slower: {self.stage.obstacle}."
            )
        return not self.stage.obstacle and (decoding or (forced() != "package" and self.stage.reads_prompts))

    def forward(
        self,
        pool: StatePool | None,
        sequences: list[Sequence],
        embeddings: Tensor,
        real: Tensor | None,
        starts: Tensor | None,
        wanted: Wanted,
    ) -> list[Tensor]:
        """Row i of `embeddings` continues sequences[i]; without a pool, the rows have no past and leave no state.

        real, starts: (rows, time) bool, the real tokens and those that begin another document.
        A padded position repeats the final hidden state of the last real token before it, or holds zeros.
        """
        rows, time, _ = embeddings.shape
        counts, firsts = last_documents(rows, time, real, starts)
        decoding = time == 1 and pool is not None and any(sequence.length for sequence in sequences)
        in_place = starts is None and not wanted.inner and any(counts) and self.works_in_place(embeddings, decoding)
        if in_place:
            outputs = [self._in_place_rows(pool, sequences, counts, embeddings, real, decoding, wanted)]
        else:
            if pool is not None:
                pool.reserve(sequences, counts)
            store = None if pool is None else RowStore(pool, sequences, counts, firsts)
            with self.stage.lending_sides():
                outputs = padded_pass(self.model, embeddings, real, starts, wanted, store)
        if pool is not None:
            if real is not None:
                outputs[0] = _with_earlier_outputs(outputs[0], real, sequences)
            last = outputs[0][:, -1] if time == 1 else outputs[0][:, -1].clone()
            self.commit(sequences, counts, rows * decoding if in_place else None, last)
        return outputs

    def read_flat(
        self,
        pool: StatePool,
        sequences: list[Sequence],
        counts: list[int],
        steps: int,
        embeddings: Tensor,
        kept: int,
        pad: Pad,
    ) -> Tensor:
        """`run_in_place` and `commit`, or the same by passes on rows. The result is (tokens, hidden)."""
        if self.works_in_place(embeddings, decoding=steps == len(counts)):
            hidden = self.run_in_place(pool, sequences, counts, steps, embeddings, kept, pad)
            self.commit(sequences, counts, steps)
            return hidden[0]
        first, *prompts = embeddings[0].split([steps, *counts[steps:]])
        outputs = [  # prompts are read one by one, since rows would be padded to the longest
            self.forward(pool, [sequence], prompt[None], None, None, Wanted(kept))[0][0]
            for sequence, prompt in zip(sequences[steps:], prompts)
        ]
        if steps:
            outputs.insert(0, self.forward(pool, sequences[:steps], first[:, None], None, None, Wanted())[0][:, 0])
        return torch.cat(outputs)

    def run_in_place(
        self,
        pool: StatePool,
        sequences: list[Sequence],
        counts: list[int],
        steps: int,
        embeddings: Tensor,
        kept: int = 0,
        pad: Pad = padded,
    ) -> Tensor:
        """A pass over the sequences' new tokens, (1, sum(counts), hidden). The first `steps` sequences decode.

        Returns the final hidden states of each sequence's last `kept` tokens, or of all, end to end. `commit` follows.
        """
        stage, device, size = self.stage, embeddings.device, exact(counts, steps, kept)
        with without_autocast(embeddings):
            shape, in_bucket, plan = self.plan(pool, sequences, counts, steps, embeddings, kept, pad)
            if not in_bucket:
                gather = Gatherer(pool, sequences[steps:], counts[steps:], device) if shape.prompts else None
                return stage.run(self.model, shape, gather, embeddings, arrived(plan, device))
            if shape.tokens > size.tokens:
                embeddings = F.pad(embeddings, (0, 0, 0, shape.tokens - size.tokens))
            run = functools.partial(stage.run, self.model, shape, None)
            return stage.graphs.run((shape, embeddings.dtype), run, embeddings, plan)[:, : size.outputs or size.tokens]

    def plan(
        self,
        pool: StatePool,
        sequences: list[Sequence],
        counts: list[int],
        steps: int,
        like: Tensor,
        kept: int,
        pad: Pad,
    ) -> tuple[BatchShape, bool, Tensor]:
        """Readies the kernels and the pool. Returns the pass's shape, whether that is a bucket, and the staged plan."""
        self._compile_kernels(like)
        pool.reserve(sequences, counts)
        size, addresses = exact(counts, steps, kept), pool.addresses(like.dtype, like.device, self.stage.devices)
        # HYBRIDLM_CUDA_GRAPHS=0 does not change the padding, so that a graph and an eager pass round alike.
        bucket = pad(size) if self.stage.graphs.enabled else None
        plan = write_metadata(bucket or size, addresses, sequences, counts, steps)
        return bucket or size, bucket is not None, staged(plan, like.device)

    @staticmethod
    def commit(sequences: list[Sequence], counts: list[int], steps: int | None, last: Tensor | None = None) -> None:
        """Moves the sequences on after a pass. `steps` is as in `run_in_place`, or None after a pass on rows."""
        for row, (sequence, count) in enumerate(zip(sequences, counts)):
            length, logged, output = sequence.progress
            if count:
                logged = (logged + 1) % LOG_PERIOD if steps is not None and row < steps else 0
                sequence.progress = Progress(length + count, logged, None if last is None else (last, row))
            elif steps is None:  # such a pass folds the log of an idle row in too
                sequence.progress = Progress(length, 0, output)

    @staticmethod
    def retract(sequences: list[Sequence], before: list[Progress]) -> None:
        """Undoes the `commit` of a step that was skipped."""
        for sequence, progress in zip(sequences, before):
            sequence.progress = progress

    def _in_place_rows(
        self,
        pool: StatePool | None,
        sequences: list[Sequence],
        counts: list[int],
        embeddings: Tensor,
        real: Tensor | None,
        decoding: bool,
        wanted: Wanted,
    ) -> Tensor:
        rows, time, width = embeddings.shape
        if pool is None:
            pool = StatePool(self.stage.specs, recurrent=False)
            sequences = pool.add(rows)
        flat, kept = embeddings.reshape(1, rows * time, width), min(wanted.kept or time, time)
        if real is not None:
            flat = flat.index_select(1, upload(np.flatnonzero(real.numpy()), flat.device))
        hidden = self.run_in_place(pool, sequences, counts, rows * decoding, flat, kept)
        if real is None:
            return hidden.view(rows, kept, -1)
        read = real.numpy().cumsum(axis=1)[:, -kept:]  # the real tokens up to each wanted position
        ends = np.minimum(counts, kept).cumsum()[:, None]
        sources = np.where(read > 0, ends - (read[:, -1:] - read), 0)
        return F.pad(hidden[0], (0, 0, 1, 0))[upload(sources, hidden.device)]

    def _compile_kernels(self, like: Tensor) -> None:
        """Before a model's first pass, compiles side by side all that any later shape could need."""
        stage, device = self.stage, like.device
        if like.dtype in stage.compiled or not has_kernels(device):
            return
        stage.compiled.add(like.dtype)
        weights = frozenset((weight.shape, weight.dtype) for weight in tensors(walk(roots(self.model))))
        key = (type(self.model), like.dtype, device, weights, frozenset(stage.specs.values()))
        if key in _COMPILED:
            return
        _COMPILED.add(key)
        with rehearsing():
            self.rehearse(like)

    def rehearse(self, like: Tensor) -> None:
        """Launches every variant of every kernel that inference can need, on no sequence."""
        for counts, steps in _REHEARSED if self.stage.reads_prompts else _REHEARSED[:3]:
            self._rehearse(like, counts, steps, large=sum(counts) > 100)
        row_copier([like.new_zeros(2, 16)])([0], [1])
        table = getattr(self.model.get_input_embeddings(), "weight", None)  # the head has its shape
        if type(table) is torch.nn.Parameter and (table.dtype, table.device) == (like.dtype, like.device):
            from ..ops.linear.step import linear_step

            for rows in (1, 2, 12):
                linear_step(like.new_zeros(rows, like.shape[-1]), [Weight(table, None)])

    def _rehearse(self, like: Tensor, counts: list[int], steps: int, large: bool) -> None:
        pool = StatePool(self.stage.specs, recurrent=False)
        sequences = pool.add(len(counts))
        pool.reserve(sequences, counts)
        shape = exact(counts, steps, 0 if large else 1)
        addresses = pool.addresses(like.dtype, like.device, self.stage.devices)
        plan = upload(write_metadata(shape, addresses, sequences, counts, steps), like.device)
        gather = Gatherer(pool, sequences[steps:], counts[steps:], like.device) if large else None
        self.stage.run(self.model, shape, gather, like.new_zeros(1, shape.tokens, like.shape[-1]), plan)


# Stages are kept beside the models and not in them, so that a model can be copied and pickled.
_STAGES: weakref.WeakKeyDictionary[Decoder, tuple[DecoderWatch, ResolvedModel]] = weakref.WeakKeyDictionary()
_FIXED: ContextVar[tuple[Decoder, ResolvedModel] | None] = ContextVar("fixed", default=None)


@contextmanager
def fixed(model: Decoder, stage: ResolvedModel) -> Iterator[None]:
    """Within it nothing looks for changes to the model, which saves time. So no code of the caller's may run."""
    outer = _FIXED.set((model, stage))
    try:
        yield
    finally:
        _FIXED.reset(outer)


def resolve_model(model: Decoder, postpone: bool = False) -> ResolvedModel:
    """postpone: the stage is for one pass that is too large for a graph.

    Separate experts are then looked at during that pass, while the device works on the layers before them.
    """
    if (known := _FIXED.get()) is not None and known[0] is model:
        return known[1]
    if (kept := _STAGES.get(model)) is not None:
        watch, stage = kept
        postpone = postpone and stage.may_postpone
        if not watch.changed(roots(model), experts_too=not postpone):
            return stage.postponing(watch.holds) if postpone else stage
    kept = _STAGES[model] = DecoderWatch(roots(model)), ResolvedModel(model)
    return kept[1]


def drop_stale_graphs(model: Decoder) -> None:
    if model in _STAGES and _STAGES[model][0].changed(roots(model)):
        del _STAGES[model]


def _with_earlier_outputs(hidden: Tensor, real: Tensor, sequences: list[Sequence]) -> Tensor:
    """Fills the positions before a row's first new token with the output of its last cached one."""
    waiting = real.cumsum(dim=1)[:, -hidden.shape[1] :] == 0
    outputs = [
        sequence.progress.output if first else None for sequence, first in zip(sequences, waiting[:, 0].tolist())
    ]
    if not any(outputs):
        return hidden
    zeros = hidden.new_zeros(hidden.shape[-1])
    earlier = torch.stack([zeros if output is None else output[0][output[1]].to(hidden) for output in outputs])
    return torch.where(arrived(waiting[..., None], hidden.device), earlier[:, None], hidden)
