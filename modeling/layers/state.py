"""What a mixer keeps between calls. The first axis of every tensor is the row of the batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.numerics import ceil_div
from ..ops.segments import Segments

_GRANULE = 64


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[row, index[row, t]] for x of (rows, time, ...)."""
    return x[torch.arange(x.shape[0], device=x.device)[:, None], index.to(x.device)]


def last_document(x: Tensor, segments: Segments) -> Tensor:
    """x of (rows, time, ...) with each row's last document moved to its front."""
    if segments.documents is None:
        return x
    index = segments.last_starts[:, None].to(x.device) + torch.arange(segments.time, device=x.device)
    return take(x, index.clamp(max=segments.time - 1))


@dataclass(eq=False)
class RecurrentState:
    """The convolution's last inputs (rows, width - 1, channels) and the float32 state. None stands for zeros."""

    conv: Tensor | None = None
    state: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "RecurrentState":
        return RecurrentState(*(None if t is None else change(t) for t in (self.conv, self.state)))

    def tensors(self) -> list[Tensor]:
        return [t for t in (self.state, self.conv) if t is not None]


@dataclass(eq=False)
class KeyValueState:
    """One entry a real token, (rows, capacity, width): its keys and values, or its latent.

    With a window the storage grows to `window` entries and is then a ring: token p lies at p % window.
    """

    window: int | None
    entries: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "KeyValueState":
        return KeyValueState(self.window, None if self.entries is None else change(self.entries))

    def tensors(self) -> list[Tensor]:
        return [] if self.entries is None else [self.entries]

    def reserve(self, count: int, like: Tensor) -> Tensor:
        """Makes room for `count` tokens. Growing by a sixteenth keeps both the waste and the copying small."""
        old = like[:, :0] if self.entries is None else self.entries
        if old.shape[1] < min(count, self.window or count):
            capacity = ceil_div(count + count // 16, _GRANULE) * _GRANULE
            # Zeros, because attention multiplies the entries that it masks by a weight of 0.
            grown = old.new_zeros(old.shape[0], min(capacity, self.window or capacity), old.shape[2])
            grown[:, : old.shape[1]] = old
            self.entries = grown
        assert self.entries is not None
        return self.entries

    def write(self, new: Tensor, past: Tensor, counts: Tensor | int, bound: int) -> Tensor:
        """Stores counts[row] of `new` after past[row] entries. `bound` is at least the longest past."""
        rows, time = new.shape[:2]
        entries, new = self.reserve(bound + time, new), new.to(self.tensors()[0].dtype)
        if time > 1 and self.window is not None and bound + time > self.window:
            last = (past + (counts if isinstance(counts, int) else counts.to(past.device)) - 1)[:, None]
            latest = last - (last - torch.arange(self.window, device=new.device)) % self.window
            source = latest - past[:, None]
            self.entries = torch.where((source >= 0)[..., None], take(new, source.clamp(min=0)), entries)
            return self.entries
        if torch.is_grad_enabled() or entries.requires_grad:  # an earlier call's backward may still read them
            entries = self.entries = entries.clone()
        # Padding lands on entries that no later query sees.
        slots = past[:, None] + torch.arange(time, device=new.device)
        slots = slots if self.window is None else slots % self.window
        entries[torch.arange(rows, device=new.device)[:, None], slots] = new
        return entries

    def unroll(self, new: Tensor, past: Tensor) -> Tensor:
        """The part of a ring that `new` can see, oldest first, followed in each row by `new`."""
        assert self.window is not None and self.entries is not None
        kept = past.clamp(max=self.window - 1)[:, None]
        index = torch.arange(min(self.window - 1, self.entries.shape[1]) + new.shape[1], device=new.device)
        old = (past[:, None] - kept + index) % self.window
        fresh = (index - kept).clamp(max=new.shape[1] - 1) + self.entries.shape[1]
        joined = torch.cat([self.entries.to(new.dtype), new], dim=1)
        return take(joined, torch.where(index < kept, old, fresh))


State = RecurrentState | KeyValueState
