"""Between the caller's positions and rows whose real tokens stand at the front."""

import torch
from torch import Tensor

from ..ops.segments import Segments


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[row, index[row, t]] for x of (rows, time, ...)."""
    return x[torch.arange(x.shape[0], device=x.device)[:, None], index.to(x.device)]


def last_document(x: Tensor, segments: Segments) -> Tensor:
    """x of (rows, time, ...) with each row's last document moved to its front."""
    if segments.documents is None:
        return x
    index = segments.last_starts[:, None].to(x.device) + torch.arange(segments.time, device=x.device)
    return take(x, index.clamp(max=segments.time - 1))


def fill_padding(x: Tensor, real: Tensor) -> Tensor:
    """Gives each padded position of x (rows, time, width) the last real one's values, or zeros if there is none."""
    real = real.to(x.device)
    latest = torch.where(real, torch.arange(real.shape[1], device=x.device), -1).cummax(dim=1).values
    return torch.where(latest[..., None] >= 0, take(x, latest.clamp(min=0)), 0)


class Layout:
    """Moves each row's real tokens to its front for the layers, and their outputs back.

    A padded position gets the output of the last real token before it, or zeros, so a row's last position always
    holds its last real token's.
    """

    def __init__(self, rows: int, time: int, real: Tensor | None, starts: Tensor | None) -> None:
        self.real = real
        self.order = self.source = lengths = None
        if real is not None:
            self.source = real.cumsum(dim=1) - 1
            lengths = self.source[:, -1].int() + 1
            self.order = (~real).byte().argsort(dim=1, stable=True)
        documents = None if starts is None else self.compact(starts).cumsum(dim=1, dtype=torch.int32)
        self.segments = Segments(rows, time, lengths, documents)

    def compact(self, x: Tensor) -> Tensor:
        return x if self.order is None else take(x, self.order)

    def tail_starts(self, count: int) -> Tensor | int:
        """Where the `count` compacted tokens begin that give the last `count` positions their outputs."""
        lengths = self.segments.lengths
        return self.segments.time - count if lengths is None else (lengths.long() - count).clamp(min=0)

    def before_tail(self, count: int) -> list[int]:
        """How many tokens of each row's last document precede the tail. Negative where the tail begins earlier."""
        starts = self.tail_starts(count)
        if self.segments.documents is not None:
            starts = starts - self.segments.last_starts
        return [starts] * self.segments.rows if isinstance(starts, int) else starts.tolist()

    def tail(self, x: Tensor, count: int) -> Tensor:
        starts = self.tail_starts(count)
        if isinstance(starts, int):
            return x[:, starts:]
        return take(x, starts[:, None] + torch.arange(count, device=starts.device))

    def restore(self, x: Tensor) -> Tensor:
        """Undoes `compact`, and `tail`."""
        if self.source is None:
            return x
        source = self.source[:, -x.shape[1] :].to(x.device)
        starts = torch.as_tensor(self.tail_starts(x.shape[1]), device=x.device)
        restored = take(x, (source - starts[:, None]).clamp(min=0))
        return torch.where((source >= 0).view(*source.shape, *[1] * (x.ndim - 2)), restored, 0)


def place_weights(weights: Tensor, window: int | None, mask: Tensor) -> Tensor:
    """Moves attention weights (rows, heads, time, keys) from compacted tokens to the positions of the whole mask."""
    _, heads, time, keys = weights.shape
    real = (mask != 0).to(weights.device)
    rank = real.cumsum(dim=1) - 1
    past = real[:, :-time].sum(dim=1, keepdim=True)
    dropped = 0 if window is None else (past - window + 1).clamp(min=0)
    column, row = rank - dropped, (rank[:, -time:] - past).clamp(min=0)
    weights = take(weights.transpose(1, 2), row).transpose(1, 2)
    weights = weights.gather(3, column.clamp(0, keys - 1)[:, None, None].expand(-1, heads, time, -1))
    return weights * (real & (column >= 0))[:, None, None] * real[:, None, -time:, None]
