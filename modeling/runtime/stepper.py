"""Decode steps from token ids to logits in one graph. Around a small model, a forward takes the host too long."""

import functools
from collections.abc import Hashable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..ops.linear.matrix import resolve_projection
from ..ops.numerics import without_autocast
from ..ops.transfer import arrived
from ..ops.weights import plain, resolve
from ..state.flat_batch import BatchShape, skip_if
from ..state.pool import StatePool
from ..state.sequence import Sequence
from .buckets import Pad, padded
from .resolved import Decoder
from .runner import ModelRunner

_MOST_LOGITS = 2**22  # a graph keeps at most this many; a larger step leaves the host time to launch the head


class LanguageModel(Protocol):
    config: PreTrainedConfig
    dtype: torch.dtype
    device: torch.device

    def get_decoder(self) -> Decoder: ...

    def get_input_embeddings(self) -> nn.Module: ...

    def get_output_embeddings(self) -> nn.Linear: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


def home_device(model: LanguageModel) -> torch.device:
    """The model's device, or the CPU if its first weights are offloaded."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def _places(*tensors: Tensor | None) -> Hashable:
    return tuple(None if t is None else (t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors)


def _head_key(model: LanguageModel, device: torch.device) -> Hashable | None:
    """All that `logits` depends on, or None if a graph on that device cannot stand in for it."""
    head, config = model.get_output_embeddings(), model.config
    sizes = config.vocab_size, getattr(config, "logit_scale", 1)
    if weight := resolve(head):
        return (_places(*weight), sizes) if weight.data.device == device else None
    if (found := resolve_projection(head)) is None or found.matrix.tensors[0].device != device:
        return None
    matrix, bias, lora = found
    factors, scale, dropout = (lora[:2], lora.scale, lora.dropout) if lora else ((), 0.0, 0.0)
    return None if dropout else (_places(*matrix.tensors, bias, *factors), matrix.layout, scale, sizes)


def key_of_ends(model: LanguageModel, device: torch.device) -> Hashable | None:
    """As `_head_key`, for the embedding too."""
    embedding, head = model.get_input_embeddings(), _head_key(model, device)
    if head is None or not (isinstance(embedding, nn.Embedding) and plain(embedding, nn.Embedding)):
        return None
    return (_places(embedding.weight), head) if embedding.weight.device == device else None


class Stepper:
    """Runs a decode step from tokens to logits in one graph. It is valid for as long as the model stays as it is."""

    def __init__(self, model: LanguageModel, runner: ModelRunner, embedding: nn.Embedding) -> None:
        self._model, self._runner, self._embedding, self._table = model, runner, embedding, embedding.weight
        self._never = torch.zeros((), dtype=torch.bool, device=self._table.device)
        head = _head_key(model, self._table.device)
        self._takes_head, self._key = head is not None, (_places(self._table), head)

    @classmethod
    def of(cls, model: LanguageModel) -> "Stepper | None":
        """None where the in-place kernels do not serve the model, or its embedding is more than a table."""
        decoder = model.get_decoder()
        runner, embedding = ModelRunner(decoder), decoder.get_input_embeddings()
        if not (isinstance(embedding, nn.Embedding) and plain(embedding, nn.Embedding)):
            return None
        return cls(model, runner, embedding) if runner.works_in_place(embedding.weight, decoding=True) else None

    def __call__(
        self,
        pool: StatePool,
        sequences: list[Sequence],
        tokens: Tensor,
        skip: Tensor | None = None,
        pad: Pad = padded,
    ) -> Tensor:
        """Reads tokens[i] into sequences[i], and returns the logits (rows, vocabulary).

        skip: a bool on the device. If it is true, no state changes, and the caller has to retract the step.
        """
        runner, table, rows = self._runner, self._table, len(sequences)
        counts, skip = [1] * rows, self._never if skip is None else skip
        with without_autocast(table):
            shape, in_bucket, plan = runner.plan(pool, sequences, counts, rows, table, 0, pad)
            with_head = self._takes_head and shape.steps * table.shape[0] <= _MOST_LOGITS
            run = functools.partial(self._run, shape, with_head)
            if not in_bucket:
                output = run(tokens, arrived(plan, table.device), skip)
            elif shape.steps == rows:
                output = runner.stage.graphs.run((shape, self._key), run, tokens, plan, skip)
            else:
                tokens = F.pad(tokens, (0, shape.steps - rows))
                output = runner.stage.graphs.run((shape, self._key), run, tokens, plan, skip)[:rows]
        hidden, logits = output.tensor_split([table.shape[1]], dim=1)
        runner.commit(sequences, counts, rows, hidden)
        return logits if with_head else self._model.logits(hidden)

    def _run(self, shape: BatchShape, with_head: bool, tokens: Tensor, plan: Tensor, skip: Tensor) -> Tensor:
        runner = self._runner
        skip_if(plan, shape, runner.stage.layers, skip)
        hidden = runner.stage.run(runner.model, shape, None, self._embedding(tokens[None]), plan)[0]
        return torch.cat([hidden, self._model.logits(hidden)], dim=1) if with_head else hidden
