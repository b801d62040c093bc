"""Works out padding and packing, once a forward, from whichever form the caller used."""

from typing import Any

import torch
from torch import Tensor

from ..layers.state import take
from ..ops.segments import Segments


def real_tokens(mask: Tensor | None, rows: int, time: int, seen: int) -> Tensor | None:
    """(rows, time) bool for this call's tokens, or None when all are real."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError(
            "attention_mask must be (batch, length), with 0 at padding: recurrent layers cannot follow a mask over "
            "pairs of tokens. To pack samples, pass position_ids that restart with each."
        )
    if mask.shape[0] != rows or mask.shape[1] not in (time, seen + time):
        raise ValueError(
            f"attention_mask is {tuple(mask.shape)}, but {time} tokens in {rows} rows follow {seen} cached positions. "
            f"Pass a mask of ({rows}, {seen + time}), and only the tokens that the cache has not read."
        )
    real = mask[:, -time:] != 0
    compiled_step = time == 1 and torch.compiler.is_compiling()
    return real if compiled_step or not real.all() else None


def document_starts(
    real: Tensor | None, rows: int, time: int, position_ids: Tensor | None, extra: Any
) -> Tensor | None:
    """(rows, time) bool at each real token that begins a document after a row's first; None when nothing is packed.

    A document begins where `position_ids` does not rise, where `seq_idx` changes, and at `cu_seq_lens_q`.
    """
    seq_idx = extra.get("seq_idx")
    offsets = next(
        (extra[key] for key in ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens") if extra.get(key) is not None), None
    )
    forms = {"position_ids": position_ids, "seq_idx": seq_idx}
    given = [form for form in (position_ids, seq_idx, offsets) if form is not None]
    if time == 1 or not given:
        return None
    device = given[0].device if real is None else real.device
    for name, form in forms.items():
        if form is not None and (form.shape[-1] != time or form.numel() not in (time, rows * time)):
            raise ValueError(f"{name} is {tuple(form.shape)}, but the input is ({rows}, {time}). Pass one a token.")
    index = torch.arange(time, device=device).expand(rows, time)
    latest = index if real is None else torch.where(real, index, -1).cummax(dim=1).values
    before = torch.nn.functional.pad(latest[:, :-1], (1, 0), value=-1)  # the real token before each, or -1

    def with_previous(form: Tensor) -> tuple[Tensor, Tensor]:
        form = form.to(device).reshape(-1, time).expand(rows, time)
        return form, form.gather(1, before.clamp(min=0))

    starts = torch.zeros(rows, time, dtype=torch.bool, device=device)
    if position_ids is not None:
        starts |= torch.le(*with_previous(position_ids))
    if seq_idx is not None:
        starts |= torch.ne(*with_previous(seq_idx))
    if offsets is not None:
        starts |= torch.ne(*with_previous(_documents_at(offsets.to(device).flatten(), real, rows, time)))
    starts &= before >= 0 if real is None else real & (before >= 0)
    return starts if starts.any() else None


def _documents_at(offsets: Tensor, real: Tensor | None, rows: int, time: int) -> Tensor:
    """Offsets run over the flattened batch: over all its positions, or, as for flash-attn, over its real tokens."""
    total = int(offsets[-1])
    if total == rows * time:
        index = torch.arange(total, device=offsets.device)
    elif real is not None and total == int(real.sum()):
        index = real.flatten().cumsum(0) - 1
    else:
        raise ValueError(f"cu_seq_lens ends at {total}, but must end at the batch's number of tokens ({rows * time}).")
    return torch.bucketize(index, offsets.long(), right=True)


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
