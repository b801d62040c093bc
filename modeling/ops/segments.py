"""Where the real tokens and the documents of a batch lie."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor


@dataclass(eq=False)
class Segments:
    """The padding and packing of a (rows, time) batch, in the one form that every operation takes.

    The model moves each row's real tokens to its front, so padding only ever follows them. A causal operation
    therefore needs `lengths` for its final state alone. Its outputs at padding must be finite and are never read.

    lengths: (rows,) int32, the real tokens of each row, 0 included. None when nothing is padded.
    documents: (rows, time) int32, counting from 0 in each row; padding belongs to the row's last document.
        An initial state feeds document 0, the others start from zero, and the final state is the last one's.
        None when each row is one document.
    """

    rows: int
    time: int
    lengths: Tensor | None = None
    documents: Tensor | None = None
    _last: dict[int, tuple[Tensor, ...]] = field(default_factory=dict, init=False, repr=False)
    _chunks: dict[int, list[tuple["Segments", Tensor | None]]] = field(default_factory=dict, init=False, repr=False)

    def to(self, device: torch.device) -> "Segments":
        if all(t is None or t.device == torch.device(device) for t in (self.lengths, self.documents)):
            return self
        lengths, documents = (None if t is None else t.to(device) for t in (self.lengths, self.documents))
        return Segments(self.rows, self.time, lengths, documents)

    @property
    def real(self) -> Tensor | None:
        """(rows, time) bool, false at padding."""
        if self.lengths is None:
            return None
        return torch.arange(self.time, device=self.lengths.device) < self.lengths[:, None]

    def last_positions(self, count: int, device: torch.device) -> tuple[Tensor, ...]:
        """Where each row's last `count` real tokens lie, worked out once for all layers. Each is (rows, count, 1).

        Their index here and whether that holds, then their index among the `count` tokens before and whether that
        holds. Neither does for a token of an earlier document.
        """
        if count not in self._last or self._last[count][0].device != device:
            ends = self.time if self.lengths is None else self.lengths[:, None]
            index = (torch.arange(-count, 0, device=device) + ends).expand(self.rows, count)
            inside, here, earlier = index.clamp(min=0), index >= 0, index < 0
            if self.documents is not None:  # a row's first token is of document 0, as the tokens before are
                same = self.documents.gather(1, inside) == self.documents[:, -1:]
                here, earlier = here & same, earlier & same
            self._last[count] = tuple(
                t[..., None] for t in (inside, here, (index + count).clamp(max=count - 1), earlier)
            )
        return self._last[count]

    def chunks(self, length: int) -> list[tuple["Segments", Tensor | None]]:
        """The segments of every `length` tokens, worked out once for all layers.

        Each comes with (rows,) bool, whether a row goes on with the document of the chunk before; None if all do.
        """
        if length not in self._chunks:
            self._chunks[length] = [self._chunk(at, min(length, self.time - at)) for at in range(0, self.time, length)]
        return self._chunks[length]

    def _chunk(self, start: int, time: int) -> tuple["Segments", Tensor | None]:
        lengths = None if self.lengths is None else (self.lengths - start).clamp(0, time)
        if self.documents is None:
            return Segments(self.rows, time, lengths), None
        documents = self.documents[:, start : start + time]
        return Segments(self.rows, time, lengths, documents - documents[:, :1]), ~self.starts[:, start]

    @cached_property
    def starts(self) -> Tensor:
        """(rows, time) bool, true at the first token of every document but a row's first. For packed batches."""
        assert self.documents is not None
        return self.documents.diff(dim=1, prepend=self.documents[:, :1]) != 0

    @cached_property
    def positions(self) -> Tensor:
        """(rows, time) int32, each token's index in its document. For packed batches."""
        index = torch.arange(self.time, device=self.starts.device, dtype=torch.int32)
        return index - (index * self.starts).cummax(dim=1).values

    @cached_property
    def last_starts(self) -> Tensor:
        """(rows,) int32, where each row's last document begins. For packed batches."""
        return self.time - 1 - self.positions[:, -1]

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """int32 offsets of the documents in the flattened batch, then rows * time. For packed batches."""
        offsets = (self.positions == 0).flatten().nonzero().flatten()
        return torch.nn.functional.pad(offsets, (0, 1), value=self.rows * self.time).int()

    @cached_property
    def cu_seqlens_cpu(self) -> Tensor:
        return self.cu_seqlens.cpu()

    @cached_property
    def longest(self) -> int:
        """The length of the longest document."""
        return self.time if self.documents is None else int(self.cu_seqlens_cpu.diff().max())
