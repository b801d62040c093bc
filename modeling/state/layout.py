"""Works out padding and packing, once a forward, from whichever form the caller used."""

import torch
from torch import Tensor

from ..layers.state import take
from ..ops.segments import Segments


class Layout:
    """Moves each row's real tokens to its front for the layers, and their outputs back.

    A padded position gets the output of the last real token before it, or zeros, so a row's last position always
    holds its last real token's.
    """

    def __init__(self, rows: int, time: int, real: Tensor | None, starts: Tensor | None) -> None:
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

    def restore(self, x: Tensor, earlier: Tensor | None = None) -> Tensor:
        """Undoes `compact`, and `tail`. `earlier` is the output at the position before, if there is one."""
        if self.source is None:
            return x
        source = self.source[:, -x.shape[1] :].to(x.device)
        starts = torch.as_tensor(self.tail_starts(x.shape[1]), device=x.device)
        restored = take(x, (source - starts[:, None]).clamp(min=0))
        return torch.where(source[..., None] >= 0, restored, 0 if earlier is None else earlier)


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
