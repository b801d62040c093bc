"""What one pass through the layers shares: the batch's layout, the cached states and the extra outputs."""

import torch
from torch import Tensor

from ..ops.segments import Segments
from .state import KeyValueState, RecurrentState, State, last_document


class Context:
    """Travels through the layers beside the hidden states.

    It is no dataclass, because compressed-tensors hands each module a deep copy of those, and the states would be lost.

    dtype: the model's, which a float32 residual stream is cast back to.
    states: by layer; None without a cache.
    seen: the positions that the states hold, padding included.
    lengths: (rows,) int64, the real tokens among them; None without a cache.
    past: the same on the host; None when there are none, and in a step, which must not wait for the device.
    table: set in a fused step, whose kernels find each layer's state by the addresses in its row.
    """

    def __init__(
        self,
        segments: Segments,
        dtype: torch.dtype,
        states: dict[int, State] | None = None,
        seen: int = 0,
        lengths: Tensor | None = None,
        table: Tensor | None = None,
    ) -> None:
        self.segments, self.dtype, self.states, self.seen = segments, dtype, states, seen
        self.lengths, self.table = lengths, table
        self.past: tuple[int, ...] | None = None
        self.router_logits: list[Tensor] | None = None
        self.attentions: list[tuple[Tensor, int | None]] | None = None
        self.rotations: dict[float, tuple[Tensor, Tensor]] = {}

    def changed(self, segments: Segments, lengths: Tensor | None, past: tuple[int, ...] | None) -> "Context":
        """A context that writes to the same states and outputs."""
        other = Context(segments, self.dtype, self.states, self.seen, lengths, self.table)
        other.past, other.rotations = past, self.rotations
        other.router_logits, other.attentions = self.router_logits, self.attentions
        return other

    def to(self, device: torch.device) -> "Context":
        """accelerate calls this when it moves a layer's arguments to the layer's device."""
        segments = self.segments.to(device)
        lengths = None if self.lengths is None else self.lengths.to(device)
        if segments is self.segments and lengths is self.lengths:
            return self
        return self.changed(segments, lengths, self.past)

    @property
    def caching(self) -> bool:
        return self.states is not None

    @property
    def stepping(self) -> bool:
        """Whether this is one token on a filled cache, which attends on the stored entries as they lie."""
        return self.seen > 0 and self.past is None

    def recurrent(self, layer: int) -> RecurrentState:
        if self.states is None:
            return RecurrentState()
        state = self.states.setdefault(layer, RecurrentState())
        return state  # type: ignore[return-value]

    def positions(self, device: torch.device) -> Tensor:
        """(rows or 1, time): the number of real tokens before each token in its document."""
        if self.segments.documents is not None:
            return self.segments.positions.to(device)
        index = torch.arange(self.segments.time, device=device)[None]
        return index if self.lengths is None else index + self.lengths.to(device)[:, None]

    def counts(self) -> Tensor | int:
        """The real tokens of each row's last document, which is what a cache keeps."""
        segments = self.segments
        counts = segments.time if segments.lengths is None else segments.lengths
        return counts if segments.documents is None else counts - segments.last_starts

    def remember(self, layer: int, window: int | None, new: Tensor) -> Tensor:
        """Stores the entries (rows, time, width) of an attention layer. Returns all that its queries attend on."""
        assert self.states is not None and self.lengths is not None
        store: KeyValueState = self.states.setdefault(layer, KeyValueState(window))  # type: ignore[assignment]
        past, time, counts = self.lengths.to(new.device), new.shape[1], self.counts()
        if not self.seen:
            store.write(last_document(new, self.segments), past, counts, 0)
            return new
        if self.past is None:
            entries = store.write(new, past, counts, self.seen)
            return (entries if torch.compiler.is_compiling() else entries[:, : self.seen + 1]).to(new.dtype)
        longest = max(self.past)
        if window is None or longest + time <= window:
            return store.write(new, past, counts, longest)[:, : longest + time].to(new.dtype)
        visible = store.unroll(new, past)
        store.write(new, past, counts, longest)
        return visible
