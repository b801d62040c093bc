"""A pass in which each sequence is a row of the hidden states. It serves all that the in-place kernels cannot."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.access import Scan
from ..ops.segments import Segments
from ..ops.transfer import upload
from .batch import Tail
from .layout import Layout, last_document
from .row_store import RowStore
from .specs import KeyValueSpec, RecurrentSpec

Carried = dict[tuple[int, int], Tensor]  # from a layer and a part of its state (see `RecurrentRows`) to that part


class PaddedBatch:
    """The hidden states are compacted (see Layout), or else `layout` is given and each operation compacts its inputs.

    store: the rows' states; None without a cache.
    weights: collects each layer's attention weights and window, if the caller asked for them.
    chunk_length: unless it is 0, the layer that is given this batch runs in chunks of so many tokens a row.
    carried: in such a chunk, the states before it. The recurrent layers replace them by the states after it.
    """

    replay: Callable[..., list[Tensor] | None] | None = None
    chunk_length = 0
    carried: Carried | None = None

    def __init__(
        self,
        segments: Segments,
        dtype: torch.dtype,
        device: torch.device,
        store: RowStore | None = None,
        layout: Layout | None = None,
        router_logits: list[Tensor] | None = None,
        weights: list[tuple[Tensor, int | None]] | None = None,
    ) -> None:
        self.segments, self.dtype, self.store, self.layout = segments, dtype, store, layout
        self.router_logits, self.weights = router_logits, weights
        self.lengths = store.lengths if store is not None and any(store.lengths) else None
        self.device = device

    def to(self, device: torch.device | str | int) -> "PaddedBatch":
        """accelerate calls this when it moves a layer's arguments to the layer's device."""
        return self._with(device=torch.device(device), segments=self.segments.to(torch.device(device)))

    def _with(self, **changes: object) -> "PaddedBatch":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def in_chunks(self, length: int) -> "PaddedBatch":
        return self._with(chunk_length=length)

    def chunks(self) -> list[tuple["PaddedBatch", Tensor | None]]:
        """Returns a compacted batch for each of `Segments.chunks`, and the rows that go on with their document."""
        return [
            (self._with(segments=segments, layout=None, chunk_length=0), continues)
            for segments, continues in self.segments.chunks(self.chunk_length)
        ]

    def carrying(self, carried: Carried) -> "PaddedBatch":
        return self._with(carried=carried)

    def compact(self, x: Tensor) -> Tensor:
        return x if self.layout is None else self.layout.compact(x)

    def restore(self, x: Tensor) -> Tensor:
        return x if self.layout is None else self.layout.restore(x)

    @property
    def real(self) -> Tensor | None:
        return self.segments.real if self.layout is None else self.layout.real

    @property
    def positions(self) -> Tensor:
        if self.segments.documents is not None:
            positions = self.segments.positions
        else:
            positions = torch.arange(self.segments.time, device=self.device)[None]
        if self.store is not None and (lengths := self.lengths) is not None:
            positions = positions + self.store.on_device(lengths, lambda: lengths, self.device)[:, None]
        if self.layout is None:
            return positions
        return self.layout.restore(positions.expand(self.segments.rows, -1)[..., None])[..., 0]

    def recurrent(self, layer: int, spec: RecurrentSpec) -> "_Recurrent":
        return _Recurrent(self, layer, spec)

    def key_value(self, layer: int, spec: KeyValueSpec) -> "_KeyValue":
        return _KeyValue(self, layer, spec)

    def tail(self, layout: Layout, kept: int, narrowed: bool) -> Tail:
        """Each row's last `kept` tokens. A `narrowed` batch waits for the device, so only some models ask for one."""
        skipped, batch = layout.before_tail(kept) if narrowed else [-1], None
        if min(skipped) >= 0:
            batch = copy.copy(self)
            batch.segments = Segments(self.segments.rows, kept)
            batch.lengths = tuple(past + more for past, more in zip(self.lengths or [0] * len(skipped), skipped))
        return Tail(lambda x: layout.tail(x, kept), batch, lambda x: last_document(x, layout.segments))


class _Rows:
    def __init__(self, batch: PaddedBatch, layer: int) -> None:
        self._batch, self._layer, self._store = batch, layer, batch.store
        self.segments, self.caching = batch.segments, batch.store is not None or batch.carried is not None

    def compact(self, x: Tensor) -> Tensor:
        return self._batch.compact(x)

    def restore(self, x: Tensor) -> Tensor:
        return self._batch.restore(x)


class _Recurrent(_Rows):
    def __init__(self, batch: PaddedBatch, layer: int, spec: RecurrentSpec) -> None:
        super().__init__(batch, layer)
        self._spec = spec

    def advance(self, part: int, scan: Scan) -> Tensor:
        if (carried := self._batch.carried) is not None:
            outputs, final = scan(self.segments, carried.get((self._layer, part)))
            assert final is not None
            carried[self._layer, part] = final
            return outputs
        if self._store is None:
            return scan(self.segments, None)[0]
        return self._store.advance(self._layer, self._spec, part, scan, self.segments)


class _KeyValue(_Rows):
    def __init__(self, batch: PaddedBatch, layer: int, spec: KeyValueSpec) -> None:
        super().__init__(batch, layer)
        self._spec, self.window, self.weights, self.past = spec, spec.window, batch.weights, batch.lengths
        if self.past is not None and spec.window is not None:
            self.past = tuple(min(length, spec.window - 1) for length in self.past)

    @property
    def past_on_device(self) -> Tensor:
        past, device = self.past, self._batch.device
        assert past is not None
        return upload(past, device) if self._store is None else self._store.on_device(past, lambda: past, device)

    def extend(self, new: Tensor) -> Tensor:
        assert self._store is not None
        return self._store.extend(self._layer, self._spec, new)
